"""Passes over an ad log's partitions, and assembly of their results into an `AdLog`.

A pass is repeated when log-wide statistics change the reader.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial, reduce
from itertools import pairwise
from operator import add
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from visitant.data.ads.labels import ROLES, LabelMapping
from visitant.data.ads.log import (
    AdLog,
    PartitionedLog,
    PartitionOffset,
    assign_users,
    concatenate_logs,
    sort_events,
)
from visitant.data.ads.rows import PartitionTotals, PassResult, RowReader
from visitant.data.ads.statistics import LogStatistics
from visitant.data.selection.exclusions import add_id_variants, describe_exclusions
from visitant.errors import InputError
from visitant.io.limits import MAX_YEARS, check_limit
from visitant.io.names import format_names
from visitant.io.summary import ReadSummary, TableSummary
from visitant.io.table import Chunk, Table
from visitant.numerics.arrays import is_in
from visitant.partitions.collection import Partitions, StoredPartitions
from visitant.partitions.table import InvalidRows, PartitionSummary, raise_first_error

type PassResults = Partitions[PassResult | InvalidRows]
# Returns new values for fields of the reader. None leaves its field unchanged.
type Step = Callable[[RowReader, PassSummary, LogStatistics], dict[str, Any]]

_OUTLIER_STEPS: list[Step] = [
    lambda _, __, statistics: {"placeholders": statistics.ids["row"].find_placeholders() or None},
    lambda _, __, statistics: {"bots": statistics.find_bots() or None},
    lambda reader, _, statistics: {"period": statistics.find_period(reader.end is not None)},
]


class PassSummary(NamedTuple):
    """The merged `PassResult`s, without rows. `totals` is keyed by nonempty partition's index."""

    summary: PartitionSummary
    times: list[pd.Timestamp]
    totals: dict[int, PartitionTotals]
    statistics: LogStatistics | None
    similar_ids: pd.Index
    removed_users: pd.Index

    @classmethod
    def from_results(cls, results: PassResults) -> Self:
        """Merge `results`, or raise for the table's first invalid row."""
        headers = list(results.map(_strip_rows))
        raise_first_error([item for item in headers if isinstance(item, InvalidRows)])
        summaries, times, similar_ids, removed, statistics, totals = zip(*headers, strict=True)
        return cls(
            reduce(add, summaries),
            [time for pair in times for time in pair],
            {index: item for index, item in enumerate(totals) if item},
            LogStatistics.from_partitions([*filter(None, statistics)]) if any(statistics) else None,
            reduce(pd.Index.union, similar_ids),
            reduce(pd.Index.union, removed),
        )


def assemble_log(results: PassResults, sample: Table, reader: RowReader, notes: list[str]) -> AdLog:
    """Build the log. `sample` is a sample of the table, and `notes` apply to all partitions."""
    merged = PassSummary.from_results(results)
    totals = list(merged.totals.values())
    _validate_users(sample, merged.summary.table, totals)
    start, last = min(merged.times).as_unit("s"), max(merged.times)
    end = (reader.end or last + pd.Timedelta(microseconds=999_999)).as_unit("s")
    remedy = (
        f"The column {sample.roles['time']!r} runs from {start:%Y-%m-%d} to {last:%Y-%m-%d}. "
        "Correct any outlier, or choose a period with where= and end=."
    )
    check_limit(end.year - start.year, MAX_YEARS, f"years are in {sample.source}", remedy)
    labels = {r: LabelMapping.from_counts([t.label_counts[r] for t in totals]) for r in ROLES}

    facts: dict[str, int | str] = {k: sum(t.counts[k] for t in totals) for k in totals[0].counts}
    facts["period"] = f"{start:%Y-%m-%d} to {end:%Y-%m-%d} ({start.tz})"
    notes = [*merged.summary.format_notes(), *notes]
    for role, mapping in labels.items():
        facts[f"{role}s"] = f"{len(mapping.names):,} ({format_names(mapping.names, 6)})"
        notes += mapping.notes
    if "weight" in sample.roles:
        facts["people, by weight"] = round(sum(item.total_weight for item in totals))
    tables = (merged.summary.table,)
    summary = ReadSummary("Ad log", tuple(facts.items()), tables, tuple(dict.fromkeys(notes)))

    anonymous = pd.concat([item.anonymous_conversions for item in totals])
    logs = results.group_by_indices([index] for index in merged.totals).map_lazily(
        partial(_build_partition, labels=labels, period=(start, end), summary=summary),
        _compute_offsets(totals, len(anonymous)),
        [anonymous, *[anonymous.iloc[:0]] * (len(totals) - 1)],
    )
    # A partition with no touch is merged into its neighbour.
    nonempty = np.flatnonzero([t.counts["impressions"] + t.counts["clicks"] for t in totals])
    groups = (group.tolist() for group in np.split(np.arange(len(totals)), nonempty[1:]))
    partitions = logs.group_by_indices(groups).map_and_persist(concatenate_logs)
    excluded = merged.removed_users.union(reader.excluded).union(pd.Index(reader.bots, "str"))
    if isinstance(partitions, StoredPartitions):
        return PartitionedLog(partitions, start, end, summary, excluded)
    return replace(next(partitions.map(AdLog.load_in_memory)), excluded_users=excluded)


