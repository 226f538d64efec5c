"""Size estimates from a file's footer or first megabytes, and their validation before reading."""

import os
import zipfile
from collections.abc import Iterable
from dataclasses import astuple, dataclass
from operator import add
from pathlib import Path
from typing import Self

import pyarrow as pa
import pyarrow.parquet

from visitant.errors import InputError
from visitant.io.files import paths
from visitant.io.limits import (
    MAX_ROWS,
    MAX_TEXT_BYTES,
    check_limit,
    format_gigabytes,
    get_total_memory,
)
from visitant.io.names import format_names

_REMEDY = "Export a shorter period, or fewer columns."
_SAMPLE_BYTES = 1 << 22
# Peak bytes while reading, fitted to the runs of `python -m benchmarks.reading`.
_BASE_BYTES, _BYTES_PER_ROW, _BYTES_PER_CELL, _TEXT_COPIES = 0.19e9, 55, 20, 4
_JSON_CELL_FACTOR = 6  # Each JSON value is a Python object while it is read.


@dataclass(frozen=True)
class TableSize:
    """Row, cell and uncompressed byte counts. They are estimates for a text file."""

    row_count: int = 0
    cell_count: int = 0
    text_bytes: int = 0

    def __add__(self, other: Self) -> Self:
        return type(self)(*map(add, astuple(self), astuple(other), strict=True))

    @property
    def peak_bytes(self) -> float:
        """The estimated peak memory of a process that reads the table."""
        converted = _BYTES_PER_ROW * self.row_count + _BYTES_PER_CELL * self.cell_count
        return _BASE_BYTES + max(converted + self.text_bytes, _TEXT_COPIES * self.text_bytes)


def estimate_file_size(path: Path) -> TableSize:
    if paths.get_format(path) in paths.PARQUET:
        footer = pyarrow.parquet.read_metadata(path)
        return TableSize(footer.num_rows, footer.num_rows * footer.num_columns)
    if path.suffix.lower() in paths.WORKBOOK:
        with zipfile.ZipFile(path) as archive:
            return TableSize(text_bytes=sum(member.file_size for member in archive.infolist()))
    with pa.OSFile(str(path)) as file, paths.open_decompressed(file, path) as stream:
        sample = stream.read(_SAMPLE_BYTES)
        scale = file.size() / max(file.tell(), 1)
    if paths.get_format(path) in paths.JSON:
        row_count, cell_count = sample.count(b"{"), sample.count(b":") * _JSON_CELL_FACTOR
    else:
        row_count = max(sample.count(b"\n"), sample.count(b"\r"))
        cell_count = row_count + max(sample.count(item.encode()) for item in paths.SEPARATORS)
    return TableSize(*(round(count * scale) for count in (row_count, cell_count, len(sample))))


def estimate_file_sizes(source: str | os.PathLike[str]) -> dict[Path, TableSize]:
    """Estimate the size of each file that `source` matches."""
    sizes = {}
    for path in paths.find_paths(source):
        with paths.translate_read_errors(path):
            sizes[path] = estimate_file_size(path)
    return sizes


def check_sizes(sources: Iterable[object]) -> None:
    """Raise if a file exceeds a size limit, or if all `sources` together exceed the memory."""
    names = [os.fspath(source) for source in sources if isinstance(source, str | os.PathLike)]
    total = TableSize()
    for name in names:
        sizes = estimate_file_sizes(name)
        for path, size in sizes.items():
            if path.suffix.lower() not in paths.CODECS:  # `_read_text` checks compressed files.
                check_text_size(size.text_bytes, path)
        check_row_count(table := sum(sizes.values(), TableSize()), name)
        total += table
    if total.peak_bytes > get_total_memory():
        required, available = map(format_gigabytes, (total.peak_bytes, get_total_memory()))
        raise InputError(
            f"Reading {format_names(names)} would take about {required} of memory, and this "
            f"machine has {available}. {_REMEDY}"
        )


def check_row_count(size: TableSize, source: str) -> None:
    description = f"rows are in {source} (about {format_gigabytes(size.peak_bytes)} of memory)"
    check_limit(size.row_count, MAX_ROWS, description, _REMEDY)


def check_text_size(size: int, path: Path) -> None:
    description = f"or more bytes of text are in {path}"
    check_limit(size, MAX_TEXT_BYTES, description, "Save it as Parquet, or split it.")
