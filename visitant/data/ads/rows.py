"""Conversion and validation of the rows of one partition of an ad log."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

import numpy as np
import pandas as pd

from visitant.data.ads.events import Events, read_events
from visitant.data.ads.labels import read_raw_labels
from visitant.data.ads.statistics import LogStatistics
from visitant.data.ids import (
    COLUMN_HINTS,
    build_missing_ids,
    is_anonymous_word,
    mask_placeholders,
    read_person_ids,
)
from visitant.data.selection import outliers
from visitant.data.selection.exclusions import EXCLUDED, find_similar_ids, mark_rows
from visitant.data.selection.exports import prepare_export
from visitant.data.selection.operands import Operands
from visitant.data.selection.where import RowFilter
from visitant.io.columns.cells import read_flags, read_ids, read_numbers
from visitant.io.columns.times import floor_to_midnight, parse_times, read_times
from visitant.io.names import Roles
from visitant.io.table import Chunk, ReadRequest, Table, TimeSettings
from visitant.numerics.arrays import Flags, Floats, Integers
from visitant.partitions.table import (
    InvalidRows,
    InvalidRowsError,
    PartitionSummary,
    PartitionTable,
)

_EVENT_ROLES = ("event", "click", "conversion")
_VALUE_ROLES = ("channel", "creative", "size_ratio", "cost", "value", "weight")
ADS = Roles(
    "ads",
    ("time", "user"),
    (*_EVENT_ROLES, *_VALUE_ROLES, "tentative", "visit", "order", "date"),
    additive=("cost", "value"),
    structural=(*_EVENT_ROLES, "weight"),
    hints=COLUMN_HINTS,
)


class PartitionTotals(NamedTuple):
    """The totals of a nonempty partition, from which the whole log is assembled."""

    counts: dict[str, int]
    total_weight: float
    id_range: list[str]  # the first and last
    label_counts: dict[str, pd.DataFrame]
    anonymous_conversions: pd.DataFrame


class ConvertedRows(NamedTuple):
    """A partition's rows, unsorted and with raw labels."""

    rows: pd.DataFrame
    touches: Integers
    anonymous_touches: pd.DataFrame
    conversions: pd.DataFrame
    users: pd.DataFrame
    totals: PartitionTotals


class PassResult(NamedTuple):
    """The result of one pass over a partition.

    `times` has the first and last time, before ``end`` and the run-in apply. `similar_ids` equal or
    resemble an excluded id, and `removed_users` are those whom ``where`` removes.
    """

    summary: PartitionSummary
    times: list[pd.Timestamp]
    similar_ids: pd.Index
    removed_users: pd.Index
    statistics: LogStatistics | None = None
    converted: ConvertedRows | None = None


