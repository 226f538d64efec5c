import numpy as np
import pandas as pd
import pytest

import visitant as vt
from tests.support.ad_tables import build_ad_log
from visitant.data.ads.histories import SummaryCounts
from visitant.survival import cox, fit_conversions, hosmer_lemeshow
from visitant.survival.touch_terms import TouchTerms

# Statistical checks allow 4 standard errors, or p > 1e-4: about one false alarm in 10,000 each.
HALF_SECOND_DAYS = 0.5 / 86_400


@pytest.fixture(scope="module")
def simulated():
    return vt.simulate_ads(20_000, effects={"recency": -0.1}, seed=0)


@pytest.fixture(scope="module")
def hazard(simulated):
    return fit_conversions(simulated.read())


def build_intervals(histories, model, recency):
    return TouchTerms.from_counts(
        SummaryCounts.from_histories(histories), model, recency, 0
    ).build_fit_intervals(histories)


def test_intervals_span_consecutive_touches_until_conversion_or_censoring():
    histories = build_ad_log(
        ("a", 1, "click", "text"),
        ("a", 3, "impression", "display", 2.0),
        ("a", 3, "click", "display", 2.0),
        ("a", 4, "conversion"),
        ("a", 5, "impression", "text"),
        ("b", 2, "impression", "display"),
        ("c", 10, "click", "text"),
        ("c", 10, "conversion"),
    ).histories
    rows = build_intervals(histories, "full", "last")
    np.testing.assert_allclose(rows.start, [0, 2, 0, 0])
    np.testing.assert_allclose(
        rows.stop, [2, 3 + HALF_SECOND_DAYS, 8 + HALF_SECOND_DAYS, HALF_SECOND_DAYS], rtol=1e-12
    )
    assert rows.event.tolist() == [False, True, False, True]
    expected = {
        "creative[text]": [1, 0, 0, 1],
        "click": [1, 1, 0, 1],
        "previous_clicks": [0, 1, 0, 0],
        "click:previous_clicks": [0, 1, 0, 0],
        "log_size": [0, np.log(2), 0, 0],
        "log_touches": [0, np.log(3), 0, 0],
        "recency": [0, -2, 0, 0],
    }
    pd.testing.assert_frame_equal(
        pd.DataFrame(rows.covariates), pd.DataFrame(expected), check_dtype=False
    )
    clicks = build_intervals(histories, "clicks", None)
    assert clicks.covariates["clicks"].tolist() == [1, 2, 0, 1]
    grid = build_intervals(histories, "full", "grid")
    assert grid.covariates["ads_1_to_2"].tolist() == [0, 1, 0, 0]


def test_random_follow_recency_starts_at_the_followed_touch():
    histories = build_ad_log(
        *((user, day, "impression", "x") for user in range(40) for day in (0, 1, 3))
    ).histories
    rows = build_intervals(histories, "full", "random-follow")
    followed = pd.Series(rows.start).groupby(rows.cluster).transform("min")
    assert set(followed) == {0, 1, 3}
    np.testing.assert_allclose(rows.covariates["recency"], rows.start - followed)


def test_true_effects_are_covered(simulated, hazard):
    assert ((hazard.coef - simulated.effects[hazard.coef.index]).abs() < 4 * hazard.se).all()
    assert hazard.se["click"] < 0.15


def test_recency_as_a_fixed_covariate_is_the_time_since_the_last_touch():
    fit = fit_conversions(
        vt.simulate_ads(150, conversions_per_user=0.6, click_rate=0.1, seed=0).read()
    )
    rows = fit.terms.build_fit_intervals(fit.ads.histories)
    times = np.unique(rows.stop[rows.event])
    row, time = np.nonzero((rows.start[:, None] < times) & (times <= rows.stop[:, None]))
    split = pd.DataFrame(rows.covariates).iloc[row].assign(start=time, stop=time + 1)
    split["recency"] = times[time] - rows.start[row]
    split["event"] = rows.event[row] & (rows.stop[row] == times[time])
    np.testing.assert_allclose(cox(split, list(rows.covariates)).coef, fit.coef, rtol=1e-6)


