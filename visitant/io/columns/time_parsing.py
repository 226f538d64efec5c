"""Parsers of numeric, ISO 8601 and free-form timestamps."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from visitant.errors import InputError
from visitant.numerics.arrays import Flags, Floats

type Timestamps = NDArray[np.datetime64]

TIME_OF_DAY = (
    r"(?P<clock>\d{1,2}:\d\d(?::\d\d)?)(?:[.,](?P<fraction>\d+))?\s*(?P<meridiem>[ap]\.?m\.?)?"
    r"\s*(?P<zone>(?:UTC|GMT)?[+-]\d\d?(?::?\d\d)?|[a-z]{1,5})?"
)
_TIMESTAMP_PATTERN = rf"(?i)^(?P<date>.*?)(?:(?:T|,? +(?:at )?|_){TIME_OF_DAY})?$"
_TIME_FORMATS = ("%H:%M:%S", "%H:%M", "%I:%M:%S%p", "%I:%M%p", "%H:%M:%SAM", "%H:%MAM")
_UNAMBIGUOUS_FORMATS = ("%Y %m %d", "%d %b %Y", "%b %d %Y", "%Y %b %d", "%d %b %y", "%b %d %y")
_FORMATS_BY_ORDER = {
    "day first": ("%d %m %Y", "%d %m %y"),
    "month first": ("%m %d %Y", "%m %d %y"),
    "year first": ("%y %m %d",),
}
_COMPACT_FORMATS = {"YYYYMMDDHH": "%Y%m%d%H", "YYYYMMDDHHMM": "%Y%m%d%H%M"}
_EPOCH_SERIAL_DAY = 25_569


class ParsedTimes(NamedTuple):
    """Timestamps in microseconds (NaT where invalid), with per-row or scalar flags."""

    timestamps: Timestamps
    is_utc: Flags | bool
    is_date: Flags | bool = False
    is_ambiguous: Flags | bool = False
    is_transposed: Flags | bool = False
    note: str | None = None


def parse_iso_times(cells: pd.Series) -> ParsedTimes | None:
    """Fast path for a column of ISO 8601 text, with an offset in all cells or none."""
    text = pa.array(cells.mask(cells.eq("")))
    for zone in (None, "UTC"):
        with suppress(pa.ArrowInvalid):
            text[:1000].cast(pa.timestamp("us", zone))  # A failing cast is slow on a long column.
            timestamps = text.cast(pa.timestamp("us", zone)).to_numpy(zero_copy_only=False)
            return ParsedTimes(timestamps, bool(zone), cells.str.len().eq(10).to_numpy())
    return None


def parse_numeric_times(numbers: Floats) -> ParsedTimes | None:
    """Parse compact timestamps, Unix times or spreadsheet serial days, chosen by magnitude."""
    median = np.nanmedian(numbers)
    for name, time_format in _COMPACT_FORMATS.items():  # As Unix times: 1976 or the 2030s.
        if 1900 <= median / 10 ** (len(name) - len("YYYY")) < 2100:
            digits = pd.Series(numbers).astype("str").str.removesuffix(".0")
            timestamps = _parse_formats(digits.where(digits.str.len() == len(name)), [time_format])
            # A majority suffices, so that one invalid value cannot change the format.
            if np.count_nonzero(~np.isnat(timestamps)) > digits.count() / 2:
                return ParsedTimes(timestamps, False, note=f"times as {name}")
    units = {"seconds": 1, "milliseconds": 1e3, "microseconds": 1e6, "nanoseconds": 1e9}
    for unit, per_second in units.items():
        if 1e8 <= median / per_second < 1e10:
            is_valid = (numbers >= 1e8 * per_second) & (numbers < 1e10 * per_second)
            micros = np.round(np.where(is_valid, numbers, np.nan) / (per_second / 1e6))
            return ParsedTimes(micros.astype("M8[us]"), True, note=f"{unit} since 1970, UTC")
    if 30_000 <= median < 60_000:
        days = np.where((numbers >= 20_000) & (numbers < 3e6), numbers, np.nan)
        timestamps = np.round((days - _EPOCH_SERIAL_DAY) * 86_400).astype("M8[s]")
        return ParsedTimes(timestamps.astype("M8[us]"), False, note="a spreadsheet's day numbers")
    return None


def parse_text_times(
    text: pd.Series, date_format: str | None, zones: Mapping[str, str]
) -> ParsedTimes:
    """Parse text. `date_format` parses the values that match it, and orders the other dates.

    `zones` maps abbreviations, such as ``PST``, to offsets.
    """
    normalized = text.fillna("").str.replace("[\xa0\u202f\n]", " ", regex=True)
    compact = r"^((?:19|20)\d\d)(\d\d)(\d\d)[T ]?(\d\d)(\d\d)(\d\d)(Z?)$"
    normalized = normalized.str.replace(compact, r"\1-\2-\3 \4:\5:\6\7", regex=True)
    groups = pc.extract_regex(pa.array(normalized), _TIMESTAMP_PATTERN)
    date, clock, fraction, meridiem, zone = (group.to_pandas() for group in groups.flatten())
    codes, dates = pd.factorize(date)
    days, is_ambiguous, is_transposed, note = _parse_dates(pd.Series(dates), date_format)
    is_utc, is_date = zone.ne("").to_numpy(), clock.eq("").to_numpy()
    clock = clock.mask(is_date, "0:00").str.replace(r"^24:00(:00)?$", "23:59:60", regex=True)
    offset = zone.str.upper().replace(zones).str.replace("UTC|GMT|Z|:", "", regex=True)
    offset = offset.str.replace(r"^([+-])(\d|\d{3})$", r"\g<1>0\2", regex=True).replace("", "+")
    midnight = np.datetime64("1900-01-01")  # `strptime`'s default date
    time_of_day = _parse_formats(clock + meridiem.str.replace(".", ""), _TIME_FORMATS) - midnight
    timestamps = days[codes] + time_of_day
    timestamps += _parse_formats(offset.str.pad(5, "right", "0"), ["%z"]) - midnight
    timestamps += fraction.str.pad(6, "right", "0").str[:6].astype("int64").to_numpy()
    if date_format:
        try:
            if not re.search("%[yY]", date_format):
                raise ValueError("it has no year")
            formatted = _parse_formats(text, [date_format])
        except (ValueError, re.error) as error:
            raise InputError(
                f"date_format={date_format!r} cannot be used: {error}. Write it like '%d/%m/%Y'."
            ) from error
        is_match = ~np.isnat(formatted)
        timestamps = np.where(is_match, formatted, timestamps)
        is_utc = np.where(is_match, "%z" in date_format.lower(), is_utc)
        is_date = np.where(is_match, not re.search("%[HIX]", date_format), is_date)
    return ParsedTimes(timestamps, is_utc, is_date, is_ambiguous[codes], is_transposed[codes], note)


def _parse_formats(text: pd.Series, formats: Iterable[str]) -> Timestamps:
    """Parse each value with the first format that matches it, or return NaT."""
    codes, values = pd.factorize(text, use_na_sentinel=False)
    timestamps = np.full(len(values), "NaT", "M8[us]")
    for time_format in formats:
        is_unparsed = np.isnat(timestamps)
        parsed = pd.to_datetime(values[is_unparsed], format=time_format, errors="coerce", utc=True)
        timestamps[is_unparsed] = parsed.tz_localize(None).as_unit("us")
    return np.asarray(timestamps[codes])


def _parse_dates(
    dates: pd.Series, date_format: str | None
) -> tuple[Timestamps, Flags, Flags, str | None]:
    """Return the days, masks of the ambiguous and transposed ones, and a note of the date order."""
    words = dates.str[:60]
    for pattern, replacement in (  # To three words, such as "5 Mar 2024".
        (r"^\d\d?:.*|(?i:^(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*)", ""),
        (r"^(\d{4})(\d\d)(\d\d)(?:\.0)?$", r"\1 \2 \3"),
        (r"(\d)(?:st|nd|rd|th)\b", r"\1"),
        (r"([A-Za-z]{3})[A-Za-z]*", r" \1 "),
        (r"[^0-9A-Za-z]+", " "),
    ):
        words = words.str.replace(pattern, replacement, regex=True).str.strip()
    unambiguous = _parse_formats(words, _UNAMBIGUOUS_FORMATS)
    candidates = {order: _parse_formats(words, item) for order, item in _FORMATS_BY_ORDER.items()}
    match_counts = {order: int((~np.isnat(days)).sum()) for order, days in candidates.items()}
    is_ambiguous = np.zeros(len(words), dtype=bool)
    if not any(match_counts.values()):
        return unambiguous, is_ambiguous, is_ambiguous, None
    if first := re.search("%[dmyY]", date_format or ""):
        order = {"d": "day first", "m": "month first"}.get(first[0][1], "year first")
    else:
        order, *others = [o for o, n in match_counts.items() if n == max(match_counts.values())]
        best = candidates[order]
        for other in others:
            # Almost any 13/02/24 is also 2013-02-24, which counts only if the span is shorter.
            if other != "year first" or _compute_span(candidates[other]) < _compute_span(best):
                is_ambiguous |= (candidates[other] != best) & ~np.isnat(best)
    is_text = np.isnat(unambiguous)
    days = np.where(is_text, candidates[order], unambiguous)
    # A spreadsheet with the other date order converts the days up to 12, and leaves the rest text.
    swapped = np.where(is_text, days, _parse_formats(words, ["%Y %d %m"]))
    is_transposed = ~is_text & (swapped != days)
    is_split = ((pd.DatetimeIndex(days).day > 12) == is_text)[~np.isnat(days)].all()
    is_valid = is_transposed.sum() >= 2 and is_split and not np.isnat(swapped[is_transposed]).any()
    is_transposed &= is_valid and _compute_span(swapped) <= _compute_span(days)
    return days, is_ambiguous, is_transposed, f"dates with the {order}"


def _compute_span(days: Timestamps) -> np.timedelta64:
    return np.nanmax(days) - np.nanmin(days)
