"""The state of one Gibbs chain."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

# A JAX array, or until the first compiled call the NumPy array from which JAX converts it.
type Tensor = Array | Any


class PopulationState(NamedTuple):
    """θ = covariates @ mean + scale × standard, where standard = links @ standard + N(0, I).

    `links` is strictly lower triangular. A scale may be negative: flipping its sign with its
    links' changes nothing, and lets the chain pass through zero.
    """

    mean: Tensor
    scale: Tensor
    links: Tensor

    @property
    def innovation_matrix(self) -> Array:
        """The matrix that takes `standard` to independent standard normals."""
        return jnp.eye(len(self.scale)) - self.links

    @property
    def precision(self) -> Array:
        """The precision of `standard`."""
        return self.innovation_matrix.T @ self.innovation_matrix

    @property
    def standard_root(self) -> Array:
        """A square root of the covariance of `standard`."""
        identity = jnp.eye(len(self.scale))
        return jax.scipy.linalg.solve_triangular(self.innovation_matrix, identity, lower=True)


class NoiseState(NamedTuple):
    """The covariance of utilities within a visit."""

    below_diagonal: Tensor  # rows of the correlation's Cholesky factor, before normalising
    log_sd: Tensor  # of the activities that are not 0/1

    @property
    def correlation_root(self) -> Array:
        """The Cholesky factor of the correlation matrix."""
        rows = jnp.tril(self.below_diagonal, -1) + jnp.eye(len(self.below_diagonal))
        return rows * jax.lax.rsqrt((rows**2).sum(axis=1, keepdims=True))

    @property
    def sd(self) -> Array:
        """Each activity's noise sd; 1 for 0/1 activities."""
        return jnp.exp(jnp.pad(self.log_sd, (len(self.below_diagonal) - len(self.log_sd), 0)))

    @property
    def whitener(self) -> Array:
        """The inverse of the covariance's Cholesky factor."""
        root = self.sd[:, None] * self.correlation_root
        return jax.scipy.linalg.solve_triangular(root, jnp.eye(len(root)), lower=True)


class CalendarState(NamedTuple):
    """The parameters of the calendar."""

    effects: Tensor
    factor: Tensor  # the gamma-distributed rate multiplier of each day
    log_day_sd: Tensor
    exposure: Tensor  # of each cell, in weeks


class OutsiderState(NamedTuple):
    """The mean utilities and log arrival rate of each outsider profile."""

    utility: Tensor
    log_rate: Tensor


class State(NamedTuple):
    """The state of one chain."""

    population: PopulationState
    standard: Tensor  # members × parameters
    covariates: Tensor  # members × covariates; an augmented row has its donor's demographics
    is_included: Tensor  # members: the inclusion indicator
    donor: Tensor  # of each augmented customer
    inclusion_logits: Tensor  # of P(included), and of P(in the roster | included)
    outsiders: OutsiderState
    noise: NoiseState
    residual: Tensor  # activities × visits: utility minus its mean
    cell: Tensor  # of each visit
    days: CalendarState
    log_concentration: Tensor  # log α of the device process: customers', outsiders'
