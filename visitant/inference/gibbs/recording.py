"""What a chain records: draws and snapshots, thinned to a bounded size, and moment sums."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from visitant.inference.gibbs.kernels.calendar import compute_day_rates, update_exposure
from visitant.inference.gibbs.problem import Problem
from visitant.inference.gibbs.state import State
from visitant.models.estimates import Draw, PosteriorMoments, Snapshot, UnidentifiedOwners
from visitant.models.marketing import compute_total_lift
from visitant.models.structure import LOG_RATE, LOGIT_ANONYMOUS
from visitant.numerics.precision import to_float32, to_float64

MAX_SNAPSHOTS = 256  # over all chains


class MomentSums(NamedTuple):
    """Weighted sums of θ: for each known customer, all new ones together, then each outsider."""

    weight: Any
    first: Any
    second: Any
    noise_sd: Any


def compute_moment_sums(problem: Problem, state: State) -> MomentSums:
    """One state's moment sums. Unidentified owners are weighted by their anonymous rate."""
    shape, theta = problem.shape, problem.compute_parameters(state)
    level = to_float32(_compute_log_calendar_level(problem, state))
    theta = to_float64(theta.at[:, LOG_RATE].add(level))
    log_rate = theta[:, LOG_RATE]
    if shape.structure.has_anonymity:
        log_rate += jax.nn.log_sigmoid(theta[:, LOGIT_ANONYMOUS])
    weight = jnp.where(problem.get_row_inclusion(state), jnp.exp(log_rate), 0)
    weight = weight.at[: shape.known_count].set(1)

    def pool_rows(values: Array) -> Array:
        known, augmented, outsiders = jnp.split(values, [shape.known_count, shape.member_count])
        return jnp.concatenate([known, augmented.sum(axis=0, keepdims=True), outsiders])

    first = weight[:, None] * theta
    return MomentSums(pool_rows(weight), pool_rows(first), pool_rows(first * theta), state.noise.sd)


def pool_moments(
    chains: Sequence[MomentSums], known_count: int
) -> tuple[PosteriorMoments, UnidentifiedOwners]:
    """Pool the chains. Outsider profiles stay separate, since their labels are arbitrary."""

    def concatenate_chains(*arrays: Any) -> Any:
        shared = sum(np.asarray(array[: known_count + 1]) for array in arrays)
        return np.concatenate([shared, *(array[known_count + 1 :] for array in arrays)])

    weight, first, second = map(concatenate_chains, *(chain[:3] for chain in chains), strict=True)
    row_weight = weight[:, None].clip(min=1e-30)
    mean = first / row_weight
    variance = (second / row_weight - mean**2).clip(min=0)
    noise_sd = np.sum([chain.noise_sd for chain in chains], axis=0) / float(weight[0])
    known, others = (
        PosteriorMoments(mean[rows], variance[rows], noise_sd)
        for rows in (slice(known_count), slice(known_count, None))
    )
    return known, UnidentifiedOwners.from_rates(weight[known_count:] / weight[0], others)


