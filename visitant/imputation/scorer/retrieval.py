"""Candidate owners for each query: the top k by a retrieval score, and a sample of the rest.

A candidate's weight is one over its inclusion probability, so weighted sums over the candidates
estimate sums over all customers. In training the sample is drawn given that it holds the owner,
and the owner keeps their weight, which makes the softmax consistent (McFadden 1978).

The score is a sparse query vector times a table of customers, plus the postings of rare tokens and
the proximity in time. This module builds those arrays, and `pool_scan` scans them.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from visitant.imputation.scorer.history import HistoryIndex, SparseRows
from visitant.imputation.scorer.pool_scan import (
    BLOCK_SIZE,
    SAMPLED_COUNT,
    PoolArrays,
    ScanQueries,
    ScanResult,
    ScanScratch,
    scan_pool,
)
from visitant.imputation.scorer.queries import QueryArrays

TOP_COUNT = 48
SMOOTHING = 8.0
# The retrieval score's terms: log history size, basket, proximity in time, then each token column.
COUNT_TERM, BASKET_TERM, TIME_TERM, FIRST_COLUMN_TERM = range(4)
MIN_WEIGHT = 0.05  # token columns with a lower weight are skipped
# A query scores this many customers at most, fewer where there are many queries.
POOL_RANGE, POOL_PAIRS = (2048, 32_768), 400_000_000
MIN_POSTING_BUDGET = 32_768  # a small pool relies on the postings to find the owner
DENSE_TOKEN_SHARE = 0.125  # of the customers; a commoner token is a row of the table


class LeftOutOwners(NamedTuple):
    """Each query's owner, without that query."""

    token_counts: sparse.csr_array  # of all customers, with the queries
    basket_score: NDArray[np.float32]


