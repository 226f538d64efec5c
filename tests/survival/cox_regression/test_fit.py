import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sksurv.linear_model import CoxPHSurvivalAnalysis
from sksurv.util import Surv

from visitant import InputError
from visitant.survival import CoxWarning, cox, kaplan_meier
from visitant.survival.cox_regression.spans import Spans

parametrize_ties = pytest.mark.parametrize("ties", ["efron", "breslow"])


@pytest.fixture
def frame():
    rng, row_count = np.random.default_rng(0), 300
    a, b, start = (
        rng.normal(size=row_count),
        rng.integers(2, size=row_count),
        rng.integers(3, size=row_count),
    )
    stop = start + np.ceil(rng.exponential(6 * np.exp(-0.5 * a - b)))
    columns = {"start": start, "stop": stop, "event": rng.random(row_count) < 0.7, "a": a, "b": b}
    return pd.DataFrame(
        {
            "id": np.arange(row_count),
            **columns,
            "kind": rng.choice(["x", "y", "z"], row_count),
            "w": rng.integers(1, 4, row_count),
        }
    )


def assert_fits_equal(first, second):
    np.testing.assert_allclose(first.coef, second.coef, rtol=1e-9)
    np.testing.assert_allclose(first.covariance, second.covariance, rtol=1e-8)
    assert first.log_likelihood == pytest.approx(second.log_likelihood, rel=1e-12)
    np.testing.assert_allclose(
        *(fit.baseline()["cumulative_hazard"] for fit in (first, second)), rtol=1e-8
    )


def test_fit_matches_the_closed_form():
    # With r = exp(β) the likelihood is r/(2r+2) · 1/(r+2) · r/(r+1), which peaks at r² = r + 4.
    fit = cox(pd.DataFrame({"stop": [1, 2, 3, 4], "event": [1, 1, 1, 0], "x": [1, 0, 1, 0]}), "x")
    r = (1 + np.sqrt(17)) / 2
    assert fit.coef["x"] == pytest.approx(np.log(r))
    assert fit.null_log_likelihood == pytest.approx(-np.log(24))
    np.testing.assert_allclose(
        fit.baseline()["cumulative_hazard"], np.cumsum([1 / (2 * r + 2), 1 / (r + 2), 1 / (r + 1)])
    )


@parametrize_ties
def test_static_rows_agree_with_scikit_survival(frame, ties):
    static = frame.drop(columns="start")
    fit, outcome = cox(static, "a + b", ties=ties), Surv.from_arrays(frame["event"], frame["stop"])
    reference = CoxPHSurvivalAnalysis(ties=ties, tol=1e-14).fit(frame[["a", "b"]], outcome)
    np.testing.assert_allclose(fit.coef, reference.coef_, rtol=1e-7)
    assert fit.concordance()["C"] == pytest.approx(reference.score(frame[["a", "b"]], outcome))


@parametrize_ties
def test_fit_is_invariant_to_splitting_shuffling_and_shifting(frame, ties):
    def fit_rows(rows):
        return cox(rows, "a + b", weights="w", strata="kind", cluster="id", ties=ties)

    frame = frame.sort_values("kind")
    midpoint = frame["start"] + np.ceil(frame["stop"] - frame["start"]) / 2
    split = pd.concat([frame.assign(stop=midpoint, event=False), frame.assign(start=midpoint)])
    shuffled = split.sample(frac=1, random_state=0).sort_values("kind", kind="stable")
    shifted = frame.assign(start=frame["start"] - 1e6, stop=frame["stop"] - 1e6)
    for rows in (split, shuffled, shifted):
        assert_fits_equal(fit_rows(frame), fit_rows(rows))


def test_integer_weights_equal_repeated_rows(frame):
    repeated = frame.loc[frame.index.repeat(frame["w"])].drop(columns="id")
    assert_fits_equal(
        cox(frame, "a + b", weights="w", ties="breslow"), cox(repeated, "a + b", ties="breslow")
    )


def test_a_row_is_not_at_risk_at_its_own_start():
    rows = pd.DataFrame({"start": [0, 0, 2], "stop": [2, 3, 3], "event": [1, 0, 1]})
    assert kaplan_meier(rows).table["at_risk"].tolist() == [2, 2]


