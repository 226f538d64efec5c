"""The marketing table: each send's action, recipient and period in effect."""

from collections.abc import Collection, Mapping
from functools import partial

import numpy as np
import pandas as pd

from visitant.data.ids import read_person_ids
from visitant.io.columns.cells import is_null, read_ids, read_labels
from visitant.io.columns.times import read_times
from visitant.io.limits import MAX_ACTIONS, MAX_YEARS, check_limit
from visitant.io.names import find_name, format_names, require_name
from visitant.io.table import Table
from visitant.numerics.arrays import is_in
from visitant.numerics.time_axis import SECONDS_PER_DAY
from visitant.validation import validate_number

DEFAULT_ACTION = "marketing"
DEFAULT_WINDOW_DAYS = 7.0

type WindowDays = float | Mapping[str, float]


def build_empty_sends(timezone: str) -> pd.DataFrame:
    text, time = pd.Series(dtype="str"), pd.Series(dtype=pd.DatetimeTZDtype("s", timezone))
    return pd.DataFrame({"action": text, "customer": text, "start": time, "end": time})


def read_sends(
    table: Table,
    anonymous_ids: Collection[str],
    window_days: WindowDays,
    fitted_actions: Collection[str] | None,
) -> tuple[pd.DataFrame, dict[str, float]]:
    """Return the sends, indexed like `table`, and each action's window in days."""
    column = table.roles["customer"]
    is_missing = read_person_ids(table, column, anonymous_ids).isna()
    table.drop_rows(is_missing & ~is_null(table.frame[column]), "sent to an anonymous id")
    actions = _read_actions(table)
    if fitted_actions is not None:
        fitted_names = {a: find_name(a, fitted_actions, "The fit") for a in actions.unique()}
        actions = actions.map(fitted_names).astype("str")
        table.drop_rows(actions.isna(), "an action that the fit does not have")
        actions = actions.dropna()
    windows = _resolve_window_days(window_days, fitted_actions or sorted(actions.unique()), table)
    start = read_times(table, table.roles["time"])
    seconds = np.ceil(actions.map(windows).to_numpy(float) * SECONDS_PER_DAY).astype(np.int64)
    end = start + seconds.astype("m8[s]")
    lacks_end = pd.Series(True, actions.index)
    if end_column := table.roles.get("end"):
        explicit_end = read_times(table, end_column, required=False, is_end=True)
        is_reversed = explicit_end <= start
        table.validate_rows(is_reversed, end_column, "is not after the send", "Correct the row.")
        lacks_end, end = explicit_end.isna(), explicit_end.fillna(end)
    by_days: dict[float, list[str]] = {}
    for action in sorted(actions[lacks_end].unique()):
        by_days.setdefault(windows[action], []).append(action)
    for days, names in by_days.items():
        table.add_note(f"A send with no end lasts {days:g} days ({format_names(names)})")
    customers = pd.Series(read_ids(table, column), actions.index).astype("str")
    table.add_note("Sends with no customer, which go to everyone", customers.isna().sum())
    sends = {"action": actions, "customer": customers, "start": start, "end": end}
    return pd.DataFrame(sends), windows


def select_active_sends(
    table: Table, sends: pd.DataFrame, span: pd.Series, customers: pd.Index
) -> pd.DataFrame:
    """Return the sends that overlap `span` and reach one of `customers`, in time order."""
    is_outside = (sends["end"] <= span["start"]) | (sends["start"] >= span["end"])
    is_absent = ~is_outside & sends["customer"].notna() & ~is_in(sends["customer"], customers)
    table.drop_rows(is_outside, "not in effect during the log")
    table.drop_rows(is_absent[~is_outside], "sent to a customer who is not present during the log")
    kept = sends[~(is_outside | is_absent)]
    actions = set(kept["action"].unique())
    dropped = sorted(set(sends["action"].unique()) - actions)
    note = f"Actions left out, with no send during the log ({format_names(dropped)})"
    table.add_note(note, len(dropped))
    remedy = "Group campaigns into kinds, such as email and catalog."
    check_limit(len(actions), MAX_ACTIONS, f"marketing actions are in {table.source}", remedy)
    return kept.sort_values(["start", "action", "customer", "end"], ignore_index=True)


def _read_actions(table: Table) -> pd.Series:
    column = table.roles.get("action")
    if column is None:
        table.add_note(f"All sends are one action, named {DEFAULT_ACTION!r}")
        return pd.Series(DEFAULT_ACTION, table.frame.index, dtype="str")
    labels = read_labels(table, column)
    table.validate_rows(labels.isna(), column, "is not an action", "Fill it in, or remove the row.")
    return pd.Series(labels, table.frame.index).astype("str")


def _resolve_window_days(
    window_days: WindowDays, actions: Collection[str], table: Table
) -> dict[str, float]:
    if isinstance(window_days, Mapping):
        windows = dict.fromkeys(actions, DEFAULT_WINDOW_DAYS)
        for action, days in window_days.items():
            windows[require_name(str(action), actions, table.location, "action")] = days
    else:
        windows = dict.fromkeys(actions, window_days)
    validate_days = partial(validate_number, maximum=366 * MAX_YEARS, exclusive=True)
    return {action: validate_days(days, "window_days") for action, days in windows.items()}