@dataclass(frozen=True)
class RowReader:
    """The options of `read_ads`, followed by the fields that `run_passes` derives."""

    source: str
    request: ReadRequest
    time_settings: TimeSettings
    sample: pd.DataFrame
    where: str | None
    excluded: pd.Index
    events: Mapping[str, str]
    anonymous_ids: Collection[str]
    end: pd.Timestamp | None
    placeholders: Collection[str] = ()
    bots: Collection[str] = ()
    period: tuple[int, int] | None = None
    run_in_end: pd.Timestamp | None = None
    repeated_orders: Integers = field(default_factory=lambda: np.zeros(0, np.int64))
    date_flag: str | None = None

    def read_partition(
        self, chunks: Sequence[Chunk], statistics_only: bool = False
    ) -> PassResult | InvalidRows:
        """Read one partition. Invalid rows are returned, since another partition's may be first."""
        table = PartitionTable(self.source, chunks, self.request)
        table.sample, table.time_settings = self.sample.copy(), self.time_settings
        try:
            return self._read_table(table, statistics_only)
        except InvalidRowsError as error:
            return cast(InvalidRows, error.args[0])

    def _read_table(self, table: PartitionTable, statistics_only: bool) -> PassResult:
        prepare_export(table)
        ids = self._apply_filters(table)
        if column := table.roles.get("tentative"):
            table.drop_rows(read_flags(table, column) == 1, "a tentative cookie")
        if not len(table) or not len(rows := self._read_rows(table)):
            return PassResult(table.build_partition_summary(), [], *ids)
        times, statistics, converted = [rows["time"].min(), rows["time"].max()], None, None
        if self.end is not None:
            is_late = rows["time"] >= self.end + pd.Timedelta(seconds=1)
            rows = _drop_rows(table, rows, is_late, "after the end of the log")
        if len(rows):
            rows = rows.assign(**read_events(table, self.events)._asdict())
            statistics = LogStatistics.from_rows(rows, _read_orders(table, rows))
            if not statistics_only and len(rows := self._apply_corrections(table, rows)):
                converted = _convert_rows(table, rows)
                times.append(rows["time"].max())
        return PassResult(table.build_partition_summary(), times, *ids, statistics, converted)

    def _apply_filters(self, table: Table) -> tuple[pd.Index, pd.Index]:
        """Apply ``exclude`` and ``where``; return `PassResult.similar_ids` and `removed_users`."""
        similar_ids = removed = pd.Index([], "str")
        column = table.roles["user"]
        if len(self.excluded):
            users = Operands(table).get_ids(column)
            similar_ids = find_similar_ids(self.excluded, users.categories)
            table.drop_rows(mark_rows(users, self.excluded), EXCLUDED)
        if self.where and len(table):
            operands, row_filter = Operands(table), RowFilter(self.where, table)
            users = operands.get_ids(column)
            removed = row_filter.apply_condition(operands).find_removed_ids(users)
            removed = removed.union(row_filter.reject_ids(column, removed[:0]))
        return similar_ids, removed

    def _read_rows(self, table: Table) -> pd.DataFrame:
        """Return the ``user``, ``time`` and time flags of the rows that are not outliers."""
        column, time_column = table.roles["user"], table.roles["time"]
        user = read_person_ids(table, column, self.anonymous_ids)
        user = mask_placeholders(table, column, user, self.placeholders, "0")
        time = read_times(table, time_column, unit="us")
        parsed = parse_times(table, time_column)
        flags = {name: parsed[name].to_numpy() for name in ("is_date", "is_midnight")}
        rows = pd.DataFrame({"user": user, "time": time, **flags}, copy=False)
        if self.bots:
            rows = _drop_rows(table, rows, mark_rows(user, self.bots), outliers.BOT)
        if self.period:
            is_outlier = outliers.mark_outside_period(rows["time"], self.period)
            rows = _drop_rows(table, rows, is_outlier, outliers.OUTLIER_TIME)
        return rows

    def _apply_corrections(self, table: PartitionTable, rows: pd.DataFrame) -> pd.DataFrame:
        if self.run_in_end is not None:
            codes, is_early = rows["user"].array.codes, (rows["time"] < self.run_in_end).to_numpy()
            is_early_user = np.isin(codes, codes[is_early & (codes >= 0)])
            rows = _drop_rows(table, rows, is_early | is_early_user, "first seen during the run-in")
        if len(self.repeated_orders):
            repeats = np.isin(table.get_row_keys(), self.repeated_orders)
            note = "Touches whose conversion repeats an order id, kept as touches only"
            table.add_note(note, (repeats & rows["touch"]).sum())
            rows = rows.assign(conversion=rows["conversion"] & ~repeats)
            reason = "a conversion that repeats an order id"
            rows = _drop_rows(table, rows, repeats & ~rows["touch"], reason)
        if self.date_flag:
            is_date_only = rows[self.date_flag] & ~rows["touch"]
            note = "Conversions with a date and no time, placed at the end of that day"
            table.add_note(note, is_date_only.sum())
            settings = self.time_settings
            zone = settings.timezone if self.date_flag == "is_date" else settings.naive_zone
            ends = floor_to_midnight(rows["time"][is_date_only].dt.tz_convert(zone), 1)
            ends = (ends - pd.Timedelta(seconds=1)).dt.tz_convert(settings.timezone)
            rows = rows.assign(time=rows["time"].mask(is_date_only, ends.clip(upper=self.end)))
        return rows


def _drop_rows(table: Table, rows: pd.DataFrame, is_dropped: Any, reason: str) -> pd.DataFrame:
    table.drop_rows(is_dropped, reason)
    return rows[~np.asarray(is_dropped)] if np.any(is_dropped) else rows


def _read_orders(table: PartitionTable, rows: pd.DataFrame) -> pd.DataFrame:
    """Return the order id, user, time, value and row key of the conversions with an order id."""
    if "order" not in table.roles:
        return pd.DataFrame(columns=["order", "user", "time", "value", "key"])
    ids = read_ids(table, table.roles["order"], ["0"])
    has_order = rows["conversion"].to_numpy() & (ids.codes >= 0)
    has_order &= ~mark_rows(ids, ids.categories[is_anonymous_word(ids.categories)])
    column, key = table.roles.get("value"), table.get_row_keys()[has_order]
    value = read_numbers(table, column)[has_order] if column else np.nan
    orders = rows.loc[has_order, ["user", "time"]].astype({"user": "str"}).reset_index(drop=True)
    return orders.assign(order=ids[has_order].astype("str"), value=value, key=key)


