"""Owners of devices that have no login.

A customer's visits are assigned to devices by a Chinese restaurant process. That makes the devices'
owners dependent, so they are drawn in sequence.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import gammaln

from visitant.inference.assignment import draw_categorical
from visitant.inference.gibbs.kernels.moves import run_random_walk
from visitant.inference.gibbs.problem import Problem
from visitant.models.devices import LOG_CONCENTRATION_PRIORS, compute_log_device_weight
from visitant.numerics.precision import to_float32, to_float64


def draw_device_owners(
    key: Array, problem: Problem, log_concentration: Array, row: Array, log_weight: Array
) -> tuple[Array, Array]:
    """Like `draw_categorical`, for devices; each one's first candidate is its current owner."""
    size = _compute_device_sizes(problem)
    concentration = jnp.exp(log_concentration)[(row >= problem.shape.member_count).astype(int)]

    def draw_owner(visits: Array, device: Any) -> tuple[Array, tuple[Array, Array]]:
        row, log_weight, concentration, size, uniform = device
        others = visits[row] - size * (row == row[0])
        log_new_device = compute_log_device_weight(gammaln, concentration, others, size)
        column, probability = draw_categorical(uniform, log_weight + to_float32(log_new_device))
        moved = jnp.stack([row[0], row[column]])
        return visits.at[moved].add(jnp.stack([-size, size])), (column, probability)

    uniform = jax.random.uniform(key, size.shape, jnp.float32)
    devices = (row.T, log_weight.T, concentration.T, size, uniform)
    chosen, probability = jax.lax.scan(draw_owner, count_device_visits(problem, row[0]), devices)[1]
    return chosen, probability.T


def count_device_visits(problem: Problem, owner: Array) -> Array:
    """Each row's visits on private devices, given the `owner` of each device without a login."""
    return problem.private_device_visits.at[owner].add(_compute_device_sizes(problem))


def update_concentration(
    key: Array, problem: Problem, log_concentration: Array, owner: Array
) -> Array:
    """Redraw log α, the concentration of the device process, for customers and for outsiders."""
    member_count = problem.shape.member_count
    visits = count_device_visits(problem, owner)
    outsider_devices = (owner >= member_count).sum()
    member_devices = problem.private_devices + len(owner) - outsider_devices
    kinds = (visits[:member_count], member_devices), (visits[member_count:], outsider_devices)

    def redraw_concentration(key: Array, kind: int) -> Array:
        (visits, devices), (mean, sd) = kinds[kind], LOG_CONCENTRATION_PRIORS[kind]

        def compute_log_density(point: Array) -> Array:
            log_normaliser = (gammaln(jnp.exp(point)) - gammaln(jnp.exp(point) + visits)).sum()
            return devices * point + log_normaliser - ((point - mean) / sd) ** 2 / 2

        return run_random_walk(key, compute_log_density, log_concentration[kind])

    return jnp.stack([redraw_concentration(x, i) for i, x in enumerate(jax.random.split(key))])


def _compute_device_sizes(problem: Problem) -> Array:
    sizes = jnp.bincount(problem.group_index, length=problem.shape.group_count)
    return to_float64(sizes[problem.shape.single_count :])
