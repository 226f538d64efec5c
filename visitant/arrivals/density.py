"""The log posterior density of the population's parameters, with every customer integrated out."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from visitant.arrivals.design import ArrivalDesign
from visitant.arrivals.filter import DRIFTS, LIFTS, RATE, FilterInputs, FilterOutputs, run_filter
from visitant.arrivals.parameters import Layout, Parameters
from visitant.arrivals.steps import STRATUM_COUNT, Steps, build_steps
from visitant.numerics.arrays import Floats

CHUNK_CUSTOMERS, MAX_CHUNKS = 1024, 16
MAX_LOG_SD, MAX_LOG_CALENDAR = 2.5, 15.0  # keep a line search's trial points finite


class Evaluation(NamedTuple):
    """The log likelihood and its gradient."""

    value: float
    gradient: Floats
    customer_slopes: Floats  # customers × (log rate, log lifts)
    day_slopes: Floats  # in each day's log calendar factor


class CalendarSpreads(NamedTuple):
    """The sd of the day factors, and the factor on the prior sds of the seasonal waves."""

    day: float
    season: float


class ArrivalLikelihood:
    """The marginal likelihood of some customers' visits; by default, of all."""

    def __init__(self, design: ArrivalDesign, customers: NDArray[np.intp] | None = None):
        self.design, self.layout = design, Layout(design)
        self._customers = np.arange(design.customer_count) if customers is None else customers
        self.covariates = design.customer_covariates[self._customers]
        chunk_count = int(np.clip(np.ceil(len(self._customers) / CHUNK_CUSTOMERS), 1, MAX_CHUNKS))
        self._rows = np.array_split(np.arange(len(self._customers)), chunk_count)
        self._steps: list[Steps] = []  # of each chunk, kept once a gradient has needed them
        self._last: tuple[Any, Any] = None, None  # a vector and its evaluation

    @cached_property
    def daily_visits(self) -> Floats:
        """Each day's visits that the likelihood scores."""
        seconds = []
        for steps in self._keep_steps():
            visits = np.flatnonzero(steps.start == steps.end)
            customer = steps.first.searchsorted(visits, "right") - 1
            seconds.append(steps.start[visits[visits >= steps.first_scored[customer]]])
        return np.histogram(np.concatenate(seconds), self.design.calendar.edges)[0].astype(float)

    def release_steps(self) -> None:
        """Free the steps, which are most of this object's memory, until they are needed again."""
        self._steps = []

    def compute_log_calendar(self, vector: Floats) -> Floats:
        """Each day's log factor, for a vector with any leading axes."""
        views = self.layout.split_vector(vector)
        total = (
            views.day_effects @ self.layout.day_basis.T
            + views.day_noise[..., self.layout.day_group]
        )
        return np.asarray(total.clip(-MAX_LOG_CALENDAR, MAX_LOG_CALENDAR))

    def filter_customers(self, vector: Floats) -> FilterOutputs:
        """Each customer's likelihood and final state."""
        results = self._run_filters(self._build_inputs(vector, 0), gradient=False)
        return FilterOutputs._make(map(np.concatenate, zip(*(x[0] for x in results), strict=True)))

    def evaluate(self, vector: Floats, day_offset: Any = 0) -> Evaluation:
        """The log likelihood at `vector`, with `day_offset` added to the log calendar."""
        if not np.any(day_offset) and np.array_equal(vector, self._last[0]):
            return cast(Evaluation, self._last[1])
        layout, inputs = self.layout, self._build_inputs(vector, day_offset)
        outputs, chunk_slopes = zip(*self._run_filters(inputs, gradient=True), strict=True)
        mean_slopes, *others = zip(*chunk_slopes, strict=True)
        slopes = FilterInputs(np.concatenate(mean_slopes), *(np.sum(x, axis=0) for x in others))
        customer_slopes = np.column_stack([slopes.mean[:, RATE], slopes.mean[:, LIFTS]])
        by_slice = (slopes.slice_weeks * inputs.slice_weeks).reshape(-1, len(self.daily_visits))
        day_slopes = self.daily_visits + by_slice.sum(axis=0)

        gradient = np.zeros_like(vector)
        views = layout.split_vector(gradient)
        views.coefficients[:] = self.covariates.T @ customer_slopes
        root = _build_root(layout.split_vector(vector))
        root_slope = (slopes.covariance + slopes.covariance.T) @ root
        views.log_sd[:], views.links[:] = (root_slope * root).diagonal(), root_slope[LIFTS, RATE]
        drift_slope = 2 * slopes.drift_variance - slopes.mean[:, RATE].sum()
        views.log_sd[DRIFTS] = drift_slope * inputs.drift_variance
        views.lifecycle[:] = slopes.lifecycle
        views.strata[:] = np.append(
            slopes.stratum_effect, slopes.state_effect @ self.design.state_controls
        )
        views.entry[:] = slopes.log_entry @ layout.entry_basis
        views.state_effects[:] = slopes.state_effect @ self.design.state_covariates
        views.day_effects[:] = day_slopes @ layout.day_basis
        views.day_noise[:] = np.bincount(layout.day_group, day_slopes)
        value = self.daily_visits @ (self.compute_log_calendar(vector) + day_offset)
        value += sum(x.log_likelihood.sum() for x in outputs)
        evaluation = Evaluation(float(value), gradient, customer_slopes, day_slopes)
        if not np.any(day_offset):
            self._last = vector.copy(), evaluation
        return evaluation

    def _build_inputs(self, vector: Floats, day_offset: Any) -> FilterInputs:
        views, calendar = self.layout.split_vector(vector), self.design.calendar
        root, variance = _build_root(views), np.exp(2 * views.log_sd.clip(max=MAX_LOG_SD))
        mean, centre = (
            np.zeros((len(self.covariates), len(variance))),
            self.covariates @ views.coefficients,
        )
        # Each drift is a factor of mean 1.
        mean[:, RATE], mean[:, LIFTS] = centre[:, 0] - variance[DRIFTS].sum() / 2, centre[:, 1:]
        factor = np.exp(self.compute_log_calendar(vector) + day_offset)
        return FilterInputs(
            mean=mean,
            covariance=root @ root.T,
            drift_variance=variance[DRIFTS],
            slice_weeks=self.design.segments.slices.split_days(
                factor * calendar.weeks * calendar.is_open
            ),
            log_entry=self.layout.entry_basis @ views.entry,
            lifecycle=views.lifecycle.copy(),
            state_effect=self.design.state_covariates @ views.state_effects
            + self.design.state_controls @ views.strata[STRATUM_COUNT:],
            stratum_effect=views.strata[:STRATUM_COUNT].copy(),
        )

    def _run_filters(
        self, inputs: FilterInputs, gradient: bool
    ) -> list[tuple[FilterOutputs, FilterInputs]]:
        kept = self._keep_steps() if gradient else self._steps

        def run_chunk(index: int) -> tuple[FilterOutputs, FilterInputs]:
            chunk = inputs._replace(mean=inputs.mean[self._rows[index]])
            steps = kept[index] if kept else self._build_steps(index)
            return run_filter(steps, self.design.tables.slice_unit, chunk, gradient=gradient)

        return self._map_chunks(run_chunk)

    def _keep_steps(self) -> list[Steps]:
        self._steps = self._steps or self._map_chunks(self._build_steps)
        return self._steps

    def _build_steps(self, index: int) -> Steps:
        customers = self._customers[self._rows[index]]
        return build_steps(self.design.timelines, self.design.tables, customers)

    def _map_chunks[Result](self, function: Callable[[int], Result]) -> list[Result]:
        if len(self._rows) == 1:
            return [function(0)]
        with ThreadPoolExecutor(os.process_cpu_count()) as pool:
            return list(pool.map(function, range(len(self._rows))))


