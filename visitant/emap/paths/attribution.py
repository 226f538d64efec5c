"""Attribution from a table of paths, such as ``display > search``, with no times."""

import re
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from visitant.emap.labels import ORGANIC, escape_reserved_labels
from visitant.emap.models.rules import RULES, Rule
from visitant.emap.models.steps import Steps
from visitant.emap.paths.parser import read_steps
from visitant.errors import InputError
from visitant.io.columns.cells import read_numbers
from visitant.io.files.load import Source, load_table
from visitant.io.names import Roles, normalize_name, validate_mapping
from visitant.io.summary import ReadSummary
from visitant.io.table import Table, validate_mapped_columns
from visitant.numerics.arrays import Flags, Floats

_AMOUNT_ROLES = ("conversions", "nulls", "value")
_ALIASES = {
    "path": (
        "paths",
        "conversion_path",
        "channel_path",
        "transformed_path",
        "MCF Channel Grouping Path",
        "Source/Medium Path",
        "Campaign Path",
    ),
    "conversions": ("total_conversions", "conversion", "conv", "key_events"),
    "nulls": ("total_null", "total_nulls", "null", "non_conversions", "total_non_conversions"),
    "value": (
        "total_conversion_value",
        "conversion_value",
        "Conv. value",
        "revenue",
        "purchase_revenue",
    ),
}
_NULLS_NAME = re.compile(r"null|(?:no|non|not|un)conv")
_TOTAL_NAMES = ("total", "totals", "grandtotal")
# Exports round each row and their total separately, to two decimals.
_ROUNDING_UNIT = 0.01


def attribute_paths(
    paths: Source,
    rules: str | Rule | Sequence[str | Rule] = RULES,
    *,
    separator: str | None = None,
    columns: Mapping[str, str] | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
) -> pd.DataFrame:
    """Share the conversions of a table of paths among its channels.

    Parameters
    ----------
    paths
        ``path`` (text, or a list of channels) and ``conversions``; optionally ``nulls``, the
        journeys that did not convert, and the conversions' total ``value``. Other tools' names,
        such as ``total_null``, are recognized, and ``Email x 3`` is three touches.
    rules
        One or more rules, or their names.
    separator
        Between a path's channels; by default ``>`` or an arrow.
    columns, decimal, encoding
        As in `read_visits`.

    Returns
    -------
    pandas.DataFrame
        ``model``, ``channel``, ``conversions``, any ``value``, and Markov's ``removal_effect``.
        Empty paths are ``organic``. ``attrs["summary"]`` accounts for every input row and column.

    Examples
    --------
    >>> paths = pd.DataFrame({"path": ["email > search", "search"], "conversions": [2, 1]})
    >>> attribute_paths(paths, "linear")["conversions"].tolist()
    [1.0, 2.0, 0.0]
    """
    rules = [rules] if isinstance(rules, str | Rule) else rules
    if not rules or separator == "":
        raise InputError(f"rules={rules!r} and separator={separator!r} must not be empty.")
    models = [Rule(rule) if isinstance(rule, str) else rule for rule in rules]
    uses_journey_counts = not all(rule.credits_touches for rule in models)
    mapping = validate_mapping(columns, (PATHS,))
    table = load_table(paths, PATHS, mapping, decimal, encoding)
    validate_mapped_columns(mapping, [table])
    if uses_journey_counts and not {"nulls", "paths.nulls"} & {*table.roles, *mapping}:
        _validate_no_unread_nulls(table)
    steps, names, amounts = _read_paths(table, separator, uses_journey_counts)
    is_empty = np.bincount(steps.journey, minlength=len(table)) == 0
    table.add_note("Empty paths, whose conversions are organic", is_empty.sum())
    summary = _build_summary(table, names, amounts)
    channels = [*escape_reserved_labels(names), ORGANIC]
    journey_counts = amounts["conversions"] + amounts.pop("nulls", 0)
    organic = {role: values @ is_empty for role, values in amounts.items()}
    frames = []
    for rule in models:
        credit = rule._share_paths(steps, amounts, journey_counts)
        rows = {name: np.append(credit[name], organic.get(name, np.nan)) for name in credit}
        frames.append(pd.DataFrame({"model": rule.name, "channel": channels, **rows}))
    result = pd.concat(frames, ignore_index=True)
    result.attrs["summary"] = repr(summary)  # Text, since `to_parquet` stores attrs as JSON.
    return result


