"""Each customer's observed-owner visits, indexed for the scorer's kernels."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from visitant.imputation.scorer.visit_table import VisitTable
from visitant.numerics.jit import jit_loop
from visitant.numerics.rowwise import build_sum_matrix
from visitant.numerics.time_axis import SECONDS_PER_DAY

TIME_SCALES = SECONDS_PER_DAY * np.array([2 / 1440, 20 / 1440, 3 / 24, 1, 7, 30, 120])


class SparseRows(NamedTuple):
    """A CSR matrix in fixed dtypes, so that the kernels compile once."""

    starts: NDArray[np.int64]
    indices: NDArray[np.int32]
    data: NDArray[np.float32]

    @classmethod
    def from_matrix(cls, matrix: sparse.csr_array) -> SparseRows:
        """Convert a matrix, sorting each row's indices."""
        matrix.sort_indices()
        indices = matrix.indices.astype(np.int32, copy=False)
        return cls(matrix.indptr.astype(np.int64), indices, matrix.data.astype("f4", copy=False))


class CustomerTotals(NamedTuple):
    """Sums over each customer's observed-owner visits. They hold no visit row."""

    visit_count: NDArray[np.int64]
    token_counts: sparse.csr_array  # customers × token indices
    value_sums: NDArray[np.float32]  # customers × activities
    token_frequency: NDArray[np.float32]  # the share of all visits that hold each token

    @classmethod
    def from_visits(
        cls, visits: VisitTable, owner: NDArray[np.intp], customer_count: int
    ) -> CustomerTotals:
        """Sum the visits by `owner`; those with owner -1 count only in the token frequencies."""
        customer_sum = build_sum_matrix(owner + 1, customer_count + 1)[1:]
        customer_sum.indices, customer_sum.indptr = sparse.safely_cast_index_arrays(customer_sum)
        frequency = (visits.tokens.sum(axis=0, dtype=float) + 0.5) / (len(owner) + 1)
        counts = np.diff(customer_sum.indptr).astype(np.int64)
        tokens, values = (customer_sum @ x for x in (visits.tokens, visits.values))
        return cls(counts, tokens, values, frequency.astype(np.float32))


class Timeline(NamedTuple):
    """Visits sorted by group, then time, with decayed counts at each of `TIME_SCALES`."""

    starts: NDArray[np.int64]  # groups + 1
    seconds: NDArray[np.int64]
    visit: NDArray[np.int64]  # each entry's row in the history
    earlier: NDArray[np.float64]  # entries × scales: Σ exp(−lag / scale) up to this entry
    later: NDArray[np.float64]  # the same from this entry on

    @classmethod
    def from_visits(cls, seconds: NDArray[Any], group: NDArray[Any], group_count: int) -> Timeline:
        """Index visits by `group`; those in group -1 are left out."""
        order = np.lexsort((seconds, group))[np.count_nonzero(group < 0) :]
        starts = np.searchsorted(group[order], np.arange(group_count + 1))
        seconds = seconds[order].astype(np.int64)
        earlier, later = np.ones((2, len(seconds), len(TIME_SCALES)))
        accumulate_decayed(starts, seconds, TIME_SCALES, earlier, later)
        return cls(starts, seconds, order, earlier, later)


class HistoryIndex(NamedTuple):
    """The arrays that retrieval and the features read."""

    visit_count: NDArray[np.int64]
    token_frequency: NDArray[np.float32]
    token_column: NDArray[np.int32]
    customer_tokens: SparseRows  # customers × tokens
    visit_owner: NDArray[np.int64]
    visit_tokens: SparseRows
    customer_timeline: Timeline
    log_timeline: Timeline  # all visits as one group

    @classmethod
    def from_totals(
        cls,
        totals: CustomerTotals,
        visits: VisitTable,
        owner: NDArray[np.intp],
        token_column: NDArray[np.int32],
    ) -> HistoryIndex:
        """Index `totals` and the `visits` that have an `owner`; with none, time has no effect."""
        return cls(
            totals.visit_count.astype(np.int64),
            totals.token_frequency,
            token_column,
            SparseRows.from_matrix(totals.token_counts),
            owner.astype(np.int64, copy=False),
            SparseRows.from_matrix(visits.tokens),
            Timeline.from_visits(visits.seconds, owner, len(totals.visit_count)),
            Timeline.from_visits(visits.seconds, owner.clip(max=0), 1),
        )


@jit_loop
def accumulate_decayed(
    starts: NDArray[np.int64],
    seconds: NDArray[np.int64],
    scales: NDArray[np.float64],
    earlier: NDArray[np.float64],
    later: NDArray[np.float64],
) -> None:
    """Fill `Timeline.earlier` and `later`, which start at 1."""
    for group in range(len(starts) - 1):
        first, last = starts[group], starts[group + 1] - 1
        for step in range(1, last - first + 1):
            up, down = first + step, last - step
            for scale in range(len(scales)):
                decay = np.exp((seconds[up - 1] - seconds[up]) / scales[scale])
                earlier[up, scale] += decay * earlier[up - 1, scale]
                decay = np.exp((seconds[down] - seconds[down + 1]) / scales[scale])
                later[down, scale] += decay * later[down + 1, scale]
