"""One partition of a table, whose summary and validation errors combine across partitions."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from visitant.errors import InputError
from visitant.io.names import format_row_count
from visitant.io.summary import TableSummary
from visitant.io.table import Chunk, ReadRequest, Table
from visitant.numerics.arrays import Integers


class InvalidRows(NamedTuple):
    """A partition's rows that fail a check. `first_key` and `cell` locate the first."""

    check_index: int
    first_key: int
    column: str
    problem: str
    remedy: str
    row_count: int
    cell: str


class InvalidRowsError(InputError):
    """Carries `InvalidRows` as its argument, for comparison with those of other partitions."""


@dataclass(frozen=True)
class PartitionSummary:
    """A table's summary, and how often each note applied, or None for an uncounted note."""

    table: TableSummary
    note_counts: dict[str, int | None]

    def __add__(self, other: "PartitionSummary") -> "PartitionSummary":
        left, right, note_counts = self.table, other.table, dict(self.note_counts)
        for text, count in other.note_counts.items():
            note_counts[text] = None if count is None else count + (note_counts.get(text) or 0)
        dropped_rows = Counter(dict(left.dropped_rows)) + Counter(dict(right.dropped_rows))
        table = replace(
            left if left.rows_kept else right,
            rows_kept=left.rows_kept + right.rows_kept,
            dropped_rows=tuple(sorted(dropped_rows.items())),
        )
        return PartitionSummary(table, note_counts)

    def format_notes(self) -> list[str]:
        """Format the notes as `Table.notes` does."""
        counts = self.note_counts.items()
        return [text if n is None else f"{text}: {n:,}" for text, n in counts if n != 0]


class PartitionTable(Table):
    """A table whose chunks are slices of the full table's chunks, with rows in any order."""

    def __init__(self, source: str, chunks: Sequence[Chunk], request: ReadRequest) -> None:
        super().__init__(source, chunks, request)
        self._note_counts: dict[str, int | None] = dict.fromkeys(self.notes)
        self._check_index = 0

    def add_note(self, text: str, count: int | np.integer | None = None) -> None:
        self._note_counts[text] = None if count is None else int(count)

    def validate_rows(self, is_invalid: ArrayLike, column: str, problem: str, remedy: str) -> None:
        if len(indices := np.flatnonzero(np.asarray(is_invalid, dtype=bool))):
            keys = self.get_row_keys()[indices]
            cell = self._describe_cell(indices[keys.argmin()], column)
            check = self._check_index, int(keys.min()), column, problem, remedy
            raise InvalidRowsError(InvalidRows(*check, len(indices), cell))
        self._check_index += 1

    def get_row_keys(self) -> Integers:
        """Return row keys that are unique and ascending over the full table."""
        keys = [(i << 32) + rows.to_numpy(np.int64) for i, (_, rows) in enumerate(self.row_numbers)]
        return np.asarray(np.concatenate(keys)[self.frame.index])

    def build_partition_summary(self) -> PartitionSummary:
        summary = self.build_summary()
        summary = replace(summary, dropped_rows=tuple(sorted(summary.dropped_rows)))
        return PartitionSummary(summary, self._note_counts)


def raise_first_error(failures: Sequence[InvalidRows]) -> None:
    """Raise the unpartitioned table's error: the first failed check, with its total row count."""
    if failures:
        check = min(failures)
        matching = [f for f in failures if (f.column, f.problem) == (check.column, check.problem)]
        first = min(matching, key=lambda item: item.first_key)
        suffix = format_row_count(sum(item.row_count for item in matching))
        raise InputError(f"{first.cell} {first.problem}{suffix}. {first.remedy}")
