"""The default number of clusters, and the gap statistic."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from visitant.clustering import Gap, choose_k, gap_statistic, pam

UNIMODAL_SAMPLERS = {
    "uniform": lambda rng: rng.random((300, 2)),
    "correlated": lambda rng: rng.normal(size=(300, 1)) + rng.normal(0, 0.3, (300, 4)),
    "skewed": lambda rng: rng.lognormal(rng.normal(size=(300, 1)), 0.5, (300, 3)),
    "counts": lambda rng: rng.geometric(0.4, (1000, 1)) * np.ones(3),
    "many columns": lambda rng: rng.normal(size=(100, 25)),
    "missing values": lambda rng: np.where(
        rng.random((300, 3)) < [0, 0.3, 0.3], np.nan, rng.normal(size=(300, 3))
    ),
}


def draw_clusters(rng, k, rows=300):
    labels = rng.integers(k, size=rows)
    return rng.normal(size=(rows, k)) + 7 * np.eye(k)[labels], labels


@pytest.mark.parametrize("k", [2, 3, 6])
def test_the_default_k_recovers_simulated_clusters(k):
    frame, labels = draw_clusters(np.random.default_rng(0), k)
    clusters = pam(frame, max_k=8)
    assert clusters.k == k and clusters.choice.supports_k(k)
    assert pd.crosstab(clusters.labels, labels).max().sum() >= 0.99 * len(labels)
    assert f"The {k} clusters stand apart" in repr(clusters)


@pytest.mark.parametrize("distribution", UNIMODAL_SAMPLERS)
def test_unimodal_data_have_no_structure(distribution):
    # Each has a false-alarm rate of a few in a hundred at most, which the slow test checks.
    clusters = pam(UNIMODAL_SAMPLERS[distribution](np.random.default_rng(0)), max_k=6)
    assert clusters.k == 1 and not clusters.choice.has_structure
    assert "No cluster structure" in repr(clusters)


@pytest.mark.slow
@pytest.mark.parametrize("distribution", UNIMODAL_SAMPLERS)
def test_false_alarms_are_rare(distribution):
    frames = (
        UNIMODAL_SAMPLERS[distribution](np.random.default_rng(seed)) for seed in range(500, 550)
    )
    # At a true rate of 3%, more than 6 in 50 has a chance of 0.0007.
    assert sum(choose_k(frame, 8, resamples=10).has_structure for frame in frames) <= 6


def test_a_given_k_is_evaluated():
    rng = np.random.default_rng(0)
    assert "slices of one population" in pam(UNIMODAL_SAMPLERS["skewed"](rng), 3, max_k=4).verdict
    verdict = pam(draw_clusters(rng, 3)[0], 5, max_k=4).verdict
    assert "slices of 3 groups" in verdict and "The data support 3 clusters" in verdict


def test_stability_is_low_for_an_arbitrary_partition():
    rng = np.random.default_rng(0)
    assert choose_k(draw_clusters(rng, 3)[0], 3).table.at[3, "stability"] > 0.99
    assert choose_k(rng.normal(size=(300, 6)), 3).table.at[3, "stability"] < 0.6


def test_sampling_weights_do_not_increase_the_sample_size():
    rng = np.random.default_rng(0)
    frame = rng.random((300, 2))
    for options in ({"weights": [5] * 300}, {"weights": rng.integers(5, 9, 300), "sampled": True}):
        choice = choose_k(frame, 6, **options)
        assert choice.row_count <= 300 and not choice.has_structure


def test_a_sample_follows_the_weights():
    frame = pd.DataFrame({"x": [0, 1, 50], "flag": [1, 1, 0]})
    choice = choose_k(frame, 2, weights=[6e5, 2e5, 2e5], asymmetric=["flag"], sample=500)
    assert choice.row_count == 500
    assert choice.table.at[2, "cost"] == pytest.approx(0.2 * (1 / 50) / 2)


@pytest.mark.parametrize("reference", ["bootstrap", "uniform"])
def test_the_gap_recovers_simulated_clusters_of_mixed_data(reference):
    numbers, labels = draw_clusters(np.random.default_rng(0), 3)
    frame = pd.DataFrame(numbers).assign(kind=np.array(list("abc"))[labels])
    gap = gap_statistic(frame, 5, references=10, reference=reference)
    assert gap.k == 3


def test_uniform_data_have_no_gap_to_their_reference():
    frame = np.random.default_rng(0).random((400, 3))
    table = gap_statistic(frame, 4, reference="uniform").table
    assert (table["gap"].abs() < 4.5 * table["se"]).all()  # a false alarm in about 1,000
    # Uniform numbers lie 1/3 apart on average, and there are 399 / 2 pairs a row.
    assert_allclose(table.at[1, "reference_log_w"], np.log(399 / 6), atol=0.02)


def test_the_one_standard_error_rule():
    table = pd.DataFrame({"gap": [0.1, 0.5, 0.6, 0.9], "se": [0.5, 0.1, 0.15, 0.1]}, [1, 2, 3, 4])
    assert Gap(table, "uniform").k == 2
    assert Gap(table.assign(se=0.01), "uniform").k == 4
