"""The design arrays that are built from a log and the settings."""

import numpy as np
import pandas as pd
import pytest

import visitant as vt
from tests.support.outcomes import convert_utility_to_outcome
from visitant.models.design import build_design
from visitant.models.outcomes import Outcome


def build_log(customer, **columns):
    times = pd.date_range("2024-01-01", periods=len(customer), freq="D")
    return vt.read_visits(pd.DataFrame({"time": times, "customer": customer, **columns}))


def test_devices_determine_limit_and_group_owners():
    log = build_log(
        ["a", "a", "b", "c", None, None, None, None, None],
        device=["private", "shared", "shared", None, "private", "shared", "unseen", None, "unseen"],
    )
    design = build_design(log, vt.VisitModel())
    assert design.visits.tolist() == [0, 1, 2, 3, 4, 5, 7, 6, 8]
    assert (design.observed_owner[4], design.anonymous[4]) == (0, True)
    assert design.groups.group_index.tolist() == [0, 1, 2, 2]
    assert design.groups.allowed.toarray().sum(axis=1).tolist() == [2, 0, 0]


def test_the_baselines_drop_match_or_separate_the_anonymous_visits():
    log = build_log(
        ["a", "a", "b", "b", None, None], tea=[1, 1, 0, 0, 0, 1], cake=[0, 1, 1, 1, 1, 0]
    )
    owners = {
        rule: build_design(log, vt.VisitModel(anonymous=rule)).observed_owner.tolist()[4:]
        for rule in ("drop", "nearest", "separate")
    }
    assert owners == {"drop": [], "nearest": [1, 0], "separate": [2, 3]}


def test_a_triggered_action_is_flagged_and_is_not_a_covariate(shop):
    visits = shop.visits.dropna()
    receipts = visits[["customer"]].assign(
        time=visits["time"] + pd.Timedelta(minutes=5), action="receipt"
    )
    design = build_design(
        shop.read(marketing=pd.concat([shop.marketing, receipts])), vt.VisitModel()
    )
    assert list(design.covariates) == ["intercept", "age", "share of time under email"]
    assert ["'receipt' closely follow" in note for note in design.notes].count(True) == 1


def test_a_site_wide_action_is_flagged_only_where_the_calendar_explains_it(shop):
    mondays = pd.date_range("2024-01-01", periods=26, freq="7D")
    scattered = pd.Timestamp("2024-01-01") + pd.to_timedelta(
        [3, 19, 46, 58, 97, 121, 150, 166], "D"
    )
    sends = pd.DataFrame(
        {
            "time": [*mondays, *scattered],
            "action": ["monday"] * 26 + ["flash"] * 8,
            "customer": None,
        }
    )
    notes = build_design(shop.read(marketing=sends, window_days=1), vt.VisitModel()).notes
    assert len(notes) == 1
    assert notes[0].startswith("'monday' cannot be told from the calendar")


def test_new_customers_are_not_extrapolated_to_no_marketing(shop):
    unidentified = shop.marketing.head(1).assign(customer="never seen")
    design = build_design(
        shop.read(marketing=pd.concat([shop.marketing, unidentified])), vt.VisitModel()
    )
    share = design.covariates["share of time under email"]
    assert design.augmentation.size and not design.augmentation.imputes_sends
    assert (share[len(design.customers) :] == share[: len(design.customers)].min()).all()


def test_no_outsider_profiles_without_out_of_distribution_visits(shop_log):
    assert build_design(shop_log, vt.VisitModel()).outsider_count == 0
    assert build_design(shop_log, vt.VisitModel(outsiders=True)).groups.is_out_of_distribution.all()


def test_names_match_case_insensitively(shop_log, shop_em):
    exact, mixed_case = (
        build_design(shop_log, vt.VisitModel(activity_effects=effects)).structure
        for effects in ({"email": ["a01"]}, {"Email": ["A01", "a01"]})
    )
    assert mixed_case == exact
    pd.testing.assert_frame_equal(shop_em.targets("Email"), shop_em.targets("email"))


def test_the_error_names_an_unknown_action(shop_log):
    with pytest.raises(vt.InputError, match=r"no marketing action 'sms'\. Choose from: email"):
        vt.VisitModel(activity_effects="sms").fit(shop_log)


@pytest.mark.parametrize(
    ("kind", "values"),
    [("binary", [0, 1]), ("count", [0, 1, 7]), ("amount", [0, 2.5, 900]), ("amount", [-4, 0, 3])],
)
def test_utilities_within_the_bounds_round_trip_to_outcomes(kind, values):
    values = np.array(values, float)
    outcome = Outcome.from_values(kind, values)
    lower, upper = outcome.compute_bounds(values)
    assert convert_utility_to_outcome(
        outcome, (lower.clip(min=-9) + upper.clip(max=9)) / 2
    ) == pytest.approx(values)
