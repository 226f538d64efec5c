"""Outlying times, bots and placeholder ids are dropped or masked; ordinary rows are kept."""

import numpy as np
import pandas as pd
import pytest

import visitant as vt
from visitant.data.selection.outliers import BOT, OUTLIER_TIME, IdCounts, count_by_day, find_period

DAY = pd.Timedelta(days=1)


@pytest.fixture(scope="module")
def visits():
    return vt.simulate_visits(80, activities=2, weeks=10, seed=0).visits.drop(columns="visit")


@pytest.fixture(scope="module")
def events():
    return vt.simulate_ads(400, days=28, conversions_per_user=0.3, seed=0).events.astype(
        {"user": "str"}
    )


def get_dropped_rows(log):
    return dict(log.summary().tables[0].dropped_rows)


def build_bot_rows(table, column, row_count):
    """Return rows of one new id, which extend a month past the end of the log."""
    times = pd.date_range(table["time"].min(), table["time"].max() + 30 * DAY, row_count)
    rows = table.sample(row_count, replace=True, random_state=0)
    return rows.assign(time=times.floor("s"), **{column: "monitor"})


def find_period_of_counts(rows_by_day):
    days = np.arange(len(rows_by_day)).repeat(rows_by_day)
    return find_period(count_by_day(days, np.arange(len(days))))


def assert_same_ads(actual, expected):
    assert (actual.start, actual.end) == (expected.start, expected.end)
    for name in ("touches", "conversions", "users"):
        pd.testing.assert_frame_equal(getattr(actual, name), getattr(expected, name))


@pytest.mark.parametrize("days", [[-9000], [-20_000], [500], [75], [-400, -75, 90, 3000]])
def test_visits_at_outlying_times_are_dropped(visits, days):
    outliers = visits.iloc[[len(visits) // 2] * len(days)].assign(
        time=lambda t: t["time"] + pd.to_timedelta(days, "D")
    )
    clean, log = vt.read_visits(visits), vt.read_visits(pd.concat([visits, outliers]))
    pd.testing.assert_frame_equal(log.visits, clean.visits)
    assert (log.start, log.end, get_dropped_rows(log)) == (
        clean.start,
        clean.end,
        {OUTLIER_TIME: len(days)},
    )


@pytest.mark.parametrize("partitions", [1, 3])
@pytest.mark.parametrize(
    ("event", "days"), [("impression", 500), ("click", -300), ("impression", 3), ("conversion", 20)]
)
def test_ad_rows_at_outlying_times_are_dropped(events, partitions, event, days):
    outlier = (
        events[events["event"] == event].iloc[:1].assign(time=events["time"].max() + days * DAY)
    )
    table = pd.concat([events, outlier])
    ads = vt.read_ads(table, partitions=partitions)
    assert_same_ads(ads, vt.read_ads(events))
    assert get_dropped_rows(ads) == {OUTLIER_TIME: 1}
    assert not get_dropped_rows(vt.read_ads(table, keep_outliers=True))


@pytest.mark.parametrize("partitions", [1, 3])
def test_clock_skew_of_one_device_does_not_extend_the_log(events, partitions):
    times = events["time"].max().ceil("D") + pd.to_timedelta(np.arange(40) * 8, "h")
    drifting = events[events["event"] == "impression"].iloc[:40].assign(user="fast", time=times)
    assert_same_ads(
        vt.read_ads(pd.concat([events, drifting]), partitions=partitions), vt.read_ads(events)
    )


def test_conversions_that_follow_the_last_touch_are_kept(events):
    touches = events[events["event"] != "conversion"]
    late = touches["time"].max() + pd.to_timedelta([2, 9, 25], "D")
    conversions = events[events["event"] == "conversion"].iloc[:3].assign(time=late)
    assert len(vt.read_ads(pd.concat([touches, conversions])).conversions) == 3


@pytest.mark.parametrize(
    "counts",
    [
        [50] * 200 + [0] * 14 + [50] * 3,
        ([50] * 5 + [0] * 2) * 8 + [1],
        [400, 200, 100, 50, 25, 12, 6, 3, 1, 0, 1, 0, 0, 1],
        [1000] + [0] * 20 + [1],
    ],
    ids=["closure", "weekend", "fading", "one-day campaign"],
)
def test_ordinary_gaps_do_not_end_the_period(counts):
    assert find_period_of_counts(counts) == (0, len(counts) - 1)


def test_false_alarms_are_rare():
    """Either detector's false-alarm rate is below 1e-3 on each of 300 Poisson logs."""
    rng, alarm_count = np.random.default_rng(0), 0
    for rate in np.geomspace(0.2, 50, 300):
        rows_by_day = rng.poisson(rate, 200)
        alarm_count += find_period_of_counts(rows_by_day) != tuple(
            rows_by_day.nonzero()[0][[0, -1]]
        )
        codes = np.arange(400).repeat(rng.poisson(5 * rng.lognormal(0, 1, 400)))
        counts = IdCounts.from_ids(
            pd.Categorical.from_codes(codes, pd.Index(range(400)).astype("str"))
        )
        alarm_count += bool(counts.find_bots() or counts.find_placeholders())
    assert alarm_count <= 2


def test_a_bot_is_dropped_from_every_table_of_a_visit_log(visits):
    table = pd.concat([visits, build_bot_rows(visits, "customer", 3 * len(visits))])
    log = vt.read_visits(table, customers=pd.DataFrame({"customer": ["monitor"]}))
    pd.testing.assert_frame_equal(log.visits, vt.read_visits(visits).visits)
    assert "monitor" not in log.customers.index
    assert get_dropped_rows(log) == {BOT: 3 * len(visits)}
    assert "monitor" in vt.read_visits(table, keep_outliers=True).customers.index


@pytest.mark.parametrize("partitions", [1, 3])
@pytest.mark.parametrize(("event", "row_count"), [("impression", 15_000), ("conversion", 60)])
def test_a_bot_is_dropped_from_an_ad_log(events, partitions, event, row_count):
    bot = build_bot_rows(events[events["event"] == event], "user", row_count)
    ads = vt.read_ads(pd.concat([events, bot]), partitions=partitions)
    assert_same_ads(ads, vt.read_ads(events))
    assert get_dropped_rows(ads) == {BOT: row_count}


@pytest.mark.parametrize(
    "placeholder",
    ["0", "0.0", "-1", "Guest", "(not set)", "99999", "00000000-0000-0000-0000-000000000000"],
)
def test_placeholders_are_anonymous(visits, events, placeholder):
    filled = visits.assign(customer=visits["customer"].astype("str").fillna(placeholder))
    sends = pd.DataFrame({"time": visits["time"].min(), "customer": [placeholder]})
    log = vt.read_visits(filled, marketing=sends)
    pd.testing.assert_frame_equal(log.visits, vt.read_visits(visits).visits)
    assert log.sends.empty and "read as anonymous" in str(log)
    users = events["user"].mask(np.arange(len(events)) % 5 == 0)
    ads = vt.read_ads(events.assign(user=users.fillna(placeholder)), partitions=2)
    assert ads.users.index.tolist() == sorted(users.dropna().unique())


def test_zero_is_an_ordinary_id_among_sequential_ones():
    table = pd.DataFrame({"time": "2024-03-01", "customer": [0] * 9 + list(range(1, 30)) * 6})
    assert "0" in vt.read_visits(table).customers.index
