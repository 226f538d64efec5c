"""Repeats within bursts, which the filter skips: their number, and the effects on it."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from visitant.arrivals.design import ArrivalDesign
from visitant.numerics.arrays import Floats
from visitant.numerics.time_axis import SECONDS_PER_WEEK

# A customer's burst size is shrunk to the population's with the weight of this many bursts.
PRIOR_COUNT = 10
EFFECT_SD = 0.2  # of the normal prior on an effect on the size of bursts


def estimate_burst_sizes(design: ArrivalDesign) -> Floats:
    """Each customer's visits per filtered visit, beyond those of a Poisson process."""
    first, size, expected = _list_bursts(design, 0)
    owner = design.visit_owner[first]
    visits, bursts = (np.bincount(owner, x, design.customer_count) for x in (size, expected))
    prior = max(visits.sum() / bursts.sum(), 1)
    return np.asarray(((visits + PRIOR_COUNT * prior) / (bursts + PRIOR_COUNT)).clip(min=1))


def draw_burst_effects(rng: np.random.Generator, design: ArrivalDesign, effects: Floats) -> Floats:
    """Draws × (actions, rate covariates): the effect on all visits, less the filter's `effects`.

    It is one step of a Poisson regression of the bursts' sizes, within customers where they have a
    contrast.
    """
    owner, day = design.visit_owner, design.calendar.find_days(design.timelines.visit_seconds)
    columns = [
        *design.visit_actions,
        *design.state_covariates.T[:, design.visit_state],
        *design.day_covariates.T[:, day],
    ]
    first, size, expected = _list_bursts(
        design, effects.mean(axis=0) @ np.reshape(columns, (len(columns), len(day)))
    )
    owner, draws = owner[first], np.zeros_like(effects)
    for index, column in enumerate(columns):
        is_between = index < design.action_count and design.is_between_customers[index]
        group = 0 * owner if is_between else owner
        share = expected / np.bincount(group, expected)[group]
        fitted = share * np.bincount(group, size)[group]
        centred = column[first] - np.bincount(group, share * column[first])[group]
        scores, information = np.bincount(owner, centred * (size - fitted)), centred**2 @ fitted
        if information > 1e-9:
            precision = information**2 / (scores @ scores + 1e-12)
            total = precision + EFFECT_SD**-2
            mean = scores.sum() / information * precision / total
            draws[:, index] = rng.normal(mean, total**-0.5, len(draws))
    return draws


def _list_bursts(design: ArrivalDesign, log_lift: Any) -> tuple[NDArray[Any], ...]:
    """Each burst's first visit and size, and its mean size under a Poisson process.

    `log_lift` is the log of the factor on the rate at each visit.
    """
    seconds, owner = design.timelines.visit_seconds, design.visit_owner
    is_same = np.diff(owner, prepend=-1) == 0
    gap, lift = np.diff(seconds, prepend=0) * is_same, np.exp(log_lift)
    first = np.flatnonzero(~is_same | (gap > design.tables.burst_seconds))
    span = np.bincount(owner, gap) + SECONDS_PER_WEEK
    rate = ((np.bincount(owner, is_same / lift) / span)[owner] * lift)[first]
    expected = np.exp((rate * max(design.tables.burst_seconds, 0)).clip(max=1))
    return first, np.diff(first, append=len(owner)), expected
