"""Cut each customer's timeline into the steps of the filter.

A *period* ends at a visit or at an edge of recency, and the drifts are constant within it. Both are
known from the past alone, so a send that a visit triggers cannot bias the fit. All of a period's
time in one state is one step without a visit, however many sends it holds. A visit is two steps:
the first scores it at the period's rate, and the second updates the posterior.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from visitant.arrivals.timelines import Timelines
from visitant.data.visits.clock import Clock
from visitant.data.visits.schedule import ABSENT
from visitant.numerics.jit import jit_loop
from visitant.numerics.time_axis import SECONDS_PER_DAY

# A visit this soon after the previous one is a repeat within a burst, and is not filtered.
BURST_SECONDS = 3600
# The upper edges of the recency bins, up to the longest log. They grow, since drift is slow.
RECENCY_EDGES = (SECONDS_PER_DAY * np.append([1, 3, 7, 14], 28 * 1.6 ** np.arange(16))).astype(int)
# A stratum is 0 before the first visit, and then a recency bin after the first or a later visit.
STRATUM_BINS = 8
STRATUM_COUNT = 1 + 2 * STRATUM_BINS
SCORE, UPDATE = 0, -1


class StepTables(NamedTuple):
    """What the customers' steps share. A set of lifts has one bit for each action in effect."""

    day_edges: NDArray[np.int64]
    slice_edges: NDArray[np.int64]
    slice_unit: int  # the length of a slice in `Steps.pieces`
    run_edges: NDArray[np.int64]
    run_pattern: NDArray[np.int64]
    run_positions: NDArray[np.int32]  # runs × patterns: `Clock.project_times` of each run's start
    pattern_lifts: NDArray[np.int64]
    state_lifts: NDArray[np.int64]
    burst_seconds: int  # if negative, every visit is kept

    @classmethod
    def from_clock(
        cls, clock: Clock, day_edges: Any, pattern_lifts: Any, state_lifts: Any, burst_seconds: int
    ) -> StepTables:
        """The tables of a log whose broadcasts are those of `clock`."""
        slice_edges, starts = clock.slice_days(day_edges).edges, clock.run_edges[:-1]
        positions = [clock.project_times(starts, x) for x in range(clock.pattern_count)]
        return cls(
            day_edges.astype(np.int64),
            slice_edges.astype(np.int64),
            1 << (32 - len(slice_edges).bit_length()),
            clock.run_edges.astype(np.int64),
            clock.run_pattern.astype(np.int64),
            np.column_stack(positions).astype(np.int32),
            pattern_lifts,
            state_lifts,
            burst_seconds,
        )


class Steps(NamedTuple):
    """The steps of some customers. `end` − `start` is `SCORE` or `UPDATE` in those of a visit."""

    first: NDArray[np.int64]  # (customers + 1,)
    first_scored: NDArray[np.int64]  # the likelihood is conditional on the earlier steps
    start: NDArray[np.int32]  # of the step's period
    end: NDArray[np.int32]
    state: NDArray[np.int32]
    lifts: NDArray[np.uint32]
    stratum: NDArray[np.int8]
    first_piece: NDArray[np.int32]  # (steps + 1,)
    pieces: NDArray[np.uint32]  # × (start, end): a step's intervals, in slices × `slice_unit`


def build_steps(timelines: Timelines, tables: StepTables, customers: NDArray[np.intp]) -> Steps:
    """The steps of `customers`."""
    first, first_scored = np.zeros(len(customers) + 1, int), np.zeros(len(customers), int)
    last_in_state = np.full(len(tables.state_lifts), -1)
    earlier_in_state = np.zeros(np.diff(timelines.first_segment)[customers].max(initial=0), int)
    # Usually an upper bound. Memory that is never written costs nothing.
    visit_count, segment_count = (
        np.diff(x)[customers].sum() for x in (timelines.first_visit, timelines.first_segment)
    )
    capacity = int(16 * (visit_count + len(customers)) + 2 * segment_count)
    while True:
        # One block, which is large enough that freeing it returns it to the system.
        block = np.zeros((8, capacity + 1), np.int32)
        start, end, state, lifts, stratum = block[:5]
        columns = start, end, state, lifts.view("u4"), stratum.view("i1")
        first_piece, pieces = block[5], block[6:].view("u4").reshape(-1, 2)
        steps = Steps._make([first, first_scored, *columns, first_piece, pieces])
        step_count, piece_count = fill_steps(
            timelines, tables, customers, RECENCY_EDGES, last_in_state, earlier_in_state, steps
        )
        if max(step_count, piece_count) <= capacity:
            return Steps._make(
                [first, first_scored, *(x[:step_count] for x in columns), first_piece, pieces]
            )
        capacity = max(step_count, piece_count)


@jit_loop
def _find_run(edges: Any, seconds: int) -> int:
    low, high = 0, len(edges) - 1
    while high - low > 1:
        middle = (low + high) >> 1
        low, high = (middle, high) if edges[middle] <= seconds else (low, middle)
    return low


