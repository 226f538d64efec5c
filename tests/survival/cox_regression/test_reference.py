"""Agreement with R's survival package, whose results are stored beside each input."""

import gzip
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from visitant.survival import CoxWarning, cox, kaplan_meier

SYNTHETIC_CASES = ["adlog_small", "adlog_ties", "adlog_continuous", "adlog_weights_strata_offset"]
CLINICAL_CASES = ["heart", "cgd", "lung", "veteran"]  # not redistributable
EXTERNAL_DIRECTORY = Path(__file__).parents[4] / "shared" / "reference"
parametrize_case = pytest.mark.parametrize("name", SYNTHETIC_CASES + CLINICAL_CASES)
parametrize_ties = pytest.mark.parametrize("ties", ["efron", "breslow"])


def load_case(name):
    if name in CLINICAL_CASES:
        directory = EXTERNAL_DIRECTORY / f"cox_{name}"
        if not directory.exists():
            pytest.skip(f"the {name} data set is not distributed with the project")
        return pd.read_csv(directory / "input.csv"), json.loads(
            (directory / "expected.json").read_text()
        )
    directory = Path(__file__).parent / "reference" / f"cox_{name}"
    expected = json.loads(gzip.decompress((directory / "expected.json.gz").read_bytes()))
    return pd.read_csv(directory / "input.csv.gz"), expected


def fit_case(frame, expected, ties):
    spec = dict(expected["spec"])
    return cox(frame, " + ".join(spec.pop("covariates")), ties=ties, **spec)


def assert_close(actual, reference, tolerance=1e-7):
    np.testing.assert_allclose(actual, np.array(reference, float), rtol=tolerance, atol=1e-10)


@parametrize_case
@parametrize_ties
def test_every_field_agrees_with_r(name, ties):
    frame, expected = load_case(name)
    fit, results = fit_case(frame, expected, ties), expected[ties]
    assert_close(fit.coef, results["coef"])
    assert_close(fit.model_covariance, results["var_model"])
    assert_close(fit.covariance, results["var_robust"])
    assert_close(fit.log_likelihood, results["loglik"])
    assert_close(fit.null_log_likelihood, results["loglik_null"])
    assert_close(fit.score_test, results["score_test"])

    baseline = fit.baseline()
    assert len(baseline) == sum(len(stratum["time"]) for stratum in results["baseline"])
    for stratum in results["baseline"]:
        actual = (
            baseline[baseline["stratum"] == stratum["stratum"]]
            if "stratum" in baseline
            else baseline
        )
        assert_close(actual["time"], stratum["time"])
        assert_close(actual["cumulative_hazard"], stratum["cumhaz"])

    path, reference = pd.DataFrame(expected["path"]), results["path_curve"]
    curve = fit.curve(path)
    assert_close(curve.index, reference["time"])
    assert_close(curve["cumulative_hazard"], reference["cumhaz"])
    assert_close(curve["survival"], reference["surv"])
    assert_close(curve["se"], reference["se_cumhaz"])
    assert_close(1 - fit.predict(path.assign(id=1), reference["time"]).iloc[0], reference["surv"])

    concordance = fit.concordance()
    assert_close(concordance, [results["concordance"][field] for field in concordance.index])
    for transform, test in results["zph"].items():
        table = fit.proportional_hazards(transform)
        assert list(table.index) == test["term"]
        assert_close(table, np.transpose([test["chisq"], test["df"], test["p"]]))
    if "martingale" in results:
        assert_close(fit.residuals(), results["martingale"])


@parametrize_case
def test_kaplan_meier_agrees_with_r(name):
    frame, expected = load_case(name)
    for field, weights in (("kaplan_meier", None), ("kaplan_meier_weighted", "weight")):
        if reference := expected.get(field):
            actual = kaplan_meier(frame, weights=weights).table.reset_index()
            columns = [reference[key] for key in ("time", "n_risk", "n_event", "surv", "se_surv")]
            assert_close(actual[["time", "at_risk", "events", "survival", "se"]].T, columns)


@parametrize_ties
def test_collinear_columns_are_named_and_the_rest_agree(ties):
    frame, expected = load_case("collinear")
    with pytest.warns(CoxWarning, match="No estimate for combo, always_one"):
        fit = fit_case(frame, expected, ties)
    results = expected[ties]
    assert_close(fit.coef, results["coef"])
    assert_close(fit.model_covariance.fillna(0), results["var_model"])
    assert_close(fit.covariance.fillna(0), results["var_robust"])
    assert_close(
        [fit.log_likelihood, fit.null_log_likelihood, fit.score_test],
        [results["loglik"], results["loglik_null"], results["score_test"]],
    )


@parametrize_ties
def test_separation_is_named_and_the_rest_agree(ties):
    frame, expected = load_case("monotone")
    with pytest.warns(CoxWarning, match="infinite for checkout, by separation"):
        fit = fit_case(frame, expected, ties)
    results = expected[ties]
    assert fit.coef["checkout"] == np.inf
    assert_close(fit.coef.iloc[:2], results["coef"][:2])
    assert_close(fit.covariance.iloc[:2, :2], np.array(results["var_robust"])[:2, :2])
    assert_close(
        [fit.log_likelihood, fit.null_log_likelihood, fit.score_test],
        [results["loglik"], results["loglik_null"], results["score_test"]],
    )