def test_a_weighted_sample_reproduces_the_full_log_probabilities():
    options = {"touches_per_user": 3, "conversions_per_user": 0.01, "search_only": 0.2, "seed": 0}
    full_fit = fit_conversions(vt.simulate_ads(250_000, **options).read(), model="clicks")
    table = vt.simulate_ads(250_000, keep_one_in=250, **options).events
    ads = vt.read_ads(table, end=full_fit.ads.end)
    sampled, curve = fit_conversions(ads, model="clicks"), full_fit.kaplan_meier().table
    assert abs(sampled.coef - full_fit.coef)["clicks"] < 4 * sampled.se["clicks"]
    # About 1,000 non-converters are kept, so the mean probability has an error of 3 to 4%.
    assert sampled.predict(ads).mean() == pytest.approx(full_fit.predict(ads).mean(), rel=0.16)
    estimate = sampled.kaplan_meier().table.loc[:20].iloc[-1]
    assert abs(estimate["survival"] - curve.loc[:20, "survival"].iloc[-1]) < 4 * estimate["se"]


def test_probabilities_match_the_true_process(simulated, hazard):
    schedule = pd.DataFrame({"scenario": ["view", "click"], "day": 0, "click": [0, 1]})
    curves, effects = hazard.what_if(schedule, [0, 10]), simulated.effects
    expected = effects["scale"] * np.array([np.exp(4.25), 1]) * -np.expm1(-1) / 0.1
    np.testing.assert_allclose(-np.log1p(-curves[10]), expected, rtol=4 * 0.12)
    assert (curves[0] == 0).all()
    converters = np.count_nonzero(hazard.ads.histories.first_conversion >= 0)
    assert hazard.predict().sum() == pytest.approx(converters, abs=4 * np.sqrt(converters))


def test_predict_equals_what_if_on_the_same_path(hazard):
    ads = hazard.ads.select_touched_users("u0000001")
    touches = ads.touches[["creative", "click", "size_ratio"]]
    day = (ads.touches["time"] - ads.touches["time"].min()) / pd.Timedelta(days=1)
    days = [1, 10, 60, 90]
    predicted = hazard.predict(ads, days).to_numpy()
    np.testing.assert_allclose(hazard.what_if(touches.assign(day=day), days), predicted)
    assert (np.diff(predicted) > 0).all()  # even beyond the longest follow-up


def test_the_gain_from_an_ad_is_the_difference_of_two_schedules(hazard):
    gains, histories = hazard.gain("video", days=5), hazard.ads.histories
    assert len(gains) == np.count_nonzero(histories.first_conversion < 0)
    assert gains["gain"].is_monotonic_decreasing
    touches = hazard.ads.select_touched_users(gains.index[5000]).touches
    first, day = touches["time"].min(), pd.Timedelta(days=1)
    past_touches = touches[["creative", "click", "size_ratio"]].assign(
        day=(touches["time"] - first) / day
    )
    now = (hazard.ads.end - first) / day
    added_touch = pd.DataFrame([{"creative": "video", "click": False, "size_ratio": 1, "day": now}])
    for schedule, column in (
        (past_touches, "probability"),
        (pd.concat([past_touches, added_touch]), "with_ad"),
    ):
        before, after = 1 - hazard.what_if(schedule, [now, now + 5]).iloc[0]
        assert gains[column].iloc[5000] == pytest.approx(1 - after / before, rel=1e-6)


def test_checks_accept_the_true_model_and_reject_a_misspecified_one(hazard):
    check = hazard.check()
    assert check.calibration.p > 1e-4 and check.calibration.df == 10
    assert check.lift.p == 0.001 and check.lift.table["lift"].iloc[-1] > 2
    assert hazard.proportional_hazards().loc["GLOBAL", "p"] > 1e-4
    other = vt.simulate_ads(20_000, process="emap", seed=1).read()
    assert hazard.check(other).calibration.p < 1e-6


def test_scores_do_not_leak_when_ads_stop_at_the_conversion():
    zero_effects = dict.fromkeys(vt.simulate_ads(10).effects.index.drop("scale"), 0.0)
    events = vt.simulate_ads(8000, effects=zero_effects, conversions_per_user=0.2, seed=0).events
    conversion_time = (
        events["time"]
        .where(events["event"] == "conversion")
        .groupby(events["user"])
        .transform("min")
    )
    check = fit_conversions(vt.read_ads(events[~(events["time"] > conversion_time)])).check()
    assert check.lift.statistic == pytest.approx(0.5, abs=4 / np.sqrt(12 * 500))
    assert check.calibration.p > 1e-4


