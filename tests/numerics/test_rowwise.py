"""Systematic samples against hand-computed indices and exact expected counts."""

import numpy as np

from visitant.numerics.rowwise import sample_systematic

WEIGHTS = np.array([0.5, 0, 2.5, 1])


def test_indices_match_hand_computed_points():
    assert sample_systematic(WEIGHTS.cumsum(), 4, 0.25).tolist() == [0, 2, 2, 3]
    cumulative_rows = np.array([WEIGHTS, WEIGHTS[::-1]]).cumsum(axis=1)
    assert sample_systematic(cumulative_rows, 2, [0.1, 0.9]).tolist() == [[0, 2], [1, 3]]


def test_a_point_beyond_the_total_gets_the_item_count():
    assert sample_systematic(WEIGHTS.cumsum(), 3, 0.5, spacing=2).tolist() == [2, 2, 4]


def test_expected_counts_are_proportional_to_weights():
    indices = sample_systematic(WEIGHTS.cumsum(), 3, (np.arange(8) + 0.5) / 8)
    np.testing.assert_allclose(np.bincount(indices.ravel()) / 8, 3 * WEIGHTS / WEIGHTS.sum())