def record_state(problem: Problem, state: State) -> tuple[Draw, Snapshot]:
    """The `Draw` and `Snapshot` of `state`."""
    shape, population = problem.shape, state.population
    known, augmented = slice(shape.known_count), shape.augmented
    level = _compute_log_calendar_level(problem, state)
    coefficients = population.mean.at[0, LOG_RATE].add(level)
    cholesky_factor = population.scale[:, None] * population.standard_root
    covariance = cholesky_factor @ cholesky_factor.T
    sd = jnp.sqrt(jnp.diagonal(covariance))
    weeks = jnp.where(problem.open_weeks > 0, problem.open_weeks, 1)
    calendar = to_float32(compute_day_rates(problem, state.days) / weeks / jnp.exp(level))
    correlation = state.noise.correlation_root @ state.noise.correlation_root.T

    visits = problem.sum_by_row(problem.count_cell_visits(state.cell))
    visited, included = to_float32(visits[augmented] > 0), to_float32(state.is_included)
    # With no latent-owner visits, the included augmented rows are the unobserved customers.
    new = visited if shape.group_count else included[augmented]
    covariate_sums = to_float64(included @ state.covariates)  # the first is the included count
    anonymity = LOGIT_ANONYMOUS if shape.structure.has_anonymity else LOG_RATE
    draw = Draw(
        mean=covariate_sums / covariate_sums[0] @ coefficients,
        sd=sd,
        covariate_effect=to_float32(coefficients[1:]),
        anonymity_correlation=to_float32(covariance[anonymity] / (sd[anonymity] * sd)),
        activity_correlation=to_float32(correlation),
        noise_sd=state.noise.sd,
        calendar=calendar,
        day_spread=jnp.exp(state.days.log_day_sd),
        visitor_count=(visits[known] > 0).sum(),
        new_count=visited.sum(),
        visitless_count=included[augmented].sum() - visited.sum(),
        new_visits=visits[augmented].sum(),
        outsider_visits=visits[shape.member_count :].sum(),
        new_covariates=new @ state.covariates[augmented] / jnp.maximum(new.sum(), 1),
        device_concentration=jnp.exp(state.log_concentration[0]),
        total_lift=_compute_total_lift(problem, state),
        anonymity_shift=jnp.zeros(0),
    )
    theta = problem.compute_parameters(state)[known]
    snapshot = Snapshot(
        owner=problem.schedule.cell_customer[state.cell[shape.latent]],
        arrival=theta[:, shape.structure.arrival_columns].at[:, LOG_RATE].add(to_float32(level)),
        activity_parameters=theta[:, shape.structure.activity_columns],
        covariance=to_float32(covariance),
        coefficients=to_float32(coefficients),
        calendar=calendar,
        noise_covariance=to_float32(correlation * jnp.outer(state.noise.sd, state.noise.sd)),
    )
    return draw, snapshot


def _compute_total_lift(problem: Problem, state: State) -> Array:
    shape, schedule = problem.shape, problem.schedule
    arrival, rows = problem.compute_arrival_parameters(state), schedule.cell_customer
    actions = np.array(shape.structure.arrival_effects, int)
    is_customer = (rows < shape.member_count) & problem.get_row_inclusion(state)[rows]
    exposure = update_exposure(problem, state.days).exposure
    visits = jnp.exp(problem.compute_cell_log_rate(arrival)) * exposure
    log_lift = jnp.where(is_customer[:, None], arrival[rows, : len(actions)], 0)
    visits = to_float64(jnp.where(is_customer, visits, 0))
    return jnp.asarray(compute_total_lift(jnp, visits, schedule.cell_state[:, actions], log_lift))


def _compute_log_calendar_level(problem: Problem, state: State) -> Array:
    """The log mean of the calendar, closed days included; reported rates absorb it."""
    return jnp.log(compute_day_rates(problem, state.days).sum() / problem.total_weeks)


class ThinningBuffer:
    """A sample of a growing sequence of pytrees: when full, it drops every second item."""

    def __init__(self, capacity: int, template: Any = None):
        """`template` gives the shapes and dtypes of an empty sample."""
        self._capacity, self._template = capacity, template
        self._spacing, self._seen_count = 1, 0
        self._items: list[Any] = []

    def add_item(self, item: Any) -> None:
        """Store `item` as NumPy arrays, if its position is a multiple of the spacing."""
        self._seen_count += 1
        if self._seen_count % self._spacing == 0:
            self._items.append(jax.tree.map(np.array, item))
        if len(self._items) == self._capacity:
            self._items, self._spacing = self._items[1::2], 2 * self._spacing

    def stack_items(self) -> Any:
        """The items as one pytree, with a new leading axis."""
        if self._items:
            return stack_trees(self._items)
        return jax.tree.map(lambda x: np.zeros((0, *x.shape), x.dtype), self._template)

    def get_contents(self) -> Any:
        """The buffer's state, for `restore_contents`."""
        return self._spacing, self._seen_count, self.stack_items()

    def restore_contents(self, contents: Any) -> None:
        """Restore the state from `get_contents`."""
        self._spacing, self._seen_count = map(int, contents[:2])
        leaves, tree = jax.tree.flatten(contents[2])
        self._items = [jax.tree.unflatten(tree, item) for item in zip(*leaves, strict=True)]


def compute_snapshot_capacity(chains: int, max_count: int = MAX_SNAPSHOTS) -> int:
    """One chain's share of the snapshots, made even so that it can be halved."""
    return 2 * (min(max_count, MAX_SNAPSHOTS) // chains // 2 + 1)


def stack_trees(items: Sequence[Any]) -> Any:
    """Pytrees of arrays as one pytree, with a new leading axis."""
    return jax.tree.map(lambda *leaves: np.stack(leaves), *items)
