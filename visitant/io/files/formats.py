"""Readers of delimited text, workbooks and JSON. The header is located by its column names."""

import csv
import io
import json
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

import charset_normalizer
import numpy as np
import pandas as pd
import pyarrow as pa
from python_calamine import CalamineSheet, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from visitant.errors import InputError
from visitant.io.files.paths import SEPARATORS, open_decompressed
from visitant.io.files.records import RecordParser
from visitant.io.files.sizes import check_text_size
from visitant.io.frames import normalize_cells
from visitant.io.names import format_names, normalize_name
from visitant.io.table import Chunk, ReadRequest

HEADER_SEARCH_ROWS = 50
HEADER_SEARCH_CHARACTERS = 100_000
_EMPTY_MESSAGE = "is empty. It needs a header and a row for each record."
_TOTAL_ROW = re.compile(r"(?i)\s*(?:grand )?(?:totals?|sum):?(?:\s|(?<=\s)--?|[\d.,$€£%])*")
_MIN_COLUMN_OVERLAP = 0.75  # Jaccard index of the columns of sheets that form one table


def read_delimited(path: Path, request: ReadRequest) -> Chunk:
    """Read a delimited text file, which may be compressed."""
    text, notes = _read_text(path, request.encoding, request.header_only)
    lines = list(islice(io.StringIO(text[:HEADER_SEARCH_CHARACTERS], ""), HEADER_SEARCH_ROWS))
    if not "".join(lines).strip():
        raise InputError(f"{path} {_EMPTY_MESSAGE}")
    # Parse each line separately, so that an unmatched quote in a title cannot hide the header.
    grids = {s: [next(csv.reader([line], delimiter=s)) for line in lines] for s in SEPARATORS}
    separator, offset = _find_header(grids, request.get_names())
    rows = csv.reader(lines[offset:], delimiter=separator)
    column_count = len(next(rows))  # A quoted column name may span several lines.
    start, end = (sum(map(len, lines[:line])) for line in (offset, offset + rows.line_num))
    text = text[start : end if request.header_only else None]
    parser = RecordParser(str(path), text, separator, column_count, offset)
    chunk = _build_chunk(str(path), parser.parse_records(), parser.blank_line_count)
    if joined_rows := parser.joined_rows:
        notes.append(
            f"Records in {path} that a stray line break had split, mended (the first is row "
            f"{joined_rows[0]}): {len(joined_rows):,}"
        )
    return replace(chunk, separator=separator, notes=notes, split_values=parser.split_values)


def read_workbook(path: Path, request: ReadRequest) -> Iterator[Chunk]:
    """Read the sheet named as the table, or else the best match and all sheets with its columns."""
    with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as workbook:
        metadata = [s for s in workbook.sheets_metadata if s.typ == SheetTypeEnum.WorkSheet]
        names = [item.name for item in metadata]
        sheets = {name: workbook.get_sheet_by_name(name, load_merged_cells=True) for name in names}
    visible = [item.name for item in metadata if item.visible == SheetVisibleEnum.Visible]
    expected, additive = request.get_names(), request.get_names(request.roles.additive)
    previews = {name: _format_cells(sheets[name], request, HEADER_SEARCH_ROWS) for name in names}
    offsets = {name: _find_header({name: previews[name]}, expected)[1] for name in names}
    headers = {n: set(map(normalize_name, previews[n][offsets[n]])) - {""} for n in names}
    named = [n for n in names if normalize_name(n) == request.roles.table and headers[n] & expected]
    best, _ = _find_header({name: previews[name] for name in named or visible + names}, expected)

    def is_same_table(name: str) -> bool:
        shared, total = len(headers[name] & headers[best]), len(headers[name] | headers[best])
        return name in visible and best not in named and shared >= _MIN_COLUMN_OVERLAP * total

    selected = [name for name in names if name == best or is_same_table(name)]
    notes = [f"Of the sheets in {path}, {format_names(map(repr, selected))} are read as one table"]
    if len(selected) == 1:
        notes = [f"Of the sheets in {path}, only {best!r} is read"] * (len(names) > 1)
    for name in selected:
        grid = pd.DataFrame(_format_cells(sheets[name], request), dtype="str")
        for (top, left), (bottom, _) in sheets[name].merged_cell_ranges:
            # Repeat a merged cell in each of its rows, unless its column is summed.
            is_data = offsets[name] < top < len(grid) and left < grid.shape[1]
            if is_data and normalize_name(grid.iat[offsets[name], left]) not in additive:
                grid.iloc[top : bottom + 1, left] = grid.iat[top, left]
        grid.index += 1
        source = f"{path}, sheet {name!r}" if len(selected) > 1 else str(path)
        yield replace(_build_chunk(source, grid.iloc[offsets[name] :], 0), notes=notes)


def _format_cells(
    sheet: CalamineSheet, request: ReadRequest, row_count: int | None = None
) -> list[list[str]]:
    def format_cell(cell: object) -> str:
        if isinstance(cell, float):
            return str(cell).removesuffix(".0").replace(".", request.decimal or ".")
        return str(getattr(cell, "value", cell))  # An error cell's value is its text, as #REF!.

    rows = sheet.to_python(skip_empty_area=False, nrows=row_count, preserve_errors=True)
    return [list(map(format_cell, row)) for row in rows] or [[]]


