"""Ids that `where=` or `exclude=` removes are dropped from every table."""

import json
from dataclasses import asdict

import numpy as np
import pandas as pd
import polars as pl
import pytest

import visitant as vt
from tests.support.ad_tables import build_ad_table
from visitant.data.join import drop_excluded_users
from visitant.data.read_visits import read_new_visits
from visitant.data.visits.log import VisitLayout

VISITS = pd.DataFrame(
    [
        ("v1", "2024-03-01", "early", "d-early", "yes"),
        ("v2", "2024-03-05", "kept", "d-shared", "yes"),
        ("v3", "2024-03-05", "opt_out", "d-opt_out", "no"),
        ("v4", "2024-03-06", "opt_out", "d-shared", "no"),
        ("v5", "2024-03-06", None, "d-other", "yes"),
        ("v6", "2024-03-07", None, "d-opt_out", "yes"),
    ],
    columns=["visit", "time", "customer", "device", "consent"],
)
ALL_CUSTOMERS = ["dormant", "early", "kept", "opt_out"]
OTHER_TABLES = {
    "customers": pd.DataFrame({"customer": ALL_CUSTOMERS}),
    "marketing": pd.DataFrame({"time": "2024-03-05", "customer": ALL_CUSTOMERS}),
}


def serialize_log(log):
    return json.dumps([asdict(log.layout), log.summary().to_dict()])


@pytest.mark.parametrize(
    ("options", "removed"),
    [
        ({"where": "consent = 'yes'"}, {"opt_out"}),
        ({"where": "consent = 'yes' AND time >= '2024-03-02'"}, {"opt_out"}),
        ({"where": "NOT (consent = 'no' OR time < '2024-03-02')"}, {"opt_out"}),
        ({"where": "time >= '2024-03-02'"}, set()),
        ({"where": "customer NOT IN ('opt_out', 'dormant')"}, {"opt_out", "dormant"}),
        ({"where": "customer NOT LIKE 'dorm%'"}, {"dormant"}),
        ({"exclude": ["opt_out", "dormant"]}, {"opt_out", "dormant"}),
        ({"exclude": ["OPT_OUT"]}, {"opt_out"}),
    ],
)
def test_removed_customers_are_in_no_table_or_summary(options, removed):
    log = vt.read_visits(VISITS, **OTHER_TABLES, **options)
    assert set(log.customers.index) == set(log.sends["customer"]) == set(ALL_CUSTOMERS) - removed
    assert not any(customer_id in serialize_log(log) for customer_id in removed)
    assert [table.rows_read for table in log.summary().tables] == [6, 4, 4]


def test_a_customer_who_withdrew_consent_in_the_period_is_dropped():
    visits = VISITS.assign(consent=["yes", "yes", "yes", "no", "yes", "yes"])
    log = vt.read_visits(
        visits, **OTHER_TABLES, where="consent = 'yes' AND time >= '2024-03-06' OR visit = 'v2'"
    )
    assert "opt_out" not in log.customers.index


def test_exclude_also_removes_anonymous_visits_from_the_customers_private_device():
    log = vt.read_visits(VISITS, exclude=["opt_out"])
    assert log.visits.index.tolist() == ["v1", "v2", "v5"]


@pytest.mark.parametrize(
    "text",
    [
        "17850\n007\n",
        "customer\n17850.0\n7\n",
        "Reason;Customer ID\nx;17850\ny;007\n",
        "007\r\n\r\n17850",
    ],
)
def test_the_file_of_ids_may_have_a_header(tmp_path, text):
    (tmp_path / "ids.csv").write_text(text)
    table = pd.DataFrame({"time": "2024-03-01", "customer": ["17850", "007", "a"]})
    assert vt.read_visits(table, exclude=tmp_path / "ids.csv").customers.index.tolist() == ["a"]
    for partitions in (1, 2):
        options = {"columns": {"user": "customer"}, "partitions": partitions}
        ads = vt.read_ads(table, exclude=str(tmp_path / "ids.csv"), **options)
        assert ads.users.index.tolist() == ["a"]
        assert ads.summary().tables[0].dropped_rows == (("listed in exclude=", 2),)


@pytest.mark.parametrize(
    "ids", [[7], {"7"}, pd.Series([7.0, None]), pl.Series([7]), pl.DataFrame({"x": [7]})], ids=type
)
def test_an_exact_id_match_does_not_exclude_its_variants(ids):
    table = pd.DataFrame({"time": "2024-03-01", "user": ["7", "007", "a"]})
    assert vt.read_ads(table, exclude=ids, partitions=3).users.index.tolist() == ["007", "a"]


def test_a_list_with_no_recognisable_column_is_an_error():
    with pytest.raises(vt.InputError, match="2 columns, and none is named customer"):
        vt.read_visits(VISITS, exclude=pd.DataFrame({"a": ["opt_out"], "b": [1]}))


