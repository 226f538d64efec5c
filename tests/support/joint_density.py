"""The closed population's joint log density, composed of the kernels' terms."""

import jax.numpy as jnp
from jax.scipy.special import gammaln

from visitant.inference.gibbs.kernels.arrivals import FixedVisits, compute_fixed_log_likelihood
from visitant.inference.gibbs.kernels.calendar import (
    compute_day_rates,
    compute_day_shape,
    compute_spread_log_prior,
)
from visitant.inference.gibbs.kernels.population import (
    compute_link_log_prior,
    compute_normal_log_prior,
)
from visitant.inference.gibbs.kernels.utilities import compute_noise_log_density
from visitant.numerics.precision import sum_float64, to_float64


def compute_joint_log_density(problem, state):
    """Up to a constant, over the fields of `State`, with the day factors in log space."""
    innovations = to_float64(state.standard) @ state.population.innovation_matrix.T
    value = compute_normal_log_prior(problem.priors, state.population.mean, state.population.scale)
    value += (
        compute_link_log_prior(problem.priors, state.population.links)
        - sum_float64(innovations**2) / 2
    )

    residual = to_float64(state.residual)
    value += compute_noise_log_density(problem, state.noise, residual @ residual.T)

    arrival = problem.compute_arrival_parameters(state)
    log_rate = problem.compute_cell_log_rate(arrival)
    fixed = FixedVisits.from_cells(problem, state.cell, state.cell >= 0)
    value += compute_fixed_log_likelihood(problem, arrival, log_rate, fixed)
    value -= sum_float64(jnp.exp(log_rate) * state.days.exposure)

    if problem.calendar_basis.shape[1]:
        days, shape = state.days, compute_day_shape(state.days.log_day_sd)
        value += problem.daily_visits @ jnp.log(
            compute_day_rates(problem, days) + (problem.open_weeks == 0)
        )
        value += (shape * (jnp.log(shape * days.factor) - days.factor) - gammaln(shape)).sum()
        value += (
            compute_spread_log_prior(problem, days.log_day_sd) - days.effects @ days.effects / 2
        )
    return value
