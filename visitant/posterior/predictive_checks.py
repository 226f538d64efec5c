"""Prior and posterior predictive checks: summaries of the observed log and of simulated logs."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from visitant.data.visits.calendar import ActiveSegments, build_active_segments
from visitant.data.visits.schedule import ALL_CUSTOMERS
from visitant.models.design import Design
from visitant.models.estimates import PosteriorMoments, Snapshot
from visitant.models.outcomes import compute_typical_utility
from visitant.models.settings import MIN_DAY_VARIANCE
from visitant.numerics.arrays import expand_ranges
from visitant.numerics.correlation_draws import draw_lkj_roots
from visitant.numerics.time_axis import SECONDS_PER_DAY
from visitant.posterior.record import Record
from visitant.posterior.scoring import Predictor

REPLICATES, PRIOR_REPLICATES = 50, 20
# Sample sizes that bound the cost of the checks.
MAX_CUSTOMERS, MAX_BASKETS, MAX_GAPS, MAX_PERIODS, MAX_PAIRED = 2000, 10_000, 50_000, 26, 30
MAX_SIMULATED = 50_000  # customers; totals are reweighted to all
GAP_QUANTILES = np.arange(1, 100) / 100


class SimulationParameters(NamedTuple):
    """One draw of the parameters of a simulated log, along the `Predictor`'s rows."""

    arrival: NDArray[Any]  # known customers only
    draw_activity_parameters: Callable[[NDArray[Any]], NDArray[Any]]  # of some distinct rows
    calendar: NDArray[Any]
    noise_covariance: NDArray[Any]
    has_unidentified_owners: bool


def compute_predictive_checks(
    rng: np.random.Generator, design: Design, record: Record
) -> dict[str, xr.Dataset]:
    """ArviZ's ``observed_data``, ``posterior_predictive`` and ``prior_predictive`` groups."""
    summarizer = LogSummarizer(rng, design, record)
    snapshots = record.snapshots.select_evenly_spaced(REPLICATES)
    observed = summarizer.build_dataset([summarizer.summarize_observed()])
    groups = {"observed_data": observed.squeeze(["chain", "draw"], drop=True)}
    for name, draws in {
        "posterior_predictive": map(summarizer.draw_posterior, snapshots),
        "prior_predictive": (summarizer.draw_prior() for _ in range(PRIOR_REPLICATES)),
    }.items():
        groups[name] = summarizer.build_dataset(list(map(summarizer.simulate_summaries, draws)))
    return groups


def _select_customers(record: Record, customers: NDArray[np.intp]) -> Record:
    """Restrict a record's parameters and sends to `customers`, which are ascending indices."""
    mean, variance, noise_sd = record.moments
    kept = np.isin(record.sends.customer, np.append(customers, ALL_CUSTOMERS))
    sends = record.sends.select_rows(kept)
    row = np.where(
        sends.customer == ALL_CUSTOMERS, ALL_CUSTOMERS, customers.searchsorted(sends.customer)
    )
    return replace(
        record,
        customers=record.customers[customers],
        windows=record.windows[customers],
        moments=PosteriorMoments(mean[customers], variance[customers], noise_sd),
        snapshots=record.snapshots._replace(arrival=record.snapshots.arrival[:, customers]),
        sends=sends._replace(customer=row),
    )


def _compute_period_exposure(
    segments: ActiveSegments, per_day: NDArray[Any], period: NDArray[np.intp]
) -> NDArray[np.float64]:
    """Periods × cells: the integral of `per_day`. Segments are split where they cross periods."""
    period_count, per_slice = period[-1] + 1, segments.slices.split_days(per_day)
    # Each broadcast pattern has its own periods here, which are folded together at the end.
    pattern, day = np.divmod(np.arange(len(per_slice)), len(per_day))
    period = pattern * period_count + period[day]
    first, last = period[segments.start_slice], period[segments.end_slice]
    segment, index = expand_ranges(first, last - first + 1)
    edges = np.append(0, per_slice.cumsum())[period.searchsorted(np.arange(period[-1] + 2))]
    start, end = segments.accumulate_slices(per_slice)
    overlap = np.minimum(end[segment], edges[index + 1]) - np.maximum(start[segment], edges[index])
    shape = period_count, segments.cell.max() + 1
    key = index % period_count * shape[1] + segments.cell[segment]
    return np.bincount(key, overlap.clip(min=0), shape[0] * shape[1]).reshape(shape)


