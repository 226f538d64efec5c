"""Times that differ by rounding, and the curves of rows that have no start."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sksurv.linear_model import CoxPHSurvivalAnalysis
from sksurv.util import Surv

from visitant import InputError
from visitant.survival import cox, kaplan_meier

STATIC = pd.DataFrame(
    {"stop": [1, 2, 3, 4, 5, 6], "event": [1, 1, 1, 1, 1, 0], "x": [0, 1, 0, 1, 1, 0]}
)


def draw_paths(rng):
    """Three adjacent rows for each of 60 users, at integer times with many ties."""
    stop = rng.integers(1, 6, (60, 3)).cumsum(axis=1)
    start = np.pad(stop[:, :-1], ((0, 0), (1, 0)))
    columns = {"user": np.arange(60).repeat(3), "start": start.ravel(), "stop": stop.ravel()}
    return pd.DataFrame(columns | {"event": rng.random(180) < 0.4, "x": rng.normal(size=180)})


def test_near_ties_agree_with_r():
    # R survival 3.8-12 gives 1.0730678, and 0.9406136 with timefix=FALSE.
    frame = pd.DataFrame(
        {"stop": [0.1 + 0.2, 0.3, 0.5, 0.7, 0.9], "event": [1, 0, 1, 1, 0], "x": [1, 0, 0, 1, 0]}
    )
    assert cox(frame, "x").coef["x"] == pytest.approx(1.0730678, abs=1e-7)
    assert kaplan_meier(frame).table["survival"].iloc[0] == pytest.approx(0.8)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("unit", "origin"), [(0.1, 0), (1 / 365.25, 2024), (1e5, 0), (1, 1.7e9)])
def test_results_are_invariant_to_rounding_errors(seed, unit, origin):
    rng = np.random.default_rng(seed)
    exact = draw_paths(rng).sample(frac=1, random_state=seed)

    def add_error(times):
        return (origin + unit * times) * (1 + rng.integers(-2, 3, len(times)) * 2.0**-52)

    fitted, predicted = (
        exact.assign(start=add_error(exact["start"]), stop=add_error(exact["stop"]))
        for _ in range(2)
    )
    expected, actual, times = cox(exact, "x"), cox(fitted, "x"), np.arange(1, 12)
    assert_allclose(actual.summary(), expected.summary())
    assert_allclose(kaplan_meier(fitted).table, kaplan_meier(exact).table)
    assert_allclose(actual.predict(predicted, add_error(times)), expected.predict(exact, times))
    assert_allclose(
        actual.curve(predicted.query("user == 0")), expected.curve(exact.query("user == 0"))
    )


@pytest.mark.parametrize(("unit", "origin"), [(1, 1.7e9), (0.001, 1.7e9), (1, 1.7e15)])
def test_distinct_unix_times_are_not_tied(unit, origin):
    shifted = STATIC.assign(stop=origin + unit * STATIC["stop"])
    assert_allclose(cox(shifted, "x").coef, cox(STATIC, "x").coef)


def test_an_interval_within_the_tolerance_is_never_at_risk():
    rows = STATIC.assign(start=0, user=range(6))
    empty = pd.DataFrame({"start": [1], "stop": 1 + 1e-15, "event": 0, "x": 9, "user": 5})
    assert_allclose(cox(pd.concat([rows, empty]), "x").coef, cox(rows, "x").coef)
    with pytest.raises(InputError, match="within rounding error"):
        cox(pd.concat([rows, empty.assign(event=1)]), "x")


@pytest.mark.parametrize("columns", [["x"], ["x", "stop"]])
def test_a_static_curve_agrees_with_scikit_survival_at_all_times(columns):
    outcome, times = Surv.from_arrays(STATIC["event"], STATIC["stop"]), [1, 2, 3, 4, 5]
    reference = CoxPHSurvivalAnalysis(tol=1e-14).fit(STATIC[["x"]], outcome)
    expected = np.array(
        [each(times) for each in reference.predict_survival_function(STATIC[["x"]])]
    )
    fit = cox(STATIC, "x")
    assert_allclose(1 - fit.predict(STATIC[columns], times), expected, 1e-6)
    assert_allclose(fit.curve(STATIC[columns][:1])["survival"], expected[0], 1e-6)
    assert_allclose(1 - fit.predict(STATIC)[:5], expected.diagonal(), 1e-6)
    with pytest.raises(InputError, match="takes one row"):
        fit.curve(STATIC[columns])
