"""Validated access to the columns of a user's frame.

Times that differ only by floating-point error are tied, as by ``timefix`` in R's survival.
"""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_integer_dtype, is_numeric_dtype

from visitant.errors import InputError
from visitant.io.frames import convert_to_pandas, decode_categories, validate_rows
from visitant.io.names import require_name
from visitant.numerics.arrays import Flags, Floats, Integers
from visitant.numerics.jit import jit_kernel
from visitant.survival.cox_regression.intervals import Intervals

_RELATIVE_TOLERANCE = float(np.sqrt(np.finfo(float).eps))
_MIN_TOLERANCE_ULPS = 16
_MAX_INTEGER_TOLERANCE = 0.25
_HASH_BITS = 21


class FrameReader:
    """Each method validates the column that it reads."""

    def __init__(self, frame: Any) -> None:
        # While this copy exists, copy-on-write isolates its arrays from edits of the user's frame.
        self.frame = convert_to_pandas(frame).rename(columns=str)
        self.validate_rows = partial(validate_rows, self.frame.index)

    def get_column(self, name: str) -> pd.Series:
        return self.frame[require_name(str(name), self.frame.columns, "The frame", "column")]

    def validate_finite(self, values: Floats, name: str) -> Floats:
        problem = "the value is missing or infinite. Impute it, or drop the row."
        self.validate_rows(~np.isfinite(values), name, problem)
        return values

    def read_numbers(self, name: str) -> np.ndarray:
        """Finite numbers, in the column's dtype if that is a NumPy integer or bool."""
        cells = decode_categories(self.get_column(name))
        if not is_numeric_dtype(cells.dtype) or cells.dtype.kind == "c":
            raise InputError(f"Column {name!r} has dtype {cells.dtype}. Convert it to numbers.")
        if isinstance(cells.dtype, np.dtype) and cells.dtype.kind != "f":
            return np.asarray(cells)
        return self.validate_finite(cells.astype(float).to_numpy(), name)

    def read_floats(self, name: str) -> Floats:
        return self.read_numbers(name).astype(float, copy=False)

    def factorize_column(self, name: str) -> tuple[Integers, pd.Index]:
        cells = self.get_column(name)
        if is_integer_dtype(cells.dtype) and isinstance(cells.dtype, np.dtype):
            values = cells.to_numpy()
            if (values[1:] >= values[:-1]).all():  # Sorted ids need no hash table.
                is_first = np.append(True, values[1:] != values[:-1])
                return is_first.cumsum(dtype=np.int32) - 1, pd.Index(values[is_first], name=name)
        codes, labels = pd.factorize(cells)
        self.validate_rows(codes < 0, name, "the value is missing. Impute it, or drop the row.")
        return codes.astype(np.int32), pd.Index(labels, name=name)

    def read_times(self, start: str | None, stop: str) -> tuple[Floats, Floats]:
        """Start and stop times; with no `start` column, every start is −∞."""
        stops = self.read_floats(stop)
        if start is None:
            self.validate_rows(stops < 0, stop, "a duration cannot be negative. Correct it.")
            return np.full(len(stops), -np.inf), stops
        starts = self.read_floats(start)
        problem = f"it is not after {start!r}, so the row is never at risk. Correct or remove it."
        self.validate_rows(stops <= starts, stop, problem)
        return starts, stops

    def read_intervals(
        self, start: str | None, stop: str, event: str, weights: str | None
    ) -> tuple[Intervals, float]:
        """The rows with near ties merged, and the tolerance within which times are tied."""
        starts, stops, tolerance = merge_near_ties(*self.read_times(start, stop))
        events = self.read_events(event)
        problem = (
            f"it is within rounding error ({tolerance:.2g}) of {start!r}, so the row is not at "
            "risk for its own event. Correct or remove it."
        )
        self.validate_rows(events & (stops == starts), stop, problem)
        weight = None if weights is None else self.read_weights(weights)
        return Intervals(starts, stops, events, weight=weight), tolerance

    def read_events(self, name: str) -> Flags:
        values = self.read_numbers(name)
        event: Flags = values == 1
        self.validate_rows(~event & (values != 0), name, "an event must be 0 or 1. Recode it.")
        return event

    def read_weights(self, name: str) -> Floats:
        weights = self.read_floats(name)
        self.validate_rows(weights <= 0, name, "a weight must be positive. Correct or drop it.")
        return weights

    def find_start_column(self, start: str | None) -> str | None:
        """None if the default column ``start`` is absent: ``stop`` is then a duration."""
        is_absent = start == "start" and "start" not in self.frame.columns.str.strip().str.lower()
        return None if is_absent else start

    def validate_no_overlap(
        self, name: str, subject: Integers, start: Floats, stop: Floats
    ) -> None:
        last_stop = np.full(subject.max() + 1, -np.inf)
        if _find_overlap(subject, start, stop, last_stop.copy()) < 0:
            return
        order = np.argsort(start)  # Unsorted rows give false positives above.
        if (index := _find_overlap(subject[order], start[order], stop[order], last_stop)) >= 0:
            problem = (
                f"{self.get_column(name).iloc[order[index]]} has overlapping intervals. Correct "
                "them, name the column of subject ids with subject=, or pass subject=False."
            )
            self.validate_rows(np.arange(len(start)) == order[index], name, problem)


