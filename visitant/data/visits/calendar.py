"""The days of a log: weekdays, seasons, closures, and each cell's exposure to them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy
from numpy.typing import NDArray

from visitant.data.visits.clock import DaySlices
from visitant.data.visits.schedule import ABSENT, Schedule
from visitant.numerics.arrays import Flags, Floats
from visitant.numerics.time_axis import SECONDS_PER_WEEK, count_seconds_since, localize_times

DAYS_PER_SEASON_TERM = 14
MAX_SEASON_TERMS = 52
# A run of days without visits is a closure if its expected visit count is at least this.
MIN_EXPECTED_CLOSURE_VISITS = 15


class Calendar(NamedTuple):
    """Local days, whose lengths differ at daylight saving transitions."""

    dates: pd.DatetimeIndex
    edges: NDArray[np.int64]  # (days + 1,) seconds from the log's start
    is_open: Flags

    @property
    def weeks(self) -> Floats:
        """Each day's length in weeks, the unit of every rate."""
        return np.diff(self.edges) / SECONDS_PER_WEEK

    def find_days(self, seconds: NDArray[Any]) -> NDArray[np.intp]:
        """Return the day index of each time. The log's end belongs to its last day."""
        return np.searchsorted(self.edges[1:-1], seconds, side="right")

    def build_weekday_basis(self) -> Floats:
        """Return days × 6 orthonormal contrasts of the weekdays."""
        return np.asarray(scipy.linalg.helmert(7).T[self.dates.day_of_week])

    def build_season_basis(self) -> Floats:
        """Return days × cosines, each divided by its frequency: the basis of a random walk."""
        day_count = len(self.dates)
        frequency = np.arange(1, min(day_count // DAYS_PER_SEASON_TERM, MAX_SEASON_TERMS) + 1)
        phase = np.pi * np.outer((np.arange(day_count) + 0.5) / day_count, frequency)
        return np.cos(phase) / frequency


class ActiveSegments(NamedTuple):
    """The schedule's segments inside customers' windows, as `slices` and fractions of one."""

    cell: Any
    start_slice: Any
    start_share: Any  # the fraction of that slice that has elapsed
    end_slice: Any
    end_share: Any
    slices: DaySlices

    def map_columns(self, function: Callable[[Any], Any]) -> ActiveSegments:
        """Apply `function` to each array that runs along the segments."""
        return ActiveSegments._make([*map(function, self[:-1]), self.slices])

    def integrate_daily_values(self, per_day: Any) -> Any:
        """Integrate daily totals over each segment, for NumPy, JAX or PyTensor arrays."""
        start, end = self.accumulate_slices(self.slices.split_days(per_day))
        return end - start

    def accumulate_slices(self, per_slice: Any) -> tuple[Any, Any]:
        """The integral of `per_slice` up to each segment's start, and up to its end."""
        cumulative = per_slice.cumsum() - per_slice
        return (
            cumulative[self.start_slice] + per_slice[self.start_slice] * self.start_share,
            cumulative[self.end_slice] + per_slice[self.end_slice] * self.end_share,
        )

    def sum_by_day(self, per_cell: NDArray[Any]) -> Floats:
        """Sum `per_cell` for each day, weighted by the fraction of the day that a cell covers."""
        weight, count = per_cell[self.cell], self.slices.day_share.size

        def sum_elapsed(index: NDArray[np.int32], share: Floats) -> Floats:
            totals = np.bincount(index, weight, count)
            later = totals[::-1].cumsum()[::-1] - totals
            return np.asarray(later + np.bincount(index, weight * share, count))

        until_end = sum_elapsed(self.end_slice, self.end_share)
        covered = until_end - sum_elapsed(self.start_slice, self.start_share)
        return np.asarray(self.slices.merge_slices(covered.clip(min=0)))

    def compute_exposure(self, per_day: Floats) -> Floats:
        """Integrate daily totals over each cell."""
        return np.maximum(np.bincount(self.cell, self.integrate_daily_values(per_day)), 0)


def build_calendar(start: pd.Timestamp, end: pd.Timestamp, seconds: NDArray[Any]) -> Calendar:
    """Build the days from `start` to `end`, inferring closures from the visits at `seconds`."""
    dates = pd.date_range(start.tz_localize(None).floor("D"), end.tz_localize(None).floor("D"))
    edges = count_seconds_since(start, localize_times(dates, start.tz))
    visits, weekday = np.histogram(seconds, edges)[0], dates[:-1].day_of_week.to_numpy()
    return Calendar(dates[:-1], edges, ~_find_closed_days(visits, weekday))


def build_active_segments(schedule: Schedule, calendar: Calendar) -> ActiveSegments:
    is_active, slices = schedule.segment_cell != ABSENT, schedule.clock.slice_days(calendar.edges)
    return ActiveSegments(
        schedule.segment_cell[is_active],
        *slices.locate_times(schedule.segment_start[is_active]),
        *slices.locate_times(schedule.segment_end[is_active]),
        slices,
    )


def _find_closed_days(visits: NDArray[np.int64], weekday: NDArray[np.int32]) -> Flags:
    is_empty = visits == 0
    min_day_count = MIN_EXPECTED_CLOSURE_VISITS / visits.mean()
    run_index = np.cumsum(~is_empty)
    is_long_run = np.bincount(run_index, is_empty)[run_index] >= min_day_count
    is_closed = (np.bincount(weekday, visits) == 0) & (np.bincount(weekday) >= min_day_count)
    return np.asarray(is_empty & (is_long_run | is_closed[weekday]))
