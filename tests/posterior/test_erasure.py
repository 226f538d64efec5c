"""Fits without some customers, and without any visit."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import visitant as vt

ERASED = ["c000007", "c000021"]


@pytest.fixture(scope="module")
def visits(shop):
    customer = shop.visits["customer"]
    store = np.where(customer == ERASED[0], "private-store", "store " + shop.owners.str[-1])
    return shop.visits.assign(store=store, device="cookie-" + customer)


@pytest.fixture(scope="module", params=["model", "joint"])
def fit(request, shop, visits):
    log = replace(shop, visits=visits).read(traits=["store"])
    return vt.VisitModel(anonymous=request.param).fit(log, engine="em", seed=0)


def test_a_dropped_customer_is_absent_from_the_file(fit, visits, tmp_path):
    erased_visits = visits[visits["customer"].isin(ERASED)]
    fit.save(tmp_path / "original.nc")
    fit.drop_customers(ERASED).save(tmp_path / "erased.nc")
    original, erased = ((tmp_path / name).read_bytes() for name in ("original.nc", "erased.nc"))
    assert all(text.encode() in original for text in [*ERASED, *erased_visits["visit"]])
    assert [
        x for x in [*ERASED, *erased_visits["visit"], "private-store"] if x.encode() in erased
    ] == []


def test_the_other_customers_keep_their_answers(fit, visits):
    erased = fit.drop_customers(ERASED)
    pd.testing.assert_frame_equal(erased.customers(), fit.customers().drop(ERASED))
    before, after = (
        x.assignments(32).dropna().set_index(["visit", "customer"])["probability"]
        for x in (fit, erased)
    )
    pd.testing.assert_series_equal(after, before.drop(ERASED, level="customer"))
    totals = [x.assignments(32).groupby("visit")["probability"].sum() for x in (fit, erased)]
    np.testing.assert_allclose(*totals, atol=1e-5)
    logs = [x.completed_logs(3).set_index(["draw", "visit"])["customer"] for x in (fit, erased)]
    expected = logs[0][logs[1].index].replace(ERASED, "new 1")
    pd.testing.assert_series_equal(logs[1], expected)

    later = visits.dropna().drop_duplicates("customer").assign(customer=None)
    first = erased.assign(later).query("rank == 1", engine="python").set_index("visit")["customer"]
    assert sorted(first) == sorted(
        erased.customers().index[erased.customers()["identified_visits"] > 0]
    )
    assert len(erased.explain(erased.record.owners.visit[0])) == 5


def test_an_unknown_id_is_an_error(fit):
    with pytest.raises(vt.InputError, match="no customer with these ids: nobody"):
        fit.drop_customers(["c000007", "nobody"])


def test_an_earlier_format_can_drop_a_customer():
    fit = vt.load(Path(__file__).with_name("format2.nc"))
    later = pd.DataFrame({"time": ["2024-01-10"], "store": 3, "a01": 0, "a02": 1})
    ranking = fit.assign(later)["customer"].dropna()
    assert fit.drop_customers(ranking[0]).assign(later)["customer"][0] == ranking[1]


def test_a_fit_without_visits_still_scores(fit, shop, visits, tmp_path):
    fit.save(tmp_path / "fit.nc", include_visits=False)
    content, loaded = (tmp_path / "fit.nc").read_bytes(), vt.load(tmp_path / "fit.nc")
    assert b"cookie-" not in content and b"v000" not in content
    assert repr(loaded) == repr(fit)
    pd.testing.assert_frame_equal(loaded.targets("email"), fit.targets("email"))
    later = visits[visits["customer"].isna()].drop(columns=["customer", "device"])
    first = loaded.assign(later.assign(time=later["time"] + pd.Timedelta(weeks=26))).query(
        "rank == 1", engine="python"
    )
    assert (first["customer"].to_numpy() == shop.owners[first["visit"]].to_numpy()).mean() > 0.2
    assert len(loaded.drop_customers(ERASED).customers()) == 58
    with pytest.raises(vt.InputError, match="include_visits=False"):
        loaded.assignments()


@pytest.mark.parametrize("excluded_from", ["visits", "ads"])
def test_excluded_people_own_nothing_in_the_join(excluded_from):
    shop = vt.simulate_shop(vt.simulate_visits(150, activities=6, weeks=6, seed=0), seed=0)
    excluded = list(shop.visits.parameters.index[:40])
    ads = shop.ads.read(exclude=excluded * (excluded_from == "ads") or None)
    log = shop.visits.read(exclude=excluded * (excluded_from == "visits") or None)
    credit = vt.emap.attribute(ads, "linear", identity=vt.identify(ads, log, draws=2))
    users = set(credit.touches()["user"].dropna())
    assert len(users) > 20 and not users & set(excluded)
