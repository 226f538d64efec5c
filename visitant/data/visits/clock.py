"""A reordering of time that makes each broadcast state one interval.

A *pattern* is a set of actions that reach everyone at once. In *schedule seconds*, all time under
one pattern is contiguous, so a customer's timeline grows with the patterns and not the broadcasts.
Without broadcasts, schedule seconds are the log's own.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from visitant.numerics.arrays import Floats


class DaySlices(NamedTuple):
    """Each day's time under each pattern. A slice's index is pattern × days + day."""

    edges: Any  # (slices + 1,) in schedule seconds
    day_share: Any  # patterns × days

    def locate_times(self, schedule_seconds: NDArray[Any]) -> tuple[NDArray[np.int32], Floats]:
        """The slice that holds each time, and the share of it that has elapsed."""
        index = self.edges[1:-1].searchsorted(schedule_seconds, side="right")
        lengths = np.diff(self.edges).clip(min=1)
        return index.astype(np.int32), (schedule_seconds - self.edges[index]) / lengths[index]

    def split_days(self, per_day: Any) -> Any:
        """Divide daily totals among the slices, for NumPy, JAX or PyTensor arrays."""
        return (per_day[None, :] * self.day_share).ravel()

    def merge_slices(self, per_slice: Any) -> Any:
        """The transpose of `split_days`, along the last axis."""
        by_pattern = per_slice.reshape(*per_slice.shape[:-1], *self.day_share.shape)
        return (by_pattern * self.day_share).sum(axis=-2)


class Clock(NamedTuple):
    """The log's span as *runs* of one pattern."""

    run_edges: Any  # (runs + 1,) seconds
    run_pattern: Any
    run_position: Any  # each run's start, in schedule seconds
    pattern_edges: Any  # (patterns + 1,) in schedule seconds
    pattern_actions: Any  # one bit for each action in effect

    @classmethod
    def from_runs(cls, start: NDArray[Any], actions: NDArray[np.int64], length: int) -> Clock:
        """The clock of runs that begin at `start`, the first at 0, with the bits of `actions`."""
        pattern_actions, pattern = np.unique(actions, return_inverse=True)
        edges, order = np.append(start, length), np.argsort(pattern, kind="stable")
        ordered_edges = np.append(0, np.diff(edges)[order].cumsum())
        first_run = pattern[order].searchsorted(np.arange(len(pattern_actions) + 1))
        columns = edges, pattern, ordered_edges[np.argsort(order)], ordered_edges[first_run]
        return cls._make([*(x.astype(np.int32) for x in columns), pattern_actions])

    @property
    def pattern_count(self) -> int:
        """The number of distinct patterns."""
        return len(self.pattern_actions)

    def find_runs(self, seconds: Any) -> Any:
        """The run that holds each time, or the nearest; for NumPy or JAX arrays."""
        return self.run_edges[1:-1].searchsorted(seconds, side="right")

    def convert_times(self, seconds: Any) -> Any:
        """`seconds` as schedule seconds, for NumPy or JAX arrays."""
        if self.pattern_count == 1:
            return seconds
        xp = self.run_edges.__array_namespace__()
        seconds = xp.clip(seconds, 0, self.run_edges[-1] - 1)
        run = self.find_runs(seconds)
        return self.run_position[run] + (seconds - self.run_edges[run])

    def restore_times(self, schedule_seconds: NDArray[Any]) -> NDArray[Any]:
        """The inverse of `convert_times`."""
        order = np.argsort(self.run_position)
        run = order[self.run_position[order[1:]].searchsorted(schedule_seconds, side="right")]
        return np.asarray(self.run_edges[run] + (schedule_seconds - self.run_position[run]))

    def project_times(self, seconds: NDArray[Any], pattern: int) -> NDArray[np.int64]:
        """The schedule seconds that `pattern` has reached by each of `seconds`."""
        elapsed = np.append(0, np.cumsum(np.diff(self.run_edges) * (self.run_pattern == pattern)))
        projected = np.interp(seconds, self.run_edges, elapsed + self.pattern_edges[pattern])
        return np.asarray(projected, np.int64)

    def slice_days(self, day_edges: NDArray[Any]) -> DaySlices:
        """Split the days, which span the clock, by pattern."""
        edges = np.array([self.project_times(day_edges, x) for x in range(self.pattern_count)])
        return DaySlices(np.append(0, edges[:, 1:]), np.diff(edges) / np.diff(day_edges))
