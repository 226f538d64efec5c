"""The default fit on logs for which the hierarchical model is misspecified."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import special

import visitant as vt
from benchmarks.owner_logs import overlay_emails
from visitant.imputation.frequency import SPREADS, fit_frequencies
from visitant.workflows.evaluation.evaluate import score_fit
from visitant.workflows.evaluation.stress_tests import draw_mask


def score_first_choices(assignments, owners):
    first = assignments.query("rank == 1", engine="python").set_index("visit")
    return (first["customer"] == owners[first.index]).mean(), first["probability"].mean()


@pytest.mark.parametrize(("sd", "tolerance"), [(0, 0.03), (2.5, 0.05)])
def test_owners_and_the_count_are_calibrated(fit_masked, bursty_owners, sd, tolerance):
    fit, log, truth = fit_masked(sd)
    accuracy, confidence = score_first_choices(fit.assignments(), truth)
    assert accuracy == pytest.approx(confidence, abs=tolerance)
    scores = score_fit(fit, log, truth).scores
    assert scores["first"].idxmax() == scores["log_score"].idxmax() == "model"
    count = fit.n_customers()
    assert count["lower"] <= bursty_owners.nunique() <= count["upper"] < 1.3 * count["lower"]


def test_no_customer_is_assigned_excess_anonymous_visits(fit_masked):
    fit, _, truth = fit_masked(0)
    assert fit.customers()["anonymous_visits"].max() < 1.5 * truth.value_counts().max()
    anonymity = fit.population().loc["logit_anonymous", "mean"]
    assert anonymity == pytest.approx(np.log(0.3 / 0.7), abs=0.3)


def test_uneven_anonymity_raises_the_spread_and_the_new_customers(fit_masked):
    even, uneven = (fit_masked(sd)[0].population()["mean"] for sd in (0, 2.5))
    assert uneven["sd[logit_anonymous]"] > 2 * even["sd[logit_anonymous]"]
    assert uneven["new_visits"] > 1.5 * even["new_visits"]


def test_the_frequency_model_finds_the_unseen_customers_visits():
    rng = np.random.default_rng(0)
    owners = np.arange(20_000).repeat(1 + rng.poisson(rng.lognormal(0.5, 1, 20_000)))
    is_masked = draw_mask(rng, owners, 0.3, SPREADS[8])
    counts = np.bincount(owners[~is_masked], minlength=20_000)
    unseen = counts[owners] == 0
    fit, index = fit_frequencies(rng, counts, 0.3), 8
    assert fit.unseen_visit_mean[index, 0] == pytest.approx(
        unseen.sum() / (counts == 0).sum(), rel=0.06
    )

    history = counts[owners[~is_masked]] - 1
    odds = np.where(
        history,
        history.clip(1) ** fit.size_exponent[index, 0],
        np.exp(fit.no_history_shift[index, 0]),
    )
    assert odds[history == 0].sum() / odds.sum() == pytest.approx(
        unseen.sum() / is_masked.sum(), rel=0.08
    )


@pytest.mark.parametrize("lift", [1.0, 1.4])
def test_extra_logins_are_not_extra_visits(bursty_lines, lift):
    lines, sends = overlay_emails(bursty_lines, lift, (0.5, 0.15), (0.1, 0.7), seed=0)
    log = vt.read_visits(lines, marketing=sends)
    fit, dropped = (
        vt.VisitModel(anonymous=x).fit(log, engine="em", seed=0) for x in ("model", "drop")
    )
    table = fit.population()
    assert dropped.population().at["total_lift[email]", "mean"] > 1.5 * lift
    assert table.at["total_lift[email]", "mean"] == pytest.approx(lift, rel=0.15)
    # Bursts widen the customers' lifts, which lowers their median with or without masking.
    lines = lines.assign(customer=bursty_lines["customer"])
    unmasked = vt.VisitModel().fit(vt.read_visits(lines, marketing=sends), engine="em", seed=0)
    assert table.at["lift[email]", "mean"] < 1.15 * unmasked.population().at["lift[email]", "mean"]
    shift = table.loc["anonymity_shift[email]"]
    assert shift["lower"] < np.log(0.15 / 0.85) < shift["upper"] < 0
    baseline_visits = fit.customers()["visits_per_week"].sum() * 30 / 7
    assert fit.targets("email")["extra_visits"].sum() / baseline_visits == pytest.approx(
        lift - 1, abs=0.2
    )


def test_equal_lifts_do_not_vary_with_a_customers_anonymity():
    shop = vt.simulate_visits(
        600, visits_per_customer=6, activities=8, anonymous_share=0, response_sd=0, seed=3
    )
    rng, visits = np.random.default_rng(4), shop.visits
    visit_weeks, send_weeks = (
        pd.MultiIndex.from_arrays([table["customer"], table["time"].dt.to_period("W")])
        for table in (visits, shop.marketing)
    )
    is_exposed = visit_weeks.isin(send_weeks)
    logit = 2 * rng.normal(size=600)[pd.factorize(visits["customer"])[0]] - 1.7 * is_exposed
    customer = visits["customer"].mask(rng.random(len(visits)) < special.expit(logit))
    log = replace(shop, visits=visits.assign(customer=customer)).read()
    customers = vt.VisitModel(roster=True).fit(log, engine="em", seed=0).customers()
    slope, _ = np.polyfit(customers["anonymous_share"], customers["log_lift[email]"], 1)
    assert abs(slope) < 0.25


@pytest.mark.parametrize(
    "engine",
    ["em", *(pytest.param(x, marks=pytest.mark.slow) for x in ("gibbs", "pymc", "numpyro"))],
)
@pytest.mark.filterwarnings("ignore")  # of forking, and of so few draws
def test_ninety_activities_are_calibrated(engine):
    shop = vt.simulate_visits(80, activities=90, seed=31)
    options = {} if engine == "em" else {"chains": 1, "warmup": 60, "sweeps": 40}
    fit = vt.VisitModel().fit(shop.read(), engine=engine, seed=0, **options)
    accuracy, confidence = score_first_choices(fit.assignments(), shop.owners)
    assert accuracy == pytest.approx(confidence, abs=0.05)
    # So short a NUTS run overstates the sds of 90 activity intercepts, lowering only accuracy.
    assert accuracy > 0.7 or engine in ("pymc", "numpyro")


def test_later_visits_are_calibrated(bursty_lines, bursty_owners):
    is_later = bursty_lines.groupby("visit")["time"].transform("min") >= "2024-10-25"
    fit = vt.VisitModel().fit(vt.read_visits(bursty_lines[~is_later]), engine="em", seed=0)
    table = fit.assign(bursty_lines[is_later].drop(columns="customer"))
    accuracy, confidence = score_first_choices(table, bursty_owners)
    assert accuracy == pytest.approx(confidence, abs=0.05)
    new = table.query("kind == 'new'").set_index("visit")["probability"]
    assert new.mean() == pytest.approx(
        1 - bursty_owners[new.index].isin(fit.customers().index).mean(), abs=0.1
    )


def test_devices_without_a_login_are_calibrated(bursty_lines, bursty_owners):
    """A customer gets another cookie every month, and a third of the cookies never log in."""
    month = bursty_lines.groupby("visit")["time"].transform("min").dt.month
    device = bursty_lines["customer"] + "-" + month.astype("str")
    is_masked = np.random.default_rng(0).random(device.nunique())[pd.factorize(device)[0]] < 1 / 3
    lines = bursty_lines.assign(device=device, customer=bursty_lines["customer"].mask(is_masked))
    fit = vt.VisitModel().fit(vt.read_visits(lines), engine="em", seed=0)
    accuracy, confidence = score_first_choices(fit.assignments(), bursty_owners)
    assert accuracy == pytest.approx(confidence, abs=0.05)
    assert fit.n_customers()["mean"] == pytest.approx(bursty_owners.nunique(), rel=0.07)


def test_evaluate_reports_uneven_masking_the_count_and_the_placebo(bursty_lines):
    lines, sends = overlay_emails(bursty_lines, 1.0, (0, 0), (0.1, 0.7), seed=0)
    result = vt.evaluate(vt.read_visits(lines, marketing=sends), engine="em", seed=0)
    masking, placebo = result.masking, result.placebo.loc["email"]
    assert (
        masking.index.tolist()
        == result.reliability["masking"].unique().tolist()
        == ["even", "uneven"]
    )
    assert masking.at["uneven", "first"] < masking.at["even", "first"]
    assert (masking["true_customers"] == lines["customer"].nunique()).all()
    assert placebo["total_lift"] == pytest.approx(placebo["unmasked"], abs=0.15)
    assert placebo["uncorrected"] > placebo["upper"] + 0.3
    assert "rise in logins" in repr(result)


@pytest.mark.parametrize("customers", [["a", None], ["a", "b", "c", None, None], ["a", "a", None]])
@pytest.mark.parametrize("roster", [None, True])
def test_a_tiny_log_gives_probabilities(customers, roster):
    times = pd.date_range("2024-01-01", periods=len(customers))
    log = vt.read_visits(pd.DataFrame({"time": times, "customer": customers}))
    fit = vt.VisitModel(roster=roster).fit(log, engine="em", seed=0)
    for table in (
        fit.assignments(),
        fit.assign(pd.DataFrame({"time": ["2024-01-02", "2024-03-01"]})),
    ):
        assert table.groupby("visit")["probability"].sum().tolist() == pytest.approx(
            [1] * table["visit"].nunique(), abs=1e-5
        )
        assert (table.query("kind == 'new'")["probability"] > 0).all() != bool(roster)
    assert np.isfinite(fit.customers()).all(axis=None)


def test_anonymous_bursts_are_not_attributed_to_new_customers(bursty_lines, bursty_owners):
    day = bursty_lines.groupby("visit")["time"].transform("min").dt.day_of_year
    session = bursty_lines.groupby(["customer", day]).ngroup()
    is_masked = np.random.default_rng(0).random(session.nunique())[session] < 1 / 3
    log = vt.read_visits(bursty_lines.assign(customer=bursty_lines["customer"].mask(is_masked)))
    table = vt.VisitModel().fit(log, engine="em", seed=0).assignments()
    accuracy, confidence = score_first_choices(table, bursty_owners)
    assert accuracy == pytest.approx(confidence, abs=0.05)
    new = table.query("kind == 'new'").set_index("visit")["probability"]
    assert new.mean() == pytest.approx(
        1 - bursty_owners[new.index].isin(log.customers.index).mean(), abs=0.15
    )


def test_targeting_customers_who_log_in_gives_no_lift():
    shop = vt.simulate_visits(
        400, visits_per_customer=20, anonymity_sd=1.5, emailed_share=0, seed=0
    )
    logit = shop.parameters["logit_anonymous"]
    is_sent = np.random.default_rng(1).random((26, 400)) < special.expit(-0.7 - logit).to_numpy()
    week, customer = np.nonzero(is_sent)
    times = pd.Timestamp("2024-01-01") + pd.to_timedelta(7 * week, "D")
    sends = pd.DataFrame({"customer": logit.index[customer], "time": times, "action": "email"})
    table = vt.VisitModel().fit(shop.read(marketing=sends), engine="em", seed=0).population()
    assert table.at["total_lift[email]", "mean"] == pytest.approx(1, abs=0.15)


def test_triggered_sends_do_not_leak_owners_into_training(fit_masked):
    baseline, log, truth = fit_masked(0)
    receipts = log.visits.dropna(subset="customer")[["customer", "time"]]
    sends = receipts.rename(columns={"time": "start"}).assign(action="receipt")
    log = replace(log, sends=sends.assign(end=sends["start"] + pd.Timedelta(days=7)))
    fit = vt.VisitModel().fit(log, engine="em", seed=0)
    expected = score_first_choices(baseline.assignments(), truth)
    assert score_first_choices(fit.assignments(), truth) == pytest.approx(expected, abs=0.03)


def test_allowing_outsiders_finds_none_where_there_are_none(shop_log):
    table = vt.VisitModel(outsiders=True).fit(shop_log, engine="em", seed=0).assignments()
    assert table.query("kind == 'outsider'")["probability"].mean() < 0.05


def test_owners_on_a_tiny_log_hardly_depend_on_the_seed():
    log = vt.simulate_visits(15, activities=3, weeks=6, anonymous_share=0.25, seed=2).read()
    fits = (vt.VisitModel(roster=True).fit(log, seed=seed) for seed in range(4))
    keys = ["visit", "kind", "customer"]
    owners = pd.concat([fit.assignments(15).set_index(keys)["probability"] for fit in fits], axis=1)
    assert (owners.max(axis=1) - owners.min(axis=1)).max() < 0.1
