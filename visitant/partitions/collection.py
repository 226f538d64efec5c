"""A collection of partitions, in memory or on disk, with map and reduce operations.

A mapped function may be pickled and sent to a cluster, so it should capture no large data.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import attrgetter, call
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet

from visitant.partitions.spill import ScratchDirectory, copy_deeply, load_value, store_value
from visitant.partitions.workers import Scheduler, map_tasks


@dataclass(frozen=True)
class StorageOptions:
    """The parent directory of the stored partitions, and the scheduler that processes them."""

    scratch: str | PathLike[str] | None = None
    scheduler: Scheduler = None


class Partitions[T]:
    """Partitions in memory. Each iterable in `args` supplies one more argument per partition."""

    def __init__(self, *values: T) -> None:
        self._values = values

    def __len__(self) -> int:
        return len(self._values)

    def map[R](self, function: Callable[..., R], *args: Any) -> Iterator[R]:
        """Yield each partition's result, in order."""
        return map(function, self._values, *args, strict=False)

    def map_and_sum[R](self, function: Callable[[T], R]) -> R:
        """Sum the results in order. Tuples add by field, and lists are concatenated."""
        return reduce(_add_results, self.map(function))

    def map_lazily[R](self, function: Callable[..., R], *args: Any) -> "Partitions[R]":
        """Return the results as partitions. Stored partitions recompute them at each use."""
        return Partitions(*self.map(function, *args))

    def map_and_persist[R](self, function: Callable[..., R], *args: Any) -> "Partitions[R]":
        """Compute the results once, and store them as these partitions are stored."""
        return self.map_lazily(function, *args)

    def group_by_indices(self, groups: Iterable[Sequence[int]]) -> "Partitions[Iterable[T]]":
        """Return, for each group of indices, a single-pass iterable of those partitions."""
        return Partitions(*([self._values[index] for index in group] for group in groups))


@dataclass(frozen=True, eq=False, repr=False)
class StoredPartitions[T](Partitions[T]):
    """Partitions on disk, loaded one at a time."""

    _loaders: tuple[Callable[[], Any], ...]
    _options: StorageOptions
    _directory: ScratchDirectory

    @classmethod
    def from_values(cls, values: Iterable[T], options: StorageOptions) -> "StoredPartitions[T]":
        return _write_partitions(options, lambda path: (store_value(v, path) for v in values))

    def __len__(self) -> int:
        return len(self._loaders)

    def map[R](self, function: Callable[..., R], *args: Any) -> Iterator[R]:
        # As a generator, this keeps the files alive until the last result is consumed.
        loaders = self.map_lazily(function, *args).map_lazily(copy_deeply)._loaders
        yield from map_tasks(call, loaders, self._options.scheduler)

    def map_lazily[R](self, function: Callable[..., R], *args: Any) -> "StoredPartitions[R]":
        arguments = zip(self._loaders, *args, strict=True)
        loaders = tuple(partial(_load_and_apply, function, *item) for item in arguments)
        return StoredPartitions(loaders, self._options, self._directory)

    def map_and_persist[R](self, function: Callable[..., R], *args: Any) -> "StoredPartitions[R]":
        results = self.map_lazily(function, *args)
        return _write_partitions(
            self._options, lambda path: results.map(partial(store_value, directory=path))
        )

    def group_by_indices(self, groups: Iterable[Sequence[int]]) -> "StoredPartitions[Any]":
        members = ([self._loaders[index] for index in group] for group in groups)
        return replace(self, _loaders=tuple(partial(map, call, item) for item in members))

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the values themselves, since a pickle may outlive the files."""
        return Partitions, tuple(loader() for loader in self._loaders)


def _write_partitions(
    options: StorageOptions, write: Callable[[Any], Iterable[Any]]
) -> StoredPartitions[Any]:
    directory = ScratchDirectory(options.scratch)
    try:
        loaders = tuple(partial(load_value, path) for path in write(directory.path))
    except BaseException:
        directory.remove()  # A traceback would otherwise keep it alive.
        raise
    return StoredPartitions(loaders, options, directory)


def _load_and_apply(function: Callable[..., Any], loader: Callable[[], Any], *args: Any) -> Any:
    return function(loader(), *args)


def _add_results(first: Any, second: Any) -> Any:
    if not isinstance(first, tuple):
        return first + second
    return getattr(first, "_make", tuple)(map(_add_results, first, second, strict=True))


@dataclass(frozen=True)
class StreamedTable:
    """The concatenation of `frames`, which is written without being held in memory."""

    frames: Partitions[pd.DataFrame]

    def to_parquet(self, path: str | Path, *, index: bool = False) -> None:
        """Write one Parquet file to `path`; `index` includes the frames' index."""
        tables = self.frames.map_and_persist(partial(pa.Table.from_pandas, preserve_index=index))
        # A column that is null throughout one partition has no type there.
        schemas = list(tables.map(attrgetter("schema")))
        schema = pa.unify_schemas(schemas, promote_options="permissive")
        with pyarrow.parquet.ParquetWriter(path, schema) as writer:
            for table in tables.map(lambda table: table.cast(schema)):
                writer.write_table(table)
