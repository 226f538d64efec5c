"""`where=` keeps the rows that the same filter keeps in pandas."""

import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import visitant as vt

ZONE = "America/New_York"
ROWS_ABOVE_PARALLEL_THRESHOLD = 260_000  # DuckDB splits a scan at 122,880 rows.


def build_table(row_count, seed=0):
    rng = np.random.default_rng(seed)
    ids = pd.Series(rng.integers(1, row_count // 10, row_count)).astype("str")
    seconds = rng.integers(0, 20 * 86_400, row_count).astype("m8[s]")
    return pd.DataFrame(
        {
            "time": pd.Timestamp("2024-03-01", tz="UTC") + pd.to_timedelta(seconds),
            "person": ids.mask(rng.random(row_count) < 0.2),
            "region": rng.choice(np.array(["north", "south", None]), row_count),
            "spend": np.where(rng.random(row_count) < 0.1, np.nan, rng.integers(0, 9, row_count)),
            "row": np.arange(row_count),
        }
    )


ID_LIST = [str(number) for number in range(1, 20_000, 7)]
# Each condition in SQL, and in pandas.
PREDICATES = {
    f"person IN ({', '.join(map(repr, ID_LIST))})": lambda t: t["person"].isin(ID_LIST),
    f"person NOT IN ({', '.join(ID_LIST)})": lambda t: ~t["person"].isin(ID_LIST),
    f"row IN ({', '.join(ID_LIST)})": lambda t: t["row"].isin(map(int, ID_LIST)),
    "person <> '15.0'": lambda t: t["person"] != "15",
    "person IS NULL": lambda t: t["person"].isna(),
    "person % 3 = 1": lambda t: t["person"].astype(float) % 3 == 1,
    "person NOT LIKE '1%'": lambda t: ~t["person"].str.startswith("1"),
    "region <> 'north'": lambda t: t["region"] != "north",
    "region <> ''": lambda t: t["region"].notna(),
    "spend BETWEEN 2 AND 5": lambda t: t["spend"].between(2, 5),
    "time >= '2024-03-11 12:00'": lambda t: t["time"] >= pd.Timestamp("2024-03-11 12:00", tz=ZONE),
    "time < '2024-03-09 01:00:00+09:00'": lambda t: t["time"] < "2024-03-08 16:00Z",
    "time > TIMESTAMP '2024-03-05 00:00:00+02'": lambda t: t["time"] > "2024-03-04 22:00Z",
    "time > TIMESTAMPTZ '2024-03-05 00:00'": lambda t: t["time"] > "2024-03-05 05:00Z",
    "hour(time) < 9": lambda t: t["time"].dt.tz_convert(ZONE).dt.hour < 9,
    "time::TIME >= '18:00'": lambda t: t["time"].dt.tz_convert(ZONE).dt.hour >= 18,
}
CONDITIONS = st.recursive(
    st.sampled_from(list(PREDICATES.items())),
    lambda inner: (
        inner.map(lambda a: (f"NOT ({a[0]})", lambda t: ~a[1](t)))
        | st.builds(
            lambda a, b: (f"({a[0]}) AND ({b[0]})", lambda t: a[1](t) & b[1](t)), inner, inner
        )
        | st.builds(
            lambda a, b: (f"({a[0]}) OR ({b[0]})", lambda t: a[1](t) | b[1](t)), inner, inner
        )
    ),
    max_leaves=4,
)


def read_kept_rows(table, where, reader):
    options = {"where": where, "timezone": ZONE, "keep_outliers": True}
    if reader == "visits":
        log = vt.read_visits(table, columns={"customer": "person"}, **options)
        return sorted(log.visits.index.astype(int) - 1)
    ads = vt.read_ads(table, columns={"user": "person"}, partitions=reader, **options)
    return sorted(pd.concat([ads.touches["row"], ads.anonymous_touches["row"]]).astype(int))


@pytest.mark.parametrize("reader", ["visits", 1, 3])
@settings(derandomize=True, database=None, deadline=None, max_examples=12)
@given(condition=CONDITIONS)
def test_any_condition_equals_its_pandas_filter(reader, condition):
    table, (sql, select) = build_table(600), condition
    expected = table["row"][select(table) | (table["row"] < 5)].tolist()
    assert read_kept_rows(table, f"({sql}) OR row < 5", reader) == expected


@pytest.mark.parametrize("sql", PREDICATES, ids=lambda sql: sql[:30])
def test_each_predicate_on_a_text_file(tmp_path, sql):
    table = build_table(300)
    table.astype({"person": float}).to_csv(tmp_path / "visits.csv", index=False)
    expected = table["row"][PREDICATES[sql](table) | (table["row"] < 5)].tolist()
    assert read_kept_rows(tmp_path / "visits.csv", f"({sql}) OR row < 5", "visits") == expected


def check_large_table():
    table, sqls = build_table(ROWS_ABOVE_PARALLEL_THRESHOLD), list(PREDICATES)
    selected = [sqls[1], sqls[2], *sqls[10:14]]
    where = "({} OR {}) AND ({} OR {}) AND {} AND {}".format(*selected)
    a, b, c, d, e, f = (PREDICATES[sql](table) for sql in selected)
    expected = table["row"][(a | b) & (c | d) & e & f].tolist()
    for reader in ("visits", 1, 2):
        assert read_kept_rows(table, where, reader) == expected


@pytest.mark.parametrize("machine_zone", ["Asia/Tokyo", "America/Los_Angeles"])
def test_a_large_table_is_independent_of_the_system_time_zone(machine_zone):
    script = f"import runpy; runpy.run_path({__file__!r})['check_large_table']()"
    process = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | {"TZ": machine_zone}, capture_output=True
    )
    assert process.returncode == 0, process.stderr.decode()[-2000:]


def test_a_window_function_sees_the_whole_log():
    table, where = build_table(500), "count(*) OVER (PARTITION BY spend) > 50"
    sizes = table.groupby("spend", dropna=False)["row"].transform("size")
    for reader in ("visits", None):
        assert read_kept_rows(table, where, reader) == table["row"][sizes > 50].tolist()
    with pytest.raises(vt.InputError, match="partitions=1"):
        read_kept_rows(table, where, 2)


@pytest.mark.parametrize(
    ("stored", "where"),
    [
        ("17850.0", "customer NOT IN ('17850')"),
        ("17850.0000", "customer <> 17850"),
        ("17850", "customer NOT IN ['17850.0', 'x']"),
        ("007", "customer NOT IN (7, 8)"),
        ("17,850", "customer NOT IN ('17850')"),
        ("ANN@example.com", "customer <> 'Ann@Example.com'"),
        ("ANN@example.com", "coalesce(customer, '') NOT IN ('Ann@Example.com')"),
        ("ann@example.com", "customer NOT LIKE '%@Example.com'"),
        ("ann@example.com", "upper(customer) <> 'ANN@EXAMPLE.COM'"),
    ],
)
@pytest.mark.parametrize("dtype", ["str", "category"])
def test_ids_are_compared_after_normalization(stored, where, dtype):
    table = pd.DataFrame(
        {"time": "2024-03-01", "customer": pd.Series([stored, "b", None], dtype=dtype)}
    )
    assert vt.read_visits(table, where=where).visits["customer"].fillna("").tolist() == ["b", ""]


ORDERS = pd.DataFrame(
    [
        ("1", "2024-03-01 10:00", "ann", "paid", 30, "tea", None),
        ("1", None, None, None, None, "mug", "yes"),
        ("2", "2024-03-02 10:00", "bob", "refunded", 5, "tea", None),
        ("2", None, None, None, None, "jam", None),
        ("3", "2024-03-02 11:00", "cy", None, None, "jam", None),
    ],
    columns=["visit", "time", "customer", "status", "total", "activity", "returned"],
)


@pytest.mark.parametrize(
    ("where", "basket_sizes"),
    [
        ("status = 'paid'", {"1": 2}),
        ("status <> 'refunded'", {"1": 2, "3": 1}),
        ("total < 10", {"2": 2}),
        ("customer <> 'ann'", {"2": 2, "3": 1}),
        ("time >= '2024-03-02'", {"2": 2, "3": 1}),
        ("returned IS NULL", {"1": 1, "2": 2, "3": 1}),
    ],
)
def test_an_order_level_cell_applies_to_the_whole_basket(where, basket_sizes):
    assert vt.read_visits(ORDERS, where=where).activities.sum(axis=1).to_dict() == basket_sizes


@pytest.mark.parametrize("reader", ["visits", 1, 3])
def test_dropped_rows_determine_the_date_order_and_decimal_mark(reader):
    table = pd.DataFrame(
        {"time": ["01/02/2024", "02/02/2024", "13/02/2024"], "cost": ["1,250", "2,250", "2,5"]}
    ).assign(customer=list("abc"), user=list("abc"), is_test=[0, 0, 1])
    if reader == "visits":
        log = vt.read_visits(table, where="is_test = 0", amounts=["cost"])
        rows = log.visits.join(log.activities)
    else:
        rows = vt.read_ads(table, where="is_test = 0", partitions=reader).touches
    assert rows["time"].dt.strftime("%F").tolist() == ["2024-02-01", "2024-02-02"]
    assert rows["cost"].tolist() == [1.25, 2.25]


@pytest.mark.parametrize(
    "paid",
    [
        ["2024-03-01 23:00:00 -0500", "2024-03-02 01:00:00 +0200"],
        ["02/03/2024 04:00", "29/02/2024 23:00"],
        pd.to_datetime(["2024-03-02 04:00", "2024-03-01 23:00"]),
    ],
)
def test_any_column_of_times_is_compared_as_times(paid):
    table = pd.DataFrame({"time": "2024-03-01", "customer": ["a", "b"], "paid": paid})
    log = vt.read_visits(table, where="paid >= '2024-03-02 09:00+09:00'")
    assert log.visits["customer"].tolist() == ["a"]


def test_one_dropped_row_determines_the_date_order_of_every_partition():
    table = pd.DataFrame({"time": "01/02/2024", "user": np.arange(1, 5001), "is_test": 0})
    table.loc[1, ["time", "is_test"]] = "13/02/2024", 1
    assert vt.read_ads(table, where="is_test = 0", partitions=3).start.month == 2


def test_narrow_integers_do_not_overflow():
    table = ORDERS.iloc[[0, 2]].assign(units=np.array([100, 1], np.int8))
    assert vt.read_visits(table, where="units * units > 50").visits.index.tolist() == ["1"]
