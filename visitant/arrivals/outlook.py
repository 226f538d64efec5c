"""Each customer's state at the end of the log: all that a forecast needs."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from visitant.arrivals import filter as filtering
from visitant.arrivals.bursts import estimate_burst_sizes
from visitant.arrivals.density import ArrivalLikelihood
from visitant.arrivals.design import ArrivalDesign
from visitant.arrivals.filter import DRIFTS, FIRST_LIFT, RATE, FilterOutputs
from visitant.arrivals.population import Population
from visitant.arrivals.rate_covariates import Scaling
from visitant.data.visits.schedule import ABSENT
from visitant.numerics.arrays import Flags, Floats
from visitant.numerics.time_axis import SECONDS_PER_WEEK

RECENT_DAYS = 28


class CustomerStates(NamedTuple):
    """Arrays along the known customers. Rates are a week, without marketing."""

    probability_active: Floats
    mean: Floats  # × (log rate, drifts), given that the customer is active
    covariance: Floats
    entry_rate: Floats  # the probability of being dormant, times the entry hazard
    tenure_weeks: Floats  # since the first visit
    burst_size: Floats
    exposed_share: Floats  # × actions: the share of their time under each


class Outlook(NamedTuple):
    """The customers' states, and the population's parameters that move them on."""

    customers: CustomerStates
    drift_variance: Floats
    dropout_shape: float
    dropout_weeks: float
    day_factor: Floats  # the fitted days' calendar without rate covariates; 0 where closed
    level_sd: float  # the sampling error of the log level over the last `RECENT_DAYS`
    covariate_effect: Floats  # per unit of each column
    covariate_scaling: Scaling
    own_covariate_count: int  # the first so many differ between customers


def build_outlook(
    population: Population, logs: Iterable[ArrivalDesign], log_factors: Floats, day_offset: Any = 0
) -> Outlook:
    """Average the filter over `logs`, which are draws of every visit's owner.

    `log_factors` turn the fitted log rate and log lifts into those of all visits, and `day_offset`
    does so for the log calendar.
    """
    mode = population.mode
    layout, design, vector = mode.likelihood.layout, mode.likelihood.design, mode.vector.copy()
    views = layout.split_vector(vector)
    views.coefficients[0] += log_factors + np.append(0, population.burst_lifts.mean(axis=0))
    group = layout.day_group
    views.day_noise[:] += np.bincount(group, day_offset + 0.0 * group) / np.bincount(group)
    weight = first = second = entry = tenure = burst_size = np.zeros(1)
    observed, log_count = mode.likelihood.filter_customers(vector), 0
    for log in logs:
        # Only the customers who gain a visit are filtered again.
        changed = np.flatnonzero(np.diff(log.timelines.first_visit - design.timelines.first_visit))
        outputs, log_count = FilterOutputs._make(map(np.copy, observed)), log_count + 1
        for column, values in zip(
            outputs, ArrivalLikelihood(log, changed).filter_customers(vector), strict=True
        ):
            column[changed] = values
        active, mean = outputs.probability_active + 1e-12, outputs.mean[:, :FIRST_LIFT]
        square = outputs.rate_covariance + mean[:, :, None] * mean[:, None]
        weight, first = weight + active, first + active[:, None] * mean
        second, entry = second + active[:, None, None] * square, entry + outputs.probability_dormant
        tenure, burst_size = tenure + _compute_tenure(log), burst_size + estimate_burst_sizes(log)
    mean = first / weight[:, None]
    variance = np.exp(2 * views.log_sd)
    log_entry = design.customer_covariates @ views.coefficients[:, 0] + variance[RATE] / 2
    log_entry += layout.entry_basis[-1] @ views.entry
    last_segment = design.timelines.first_segment[1:] - 1
    is_present = design.timelines.segment_state[last_segment] != ABSENT
    states = CustomerStates(
        probability_active=is_present * (weight / log_count).clip(max=1),
        mean=mean,
        covariance=second / weight[:, None, None] - mean[:, :, None] * mean[:, None],
        entry_rate=is_present * entry / log_count * np.exp(log_entry),
        tenure_weeks=tenure / log_count,
        burst_size=burst_size / log_count,
        exposed_share=design.compute_exposed_shares(design.calendar.is_open),
    )
    shared_count = design.day_covariates.shape[1]
    log_day = mode.likelihood.compute_log_calendar(vector)
    log_day -= design.day_covariates @ views.day_effects[:shared_count]
    return Outlook(
        customers=CustomerStates._make(x.astype(np.float32) for x in states),
        drift_variance=variance[DRIFTS],
        dropout_shape=float(np.exp(views.lifecycle[filtering.LOG_DROPOUT_SHAPE])),
        dropout_weeks=float(np.exp(views.lifecycle[filtering.LOG_DROPOUT_WEEKS])),
        day_factor=np.exp(log_day) * design.calendar.is_open,
        level_sd=float((mode.likelihood.daily_visits[-RECENT_DAYS:].sum() + 1) ** -0.5),
        covariate_effect=population.rate_effects.mean(axis=0),
        covariate_scaling=design.covariate_scaling,
        own_covariate_count=len(views.state_effects),
    )


def build_static_outlook(
    log_rates: Floats, day_factor: Floats, is_present: Flags, shares: Floats
) -> Outlook:
    """The outlook of constant rates with no dropout, from draws × customers of `log_rates`."""
    count, rates, empty = len(is_present), np.exp(log_rates, dtype=float), np.zeros(0)
    mean, covariance = np.zeros((count, FIRST_LIFT)), np.zeros((count, FIRST_LIFT, FIRST_LIFT))
    covariance[:, RATE, RATE] = rates.var(axis=0) / rates.mean(axis=0) ** 2
    mean[:, RATE] = np.log(rates.mean(axis=0)) - covariance[:, RATE, RATE] / 2
    zeros = np.zeros(count)
    states = CustomerStates(
        is_present.astype(float), mean, covariance, zeros, zeros, zeros + 1, shares
    )
    return Outlook(
        states, np.zeros(FIRST_LIFT - 1), 0, 1, day_factor, 0, empty, Scaling((), empty, empty), 0
    )


def _compute_tenure(design: ArrivalDesign) -> Floats:
    first, length = design.timelines.first_visit, design.calendar.edges[-1]
    seconds = np.append(design.timelines.visit_seconds, 0)[first[:-1]]
    return np.where(np.diff(first) > 0, length - seconds, 0) / SECONDS_PER_WEEK
