"""The reader of visit logs: the visits, customers and marketing tables."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import pandas as pd

from visitant.data.ids import COLUMN_HINTS, validate_id_formats
from visitant.data.layouts.layout import ConversionOptions
from visitant.data.layouts.selection import select_layouts, suggest_layouts
from visitant.data.selection.exclusions import IdList, compute_digests, read_exclusions
from visitant.data.selection.exports import prepare_export
from visitant.data.selection.outliers import BOT
from visitant.data.visits.activities import (
    Activities,
    ActivitySelection,
    check_activity_count,
    read_activities,
)
from visitant.data.visits.covariates import (
    COVARIATES,
    build_empty_covariates,
    convert_covariates,
    select_log_covariates,
)
from visitant.data.visits.customers import (
    build_null_windows,
    find_times_outside_windows,
    read_customers,
)
from visitant.data.visits.filters import filter_tables, remove_customers
from visitant.data.visits.log import ActivityKind, VisitLayout, VisitLog
from visitant.data.visits.marketing import (
    WindowDays,
    build_empty_sends,
    read_sends,
    select_active_sends,
)
from visitant.data.visits.rows import VisitRows, drop_outliers, group_visits, validate_span
from visitant.errors import InputError
from visitant.io.columns.cells import format_ids
from visitant.io.columns.times import floor_to_midnight
from visitant.io.files.load import ConvertedSource, Source, load_table, unwrap_source
from visitant.io.files.sizes import check_sizes
from visitant.io.limits import (
    MAX_ACTIVITIES,
    estimate_fit_memory,
    format_gigabytes,
    release_arrow_memory,
)
from visitant.io.names import Roles, format_names, to_name_list, validate_mapping
from visitant.io.summary import ReadSummary
from visitant.io.table import Table, TimeSettings, validate_mapped_columns
from visitant.validation import validate_integer

VISITS = Roles(
    "visits",
    ("time", "customer"),
    ("visit", "device", "activity", "item", "date"),
    structural=("visit", "activity"),
    hints=COLUMN_HINTS,
    is_primary=True,
)
CUSTOMERS = Roles("customers", ("customer",), ("start", "end"), hints=COLUMN_HINTS)
MARKETING = Roles(
    "marketing",
    VISITS.required,
    ("action", "end", "date"),
    structural=("action",),
    hints=COLUMN_HINTS,
)


def read_visits(
    visits: Source,
    *,
    customers: Source | None = None,
    marketing: Source | None = None,
    covariates: Source | None = None,
    layout: str | Sequence[str] | None = None,
    columns: Mapping[str, str] | None = None,
    where: str | None = None,
    exclude: IdList | None = None,
    keep_outliers: bool = False,
    activities: Sequence[str] | None = None,
    counts: Sequence[str] = (),
    amounts: Sequence[str] = (),
    traits: Sequence[str] = (),
    max_activities: int = 30,
    window_days: WindowDays = 7,
    anonymous_ids: Sequence[str | int] = (),
    timezone: str | None = None,
    source_timezone: str | None = None,
    date_format: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
) -> VisitLog:
    """Read and validate a visit log. Its ``summary()`` accounts for every row and column.

    Parameters
    ----------
    visits
        A pandas, Polars or Arrow frame, or the path or glob of CSV, TSV, JSON, Parquet or xlsx
        files, with ``time`` and ``customer``. It has a 0/1 column for each activity, or line items
        with ``visit`` and ``activity``.
    customers, marketing
        Tables in the same formats: ``customer`` with optional ``start``, ``end`` and demographics;
        and sends, with ``time``, ``customer`` and optional ``action`` and ``end``.
    covariates
        A table of time-varying covariates of the visit rate: ``time`` or ``date``, an optional
        ``customer``, and a numeric column for each. A value holds until the next row's.
    layout
        The vendor whose export is `visits`: ``shopify``, ``square``, ``woocommerce``, ``stripe``,
        ``ga4``, ``snowplow`` or ``segment``; or `marketing`: ``klaviyo`` or ``mailchimp``; or both.
    columns
        Role to column name: ``{"customer": "CustomerID"}`` for every table that has the column,
        ``{"marketing.time": "sent"}`` for one table, ``{"device": ""}`` to disable a role.
    where
        A SQL condition on the visits table. A customer whose rows all fail it, other than by their
        time, is dropped from every table.
    exclude
        Customers to drop from every table: a list of ids, or a file or frame of them.
    keep_outliers
        Keep times far outside the log's period, and ids with implausibly many visits.
    activities, max_activities
        The 0/1 columns, or the values of ``activity``, to model. By default every 0/1 column, or
        the `max_activities` values that occur in the most visits; other values are items.
    counts, amounts
        Numeric columns that are count or continuous activities, summed over a visit's rows.
    traits
        Categorical columns with one value for each visit, such as the store.
    window_days
        The duration of a send with no ``end``: a number, or a mapping by action that defaults to 7.
    anonymous_ids
        Ids that mean anonymous, in addition to blanks, ``NA``, ``NULL`` and ``?``.
    timezone, source_timezone
        The zone of the local calendar, and that of naive timestamps. Each defaults to the other.
    date_format
        A ``strptime`` format such as ``"%d/%m/%Y"``, for dates whose order is ambiguous.
    decimal
        The decimal mark, ``"."`` or ``","``, for ambiguous numbers such as ``1,234``.
    encoding
        The encoding of text files, such as ``"cp932"``, if not UTF-8, UTF-16 or Windows-1252.

    Raises
    ------
    InputError
        For invalid input, naming the table, row, column and remedy.

    Examples
    --------
    >>> times = ["2024-03-01 09:00", "2024-03-02 17:30"]
    >>> log = read_visits(pd.DataFrame({"time": times, "customer": ["007", ""], "shoes": [1, 0]}))
    >>> log.owners.tolist(), list(log.activities)
    ([0, -1], ['shoes'])
    """
    validate_integer(max_activities, "max_activities", 0, MAX_ACTIVITIES)
    numeric: dict[str, ActivityKind] = dict.fromkeys(to_name_list(counts), "count")
    if duplicates := numeric.keys() & to_name_list(amounts):
        raise InputError(f"{min(duplicates)!r} is in both counts= and amounts=. Choose one.")
    numeric |= dict.fromkeys(to_name_list(amounts), "amount")
    binary = None if activities is None else to_name_list(activities)
    check_activity_count(len(numeric.keys() | (binary or ())))

    mapping = validate_mapping(columns, (VISITS, CUSTOMERS, MARKETING, COVARIATES))
    trait_names = to_name_list(traits)
    roles = replace(VISITS, additive=tuple(numeric))
    sources = [(roles, visits), (CUSTOMERS, customers), (MARKETING, marketing)]
    sources.append((COVARIATES, covariates))
    # A trait named "device" contains device types, not device ids.
    overrides = {"device": ""} if "device" in map(str.lower, trait_names) else {}
    vendors = select_layouts(layout, ("visits", "marketing"))
    if "marketing" in vendors and marketing is None:
        raise InputError(
            f"The layout {vendors['marketing'].name!r} needs marketing= (--marketing)."
        )
    vendor_names = [vendor.name for vendor in vendors.values()]
    null_ids = format_ids(to_name_list(anonymous_ids))
    tables = _load_tables(sources, overrides | mapping, decimal, encoding, vendor_names, null_ids)
    validate_mapped_columns(mapping, tables.values())
    table = tables["visits"]
    if "visits" in vendors and "activity" not in table.roles:
        binary = binary or []  # A vendor's flags, such as `Captured`, are no activities.
    if len(table.zones) == 1:
        source_timezone = source_timezone or next(iter(table.zones))
    times = table.frame[table.roles["time"]]
    settings = TimeSettings.from_column(times, timezone, source_timezone, date_format)
    table.require_columns(trait_names)
    matched = {f"visits.{role}": name for role, name in table.roles.items() if role != "date"}
    visit_layout = VisitLayout(
        columns=overrides | mapping | matched,
        activities={},
        traits=[table.resolve_column(trait) for trait in trait_names],
        timezone=settings.timezone,
        source_timezone=settings.source_timezone,
        date_format=date_format,
        anonymous_ids=null_ids,
        window_days={},
        line_items="activity" in table.roles,
        encoding=encoding,
        vendors=vendor_names,
    )
    selection = ActivitySelection(binary, numeric, max_activities)
    excluded = read_exclusions(exclude, mapping, encoding)
    visit_layout, rows = _select_visits(tables, visit_layout, where, excluded, keep_outliers)
    if rows.visits["customer"].isna().all():
        raise InputError(
            f"{table.location} has no identified visit: {table.roles['customer']!r} is blank or "
            "anonymous in every row. Check that this is the column of customer ids."
        )
    log = _assemble_log(tables, visit_layout, rows, selection, window_days)
    del tables, table, times, rows
    release_arrow_memory()
    return log


def read_new_visits(
    source: Source,
    layout: VisitLayout,
    *,
    marketing: Source | None = None,
    where: str | None = None,
    decimal: str | None = None,
    exclude: IdList | None = None,
    keep_outliers: bool = True,
) -> VisitLog:
    """Read later visits with the `layout` of a fitted log; other options are `read_visits`'.

    No visit need be identified, and the customer, visit and device columns may be absent. The
    layout's exclusions apply, as does its row filter, except on the columns that `where` names.
    Outliers do not affect scoring; pass ``keep_outliers=False`` for visits that will be fitted.
    """
    line_roles = [role for role in ("activity", "visit") if layout.columns.get(f"visits.{role}")]
    required = ("time", *line_roles) if layout.line_items else ("time",)
    numeric = {name: kind for name, kind in layout.activities.items() if kind != "binary"}
    optional = tuple(role for role in VISITS.all_roles if role not in required)
    roles = replace(VISITS, required=required, optional=optional, additive=tuple(numeric))
    mapping = dict(layout.columns)
    for role in roles.optional:  # With an unqualified key, a mapped column may be absent.
        if column := mapping.pop(f"visits.{role}", None):
            mapping[role] = column
        elif role in ("activity", "item"):
            mapping[role] = ""
    options = decimal, layout.encoding, layout.vendors, layout.anonymous_ids
    tables = _load_tables([(roles, source)], mapping, *options)
    tables |= _load_tables([(MARKETING, marketing)], layout.columns, *options)
    binary = [name for name, kind in layout.activities.items() if kind == "binary"]
    selection = ActivitySelection(binary, numeric, from_fit=True)
    excluded = read_exclusions(exclude, layout.columns, layout.encoding)
    layout, rows = _select_visits(tables, layout, where, excluded, keep_outliers)
    return _assemble_log(tables, layout, rows, selection, layout.window_days)


def read_new_covariates(
    source: Source, layout: VisitLayout, names: Sequence[str], *, decimal: str | None = None
) -> pd.DataFrame:
    """Read later values of the covariates `names`, in the form of `VisitLog.covariates`."""
    table = load_table(source, COVARIATES, layout.columns, decimal, layout.encoding)
    table.time_settings = TimeSettings(layout.timezone, layout.source_timezone, layout.date_format)
    prepare_export(table)
    return convert_covariates(table, layout.anonymous_ids, names)


def _load_tables(
    sources: list[tuple[Roles, Source | None]],
    mapping: Mapping[str, str],
    decimal: str | None,
    encoding: str | None,
    vendor_names: Sequence[str],
    anonymous_ids: Sequence[str],
) -> dict[str, Table]:
    vendors = select_layouts(vendor_names, ("visits", "marketing"))
    given: dict[str, Source | ConvertedSource] = {}
    for roles, source in sources:
        if source is not None or roles.is_primary:
            given[roles.table] = source
            if vendor := vendors.get(roles.table):
                given[roles.table] = vendor.convert_source(
                    source, roles.table, ConversionOptions(anonymous_ids)
                )
    with suggest_layouts(given, encoding):
        check_sizes(map(unwrap_source, given.values()))
        return {
            roles.table: load_table(given[roles.table], roles, mapping, decimal, encoding)
            for roles, _ in sources
            if roles.table in given
        }


def _assemble_log(
    tables: Mapping[str, Table],
    layout: VisitLayout,
    rows: VisitRows,
    selection: ActivitySelection,
    window_days: WindowDays,
) -> VisitLog:
    table, anonymous_ids = tables["visits"], layout.anonymous_ids
    times = rows.visits["time"]
    start = floor_to_midnight(times.head(1)).iloc[0]
    end = floor_to_midnight(times.tail(1), 1).iloc[0]
    span = pd.Series({"start": start, "end": end})

    sends, windows = build_empty_sends(layout.timezone), dict[str, float]()
    if (marketing := tables.get("marketing")) is not None:
        fitted = list(layout.window_days) if selection.from_fit else None
        sends, windows = read_sends(marketing, anonymous_ids, window_days, fitted)
        validate_id_formats(marketing, sends["customer"], rows.visits["customer"])
    ids = pd.concat([rows.visits["customer"], sends["customer"]]).dropna().unique()
    ids = pd.Index(ids, "str", name="customer").sort_values()
    if (roster := tables.get("customers")) is None:
        customers = build_null_windows(ids, layout.timezone).fillna(span)
        demographics = pd.DataFrame(index=ids)
    else:
        customers, demographics = read_customers(roster, ids, rows.visits, span, anonymous_ids)
        is_outside = find_times_outside_windows(customers, times)
        rows = rows.drop_visits(is_outside, "anonymous, at a time when no customer is present")
    if marketing is not None:
        sends = select_active_sends(marketing, sends, span, customers.index)
    covariates = build_empty_covariates(layout.timezone)
    if (covariate_table := tables.get("covariates")) is not None:
        covariates = select_log_covariates(covariate_table, anonymous_ids, span, customers.index)

    traits = {trait: rows.read_visit_labels(table.resolve_column(trait)) for trait in layout.traits}
    activities = read_activities(rows, selection)
    if not selection.from_fit:
        active_windows = {action: windows[action] for action in sorted(sends["action"].unique())}
        layout = replace(layout, activities=activities.kinds, window_days=active_windows)
    return VisitLog(
        visits=rows.visits,
        activities=activities.values[list(layout.activities)],
        traits=pd.DataFrame(traits, index=rows.visits.index),
        items=activities.items,
        item_names=activities.item_names,
        customers=customers,
        demographics=demographics,
        sends=sends,
        start=start,
        end=end,
        layout=layout,
        read_summary=_build_summary(tables.values(), rows.visits, activities, demographics, sends),
        covariates=covariates,
    )


def _select_visits(
    tables: Mapping[str, Table],
    layout: VisitLayout,
    where: str | None,
    excluded: pd.Index,
    keep_outliers: bool,
) -> tuple[VisitLayout, VisitRows]:
    """Return a layout that records the exclusions, and the visits that remain."""
    table = tables["visits"]
    settings = TimeSettings(layout.timezone, layout.source_timezone, layout.date_format)
    for input_table in tables.values():
        input_table.time_settings = settings
        if "time" in input_table.roles:
            prepare_export(input_table)
    if not len(table):
        raise InputError(f"{table.location} is empty. It needs a row for each visit or line item.")
    layout = filter_tables(tables, layout, where, excluded)
    rows = group_visits(table, layout.anonymous_ids, keep_outliers)
    rows, bots = (rows, []) if keep_outliers else drop_outliers(rows)
    validate_span(rows)
    for name in tables.keys() - {"visits"}:
        remove_customers(tables[name], pd.Index(bots), BOT)
    digests = [*layout.excluded_digests, *compute_digests(bots)]
    anonymous_ids = [*layout.anonymous_ids, *rows.placeholders]
    return replace(layout, anonymous_ids=anonymous_ids, excluded_digests=digests), rows


def _build_summary(
    tables: Iterable[Table],
    visits: pd.DataFrame,
    activities: Activities,
    demographics: pd.DataFrame,
    sends: pd.DataFrame,
) -> ReadSummary:
    def format_with_count(names: Sequence[str]) -> str:
        return f"{len(names)} ({format_names(names, 6)})" if names else "none"

    times, anonymous_count = visits["time"], int(visits["customer"].isna().sum())
    byte_count = estimate_fit_memory(len(visits), anonymous_count, len(activities.kinds))
    memory = format_gigabytes(byte_count)
    facts: dict[str, int | str] = {
        "visits": len(visits),
        "anonymous visits": anonymous_count,
        "known customers": len(demographics),
        "customers with an identified visit": int(visits["customer"].nunique()),
        "period": f"{times.iloc[0]:%Y-%m-%d} to {times.iloc[-1]:%Y-%m-%d} ({times.dt.tz})",
        "activities": format_with_count(list(activities.kinds)),
        "items": len(activities.item_names),
        "demographics": format_with_count(list(demographics)),
        "marketing actions": format_with_count(sorted(sends["action"].unique())),
        "sends": len(sends),
        "memory to fit": f"about {memory} with em, and two to three times that with gibbs",
    }
    notes = dict.fromkeys(note for table in tables for note in table.notes)
    table_summaries = tuple(table.build_summary() for table in tables)
    return ReadSummary("Visit log", tuple(facts.items()), table_summaries, tuple(notes))
