"""The customers table: observation windows, demographics and their regression columns."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from visitant.data.ids import is_id_name, read_person_ids, validate_id_formats
from visitant.io.columns.cells import (
    factorize_text,
    has_code_values,
    parse_flags,
    parse_numbers,
    read_ids,
    read_labels,
    read_numbers,
)
from visitant.io.columns.times import floor_to_midnight, read_times
from visitant.io.table import Table
from visitant.numerics.arrays import Flags, Floats, is_in

MAX_CATEGORIES = 50
MAX_LEVELS = 12


def read_customers(
    table: Table, ids: pd.Index, visits: pd.DataFrame, span: pd.Series, anonymous_ids: list[str]
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the windows and demographics of those in `table` or `ids` who overlap `span`."""
    declared = _read_windows(table, anonymous_ids)
    demographics = {}
    for name in table.unused_columns:
        if isinstance(values := _read_demographic(table, name), str):
            table.mark_unused(name, values)
        else:
            demographics[table.resolve_column(name)] = values
    validate_id_formats(table, declared.index.to_series(), visits["customer"])
    unlisted = ids.difference(declared.index)
    table.add_note("Customers who are not in the customers table, and are kept", len(unlisted))
    windows = declared.reindex(declared.index.append(unlisted).sort_values())
    windows = _adjust_windows(table, windows, visits, span)
    table.drop_rows(~is_in(declared.index, windows.index), "not present during the log")
    return windows, pd.DataFrame(demographics, index=declared.index).reindex(windows.index)


def _read_windows(table: Table, anonymous_ids: list[str]) -> pd.DataFrame:
    """Return the ``start`` and ``end``, or NaT, of each customer in `table`."""
    column = table.roles["customer"]
    table.drop_rows(read_person_ids(table, column, anonymous_ids).isna(), "no customer id")
    cells = pd.DataFrame({name: factorize_text(values)[0] for name, values in table.frame.items()})
    cells[column] = read_ids(table, column).codes
    table.drop_rows(cells.duplicated(), "the same as an earlier row")
    ids = pd.Index(read_ids(table, column).astype("str"), name="customer")
    remedy = "Keep one row for each customer."
    table.validate_rows(ids.duplicated(), column, "is listed again with other values", remedy)
    windows = build_null_windows(ids, table.time_settings.timezone)
    for role in windows.columns.intersection(list(table.roles)):
        windows[role] = read_times(table, table.roles[role], False, is_end=role == "end").array
    if end_column := table.roles.get("end"):
        is_reversed = windows["end"] <= windows["start"]
        table.validate_rows(is_reversed, end_column, "is not after the start", "Correct the row.")
    return windows


def build_null_windows(ids: pd.Index, timezone: str) -> pd.DataFrame:
    missing = pd.Series(index=ids, dtype=pd.DatetimeTZDtype("s", timezone))
    return pd.DataFrame({"start": missing, "end": missing})


def _read_demographic(table: Table, column: str) -> Floats | pd.Categorical | str:
    """Return a column as numbers or categories, or else the reason why it is unusable."""
    labels = read_labels(table, column)
    level_count, non_null_count = len(labels.categories), int(np.count_nonzero(labels.codes >= 0))
    if level_count == 0:
        return "empty"
    is_categorical = column in table.categorical
    flags, not_flags = parse_flags(table, column)
    if not not_flags.any() and not is_categorical:
        return flags
    has_id_name = is_id_name(column)
    if labels.categories.str.match(r"\d{4}-\d\d-\d\d|\d\d?[/.-]\d\d?[/.-]\d{2,4}\b").all():
        return "dates"
    if not (is_categorical or has_id_name or has_code_values(table, column)):
        numbers, not_numbers = parse_numbers(table, column)
        if not not_numbers.any():
            return numbers
        non_numeric = labels[not_numbers].unique()
        if len(non_numeric) < level_count / 10:
            read_numbers(table, column)  # Raises for the first invalid cell.
        if len(non_numeric) < level_count:
            table.add_note(f"{column!r} is not read as numbers, since it holds {non_numeric[0]!r}")
    is_free_text = level_count >= 8 or labels.categories.str.contains("@").any()
    is_id = has_id_name and level_count > non_null_count / 2
    if level_count > MAX_CATEGORIES or is_id or (level_count == non_null_count and is_free_text):
        return f"ids, free text, or over {MAX_CATEGORIES} categories"
    return labels


def _adjust_windows(
    table: Table, declared: pd.DataFrame, visits: pd.DataFrame, span: pd.Series
) -> pd.DataFrame:
    """Widen the windows to their customers' visits, clip them to `span`, and drop empty ones."""
    visit_range = visits.groupby("customer")["time"].agg(["min", "max"]).reindex(declared.index)
    start, end = declared["start"].fillna(span["start"]), declared["end"].fillna(span["end"])
    is_early, is_late = visit_range["min"] < start, visit_range["max"] >= end
    note = "Customers who visit outside their start and end, which are widened to those days"
    table.add_note(note, (is_early | is_late).sum())
    start = start.mask(is_early, floor_to_midnight(visit_range["min"]))
    end = end.mask(is_late, floor_to_midnight(visit_range["max"], 1))
    windows = {"start": start.clip(lower=span["start"]), "end": end.clip(upper=span["end"])}
    return pd.DataFrame(windows).astype(declared.dtypes)[windows["start"] < windows["end"]]


def find_times_outside_windows(windows: pd.DataFrame, times: pd.Series) -> Flags:
    counts = (windows[edge].sort_values().searchsorted(times, "right") for edge in ("start", "end"))
    return np.asarray(np.equal(*counts))


class Demographics(NamedTuple):
    """Centred columns; ``centre + unit × value`` is the original number or indicator."""

    values: pd.DataFrame
    centre: pd.Series
    unit: pd.Series


def encode_demographics(demographics: pd.DataFrame) -> Demographics:
    """Standardize numbers, and dummy-code categories against their most frequent level.

    A missing value is imputed with the mean, and has an indicator column.
    """
    columns: dict[str, pd.Series] = {}
    units: dict[str, float] = {}
    for name, values in demographics.items():
        if pd.api.types.is_numeric_dtype(values):
            columns[str(name)], units[str(name)] = values.astype(float), values.std()
        else:
            columns |= _build_indicators(str(name), values)
        columns[f"{name} missing"] = values.isna().astype(float)

    distinct: dict[bytes, str] = {}
    for name, values in columns.items():
        if values.nunique() > 1:
            distinct.setdefault(values.to_numpy().tobytes(), name)
    table = pd.DataFrame({name: columns[name] for name in distinct.values()}, demographics.index)
    unit = pd.Series(units, dtype=float).reindex(table.columns, fill_value=1.0)
    return Demographics(((table - table.mean()) / unit).fillna(0.0), table.mean(), unit)


def _build_indicators(name: str, values: pd.Series) -> dict[str, pd.Series]:
    levels = values.value_counts().sort_index().sort_values(ascending=False, kind="stable").index
    groups = {f"{name}={level}": [level] for level in levels[1:MAX_LEVELS]}
    groups[f"{name} (rarer levels)"] = list(levels[MAX_LEVELS:])
    return {
        label: values.isin(members).astype(float).where(values.notna())
        for label, members in groups.items()
    }
