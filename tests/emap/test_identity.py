from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import sparse, stats

import visitant as vt
from tests.support.oracle_shop import build_oracle_fit, simulate_oracle_shop
from visitant.data.ads.rate_segments import RateSegments
from visitant.posterior.identity.candidates import ConversionCandidates
from visitant.survival.cox_regression.estimates import Estimates, pool_estimates


@pytest.fixture(scope="module")
def random_shop():
    return simulate_oracle_shop(1000, touches_per_user=6)


def test_owners_are_drawn_by_rate_times_evidence():
    rng, user = np.random.default_rng(0), np.arange(6).repeat(3)
    segments = RateSegments(
        user,
        rng.uniform(0, 5, 18),
        rng.uniform(2, 6, 18),
        rng.uniform(1, 3, 18),
        rng.choice([-0.2, 0, 0.7], 18),
    )
    day, kind, multiplier = np.repeat([3.0, 6.0], 5000), user % 2, rng.uniform(0.5, 2, 18)
    flat, extra = np.tile([1.0, 0.3], (len(day), 1)), np.tile([0, 0, 2.0, 0, 0, 0.5], (len(day), 1))
    candidates = ConversionCandidates.from_segments(
        segments, kind, day, flat, sparse.csr_array(extra)
    )
    owners = candidates.draw_owners(multiplier, rng)
    for time in (3, 6):
        age = time - segments.start
        rate = (
            multiplier
            * segments.level
            * np.exp(-segments.decay * age)
            * (age >= 0)
            * (age < segments.length)
        )
        np.testing.assert_allclose(
            candidates.sum_rates(multiplier[:, None])[day == time][-1, :, 0],
            np.bincount(kind, rate),
        )
        probability = np.bincount(user, rate * (flat[0, kind] + extra[0, user]))
        counts = np.bincount(owners[day == time], minlength=6)
        assert not counts[probability == 0].any()
        assert (
            stats.chisquare(
                counts[probability > 0], 5000 * probability[probability > 0] / probability.sum()
            ).pvalue
            > 1e-4
        )


def test_rubins_rules_match_the_closed_form():
    def build_estimates(coef):
        return Estimates(
            pd.Series({"x": coef}),
            pd.DataFrame({"x": {"x": 0.5}}),
            pd.Series({"x": np.inf}),
            True,
            (),
        )

    pooled = pool_estimates([build_estimates(coef) for coef in (1.0, 2.0, 3.0)])
    assert pooled.coef["x"] == 2
    assert pooled.se["x"] ** 2 == pytest.approx(0.5 + 4 / 3)
    assert pooled.degrees_of_freedom["x"] == pytest.approx(2 * (1 + 0.5 / (4 / 3)) ** 2)


def test_a_strong_dependence_on_channel_is_found_and_corrected():
    shop, fit = simulate_oracle_shop(2000, channel_dependence=6, touches_per_user=6)
    ads = shop.ads.read()
    credit = vt.emap.attribute(ads, "linear", identity=vt.identify(ads, fit, draws=4))
    table, expected = (
        credit.by(),
        vt.emap.attribute(shop.complete_ads.read(), "linear").by()["conversions"],
    )
    assert "as high for 'display'" in repr(credit)
    errors = table[["conversions", "drop_and_scale"]].sub(expected, axis=0).abs().sum()
    assert errors["conversions"] < errors["drop_and_scale"] / 2
    np.testing.assert_allclose(table[["conversions", "drop_and_scale"]].sum(), len(ads.conversions))
    assert credit.touches()["credit"].sum() == pytest.approx(len(ads.conversions))


def test_random_anonymity_is_not_adjusted_and_runs_are_reproducible(random_shop):
    shop, fit = random_shop
    ads = shop.ads.read()
    first, second = (vt.emap.attribute(ads, identity=vt.identify(ads, fit, draws=2)) for _ in "ab")
    assert "Anonymity depends" not in repr(first) and "anonymous" not in first.by().index
    pd.testing.assert_frame_equal(first.by(), second.by())


@pytest.fixture(scope="module")
def hazards():
    """The fit with owners drawn, and the fit to the log in which every user is identified."""
    options = {"effects": {"click": 1.5}, "click_rate": 0.1, "touches_per_user": 4}
    shop, fit = simulate_oracle_shop(3000, process="cox", conversions_per_user=0.6, **options)
    ads = shop.ads.read()
    hazard = vt.survival.fit_conversions(ads, identity=vt.identify(ads, fit, draws=5))
    return hazard, vt.survival.fit_conversions(shop.complete_ads.read())


