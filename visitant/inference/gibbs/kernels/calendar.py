"""The calendar b(t): weekdays, a smooth season, and each day's gamma-distributed factor."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import gammaln

from visitant.inference.gibbs.kernels import moves
from visitant.inference.gibbs.problem import Problem
from visitant.inference.gibbs.state import CalendarState, State
from visitant.models.settings import MIN_DAY_VARIANCE
from visitant.models.structure import LOG_RATE
from visitant.numerics.precision import to_float32, to_float64


def compute_day_rates(problem: Problem, days: CalendarState) -> Array:
    """Each day's rate multiplier times its length in weeks."""
    return problem.open_weeks * jnp.exp(problem.calendar_basis @ days.effects) * days.factor


def update_exposure(problem: Problem, days: CalendarState) -> CalendarState:
    """Recompute the cells' exposures from the calendar."""
    segments = problem.segments
    segment_exposure = segments.integrate_daily_values(compute_day_rates(problem, days))
    exposure = problem.sum_by_cell(segments.cell, segment_exposure)
    return days._replace(exposure=to_float32(jnp.maximum(exposure, 0)))


def compute_day_shape(log_day_sd: Array) -> Array:
    """The shape, and rate, of the gamma distribution of the days' factors."""
    return 1 / (jnp.exp(2 * log_day_sd) + MIN_DAY_VARIANCE)


def compute_spread_log_prior(problem: Problem, log_day_sd: Array) -> Array:
    """The half-normal log prior of the day factors' sd, in log space and up to a constant."""
    return log_day_sd - (jnp.exp(log_day_sd) / problem.shape.priors.day_noise) ** 2 / 2


def update_calendar(key: Array, problem: Problem, state: State, is_greedy: Array) -> State:
    """Redraw the calendar jointly with the mean log rate and lifts, which correlate with it.

    The days' factors are integrated out, which leaves a negative binomial regression.
    """
    shape, priors, basis = problem.shape, problem.priors, problem.calendar_basis
    move_key, spread_key, factor_key = jax.random.split(key, 3)
    first_lift = shape.structure.log_lift_columns.start
    columns = np.array([*(first_lift + x for x in shape.calendar_actions), LOG_RATE])
    indicators, intensity, group_visits = _compute_group_intensity(problem, state)
    visits, gamma_shape = problem.daily_visits, compute_day_shape(state.days.log_day_sd)

    effect_count = basis.shape[1]
    start = jnp.append(state.days.effects, (state.population.mean - priors.mean)[0, columns])
    prior_precision = jnp.append(jnp.ones(effect_count), priors.parameter_sd[columns] ** -2)
    visit_totals = jnp.append(visits @ basis, group_visits @ indicators)

    def expand_density(step: Array) -> moves.Expansion:
        group_intensity = intensity * jnp.exp(indicators @ step[effect_count:])[:, None]
        group_intensity *= jnp.exp(basis @ (start + step)[:effect_count])[None, :]
        expected = group_intensity.sum(axis=0)
        weight = (gamma_shape + visits) / (gamma_shape + expected)
        slopes = jnp.hstack([expected[:, None] * basis, group_intensity.T @ indicators])
        cross = (basis.T * weight[None, :]) @ slopes
        among_shifts = indicators.T @ ((group_intensity @ weight)[:, None] * indicators)
        second = jnp.vstack([cross, jnp.hstack([cross[:, effect_count:].T, among_shifts])])
        second -= slopes.T @ ((weight / (gamma_shape + expected))[:, None] * slopes)
        value = visit_totals @ step - (gamma_shape + visits) @ jnp.log1p(expected / gamma_shape)
        return moves.Expansion(
            value - prior_precision @ (start + step) ** 2 / 2,
            visit_totals - weight @ slopes - prior_precision * (start + step),
            second + jnp.diag(prior_precision),
            expected,
        )

    noise = moves.NewtonNoise.from_key(move_key, (), len(start))
    step, expected = moves.run_newton_move(noise, expand_density, is_greedy)

    def compute_spread_log_density(log_day_sd: Array) -> Array:
        trial = compute_day_shape(log_day_sd)
        day_log_density = (
            gammaln(trial + visits) - gammaln(trial) - visits * jnp.log(trial + expected)
        )
        day_log_density -= trial * jnp.log1p(expected / trial)
        return day_log_density.sum() + compute_spread_log_prior(problem, log_day_sd)

    log_day_sd = moves.run_random_walk(
        spread_key, compute_spread_log_density, state.days.log_day_sd
    )
    gamma_shape = compute_day_shape(log_day_sd)
    factor = jax.random.gamma(factor_key, gamma_shape + visits) / (gamma_shape + expected)
    effects = state.days.effects + step[:effect_count]
    days = state.days._replace(effects=effects, factor=factor, log_day_sd=log_day_sd)
    mean = state.population.mean.at[0, columns].add(step[effect_count:])
    population = state.population._replace(mean=mean)
    return state._replace(days=update_exposure(problem, days), population=population)


def _compute_group_intensity(problem: Problem, state: State) -> tuple[Array, Array, Array]:
    """Group cells by the lifts that apply, with outsiders last.

    Returns each group's indicators for those lifts and the rate, its expected visits on each day
    before the calendar, and its visit count.
    """
    shape, schedule, segments = problem.shape, problem.schedule, problem.segments
    action_count, slice_count = len(shape.calendar_actions), segments.slices.day_share.size
    actions = np.array(shape.structure.arrival_effects, int)[list(shape.calendar_actions)]
    bits = (np.arange(2**action_count)[:, None] >> np.arange(action_count)) & 1
    indicators = np.pad(np.pad(bits, ((0, 0), (0, 1)), constant_values=1), ((0, 1), (0, 0)))
    bit_values = 2 ** np.arange(action_count, dtype=np.float32)
    group = (schedule.cell_state[:, actions] @ bit_values).astype(int)
    group = jnp.where(schedule.cell_customer < shape.member_count, group, len(bits))

    rate = jnp.exp(problem.compute_cell_log_rate(problem.compute_arrival_parameters(state)))
    rate = jnp.where(problem.get_row_inclusion(state)[schedule.cell_customer], rate, 0)
    # Exposure is linear in the slices, so its transpose spreads the rates over them.
    offset = group[segments.cell] * slice_count
    shifted = segments._replace(
        start_slice=segments.start_slice + offset, end_slice=segments.end_slice + offset
    )
    transpose = jax.linear_transpose(
        shifted.accumulate_slices, jnp.zeros(len(indicators) * slice_count)
    )
    segment_rate = to_float64(rate[segments.cell])
    by_slice = transpose((-segment_rate, segment_rate))[0].reshape(-1, slice_count)
    intensity = segments.slices.merge_slices(by_slice)
    cell_counts = to_float64(problem.count_cell_visits(state.cell))
    visits = jax.ops.segment_sum(cell_counts, group, len(indicators))
    intensity = jnp.maximum(intensity, 0) * problem.open_weeks[None, :]
    return jnp.asarray(indicators, float), intensity, visits