def test_weighted_landmark_metrics_exceed_the_constant_baseline():
    ads = vt.simulate_ads(12_000, search_only=0.1, keep_one_in=4, seed=0).read()
    check = fit_conversions(ads).check()
    metrics, rate = check.metrics(), check.lift.table[["observed", "users"]].sum()
    share = rate["observed"] / rate["users"]
    assert metrics.loc["same for everyone", "brier"] == pytest.approx(share * (1 - share), rel=0.15)
    assert (metrics["brier"].iloc[:2] < metrics.loc["same for everyone", "brier"]).all()
    assert (metrics[["concordance", "auc"]].iloc[:2] > 0.75).all(axis=None)


def test_hosmer_lemeshow_matches_the_closed_form():
    probability, converted = [0.1] * 10 + [0.5] * 10 + [0.8] * 10, [1, 1] + [0] * 15 + [1] * 13
    test = hosmer_lemeshow(probability, converted, groups=3, held_out=False)
    assert test.statistic == pytest.approx(1 / 0.9 + 4 / 2.5 + 4 / 1.6)
    assert test.df == 1


def test_instant_conversions_are_retained():
    rng, row_count = np.random.default_rng(0), 4000
    channel = rng.choice(["email", "search"], row_count)
    sessions = pd.DataFrame({"user": rng.integers(2500, size=row_count), "channel": channel})
    sessions["time"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(
        rng.integers(2_000_000, size=row_count), "s"
    )
    sessions["conversion"] = rng.random(row_count) < np.where(channel == "email", 0.05, 0.15)
    fit = fit_conversions(vt.read_ads(sessions))
    assert (
        fit.kaplan_meier().table["events"].sum()
        == sessions.groupby("user")["conversion"].any().sum()
    )
    assert abs(fit.coef.filter(like="creative").abs().item() - np.log(3)) < 4 * fit.se.iloc[0]
    assert "Recency is left out" in repr(fit)
    assert fit.predict().between(0, 1).all()


def test_covariates_of_users_are_matched_by_id(simulated):
    ads = simulated.read()
    covariates = pd.DataFrame({"searches": (simulated.segments != "display only").astype(int)})
    fit = fit_conversions(ads, model="clicks", covariates=covariates.iloc[::-1])
    assert fit.coef["user[searches]"] > 4 * fit.se["user[searches]"]
    with pytest.raises(vt.InputError, match="no row for u0000001"):
        fit_conversions(ads, covariates=covariates.iloc[1:])


def test_logs_without_events_or_censoring_are_reported():
    with pytest.raises(vt.InputError, match="No user converts"):
        fit_conversions(build_ad_log(("a", 0, "click", "x"), ("b", 1, "conversion")))
    rows = [(user, 0, "impression", "x") for user in range(1, 6)]
    rows += [(user, user, "conversion", "x") for user in range(1, 6)]
    assert "Every user converts" in repr(fit_conversions(build_ad_log(*rows)))


@pytest.mark.parametrize("log_count", [6, pytest.param(60, marks=pytest.mark.slow)])
def test_intervals_have_nominal_coverage(log_count):
    # 4 standard errors, with a design effect of 2: a false-alarm rate below 1e-3.
    is_covered = []
    for seed in range(log_count):
        simulated = vt.simulate_ads(seed=seed)
        table = fit_conversions(simulated.read()).summary()
        is_covered += (
            simulated.effects[table.index].between(table["lower"], table["upper"]).tolist()
        )
    assert np.mean(is_covered) > 0.95 - 4 * np.sqrt(2 * 0.95 * 0.05 / len(is_covered))


def test_a_scenario_may_have_any_name(hazard):
    names = ["none", "NA", "-", "?", "", *"abcdefg", "click"]
    schedule = pd.DataFrame({"scenario": names, "day": 0, "click": [0] * 12 + [1]})
    probability = hazard.what_if(schedule, days=[7])[7]
    assert probability.index.tolist() == sorted(names)
    assert (probability.drop("click") < probability["click"]).all()
    with pytest.raises(vt.InputError, match="'scenario', at index 1"):
        hazard.what_if(pd.DataFrame({"scenario": ["a", None], "day": 0}))
