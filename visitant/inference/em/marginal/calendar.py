"""The calendar given the customers' rates: a negative binomial regression of the daily visits.

The mean rate and the mean lifts are free in it, so that a lift that the calendar could explain
gets the extra variance.
"""

from typing import NamedTuple

import numpy as np
from scipy import linalg, special

from visitant.models.design import Design
from visitant.numerics.arrays import Floats

NEWTON_STEPS = 6
DAY_SPREADS = np.geomspace(1e-3, 3, 160)


class CalendarFit(NamedTuple):
    """A normal approximation to the calendar's effects, and the posterior of its day factors."""

    effects: Floats
    effect_covariance: Floats
    lift_covariance: Floats  # what the calendar adds to that of the mean log lifts
    expected: Floats  # each day's visits at a day factor of 1
    spread_distribution: Floats  # the cumulative posterior of the day spread at `DAY_SPREADS`

    def compute_daily_rates(self, design: Design) -> Floats:
        """Each day's posterior mean rate, scaled to a mean of 1."""
        variance = np.interp(0.5, self.spread_distribution, DAY_SPREADS) ** 2
        factor = (1 + variance * design.daily_visits) / (1 + variance * self.expected)
        return normalise_daily_rates(design, np.exp(design.calendar_basis @ self.effects) * factor)

    def draw_daily_rates(
        self, rng: np.random.Generator, design: Design, count: int
    ) -> tuple[Floats, Floats]:
        """Draws × days, and the day spread of each draw."""
        spread = np.interp(rng.random(count), self.spread_distribution, DAY_SPREADS)
        deviation = rng.multivariate_normal(
            0 * self.effects, self.effect_covariance, count, method="cholesky"
        )
        change = np.exp(deviation @ design.calendar_basis.T)
        change *= (self.expected.sum() / (change @ self.expected))[:, None]
        shape = spread[:, None] ** -2
        factor = rng.gamma(shape + design.daily_visits) / (shape + self.expected * change)
        smooth = np.exp(design.calendar_basis @ self.effects) * change
        return normalise_daily_rates(design, smooth * factor), spread


def normalise_daily_rates(design: Design, rates: Floats) -> Floats:
    """Set closed days to 0, and scale the last axis to a mean of 1 over the log."""
    rates, weeks = rates * design.calendar.is_open, design.calendar.weeks
    return np.asarray(rates / (rates @ weeks / weeks.sum())[..., None])


def fit_calendar(design: Design, cell_rate: Floats) -> CalendarFit:
    """Fit the calendar, where `cell_rate` is each schedule cell's expected visits per week."""
    basis, visits, segments = design.calendar_basis, design.daily_visits, design.segments
    actions = design.schedule.cell_state[:, design.structure.arrival_effects]
    state = np.column_stack([np.ones(len(actions)), actions])
    state_count, state_visits = state.shape[1], state[design.observed_cell].sum(axis=0)
    prior_precision = np.append(np.full(state_count, 1.0), np.ones(basis.shape[1]))
    point, variance = np.zeros(len(prior_precision)), design.settings.priors.day_noise**2
    for _ in range(NEWTON_STEPS):
        rate = cell_rate * np.exp(state @ point[:state_count])
        per_day = np.exp(basis @ point[state_count:]) * design.open_weeks
        by_state = np.column_stack([segments.sum_by_day(rate * x) for x in state.T])
        by_state *= per_day[:, None]
        expected = by_state[:, 0]
        factor = (1 + variance * visits) / (1 + variance * expected)
        # Days × parameters: the derivative of each day's expected visits.
        derivative = factor[:, None] * np.hstack([by_state, expected[:, None] * basis])
        cell_visits = rate * segments.compute_exposure(per_day * factor)
        state_information = state.T @ (cell_visits[:, None] * state)
        information = linalg.block_diag(state_information, np.zeros((basis.shape[1],) * 2))
        information[state_count:] = basis.T @ derivative
        information[:state_count, state_count:] = information[state_count:, :state_count].T
        information -= derivative.T @ (derivative * (variance / (1 + variance * visits))[:, None])
        covariance = np.linalg.inv(information + np.diag(prior_precision))
        gradient = np.append(state_visits, visits @ basis) - derivative.sum(axis=0)
        step = covariance @ (gradient - prior_precision * point)
        length = max(np.abs(basis @ step[state_count:]).max(), np.abs(step[:state_count]).max())
        point += step / max(length, 1)
        distribution = _compute_spread_distribution(design, expected)
        variance = np.interp(0.5, distribution, DAY_SPREADS) ** 2

    conditional = np.linalg.inv(state_information + np.diag(prior_precision[:state_count]))
    return CalendarFit(
        effects=point[state_count:],
        effect_covariance=covariance[state_count:, state_count:],
        lift_covariance=(covariance[:state_count, :state_count] - conditional)[1:, 1:],
        expected=expected,
        spread_distribution=distribution,
    )


def _compute_spread_distribution(design: Design, expected: Floats) -> Floats:
    shape, visits = DAY_SPREADS[:, None] ** -2, design.daily_visits
    log_likelihood = special.gammaln(shape + visits) - special.gammaln(shape)
    log_likelihood += shape * np.log(shape) - (shape + visits) * np.log(shape + expected)
    log_prior = -((DAY_SPREADS / design.settings.priors.day_noise) ** 2) / 2
    density = special.softmax(log_likelihood.sum(axis=1) + log_prior) * DAY_SPREADS
    cumulative = density.cumsum() - density / 2
    return np.asarray(cumulative / density.sum())
