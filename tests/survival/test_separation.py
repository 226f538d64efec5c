"""A term with no finite estimate is reported, and regularized in predictions and credit."""

import numpy as np
import pytest
from scipy.optimize import brentq

import visitant as vt
from tests.support.ad_tables import build_ad_log
from visitant.report.pages.survival import render_survival_report
from visitant.survival import fit_conversions
from visitant.survival.cox_regression.optimizer import PRIOR_SD


@pytest.fixture(scope="module")
def separated_log():
    """Only users who never convert are touched after a click, and only three of them."""
    events = vt.simulate_ads(3000, seed=0).events
    is_click = events["event"].eq("click")
    after_click = is_click.groupby(events["user"]).cumsum() > is_click
    is_conversion = events["event"].eq("conversion")
    repeat_clickers = events["user"][
        after_click & is_click & ~events["user"].isin(events["user"][is_conversion])
    ]
    return vt.read_ads(
        events[~after_click | is_conversion | events["user"].isin(repeat_clickers.unique()[:3])]
    )


def test_separation_in_a_few_users_is_regularized_in_predictions(separated_log):
    fit = fit_conversions(separated_log)
    assert fit.coef["previous_clicks"] == -np.inf
    assert "infinite for previous_clicks" in repr(fit)
    # No conversion follows a second click either, so the likelihood is flat in it.
    assert not np.isfinite(fit.summary().loc["click:previous_clicks", ["coef", "se", "p"]]).any()
    assert "No estimate for click:previous_clicks" in repr(fit)
    assert fit.se.drop(["previous_clicks", "click:previous_clicks"]).notna().all()
    probability = fit.gain(click_rate=1.0)["with_ad"]
    assert probability.min() > probability.median() / 1000
    model = vt.emap.from_hazard(fit)
    assert model.order < 0.95  # at 1, no click after a user's first earns credit
    assert "Predictions and credit use" in render_survival_report(fit, model, forest=False)


@pytest.mark.parametrize("converter_count", [1, 40])
def test_coef_in_use_is_the_posterior_mode(converter_count):
    """Of 100 clickers and 100 viewers, clickers alone convert, one a day."""
    rows = [(user, 0, "click" if user < 100 else "impression", "x") for user in range(200)]
    rows += [(user, 1 + user, "conversion") for user in range(converter_count)]
    fit = fit_conversions(build_ad_log(*rows), model="clicks")
    at_risk = 100 - np.arange(converter_count)
    mode = brentq(lambda b: (100 / (100 + at_risk * np.exp(b))).sum() - b / PRIOR_SD**2, 0, 20)
    assert fit.coef["clicks"] == np.inf
    assert fit.coef_in_use["clicks"] == pytest.approx(mode)
    assert vt.emap.from_hazard(fit).click == pytest.approx(np.exp(mode))
    hazard = (
        fit.predict(days=[converter_count + 0.5])
        .iloc[:, 0]
        .pipe(lambda probability: -np.log1p(-probability))
    )
    assert hazard["0"] / hazard["199"] == pytest.approx(np.exp(mode))


def test_from_hazard_notes_an_infinite_coefficient_in_a_mapping():
    model = vt.emap.from_hazard({"click": 3.0, "click:previous_clicks": -np.inf})
    assert "The fit's estimate is infinite for click:previous_clicks." in model.notes
