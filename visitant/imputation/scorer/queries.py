"""Queries: groups of visits that share one owner."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from visitant.imputation.scorer.history import SparseRows
from visitant.imputation.scorer.visit_table import VisitTable
from visitant.numerics.arrays import expand_ranges
from visitant.numerics.rowwise import build_sum_matrix

NO_CUSTOMER = -1


class QueryArrays(NamedTuple):
    """A batch of queries as the kernels read it."""

    starts: NDArray[np.int64]  # queries + 1, into `seconds` and `history_row`
    seconds: NDArray[np.int64]  # ascending within a query
    history_row: NDArray[np.int64]
    left_out_owner: NDArray[np.int64]  # whose history holds the query's visits, or NO_CUSTOMER
    tokens: SparseRows  # queries × tokens, summed over the visits


class Queries(NamedTuple):
    """Groups of rows of a `VisitTable`. A group is one visit, or the visits of one device."""

    visits: VisitTable
    starts: NDArray[np.intp]  # queries + 1, into `rows`
    rows: NDArray[np.intp]  # in time order within a query
    is_device: NDArray[np.bool_]
    owner: NDArray[np.intp]  # where it is known, else NO_CUSTOMER
    is_left_out: bool  # whether `visits` is the history itself

    @classmethod
    def from_groups(
        cls, visits: VisitTable, rows: NDArray[np.intp], group: NDArray[Any], single_count: int
    ) -> Queries:
        """Queries of unknown owner; `group` numbers the `rows` from 0, with devices last."""
        order = np.lexsort((visits.seconds[rows], group))
        starts = np.append(0, np.bincount(group).cumsum())
        is_device = np.arange(len(starts) - 1) >= single_count
        owner = np.full(len(is_device), NO_CUSTOMER)
        return cls(visits, starts, rows[order], is_device, owner, is_left_out=False)

    @classmethod
    def from_single_visits(cls, visits: VisitTable, rows: NDArray[np.intp]) -> Queries:
        """One query of unknown owner for each of the `rows`."""
        return cls.from_groups(visits, rows, np.arange(len(rows)), len(rows))

    @property
    def query_count(self) -> int:
        """The number of queries."""
        return len(self.owner)

    @property
    def sizes(self) -> NDArray[np.intp]:
        """Each query's number of visits."""
        return np.diff(self.starts)

    @property
    def first_rows(self) -> NDArray[np.intp]:
        """Each query's earliest visit."""
        return self.rows[self.starts[:-1]]

    @property
    def seconds(self) -> NDArray[np.int64]:
        """The time of each entry of `rows`."""
        return self.visits.seconds[self.rows]

    def select_queries(self, index: Any) -> Queries:
        """The queries at `index`."""
        sizes = self.starts[1:][index] - self.starts[:-1][index]
        entries = expand_ranges(self.starts[:-1][index], sizes)[1]
        starts, rows = np.append(0, sizes.cumsum()), self.rows[entries]
        is_device, owner = self.is_device[index], self.owner[index]
        return self._replace(starts=starts, rows=rows, is_device=is_device, owner=owner)

    def average_visits(self, by_visit: NDArray[Any]) -> NDArray[Any]:
        """Average an array along `rows` over each query's visits."""
        if len(self.rows) == self.query_count:
            return by_visit
        sizes = self.sizes.reshape(-1, *[1] * (by_visit.ndim - 1)).astype(np.float32)
        return np.add.reduceat(by_visit, self.starts[:-1], dtype=np.float32) / sizes

    def build_arrays(self, time_range: tuple[int, int]) -> QueryArrays:
        """The kernels' arrays, with times clipped to the `time_range` seen in training."""
        query = np.arange(self.query_count).repeat(self.sizes)
        query_sum = build_sum_matrix(query, self.query_count)
        tokens: sparse.csr_array = query_sum @ self.visits.tokens[self.rows]
        left_out_owner = self.owner if self.is_left_out else np.full_like(self.owner, NO_CUSTOMER)
        return QueryArrays(
            self.starts.astype(np.int64),
            self.seconds.clip(*time_range).astype(np.int64),
            self.rows.astype(np.int64),
            left_out_owner.astype(np.int64),
            SparseRows.from_matrix(tokens),
        )
