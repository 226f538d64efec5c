"""Conversion of a column to time-zone-aware timestamps."""

from datetime import datetime
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
from pandas.api.types import is_datetime64_any_dtype, is_numeric_dtype

from visitant.io.columns import time_parsing
from visitant.io.columns.cells import factorize_text
from visitant.io.columns.time_parsing import ParsedTimes
from visitant.io.table import Table, TimeSettings
from visitant.numerics.arrays import Flags, Integers
from visitant.numerics.time_axis import localize_times

_DAY = np.timedelta64(1, "D")
# Databases use the years 1 and 9999 as infinite bounds, which overflow in zone conversion.
_EARLIEST, _LATEST = np.datetime64("1900-01-01", "s"), np.datetime64("2200-01-01", "s")
# Zones with unambiguous abbreviations. CST, IST and others require the table's own zone.
_COMMON_ZONES = ("America/Los_Angeles", "America/Denver", "America/New_York", "Europe/Berlin")


def floor_to_midnight(times: pd.Series, day_offset: int = 0) -> pd.Series:
    """Return the local midnight that starts each time's day, `day_offset` days later."""
    days = times.dt.tz_localize(None).to_numpy().astype("M8[D]") + day_offset * _DAY
    return pd.Series(localize_times(days.astype("M8[s]"), times.dt.tz), times.index)


def _build_zone_offsets(settings: TimeSettings) -> dict[str, str]:
    """Map abbreviations to offsets, as ``{"PST": "-0800"}``. The zones of `settings` win."""
    names = [settings.timezone, settings.naive_zone]
    central = ["America/Chicago"] * any(name.startswith(("America/", "US/")) for name in names)
    zones = map(ZoneInfo, [*_COMMON_ZONES, *central, *names])
    times = [datetime(2024, month, 15, tzinfo=zone) for zone in zones for month in (1, 7)]
    return {f"{time:%Z}": f"{time:%z}" for time in times if f"{time:%Z}".isalpha()}


def read_times(
    table: Table, column: str, required: Flags | bool = True, is_end: bool = False, unit: str = "s"
) -> pd.Series:
    """Read times, floored to `unit`. `required` marks the rows that must have one.

    With `is_end`, a date without a time is the midnight at the end of that day.
    """
    parsed = parse_times(table, column, is_end)
    remedy = (
        "Correct it, or give its format with date_format=, such as '%d/%m/%Y %H:%M', and the "
        "zone of an abbreviation with timezone=."
    )
    is_unparsed = parsed["time"].isna() & ~parsed["is_blank"]
    table.validate_rows(is_unparsed, column, "is not a time", remedy)
    problem = "could be read as more than one date, and no other row determines the order"
    remedy = "Give date_format=, such as '%d/%m/%Y' for day first or '%m/%d/%Y' for month first."
    table.validate_rows(parsed["is_ambiguous"], column, problem, remedy)
    problem = "appears to have day and month transposed: a spreadsheet converted only days 1 to 12"
    remedy = "Use the original export, or import the column as text."
    table.validate_rows(parsed["is_transposed"], column, problem, remedy)
    is_missing = (parsed["is_blank"] | parsed["is_unbounded"]) & required
    table.validate_rows(is_missing, column, "is not a time", "Fill it in, or remove the row.")
    prefix, settings = f"In {table.name}, {column!r}", table.time_settings
    if is_end and parsed["is_date"].any():
        table.add_note(f"{prefix} includes the whole of a day given without a time")
    if parsed["lacks_zone"].any():
        table.add_note(f"Times without a zone are in {settings.naive_zone}")
    note = "that a clock change repeats (the first is taken) or skips (moved to the change)"
    table.add_note(f"{prefix} has times {note}", parsed["is_clock_change"].sum())
    times = pd.DatetimeIndex(parsed["time"].to_numpy().astype(f"M8[{unit}]", copy=False))
    return pd.Series(times.tz_localize("UTC").tz_convert(settings.timezone), table.frame.index)


