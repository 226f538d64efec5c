"""External sample sort of a table into partitions of consecutive user ids.

Each batch of rows is sorted by user and stored. A sample of the ids gives the boundaries, and a
partition is one slice of every batch, so concatenating the partitions preserves the id order.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.api.types import is_integer_dtype

from visitant.errors import InputError
from visitant.io.columns.cells import factorize_text
from visitant.io.table import Chunk, Table
from visitant.numerics.arrays import Integers
from visitant.partitions.collection import Partitions, StorageOptions, StoredPartitions
from visitant.partitions.spill import copy_deeply

SAMPLE_SIZE = 2000
MAX_USER_ROWS = 10_000_000
_CANONICAL_ID = r"^[A-Za-z0-9_-]+$"  # ids that normalization leaves unchanged


# Converts a column to normalized ids, missing where the row is anonymous.
type IdReader = Callable[[Table, str], pd.Categorical]


class _Batch(NamedTuple):
    """Rows sorted by `ids`, then the anonymous rows, which `buckets` assigns to partitions."""

    chunk: Chunk
    ids: pa.Array
    buckets: Integers


class _UncheckedTable(Table):
    """Defers validation to the partition, where invalid rows may be dropped by a filter."""

    def validate_rows(self, *check: object) -> None:
        pass


def split_by_user(
    batches: Iterable[Chunk],
    column: str,
    read_ids: IdReader,
    partition_count: int,
    options: StorageOptions,
    time_column: str | None,
) -> Partitions[Sequence[Chunk]]:
    """Return at most `partition_count` partitions of similar size.

    With a `time_column`, anonymous rows of equal time share a partition, for deduplication.
    """
    sorted_batches = (_sort_batch(chunk, column, read_ids, time_column) for chunk in batches)
    stored = StoredPartitions.from_values(sorted_batches, options)
    sample = pd.concat(stored.map(_sample_ids))
    boundaries = [None, *_choose_boundaries(sample, partition_count), None]
    indices = range(len(boundaries) - 1)
    batch_groups = stored.group_by_indices(range(len(stored)) for _ in indices)
    return batch_groups.map_lazily(partial(_slice_partition, boundaries=boundaries), indices)


def _sort_batch(chunk: Chunk, column: str, read_ids: IdReader, time_column: str | None) -> _Batch:
    frame = chunk.frame
    if isinstance(frame[column].dtype, pd.CategoricalDtype):
        # Every slice would otherwise contain all the batch's categories.
        frame = frame.assign(**{column: frame[column].astype(object).infer_objects()})
    ids = _normalize_ids(frame[column], read_ids)
    with duckdb.connect(config={"temp_directory": ""}) as connection:
        rows = connection.from_arrow(pa.table({"id": ids, "position": np.arange(len(ids))}))
        order = rows.order("id NULLS LAST, position").select("position").fetchnumpy()["position"]
    sorted_ids = ids.take(order[: len(ids) - ids.null_count])
    frame, buckets = frame.take(order), np.arange(ids.null_count)
    if time_column:
        codes, text = factorize_text(frame[time_column].iloc[len(sorted_ids) :])
        buckets = pd.util.hash_pandas_object(text, index=False).to_numpy()[codes]
    return _Batch(replace(chunk, frame=frame), sorted_ids, buckets)


def _normalize_ids(cells: pd.Series, read_ids: IdReader) -> pa.Array:
    """Apply `read_ids`, which is slow, only to the ids that are not canonical already.

    An anonymous id that the sample misses is rare, and is partitioned like any other id.
    """
    if cells.dtype != "str" and not is_integer_dtype(cells.dtype):
        return _read_ids(cells, read_ids)
    text = pa.chunked_array(pa.table({"id": cells})["id"].cast(pa.large_string())).combine_chunks()
    sample = _select_evenly(len(cells))
    anonymous = text.take(sample).filter(_read_ids(cells.iloc[sample], read_ids).is_null())
    is_canonical = pc.ascii_is_alnum(text)  # Several times faster than the pattern.
    if not pc.all(is_canonical).as_py():
        is_canonical = pc.match_substring_regex(text, _CANONICAL_ID)
    is_canonical = pc.and_not(is_canonical, pc.is_in(text, anonymous))
    needs_parsing = pc.invert(is_canonical.fill_null(False))
    if not pc.any(needs_parsing).as_py():
        return text
    parsed = _read_ids(cells[needs_parsing.to_numpy(zero_copy_only=False)], read_ids)
    return pc.replace_with_mask(text, needs_parsing, parsed)


def _read_ids(cells: pd.Series, read_ids: IdReader) -> pa.Array:
    ids = read_ids(_UncheckedTable.from_column(cells, "user"), "user")
    names = pa.array(ids.categories.to_numpy(object), pa.large_string())
    return names.take(pa.array(ids.codes, mask=ids.codes < 0))


def _select_evenly(length: int) -> Integers:
    size = min(length, SAMPLE_SIZE)
    return np.arange(size) * length // max(size, 1)


def _sample_ids(batch: _Batch) -> pd.Series:
    """Return evenly spaced ids, each weighted by the number of rows that it represents."""
    ids = batch.ids.take(_select_evenly(len(batch.ids))).to_pylist()
    return pd.Series(len(batch.ids) / max(len(ids), 1), pd.Index(ids, "str"))


def _choose_boundaries(sample: pd.Series, partition_count: int) -> list[str]:
    rows = sample.groupby(level=0).sum()
    if rows.max() > MAX_USER_ROWS:
        raise InputError(
            f"User {rows.idxmax()[:60]!r} has about {rows.max():,.0f} rows, and the limit is "
            f"{MAX_USER_ROWS:,}. If it means unknown, add it to anonymous_ids= (--anonymous-id)."
        )
    partition = np.floor((rows.cumsum() - rows) * partition_count / max(rows.sum(), 1))
    return list(rows.index[partition.diff() > 0])


def _slice_partition(
    batches: Iterable[_Batch], index: int, boundaries: list[str | None]
) -> list[Chunk]:
    chunks, (lower, upper) = [], boundaries[index : index + 2]
    for chunk, ids, buckets in batches:
        find_index = partial(bisect_left, ids, key=pa.LargeStringScalar.as_py)
        low = 0 if lower is None else find_index(lower)
        high = len(ids) if upper is None else find_index(upper)
        anonymous = len(ids) + np.flatnonzero(buckets % (len(boundaries) - 1) == index)
        rows = np.append(np.arange(low, high), anonymous)
        # `take` copies neither column labels nor categories, and returns a view of all rows.
        frame = chunk.frame.take(rows).set_axis(copy_deeply(chunk.frame.columns), axis="columns")
        if len(rows) in (0, len(chunk.frame)) or (frame.dtypes == "category").any():
            frame = copy_deeply(frame)
        chunks.append(replace(chunk, frame=frame, dropped_rows={} if index else chunk.dropped_rows))
    return chunks