def _strip_rows(result: PassResult | InvalidRows) -> Any:
    if isinstance(result, InvalidRows):
        return result
    return *result[:-1], result.converted and result.converted.totals


def _validate_users(sample: Table, summary: TableSummary, totals: list[PartitionTotals]) -> None:
    location, column = sample.location, sample.roles["user"]
    if not totals:
        reasons = "; ".join(f"{count:,} {reason}" for reason, count in summary.dropped_rows)
        raise InputError(
            f"{location} has no rows to read{f' (left out: {reasons})' if reasons else ''}. "
            "It needs a row for each impression, click or conversion."
        )
    if not (ids := [user for item in totals for user in item.id_range]):
        raise InputError(
            f"{location} has no identified row: {column!r} is blank or anonymous in every row. "
            "Check that this is the column of user ids."
        )
    if any(earlier >= later for earlier, later in pairwise(ids)):
        raise InputError(
            f"{location} cannot be partitioned, since its files store {column!r} in types that "
            "sort differently. Save it as text in each file, or pass partitions=1."
        )


def _compute_offsets(totals: list[PartitionTotals], anonymous_count: int) -> list[PartitionOffset]:
    """The anonymous conversions sort first in a log, so all are in the first partition."""
    counts = pd.DataFrame([item.counts for item in totals]).cumsum().iloc[:-1]
    conversions = anonymous_count + counts["conversions"] - counts["anonymous conversions"]
    return [PartitionOffset(), *map(PartitionOffset, counts["users"], conversions, strict=True)]


def _build_partition(
    results: Iterable[Any],
    offset: PartitionOffset,
    anonymous: pd.DataFrame,
    labels: dict[str, LabelMapping],
    period: tuple[pd.Timestamp, pd.Timestamp],
    summary: ReadSummary,
) -> AdLog:
    """Build the log of one `PassResult`, with the `anonymous` conversions prepended."""
    (result,) = results
    rows, touches, anonymous_touches, conversions, users, _ = result.converted

    def apply_labels(rows: pd.DataFrame) -> pd.DataFrame:
        return rows.assign(**{role: labels[role].map_labels(rows[role].array) for role in ROLES})

    owners = np.append(np.full(len(anonymous), -1), conversions["user"].array.codes)
    conversions = pd.concat([anonymous, conversions.assign(user=-1)])
    return AdLog(
        sort_events(apply_labels(rows), touches, offset.user_count),
        sort_events(assign_users(conversions, owners, users.index), None, offset.user_count),
        users,
        sort_events(apply_labels(anonymous_touches)),
        *period,
        summary,
        offset,
    )


def run_passes(
    tables: Partitions[Sequence[Chunk]], reader: RowReader, run_in_days: float, keep_outliers: bool
) -> tuple[RowReader, PassResults, list[str]]:
    """Return the final reader, its results, and log-wide notes. A clean log takes one pass."""
    notes: list[str] = []

    def resolve_exclusions(reader: RowReader, summary: PassSummary, _: object) -> dict[str, Any]:
        excluded = add_id_variants(reader.excluded, summary.similar_ids)
        if len(excluded):
            match_count = is_in(excluded, summary.similar_ids).sum()
            notes.append(describe_exclusions(len(reader.excluded), match_count))
        return {"excluded": excluded if len(excluded) > len(reader.excluded) else None}

    def resolve_corrections(
        reader: RowReader, summary: PassSummary, statistics: LogStatistics
    ) -> dict[str, Any]:
        """Date-only conversions, the run-in and repeated orders are independent: one pass."""
        changes: dict[str, Any] = {"date_flag": statistics.choose_date_flag()}
        if run_in_days:
            changes["run_in_end"] = min(summary.times) + pd.Timedelta(days=run_in_days)
        if not statistics.has_order_ids:
            notes.append("Many users share the values of the order column, so it marks no repeats")
            mapping = {**reader.request.mapping, "ads.order": ""}
            return changes | {"request": replace(reader.request, mapping=mapping)}
        keys, count = statistics.find_repeated_orders()
        if count:
            notes.append(f"Repeats of an order with another value, which is ignored: {count:,}")
        return changes | {"repeated_orders": keys if len(keys) else None}

    results = None if run_in_days else tables.map_and_persist(reader.read_partition)
    summary = None if results is None else PassSummary.from_results(results)
    for step in (resolve_exclusions, *_OUTLIER_STEPS * (not keep_outliers), resolve_corrections):
        read_statistics = partial(reader.read_partition, statistics_only=True)
        summary = summary or PassSummary.from_results(tables.map_lazily(read_statistics))
        values = step(reader, summary, summary.statistics) if summary.statistics else {}
        if changes := {name: value for name, value in values.items() if value is not None}:
            reader, results, summary = replace(reader, **changes), None, None
    return reader, results or tables.map_and_persist(reader.read_partition), notes
