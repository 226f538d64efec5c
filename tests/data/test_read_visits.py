"""The visit log that small tables give, worked by hand."""

import json
from dataclasses import asdict

import numpy as np
import pandas as pd
import pytest

from visitant.data.read_visits import read_new_visits, read_visits
from visitant.data.visits.log import VisitLayout
from visitant.errors import InputError
from visitant.io.summary import ReadSummary

WIDE = pd.DataFrame(
    {
        "Time": ["2024-03-05 12:00", "2024-03-01 09:00", "2024-03-10 18:00", "2024-03-07 08:00"],
        "Customer": ["007", "17850", "NULL", "007"],
        "shoes": [1, 0, 1, 0],
        "hats": ["no", "Yes", "", "TRUE"],
        "spend": [2.5, 3.0, 4.0, 9.0],
    }
)
LINES = pd.DataFrame(
    [
        ("b", "2024-03-02 10:01", "ann", "milk", "m1", 1, "north"),
        ("b", "2024-03-02 10:00", "ann", "milk", "m2", 2, "north"),
        ("b", "2024-03-02 10:00", "", "tea", "t1", 1, "north"),
        ("a", "2024-03-01 09:00", "", "tea", "t1", 4, "south"),
        ("a", "2024-03-01 09:00", "", "jam", "j1", 1, "south"),
        ("c", "2024-03-03 09:00", "bob", "", "x1", 1, "north"),
    ],
    columns=["visit", "time", "customer", "activity", "sku", "units", "store"],
)


def format_hours(times):
    return times.dt.strftime("%m-%d %H").tolist()


def get_table_summary(log, name):
    return next(table for table in log.summary().tables if table.name == name)


def get_dropped_rows(log, table):
    return dict(get_table_summary(log, table).dropped_rows)


def test_wide_table():
    log = read_visits(WIDE)
    assert log.visits.index.tolist() == ["2", "1", "4", "3"]
    assert log.customers.index.tolist() == ["007", "17850"]
    assert log.owners.tolist() == [1, 0, 0, -1]
    assert log.activities.to_dict("list") == {"shoes": [0, 1, 0, 1], "hats": [1, 0, 1, 0]}
    assert (str(log.start), str(log.end)[:10]) == ("2024-03-01 00:00:00+00:00", "2024-03-11")
    assert list(dict(get_table_summary(log, "visits").unused_columns)) == ["spend"]
    assert "Blank activity cells, read as 0: 1" in log.summary().assumptions
    assert (log.actions, log.items.shape, log.demographics.shape) == ([], (4, 0), (2, 0))


def test_smallest_log():
    log = read_visits(WIDE.iloc[:1, :2])
    assert (log.owners.tolist(), log.activities.shape) == ([0], (1, 0))


def test_named_activities_and_amounts():
    log = read_visits(WIDE, activities=["HATS", "spend"], amounts="Spend")
    assert log.layout.activities == {"hats": "binary", "spend": "amount"}
    assert log.activities["spend"].tolist() == [3.0, 2.5, 9.0, 4.0]


def test_line_items():
    log = read_visits(LINES, max_activities=2, counts=["units"], traits=["store"])
    assert format_hours(log.visits["time"]) == ["03-01 09", "03-02 10", "03-03 09"]
    assert log.visits["time"].dt.minute.tolist() == [0, 0, 0]
    assert log.owners.tolist() == [-1, 0, 1]
    expected = {"tea": [1, 1, 0], "jam": [1, 0, 0], "units": [5, 4, 1]}
    assert log.activities.to_dict("list") == expected
    assert (log.item_names.tolist(), log.items.toarray().tolist()) == (["milk"], [[0], [1], [0]])
    assert log.traits["store"].tolist() == ["south", "north", "north"]
    assert "Visits with several times, which take the earliest: 1" in log.summary().assumptions


def test_items_from_their_own_column():
    log = read_visits(LINES, columns={"item": "sku"}, activities=["Milk"])
    assert log.activities.to_dict("list") == {"milk": [0, 1, 0]}
    assert log.item_names.tolist() == ["j1", "m1", "m2", "t1", "x1"]
    assert log.items.toarray()[1].tolist() == [0, 1, 1, 1, 0]


def test_device_is_an_id_unless_it_is_a_trait():
    table = WIDE.assign(Device=["d1", "0", "d1", ""])
    devices = read_visits(table, anonymous_ids=[0]).visits["device"]
    assert devices.fillna("").tolist() == ["", "d1", "", "d1"]
    assert read_visits(table, traits=["device"]).visits["device"].isna().all()


def test_where_counts_rows_and_keeps_row_numbers():
    log = read_visits(WIDE.assign(bot=[0, 1, 0, 0]), where="bot = 0 AND time < '2024-03-08'")
    assert log.visits.index.tolist() == ["1", "4"]
    assert list(log.activities) == ["shoes", "hats"]
    assert list(get_dropped_rows(log, "visits").values()) == [2]