def _build_root(views: Parameters) -> Floats:
    """The Cholesky factor of the latent vector's covariance, without the drifts."""
    root = np.diag(np.exp(views.log_sd.clip(max=MAX_LOG_SD)))
    root[DRIFTS], root[LIFTS, RATE] = 0, views.links
    return root


def evaluate_prior(
    layout: Layout, vector: Floats, spreads: CalendarSpreads
) -> tuple[Floats, Floats, Floats]:
    """Each parameter's log prior density, its slope and its curvature."""
    mean, sd = map(np.copy, layout.prior)
    sd[layout.season_indices] = spreads.season
    standard = (vector - mean) / sd
    terms = np.array([-(standard**2) / 2, -standard / sd, sd**-2])
    # A half-normal sd and a gamma day factor, each as the density of its logarithm.
    log_sd, log_factor = standard[layout.indices.log_sd], vector[layout.indices.day_noise]
    variance, factor = np.exp(2 * log_sd.clip(max=100)), np.exp(log_factor.clip(max=100))
    terms[:, layout.indices.log_sd] = log_sd - variance / 2, 1 - variance, 2 * variance
    day_terms = np.array([1 + log_factor - factor, 1 - factor, factor])
    terms[:, layout.indices.day_noise] = day_terms / spreads.day**2
    return terms[0], terms[1], terms[2]
