"""Grouping of the rows of a visits table into visits."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from visitant.data.ids import mask_placeholders, read_person_ids
from visitant.data.selection import outliers
from visitant.io.columns.cells import read_ids, read_labels
from visitant.io.columns.times import parse_times, read_times
from visitant.io.limits import MAX_YEARS
from visitant.io.table import Table
from visitant.numerics.arrays import Flags, Integers
from visitant.numerics.time_axis import SECONDS_PER_DAY


@dataclass(frozen=True)
class VisitRows:
    """A table, its visits in time order, and each row's index into them.

    `placeholders` are the customer ids that were detected to mean anonymous.
    """

    table: Table
    visits: pd.DataFrame
    visit_of_row: Integers
    placeholders: Sequence[str] = ()

    def drop_visits(self, is_dropped: Flags, reason: str) -> "VisitRows":
        """Return the remaining visits, and drop the rows of the others from the table."""
        if not is_dropped.any():
            return self
        rows = is_dropped[self.visit_of_row]
        self.table.drop_rows(rows, reason)
        new_index = np.cumsum(~is_dropped) - 1
        visit_of_row = new_index[self.visit_of_row[~rows]]
        return replace(self, visits=self.visits[~is_dropped], visit_of_row=visit_of_row)

    def select_first_values(self, values: pd.Categorical) -> tuple[pd.Categorical, Flags]:
        """Return each visit's first non-missing value, and a mask of the rows that differ."""
        present = np.flatnonzero(values.codes >= 0)
        first_row = np.full(len(self.visits), len(values))
        np.minimum.at(first_row, self.visit_of_row[present], present)
        codes = np.append(values.codes, -1)[first_row]
        differs = (values.codes >= 0) & (values.codes != codes[self.visit_of_row])
        return pd.Categorical.from_codes(codes, dtype=values.dtype), differs

    def count_visits(self, rows: Flags) -> int:
        """Count the visits that have at least one of `rows`."""
        return int(np.count_nonzero(np.bincount(self.visit_of_row[rows])))

    def read_visit_labels(self, column: str, ids: pd.Categorical | None = None) -> pd.Categorical:
        """Return each visit's first label in `column`, or its first of `ids`."""
        values = read_labels(self.table, column) if ids is None else ids
        first, differs = self.select_first_values(values)
        note = f"Visits with several values of {column!r}, which take the first"
        self.table.add_note(note, self.count_visits(differs))
        return first.remove_unused_categories()


def group_visits(table: Table, anonymous_ids: Collection[str], keep_outliers: bool) -> VisitRows:
    """Group rows by visit id into visits with a ``time``, ``customer`` and ``device``."""
    rows = _order_visits(table)
    visits, placeholders = rows.visits, list[str]()

    def read_identified_ids(column: str) -> tuple[pd.Categorical, list[str]]:
        ids = read_person_ids(table, column, anonymous_ids)
        if keep_outliers:
            return ids, []
        detected = outliers.IdCounts.from_ids(rows.select_first_values(ids)[0]).find_placeholders()
        return mask_placeholders(table, column, ids, detected, "0"), detected

    visits["customer"] = visits["device"] = pd.Series(index=visits.index, dtype="str")
    if column := table.roles.get("customer"):
        ids, placeholders = read_identified_ids(column)
        visits["customer"] = _resolve_customers(rows, ids).astype("str")
    if "visit" not in table.roles:
        _validate_one_row_per_visit(rows)
    if column := table.roles.get("device"):
        devices, _ = read_identified_ids(column)
        visits["device"] = rows.read_visit_labels(column, devices).astype("str")
    return VisitRows(table, visits[["time", "customer", "device"]], rows.visit_of_row, placeholders)


def drop_outliers(rows: VisitRows) -> tuple[VisitRows, list[str]]:
    """Drop the visits of bots and those at outlying times. Also return the bots' ids."""
    codes, ids = pd.factorize(rows.visits["customer"])
    bots = outliers.IdCounts.from_ids(pd.Categorical.from_codes(codes, ids)).find_bots()
    is_bot = rows.visits["customer"].isin(bots).to_numpy()
    rows = rows.drop_visits(is_bot, outliers.BOT)
    days = outliers.get_day_numbers(rows.visits["time"])
    period = outliers.find_period(outliers.count_by_day(days, codes[~is_bot]))
    is_outside = outliers.mark_outside_period(rows.visits["time"], period)
    return rows.drop_visits(is_outside, outliers.OUTLIER_TIME), bots


