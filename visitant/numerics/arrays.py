"""Array type aliases, and grouped-array operations that NumPy lacks."""

from collections.abc import Callable, Collection
from operator import getitem
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

type Floats = NDArray[np.float64]
type Integers = NDArray[np.integer]
type Flags = NDArray[np.bool_]
type Gather = Callable[[Any, Any], Any]


def find_top_indices(counts: Integers, max_count: int) -> Integers:
    """Return the sorted indices of the `max_count` largest nonzero counts."""
    return np.sort(np.argsort(-counts, kind="stable")[: min(max_count, np.count_nonzero(counts))])


def is_in(text: pd.Index | pd.Series, values: Collection[str]) -> Flags:
    """Return ``text.isin(values)``, without pandas' per-value conversion in Python."""
    value_set = pa.array(pd.Series(values, dtype="str"))
    return np.array(pc.is_in(pa.array(text, pa.large_string()), value_set), dtype=bool)


def find_indices(labels: pd.Index, text: pd.Index | pd.Series) -> NDArray[np.intp]:
    """Return ``labels.get_indexer(text)`` for text, without pandas' conversion to objects."""
    values, value_set = (pa.array(x, pa.large_string()) for x in (text, labels))
    return np.array(pc.index_in(values, value_set).fill_null(-1), np.intp)


def mark_group_ends(groups: Integers) -> Flags:
    """Mark the last element of each run of equal group indices."""
    return np.diff(groups, append=-1).astype(bool)


def expand_ranges(first: Integers, count: Integers) -> tuple[Integers, Integers]:
    """Return the range index and the value of each element of ``first : first + count``."""
    range_index = np.repeat(np.arange(len(count)), count)
    return range_index, np.arange(len(range_index)) + np.repeat(
        first - (count.cumsum() - count), count
    )


def count_by_code(codes: Integers, code_count: int) -> Integers:
    """Count the occurrences of each code in [0, `code_count`), ignoring -1."""
    return np.bincount(codes + np.intp(1), minlength=code_count + 1)[1:]


def search_sorted_segments(
    values: Any, first: Any, last: Any, limit: Any, depth: int, gather: Gather = getitem
) -> Any:
    """Return the last index in each [`first`, `last`] whose value is <= `limit`, or else `first`.

    Segments have at most 2 ** `depth` elements. `gather` indexes the NumPy or JAX arrays.
    """
    xp, index = values.__array_namespace__(), first
    for level in reversed(range(max(depth, 1))):
        probe = xp.minimum(index + (1 << level), last)
        index = xp.where(gather(values, probe) <= limit, probe, index)
    return index
