"""Forecasts, values, profits and updates, against the later part of a simulated log."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import visitant as vt
from tests.support import changing_shop
from tests.support.changing_shop import DAY, START

CUT = START + 273 * DAY


@pytest.fixture(scope="module")
def visits():
    return changing_shop.simulate_changing_shop(500, seed=2)


@pytest.fixture(scope="module")
def masked(visits):
    """The visits with 30% of the ids masked. Each customer has a store, which points to them."""
    store = visits["customer"].str[1:].astype(int) % 100
    is_masked = np.random.default_rng(3).random(len(visits)) < 0.3
    return visits.assign(customer=visits["customer"].mask(is_masked), store=store)


def fit_until(visits, end):
    sends = changing_shop.overlay_campaigns(visits[visits["time"] < CUT].dropna(), [], 1, 0)[1]
    log = vt.read_visits(
        visits[visits["time"] < end], marketing=sends, amounts=["amount"], traits=["store"]
    )
    return vt.VisitModel().fit(log, seed=0)


@pytest.fixture(scope="module")
def fit(masked):
    return fit_until(masked, CUT)


def test_the_forecast_counts_anonymous_visits_and_departures(fit, visits):
    table = fit.forecast(91)
    actual = (
        visits[visits["time"] >= CUT]["customer"].value_counts().reindex(table.index, fill_value=0)
    )
    assert table["visits"].sum() == pytest.approx(actual.sum(), rel=0.15)
    assert actual.between(table["lower"], table["upper"]).mean() > 0.92
    assert table["probability_active"][actual == 0].mean() < 0.5
    assert table["probability_active"][actual > 0].mean() > 0.75
    assert fit.forecast(91, by="week")["visits"].sum() == pytest.approx(table["visits"].sum())


def test_actual_visits_are_counted_alike_by_week_and_by_customer(fit, masked):
    later = masked[(masked["time"] >= CUT) & (masked["time"] < CUT + 28 * DAY)]
    weekly = fit.forecast(42, by="week", actual=later)["actual"]
    assert weekly.isna().tolist() == [False] * 4 + [True] * 2
    assert weekly.sum() == pytest.approx(fit.forecast(42, actual=later)["actual"].sum(), rel=0.05)
    assert later["customer"].notna().sum() < weekly.sum() <= len(later)


def test_value_is_in_currency_and_includes_anonymous_spend(fit, visits):
    table = fit.lifetime_value(91, discount_rate=0)
    past, later = (
        visits[x].groupby("customer")["amount"].sum().reindex(table.index, fill_value=0)
        for x in (visits["time"] < CUT, visits["time"] >= CUT)
    )
    assert table["past_value"].sum() == pytest.approx(past.sum(), rel=0.03)
    assert table["value"].sum() == pytest.approx(later.sum(), rel=0.15)
    assert later.between(table["lower"], table["upper"]).mean() > 0.9
    ratio = fit.lifetime_value(365, 0.2)["value"].sum() / fit.lifetime_value(365, 0)["value"].sum()
    assert 1.2**-0.5 < ratio < 1.2**-0.3
    row = fit.population().loc["mean_amount[amount]"]
    assert row["mean"] == pytest.approx(visits[visits["time"] < CUT]["amount"].mean(), rel=0.01)
    assert "incremental_revenue[campaign]" in fit.population().index


def test_targets_rank_by_profit(fit):
    table = fit.targets("campaign", 30, cost=0.05, margin=0.3)
    expected = table["extra_visits"] * 0.3 * fit.lifetime_value()["value_per_visit"] - 0.05
    np.testing.assert_allclose(table["profit"], expected[table.index])
    assert table["profit"].is_monotonic_decreasing


def test_an_update_agrees_with_a_fresh_fit(fit, masked, tmp_path):
    fit.save(tmp_path / "fit.nc")
    overlapping = masked[masked["time"].between(CUT - 3 * DAY, CUT + 7 * DAY)]
    updated, fresh = (
        vt.load(tmp_path / "fit.nc").update(overlapping, seed=0),
        fit_until(masked, CUT + 7 * DAY),
    )
    assert updated.record.visit_count == fresh.record.visit_count
    reused, original, trained = (
        x.record.owner_model.weights.retrieval for x in (updated, fit, fresh)
    )
    assert (reused == original).all()
    assert (trained != original).any()
    actual, expected = (
        x.population().loc[["log_rate", "total_lift[campaign]", "dropout"]]
        for x in (updated, fresh)
    )
    assert (
        (actual["mean"] - expected["mean"]).abs() < (expected["upper"] - expected["lower"]) / 8
    ).all()
    assert updated.forecast()["visits"].corr(fresh.forecast()["visits"]) > 0.98
    with pytest.raises(vt.InputError, match="already holds"):
        fit.update(masked.head(5))
    with pytest.raises(vt.InputError, match="only later visits"):
        fit.update(masked.head(1).assign(customer="other"))


def test_a_fit_with_constant_rates_forecasts_them():
    old = vt.load(Path(__file__).with_name("format3.nc"))
    ratio = old.forecast(7)["visits"] / old.customers()["visits_per_week"]
    is_mailed = np.isin(np.arange(len(ratio)), old.record.sends.customer)
    assert ratio[~is_mailed].std() < 1e-3
    assert ratio[is_mailed].mean() > 1.2 * ratio[~is_mailed].mean()
    with pytest.raises(vt.InputError, match="no order values"):
        old.lifetime_value()
    with pytest.raises(vt.InputError, match="holds no log"):
        old.update(pd.DataFrame({"time": ["2025-01-01"], "store": 3, "a01": 0, "a02": 1}))


def test_the_command_checks_a_forecast_against_later_visits(fit, masked, run_cli):
    fit.save("fit.nc")
    masked[masked["time"] >= CUT].to_csv("later.csv", index=False)
    assert run_cli("forecast fit.nc --days 28 --actual later.csv --out out")[0] == 0
    table = pd.read_csv("out/forecast.csv")
    assert list(table) == ["customer", "visits", "lower", "upper", "probability_active", "value"]
    assert "Over 28 later days" in Path("out/report.html").read_text()
    status, _, error = run_cli("forecast fit.nc --days 0 --out out")
    assert (status, "days" in error) == (2, True)


def test_holding_out_the_latest_period_prefers_dynamics(visits):
    models = {"dynamic": vt.VisitModel(), "constant": vt.VisitModel(dynamics=False)}
    table = vt.compare(models, vt.read_visits(visits[["time", "customer"]]), by="time", seed=0)
    assert list(table)[:3] == ["difference", "difference_se", "weight"]
    assert table.loc["constant", "difference"] < -3 * table.loc["constant", "difference_se"]
    assert table["weight"].sum() == pytest.approx(1)
    assert table.loc["dynamic", "weight"] > 0.8


@pytest.fixture(scope="module")
def small_visits():
    visits = changing_shop.simulate_changing_shop(40, weeks=20, visits_per_week=2, seed=3)
    return visits[["time", "customer"]]


def test_an_update_leaves_erased_customers_out(small_visits):
    is_early = small_visits["time"] < START + 100 * DAY
    erased = small_visits["customer"].value_counts().index[0]
    fit = (
        vt.VisitModel().fit(vt.read_visits(small_visits[is_early]), seed=0).drop_customers([erased])
    )
    later = vt.read_visits(small_visits[~is_early])
    assert erased in later.customers.index
    assert erased not in fit.update(later, seed=0).record.log.customers.index


def test_a_login_outage_is_not_a_fall_in_demand(small_visits):
    outage = small_visits["customer"].mask(small_visits["time"] >= START + 126 * DAY)
    expected, actual = (
        vt.VisitModel().fit(vt.read_visits(x), seed=0).forecast(28)["visits"].sum()
        for x in (small_visits, small_visits.assign(customer=outage))
    )
    assert actual == pytest.approx(expected, rel=0.2)


def test_customers_keep_their_own_covariates_in_a_saved_forecast(small_visits, tmp_path):
    counts = small_visits["customer"].value_counts()
    members = pd.DataFrame(
        {
            "time": START,
            "customer": counts.index,
            "member": (counts > counts.median()).astype(int).to_numpy(),
        }
    )
    fit = vt.VisitModel().fit(vt.read_visits(small_visits, covariates=members), seed=0)
    expected = fit.forecast(28, covariates=members.assign(time=fit.record.end))
    fit.save(tmp_path / "fit.nc", include_visits=False)
    pd.testing.assert_frame_equal(vt.load(tmp_path / "fit.nc").forecast(28), expected)
    assert (
        fit.forecast(28, covariates=members.assign(time=fit.record.end, member=0))["visits"].sum()
        < 0.9 * expected["visits"].sum()
    )