def read_json(path: Path, request: ReadRequest) -> Chunk:
    """Read JSON Lines or an array of objects. Nested keys become columns such as ``device.id``."""
    text, notes = _read_text(path, request.encoding)
    # Numbers stay text, since a float would round an id.
    decimal = request.decimal or "."
    decoder = json.JSONDecoder(parse_int=str, parse_float=lambda text: text.replace(".", decimal))
    records, end, non_space = [], 0, re.compile(r"\S")
    try:
        while start := non_space.search(text, end):
            value, end = decoder.raw_decode(text, start.start())
            records += value if isinstance(value, list) else [value]
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}. Correct it.") from error
    if not records or not all(isinstance(record, dict) for record in records):
        raise InputError(f"{path} needs an object for each record, in JSON Lines or an array.")
    arrays = [value for value in records[0].values() if value and isinstance(value, list)]
    has_roles = request.get_names(request.roles.required) & set(map(normalize_name, records[0]))
    if len(records) == len(arrays) == 1 and not has_roles and isinstance(arrays[0][0], dict):
        records = arrays[0]  # An API response, such as {"data": [...]}.
    frame = pd.json_normalize(records).set_axis(pd.RangeIndex(1, len(records) + 1))
    return Chunk(str(path), frame.apply(normalize_cells), {}, notes=notes)


def _read_text(
    path: Path, encoding: str | None, header_only: bool = False
) -> tuple[str, list[str]]:
    """Return the decoded file, and a note if its encoding was inferred."""
    buffer = io.BytesIO()
    with pa.OSFile(str(path)) as file, open_decompressed(file, path) as stream:
        while block := stream.read(1 << 22):
            buffer.write(block)
            check_text_size(buffer.tell(), path)
            if header_only:
                break
    data = buffer.getvalue()
    while header_only and block and not data[-1:].isascii():  # End on a character boundary.
        data = data[:-2]
    try:
        if encoding:
            return data.decode(encoding, "ignore" if header_only else "strict").lstrip("\ufeff"), []
    except (LookupError, UnicodeError) as error:
        raise InputError(f"{path} cannot be read with encoding={encoding!r}: {error}.") from error
    # With a one-character sample, the library tests only the validity of each encoding. With a
    # larger sample or more encodings, it misdetects short non-ASCII labels.
    decoded = charset_normalizer.from_bytes(
        data,
        steps=1,
        chunk_size=1,
        threshold=10,
        cp_isolation=["utf_8", "utf_16", "cp1252"],
        preemptive_behaviour=False,
    ).best()
    remedy = "name another encoding with encoding= (--encoding)"
    if decoded is None or "\0" in (text := str(decoded)):
        raise InputError(
            f"{path} is not text in UTF-8. Save it as CSV (UTF-8), xlsx or Parquet, or {remedy}."
        )
    note = f"{path} is not UTF-8, and is read as Windows-1252; {remedy}"
    return text, [note] * (decoded.encoding == "cp1252")


def _find_header(grids: dict[str, list[list[str]]], expected: Collection[str]) -> tuple[str, int]:
    """Return the grid key and row with the most `expected` names, then the most nonblank cells."""

    def score_row(location: tuple[str, int]) -> tuple[int, int]:
        names = [normalize_name(cell) for cell in grids[location[0]][location[1]] if cell.strip()]
        return len(set(names).intersection(expected)), len(names)

    return max(((key, row) for key in grids for row in range(len(grids[key]))), key=score_row)


def _build_chunk(source: str, grid: pd.DataFrame, blank_line_count: int) -> Chunk:
    if grid.empty:
        raise InputError(f"{source} {_EMPTY_MESSAGE}")
    header = [cell.strip() for cell in grid.iloc[0]]
    rows = grid.iloc[1:].set_axis(header, axis="columns")
    is_empty, is_header = _mark_equal_rows(rows, [""] * len(header)), _mark_equal_rows(rows, header)
    is_header &= ~is_empty
    empty_count = blank_line_count + int(is_empty.sum())
    dropped_rows = {"empty": empty_count, "the header again": int(is_header.sum())}
    if (is_empty | is_header).any():
        rows = rows[~(is_empty | is_header)]
    if len(rows) and _TOTAL_ROW.fullmatch(" ".join(rows.iloc[-1])):
        rows, dropped_rows["a total"] = rows.iloc[:-1], 1
    # Drop the unnamed, empty columns that trailing separators or margins produce.
    is_used = [bool(n) or rows.iloc[:, i].str.strip().ne("").any() for i, n in enumerate(header)]
    return Chunk(source, rows.loc[:, is_used], dropped_rows)


def _mark_equal_rows(rows: pd.DataFrame, cells: Sequence[str]) -> np.ndarray:
    is_equal = np.ones(len(rows), dtype=bool)
    for index, cell in enumerate(cells):
        is_equal[is_equal] = rows.iloc[:, index][is_equal].str.strip().eq(cell)
    return is_equal
