"""Sub-second event order, and deduplication of repeated orders and overlapping exports."""

import numpy as np
import pandas as pd
import pytest

import visitant as vt


def build_events(*rows, **columns):
    return pd.DataFrame(rows, columns=["time", "user", "event", "channel"]).assign(**columns)


def compute_credit(table, **options):
    credit = vt.emap.attribute(vt.read_ads(table, **options), "last-ad").by()["conversions"]
    return credit[credit > 0].to_dict()


@pytest.mark.parametrize(
    "convert", [pd.Series, pd.to_datetime, lambda t: pd.to_datetime(t).dt.as_unit("ms").astype(int)]
)
@pytest.mark.parametrize("partitions", [1, 2])
def test_events_within_a_second_keep_their_order(convert, partitions):
    table = build_events(
        ("2024-03-01 10:00:00.100", "ann", "click", "search"),
        ("2024-03-01 11:00:00.100", "ann", "conversion", None),
        ("2024-03-01 11:00:00.900", "ann", "click", "too late"),
        ("2024-03-01 10:00:00.100", "bob", "click", "social"),
        ("2024-03-01 10:00:00.200", "bob", "conversion", None),
        ("2024-03-01 10:00:00.300", "bob", "click", "too early"),
        ("2024-03-01 10:00:00.400", "bob", "click", "email"),
        ("2024-03-01 10:00:00.500", "bob", "conversion", None),
        ("2024-03-01 10:00:01.000", "bob", "click", "too late"),
    )
    table["time"] = convert(table["time"])
    assert compute_credit(table[::-1], partitions=partitions) == {
        "email": 1,
        "search": 1,
        "social": 1,
    }


def test_visits_within_a_second_keep_their_order():
    table = pd.DataFrame(
        {"time": ["2024-03-01 10:00:00.9", "2024-03-01 10:00:00.1"], "customer": ["a", "b"]}
    )
    assert vt.read_visits(table).visits["customer"].tolist() == ["b", "a"]


@pytest.mark.parametrize("is_typed", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"partitions": 2}, {"timezone": "Asia/Tokyo"}, {"end": "2024-03-01 23:45"}]
)
def test_a_date_only_conversion_follows_that_days_touches(is_typed, options):
    table = build_events(
        ("2024-02-28 10:00", "ann", "click", "email"),
        ("2024-03-01 23:30", "ann", "click", "search"),
        ("2024-03-01", "ann", "conversion", None),
        ("2024-02-28", "bob", "conversion", None),
        ("2024-02-29 00:10", "bob", "click", "email"),
    )
    if is_typed:
        table["time"] = pd.to_datetime(table["time"], format="ISO8601")
    assert compute_credit(table, **options) == {"search": 1, "organic": 1}


@pytest.mark.parametrize("zone", [None, "Europe/Berlin"])
def test_dates_among_typed_times_are_found_by_their_excess_of_midnights(zone):
    rows = [("2024-03-01 15:00", user, "click", "search") for user in range(1, 30)]
    rows += [
        (f"2024-03-01 {'00' if user < 7 else '16'}:00", user, "conversion", None)
        for user in range(1, 9)
    ]
    table = build_events(*rows)
    table["time"] = pd.to_datetime(table["time"]).dt.tz_localize(zone)
    assert compute_credit(table) == {"search": 8}


ORDERS = build_events(
    ("2024-03-01 09:00", "ann", "click", "search"),
    ("2024-03-01 09:10", None, "conversion", None),
    ("2024-03-01 09:11", "ann", "conversion", None),
    ("2024-03-02 09:00", "zoe", "conversion", None),
    ("2024-03-03 09:00", "bob", "conversion", None),
    ("2024-03-03 09:00", "bob", "conversion", None),
    value=[None, 50, 50, 50, 20, 20],
)


@pytest.mark.parametrize("partitions", [1, 3])
@pytest.mark.parametrize(
    ("name", "columns"), [("Order ID", {}), ("transaction_id", {}), ("ref", {"order": "ref"})]
)
def test_an_order_counts_once_and_a_blank_order_id_each_time(partitions, name, columns):
    table = ORDERS.assign(**{name: [None, "T1", "T1", "T1", "(not set)", "(not set)"]})
    ads = vt.read_ads(table, columns=columns, partitions=partitions)
    assert ads.conversions["user"].tolist() == ["ann", "bob", "bob"]
    assert ads.summary().tables[0].dropped_rows == (("a conversion that repeats an order id", 2),)


def test_an_ad_servers_insertion_order_is_not_a_purchase():
    ads = vt.read_ads(ORDERS.assign(order_id=5501))
    assert len(ads.conversions) == 5 and "order_id" in ads.touches


def test_a_session_that_repeats_an_order_remains_a_click():
    sessions = ORDERS.iloc[[0, 2]].drop(columns="event").assign(conversion=1, order="T1")
    ads = vt.read_ads(sessions)
    assert (len(ads.touches), len(ads.conversions)) == (2, 1)


@pytest.fixture(scope="module")
def events():
    table = vt.simulate_ads(150, conversions_per_user=0.5, seed=0).events.astype({"user": "str"})
    table["user"] = table["user"].mask(np.arange(len(table)) % 7 == 0)
    return pd.concat([table, table.iloc[::50]]).sort_values("time", ignore_index=True)


@pytest.mark.parametrize("partitions", [1, 3])
def test_overlapping_exports_give_the_whole_log(events, tmp_path, partitions):
    day = (events["time"] - events["time"].min()).dt.days
    for index, (first, last) in enumerate([(0, 20), (10, 30), (15, 50), (15, 50)]):
        export = events[day.between(first, last)].assign(exported_at=index)
        export.reset_index(drop=True).to_csv(tmp_path / f"{index}.csv")
    ads, expected = vt.read_ads(tmp_path / "*.csv", partitions=partitions), vt.read_ads(events)
    for name in ("touches", "conversions", "anonymous_touches"):
        assert getattr(ads, name)["time"].tolist() == getattr(expected, name)["time"].tolist()


def test_shards_of_one_export_keep_their_equal_rows(events, tmp_path):
    for index in range(2):
        events.iloc[index::2].to_parquet(tmp_path / f"{index}.parquet", index=False)
    assert vt.read_ads(tmp_path).summary().tables[0].rows_kept == len(events)


def test_overlapping_line_items_are_summed_once(tmp_path):
    header = "visit,time,customer,activity,spend\n"
    shared = "b,2024-03-02,ann,tea,2.50\nb,,,tea,2.50\n"
    (tmp_path / "1.csv").write_text(header + "a,2024-03-01,ann,tea,1\n" + shared)
    (tmp_path / "2.csv").write_text(
        header + shared.replace("2.50", "2.5") + "c,2024-03-03,bob,jam,4\n"
    )
    assert vt.read_visits(tmp_path / "*.csv", amounts=["spend"]).activities["spend"].tolist() == [
        1,
        5,
        4,
    ]


def test_a_blank_cost_is_unknown_unless_the_channel_bills_only_clicks():
    table = build_events(
        *[
            ("2024-03-01 09:00", "ann", "click", name)
            for name in ("gaps", "gaps", "cpc", "no costs")
        ],
        ("2024-03-01 09:00", "ann", "impression", "cpc"),
        ("2024-03-01 10:00", "ann", "conversion", None),
        cost=[1, None, 2, None, None, None],
        value=100,
    )
    credit = vt.emap.attribute(vt.read_ads(table), "linear").by()
    assert credit["spend"].dropna().to_dict() == {"cpc": 2}
    assert credit["return_on_spend"].dropna().to_dict() == {"cpc": 20}