def _order_visits(table: Table) -> VisitRows:
    """Sort the visits by the earliest time of their rows, of which at least one needs a time."""
    column = table.roles["time"]
    is_blank = parse_times(table, column)["is_blank"].to_numpy()
    read_times(table, column, required=~is_blank)  # Report a footnote as a time, not as an id.
    visit_of_row, ids = _factorize_visit_ids(table)
    lacks_time = np.bincount(visit_of_row[~is_blank], minlength=len(ids)) == 0
    times = read_times(table, column, required=lacks_time[visit_of_row], unit="us")
    timestamps, latest = times.dt.tz_convert(None).to_numpy(), np.iinfo(np.int64).max
    earliest = np.full(len(ids), latest)
    np.minimum.at(earliest, visit_of_row, np.where(is_blank, latest, timestamps.view(np.int64)))
    earliest = earliest.view(timestamps.dtype)
    order = np.argsort(earliest, kind="stable")
    rank = np.empty_like(order)
    rank[order] = np.arange(len(order))
    time = pd.to_datetime(earliest[order].astype("M8[s]"), utc=True).tz_convert(times.dt.tz)
    visits = pd.DataFrame({"time": time}, ids[order].rename("visit"))
    rows = VisitRows(table, visits, rank[visit_of_row])
    count = rows.count_visits(timestamps - earliest[visit_of_row] >= np.timedelta64(1, "s"))
    table.add_note("Visits with several times, which take the earliest", count)
    table.add_note("Rows with a blank time, which take their visit's", is_blank.sum())
    return rows


def _factorize_visit_ids(table: Table) -> tuple[Integers, pd.Index]:
    """Return each row's visit index, and the visit ids in order of appearance."""
    column = table.roles.get("visit")
    if column is None:
        table.add_note("Each row is one visit, and its id is its number among the rows, from 1")
        return np.arange(len(table)), (table.frame.index + 1).astype("str")
    ids = read_ids(table, column)
    remedy = "Fill it in, or drop such rows with where=."
    table.validate_rows(ids.isna(), column, "is not a visit id", remedy)
    indices, codes = pd.factorize(ids.codes)
    return indices, ids.categories[codes]


def _resolve_customers(rows: VisitRows, ids: pd.Categorical) -> pd.Categorical:
    table = rows.table
    customers, differs = rows.select_first_values(ids)
    if differs.any():
        visit = rows.visit_of_row[differs.argmax()]
        visit_id, owner = rows.visits.index[visit], customers[visit]
        problem = f"is a second customer in visit {visit_id!r}, which belongs to {owner!r}"
        remedy = "A visit has one customer: correct the row, or give each visit a unique id."
        table.validate_rows(differs, table.roles["customer"], problem, remedy)
    is_partial = ids.isna() & ~customers.isna()[rows.visit_of_row]
    note = "Visits that name their customer on only some rows, taken as identified"
    table.add_note(note, rows.count_visits(is_partial))
    return customers


def _validate_one_row_per_visit(rows: VisitRows) -> None:
    """Raise for line items with no visit id, which would inflate every visit rate."""
    visits, table = rows.visits, rows.table
    is_duplicate = (visits.duplicated(["time", "customer"]) & visits["customer"].notna()).to_numpy()
    if "activity" in table.roles:
        problem = "repeats for one customer, and no column says which lines make a visit"
        remedy = "Map that column with columns={'visit': NAME} (--column visit=NAME)."
        table.validate_rows(is_duplicate[rows.visit_of_row], table.roles["time"], problem, remedy)
    note = "Rows that repeat a customer and a time, kept as visits of their own"
    table.add_note(note, is_duplicate.sum())


def validate_span(rows: VisitRows) -> None:
    """Raise for the visit farthest from the median time if the log exceeds `MAX_YEARS`."""
    seconds = rows.visits["time"].dt.tz_convert(None).to_numpy().astype(np.int64)
    if (seconds[-1] - seconds[0]) / (365.25 * SECONDS_PER_DAY) > MAX_YEARS:
        distance = np.abs(seconds - np.median(seconds))
        is_farthest = (distance == distance.max())[rows.visit_of_row]
        problem = f"makes the log longer than the limit of {MAX_YEARS} years"
        remedy = "Correct it, or choose a period with where=."
        rows.table.validate_rows(is_farthest, rows.table.roles["time"], problem, remedy)