def test_scaling_and_large_offsets_preserve_precision(frame):
    # The first period's risks are e^200 times the second's, and its rows exit before those enter.
    later = frame.assign(
        start=frame["start"] + 1000, stop=frame["stop"] + 1000, id=-1 - frame["id"]
    )
    both = pd.concat([frame.assign(shift=200.0), later.assign(shift=0.0)])
    fit = cox(both.assign(a=both["a"] * 1e-6 + 1e-3), "a + b", offset="shift")
    np.testing.assert_allclose(fit.coef * [1e-6, 1], cox(frame, "a + b").coef, rtol=1e-8)


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(st.integers(1, 70), st.integers(0, 2**31))
def test_span_sums_are_exact_for_extreme_weights(time_count, seed):
    rng = np.random.default_rng(seed)
    first, stop = np.sort(rng.integers(time_count + 1, size=(2, 50), dtype=np.int32), axis=0)
    spans = Spans.from_bounds(first, stop, time_count)
    at_risk = ((first[:, None] <= np.arange(time_count)) & (np.arange(time_count) < stop[:, None]))[
        spans.row
    ]
    weight, hazard = (
        10 ** rng.uniform(-100, 100, len(spans.row)),
        10 ** rng.uniform(-100, 100, time_count),
    )
    np.testing.assert_allclose(
        spans.sum_at_times(weight, np.empty((0, len(weight))))[:, 0], weight @ at_risk, rtol=1e-13
    )
    np.testing.assert_allclose(spans.sum_over_spans(hazard), at_risk @ hazard, rtol=1e-13)


def test_formulas_expand_categories_and_interactions(frame):
    fit = cox(frame, "a * b + kind")
    encoded = frame.assign(
        y=frame["kind"] == "y", z=frame["kind"] == "z", ab=frame["a"] * frame["b"]
    )
    reference = cox(encoded, ["a", "b", "y", "z", "ab"])
    assert list(fit.coef.index) == ["a", "b", "kind[T.y]", "kind[T.z]", "a:b"]
    assert_fits_equal(fit, reference)
    mask = frame["kind"] == "z"
    np.testing.assert_allclose(fit.predict(frame[mask]), reference.predict(encoded[mask]))
    with pytest.raises(InputError, match="formula"):
        fit.predict(frame.assign(kind="unseen"))


def test_residuals_sum_to_the_gradient_and_give_the_sandwich(frame):
    fit = cox(frame, "a + b", weights="w", cluster="id")
    score = fit.residuals("score").mul(frame["w"], axis=0)
    np.testing.assert_allclose(
        fit.model_covariance @ score.T @ score @ fit.model_covariance, fit.covariance
    )
    schoenfeld = fit.residuals("schoenfeld")
    np.testing.assert_allclose(frame["w"][schoenfeld.index] @ schoenfeld, 0, atol=1e-6)
    assert frame["w"] @ fit.residuals() == pytest.approx(0, abs=1e-9)


def test_mutating_the_frame_does_not_change_the_fit(frame):
    fit = cox(frame, "a + b")
    before = fit.proportional_hazards("rank")
    frame.loc[:100, "stop"] = 99.0
    pd.testing.assert_frame_equal(fit.proportional_hazards("rank"), before)


def test_separation_by_a_reference_category_names_the_others(frame):
    with pytest.warns(CoxWarning, match=r"infinite for kind\[T.y\], kind\[T.z\]"):
        fit = cox(frame.assign(event=frame["event"] & (frame["kind"] != "x")), "a + kind")
    assert np.isfinite(fit.coef["a"])


def test_a_single_constant_covariate_has_no_estimate(frame):
    with pytest.warns(CoxWarning, match="No estimate for one"):
        assert np.isnan(cox(frame.assign(one=0.1), "one", cluster="id").coef["one"])


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        ("a", np.nan, "'a', at index 7: the value is missing"),
        ("a", np.inf, "'a', at index 7"),
        ("kind", None, "'kind', at index 7"),
        ("stop", 0, "'stop', at index 7: it is not after 'start'"),
        ("event", 2, "must be 0 or 1"),
        ("w", 0, "must be positive"),
        ("id", 8, "8 has overlapping intervals"),
    ],
)
@pytest.mark.parametrize("formula", ["a + b", "a * b"])
def test_invalid_cells_raise_with_column_and_index(frame, formula, column, value, message):
    frame = frame.assign(event=frame["event"].astype(int), start=0)
    frame.loc[7, column] = value
    with pytest.raises(InputError, match=message):
        cox(frame, formula, weights="w", strata="kind")


def test_subject_false_allows_overlap_within_clusters(frame):
    with pytest.raises(InputError, match="subject=False"):
        cox(frame.drop(columns="id"), "a", cluster="kind")
    assert_fits_equal(
        cox(frame.drop(columns="id"), "a", cluster="kind", subject=False),
        cox(frame, "a", cluster="kind"),
    )


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("a + c", {}, "no column 'c'"),
        ("a +* b", {}, "formula"),
        ("stop ~ a", {}, "only the covariates"),
        ("", {}, "at least one covariate"),
        ("a", {"ties": "exact"}, "efron"),
        ("a", {"start": "begin"}, "no column 'begin'"),
        ("a", {"event": "never"}, "No row ends in an event"),
        ("a", {"weights": "kind"}, "Convert it to numbers"),
    ],
)
def test_invalid_arguments_raise(frame, formula, options, message):
    with pytest.raises(InputError, match=message):
        cox(frame.assign(never=0), formula, **options)
