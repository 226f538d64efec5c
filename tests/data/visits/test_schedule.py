"""Cells and exposures, against a second-by-second count."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from visitant.data.visits.calendar import Calendar, build_active_segments, build_calendar
from visitant.data.visits.customers import encode_demographics
from visitant.data.visits.schedule import ABSENT, ALL_CUSTOMERS, Sends, build_schedule, find_cells

LENGTH = 30
send = st.tuples(
    st.integers(ALL_CUSTOMERS, 2), st.integers(0, 1), st.integers(-5, 34), st.integers(1, 12)
)


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.lists(send, max_size=8), st.integers(0, 14), st.integers(15, LENGTH))
def test_cells_and_exposures_match_a_count_of_every_second(sends, window_start, window_end):
    customer, action, start, duration = np.array(sends, np.int64).reshape(-1, 4).T
    windows = np.array([[0, LENGTH], [window_start, window_end], [0, LENGTH]])
    schedule = build_schedule(Sends(customer, action, start, start + duration), windows, 2, LENGTH)
    state = np.zeros((3, LENGTH, 2))
    for recipient, action_index, begin, length in sends:
        state[
            slice(None) if recipient == ALL_CUSTOMERS else recipient,
            max(begin, 0) : max(begin + length, 0),
            action_index,
        ] = 1

    seconds = np.arange(LENGTH)
    cell = find_cells(schedule, np.arange(3)[:, None], seconds[None, :], schedule.search_depth)
    present = (windows[:, :1] <= seconds) & (seconds < windows[:, 1:])
    assert ((cell != ABSENT) == present).all()
    assert (schedule.cell_state[cell] == state)[present].all()
    assert (schedule.cell_customer[cell] == np.arange(3)[:, None])[present].all()

    calendar, per_day = (
        Calendar(None, np.array([0, 10, 21, LENGTH]), None),
        np.array([1.0, 5.0, 0.5]),
    )
    per_second = np.tile((per_day / np.diff(calendar.edges))[calendar.find_days(seconds)], (3, 1))
    segments = build_active_segments(schedule, calendar)
    exposure = np.bincount(cell[present], per_second[present])
    assert segments.compute_exposure(per_day) == pytest.approx(exposure)
    weights = np.arange(len(exposure)) + 1.0
    assert segments.sum_by_day(weights) @ per_day == pytest.approx(weights @ exposure)


def test_the_calendar_finds_closures_and_short_days():
    start = pd.Timestamp("2024-03-04", tz="Europe/London")
    visits = np.full(70, 3)
    visits[5::7] = visits[20:26] = visits[44] = 0
    calendar = build_calendar(
        start, start + pd.DateOffset(days=70), np.repeat(np.arange(70) * 86_400 + 43_200, visits)
    )
    # Saturdays and the six-day run are closures; one empty Wednesday is not.
    assert set(np.flatnonzero(~calendar.is_open)) == {*range(5, 70, 7), *range(20, 26)}
    assert np.diff(calendar.edges)[27] == 23 * 3600


def test_missing_demographics_drop_no_customer():
    table = pd.DataFrame(
        {"age": [20, 40, None, 30], "tier": pd.Categorical(["b", "a", "a", None]), "one": 1.0}
    )
    encoded = encode_demographics(table)
    assert list(encoded.values) == ["age", "age missing", "tier=b", "tier missing"]
    assert encoded.values["age"].tolist() == [-1, 1, 0, 0]
    assert (encoded.centre + encoded.unit * encoded.values).loc[0].tolist() == pytest.approx(
        [20, 0, 1, 0]
    )


def test_a_timeline_does_not_grow_with_the_broadcasts():
    start = np.arange(5, 10_000, 10)
    sends = Sends(np.full(1000, ALL_CUSTOMERS), np.zeros(1000, int), start, start + 3)
    schedule = build_schedule(sends, np.tile([0, 10_000], (50, 1)), 1, 10_000)
    assert len(schedule.segment_cell) == 2 * 50
    seconds = np.arange(10_000)
    times = schedule.clock.convert_times(seconds)
    assert (np.sort(times) == seconds).all()
    assert (schedule.clock.restore_times(times) == seconds).all()
