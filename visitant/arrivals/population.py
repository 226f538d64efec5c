"""Fit the arrival model's population."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.sparse import linalg as sparse_linalg

from visitant.arrivals.bursts import draw_burst_effects
from visitant.arrivals.density import ArrivalLikelihood, CalendarSpreads, evaluate_prior
from visitant.arrivals.design import ArrivalDesign
from visitant.arrivals.filter import LIFTS
from visitant.arrivals.laplace import (
    SPREAD_GRID,
    TOLERANCE,
    Approximation,
    compute_day_spread_posterior,
    draw_vectors,
    find_mode,
)
from visitant.numerics.arrays import Flags, Floats

# A larger log starts from the mode of a sample of customers with about this many visits.
PILOT_SIZE, PILOT_TOLERANCE = 6000, 3.0
INFORMATION_SIZE = 60_000  # likewise, of the sample on which the curvature is measured
MAX_GROWTH = 16  # a very large log measures it on this fraction instead


class WarmStart(NamedTuple):
    """A mode, in a form that carries over to a longer log."""

    core: Floats  # the vector, without the links and the calendar's parameters
    log_calendar: Floats
    spreads: CalendarSpreads


class Population(NamedTuple):
    """The posterior of the parameter vector."""

    mode: Approximation
    draws: Floats
    day_spread: Floats
    burst_lifts: Floats  # draws × actions; see `draw_burst_effects`
    rate_effects: Floats  # draws × rate covariates, on all visits, per unit of their columns
    is_converged: bool
    stretch: float  # see `draw_vectors`

    @property
    def warm_start(self) -> WarmStart:
        """The mode, from which to fit a longer log."""
        likelihood, vector = self.mode.likelihood, self.mode.vector
        core = vector[likelihood.layout.warm_indices]
        return WarmStart(core, likelihood.compute_log_calendar(vector), self.mode.spreads)


def fit_population(
    rng: np.random.Generator, design: ArrivalDesign, draw_count: int, start: WarmStart | None = None
) -> Population:
    """Approximate the posterior, from `start` if one is given.

    The lifts of triggered actions come from a fit in which each recency stratum has its own rate,
    so that they compare customers with like histories. The rest is then fitted given those lifts.
    """
    likelihood = ArrivalLikelihood(design)
    layout = likelihood.layout
    is_free = layout.select_free(with_strata=bool(design.is_triggered.any()))
    mode = find_mode(_prepare_start(rng, likelihood, is_free, start))
    (draws, stretch), is_converged = draw_vectors(rng, mode, draw_count), mode.distance < TOLERANCE
    if design.is_triggered.any():
        is_free, vector = layout.select_free(with_strata=False), mode.vector.copy()
        views = layout.split_vector(is_free)
        views.coefficients[:, 1:] = views.log_sd[LIFTS] = views.links[:] = ~design.is_triggered
        vector[layout.indices.strata] = 0
        deviation = draws - mode.vector
        deviation[:, is_free] = deviation[:, layout.indices.strata] = 0
        mode = find_mode(replace(mode, vector=vector, is_free=is_free).refresh_information())
        draws, other_stretch = draw_vectors(rng, mode, draw_count)
        draws += deviation
        stretch, is_converged = (
            max(stretch, other_stretch),
            is_converged and mode.distance < TOLERANCE,
        )
    day_spread = rng.choice(SPREAD_GRID, draw_count, p=compute_day_spread_posterior(mode))
    views, shared_count = layout.split_vector(draws), design.day_covariates.shape[1]
    effects = np.hstack([views.state_effects, views.day_effects[:, :shared_count]])
    bursts = draw_burst_effects(rng, design, np.hstack([views.coefficients[:, 0, 1:], effects]))
    burst_lifts, burst_effects = np.split(bursts, [design.action_count], axis=1)
    return Population(
        mode, draws, day_spread, burst_lifts, effects + burst_effects, is_converged, stretch
    )


def describe_population(population: Population) -> str:
    """A sentence on the search for the mode, and on the check of the approximation."""
    if not population.is_converged:
        return "Not converged: the search for the arrival model's mode stopped short of it."
    if population.stretch < 1.1:
        return "The arrival model converged."
    return (
        "The arrival model converged, and a check of its normal approximation rescaled an interval "
        f"by a factor of {population.stretch:.2f}."
    )


def _prepare_start(
    rng: np.random.Generator, likelihood: ArrivalLikelihood, is_free: Flags, warm: WarmStart | None
) -> Approximation:
    design, layout = likelihood.design, likelihood.layout
    vector, days = layout.build_initial_vector(), layout.day_matrix
    spreads = CalendarSpreads(design.priors.day_noise, 0.5)
    if is_warm := warm is not None and len(warm.core) == len(layout.warm_indices):
        assert warm is not None
        spreads, core_size = warm.spreads, len(vector) - days.shape[1]
        # The calendar's parameters are the smallest under the prior that give the earlier days.
        variance = (is_free / evaluate_prior(layout, vector, spreads)[2])[core_size:]
        scaled = days[: len(warm.log_calendar)] * np.sqrt(variance)
        fitted = np.sqrt(variance) * sparse_linalg.lsqr(scaled, warm.log_calendar)[0]
        vector[layout.warm_indices], vector[core_size:] = warm.core, fitted
    start = Approximation(likelihood, vector, is_free, spreads, np.zeros(0))
    size = len(design.timelines.visit_seconds) + len(design.timelines.segment_start) / 4
    order = rng.permutation(design.customer_count)

    # Samples that grow in steps, each of which starts from the mode of the one before.
    sizes: list[float] = [PILOT_SIZE, INFORMATION_SIZE]
    if size / MAX_GROWTH > 3 * INFORMATION_SIZE:
        sizes.append(size / MAX_GROWTH)
    samples = [
        ArrivalLikelihood(design, np.sort(order[: int(np.ceil(len(order) * x / size))]))
        for x in sizes
        if 2 * x < size
    ]
    sample = samples[-1] if len(samples) > 1 else None
    if not samples or is_warm:
        return replace(start, sample=sample).refresh_information()
    start = replace(start, likelihood=samples[0]).refresh_information()
    for larger in (*samples[1:], likelihood):
        start = find_mode(start, PILOT_TOLERANCE)
        scale = len(larger.covariates) / len(start.likelihood.covariates)
        start = replace(start, likelihood=larger, information=start.information * scale)
    return replace(start, sample=sample)