def test_one_role_with_two_names_and_ids_stored_as_floats():
    log = read_visits(
        WIDE.rename(columns={"Time": "at", "Customer": "id"}),
        marketing=pd.DataFrame({"sent": ["2024-03-02"], "at": ["x"], "ID": [17850.0]}),
        columns={"time": "at", "marketing.time": "sent", "customer": "id"},
    )
    assert log.sends[["action", "customer"]].to_numpy().tolist() == [["marketing", "17850"]]


def test_marketing():
    marketing = pd.DataFrame(
        [
            ("2024-03-04 06:00", "new", "email", ""),
            ("2024-02-28 06:00", "007", "email", ""),
            ("2024-03-06", "", "sale", "2024-03-07"),
            ("2023-12-01", "old", "xmas", ""),
            ("2024-03-06", "0", "email", ""),
        ],
        columns=["time", "customer", "action", "end"],
    )
    log = read_visits(WIDE, marketing=marketing, window_days={"Email": 3}, anonymous_ids=[0])
    assert log.layout.window_days == {"email": 3.0, "sale": 7.0}
    assert log.sends["customer"].fillna("all").tolist() == ["007", "new", "all"]
    assert format_hours(log.sends["end"]) == ["03-02 06", "03-07 06", "03-08 00"]
    assert log.customers.index.tolist() == ["007", "17850", "new", "old"]
    assert sum(get_dropped_rows(log, "marketing").values()) == 2
    assert "(xmas): 1" in str(log)


def test_a_send_to_an_anonymous_id_is_not_a_broadcast():
    unknown, blank = ["?", "-", "None", "N/A", "#N/A"], ["", None, "NULL", "NA"]
    marketing = pd.DataFrame({"time": "2024-03-02", "customer": [*unknown, *blank, "007"]})
    log = read_visits(WIDE, marketing=marketing)
    assert get_dropped_rows(log, "marketing") == {"sent to an anonymous id": len(unknown)}
    assert log.sends["customer"].isna().sum() == len(blank)


def test_labels_that_are_taken_as_blank_are_counted():
    customers = pd.DataFrame({"customer": list("abcde"), "region": ["NA", "EU", "NA", "", "EU"]})
    log = read_visits(WIDE, customers=customers)
    assert "Cells in 'region' that say NA, taken as blank: 2" in log.summary().assumptions


def test_labels_ignore_case_but_ids_do_not():
    marketing = pd.DataFrame({"customer": ["a", "A", "a"], "action": ["EMAIL", "émail", "email"]})
    marketing = marketing.iloc[[0, 1, 2, 2]].assign(time="2024-03-02")
    log = read_visits(WIDE, marketing=marketing, customers=marketing[["customer"]])
    assert log.sends["action"].value_counts().to_dict() == {"email": 3, "émail": 1}
    assert log.customers.index.tolist() == ["007", "17850", "A", "a"]


def test_tables_with_no_rows():
    empty = pd.DataFrame(columns=["time", "customer", "action", "end"])
    log = read_visits(WIDE, marketing=empty, customers=empty)
    assert (log.actions, len(log.customers)) == ([], 2)


def test_customer_windows():
    customers = pd.DataFrame(
        [
            ("007", "2024-03-06", "2024-03-08"),
            ("17850", "0001-01-01", "2024-03-02"),
            ("17850", "0001-01-01", "2024-03-02"),
            ("late", "2025-01-01", "9999-12-31"),
            ("", "", ""),
        ],
        columns=["customer", "start", "end"],
    )
    log = read_visits(WIDE, customers=customers, timezone="America/New_York")
    assert format_hours(log.customers["start"]) == ["03-05 00", "03-01 00"]
    assert format_hours(log.customers["end"]) == ["03-09 00", "03-03 00"]
    assert "widened to those days: 1" in str(log)
    assert sorted(get_dropped_rows(log, "customers").values()) == [1, 1, 1]
    assert get_dropped_rows(log, "visits") == {
        "anonymous, at a time when no customer is present": 1
    }
    assert log.activities["shoes"].tolist() == [0, 1, 0]


def test_demographics():
    customers = pd.DataFrame(
        {
            "customer": ["007", *"abcdefghi"],
            "age": ["31", "", *map(str, range(40, 48))],
            "kids": ["3+", "1"] * 5,
            "member": ["yes", "no"] * 5,
            "name": [f"Person {letter}" for letter in "abcdefghij"],
            "CardID": range(100, 110),
            "born": pd.to_datetime(["1990-01-01", "1980-01-01"] * 5),
        }
    )
    log = read_visits(WIDE, customers=customers)
    assert log.demographics.dtypes.astype(str).tolist() == ["float64", "category", "float64"]
    assert log.demographics.loc["007"].tolist() == [31.0, "3+", 1.0]
    assert log.demographics.loc["17850"].isna().all()
    assert list(dict(get_table_summary(log, "customers").unused_columns)) == [
        "name",
        "CardID",
        "born",
    ]