class RetrievalIndex(NamedTuple):
    """Arrays that all queries share. A *position* is a customer's index in `customers`."""

    history: HistoryIndex
    pool: PoolArrays
    customers: NDArray[np.int32]  # those with a history: the longest, then each stratum
    position: NDArray[np.int64]  # of each customer, or -1; the last entry serves index -1
    token_row: NDArray[np.intp]  # each token's row of the table, or -1
    empty_basket: NDArray[np.float32]  # the terms from which the table measures a basket
    posting_budget: int

    @classmethod
    def from_history(
        cls,
        history: HistoryIndex,
        token_counts: sparse.csr_array,
        basket_table: NDArray[np.float32],
        empty_basket: NDArray[np.float32],
        windows: NDArray[np.int64],
        query_count: int,
    ) -> RetrievalIndex:
        """Index a history for about `query_count` queries."""
        ranking = np.argsort(-history.visit_count, kind="stable")
        ranking = ranking[: np.count_nonzero(history.visit_count)]
        # Past the pool size, the shorter histories are split into strata, and a query takes one.
        pool_size = int(np.clip(POOL_PAIRS // max(query_count, 1), *POOL_RANGE))
        head = min(len(ranking), pool_size // 2)
        stratum_count = max(-(-(len(ranking) - head) // (pool_size // 2)), 1)
        stratum = np.arange(len(ranking) - head) % stratum_count
        customers = np.append(ranking[:head], ranking[head:][np.argsort(stratum, kind="stable")])
        stratum_starts = head + np.append(0, np.bincount(stratum, minlength=stratum_count).cumsum())
        position = np.full(len(history.visit_count) + 1, -1)
        position[customers] = np.arange(len(customers))

        postings = token_counts[customers].T.tocsr()
        lengths = np.diff(postings.indptr)
        postings.data = _compute_gains(postings.data, history.token_frequency.repeat(lengths))
        is_dense = lengths > DENSE_TOKEN_SHARE * len(customers)
        counts, first_token = history.visit_count[customers], 3 + basket_table.shape[1]
        table = np.empty((first_token + is_dense.sum(), len(customers)), np.float32)
        # The jitter breaks ties in the same way for every query.
        table[0] = np.log(counts) + 1e-4 * np.random.default_rng(0).random(len(position))[customers]
        table[1], table[2] = np.log1p(counts / SMOOTHING), (basket_table @ empty_basket)[customers]
        table[3:first_token] = basket_table[customers].T
        postings[is_dense].toarray(out=table[first_token:])
        postings.data[is_dense.repeat(lengths)] = 0
        postings.eliminate_zeros()

        visit = history.log_timeline.visit
        pool = PoolArrays(
            table,
            *SparseRows.from_matrix(postings),
            stratum_starts,
            counts,
            windows[customers, 0].astype(np.int32),
            windows[customers, 1].astype(np.int32),
            visit,
            position[history.visit_owner[visit]],
        )
        token_row = np.where(is_dense, first_token + is_dense.cumsum() - 1, -1)
        budget = max(pool_size * (32 if stratum_count == 1 else 2), MIN_POSTING_BUDGET)
        return cls(history, pool, customers.astype("i4"), position, token_row, empty_basket, budget)

    def select_candidates(
        self,
        rng: np.random.Generator,
        weights: NDArray[np.float64],
        queries: QueryArrays,
        baskets: NDArray[np.float32],
        owners: LeftOutOwners,
        spans: NDArray[np.int64],
        required: NDArray[Any],
        top_count: int,
    ) -> tuple[NDArray[np.int32], NDArray[np.float32], NDArray[np.float32]]:
        """Queries × candidates: customers (-1 pads), their log weights and their proximity in time.

        `weights` are of the score's terms. Only customers whose window holds a query's span are
        eligible. `required` is a customer whom the sample must hold, or -1.
        """
        history, pool, sizes = self.history, self.pool, np.diff(queries.starts)
        count, owner = len(sizes), queries.left_out_owner
        query, token, visits, weight = self._weigh_tokens(weights, queries)
        is_dense, cost = self.token_row[token] >= 0, np.bincount(query, weight, count)
        root = np.sqrt(sizes, dtype=np.float32)[:, None]
        terms = np.zeros((count, len(pool.table)), np.float32)
        terms[:, 0], terms[:, 1] = weights[COUNT_TERM], -cost
        basket_terms = np.hstack([root, baskets - root * self.empty_basket])
        terms[:, 2 : 2 + basket_terms.shape[1]] = weights[BASKET_TERM] * basket_terms
        terms[query[is_dense], self.token_row[token[is_dense]]] = weight[is_dense]

        gain, rows = np.zeros(len(token)), np.flatnonzero(owner[query] >= 0)
        if len(rows):
            seen = owners.token_counts[owner[query[rows]], token[rows]] - visits[rows]
            gain[rows] = weight[rows] * _compute_gains(seen, history.token_frequency[token[rows]])
        remaining = (history.visit_count[owner] - sizes).clip(min=0)
        owner_score = weights[COUNT_TERM] * np.log(remaining.clip(min=1))
        owner_score += weights[BASKET_TERM] * owners.basket_score - cost * np.log1p(
            remaining / SMOOTHING
        )
        owner_score += np.bincount(query, gain * is_dense, count)

        middle = queries.seconds[(queries.starts[:-1] + queries.starts[1:]) // 2]
        arrays = ScanQueries(
            terms,
            query[~is_dense].searchsorted(np.arange(count + 1)),
            token[~is_dense],
            weight[~is_dense],
            history.log_timeline.seconds.searchsorted(middle),
            max(float(weights[TIME_TERM]), MIN_WEIGHT),
            queries.starts,
            queries.history_row,
            self.position[owner],
            np.where(remaining > 0, owner_score, -np.inf),
            np.bincount(query, gain * ~is_dense, count).astype(float),
            np.ascontiguousarray(spans, np.int32),
            self.position[required],
            rng.random((count, 2)),
        )
        shape, size = (count, top_count + SAMPLED_COUNT), len(self.customers) + 1
        result = ScanResult(
            np.full(shape, -1), np.full(shape, -np.inf, "f4"), np.zeros(shape, "f4")
        )
        scratch = ScanScratch(
            np.zeros(size, np.float32),
            np.zeros(size, np.float32),
            np.empty(2 * size, np.float32),
            np.empty(size, np.int64),
            np.empty(size, np.float32),
            np.empty(size, np.int64),
            np.zeros(len(history.visit_owner), np.bool_),
            np.empty(top_count + 1, np.float32),
            np.empty(2 * size // BLOCK_SIZE + 1),
        )
        scan_pool(pool, arrays, scratch, result)
        customers = np.where(result.position >= 0, self.customers[result.position], -1)
        return customers, result.log_weight, result.proximity

    def _weigh_tokens(self, weights: NDArray[np.float64], queries: QueryArrays) -> tuple[Any, ...]:
        """The query, index, visit count and weight of each token that is scored.

        Rare tokens are taken within `posting_budget` for each query, short postings first.
        """
        starts, token, visits = queries.tokens
        query = np.arange(len(starts) - 1).repeat(np.diff(starts))
        column, share = self.history.token_column[token], visits / np.diff(queries.starts)[query]
        group = query * len(weights) + column
        column_weight = weights[FIRST_COLUMN_TERM + column]
        weight = column_weight * share / np.sqrt(np.bincount(group, share)[group])
        is_used = column_weight >= MIN_WEIGHT
        length = (self.pool.posting_starts[token + 1] - self.pool.posting_starts[token]) * is_used
        order = np.lexsort((length, query))
        total = np.append(0, length[order].cumsum())
        is_used[order] &= total[1:] - total[starts[query]] <= self.posting_budget
        return query[is_used], token[is_used], visits[is_used], weight[is_used].astype(np.float32)


def _compute_gains(counts: NDArray[Any], frequency: NDArray[Any]) -> NDArray[np.float32]:
    return np.asarray(np.log1p(counts / (SMOOTHING * frequency), dtype=np.float32))
