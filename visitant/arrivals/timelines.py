"""Customers' visits, and the states that only some customers are in."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from visitant.data.visits.schedule import ABSENT


class Timelines(NamedTuple):
    """Each customer's segments of one state, or `ABSENT`, and the times of their visits.

    Times are the log's own seconds, and the states leave the broadcasts out.
    """

    first_segment: NDArray[np.int64]  # (customers + 1,)
    segment_start: NDArray[np.int64]
    segment_end: NDArray[np.int64]
    segment_state: NDArray[np.int64]
    first_visit: NDArray[np.int64]  # (customers + 1,)
    visit_seconds: NDArray[np.int64]
    # The time from which a customer is in the tables whether or not they visit.
    enrolment: NDArray[np.int64]


def sort_visits(owner: NDArray[Any], seconds: NDArray[Any], customer_count: int) -> dict[str, Any]:
    """The visit fields of `Timelines`; visits whose `owner` is no customer are dropped."""
    known = np.flatnonzero((owner >= 0) & (owner < customer_count))
    order = known[np.argsort(owner[known].astype(np.int64) << 32 | seconds[known])]
    first = np.searchsorted(owner[order], np.arange(customer_count + 1))
    return {"first_visit": first, "visit_seconds": seconds[order].astype(np.int64)}


def split_segments(timelines: Timelines, owner: NDArray[Any], seconds: NDArray[Any]) -> Timelines:
    """The timelines with a boundary for each `owner` at `seconds`."""
    length, customers = timelines.segment_end.max(), np.arange(len(timelines.enrolment) + 1)
    keys = (
        customers[:-1].repeat(np.diff(timelines.first_segment)) * length + timelines.segment_start
    )
    split = np.union1d(keys, (owner * length + seconds)[(seconds > 0) & (seconds < length)])
    return timelines._replace(
        first_segment=split.searchsorted(customers * length),
        segment_start=split % length,
        segment_end=(np.append(split[1:], 0) - 1) % length + 1,
        segment_state=timelines.segment_state[keys.searchsorted(split, side="right") - 1],
    )


def split_states(timelines: Timelines, values: NDArray[Any]) -> tuple[Timelines, Any, Any]:
    """Split states by the segments' rows of `values`; also each new state's old state and row."""
    state, is_present = timelines.segment_state.copy(), timelines.segment_state != ABSENT
    rows = np.column_stack([state, values])[is_present]
    distinct, state[is_present] = np.unique(rows, axis=0, return_inverse=True)
    return timelines._replace(segment_state=state), distinct[:, 0].astype(int), distinct[:, 1:]
