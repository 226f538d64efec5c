"""PAM, silhouettes and trees against brute force, and their invariances."""

from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.spatial.distance import squareform

from visitant.clustering import gower, hierarchical, pam, silhouette
from visitant.clustering.distance import metric_space
from visitant.clustering.distance.distinct_rows import sample_by_priority
from visitant.clustering.validity import quality


def draw_mixed_frame(rows, seed=0):
    rng = np.random.default_rng(seed)
    columns = {
        "x": rng.normal(size=rows),
        "count": rng.poisson(2, rows),
        "kind": rng.choice(list("abc"), rows),
        "flag": rng.integers(2, size=rows),
    }
    return pd.DataFrame(columns, [f"{row:03}" for row in range(rows)])


def is_same_partition(a, b):
    return len(set(zip(a, b, strict=True))) == len(set(a)) == len(set(b))


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(st.integers(0, 10**6), st.integers(4, 10), st.integers(1, 4))
def test_small_problems_reach_the_optimum(seed, rows, k):
    frame, rng = draw_mixed_frame(rows, seed), np.random.default_rng(seed)
    frame["count"] = frame["count"].mask(rng.random(rows) < 0.3)
    weights, distances = rng.uniform(0.1, 5, rows), gower(frame, ["flag"])
    best = min(
        np.average(distances[list(medoids)].min(axis=0), weights=weights)
        for medoids in combinations(range(rows), k)
    )
    clusters = pam(frame, k, asymmetric=["flag"], weights=weights)
    assert clusters.cost == pytest.approx(best, rel=1e-6, abs=1e-12)
    assert clusters.labels.iloc[clusters.medoids].tolist() == list(range(k))


@pytest.mark.parametrize("metric", ["gower", "euclidean"])
def test_weights_equal_repeated_rows_in_any_order(metric):
    frame = draw_mixed_frame(200).drop(columns="kind")
    counts = np.random.default_rng(1).integers(1, 9, len(frame))
    repeated = frame.loc[frame.index.repeat(counts)].sample(frac=1, random_state=0)
    weighted = pam(frame.assign(n=counts), 5, weights="n", metric=metric)
    unweighted = pam(repeated, 5, metric=metric)
    assert weighted.cost == pytest.approx(unweighted.cost, rel=1e-12)
    assert weighted.labels[repeated.index].tolist() == unweighted.labels.tolist()
    assert_allclose(weighted.silhouette()[repeated.index], unweighted.silhouette(), atol=1e-12)
    assert_allclose(weighted.profiles(), unweighted.profiles())
    assert unweighted.sizes()["share"].is_monotonic_decreasing


def test_euclidean_distance_is_scaled_by_mean_absolute_deviation():
    frame = pd.DataFrame({"a": [0, 1, 5], "b": [0, 30, 30]})  # deviations of 2 and 40 / 3
    clusters = pam(frame, 1, metric="euclidean")
    assert_allclose(clusters.members()["distance"], [np.hypot(0.5, 2.25), 0, 2])


def test_a_sample_refined_on_all_rows_is_close_to_the_full_search():
    rng = np.random.default_rng(0)
    frame = rng.normal(size=(1500, 3)) + 6 * rng.integers(2, size=(1500, 3))
    sampled, full = pam(frame, 8, max_distinct=150), pam(frame, 8)
    assert sampled.cost <= full.cost * 1.001
    assert "sample of 150" in sampled.notes[0] and not full.notes
    assert sampled.cost == pytest.approx(gower(frame)[sampled.medoids].min(axis=0).mean())


def test_priority_samples_include_large_weights_and_are_unbiased():
    rng = np.random.default_rng(0)
    weights = np.append(1e4, rng.uniform(1, 5, 99))
    draws = [sample_by_priority(weights, 20, rng) for _ in range(2000)]
    assert all(indices[0] == 0 and sample_weights[0] == 1e4 for indices, sample_weights in draws)
    totals = np.array([sample_weights.sum() for _, sample_weights in draws])
    # Four standard errors: a false alarm in 15,000.
    assert abs(totals.mean() - weights.sum()) < 4 * totals.std() / np.sqrt(len(totals))


