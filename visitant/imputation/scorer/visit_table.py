"""Visits in the form that the owner scorer reads: a time, tokens and activity values."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse

from visitant.data.visits.log import VisitLog
from visitant.models.outcomes import Outcome, compute_typical_values, compute_utility_bounds
from visitant.models.tokens import ACTIVITIES, Tokens, align_tokens, read_size_tokens, read_tokens
from visitant.numerics.rowwise import split_rows
from visitant.numerics.time_axis import count_seconds_since

PERIOD_HOURS = 3
CHUNK_VISITS = 100_000  # bounds the temporary arrays


class Vocabulary(NamedTuple):
    """The values of each token column. A column's last index is for out-of-vocabulary values."""

    values: dict[str, pd.Index]

    @classmethod
    def from_columns(cls, columns: dict[str, Tokens]) -> Vocabulary:
        """Keep the columns that differ between visits."""
        values = {}
        for name, tokens in columns.items():
            totals = tokens.indicators.sum(axis=0)
            if ((totals > 0) & (totals < tokens.indicators.shape[0])).any():
                values[name] = tokens.values
        return cls(values)

    @property
    def token_column(self) -> NDArray[np.int32]:
        """The column of each token index."""
        widths = [len(values) + 1 for values in self.values.values()]
        return np.repeat(np.arange(len(widths), dtype=np.int32), widths)

    def encode_columns(self, columns: dict[str, Tokens], visit_count: int) -> sparse.csr_array:
        """Visits × token indices."""
        blocks = [
            self._encode_chunk(
                {name: Tokens(x.values, x.indicators[rows]) for name, x in columns.items()},
                rows.stop - rows.start,
            )
            for rows in split_rows(visit_count, CHUNK_VISITS) or [slice(0, 0)]
        ]
        return sparse.vstack(blocks, format="csr")

    def _encode_chunk(self, columns: dict[str, Tokens], visit_count: int) -> sparse.csr_array:
        blocks = [sparse.csr_array((visit_count, 0), dtype=np.float32)]
        for name, values in self.values.items():
            if name not in columns:
                blocks.append(sparse.csr_array((visit_count, len(values) + 1), dtype=np.float32))
                continue
            known = align_tokens(columns[name], values)
            unknown_count = columns[name].indicators.sum(axis=1) - known.sum(axis=1)
            blocks += [known, sparse.csr_array(unknown_count[:, None])]
        matrix = sparse.hstack(blocks, format="csr", dtype=np.float32)
        matrix.sort_indices()
        matrix.indices, matrix.indptr = sparse.safely_cast_index_arrays(matrix)
        return matrix


class VisitTable(NamedTuple):
    """One row per visit."""

    seconds: NDArray[np.int64]  # from the start of the fitted log
    tokens: sparse.csr_array  # visits × token indices
    values: NDArray[np.float32]  # visits × activities: 0/1, or a typical utility

    def select_rows(self, rows: Any) -> VisitTable:
        """The visits at these indices."""
        return VisitTable(self.seconds[rows], self.tokens[rows], self.values[rows])


def read_visit_table(
    log: VisitLog,
    visits: NDArray[np.intp],
    start: pd.Timestamp,
    outcomes: Mapping[str, Outcome],
    tokens: sparse.csr_array,
) -> VisitTable:
    """The selected visits of a log, with their encoded `tokens` and their times from `start`."""
    binary_count = sum(outcome.kind == "binary" for outcome in outcomes.values())
    values = np.empty((len(visits), len(outcomes)), np.float32)
    for rows in split_rows(len(visits), CHUNK_VISITS):
        bounds = compute_utility_bounds(outcomes, log.activities.iloc[visits[rows]])
        values[rows] = compute_typical_values(*bounds, binary_count)
    return VisitTable(count_seconds_since(start, log.visits["time"].iloc[visits]), tokens, values)


def read_token_columns(
    log: VisitLog, visits: NDArray[np.intp], use_owner_features: bool
) -> dict[str, Tokens]:
    """The scorer's token columns; without `use_owner_features`, only the activities'."""
    # The model's basket score already covers the absent activities.
    columns = read_tokens(log, visits, with_absences=False)
    sizes = read_size_tokens(log, visits)
    if not use_owner_features:
        del sizes["basket size"]
        return {name: columns[name] for name in columns.keys() & {ACTIVITIES}} | sizes
    return columns | sizes | {"time of day": _encode_periods(log.visits["time"].iloc[visits])}


def _encode_periods(time: pd.Series) -> Tokens:
    """The overlapping periods that hold each hour, so that nearby hours share tokens."""
    first_hour = (time.dt.hour.to_numpy()[:, None] - np.arange(PERIOD_HOURS)) % 24
    row_starts = np.arange(0, first_hour.size + 1, PERIOD_HOURS)
    entries = (np.ones(first_hour.size, np.float32), first_hour.ravel(), row_starts)
    return Tokens(pd.RangeIndex(24).astype("str"), sparse.csr_array(entries, (len(time), 24)))
