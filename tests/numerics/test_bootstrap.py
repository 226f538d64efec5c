import numpy as np
import pytest

from visitant.numerics.bootstrap import BLOCK_COUNT, draw_bootstrap_counts, sum_by_block


def test_counts_are_multinomial_in_the_weights():
    weights, replicate_count = np.array([1.0, 9.0, 30.0]), 2000
    counts = draw_bootstrap_counts(np.random.default_rng(0), weights, replicate_count)
    assert (counts.sum(axis=1) == 40).all()
    standard_error = np.sqrt(weights * (1 - weights / 40) / replicate_count)
    assert (abs(counts.mean(axis=0) - weights) < 4 * standard_error).all()  # false alarms: 2e-4


@pytest.mark.parametrize("row_count", [10, 5 * BLOCK_COUNT])
def test_sparse_and_dense_block_sums_equal_a_loop(row_count):
    rng = np.random.default_rng(0)
    block, column = rng.integers(BLOCK_COUNT, size=row_count), rng.integers(3, size=row_count)
    values, expected = rng.random(row_count), np.zeros((BLOCK_COUNT, 3))
    np.add.at(expected, (block, column), values)
    np.testing.assert_allclose(sum_by_block(block, column, values, 3) @ np.eye(3), expected)