def _convert_rows(table: Table, rows: pd.DataFrame) -> ConvertedRows:
    events = Events(*(rows[kind].to_numpy() for kind in Events._fields))
    user = _drop_unused_categories(rows["user"].array)
    rows = rows[["user", "time"]].assign(user=user)
    weight, user_weight = _read_weights(table, user)
    column = table.roles.get("visit")
    visit = read_ids(table, column) if column else build_missing_ids(len(rows))

    def select_rows(rows: pd.DataFrame, mask: Flags) -> pd.DataFrame:
        return rows[mask].assign(weight=weight[mask], visit=visit[mask].astype("str"))

    conversions = select_rows(rows, events.conversion)
    if "value" in table.roles:
        values = _read_amounts(table, "value", events.conversion, "taken as 0")
        conversions["value"] = np.nan_to_num(values[events.conversion])
    anonymous = conversions["user"].isna()
    identified = conversions[~anonymous]
    seconds = identified.assign(time=identified["time"].dt.as_unit("s"))
    note = "Conversions at the same second as another of that user's, each counted"
    table.add_note(note, seconds.duplicated(["user", "time"]).sum())

    raw_labels = read_raw_labels(table, events.touch)
    labels = {role: item.cells for role, item in raw_labels.items()}
    rows = rows.assign(click=events.click, **labels, **_read_sizes_and_costs(table, events.touch))
    for column in table.unused_columns:
        if column not in (*rows.columns, "visit", "weight"):
            table.mark_unused(column, "kept to split credit by")
            rows[column] = table.frame[column]
    is_anonymous_touch = events.touch & (user.codes < 0)
    table.add_note("Touches with no user, which count only as spend", is_anonymous_touch.sum())
    touches = np.flatnonzero(events.touch & ~is_anonymous_touch)
    clicks = int(events.click[touches].sum())
    counts = {
        "users": len(user_weight),
        "impressions": len(touches) - clicks,
        "clicks": clicks,
        "conversions": len(conversions),
        "anonymous conversions": int(anonymous.sum()),
        "converters": int(identified["user"].nunique()),
    }
    totals = PartitionTotals(
        counts,
        float(user_weight.sum()),
        [*user.categories[:1], *user.categories[1:][-1:]],
        {role: item.counts for role, item in raw_labels.items()},
        conversions[anonymous].assign(user=-1),
    )
    users = pd.DataFrame({"weight": user_weight}, user.categories.rename("user"))
    anonymous_touches = select_rows(rows, is_anonymous_touch)
    return ConvertedRows(rows, touches, anonymous_touches, identified, users, totals)


def _read_sizes_and_costs(table: Table, touch: Flags) -> dict[str, Any]:
    columns: dict[str, Any] = {"size_ratio": 1.0}
    if column := table.roles.get("size_ratio"):
        size = read_numbers(table, column)
        remedy = "Give the ad's area over that of the usual ad of its type, or leave it blank."
        table.validate_rows(touch & (size <= 0), column, "is not a positive ratio", remedy)
        table.add_note("Touches with no size ratio, taken as 1", (touch & np.isnan(size)).sum())
        columns["size_ratio"] = np.nan_to_num(size, nan=1.0)
    if "cost" in table.roles:
        columns["cost"] = _read_amounts(table, "cost", touch, "taken as unknown")
    return columns


def _drop_unused_categories(labels: pd.Categorical) -> pd.Categorical:
    """As `remove_unused_categories`, without its sort of all rows."""
    used = np.zeros(len(labels.categories) + 1, bool)
    used[labels.codes] = True
    return labels if used[:-1].all() else labels.set_categories(labels.categories[used[:-1]])


def _read_amounts(table: Table, role: str, rows: Flags, blank_meaning: str) -> Floats:
    column = table.roles[role]
    amounts = read_numbers(table, column)
    remedy = "Drop refunds and rebates with where=."
    table.validate_rows(rows & (amounts < 0), column, f"is a negative {role}", remedy)
    table.add_note(f"Blanks in {column!r}, {blank_meaning}", (rows & np.isnan(amounts)).sum())
    kind = "conversions" if role == "value" else "touches"
    note = f"Amounts in {column!r} ignored on rows that are not {kind}"
    table.add_note(note, (~rows & (amounts > 0)).sum())
    return amounts


def _read_weights(table: Table, user: pd.Categorical) -> tuple[Floats, Floats]:
    """Return each row's and each user's weight. One row of a user suffices to give it."""
    user_weight = np.ones(len(user.categories) + 1)
    if "weight" not in table.roles:
        return np.broadcast_to(1.0, len(user)), user_weight[:-1]
    column, is_identified = table.roles["weight"], user.codes >= 0
    values = read_numbers(table, column)
    remedy = "Give each user one weight: the number of people whom that user represents."
    table.validate_rows(values <= 0, column, "is not a positive weight", remedy)
    non_null_rows = np.flatnonzero(~np.isnan(values))[::-1]
    user_weight[:] = np.nan
    user_weight[user.codes[non_null_rows]] = values[non_null_rows]
    weight = np.where(is_identified, user_weight[user.codes], values)
    table.validate_rows(np.isnan(weight), column, "leaves its row with no weight", remedy)
    differs = np.abs(weight - values) > 0
    table.validate_rows(differs, column, "is not that user's first weight", remedy)
    return weight, user_weight[:-1]