def test_the_kaplan_meier_curve_counts_anonymous_conversions(hazards):
    days = [7.0, 14.0, 21.0, 28.0, 35.0]  # Too few users are at risk in the last week.
    drawn, complete = (1 - fit.kaplan_meier().table["survival"].asof(days) for fit in hazards)
    np.testing.assert_allclose(drawn, complete, rtol=0.1)


def test_a_held_out_log_is_checked_against_identified_conversions_only(hazards):
    hazard, _ = hazards
    identified_fit = vt.survival.fit_conversions(hazard.ads)
    pd.testing.assert_frame_equal(
        hazard.check(hazard.ads).users, identified_fit.check(hazard.ads).users
    )


def test_cox_effects_are_not_shrunk(hazards):
    hazard, complete = hazards
    assert abs(hazard.coef["click"] - 1.5) < 4 * hazard.se["click"] < 0.5
    assert hazard.se["click"] > complete.se["click"]
    assert hazard.predict().mean() == pytest.approx(complete.predict().mean(), rel=0.1)


def test_a_click_and_its_conversion_share_their_visits_owner(random_shop):
    shop, fit = random_shop
    sessions = shop.visits.visits.rename(columns={"customer": "user"})[["visit", "time", "user"]]
    ads = vt.read_ads(
        sessions.assign(channel="email", conversion=sessions["visit"].str.startswith("p"))
    )
    identity = vt.identify(ads, fit, draws=2)
    logs, _ = identity.fit_completed_logs(ads, lambda log: log, None)
    for log in logs:
        assert len(log.touches) == len(sessions) and log.anonymous_touches.empty
        assert len(log.conversions.merge(log.touches, on=["user", "time"])) >= len(ads.conversions)
    anonymous_visits = ads.conversions["visit"][ads.conversions["user"].isna()]
    drawn = logs[0].conversions.set_index("visit")["user"][anonymous_visits].astype(str)
    assert (drawn == shop.visits.owners[anonymous_visits]).mean() > 20 / 1000  # twenty times chance


def test_an_owner_known_to_the_visit_log_is_kept(random_shop):
    shop, _ = random_shop
    table = shop.visits.visits
    customers = table["customer"].mask(
        table["visit"].str.startswith("p"), shop.visits.owners[table["visit"]].to_numpy()
    )
    ads = shop.ads.read()
    identity = vt.identify(
        ads,
        build_oracle_fit(replace(shop.visits, visits=table.assign(customer=customers))),
        draws=2,
    )
    credit = vt.emap.attribute(ads, "first", identity=identity).by()["conversions"]
    np.testing.assert_allclose(
        credit, vt.emap.attribute(shop.complete_ads.read(), "first").by()["conversions"]
    )


def test_invalid_joins_raise(random_shop):
    shop, fit = random_shop
    events = shop.ads.events
    invalid_tables = {
        "users are a sample": events.assign(weight=2),
        "names a visit": events.drop(columns="visit"),
        "other visits": events.assign(visit="x" + events["visit"]),
        "over a day apart": events.assign(time=events["time"] + pd.Timedelta(days=9)),
        "same ids": events.assign(user="x" + events["user"].astype("str")),
    }
    for message, table in invalid_tables.items():
        with pytest.raises(vt.InputError, match=message):
            vt.identify(vt.read_ads(table), fit)
    with pytest.raises(vt.InputError, match="another ad log"):
        vt.emap.attribute(shop.complete_ads.read(), identity=vt.identify(shop.ads.read(), fit))


def test_a_visit_models_summaries_are_covariates_only_if_it_ends_first(random_shop):
    shop, fit = random_shop
    events = shop.complete_ads.events
    with pytest.raises(vt.InputError, match="leak the outcome"):
        vt.survival.fit_conversions(vt.read_ads(events), covariates=fit)
    later = events.assign(
        time=events["time"] + pd.Timedelta(days=50),
        user=events["user"].astype("str").str.replace("c0000", "new"),
    )
    hazard = vt.survival.fit_conversions(vt.read_ads(later), covariates=fit)
    assert hazard.coef.iloc[-3:].notna().to_dict() == dict.fromkeys(
        ["user[log_lift[email]]", "user[log_rate]", "not_a_customer"], True
    )


def test_identify_fits_a_visit_model_when_given_a_log():
    shop = vt.simulate_shop(
        vt.simulate_visits(400, weeks=8, seed=0),
        channel_dependence=6,
        conversions_per_user=2,
        seed=0,
    )
    ads = shop.ads.read()
    table = vt.emap.attribute(ads, "linear", identity=vt.identify(ads, shop.visits.read())).by()
    expected = vt.emap.attribute(shop.complete_ads.read(), "linear").by()["conversions"]
    errors = table[["conversions", "drop_and_scale"]].sub(expected, axis=0).abs().sum()
    assert errors["conversions"] < errors["drop_and_scale"] / 2
