"""Customers' presence and marketing state at the queries' times."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from visitant.data.visits.schedule import ABSENT, Schedule, find_cells


class Exposure(NamedTuple):
    """A schedule whose first rows are the known customers."""

    schedule: Schedule
    windows: NDArray[np.int64]  # known customers × (start, end), in the schedule's seconds
    actions: tuple[int, ...]  # those with an effect on arrivals
    offset: int = 0  # the fitted log's start, in the schedule's seconds

    def get_states(self, customers: NDArray[Any], seconds: NDArray[Any]) -> NDArray[np.float32]:
        """Customers' shape × actions: 1 where the action is in effect. The inputs broadcast."""
        if not self.actions:
            return np.zeros((*customers.shape, 0), np.float32)
        times, depth = (seconds + self.offset).astype(np.int32), self.schedule.search_depth
        cell = find_cells(self.schedule, customers.clip(min=0), times, depth)
        return np.asarray(self.schedule.cell_state[cell][..., self.actions])


class Targeting(NamedTuple):
    """How the fitted log's sends depend on the customers and on their visits."""

    time_share: NDArray[np.float32]  # customers × actions, less its mean over the visits
    # A triggered send would leak the triggering visit's owner into training.
    is_triggered: NDArray[np.bool_]


class ExposedShare(NamedTuple):
    """A step function of time: the share of some customers who are under each action."""

    exposure: Exposure
    times: NDArray[np.int32]  # of each step, in schedule seconds
    share: NDArray[np.float32]  # (steps + 1) × actions

    @classmethod
    def from_customers(cls, exposure: Exposure, is_included: NDArray[np.bool_]) -> ExposedShare:
        """The share among the known customers that are included and present."""
        schedule = exposure.schedule
        lengths = np.diff(schedule.first_segment)[: len(is_included)]
        segments = np.flatnonzero(is_included.repeat(lengths))
        segments = segments[schedule.segment_cell[segments] != ABSENT]
        state = schedule.cell_state[:, exposure.actions][schedule.segment_cell[segments]]
        edges = np.append(schedule.segment_start[segments], schedule.segment_end[segments])
        times, step = np.unique(edges, return_inverse=True)
        changes = (np.append(column, -column) for column in (np.ones(len(segments)), *state.T))
        counts = np.array([np.bincount(step + 1, x, len(times) + 1).cumsum() for x in changes])
        share = counts[1:] / counts[0].clip(min=1)
        return cls(exposure, times, share.T.astype(np.float32))

    def get_shares(self, seconds: NDArray[Any]) -> NDArray[np.float32]:
        """Times × actions."""
        times = self.exposure.schedule.clock.convert_times(seconds + self.exposure.offset)
        return np.asarray(self.share[self.times.searchsorted(times, side="right")])