def parse_times(table: Table, column: str, is_end: bool = False) -> pd.DataFrame:
    """Return each row's ``time`` in UTC, or NaT, with flags. The result is cached in `table`."""
    if (column, is_end) not in table.parsed_times:
        codes, parsed, is_blank = _parse_column(table, column)
        if parsed.note:
            table.add_note(f"In {table.name}, {column!r} holds {parsed.note}")
        values = _convert_to_utc(parsed, table.time_settings, is_end) | {"is_blank": is_blank}
        columns = {name: np.broadcast_to(v, len(is_blank))[codes] for name, v in values.items()}
        table.parsed_times[column, is_end] = pd.DataFrame(columns, copy=False)
    rows = table.parsed_times[column, is_end]
    return rows if len(rows) == len(table) else rows.take(table.frame.index)


def _convert_to_utc(parsed: ParsedTimes, settings: TimeSettings, is_end: bool) -> dict[str, Any]:
    timestamps = np.clip(parsed.timestamps, _EARLIEST, _LATEST)
    is_unbounded = (timestamps == _EARLIEST) | (timestamps == _LATEST)
    is_naive = ~(parsed.is_utc | np.isnat(timestamps))
    is_midnight = is_naive & (timestamps == timestamps.astype("M8[D]"))
    # Frames, workbooks and databases store a date as its midnight.
    is_date = is_naive & (parsed.is_date | (is_midnight == is_naive).all())
    if not is_naive.all():  # Every zone's midnight is a multiple of 15 minutes in UTC.
        rows = ~is_naive & (timestamps == timestamps.astype("M8[15m]"))
        local = pd.DatetimeIndex(timestamps[rows], tz="UTC").tz_convert(settings.naive_zone)
        is_midnight[rows] = local.tz_localize(None) == local.tz_localize(None).floor("D")
    if is_end:
        timestamps[is_date] += _DAY
    is_transition = np.zeros(len(timestamps), dtype=bool)
    for rows, zone in ((is_date, settings.timezone), (is_naive & ~is_date, settings.naive_zone)):
        if zone != "UTC" and rows.any():
            local = pd.DatetimeIndex(timestamps[rows])
            utc = local.tz_localize(zone, ambiguous="NaT", nonexistent="NaT").tz_convert(None)
            is_transition[rows], timestamps[rows] = utc.isna(), utc
            shifted = localize_times(local[utc.isna()], zone)
            timestamps[rows & is_transition] = shifted.tz_convert(None)
    return {
        "time": timestamps,
        "is_ambiguous": parsed.is_ambiguous,
        "is_transposed": parsed.is_transposed,
        "is_unbounded": is_unbounded,
        "is_date": is_date,
        "is_midnight": is_midnight,
        "lacks_zone": is_naive & ~is_date,
        "is_clock_change": is_transition,
    }


def _parse_column(table: Table, column: str) -> tuple[Integers | slice, ParsedTimes, Flags]:
    """Return each row's index into the parsed values, those values, and a mask of the blanks."""
    cells, date_format = table.loaded[column], table.time_settings.date_format
    if is_datetime64_any_dtype(cells.dtype):
        timestamps = pd.DatetimeIndex(cells)
        naive = timestamps if timestamps.tz is None else timestamps.tz_convert(None)
        values = np.clip(naive.to_numpy(), _EARLIEST, _LATEST).astype("M8[us]", copy=False)
        return slice(None), ParsedTimes(values, timestamps.tz is not None), timestamps.isna()
    if cells.dtype == "str" and not date_format and (iso := time_parsing.parse_iso_times(cells)):
        return slice(None), iso, np.isnat(iso.timestamps)
    if is_numeric_dtype(cells.dtype) and cells.notna().any() and not date_format:
        numbers = cells.to_numpy(float, na_value=np.nan)
        if parsed_numbers := time_parsing.parse_numeric_times(numbers):
            return slice(None), parsed_numbers, np.isnan(numbers)
    codes, text = factorize_text(pd.concat([cells, table.sample[column]]))
    parsed = time_parsing.parse_text_times(
        text, date_format, _build_zone_offsets(table.time_settings)
    )
    numeric = text.str.fullmatch(r"\d+(?:[.,]\d+)?(?:e\+\d+)?")
    if numeric.any() and np.isnat(parsed.timestamps).all():
        numbers = text.where(numeric).str.replace(",", ".").astype(float).to_numpy()
        parsed = time_parsing.parse_numeric_times(numbers) or parsed
    return codes[: len(cells)], parsed, text.isna().to_numpy()
