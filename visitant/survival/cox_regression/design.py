"""The covariates of a block of rows. Mostly zero ones, such as rare levels, are stored sparse."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np
from scipy import sparse

from visitant.numerics.arrays import Flags, Floats, Integers
from visitant.survival.cox_regression.spans import Spans

_CHUNK_ROWS = 2048  # keeps a chunk's covariates in the CPU cache
MIN_SPARSE_COVARIATES = 16
MAX_SPARSE_DENSITY = 0.1


def mark_sparse_covariates(event_x: Floats) -> Flags:
    """Decide from the events × covariates matrix, so that all partitions agree."""
    is_rare = np.count_nonzero(event_x, axis=0) <= MAX_SPARSE_DENSITY * len(event_x)
    return np.asarray(is_rare & (is_rare.sum() >= MIN_SPARSE_COVARIATES))


def sum_outer_products(x: Floats, weight: Floats) -> Floats:
    """Σ weight · x xᵀ over the columns of `x`."""
    total = np.zeros((len(x), len(x)))
    for start in range(0, len(weight), _CHUNK_ROWS):
        chunk = x[:, start : start + _CHUNK_ROWS]
        total += (chunk * weight[start : start + _CHUNK_ROWS]) @ chunk.T
    return total


@dataclass(frozen=True, eq=False)
class Design:
    """A covariates × rows matrix: `rare` has the covariates that `is_sparse` marks."""

    dense: Floats
    rare: sparse.csr_array
    is_sparse: Flags

    @classmethod
    def build(
        cls, columns: Iterable[np.ndarray], order: Integers, center: Floats, is_sparse: Flags
    ) -> Self:
        """Take the rows `order` of each column. Only the dense ones are centered."""
        dense = np.empty((np.count_nonzero(~is_sparse), len(order)))
        dense_rows, indices, values = iter(dense), [np.zeros(0, np.intp)], [np.zeros(0)]
        for column, mean, is_rare in zip(columns, center, is_sparse, strict=True):
            ordered = column.take(order)
            if is_rare:
                indices.append(np.flatnonzero(ordered))
                values.append(ordered[indices[-1]])
            else:
                np.subtract(ordered, mean, out=next(dense_rows), dtype=float)
        arrays = np.concatenate(values), np.concatenate(indices), np.cumsum(list(map(len, indices)))
        return cls(dense, sparse.csr_array(arrays, (len(indices) - 1, len(order))), is_sparse)

    def __len__(self) -> int:
        return len(self.is_sparse)

    def __iter__(self) -> Iterator[Floats]:
        dense_rows, rare_rows = iter(self.dense), iter(self.rare)
        for is_rare in self.is_sparse:
            yield next(rare_rows).toarray() if is_rare else next(dense_rows)

    def select_covariates(self, mask: Flags) -> Self:
        rare = self.rare[np.flatnonzero(mask[self.is_sparse])]
        return type(self)(self.dense[mask[~self.is_sparse]], rare, self.is_sparse[mask])

    def take_rows(self, rows: Integers) -> Floats:
        return self._merge_covariates(self.dense[:, rows], self.rare[:, rows].toarray())

    def compute_bounds(self) -> Floats:
        """2 × covariates: the minima and maxima, each with 0."""
        dense = [self.dense.min(axis=1, initial=0), self.dense.max(axis=1, initial=0)]
        rare = np.zeros((self.rare.shape[0], 2))
        for index, (_, values) in enumerate(self._iterate_rare()):
            rare[index] = values.min(initial=0), values.max(initial=0)
        return self._merge_covariates(np.transpose(dense), rare).T

    def compute_predictor(self, beta: Floats) -> Floats:
        predictor = beta[~self.is_sparse] @ self.dense
        if self.rare.nnz:
            predictor += beta[self.is_sparse] @ self.rare
        return predictor

    def sum_columns(self, weight: Floats) -> Floats:
        """Σ weight · x."""
        return self._merge_covariates(self.dense @ weight, self.rare @ weight)

    def sum_products(self, weight: Floats) -> Floats:
        """Σ weight · x xᵀ."""
        total = sum_outer_products(self.dense, weight)
        if not self.is_sparse.any():
            return total
        weighted = self.rare.multiply(weight).tocsr()
        cross = np.array([weighted @ column for column in self.dense]).reshape(
            -1, weighted.shape[0]
        )
        dense = self._merge_covariates(total, cross.T)
        rare = self._merge_covariates(cross, (weighted @ self.rare.T).toarray())
        return self._merge_covariates(dense.T, rare.T)

    def sum_at_times(self, spans: Spans, weight: Floats) -> Floats:
        """As `Spans.sum_at_times`."""
        total = spans.sum_at_times(weight, self.dense)
        if not self.is_sparse.any():
            return total
        rare = np.array(
            [
                spans.select_rows(rows).sum_at_times(weight[rows] * values)[:, 0]
                for rows, values in self._iterate_rare()
            ]
        )
        return np.column_stack([total[:, 0], self._merge_covariates(total[:, 1:].T, rare).T])

    def _iterate_rare(self) -> Iterator[tuple[Integers, Floats]]:
        for start, stop in pairwise(self.rare.indptr):
            yield self.rare.indices[start:stop], self.rare.data[start:stop]

    def _merge_covariates(self, dense: Floats, rare: Floats) -> Floats:
        """Interleave two arrays along their first axis, in the order of the covariates."""
        merged = np.empty((len(self), *dense.shape[1:]))
        merged[~self.is_sparse], merged[self.is_sparse] = dense, rare
        return merged
