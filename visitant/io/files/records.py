"""Parsing of delimited text, with repair of the records that unquoted line breaks have split."""

import csv
import re
from itertools import islice
from typing import NoReturn

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
from pyarrow.csv import InvalidRow

from visitant.errors import InputError

_NEWLINE = r"\r\n?|\n"
_SIGNATURE_ROWS = 1000
_MAX_INVALID_ROWS = 10_000


class RecordParser:
    """Parses `body`, whose header has `column_count` cells and follows `offset` title lines.

    After `parse_records`, `joined_rows` lists the repaired rows, and `split_values` maps a column's
    name to the first row whose value still contains a line break.
    """

    def __init__(self, source: str, body: str, separator: str, column_count: int, offset: int):
        self.source, self.body, self.separator = source, body, separator
        self.column_count, self.offset = column_count, offset
        self.joined_rows, self.split_values = list[int](), dict[str, int]()
        self._skipped_rows: list[int] = []
        # Consecutive invalid rows whose cells add up to one record, and the incomplete group.
        self._groups, self._pending = list[list[InvalidRow]](), list[InvalidRow]()
        self.blank_line_count, self._cell_count = 0, 1

    def parse_records(self) -> pd.DataFrame:
        """Return the header and the records as text, indexed by row number."""
        try:
            grid = self._read_csv()
        except pa.ArrowInvalid:
            if not self._pending:
                raise
        if self._pending:
            self._raise_column_count_error(self._pending[0], len(self._pending))
        rows = np.arange(len(grid) + len(self._skipped_rows)) + self.offset + 1
        grid.index = pd.Index(np.delete(rows, np.array(self._skipped_rows, int) - 1))
        signatures = set(map(_compute_signature, grid.iloc[1:_SIGNATURE_ROWS, 0]))
        if '"' in self.body:
            self._validate_quotes(grid, signatures)
        if not self._groups:
            return grid
        self._validate_groups(grid, signatures)
        return pd.concat([grid, self._join_split_records(grid)]).sort_index()

    def _read_csv(self) -> pd.DataFrame:
        names = [str(index) for index in range(self.column_count)]
        return pyarrow.csv.read_csv(
            pa.py_buffer(self.body.encode() + (b"" if self.body.endswith(("\n", "\r")) else b"\n")),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=1 << 24),
            pyarrow.csv.ParseOptions(
                delimiter=self.separator,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=self._handle_invalid_row,
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string())),
        ).to_pandas()

    def _handle_invalid_row(self, row: InvalidRow) -> str:
        self._skipped_rows.append(row.number)
        is_in_record = self._pending and self._cell_count < self.column_count
        if not is_in_record and not row.text.strip(f'{self.separator}" \t\xa0'):
            self.blank_line_count += 1
            return "skip"
        self._pending.append(row)
        self._cell_count += row.actual_columns - 1
        if self._cell_count > self.column_count:
            return "skip" if len(self._pending) < _MAX_INVALID_ROWS else "error"
        if self._cell_count == self.column_count:
            self._groups.append(self._pending)
            self._pending, self._cell_count = [], 1
        return "skip"

    def _validate_quotes(self, grid: pd.DataFrame, signatures: set[frozenset[str]]) -> None:
        """Raise if an unmatched quote has merged several records into one cell."""
        if re.search(_NEWLINE, grid.iat[-1, -1]) and not self.body.rstrip().endswith('"'):
            self._raise_row_error(grid.index[-1], "a quote is never closed. Close it.")
        text = rf"[^{self.separator}\r\n]*"
        for index, (_, cells) in enumerate(grid.items()):
            # The end of one record, then the start of another up to the same column.
            counts = self.column_count - 1 - index, index
            end, start = (rf"(?:{text}[{self.separator}]){{{count}}}{text}" for count in counts)
            for row, cell in cells[cells.str.contains("[\r\n]")].items():
                first_cell = re.split(_NEWLINE, cell)[-1].split(self.separator)[0]
                is_record_start = index == 0 or _compute_signature(first_cell) in signatures
                if is_record_start and re.fullmatch(rf"{end}[\r\n](?s:.*[\r\n])?{start}", cell):
                    self._raise_row_error(row, "an unmatched quote merges records. Remove it.")

    def _validate_groups(self, grid: pd.DataFrame, signatures: set[frozenset[str]]) -> None:
        """Require adjacent fragments, none of which could be a short record or a footnote."""
        rows = grid.index[grid.ne("").any(axis="columns")].to_numpy() - self.offset
        for first, *later in self._groups:
            is_interrupted = rows.searchsorted(first.number) != rows.searchsorted(later[-1].number)
            starts = {_compute_signature(item.text.split(self.separator)[0]) for item in later}
            is_short_record = len(rows) < 2 or any(starts & signatures)
            if is_interrupted or is_short_record or first.actual_columns == 1:
                self._raise_column_count_error(first, sum(map(len, self._groups)))

    def _join_split_records(self, grid: pd.DataFrame) -> pd.DataFrame:
        """Replace each break by a space or by nothing, if that gives a value of its column."""
        self.joined_rows = [self.offset + group[0].number for group in self._groups]
        records = list(map(self._join_fragments, self._groups))
        joined = pd.DataFrame(records, self.joined_rows, grid.columns, "str")
        for name, cells in joined.items():
            cells = cells.str.strip()
            for replacement in (" ", ""):
                if cells.str.contains("\n").any():
                    candidates = cells.str.replace(r"\s*\n\s*", replacement, regex=True)
                    cells = cells.mask(candidates.isin(grid[name].unique()), candidates)
            if (is_split := cells.str.contains("\n")).any():
                self.split_values[grid[name].iloc[0].strip()] = int(is_split.idxmax())
            joined[name] = cells
        return joined

    def _join_fragments(self, fragments: list[InvalidRow]) -> list[str]:
        cells, *later = csv.reader((item.text for item in fragments), delimiter=self.separator)
        for continuation, *other_cells in later:
            cells[-1:] = [f"{cells[-1]}\n{continuation}", *other_cells]
        return cells

    def _raise_row_error(self, row: int, problem: str) -> NoReturn:
        """Report the line number, which exceeds `row` below a multiline quoted cell."""
        quoted = rf'(?<![^{self.separator}\r\n])"(?:[^"]++|"")*+"'
        records = re.finditer(rf'(?:[^"\r\n]++|{quoted}|")*+(?:{_NEWLINE}|$)', self.body)
        start = next(islice(records, row - self.offset - 1, None)).start()
        lf, cr, crlf = (self.body.count(item, 0, start) for item in ("\n", "\r", "\r\n"))
        line = self.offset + 1 + lf + cr - crlf
        suffix = "" if line == row else f" (row {row} in a spreadsheet)"
        raise InputError(f"{self.source}, line {line}{suffix}: {problem}")

    def _raise_column_count_error(self, row: InvalidRow, count: int) -> NoReturn:
        cells = "1 cell" if row.actual_columns == 1 else f"{row.actual_columns} cells"
        suffix = f" ({count:,}{'+' * (count >= _MAX_INVALID_ROWS)} such lines)" * (count > 1)
        self._raise_row_error(
            self.offset + row.number,
            f"{row.text[:60]!r} has {cells}, and the header has {self.column_count}{suffix}. "
            f"Check for an extra line break, quote or {self.separator!r}, or a footnote.",
        )


def _compute_signature(cell: str) -> frozenset[str]:
    """Return the character classes in `cell`, which distinguish dates, codes and words."""
    return frozenset("9" if c.isdigit() else "a" if c.isalpha() else c for c in cell.strip('" '))