def test_results_are_invariant_to_chunk_size(monkeypatch):
    unchunked = pam(draw_mixed_frame(120), 4, max_distinct=50)
    widths = unchunked.silhouette()
    monkeypatch.setattr(metric_space, "CHUNK_CELLS", 100)
    chunked = pam(draw_mixed_frame(120), 4, max_distinct=50)
    pd.testing.assert_frame_equal(unchunked.members(), chunked.members())
    assert_allclose(chunked.silhouette(), widths)


def test_sampled_silhouettes_are_near_the_exact_ones(monkeypatch):
    frame = draw_mixed_frame(1500)
    exact = silhouette(frame, frame["kind"])
    monkeypatch.setattr(quality, "MAX_EXACT_ROWS", 100)
    assert 0 < (silhouette(frame, frame["kind"]) - exact).abs().mean() < 0.03


def test_silhouettes_of_a_singleton_and_of_duplicates_in_different_clusters():
    widths = silhouette(pd.DataFrame({"x": [0, 1, 1, 9]}), list("aabc"))
    assert_allclose(widths, [0, -1, 0, 0])


def test_new_rows_are_assigned_on_the_training_scales():
    frame = pd.DataFrame({"x": [0, 1, 2, 9, 10], "kind": list("aaabb"), "same": 3})
    clusters = pam(frame, 2)
    pd.testing.assert_frame_equal(clusters.assign(frame), clusters.members())
    new = pd.DataFrame(
        {"kind": ["a", "new", None], "same": 50, "x": [3, 1, -1e9], "other": 1}, ["p", "q", "r"]
    )
    assigned = clusters.assign(new)
    assert assigned["cluster"].to_dict() == {"p": 0, "q": 0, "r": 0}
    assert_allclose(assigned["distance"], [0.2 / 3, 1 / 3, 0.1 / 2])


def test_the_result_is_immutable():
    frame = draw_mixed_frame(30)
    clusters = pam(frame, 2)
    before = clusters.medoid_rows().copy()
    frame.loc[:, "x"] = 0.0
    pd.testing.assert_frame_equal(clusters.medoid_rows(), before)
    with pytest.raises(ValueError, match="read-only"):
        clusters.medoids[0] = 1


def test_descriptions_name_the_distinctive_columns():
    frame = pd.DataFrame(
        {
            "spend": [10, 11, 12, 500, 502],
            "shop": ["web"] * 3 + ["store"] * 2,
            "last": pd.to_datetime(["2024-01-01"] * 3 + ["2024-06-01"] * 2),
            "same": 1,
        }
    )
    clusters = pam(frame, 2)
    assert set(clusters.describe()[1].split("; ")) == {
        "high spend (501)",
        "shop mostly store",
        "high last (2024-06-01 00:00:00)",
    }
    assert "low spend (11)" in repr(clusters)
    assert clusters.plot.profiles()._repr_png_().startswith(b"\x89PNG")


@pytest.mark.parametrize("method", ["single", "complete", "average"])
def test_trees_on_weighted_rows_equal_scipy_on_repeated_rows(method):
    rng = np.random.default_rng(0)
    frame, counts = pd.DataFrame(rng.normal(size=(60, 3))), rng.integers(1, 6, 60)
    tree = linkage(squareform(gower(frame.loc[frame.index.repeat(counts)])), method)
    actual = hierarchical(frame, 6, method, weights=counts)
    assert is_same_partition(actual.labels.repeat(counts), fcluster(tree, 6, "maxclust"))
    assert_allclose(actual.heights, tree[-59:, 2])
    assert_allclose(actual.shares, np.bincount(actual.labels, counts) / counts.sum())


def test_divisive_clustering_matches_a_worked_example():
    # The splinter group is 20, then 14. 9 has a mean distance of 8 to it and 6 to the rest.
    tree = hierarchical(pd.DataFrame({"x": [0, 1, 8, 9, 14, 20]}), 3, "divisive")
    assert is_same_partition(tree.labels, [0, 0, 1, 1, 2, 2])
    assert_allclose(tree.heights, [9 / 20, 1])


@pytest.mark.parametrize("method", ["single", "average", "divisive"])
def test_a_sampled_tree_labels_every_row(method):
    rng = np.random.default_rng(0)
    true_labels = rng.integers(3, size=600)
    frame = rng.normal(size=(600, 2)) + 20 * true_labels[:, None] ** 2
    assert is_same_partition(hierarchical(frame, 3, method, max_distinct=60).labels, true_labels)
