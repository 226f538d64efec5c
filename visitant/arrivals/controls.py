"""Matched controls for triggered sends: the periods that followed a like history."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from visitant.arrivals.steps import BURST_SECONDS
from visitant.arrivals.timelines import Timelines
from visitant.data.visits.schedule import Sends


def match_sends(timelines: Timelines, sends: Sends) -> Sends:
    """`sends`, and the sends that other visits would have triggered.

    A send's trigger is the last visit before it. Each visit takes one send's delay and duration,
    and is matched if no visit follows within that delay. First and later visits are matched apart,
    each as often as they trigger a send. All of this is known when the matched period starts.
    """
    rng, first = np.random.default_rng(0), timelines.first_visit
    owner, seconds = np.arange(len(first) - 1).repeat(np.diff(first)), timelines.visit_seconds
    length = int(timelines.segment_end.max()) + 1
    keys = owner * length + seconds
    trigger = keys.searchsorted(sends.customer * length + sends.start.clip(0, length - 1)) - 1
    has_trigger = (trigger >= 0) & (owner[trigger] == sends.customer)
    delay, duration = (
        (sends.start - seconds[trigger])[has_trigger],
        (sends.end - sends.start)[has_trigger],
    )
    is_first = seconds <= seconds[first[owner]] + BURST_SECONDS
    gap = np.where(np.diff(owner, append=-1) == 0, np.diff(seconds, append=0), length)

    def propose_periods(is_member: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any], float]:
        visits, pool = np.flatnonzero(is_member), np.flatnonzero(is_member[trigger[has_trigger]])
        if not len(pool):
            return pool, pool, 0
        drawn = rng.choice(pool, len(visits))
        is_eligible = gap[visits] >= delay[drawn]
        return visits[is_eligible], drawn[is_eligible], len(pool) / max(is_eligible.sum(), 1)

    proposals = [propose_periods(is_first), propose_periods(~is_first)]
    top_share = max(share for *_, share in proposals)
    for visits, drawn, share in proposals:
        is_kept = rng.random(len(visits)) * top_share < share
        visits, drawn = visits[is_kept], drawn[is_kept]
        start = seconds[visits] + delay[drawn]
        sends = sends.append_rows(Sends(owner[visits], 0 * visits, start, start + duration[drawn]))
    return sends


def mark_segments(timelines: Timelines, periods: Sends) -> NDArray[np.bool_]:
    """Whether each segment starts within one of its customer's `periods`."""
    length = int(timelines.segment_end.max()) + 1
    owner = np.arange(len(timelines.enrolment)).repeat(np.diff(timelines.first_segment))
    started, ended = (
        np.sort(periods.customer * length + x.clip(0, length - 1)).searchsorted(
            owner * length + timelines.segment_start, "right"
        )
        for x in (periods.start, periods.end)
    )
    return np.asarray(started > ended)
