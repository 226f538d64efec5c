"""Resolution of paths and globs, and opening of compressed files."""

import csv
import glob
import os
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa
from python_calamine import CalamineError

from visitant.errors import InputError

PARQUET, WORKBOOK, JSON = (".parquet", ".pq"), (".xlsx", ".xlsm"), (".json", ".jsonl", ".ndjson")
CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}
SEPARATORS = ",;\t|"
_REMEDY = "Save it again as CSV, xlsx or Parquet."
# Raised for a corrupt file, or one whose content does not match its suffix.
_ERRORS = (OSError, CalamineError, csv.Error, zipfile.BadZipFile, zlib.error, pa.ArrowException)


def get_format(path: Path) -> str:
    """Return the lower-case suffix that precedes any compression suffix."""
    return (path.with_suffix("") if path.suffix.lower() in CODECS else path).suffix.lower()


def find_paths(source: str | os.PathLike[str]) -> list[Path]:
    """Return the sorted paths of a file, a glob or a Parquet dataset."""
    path = Path(source).expanduser()
    # Path.glob does not take an absolute pattern.
    paths = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    if path.is_dir():
        if (path / "_delta_log").exists():
            raise InputError(f"{path} is a Delta table, which keeps deleted rows. Export it.")
        files = (file for file in sorted(path.rglob("*")) if file.suffix.lower() in PARQUET)
        paths = [f for f in files if all(p[0] not in "._" for p in f.relative_to(path).parts)]
        if not paths:
            raise InputError(f"{path} is a directory. Pass a file, or a glob: '{path}/*.csv'.")
    # Spark writes an empty _SUCCESS file beside the data.
    if not (paths := [file for file in paths if file.is_file() and file.name != "_SUCCESS"]):
        raise InputError(f"There is no file {path}. Check the path.")
    return paths


def parse_partition_keys(path: Path) -> dict[str, str]:
    """Parse Hive-style directory names, such as ``event=click``, into column values."""
    pairs = (map(unquote, name.split("=", 1)) for name in path.parent.parts if "=" in name)
    return {key: value.replace("__HIVE_DEFAULT_PARTITION__", "") for key, value in pairs}


@contextmanager
def translate_read_errors(path: Path) -> Iterator[None]:
    """Re-raise a library's error on `path` as `InputError`."""
    try:
        yield
    except _ERRORS as error:
        raise InputError(f"{path} cannot be read ({error}). {_REMEDY}") from error


def open_decompressed(file: pa.NativeFile, path: Path) -> pa.NativeFile:
    """Decompress `file` with the codec that the suffix of `path` implies."""
    return pa.input_stream(file, CODECS.get(path.suffix.lower()))