@jit_loop
def _locate_time(tables: StepTables, seconds: int, pattern: int) -> int:
    """The slices × `slice_unit` that `pattern` has reached by `seconds`."""
    run, edges = _find_run(tables.run_edges, seconds), tables.day_edges
    position = tables.run_positions[run, pattern]
    position += (seconds - tables.run_edges[run]) * (tables.run_pattern[run] == pattern)
    day = min(seconds // SECONDS_PER_DAY + 2, len(edges) - 2)
    while edges[day] > seconds:
        day -= 1
    index = pattern * (len(edges) - 1) + day
    first, length = tables.slice_edges[index], tables.slice_edges[index + 1]
    return int((index + (position - first) / max(length - first, 1)) * tables.slice_unit + 0.5)


@jit_loop
def fill_steps(
    timelines: Timelines,
    tables: StepTables,
    customers: Any,
    edges: Any,
    last_in_state: Any,
    earlier_in_state: Any,
    steps: Steps,
) -> tuple[int, int]:
    """Fill `steps`, as far as they have room; returns the counts of steps and pieces."""
    index, piece, never, capacity = 0, 0, 1 << 40, len(steps.start) - 1
    starts, ends, states = timelines.segment_start, timelines.segment_end, timelines.segment_state
    burst_seconds, pattern_count = tables.burst_seconds, len(tables.pattern_lifts)
    for row, customer in enumerate(customers):
        visit, visit_stop = timelines.first_visit[customer], timelines.first_visit[customer + 1]
        segment, last_segment = (
            timelines.first_segment[customer],
            timelines.first_segment[customer + 1] - 1,
        )
        while segment <= last_segment and states[segment] == ABSENT:
            segment += 1
        while segment <= last_segment and states[last_segment] == ABSENT:
            last_segment -= 1
        time, window_end = (
            (starts[segment], ends[last_segment]) if segment <= last_segment else (0, 0)
        )
        enrolment, first_scored = timelines.enrolment[customer], index
        burst_count, recency_bin, previous = 0, 0, time
        while time < window_end:
            while ends[segment] <= time:
                segment += 1
            next_visit = timelines.visit_seconds[visit] if visit < visit_stop else never
            while previous + edges[recency_bin] < time + (next_visit > time):
                recency_bin += 1
            end = max(min(window_end, next_visit, previous + edges[recency_bin]), time)
            is_visit, is_paused = end == time, False
            is_unscored = burst_count == 0 and time < enrolment
            if burst_count:
                is_paused = time < previous + burst_seconds + is_visit
                end = min(end, previous + burst_seconds) if is_paused else end
            elif is_unscored:
                end = min(end, enrolment)
            stratum = 1 + min(recency_bin, STRATUM_BINS - 1) + STRATUM_BINS * (burst_count > 1)
            first_index, stop = index, segment
            if not is_paused:
                # Chain the period's segments of each state, from the last to the first.
                while stop <= last_segment and starts[stop] < end + is_visit:
                    earlier = last_in_state[states[stop]]
                    earlier_in_state[stop - segment] = earlier if earlier < stop else -1
                    last_in_state[states[stop]] = stop
                    stop += 1
            # The state in which the period ends comes last, as a visit there is scored next.
            last_pattern = tables.run_pattern[_find_run(tables.run_edges, end - 1 + is_visit)]
            for turn in range(1, 1 + (2 if is_visit else pattern_count)):
                pattern = last_pattern if is_visit else (last_pattern + turn) % pattern_count
                for last in range(segment, stop):
                    state, first_piece, member = states[last], piece, last
                    while last_in_state[state] == last and member >= segment and not is_visit:
                        low = _locate_time(tables, max(starts[member], time), pattern)
                        high = _locate_time(tables, min(ends[member], end), pattern)
                        if piece < capacity and high > low:
                            steps.pieces[piece, 0], steps.pieces[piece, 1] = low, high
                        piece, member = piece + (high > low), earlier_in_state[member - segment]
                    if index < capacity and (is_visit or piece > first_piece):
                        steps.start[index], steps.end[index] = (
                            time,
                            end + UPDATE * (is_visit and turn == 2),
                        )
                        steps.state[index], steps.stratum[index] = (
                            state,
                            stratum * (burst_count > 0),
                        )
                        steps.lifts[index] = (
                            tables.state_lifts[state] | tables.pattern_lifts[pattern]
                        )
                        steps.first_piece[index + 1] = piece
                    index += is_visit or piece > first_piece
            if is_unscored:
                first_scored = first_index + 1 if is_visit else index
            if is_visit:
                previous, recency_bin, visit = time, 0, visit + 1
                burst_count += not is_paused
            time = end
        steps.first[row + 1], steps.first_scored[row] = index, first_scored
    return index, piece