NEW_VISITS = pd.DataFrame(
    [
        ("w1", "2024-04-01", None, "d-new", "yes"),
        ("w2", "2024-04-01", None, "d-new", "no"),
        ("w3", "2024-04-01", "opt_out", "d-phone", "yes"),
        ("w4", "2024-04-01", None, "d-opt_out", "yes"),
        ("w5", "2024-04-01", None, "d-shared", "yes"),
    ],
    columns=VISITS.columns,
)


@pytest.mark.parametrize(
    ("options", "later_where", "expected"),
    [
        ({"where": "consent = 'yes' AND time < '2024-03-20'"}, None, ["w1", "w5"]),
        ({"where": "consent = 'yes'"}, "visit <> 'w1'", ["w5"]),
        ({"where": "consent = 'yes'"}, "consent <> 'x'", ["w1", "w2", "w5"]),
        ({"where": "customer <> 'opt_out' AND customer IS NOT NULL"}, None, ["w1", "w2", "w5"]),
        ({"exclude": ["opt_out"]}, None, ["w1", "w2", "w5"]),
        ({"where": "time < '2024-03-03'"}, None, ["w1", "w2", "w3", "w4", "w5"]),
    ],
)
def test_later_visits_of_excluded_customers_are_dropped(options, later_where, expected):
    layout = VisitLayout(**json.loads(json.dumps(asdict(vt.read_visits(VISITS, **options).layout))))
    assert read_new_visits(NEW_VISITS, layout, where=later_where).visits.index.tolist() == expected


def test_later_visits_may_lack_the_filtered_column():
    layout = vt.read_visits(VISITS, where="consent = 'yes'").layout
    log = read_new_visits(NEW_VISITS.drop(columns="consent"), layout)
    assert log.visits.index.tolist() == ["w1", "w2", "w5"]
    with pytest.raises(vt.InputError, match="which the fitted visits met"):
        read_new_visits(NEW_VISITS.assign(consent="no"), layout)


ADS = build_ad_table(
    ("kept", 0, "click", "x"),
    ("kept", 1, "conversion"),
    ("opt_out", 0, "click", "x"),
    ("opt_out", 1, "conversion"),
    (None, 5, "conversion"),
    (None, 6, "conversion"),
    visit=[None] * 4 + ["v5", "v6"],
    consent=["yes", "yes", "no", "no", "yes", "yes"],
)


@pytest.mark.parametrize("partitions", [1, 2])
def test_an_ad_log_records_its_excluded_users(partitions):
    ads = vt.read_ads(ADS, where="consent = 'yes'", exclude=["absent"], partitions=partitions)
    assert ads.load_in_memory().excluded_users.tolist() == ["absent", "opt_out"]
    assert "Ids in exclude=: 1, of which 0 are in the tables" in str(ads)
    assert "absent" not in str(ads) and "opt_out" not in str(ads)


def test_the_join_applies_the_visit_logs_exclusions():
    log, ads = vt.read_visits(VISITS, exclude=["opt_out"]), vt.read_ads(ADS)
    joined = drop_excluded_users(ads, log.layout, log.visits.index)
    assert joined.users.index.tolist() == joined.touches["user"].tolist() == ["kept"]
    assert joined.conversions["visit"].fillna("").tolist() == ["v5", ""]
    unfiltered = vt.read_visits(VISITS)
    assert drop_excluded_users(ads, unfiltered.layout, unfiltered.visits.index) is ads


def test_the_command_line_takes_a_file_of_ids(run_cli, tmp_path):
    VISITS.to_csv(tmp_path / "visits.csv", index=False)
    ADS.to_csv(tmp_path / "ads.csv", index=False)
    (tmp_path / "ids.txt").write_text("opt_out\n")
    for name in ("visits.csv", "ads.csv"):
        status, stdout, _ = run_cli(f"check {name} --exclude ids.txt")
        assert (status, "left out 2: listed in exclude=" in stdout) == (0, True)
        assert "opt_out" not in stdout


def test_filtered_customers_are_in_no_result_of_a_fit(shop):
    opted_out = shop.customers["customer"].iloc[:10]
    owners = shop.visits["customer"].fillna(shop.visits["visit"].map(shop.owners))
    visits = shop.visits.assign(consent=np.where(owners.isin(opted_out), "no", "yes"))
    tables = {"customers": shop.customers, "marketing": shop.marketing}
    log = vt.read_visits(visits, **tables, where="consent = 'yes'")
    fit = vt.VisitModel().fit(log, engine="em", seed=1)
    opted_out = opted_out[opted_out.isin(visits["customer"])]
    assert len(opted_out) and not fit.customers().index.isin(opted_out).any()
    scored = visits["customer"].isna() & visits["consent"].eq("yes")
    assert set(fit.assign(visits)["visit"]) == set(visits["visit"][scored].astype("str"))
