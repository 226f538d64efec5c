"""Row filtering by a SQL condition, and detection of the ids that it removes."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa

from visitant.data.ids import is_id_name
from visitant.data.selection.condition import Condition, Predicate, open_connection
from visitant.data.selection.operands import PERSON_ROLES, Operands
from visitant.errors import InputError
from visitant.io.columns.cells import factorize_text, format_ids
from visitant.io.names import format_names, normalize_name
from visitant.io.table import Table
from visitant.numerics.arrays import Flags, count_by_code, is_in

_ROW = "(row index)"
_CALENDAR_NAMES = {"date", "day", "dt", "hour", "weekday", "week", "month", "quarter", "year"}
_TIMESTAMP_WITH_OFFSET = (
    r"""(:\d\d(?:\.\d+)? ?(?:Z|UTC|[+-]\d\d(?::?\d\d)?)' AS )"?(?:TIMESTAMP|DATETIME)"?\)"""
)


class Rejections(NamedTuple):
    """Row masks: passes the condition; fails a non-time predicate; passes the time predicates."""

    is_kept: Flags
    is_rejected: Flags
    is_in_period: Flags

    def find_removed_ids(self, ids: pd.Categorical) -> pd.Index:
        """Return the ids with no row kept, other than for time alone."""

        def has_row(rows: Flags) -> Flags:
            return count_by_code(ids.codes[rows], len(ids.categories)) > 0

        always_rejected = has_row(self.is_rejected) & ~has_row(~self.is_rejected)
        rejected_in_period = has_row(self.is_rejected & self.is_in_period) & ~has_row(self.is_kept)
        return ids.categories[always_rejected | rejected_in_period]


