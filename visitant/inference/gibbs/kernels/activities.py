"""Customers' activity intercepts and activity lifts, updated in turn with their population."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from visitant.inference.gibbs.kernels.moves import diagonalise_pair, draw_normal_step
from visitant.inference.gibbs.kernels.population import update_population
from visitant.inference.gibbs.kernels.utilities import build_block_indicators
from visitant.inference.gibbs.problem import Problem
from visitant.inference.gibbs.state import State
from visitant.numerics.precision import gather_rows, to_float32, to_float64

# A customer's activity lifts are weakly identified, so their links and scales mix slowly. A round
# does not read the visits, and so is cheap.
ROUNDS_WITH_LIFTS = 3


def update_activity_parameters(
    key: Array, problem: Problem, sums: tuple[Array, Array], state: State, cell_change: Array
) -> tuple[State, Array]:
    """Redraw each block for all customers, its covariate effects, and the outsiders' means.

    Within a block, customers' precisions differ only by a visit count, so they share one
    generalised eigendecomposition. `sums` is each cell's visit count and summed residuals, and
    `cell_change` the change in mean utilities since then, to be subtracted from the residuals.
    """
    shape, priors, rows = problem.shape, problem.priors, problem.schedule.cell_customer
    population, standard, outsiders = state.population, state.standard, state.outsiders
    whitener = state.noise.whitener
    noise_precision, prior_precision = whitener.T @ whitener, population.precision
    cell_visits, cell_residual = sums
    members = slice(shape.member_count)

    for block, indicator in zip(
        shape.structure.blocks, build_block_indicators(problem), strict=True
    ):
        key, customer_key, covariate_key, outsider_key = jax.random.split(key, 4)
        columns, activities = block.columns, np.array(block.activities)
        visits = problem.sum_by_row(indicator * cell_visits)[:, None]
        unexplained = indicator[:, None] * (cell_residual - cell_visits[:, None] * cell_change)
        slope = problem.sum_by_row(unexplained) @ to_float32(noise_precision[:, activities])
        curvature = noise_precision[np.ix_(activities, activities)]

        scale = population.scale[None, columns]
        scaled_curvature = scale.T * curvature * scale
        axes, values = diagonalise_pair(prior_precision[columns, columns], scaled_curvature)
        gradient = slope[members] * to_float32(scale)
        gradient -= standard @ to_float32(prior_precision[:, columns])
        precision = 1 + visits[members] * to_float32(values[None, :])
        step = draw_normal_step(customer_key, gradient @ to_float32(axes), precision)
        step = step @ to_float32(axes.T)
        standard = standard.at[:, columns].add(step)
        change = step * to_float32(scale)

        if state.covariates.shape[1] > 1:
            # Non-centred, so that covariate effects mix even where heterogeneity is small.
            remaining = slope[members] - visits[members] * (change @ to_float32(curvature))
            gradient = to_float64(state.covariates.T @ remaining)
            gradient -= ((population.mean - priors.mean) / priors.coefficient_sd**2)[:, columns]
            gram = to_float64(state.covariates.T @ (visits[members] * state.covariates))
            left, left_values = diagonalise_pair(jnp.diag(priors.covariate_sd**-2), gram)
            mean_precision = jnp.diag(priors.parameter_sd[columns] ** -2)
            right, right_values = diagonalise_pair(mean_precision, curvature)
            precision = 1 + jnp.outer(left_values, right_values)
            step = draw_normal_step(covariate_key, left.T @ gradient @ right, precision)
            step = left @ step @ right.T
            population = population._replace(mean=population.mean.at[:, columns].add(step))
            change += state.covariates @ to_float32(step)

        outsider_change = jnp.zeros((shape.outsider_count, len(activities)))
        if block.action is None and shape.outsider_count:
            prior = shape.priors.activity
            axes, values = diagonalise_pair(jnp.eye(len(activities)) / prior.sd**2, curvature)
            gradient = to_float64(slope[members.stop :])
            gradient -= (outsiders.utility - prior.mean) / prior.sd**2
            precision = 1 + to_float64(visits[members.stop :]) * values[None, :]
            outsider_change = draw_normal_step(outsider_key, gradient @ axes, precision) @ axes.T
            outsiders = outsiders._replace(utility=outsiders.utility + outsider_change)

        change = jnp.concatenate([change, to_float32(outsider_change)])
        if len(activities) < cell_change.shape[1] or (np.diff(activities) < 0).any():
            change = change @ shape.structure.build_block_matrix(block)
        cell_change += indicator[:, None] * change[rows]

    state = state._replace(population=population, standard=standard, outsiders=outsiders)
    return state, cell_change


def update_hierarchy(key: Array, problem: Problem, state: State) -> State:
    """Redraw both levels given utilities and owners; `redraw_augmented` must follow."""
    structure = problem.shape.structure
    if not structure.activities:
        return update_population(key, problem, state)
    # One activity at a time, since transposing the residuals would cost more than the rest.
    cell_residual = jax.lax.map(partial(problem.sum_by_cell, state.cell), state.residual).T
    sums = problem.count_cell_visits(state.cell), cell_residual

    def run_round(carry: tuple[State, Array], keys: Array) -> tuple[tuple[State, Array], None]:
        state, cell_change = update_activity_parameters(keys[0], problem, sums, *carry)
        return (update_population(keys[1], problem, state), cell_change), None

    keys = jax.random.split(key, (ROUNDS_WITH_LIFTS if structure.activity_effects else 1, 2))
    state, cell_change = jax.lax.scan(run_round, (state, jnp.zeros_like(cell_residual)), keys)[0]
    change = jax.lax.map(partial(gather_rows, index=state.cell), cell_change.T)
    return state._replace(residual=state.residual - change)
