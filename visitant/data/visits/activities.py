"""Each visit's activities, from wide columns or line items, and its remaining items."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse

from visitant.data.visits.log import ActivityKind
from visitant.data.visits.rows import VisitRows
from visitant.errors import InputError
from visitant.io.columns.cells import (
    format_ids,
    parse_flags,
    read_flags,
    read_ids,
    read_labels,
    read_numbers,
)
from visitant.io.limits import MAX_ACTIVITIES, check_limit
from visitant.io.names import find_name, require_name
from visitant.numerics.arrays import Integers

# Above this share of 0 and 1, a column is a flag and its other cells are errors.
_MIN_FLAG_SHARE = 0.9


@dataclass(frozen=True)
class ActivitySelection:
    """The activities to read. With `from_fit`, names are kept verbatim and need not occur."""

    binary: Sequence[str] | None
    numeric: Mapping[str, ActivityKind]
    max_count: int = MAX_ACTIVITIES
    from_fit: bool = False


@dataclass(frozen=True)
class Activities:
    """Visits × activities `values`, each activity's kind, and the visits × items incidence."""

    values: pd.DataFrame
    kinds: dict[str, ActivityKind]
    items: sparse.csr_array
    item_names: pd.Index


def read_activities(rows: VisitRows, selection: ActivitySelection) -> Activities:
    """Read the binary activities, followed by the counts and amounts."""
    table = rows.table
    numeric, kinds = {}, {}
    binary_columns = () if "activity" in table.roles else selection.binary or ()
    table.require_columns([*selection.numeric, *binary_columns])
    for requested, kind in selection.numeric.items():
        column = table.resolve_column(requested)
        name = requested if selection.from_fit else column
        numeric[name], kinds[name] = _sum_by_visit(rows, column, kind), kind
    if "activity" in table.roles:
        binary, items, item_names = _read_line_items(rows, selection)
    else:
        binary = _read_wide_activities(rows, selection)
        items, item_names = sparse.csr_array((len(rows.visits), 0), dtype=np.int8), pd.Index([])
    if column := table.roles.get("item", ""):
        items, item_names = _build_incidence(rows, column, read_ids(table, column))
    check_activity_count(len(binary) + len(numeric))
    if duplicates := binary.keys() & numeric.keys():
        raise InputError(f"{min(duplicates)!r} names both a 0/1 activity and a count or an amount.")
    values = pd.DataFrame(binary | numeric, index=rows.visits.index)
    kinds = {name: kinds.get(name, "binary") for name in values}
    return Activities(values, kinds, items, item_names.astype("str").rename("item"))


def check_activity_count(count: int) -> None:
    remedy = "Choose some with activities= or max_activities=."
    check_limit(count, MAX_ACTIVITIES, "activities would be read", remedy)


def _sum_by_visit(rows: VisitRows, column: str, kind: ActivityKind) -> NDArray[np.number]:
    rows.table.require_in_all_files(column)
    values = read_numbers(rows.table, column)
    rows.table.add_note(f"Blank cells of {column!r}, read as 0", np.isnan(values).sum())
    values = np.nan_to_num(values)
    if kind == "count":
        is_invalid = (values < 0) | (values % 1 != 0) | (values > 1e12)
        remedy = "Drop such rows with where=, or name the column in amounts=."
        rows.table.validate_rows(is_invalid, column, "is not a count (0, 1, 2, ...)", remedy)
    totals = np.bincount(rows.visit_of_row, values, len(rows.visits))
    return totals.astype(np.int64) if kind == "count" else totals


def _read_wide_activities(rows: VisitRows, selection: ActivitySelection) -> dict[str, Integers]:
    table = rows.table
    names = _find_flag_columns(rows) if selection.binary is None else selection.binary
    check_activity_count(len(names))
    remedy = "Correct it, name the column in counts= or amounts=, or choose with activities=."
    flags, blank_count = dict[str, Integers](), 0
    is_explicit = selection.binary and not selection.from_fit
    for requested in names:
        if is_explicit and find_name(requested, selection.numeric, "counts="):
            continue
        column = table.resolve_column(requested)
        table.require_in_all_files(column)
        values = read_flags(table, column, remedy)
        blank_count += int(np.isnan(values).sum())
        indicator = np.zeros(len(rows.visits), dtype=np.int8)
        indicator[rows.visit_of_row[values == 1]] = 1
        flags[requested if selection.from_fit else column] = indicator
    table.add_note("Blank activity cells, read as 0", blank_count)
    merged_count = len(table) - len(rows.visits)
    table.add_note("Rows merged into an earlier one with their visit id", merged_count)
    return flags


def _find_flag_columns(rows: VisitRows) -> list[str]:
    """Return the unused columns that contain flags, apart from a few invalid cells."""
    table, columns = rows.table, []
    for column in table.unused_columns:
        values, is_invalid = parse_flags(table, column)
        flags, invalid_count = values[~np.isnan(values)], int(is_invalid.sum())
        has_flags = len(flags) >= _MIN_FLAG_SHARE * (len(flags) + invalid_count)
        if not len(flags) + invalid_count:
            table.mark_unused(column, "empty")
        elif column in table.filter_columns and (invalid_count or flags.min() == flags.max()):
            continue  # A column that a filter such as `is_bot = 0` made constant is no activity.
        elif has_flags or (invalid_count == 1 and len(flags) >= 3):
            columns.append(column)
        else:
            table.mark_unused(column, "not 0/1, and not in counts=, amounts= or traits=")
    return columns


def _read_line_items(
    rows: VisitRows, selection: ActivitySelection
) -> tuple[dict[str, Integers], sparse.csr_array, pd.Index]:
    table, column = rows.table, rows.table.roles["activity"]
    incidence, labels = _build_incidence(rows, column, read_labels(table, column))
    if selection.binary is None:
        frequency_order = np.argsort(-incidence.sum(axis=0), kind="stable")
        names = matches = labels[frequency_order[: selection.max_count]].tolist()
        if len(names) < len(labels):
            remainder = "not used" if "item" in table.roles else "items"
            table.add_note(
                f"The {len(names)} commonest of the {len(labels):,} values of {column!r} are "
                f"activities, and the rest are {remainder}"
            )
    elif selection.from_fit:
        names = list(selection.binary)
        matches = [find_name(name, labels, table.location) for name in names]
    else:
        requested = format_ids(selection.binary)
        names = matches = [require_name(n, labels, table.location, "activity") for n in requested]
    check_activity_count(len(names))
    indices = labels.get_indexer(matches)
    dense = np.zeros((len(names), len(rows.visits)), dtype=np.int8)
    dense[indices >= 0] = incidence[:, indices[indices >= 0]].toarray().T
    item_indices = np.setdiff1d(np.arange(len(labels)), indices)
    return dict(zip(names, dense, strict=True)), incidence[:, item_indices], labels[item_indices]


def _build_incidence(
    rows: VisitRows, column: str, labels: pd.Categorical
) -> tuple[sparse.csr_array, pd.Index]:
    """Return the visits × `labels` incidence matrix, and the labels."""
    has_label = labels.codes >= 0
    rows.table.add_note(f"Rows with a blank {column!r}, kept for their visit", (~has_label).sum())
    coordinates = rows.visit_of_row[has_label], labels.codes[has_label]
    shape = len(rows.visits), len(labels.categories)
    incidence = sparse.csr_array((np.ones(has_label.sum(), dtype=bool), coordinates), shape=shape)
    return incidence.astype(np.int8), labels.categories