@jit_kernel()
def _find_overlap(subject: Integers, start: Floats, stop: Floats, last_stop: Floats) -> int:
    for row in range(len(subject)):
        if stop[row] > start[row]:  # Merging near ties can empty an interval.
            if start[row] < last_stop[subject[row]]:
                return row
            last_stop[subject[row]] = stop[row]
    return -1


def merge_near_ties(start: Floats, stop: Floats) -> tuple[Floats, Floats, float]:
    """The times with each run of near ties set to its minimum, and the tolerance that was used."""
    # Most starts repeat the previous row's stop, and need not be sorted again.
    is_new = np.append(True, start[1:] != stop[:-1]) & np.isfinite(start)
    distinct = np.unique(np.append(stop, start[is_new]))
    tolerance = _compute_tolerance(distinct)
    tied = np.flatnonzero(np.diff(distinct) <= tolerance)
    if not len(tied):
        return start, stop, tolerance
    run_starts = np.maximum.accumulate(np.where(np.diff(tied, prepend=-2) > 1, tied, 0))
    old_times, new_times = distinct[tied + 1], distinct[run_starts]
    start, stop = (_replace_times(times, old_times, new_times) for times in (start, stop))
    return start, stop, tolerance


def _replace_times(times: Floats, old: Floats, new: Floats) -> Floats:
    """The times, with each value of the sorted array `old` replaced by that of `new`."""
    # Few times change, and a filter on their hashes is much faster than a search for every row.
    may_change = np.zeros(2**_HASH_BITS, bool)
    may_change[_hash_times(old)] = True
    rows = np.flatnonzero(may_change[_hash_times(times)])
    index = old.searchsorted(times[rows]).clip(max=len(old) - 1)
    replaced = times.copy()
    replaced[rows] = np.where(old[index] == times[rows], new[index], times[rows])
    return replaced


def _hash_times(times: Floats) -> Integers:
    bits = (times + 0.0).view(np.uint64)  # Adding 0 turns -0.0 into 0.0.
    bits *= np.uint64(0x9E3779B97F4A7C15)
    bits >>= np.uint64(64 - _HASH_BITS)
    return bits.view(np.int64)


def _compute_tolerance(distinct: Floats) -> float:
    """R's tolerance, 1.5e-8 · max(1, mean |time|), but capped so that it ties no exact times.

    R ties Unix times that are 25 seconds apart. Here the range bounds the scale, and integers
    are exact.
    """
    scale = max(1, min(np.abs(distinct).mean(), distinct[-1] - distinct[0]))
    rounding_error = _MIN_TOLERANCE_ULPS * np.spacing(np.abs(distinct[[0, -1]]).max())
    tolerance = float(max(_RELATIVE_TOLERANCE * scale, rounding_error))
    if tolerance > _MAX_INTEGER_TOLERANCE and (distinct == distinct.round()).all():
        return _MAX_INTEGER_TOLERANCE
    return tolerance
