"""The multinomial bootstrap, over weighted rows or over a fixed number of random blocks.

Resampling blocks makes the cost independent of the row count. The block sizes are random, so the
total still varies; a random block count too would add a 3% error to every total.
"""

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

BLOCK_COUNT = 1000


def draw_bootstrap_counts(
    rng: np.random.Generator, weights: NDArray[np.float64], replicate_count: int
) -> NDArray[np.float64]:
    """Replicates × rows: how often each row is drawn. A row counts as `weights` observations."""
    total = weights.sum()
    return rng.multinomial(round(total), weights / total, replicate_count).astype(float)


def sum_by_block(
    block: NDArray[np.integer],
    column: NDArray[np.integer],
    values: NDArray[np.float64],
    column_count: int,
) -> NDArray[np.float64] | sparse.csr_array:
    """Blocks × columns: the sums of `values`, sparse if there are more cells than values."""
    shape = BLOCK_COUNT, column_count
    if BLOCK_COUNT * column_count > len(values):
        return sparse.csr_array((values, (block, column)), shape)
    return np.bincount(block * column_count + column, values, np.prod(shape)).reshape(shape)
