"""A command's output directory, in which only unchanged outputs of earlier runs are replaced.

A manifest records each output's checksum. It is append-only, so concurrent runs need no lock and an
interrupted run invalidates no entry.
"""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from visitant.errors import InputError
from visitant.io.atomic_write import expand_path, stage_files

if TYPE_CHECKING:
    import pandas as pd

MANIFEST_NAME = ".visitant.sha256"
# Prefixes that start a formula. A signed number needs no escaping.
FORMULA = r"\s*[=@+＝＠＋－-]|[\t\r]"
SIGNED_NUMBER = r"[+-][\d.]+(?:[eE][+-]?\d+)?"


def validate_outputs(output_directory: Path, names: Iterable[str], *arguments: object) -> None:
    """Raise before a long fit if `write_outputs` would fail after it, or replace an input.

    `arguments` are the command's paths, globs and option groups; any text in them may name a file.
    """
    output_directory = expand_path(output_directory)
    paths = [output_directory / name for name in names]
    copies = [path.with_suffix(".parquet") for path in paths if path.suffix == ".csv"]
    patterns = list(_iterate_paths(arguments))
    for path in [*paths, *filter(is_unchanged_output, copies)]:
        if any(_is_matched(path, pattern) for pattern in patterns):
            raise InputError(
                f"The results would replace your table {path}, which this command reads. "
                "Choose another --out."
            )
    _validate_replaceable(paths)
    ancestors = [output_directory, *output_directory.parents]
    created_directories = list(takewhile(lambda path: not path.exists(), ancestors))
    with stage_files(output_directory):
        pass
    for directory in created_directories:
        with suppress(OSError):  # A concurrent run may have started to use it.
            directory.rmdir()


def validate_simulation_outputs(output_directory: Path, names: Iterable[str]) -> None:
    """Raise unless existing `names` are a simulation's, since real inputs have the same names."""
    existing = [path for name in names if (path := expand_path(output_directory) / name).exists()]
    if existing and not any(path.name.startswith("true_") for path in existing):
        raise InputError(f"This would replace your file {existing[0]}. Choose another --out.")


def write_simulation_outputs(output_directory: Path, files: Mapping[str, Any]) -> None:
    """Apply `write_outputs`, replacing only an earlier simulation."""
    validate_simulation_outputs(output_directory, files)
    write_outputs(output_directory, files)


def write_outputs(output_directory: Path, files: Mapping[str, Any]) -> None:
    """Write all files or none. Each is text, bytes, a frame, or has a `save` method.

    A CSV file with labels that a spreadsheet would evaluate gets an exact copy in Parquet.
    """
    output_directory = expand_path(output_directory)
    with stage_files(output_directory) as staging_directory:
        paths = [
            path
            for name, content in files.items()
            for path in _write_output(staging_directory / name, content)
        ]
        names = [path.name for path in paths]
        _validate_replaceable(output_directory / name for name in names)
        record_outputs(output_directory, paths)
    for name in files:
        copy_path = (output_directory / name).with_suffix(".parquet")
        if name.endswith(".csv") and copy_path.name not in names and is_unchanged_output(copy_path):
            copy_path.unlink(missing_ok=True)  # It is stale.
    print(f"\nWrote {', '.join(names)} to {output_directory}")


def _write_output(path: Path, content: Any) -> list[Path]:
    """Write one output, and return the paths of its files."""
    if isinstance(content, str):
        path.write_text(content, encoding="utf-8")
    elif isinstance(content, bytes):
        path.write_bytes(content)
    elif path.suffix == ".csv":
        escape_spreadsheet_formulas(content).to_csv(path, index=False)
        if has_formula_labels(content):
            # Parquet takes neither mixed types in a column nor column names that are not text.
            mixed = {name: "str" for name, dtype in content.dtypes.items() if dtype == "object"}
            exact_copy = content.astype(mixed).rename(columns=str)
            return [path, *_write_output(path.with_suffix(".parquet"), exact_copy)]
    elif path.suffix == ".parquet":
        content.to_parquet(path, index=False)
    else:
        content.save(path)
    return [path]


def _validate_replaceable(paths: Iterable[Path]) -> None:
    protected_paths = [
        str(path)
        for path in paths
        if path.exists(follow_symlinks=False) and not is_unchanged_output(path)
    ]
    if protected_paths:
        raise InputError(
            f"This would replace your file {', '.join(protected_paths)}, which is not an unchanged "
            "output of an earlier run. Move or delete it, or choose another --out."
        )


def _iterate_paths(arguments: Iterable[object]) -> Iterator[Path]:
    for argument in arguments:
        if isinstance(argument, str | Path):
            yield expand_path(argument)
        elif isinstance(argument, list):
            yield from _iterate_paths(argument)
        elif is_dataclass(argument):
            yield from _iterate_paths(vars(argument).values())


def _is_matched(path: Path, pattern: Path) -> bool:
    """Whether `path` exists, and `pattern` is a name of the same file or a glob that matches it."""
    with suppress(OSError):
        return path.samefile(pattern)
    return path.exists() and path.resolve().full_match(pattern.resolve())


def record_outputs(output_directory: Path, staged_paths: Iterable[Path]) -> None:
    """Record files that are about to be moved into `output_directory`."""
    entries = b"".join(map(_format_entry, staged_paths))
    with (output_directory / MANIFEST_NAME).open("ab") as manifest:
        manifest.write(entries)


def is_unchanged_output(path: Path) -> bool:
    """Whether a command wrote a file with this name and content to this directory."""
    if path.is_symlink():
        return False
    try:
        return _format_entry(path) in path.with_name(MANIFEST_NAME).read_bytes()
    except OSError:
        return False


def _format_entry(path: Path) -> bytes:
    with path.open("rb") as file:
        return f"{hashlib.file_digest(file, 'sha256').hexdigest()}  {path.name}\n".encode()


def has_formula_labels(frame: "pd.DataFrame") -> bool:
    """Whether a spreadsheet would evaluate some label, or drop its sign as in ``+4412``."""
    text_columns = [cells for _, cells in frame.items() if cells.dtype.kind in "OU"]
    return any(
        _list_unique_labels(labels).str.match(FORMULA).any()
        for labels in [frame.columns, *text_columns]
    )


def escape_spreadsheet_formulas(frame: "pd.DataFrame") -> "pd.DataFrame":
    """Prefix an apostrophe to each label that a spreadsheet would evaluate."""

    def escape_labels(labels: Any) -> Any:
        labels, unique = labels.astype("str"), _list_unique_labels(labels)
        formulas = unique[unique.str.match(FORMULA) & ~unique.str.fullmatch(SIGNED_NUMBER)]
        return labels.where(~labels.isin(formulas), "'" + labels) if len(formulas) else labels

    frame = frame.copy(deep=False)
    for index, (_, cells) in enumerate(frame.items()):
        if cells.dtype.kind in "OU":
            frame.isetitem(index, escape_labels(cells))
    return frame.set_axis(escape_labels(frame.columns), axis=1)


def _list_unique_labels(labels: Any) -> Any:
    """Matching a pattern is slow, and most labels repeat."""
    return labels.astype("str").drop_duplicates()