def test_new_visits_follow_the_saved_layout():
    sends = pd.DataFrame({"time": ["2024-03-01"], "customer": ["ann"], "action": ["email"]})
    first = read_visits(
        LINES.rename(columns={"customer": "who"}),
        marketing=sends,
        columns={"customer": "who"},
        max_activities=2,
        counts=["units"],
        window_days=2,
    )
    layout = VisitLayout(**json.loads(json.dumps(asdict(first.layout))))
    later = LINES.iloc[:3].drop(columns="customer")
    log = read_new_visits(later, layout, marketing=pd.concat([sends, sends.assign(action="sms")]))
    assert list(log.activities.to_dict("list").items()) == [
        ("tea", [1]),
        ("jam", [0]),
        ("units", [4]),
    ]
    assert (log.owners.tolist(), format_hours(log.sends["end"])) == ([-1], ["03-03 00"])
    assert get_dropped_rows(log, "marketing") == {"an action that the fit does not have": 1}
    assert read_new_visits(later, layout).customers.empty


def test_new_wide_visits_need_the_fitted_columns():
    layout = read_visits(WIDE).layout
    later = WIDE[["hats", "Time", "shoes"]].rename(columns=str.upper).assign(bags=1)
    assert list(read_new_visits(later, layout).activities) == ["shoes", "hats"]
    with pytest.raises(InputError, match="no column 'hats'"):
        read_new_visits(WIDE.drop(columns="hats"), layout)


def test_summary_round_trips_and_keeps_markup_as_text():
    summary = read_visits(WIDE.rename(columns={"shoes": "<b>"}), where="spend < 5").summary()
    assert ReadSummary.from_dict(json.loads(json.dumps(summary.to_dict()))) == summary
    assert "kept 3 of 4 rows" in str(summary)
    assert "&lt;b&gt;" in summary._repr_html_()
    assert "<b>" not in summary._repr_html_()


def build_marketing_option(**columns):
    return {"marketing": pd.DataFrame({"time": "2024-03-02", "customer": "007"} | columns)}


def build_customers_option(**columns):
    return {"customers": pd.DataFrame(columns)}


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (WIDE.drop(columns="Time"), {}, "no column 'time'.*Customer, shoes.*--column time=NAME"),
        (WIDE, {"columns": {"device": "cookie"}}, "No table has the column 'cookie'"),
        (WIDE, {"columns": {"custmer": "x"}}, "Did you mean 'customer'"),
        (WIDE.iloc[:0], {}, "is empty"),
        (WIDE.assign(Customer="?"), {}, "no identified visit"),
        (WIDE.replace("2024-03-10 18:00", "soon"), {}, "row 3, column 'Time': 'soon' is not a"),
        (WIDE.replace("2024-03-10 18:00", "1970-01-01"), {}, "row 3.*30 years"),
        (WIDE.assign(Customer=1.2e19), {}, "lost digits"),
        (WIDE.assign(Customer="1.23457E+19"), {}, "lost digits"),
        (WIDE.assign(shoes=[1, 0, 2, 0]), {}, "row 3, column 'shoes': '2' is not 0 or 1"),
        (WIDE, {"counts": ["spend"]}, "'2.5' is not a count"),
        (WIDE, {"timezone": "Mars"}, "not a time zone"),
        (WIDE, {"date_format": "DD/MM/YYYY"}, "date_format=.*cannot be used"),
        (WIDE, {"where": "spend > 99"}, "no row where"),
        (WIDE, {"where": "price > 0"}, "price.*shoes, hats"),
        (WIDE, {"where": "true; SELECT 1"}, "cannot be used"),
        (WIDE, {"where": "count(*) > 0"}, "where="),
        (WIDE.join(pd.DataFrame(np.ones((4, 199)))), {}, "201 activities.*limit is 200"),
        (WIDE, build_marketing_option(action=list(map(str, range(33)))), "33 marketing actions"),
        (WIDE, build_marketing_option(end=["2024-02-20"]), "not after the send"),
        (
            WIDE,
            build_marketing_option(action=["email"]) | {"window_days": {"emial": 2}},
            "no action 'emial'",
        ),
        (WIDE, build_marketing_option(action=["email"]) | {"window_days": 0}, "above 0"),
        (WIDE, build_customers_option(customer=["a", "a"], age=[1, 2]), "row 2.*listed again"),
        (
            WIDE,
            build_customers_option(customer=range(21), age=[*range(20), "2o"]),
            "'2o' is not a number",
        ),
        (LINES.assign(visit="a"), {}, "row 6.*'bob' is a second customer in visit 'a'.*'ann'"),
        (LINES.assign(visit=""), {}, "not a visit id"),
        (LINES.drop(columns="visit").assign(customer="a"), {}, "which lines make a visit"),
        (LINES, {"activities": ["teas"]}, "Did you mean 'tea'"),
        ([1, 2], {}, "is a list"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_errors_name_the_cause(table, options, message):
    with pytest.raises(InputError, match=message):
        read_visits(table, **options)


def test_where_cannot_read_other_files(tmp_path):
    (tmp_path / "other.csv").write_text("a\n1\n")
    with pytest.raises(InputError, match="disabled"):
        read_visits(WIDE, where=f"shoes IN (SELECT a FROM read_csv('{tmp_path}/other.csv'))")