class LogSummarizer:
    """Computes the same summaries of the observed log and of simulated logs."""

    def __init__(self, rng: np.random.Generator, design: Design, record: Record):
        self.customers = np.arange(len(design.customers))
        if len(self.customers) > MAX_SIMULATED:
            self.customers = np.sort(rng.permutation(self.customers)[:MAX_SIMULATED])
            record = _select_customers(record, self.customers)
        self.rng, self.design, self.record = rng, design, record
        self.predictor = Predictor.from_record(record)
        schedule, known_count = self.predictor.schedule, len(self.customers)
        day_count, self.is_known = len(design.calendar.dates), schedule.cell_customer < known_count
        self.sampling_weight = np.where(self.is_known, len(design.customers) / known_count, 1)
        days_per_period = 7 * -(-day_count // (7 * MAX_PERIODS)) if day_count > 28 else 1
        self.period = np.arange(day_count) // days_per_period
        segments = build_active_segments(schedule, design.calendar)
        self.mean_per_day = record.snapshots.calendar.mean(axis=0) * design.calendar.weeks
        # Periods × cells, under the mean calendar; a replicate scales each period to its own.
        self.period_exposure = _compute_period_exposure(segments, self.mean_per_day, self.period)
        self.sampled_customers = np.sort(rng.permutation(known_count)[:MAX_CUSTOMERS])
        is_sampled = np.isin(schedule.cell_customer[segments.cell], self.sampled_customers)
        self.segments = segments.map_columns(lambda column: column[is_sampled])
        mean, variance, _ = record.moments.append_rows(record.unidentified.moments)
        columns = design.structure.activity_columns
        self.activity_moments = np.array([mean[:, columns], np.sqrt(variance[:, columns])], "f4")
        self.basket_count = min(len(design.visits), MAX_BASKETS)
        self.pairs = np.triu_indices(min(len(design.outcomes), MAX_PAIRED), 1)

    def summarize_observed(self) -> dict[str, NDArray[Any]]:
        """Summarize the observed log."""
        design = self.design
        identified = np.flatnonzero(~design.anonymous[: design.observed_count])
        identified = identified[
            np.isin(design.observed_owner[identified], self.customers[self.sampled_customers])
        ]
        owner = design.observed_owner[identified]
        day = design.calendar.find_days(design.seconds)
        sample = self.rng.permutation(len(day))[: self.basket_count]
        return self._compute_summaries(
            np.bincount(owner, minlength=len(design.customers))[self.customers],
            (owner, design.seconds[identified]),
            compute_typical_utility(*design.compute_bounds(sample)),
            [
                np.bincount(self.period[day], weight, self.period[-1] + 1)
                for weight in (~design.anonymous, design.anonymous)
            ],
        )

    def simulate_summaries(self, parameters: SimulationParameters) -> dict[str, NDArray[Any]]:
        """Summarize a log simulated from `parameters`."""
        rng, design, schedule = self.rng, self.design, self.predictor.schedule
        rates = np.nan_to_num(self.predictor.compute_rates(parameters.arrival.clip(-20, 12))).clip(
            max=1e6
        )
        rates *= parameters.has_unidentified_owners | self.is_known
        per_day = parameters.calendar * design.calendar.weeks
        per_slice = self.segments.slices.split_days(per_day)
        start, end = self.segments.accumulate_slices(per_slice)
        exposure = (end - start).clip(min=0)
        segment_owner = schedule.cell_customer[self.segments.cell]
        counts = rng.poisson(rates[0, self.segments.cell] * exposure)
        rates *= self.sampling_weight

        # Times invert the cumulative exposure, for the first MAX_GAPS visits.
        segment = np.repeat(
            np.arange(len(counts)), np.diff(counts.cumsum().clip(max=MAX_GAPS), prepend=0)
        )
        elapsed = start[segment] + rng.random(len(segment)) * exposure[segment]
        times = np.interp(elapsed, np.append(0, per_slice.cumsum()), self.segments.slices.edges)
        seconds = schedule.clock.restore_times(times)

        totals = (np.bincount(self.period, x) for x in (per_day, self.mean_per_day))
        period_factor = next(totals) / next(totals).clip(min=1e-300)
        weight = rates.sum(axis=0) * (period_factor @ self.period_exposure) + 1e-300
        cell = weight.cumsum().searchsorted(np.sort(rng.random(self.basket_count)) * weight.sum())
        cell = cell.clip(max=len(weight) - 1)
        rows, row_index = np.unique(schedule.cell_customer[cell], return_inverse=True)
        utility = design.structure.compute_utility(
            parameters.draw_activity_parameters(rows)[row_index], schedule.cell_state[cell]
        )
        root = np.linalg.cholesky(
            parameters.noise_covariance.astype(float) + 1e-6 * np.eye(utility.shape[1])
        )
        return self._compute_summaries(
            np.bincount(segment_owner, counts, len(self.customers)),
            (segment_owner[segment], seconds),
            utility + rng.standard_normal(utility.shape, np.float32) @ root.T.astype(np.float32),
            list(rng.poisson(rates @ self.period_exposure.T * period_factor)),
        )

    def draw_posterior(self, snapshot: int) -> SimulationParameters:
        """Return a snapshot, with activity parameters drawn from their posterior moments."""
        mean, sd = self.activity_moments

        def draw_rows(rows: NDArray[Any]) -> NDArray[Any]:
            noise = self.rng.standard_normal((len(rows), mean.shape[1]), np.float32)
            return np.asarray(mean[rows] + sd[rows] * noise)

        kept = Snapshot(*(field[snapshot] for field in self.record.snapshots))
        return SimulationParameters(
            kept.arrival,
            draw_rows,
            kept.calendar,
            kept.noise_covariance,
            has_unidentified_owners=True,
        )

    def draw_prior(self) -> SimulationParameters:
        """Draw the known customers' parameters from the priors."""
        rng, design, priors = self.rng, self.design, self.design.priors
        settings = design.settings.priors
        size, known_count = len(priors.parameter_sd), len(self.customers)
        links = np.tril(priors.link_scale * rng.standard_cauchy((size, size)), -1)
        root = rng.normal(0, priors.heterogeneity)[:, None] * np.linalg.inv(np.eye(size) - links)
        theta = rng.standard_normal((len(self.predictor.windows), size)) @ root.T
        coefficients = rng.normal(priors.mean, priors.coefficient_sd)
        theta[:known_count] += design.covariates.to_numpy()[self.customers] @ coefficients

        basis = design.calendar_basis
        calendar = np.exp(basis @ rng.standard_normal(basis.shape[1])) * design.calendar.is_open
        if design.settings.calendar:
            variance = rng.normal(0, settings.day_noise) ** 2 + MIN_DAY_VARIANCE
            calendar *= rng.gamma(1 / variance, variance, len(calendar))
        activity_count = len(design.outcomes)
        is_binary = np.arange(activity_count) < design.structure.binary_count
        sd = np.where(is_binary, 1, rng.standard_normal(activity_count))
        rows = sd[:, None] * draw_lkj_roots(rng, activity_count, settings.correlation, 1)[0]
        noise = rows @ rows.T
        activity_parameters, arrival = np.split(
            theta, [design.structure.activity_parameter_count], axis=1
        )
        return SimulationParameters(
            arrival[:known_count],
            activity_parameters.__getitem__,
            calendar,
            noise,
            has_unidentified_owners=False,
        )

    def build_dataset(self, replicates: list[dict[str, NDArray[Any]]]) -> xr.Dataset:
        """Label the summaries, with one chain of replicates."""
        design, names = self.design, self.design.structure.activities
        labels: dict[str, tuple[str, Any]] = {
            "visits_per_customer": (
                "customer",
                self.record.customers[self.sampled_customers].tolist(),
            ),
            "gap_days": ("gap_quantile", GAP_QUANTILES),
            "activity_share": ("activity_name", list(names)),
            "co_occurrence": ("activity_pair", design.structure.format_pair_names(*self.pairs)),
            "anonymous_share": (
                "period",
                design.calendar.dates[np.unique(self.period, return_index=True)[1]].to_numpy(),
            ),
        }
        labels = {name: label for name, label in labels.items() if len(label[1])}
        variables = {
            name: (
                ("chain", "draw", dimension),
                np.array([[replicate[name] for replicate in replicates]]),
            )
            for name, (dimension, _) in labels.items()
        }
        return xr.Dataset(
            variables, {"chain": [0], "draw": range(len(replicates)), **dict(labels.values())}
        )

    def _compute_summaries(
        self,
        counts: NDArray[Any],
        owner_times: tuple[Any, Any],
        utility: NDArray[Any],
        period_visits: list[NDArray[Any]],
    ) -> dict[str, NDArray[Any]]:
        owner, seconds = owner_times
        order = np.argsort(owner * 2.0**31 + seconds)
        gaps = np.diff(seconds[order])[np.diff(owner[order]) == 0] / SECONDS_PER_DAY
        present = (utility > 0).astype(np.float32)
        identified, anonymous = period_visits
        return {
            "visits_per_customer": counts[self.sampled_customers].astype(np.int64),
            "gap_days": np.quantile(gaps, GAP_QUANTILES) if len(gaps) else GAP_QUANTILES * np.nan,
            "activity_share": present.mean(axis=0),
            "co_occurrence": (present.T @ present)[self.pairs] / len(present),
            "anonymous_share": anonymous / (identified + anonymous).clip(min=1),
        }