class _PathRoles(Roles):
    """A role that the user did not map is also found under other tools' names."""

    def get_candidates(self, role: str, mapping: Mapping[str, str]) -> list[str]:
        is_mapped = role in mapping or f"{self.table}.{role}" in mapping
        mapped_names = set(map(normalize_name, mapping.values()))
        aliases = [name for name in _ALIASES[role] if normalize_name(name) not in mapped_names]
        return super().get_candidates(role, mapping) + ([] if is_mapped else aliases)


PATHS = _PathRoles("paths", ("path", "conversions"), ("nulls", "value"))


def _read_paths(
    table: Table, separator: str | None, uses_journey_counts: bool
) -> tuple[Steps, pd.Index, dict[str, Floats]]:
    """The steps, whose journey is their row's index; the channels; and the amounts by role."""
    steps, channels = read_steps(table, separator)
    if (is_total := _find_total_rows(table, steps, channels)).any():
        table.drop_rows(is_total, "a total of the other rows")
        steps, channels = read_steps(table, separator)
    if not len(table):
        raise InputError(f"{table.location} has no rows.")
    amounts = {role: _read_amounts(table, role) for role in _AMOUNT_ROLES if role in table.roles}
    if uses_journey_counts and "value" in amounts:
        journey_counts = amounts["conversions"] + amounts.get("nulls", 0)
        is_invalid = (amounts["value"] > 0) & (journey_counts == 0)
        problem = "is the value of a path with no journeys"
        remedy = "Give its conversions, or use a rule other than markov."
        table.validate_rows(is_invalid, table.roles["value"], problem, remedy)
    return steps, channels, amounts


def _build_summary(table: Table, channels: pd.Index, amounts: dict[str, Floats]) -> ReadSummary:
    facts = [("paths", f"{len(table):,}"), ("channels", f"{len(channels):,}")]
    facts += [(role, f"{amounts[role].sum():,.10g} in {table.roles[role]!r}") for role in amounts]
    return ReadSummary("Path table", tuple(facts), (table.build_summary(),), tuple(table.notes))


def _validate_no_unread_nulls(table: Table) -> None:
    """Ignoring the journeys that did not convert would change Markov's credit."""
    for column in table.unused_columns:
        if _NULLS_NAME.search(normalize_name(column)):
            raise InputError(
                f"{table.location}: {column!r} may count the journeys that did not convert. Use it "
                f"with columns={{'nulls': {column!r}}}, or ignore it with columns={{'nulls': ''}}."
            )


def _read_amounts(table: Table, role: str) -> Floats:
    column = table.roles[role]
    amounts = read_numbers(table, column)
    if role == "value":
        table.add_note(f"Blank cells in {column!r}, taken as 0", np.isnan(amounts).sum())
        amounts = np.nan_to_num(amounts)
    table.validate_rows(~(amounts >= 0), column, "is not a non-negative number", "Correct it.")
    return amounts


def _find_total_rows(table: Table, steps: Steps, channels: pd.Index) -> Flags:
    """Rows named ``Total``, and a first or last row with a blank path that sums the others."""
    length = np.bincount(steps.journey, minlength=len(table))
    is_total_name = np.isin([normalize_name(name).rstrip(":") for name in channels], _TOTAL_NAMES)
    is_total = np.zeros(len(table), bool)
    is_total[steps.journey[is_total_name[steps.label]]] = True
    if (length[is_total] > 1).any():  # It is a step of some path, so it is a channel.
        is_total[:] = False
    cells = table.frame[table.roles["path"]]
    for index in {0, len(table) - 1} if len(table) > 1 and not is_total.any() else ():
        if length[index] or not pd.api.types.is_scalar(cells.iloc[index]):
            continue
        columns = (table.roles[role] for role in _AMOUNT_ROLES if role in table.roles)
        if all(_is_sum_of_others(read_numbers(table, name), index) for name in columns):
            is_total[index] = True
    if is_total.sum() == 1 and len(table) == 2:
        problem = "may be the other row's total, or conversions with no touch"
        remedy = "Remove a total, or give the paths as lists."
        table.validate_rows(is_total & (length == 0), table.roles["path"], problem, remedy)
    return is_total


def _is_sum_of_others(amounts: Floats, index: int) -> bool:
    others = np.nansum(np.delete(amounts, index))
    is_rounded = np.nan_to_num(amounts % 1).any()
    tolerance = _ROUNDING_UNIT * np.sqrt(len(amounts)) * is_rounded
    return bool(abs(np.nan_to_num(amounts[index]) - others) <= tolerance)
