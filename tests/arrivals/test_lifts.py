"""Lifts and target lists on logs whose customers enter, drift and leave."""

import numpy as np
import pandas as pd
import pytest

import visitant as vt
from tests.support import changing_shop
from visitant.report.pages.visits import render_visit_report


@pytest.fixture(scope="module")
def visits():
    return changing_shop.simulate_changing_shop(600).drop(columns="amount")


def fit_log(visits, model=None, **tables):
    return (model or vt.VisitModel()).fit(vt.read_visits(visits, **tables), seed=0)


def assert_near(row, expected):
    """Within 1.6 half-widths of the 95% interval, which fails once in 500 by chance."""
    assert abs(row["mean"] - expected) < 0.8 * (row["upper"] - row["lower"])


@pytest.mark.parametrize(
    ("kind", "lift"), [("win-back", 1), ("welcome", 1), ("post-purchase", 1.3)]
)
def test_a_triggered_send_gets_its_true_lift(visits, kind, lift):
    kept, sends = changing_shop.overlay_triggered_sends(visits, kind, lift, seed=1)
    fit = fit_log(kept, marketing=sends)
    row = fit.population().loc[f"total_lift[{kind}]"]
    assert any("closely follow" in note for note in fit.notes)
    assert row["upper"] / row["lower"] < 2
    assert_near(row, lift)


@pytest.mark.parametrize("randomized", [(), ["email"]])
def test_a_holdout_is_compared_between_customers(randomized):
    fit = fit_log(
        model=vt.VisitModel(randomized=randomized), **changing_shop.simulate_holdout(6000, 1.7, 0)
    )
    row = fit.population().loc["total_lift[email]"]
    assert row["upper"] / row["lower"] < 1.25
    assert_near(row, 1.7)
    assert any("always or never" in note for note in fit.notes) != bool(randomized)


def test_drift_is_not_read_as_a_response(visits):
    log = vt.read_visits(
        visits, marketing=changing_shop.overlay_campaigns(visits, [], 1, seed=1)[1]
    )
    fit = vt.VisitModel().fit(log, seed=0)
    top = fit.targets("campaign", 42).head(50)
    assert top["extra_visits"].sum() < 0.1 * top["usual_visits"].sum()
    assert not fit.uplift("campaign").attrs["validated"]
    assert "No response to" in render_visit_report(fit, log)


def test_the_target_list_finds_planted_responders(visits):
    responders = visits["customer"].unique()[::4]
    kept, sends = changing_shop.overlay_campaigns(visits, responders, 3, seed=1)
    fit = fit_log(kept, marketing=sends)
    uplift = fit.uplift("campaign")
    assert uplift.attrs["validated"]
    assert uplift.loc[0.2, "lift"] > uplift.loc[1.0, "lift"]
    assert fit.targets("campaign").head(40).index.isin(responders).mean() > 0.5


def test_rate_covariates_are_recovered_and_forecast(visits):
    kept, rain = changing_shop.overlay_rain(visits, 0.7, seed=1)
    ids, change = kept["customer"].unique(), changing_shop.START + 150 * changing_shop.DAY
    prices = pd.DataFrame(
        {
            "time": [changing_shop.START] + [change] * len(ids[::2]),
            "customer": [None, *ids[::2]],
            "price": [10] + [12] * len(ids[::2]),
        }
    )
    is_raised = kept["customer"].isin(ids[::2]) & (kept["time"] >= change)
    kept = kept[~is_raised | (np.random.default_rng(2).random(len(kept)) < np.exp(-0.6))]
    fit = fit_log(kept, covariates=pd.concat([rain, prices]))
    table = fit.population()
    assert_near(table.loc["rate_effect[rain]"], np.log(0.7))
    assert_near(table.loc["rate_effect[price]"], -0.3)
    assert table.filter(like="rate_effect", axis=0)["upper"].max() < 0

    def forecast_total(rain):
        later = pd.DataFrame({"time": [fit.record.end], "rain": rain, "price": 10})
        return fit.forecast(14, covariates=later)["visits"].sum()

    expected = np.exp(table.loc["rate_effect[rain]", "mean"])
    assert forecast_total(1) / forecast_total(0) == pytest.approx(expected, rel=0.01)


def test_a_lift_that_follows_the_rate_keeps_its_mean_and_spread():
    """Anonymity makes the customers with a high lift look like rare visitors."""
    shop = vt.simulate_visits(
        1500, activities=0, weeks=8, log_lift=2, anonymity_correlation=0.9,
        correlated_with="log_lift[email]", seed=0,
    )  # fmt: skip
    identified = shop.visits.dropna(subset="customer")
    tables = {"marketing": shop.marketing, "customers": shop.customers}
    table = fit_log(identified, vt.VisitModel(roster=True), **tables).population()
    assert_near(table.loc["log_lift[email]"], 2)
    assert_near(table.loc["sd[log_lift[email]]"], 0.5)
