"""Each customer's marketing state over time.

A *cell* is one customer in one marketing state. The likelihood of a Poisson process whose rate is
constant within a cell depends only on each cell's visit count and exposure.
"""

from operator import getitem
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from visitant.data.visits.clock import Clock
from visitant.numerics.arrays import Flags, Gather, search_sorted_segments

ALL_CUSTOMERS = -1
ABSENT = -1


class Sends(NamedTuple):
    """Marketing intervals in seconds from the log's start. `customer` may be `ALL_CUSTOMERS`."""

    customer: NDArray[np.int64]
    action: NDArray[np.int64]
    start: NDArray[np.int64]
    end: NDArray[np.int64]

    def select_rows(self, rows: NDArray[Any]) -> "Sends":
        return Sends(*(column[rows] for column in self))

    def append_rows(self, other: "Sends") -> "Sends":
        return Sends(*map(np.append, self, other, strict=True))


class Schedule(NamedTuple):
    """Each customer's timeline as segments of one cell, or `ABSENT` outside their window."""

    first_segment: Any  # (customers + 1,)
    segment_start: Any  # in the schedule seconds of `clock`
    segment_end: Any
    segment_cell: Any
    cell_customer: Any
    cell_state: Any  # (cells, actions), 1 where the action is in effect
    clock: Clock

    @property
    def search_depth(self) -> int:
        """The binary search depth that `find_cells` needs for the customer with most segments."""
        return int(np.diff(self.first_segment).max() - 1).bit_length()


def find_cells(
    schedule: Schedule, customer: Any, seconds: Any, depth: int, gather: Gather = getitem
) -> Any:
    """Return the cell of each `customer` at `seconds`, or `ABSENT`, for NumPy or JAX arrays."""
    return gather(schedule.segment_cell, find_segments(schedule, customer, seconds, depth, gather))


def find_segments(
    schedule: Schedule, customer: Any, seconds: Any, depth: int, gather: Gather = getitem
) -> Any:
    """Return the segment index of each `customer` at `seconds`."""
    first, end = (gather(schedule.first_segment, customer + step) for step in (0, 1))
    times = schedule.clock.convert_times(seconds)
    return search_sorted_segments(schedule.segment_start, first, end - 1, times, depth, gather)


def is_present(windows: NDArray[Any], seconds: NDArray[Any]) -> Flags:
    """Whether `windows` (start, end) contain `seconds`, with broadcasting."""
    return (windows[:, 0] <= seconds) & (seconds < windows[:, 1])


def build_clock(sends: Sends, length: int) -> Clock:
    """The clock of the broadcasts among `sends`."""
    spans = merge_sends(sends.select_rows(sends.customer == ALL_CUSTOMERS))
    _, start, actions = _trace_states(spans._replace(customer=0 * spans.start), 1, length)
    return Clock.from_runs(start, actions, length)


def build_schedule(
    sends: Sends, windows: NDArray[np.int64], action_count: int, length: int
) -> Schedule:
    """Split [0, `length`) seconds at each customer's sends and `windows` (customers × 2)."""
    customer_count, clock = len(windows), build_clock(sends, length)
    # A window is a span of one more action.
    presence = Sends(np.arange(customer_count), np.full(customer_count, action_count), *windows.T)
    spans = merge_sends(sends.select_rows(sends.customer != ALL_CUSTOMERS)).append_rows(presence)
    parts = []
    for pattern, actions in enumerate(clock.pattern_actions):
        start, end = (clock.project_times(x, pattern) for x in (spans.start, spans.end))
        is_effective = (end > start) & ((actions >> spans.action) & 1 == 0)
        parts.append(spans._replace(start=start, end=end).select_rows(is_effective))
    spans = Sends(*map(np.concatenate, zip(*parts, strict=True)))
    customer, start, state = _trace_states(spans, customer_count, length)
    state |= clock.pattern_actions[clock.pattern_edges.searchsorted(start, side="right") - 1]

    active_bit = 1 << action_count
    is_active = state >= active_bit
    cell_keys = customer[is_active] * active_bit + state[is_active] - active_bit
    cells, cell = np.unique(cell_keys, return_inverse=True)
    segment_cell = np.full(len(start), ABSENT, np.int32)
    segment_cell[is_active] = cell
    first_segment = np.searchsorted(customer, np.arange(customer_count + 1))
    end = np.roll(start, -1)
    end[first_segment[1:] - 1] = length
    return Schedule(
        first_segment=first_segment.astype(np.int32),
        segment_start=start.astype(np.int32),
        segment_end=end.astype(np.int32),
        segment_cell=segment_cell,
        cell_customer=(cells // active_bit).astype(np.int32),
        cell_state=((cells[:, None] >> np.arange(action_count)) & 1).astype(np.float32),
        clock=clock,
    )


def merge_sends(sends: Sends) -> Sends:
    """Merge adjacent or overlapping sends of one action to one customer."""
    customer, action = np.tile(sends.customer, 2), np.tile(sends.action, 2)
    time = np.concatenate([sends.start, sends.end])
    change = np.repeat([1, -1], len(sends.start))
    order = np.lexsort((-change, time, action, customer))
    depth = change[order].cumsum()
    starts, ends = order[(depth == 1) & (change[order] == 1)], order[depth == 0]
    return Sends(customer[starts], action[starts], time[starts], time[ends])


def _trace_states(spans: Sends, customer_count: int, length: int) -> tuple[NDArray[np.int64], ...]:
    """The customer, start and action bits of each segment; an action's `spans` do not overlap."""
    customers, bit = np.arange(customer_count), 1 << spans.action
    key = np.concatenate([spans.customer, spans.customer, customers]) * (length + 1)
    key += np.concatenate([spans.start, spans.end, 0 * customers]).clip(0, length)
    order = np.argsort(key)
    key, state = key[order], np.concatenate([bit, -bit, 0 * customers])[order].cumsum()
    customer, start = np.divmod(key, length + 1)
    is_final = np.append(key[1:] != key[:-1], True) & (start < length)
    return customer[is_final], start[is_final], state[is_final]
