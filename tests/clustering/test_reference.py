"""Agreement with R's cluster package; reference/README.md describes the expected values."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from visitant import clustering
from visitant.clustering.validity.quality import compute_log_dispersions

REFERENCE_DIRECTORY = Path(__file__).parent / "reference"
EXTERNAL_DIRECTORY = Path(__file__).resolve().parents[3] / "shared" / "reference"
PAM_CASES = ["pam_converters", "pam_tiefree"]


def load_case(case):
    directory = (EXTERNAL_DIRECTORY if case == "gower_flower" else REFERENCE_DIRECTORY) / case
    if case == "gower_flower" and not directory.exists():
        pytest.skip("the flower data are not stored here")
    frame = pd.read_csv(directory / "input.csv")
    expected = json.loads((directory / "expected.json").read_text())
    for name, levels in expected.get("levels", {}).items():
        frame[name] = pd.Categorical(frame[name], levels, ordered=True)
    types = expected["types"]
    nominal = types.get("nominal", []) + types.get("symmetric", [])
    return frame, {"asymmetric": types["asymmetric"], "nominal": nominal}, expected


def assert_same_distances(actual, reference):
    assert_allclose(actual, np.array(reference, float), rtol=0, atol=1e-12)


@pytest.mark.parametrize("case", ["gower_flower", "gower_mixed"])
def test_gower(case):
    frame, options, expected = load_case(case)
    assert_same_distances(clustering.gower(frame, **options), expected["distance"])


def test_gower_with_column_weights_and_without_the_constant():
    frame, options, expected = load_case("gower_mixed")
    weights = dict(zip(frame.columns, expected["weights"], strict=True))
    weighted = clustering.gower(frame, column_weights=weights, **options)
    assert_same_distances(weighted, expected["distance_weighted"])
    without = clustering.gower(frame, column_weights={"constant": 0}, **options)
    assert_same_distances(without, expected["distance_without_constant"])


@pytest.mark.parametrize("case", PAM_CASES)
def test_pam_is_as_good_as_the_best_of_30_starts(case):
    frame, options, expected = load_case(case)
    distances = clustering.gower(frame, **options)
    assert_same_distances(distances[0, :100], expected["distance_first_row"])
    assert distances.sum() / 2 == pytest.approx(expected["distance_sum"], rel=1e-12)
    for reference in expected["pam"]:
        actual = clustering.pam(frame, reference["k"], **options)
        assert actual.cost <= reference["objective_best_of_30_starts"] * 1.001
        assert actual.cost == pytest.approx(distances[actual.medoids].min(axis=0).mean(), rel=1e-12)
        medoid_distances = distances[actual.medoids[actual.labels], np.arange(len(frame))]
        assert actual.cost == pytest.approx(medoid_distances.mean(), rel=1e-12)
    assert len(actual.table.rows) == expected["n_distinct_rows"]


@pytest.mark.parametrize("case", PAM_CASES)
def test_silhouettes_and_dispersion_of_the_same_labels(case):
    frame, options, expected = load_case(case)
    distances, ones = clustering.gower(frame, **options), np.ones(len(frame))
    for reference in expected["pam"]:
        labels = np.array(reference["labels"])
        widths = clustering.silhouette(frame, labels, **options)
        assert widths.mean() == pytest.approx(reference["avg_silhouette"], abs=1e-12)
        assert_allclose(
            widths.groupby(labels).mean(), reference["cluster_avg_silhouette"], atol=1e-12
        )
        (log_w,) = compute_log_dispersions(distances.astype(np.float32), [labels], ones)
        assert log_w == pytest.approx(reference["log_w"], abs=1e-6)  # single precision


@pytest.mark.parametrize("case", PAM_CASES)
def test_scree(case):
    frame, options, expected = load_case(case)
    table = clustering.choose_k(frame, 8, resamples=1, **options).table
    assert table.at[1, "log_w"] == pytest.approx(expected["log_w_k1"], abs=1e-5)
    best = [reference["objective_best_of_30_starts"] for reference in expected["pam"]]
    assert_allclose(table["cost"].loc[2:], best, rtol=1e-3)


@pytest.mark.parametrize("method", ["single", "complete", "average"])
@pytest.mark.parametrize("case", PAM_CASES)
def test_merge_heights(case, method):
    frame, options, expected = load_case(case)
    reference = expected["hclust_heights"][method]
    if case == "pam_converters" and method != "single":
        # Distances tie here, so the lower merges depend on row order, on the full matrix too.
        reference = reference[-3:]
    tree = clustering.hierarchical(frame, 3, method, **options)
    assert_same_distances(tree.heights[-len(reference) :], reference)


def test_the_tables_of_chapter_6():
    frame, options, _ = load_case("pam_converters")
    shares = frame[options["asymmetric"]].mean()
    assert_allclose(clustering.compare_methods(frame, 3, **options)["pam"], shares)
    smallest = clustering.compare_methods(frame, 8, **options).min()
    assert (smallest.drop("pam") < 0.001).all() and smallest["pam"] > 0.02
    choice = clustering.choose_k(frame, 6, **options)
    assert choice.k == 3
    assert_allclose(choice.composition.loc[3], 1)
    assert_allclose(choice.composition.sum(axis=1), choice.composition.index)
