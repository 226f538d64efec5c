"""Classification of an ad log's rows as impressions, clicks and conversions."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from visitant.errors import InputError
from visitant.io.columns.cells import factorize_text, parse_flags, parse_numbers, read_flags
from visitant.io.names import normalize_name
from visitant.io.table import Table
from visitant.numerics.arrays import Flags
from visitant.validation import validate_choice

KINDS = ("impression", "click", "conversion")
_ALIASES = {kind + suffix: kind for kind in KINDS for suffix in ("", "s")}
_ALIASES |= {"view": "impression", "imp": "impression", "purchase": "conversion"}


class Events(NamedTuple):
    """Row masks. A row may be both a touch and a conversion."""

    touch: Flags
    click: Flags
    conversion: Flags


def read_events(table: Table, aliases: Mapping[str, str]) -> Events:
    """Read an event column, an ad server's flags, or sessions, depending on the columns."""
    roles = table.roles
    is_conversion = _read_conversions(table)
    is_click = read_flags(table, roles["click"]) == 1 if "click" in roles else None
    if "event" in roles:
        kind = _read_kinds(table, aliases)
        touch = kind != KINDS.index("conversion")
        click = kind == KINDS.index("click")
        click = click if is_click is None else click | is_click & touch
        return Events(touch, click, is_conversion | ~touch)
    if aliases:
        raise InputError(f"{table.location} has no event column, which events= requires.")
    if is_click is not None:
        note = "With no event column, a row that is no click or conversion is an impression"
        table.add_note(note)
        return Events(is_click | ~is_conversion, is_click, is_conversion)
    for column in table.unused_columns:
        if _has_event_names(table, column):
            raise InputError(
                f"{table.location} has no event column, but {column!r} looks like one. Map it "
                f"with columns={{'event': {column!r}}} (--column event={column})."
            )
    table.add_note("With no event or click column, each row is a session: a click")
    all_rows = np.ones(len(table), bool)
    return Events(all_rows, all_rows, is_conversion)


def _read_conversions(table: Table) -> Flags:
    """Read a column of flags, or of action ids with 0 for no conversion."""
    if "conversion" not in table.roles:
        return np.zeros(len(table), bool)
    column = table.roles["conversion"]
    flags, is_not_flag = parse_flags(table, column)
    if is_not_flag.any():
        values = parse_numbers(table, column)[0]
        is_invalid = is_not_flag & ~((values > 0) & (values == np.floor(values)))
        remedy = "Use 1 and 0, and put the amount in a value column."
        table.validate_rows(is_invalid, column, "is neither a flag nor an action id", remedy)
        note = f"Numbers above 1 in {column!r} that name an action: one conversion each"
        table.add_note(note, is_not_flag.sum())
    return np.asarray((flags == 1) | is_not_flag)


def _read_kinds(table: Table, aliases: Mapping[str, str]) -> np.ndarray:
    for alias, kind in aliases.items():
        validate_choice(kind, f"events[{alias!r}]", KINDS)
    known = _ALIASES | {normalize_name(str(alias)): kind for alias, kind in aliases.items()}
    column = table.roles["event"]
    codes, text = factorize_text(table.frame[column])
    kinds = [known.get(normalize_name(value)) for value in text.fillna("")]
    kind_codes = np.array([KINDS.index(kind) if kind else -1 for kind in kinds], np.int8)[codes]
    remedy = (
        "Map it with events={'signup': 'conversion'} (--event signup=conversion), or drop such "
        "rows with where=."
    )
    table.validate_rows(kind_codes < 0, column, "is not impression, click or conversion", remedy)
    return kind_codes


def _has_event_names(table: Table, column: str) -> bool:
    text = factorize_text(table.frame[column].iloc[:1000])[1].dropna()
    return 0 < len(text) < 10 and bool(text.str.lower().isin(KINDS).any())
