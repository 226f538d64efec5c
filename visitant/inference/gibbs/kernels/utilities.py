"""The latent utilities y*, one activity at a time, and their covariance within a visit.

Alternating y* with the parameters mixes slowly for rare activities. So before an activity's y* is
redrawn, its population means and scales move with that y* integrated out.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from visitant.inference.gibbs.kernels.moves import (
    Expansion,
    NewtonNoise,
    adapt_step_size,
    run_hamiltonian_move,
    run_newton_move,
)
from visitant.inference.gibbs.problem import Problem
from visitant.inference.gibbs.state import NoiseState, State
from visitant.models.structure import Structure
from visitant.numerics.precision import (
    add_barrier,
    gather_rows,
    sum_float64,
    to_float32,
    to_float64,
)
from visitant.numerics.truncated_normal import (
    TruncatedNormal,
    draw_open_uniform,
    truncate_one_sided,
    truncate_two_sided,
)

type Truncate = Callable[[Array, Array, Array], TruncatedNormal]
LEAPFROG_STEPS = 6


def update_utilities(key: Array, problem: Problem, state: State, is_greedy: Array) -> State:
    """Redraw y*, with the population means and scales of the activity parameters."""
    shape, priors, population = problem.shape, problem.priors, state.population
    structure, rows = shape.structure, problem.schedule.cell_customer
    activity_count = len(structure.activities)
    columns = _map_activity_columns(structure)
    used = columns >= 0

    # Per cell, each of an activity's means multiplies a block indicator, and each scale also
    # multiplies the customer's standardised value. Outsiders are outside the population, so these
    # are 0.
    indicators = to_float32(build_block_indicators(problem) * (rows < shape.member_count)[None, :])
    member = jnp.minimum(rows, shape.member_count - 1)
    standard = state.standard[member, structure.activity_columns].T
    utility = problem.compute_cell_utility(state).T
    offset = jnp.hstack([(population.mean - priors.mean)[0][columns], population.scale[columns]])
    offset *= np.tile(used, 2)
    prior_sd = jnp.hstack([priors.parameter_sd[columns], priors.heterogeneity[columns]])
    prior_precision = prior_sd**-2

    whitener = state.noise.whitener
    precision = whitener.T @ whitener
    sd = to_float32(jnp.diagonal(precision) ** -0.5)
    regression = to_float32(jnp.eye(activity_count) - precision / jnp.diagonal(precision)[:, None])
    move_key, draw_key = jax.random.split(key)
    noise = NewtonNoise.from_key(move_key, (activity_count,), offset.shape[1])
    draw_keys = jax.random.split(draw_key, activity_count)

    def update_activity(
        truncate: Truncate, residual: Array, activity: Array
    ) -> tuple[Array, Array]:
        is_active = indicators * jnp.asarray(used, jnp.float32)[activity][:, None]
        design = jnp.concatenate([is_active, is_active * standard[jnp.asarray(columns)[activity]]])
        shift = regression[activity] @ residual  # the noise's mean given the other activities
        scaled = design / sd[activity]

        def expand_density(step: Array) -> Expansion:
            centre = gather_rows(utility[activity] + to_float32(step) @ design, state.cell) + shift
            truncated = truncate(activity, centre, sd[activity])
            values = truncated.log_likelihood, truncated.mean, truncated.curvature
            terms = add_barrier([to_float32(x) for x in values])
            slope, curvature = (problem.sum_by_cell(state.cell, term) for term in terms[1:])
            unused: Any = None  # keeps the accept step from copying these arrays
            truncated = truncated._replace(log_likelihood=unused, mean=unused, curvature=unused)
            deviation = offset[activity] + step
            return Expansion(
                sum_float64(terms[0]) - (prior_precision[activity] * deviation**2).sum() / 2,
                to_float64(scaled @ slope) - prior_precision[activity] * deviation,
                to_float64((scaled * curvature[None, :]) @ scaled.T)
                + jnp.diag(prior_precision[activity]),
                truncated,
            )

        activity_noise = jax.tree.map(lambda x: x[activity], noise)
        step, truncated = run_newton_move(activity_noise, expand_density, is_greedy)
        uniform = add_barrier(draw_open_uniform(add_barrier(draw_keys[activity]), state.cell.shape))
        drawn = shift + sd[activity] * to_float32(truncated.compute_quantile(uniform))
        return residual.at[activity].set(add_barrier(drawn)), step

    def truncate_binary(activity: Array, centre: Array, sd: Array) -> TruncatedNormal:
        return truncate_one_sided(centre / sd, problem.positive[activity])

    def truncate_measured(activity: Array, centre: Array, sd: Array) -> TruncatedNormal:
        limits = (x[activity - structure.binary_count] for x in (problem.lower, problem.upper))
        centre, sd = to_float64(centre), to_float64(sd)
        return truncate_two_sided(*((to_float64(limit) - centre) / sd for limit in limits))

    residual, steps = state.residual, []
    for truncate, activities in (
        (truncate_binary, np.arange(structure.binary_count)),
        (truncate_measured, np.arange(structure.binary_count, activity_count)),
    ):
        if len(activities):
            residual, step = jax.lax.scan(partial(update_activity, truncate), residual, activities)
            steps.append(step)
    mean_step, scale_step = jnp.split(jnp.concatenate(steps), 2, axis=1)
    mean = population.mean.at[0, columns[used]].add(mean_step[used])
    scale = population.scale.at[columns[used]].add(scale_step[used])
    population = population._replace(mean=mean, scale=scale)
    return state._replace(population=population, residual=residual)


def build_block_indicators(problem: Problem) -> Array:
    """Blocks × cells: 1 where a block of intercepts or lifts applies."""
    state = problem.schedule.cell_state
    always = jnp.ones(len(state), jnp.float32)
    blocks = problem.shape.structure.blocks
    return jnp.stack([always if x.action is None else state[:, x.action] for x in blocks])


def _map_activity_columns(structure: Structure) -> Any:
    """Activities × blocks: the column of θ through which a block acts on an activity, or -1."""
    columns = np.full((len(structure.activities), len(structure.blocks)), -1)
    for number, block in enumerate(structure.blocks):
        columns[block.activities, number] = np.arange(block.columns.start, block.columns.stop)
    return columns


def compute_noise_log_density(problem: Problem, noise: NoiseState, scatter: Array) -> Array:
    """The residuals' log likelihood plus the log priors of `NoiseState`, up to a constant.

    The LKJ density and its Jacobian together give every diagonal element the same power.
    """
    whitener, visit_count = noise.whitener, problem.is_data.sum()
    likelihood = visit_count * jnp.log(jnp.diagonal(whitener)).sum()
    likelihood -= ((whitener @ scatter) * whitener).sum() / 2
    power = len(scatter) + 2 * problem.shape.priors.correlation - 1
    lkj = power * jnp.log(jnp.diagonal(noise.correlation_root)).sum()
    return likelihood + lkj + (noise.log_sd - jnp.exp(2 * noise.log_sd) / 2).sum()


def update_noise(
    key: Array, problem: Problem, state: State, step: Array, gain: Array
) -> tuple[State, Array]:
    """Move the correlations and noise scales, given the residuals' scatter matrix."""
    residual = add_barrier(jnp.where(problem.is_data[None], state.residual, 0))
    scatter = jax.lax.dot_general(residual, residual, (([1], [1]), ([], [])))
    scatter = to_float64(add_barrier(scatter))
    information = len(problem.seconds) + len(scatter) + 2 * problem.shape.priors.correlation
    below = jnp.tril(jnp.ones_like(scatter), -1) > 0
    mass = NoiseState(jnp.where(below, information, jnp.inf), jnp.array(2.0 * information))
    log_density = partial(compute_noise_log_density, problem, scatter=scatter)
    moved = run_hamiltonian_move(key, log_density, state.noise, mass, step, LEAPFROG_STEPS)
    return state._replace(noise=moved.position), adapt_step_size(step, moved.acceptance, gain)
