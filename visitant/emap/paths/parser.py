"""Parsing of a column of paths, in other tools' notations, into steps."""

import json
import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from visitant.emap.models.steps import Steps
from visitant.errors import InputError
from visitant.io.columns.cells import normalize_text
from visitant.io.limits import check_limit
from visitant.io.table import Table
from visitant.numerics.arrays import Integers

MAX_STEPS = 500_000_000
_ARROWS = r"(?:-+|=)?>|[→›»＞]"
_ARROW_FRAGMENTS = r"[-=]$|[→›»＞]"
_OTHER_SEPARATORS = r"[,;|]"
_REPETITION = re.compile(r"(.*?\S)(?:\s+x\s*|\s*×\s*|\s*\([x×]\s*)([1-9]\d{0,5})\)?")
_AD_SIZE = re.compile(r"(?:\d\s*[x×]\s*\d{2,4}|\b1\s*[x×]\s*1)\)?$")
_START_STATES = ("start", "(start)")
_END_STATES = ("conversion", "(conversion)", "conv", "null", "(null)")


def read_steps(table: Table, separator: str | None) -> tuple[Steps, pd.Index]:
    """The steps of every row's path, and the channels' names. Lists are taken literally."""
    column = table.roles["path"]
    try:
        cells = pa.table({"path": table.frame[column]})["path"].combine_chunks()
        is_text = not pa.types.is_nested(cells.type)
        if is_text:
            length, tokens = _split_paths(table, cells.cast(pa.large_string()), separator)
        else:
            length, tokens = _flatten_lists(cells)
    except (pa.ArrowException, TypeError) as error:
        raise InputError(f"{table.location}: {column!r} must be all text, or all lists.") from error
    raw_names = normalize_text(tokens.dictionary.to_pandas().astype("str"))
    journey, token = np.arange(len(length)).repeat(length), tokens.indices.to_numpy()
    if (is_blank := (raw_names == "").to_numpy()[token]).any():
        is_invalid = (np.bincount(journey[is_blank], minlength=len(length)) > 0) & (length > 1)
        table.validate_rows(is_invalid, column, "has an empty step", "Name or remove the step.")
        journey, token = journey[~is_blank], token[~is_blank]
    steps = Steps(journey, token, len(raw_names))
    if is_text:
        steps = _drop_chain_states(table, steps, raw_names)
        steps, raw_names = _expand_repetitions(table, steps, raw_names)
    return _merge_case_variants(table, steps, raw_names)


def _split_paths(table: Table, text: pa.Array, separator: str | None) -> tuple[Integers, pa.Array]:
    if separator is not None:
        return _flatten_lists(pc.split_pattern(text, separator))
    if pc.any(pc.starts_with(text, '["')).as_py():
        return _flatten_lists(_parse_json_arrays(table, text))
    length, tokens = _flatten_lists(pc.split_pattern(text, ">"))
    # Searching the distinct tokens is much faster than searching every path.
    if pc.any(pc.match_substring_regex(tokens.dictionary, _ARROW_FRAGMENTS)).as_py():
        length, tokens = _flatten_lists(pc.split_pattern_regex(text, _ARROWS))
    if not (length > 1).any():
        is_ambiguous = pc.match_substring_regex(text, _OTHER_SEPARATORS).fill_null(False)
        problem = "may be several channels, and no path contains '>'"
        remedy = "Give separator=, or separator='>' if this is one channel."
        table.validate_rows(is_ambiguous, table.roles["path"], problem, remedy)
    return length, tokens


def _flatten_lists(lists: pa.Array) -> tuple[Integers, pa.Array]:
    """Each list's length, and all their tokens as a dictionary array."""
    tokens = lists.flatten().cast(pa.large_string()).fill_null("").dictionary_encode()
    return pc.list_value_length(lists).fill_null(0).to_numpy(), tokens


def _parse_json_arrays(table: Table, text: pa.Array) -> pa.Array:
    paths = []
    for index, cell in enumerate(text.to_pylist()):
        try:
            paths.append(json.loads(cell or "[]"))
        except ValueError:
            problem = "is not a JSON array, as others are"
            remedy = "Write it as 'a > b' or correct it."
            table.validate_rows(np.arange(len(text)) == index, table.roles["path"], problem, remedy)
    return pa.array(paths, pa.list_(pa.large_string()))


def _drop_chain_states(table: Table, steps: Steps, raw_names: pd.Series) -> Steps:
    """A state such as ``(start)`` at the start, or the end, of every path is not a channel."""
    for end, states in enumerate((_START_STATES, _END_STATES)):
        if not (is_named := raw_names.str.lower().isin(states).to_numpy()).any():
            continue
        is_state = is_named[steps.label]
        if not is_state.all() and np.array_equal(is_state, steps.mark_ends()[end]):
            table.add_note(f"Steps such as {states[1]}, which are not channels", is_state.sum())
            steps = Steps(steps.journey[~is_state], steps.label[~is_state], steps.label_count)
    return steps


def _expand_repetitions(
    table: Table, steps: Steps, raw_names: pd.Series
) -> tuple[Steps, pd.Series]:
    """``Email x 3`` is three touches, but ``Banner 300 x 250`` is one."""
    names, counts = raw_names.tolist(), np.ones(len(raw_names), np.int64)
    for index, raw_name in enumerate(raw_names):
        if (match := _REPETITION.fullmatch(raw_name)) and not _AD_SIZE.search(raw_name):
            names[index], counts[index] = match[1], int(match[2])
    if (counts > 1).any():
        repeats = counts[steps.label]
        check_limit(int(repeats.sum()), MAX_STEPS, "steps are in these paths", "Shorten the paths.")
        table.add_note("Steps such as 'Email x 3', read as repeated touches", (repeats > 1).sum())
        steps = Steps(steps.journey.repeat(repeats), steps.label.repeat(repeats), steps.label_count)
    return steps, pd.Series(names, dtype="str")


def _merge_case_variants(
    table: Table, steps: Steps, raw_names: pd.Series
) -> tuple[Steps, pd.Index]:
    """Relabel `steps` by sorted channel, ignoring case; also return the channels."""
    counts = pd.Series(np.bincount(steps.label, None, len(raw_names)))
    totals = counts.groupby(raw_names).sum().sort_values(ascending=False, kind="stable")
    used_names = totals.index[totals > 0].to_series()
    canonical = used_names.groupby(used_names.str.lower()).transform("first")
    note = "Channels that differ only in case, merged into the commonest"
    table.add_note(note, len(used_names) - canonical.nunique())
    codes, names = pd.factorize(raw_names.map(canonical), sort=True)
    steps = Steps(steps.journey, codes.astype(np.int32)[steps.label], len(names))
    return steps, pd.Index(names, "str")
