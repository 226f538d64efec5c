"""A table's columns as the operands of a condition, independent of their dtype in the file."""

from functools import cached_property

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.api.types import is_numeric_dtype

from visitant.io.columns.cells import (
    factorize_text,
    has_code_values,
    normalize_ids,
    normalize_text,
    parse_numbers,
)
from visitant.io.columns.times import parse_times, read_times
from visitant.io.table import Table
from visitant.numerics.arrays import Integers

PERSON_ROLES = ("customer", "user", "device")
_TEXT_ROLES = (*PERSON_ROLES, "visit", "order", "item", "activity", "event", "channel", "creative")


def read_unchecked_ids(cells: pd.Series) -> pd.Categorical:
    """Normalize ids without validation, which happens later for the rows that are kept."""
    codes, text = factorize_text(cells)
    merged, ids = pd.factorize(normalize_ids(text))
    return pd.Categorical.from_codes(merged[codes], ids, validate=False)


class Operands:
    """The converted columns of the current rows of `table`."""

    def __init__(self, table: Table) -> None:
        self.table = table
        self.text_columns = {table.roles[role] for role in _TEXT_ROLES if role in table.roles}
        self._ids: dict[str, pd.Categorical] = {}

    def get_ids(self, column: str) -> pd.Categorical:
        """Return a column as normalized ids or labels."""
        if column not in self._ids:
            ids = read_unchecked_ids(self.table.frame[column])
            self._ids[column] = ids[self._find_source_rows(column, pd.Series(ids))]
        return self._ids[column]

    def get_values(
        self, column: str, *, is_alternative: bool = False, may_be_time: bool = False
    ) -> pa.Array:
        """Return a column in its default type, or in the other that a condition may expect."""
        if column == self.table.roles.get("time") or (may_be_time and self._has_times(column)):
            times = read_times(self.table, column, required=False, unit="us")
            values = pa.array(times.dt.tz_localize(None) if is_alternative else times)
            return values.take(self._find_source_rows(column, times))
        if column in self.text_columns:
            ids = self.get_ids(column)
            labels = ids.categories
            if is_alternative and labels.str.fullmatch(r"-?\d{1,18}(\.\d+)?").all():
                labels = pd.to_numeric(labels)
            return pa.array(labels).take(pa.array(ids.codes, mask=ids.codes < 0))
        cells = self._convert_cells(column, is_alternative)
        if cells.isna().all():
            return pa.nulls(len(cells))
        if cells.dtype != object:
            cells = cells.iloc[self._find_source_rows(column, cells)]
        return pa.array(cells, from_pandas=True)

    def _has_times(self, column: str) -> bool:
        parsed = parse_times(self.table, column)
        is_unparsed = (parsed["time"].isna() & ~parsed["is_blank"]) | parsed["is_unbounded"]
        return column not in self.text_columns and not is_unparsed.any()

    def _convert_cells(self, column: str, is_alternative: bool) -> pd.Series:
        cells = self.table.frame[column]
        if is_numeric_dtype(cells.dtype):
            if is_alternative:
                return pd.Series(read_unchecked_ids(cells)).astype("str")
            # Narrow integers would overflow in arithmetic, and integral floats print with ".0".
            is_narrow = cells.dtype.kind in "iu" and cells.dtype.itemsize < 8
            return cells.astype("Int64") if is_narrow else cells.convert_dtypes()
        if cells.dtype.kind == "M" or any(map(pd.api.types.is_list_like, cells.dropna().iloc[:1])):
            return cells
        if not is_alternative and not has_code_values(self.table, column):
            numbers, is_invalid = parse_numbers(self.table, column)
            if not is_invalid.any() and not np.isnan(numbers).all():
                return pd.Series(numbers).convert_dtypes()
        # 'NA' and '?' stay text, since a condition may compare with them.
        text = normalize_text(cells.astype("str"))
        return text.mask(text.eq(""))

    @cached_property
    def _visit_of_row(self) -> Integers | None:
        """Each row's visit index, if a visit may have several rows. A blank id is its own visit."""
        if self.table.name != "visits" or "visit" not in self.table.roles:
            return None
        ids = read_unchecked_ids(self.table.frame[self.table.roles["visit"]])
        singleton_codes = len(ids.categories) + np.cumsum(ids.codes < 0) - 1
        return np.asarray(np.where(ids.codes < 0, singleton_codes, ids.codes))

    def _find_source_rows(self, column: str, cells: pd.Series) -> Integers:
        """Return the row that has each row's value: another row for a visit-level blank."""
        rows, is_filled = np.arange(len(cells)), cells.notna().to_numpy()
        if is_filled.all() or (visit := self._visit_of_row) is None:
            return rows
        first, first_filled = np.full((2, visit.max() + 1), len(rows))
        np.minimum.at(first, visit, rows)
        np.minimum.at(first_filled, visit[is_filled], rows[is_filled])
        has_value = first_filled < len(rows)
        source = np.where(is_filled | ~has_value[visit], rows, first_filled[visit])
        if column in map(self.table.roles.get, (*PERSON_ROLES, "time")):
            return source
        if column in self.text_columns:
            return rows
        codes = pd.factorize(cells)[0]
        is_constant = (codes[is_filled] == codes[first_filled[visit[is_filled]]]).all()
        is_on_first_rows = (first_filled == first)[has_value].all()
        return source if is_constant and (is_on_first_rows or has_value.all()) else rows