class RowFilter:
    """A condition, bound to the columns of one table."""

    def __init__(self, text: str, table: Table) -> None:
        self.text, self.table = text, table
        with self._translate_errors():
            self.condition = Condition.from_sql(text)
        names = {name.lower(): name for name in table.frame.columns}
        self._columns = {
            predicate: {n if n in table.frame else names.get(n.lower(), n) for n in predicate.names}
            for predicate in self.condition.predicates
        }

    @property
    def columns(self) -> set[str]:
        """The columns that the condition names."""
        return set().union(*self._columns.values())

    def apply_condition(
        self, operands: Operands, ignored_columns: Collection[str] = ()
    ) -> Rejections:
        """Drop the failing rows. Predicates on `ignored_columns` are treated as true."""
        table, condition = self.table, self.condition
        with self._translate_errors():
            values = {
                predicate: self._evaluate_predicate(predicate, operands)
                for predicate, columns in self._columns.items()
                if columns.isdisjoint(ignored_columns)
            }
        time_masks = {p: value for p, value in values.items() if self._is_time_predicate(p)}
        other_masks = {p: value for p, value in values.items() if p not in time_masks}
        kept, allowed, in_period = (
            condition.combine_masks(item, len(table)) for item in (values, other_masks, time_masks)
        )
        table.filter_columns += self.columns
        for column in self.columns.intersection(table.unused_columns):
            table.mark_unused(column, "only in where=")
        description = self.text
        if any(map(self._has_identifiers, values)):
            description = f"(a condition on {format_names(sorted(self.columns))})"
        table.drop_rows(~kept, f"not where {description}")
        return Rejections(kept, ~allowed, in_period)

    def reject_ids(self, column: str, ids: pd.Index) -> pd.Index:
        """Return those of `ids` and its literals that the condition rejects in every row."""
        predicates = [p for p, names in self._columns.items() if names == {column}]
        predicates = [predicate for predicate in predicates if not predicate.find_nodes("WINDOW")]
        literals = [item["text"] for p in predicates if p.is_membership for item in p.literals]
        ids = ids.union(pd.Index(format_ids(literals), "str").unique()) if predicates else ids[:0]
        if ids.empty:
            return ids
        operands = Operands(Table.from_column(ids, column, "customer"))
        operands.table.time_settings = self.table.time_settings
        with self._translate_errors():
            values = {p: self._evaluate_predicate(p, operands) for p in predicates}
        return ids[~self.condition.combine_masks(values, len(ids))]

    def get_reusable_sql(self) -> str | None:
        """Return the part that applies to later rows: it references no time, visit or person."""
        ids = {self.table.roles.get(role) for role in ("customer", "visit")}
        return self.condition.to_sql(
            lambda predicate: (
                self._columns[predicate].isdisjoint(ids)
                and not (self._is_time_predicate(predicate) or self._has_identifiers(predicate))
                and not predicate.find_nodes("WINDOW")
            )
        )

    def _is_time_predicate(self, predicate: Predicate) -> bool:
        columns = self._columns[predicate]
        others = set(map(normalize_name, columns - {self.table.roles["time"]})) - _CALENDAR_NAMES
        return bool(columns) and (not others or (predicate.has_date and len(columns) == 1))

    def _has_identifiers(self, predicate: Predicate) -> bool:
        """Whether its constants may identify people, and must stay out of summaries and fits."""
        id_columns = {self.table.roles.get(role) for role in PERSON_ROLES}
        has_ids = any(name in id_columns or is_id_name(name) for name in self._columns[predicate])
        return any(has_ids or "@" in literal["text"] for literal in predicate.literals)

    def _evaluate_predicate(self, predicate: Predicate, operands: Operands) -> Flags:
        columns = sorted(self._columns[predicate].intersection(operands.table.frame.columns))
        texts = [literal["text"] for literal in predicate.literals]
        has_ids = not operands.text_columns.isdisjoint(columns)
        if has_ids and predicate.is_membership:
            return _test_membership(operands.get_ids(columns[0]), predicate) ^ predicate.is_negated
        is_normalized = has_ids and not predicate.functions & {"upper", "ucase"}
        pairs = zip(texts, format_ids(texts), strict=True)
        replacements = {text: normalized for text, normalized in pairs if text == text.strip()}
        sql = predicate.to_sql(replacements if is_normalized else None)
        sql = re.sub(_TIMESTAMP_WITH_OFFSET, r"\1TIMESTAMPTZ)", sql, flags=re.IGNORECASE)
        if has_ids and any("@" in text for text in texts):  # E-mail ids are in lower case.
            sql = sql.replace(" ~~ ", " ~~* ")
        # A column that is compared with a date directly contains times, even as text.
        is_cast = any(node["child"]["class"] != "CONSTANT" for node in predicate.find_nodes("CAST"))
        may_be_time = predicate.has_date and not (predicate.functions or is_cast)
        get_values = partial(operands.get_values, may_be_time=may_be_time)
        try:
            is_match = self._run_query(sql, {name: get_values(name) for name in columns}, operands)
        except duckdb.BinderException, duckdb.ConversionException:
            # As in `customer % 2 = 0` or `zip LIKE '1%'`: retry with the alternative types.
            other = {name: get_values(name, is_alternative=True) for name in columns}
            is_match = self._run_query(sql, other, operands)
        if predicate.is_membership and columns and "" in texts:
            is_match |= operands.get_values(columns[0]).is_null().to_numpy(zero_copy_only=False)
        return is_match ^ predicate.is_negated

    def _run_query(self, sql: str, columns: dict[str, pa.Array], operands: Operands) -> Flags:
        rows = np.arange(len(operands.table))
        test = duckdb.SQLExpression(sql).cast(duckdb.sqltype("BOOLEAN")).alias("is_match")
        with open_connection(self.table.time_settings.timezone) as connection:
            relation = connection.from_arrow(pa.table(columns | {_ROW: rows}))
            result = relation.select(test, duckdb.SQLExpression(f'"{_ROW}"')).to_arrow_table()
        # Long IN lists and window functions reorder the result.
        indices, is_match = result[_ROW].to_numpy(), np.zeros(len(rows), dtype=bool)
        if result.num_columns != 2 or (np.bincount(indices, minlength=len(rows)) != 1).any():
            raise InputError(f"where={self.text[:200]!r} must be true or false for each row.")
        is_match[indices] = result[0].fill_null(False).to_numpy()
        return is_match

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (duckdb.Error, pa.ArrowException) as error:
            raise InputError(
                f"where={self.text[:200]!r} cannot be used: {str(error).splitlines()[0]} Write a "
                f"SQL condition, quoting 'text' and \"column names\", on: "
                f"{format_names(self.table.frame.columns)}."
            ) from error


def _test_membership(ids: pd.Categorical, predicate: Predicate) -> Flags:
    """Match constants as normalized ids: the number 7 matches ``007``, and 1001 ``1,001``."""
    texts = [literal["text"] for literal in predicate.literals]
    numbers = [literal["text"] for literal in predicate.literals if literal["kind"] != "STRING"]
    labels = ids.categories
    ungrouped = labels.str.replace(
        r"^(\d{1,3})[,. ](\d{3})(?:[,. ](\d{3}))?$", r"\1\2\3", regex=True
    )
    is_member = is_in(labels, format_ids(texts)) | is_in(ungrouped, texts)
    is_member |= is_in(labels.str.lstrip("0"), format_ids(numbers))
    includes_null = factorize_text(pd.Series(texts, dtype="str"))[1].hasnans
    return np.asarray(np.append(is_member, includes_null)[ids.codes])
