"""Conversion of a column to ids, labels, flags or numbers, once for each unique value."""

from collections.abc import Collection, Iterable

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.api.types import is_float_dtype, is_numeric_dtype

from visitant.io.names import format_names
from visitant.io.table import Table
from visitant.numerics.arrays import Flags, Floats, Integers

# Markers of an empty cell, and of an unknown value.
_NULLS = ("", "na", "<na>", "nan", "nat", "null", "(null)", "\\n")
_UNKNOWN = ("n/a", "#n/a", "?", "-", "--", "–", "—")
_FLAGS = dict.fromkeys(("1", "true", "t", "yes", "y", "x"), 1.0)
_FLAGS |= dict.fromkeys(("0", "false", "f", "no", "n"), 0.0)
_NUMBER = r"[+-]?(?:(?:\d+|[1-9]\d{{0,2}}(?:[{group}]\d{{3}})+)(?:[{point}]\d*)?|[{point}]\d+)"
_EXPONENT = r"(?:[eE][+-]?\d{1,2})?"
_SPREADSHEET_ERROR = r"#(?:DIV/0!|REF!|VALUE!|NUM!|NULL!|NAME\?|SPILL!|##+)"
_SAMPLE_ROWS = 1000
_FULL_WIDTH = {code + 0xFEE0: code for code in range(ord("!"), ord(":"))}  # digits, punctuation
_EMAIL = r"[^@\s]+@[^@\s]+\.[A-Za-z]{2,}"


def factorize_text(cells: pd.Series) -> tuple[Integers, pd.Series]:
    """Return each row's code, and the unique values as normalized text or missing."""
    codes, text = _factorize_verbatim(cells)
    return codes, text.mask(_is_blank(text))


def is_null(cells: pd.Series) -> Flags:
    """Mark the empty cells. A marker of an unknown value, such as ``?``, is not null."""
    codes, text = _factorize_verbatim(cells)
    return np.asarray(text.fillna("").str.lower().isin(_NULLS))[codes]


def _is_blank(text: pd.Series) -> pd.Series:
    return text.str.lower().isin(_NULLS + _UNKNOWN)


def _factorize_verbatim(cells: pd.Series) -> tuple[Integers, pd.Series]:
    sample = cells.iloc[:_SAMPLE_ROWS]
    if cells.dtype == "str" and 3 * _find_run_starts(sample).sum() < len(sample):
        starts = _find_run_starts(cells)  # Run-length encoding is faster than hashing here.
        codes, text = _factorize_verbatim(cells[starts])
        return codes[starts.cumsum() - 1], text
    try:
        codes, values = pd.factorize(cells, use_na_sentinel=False)
    except TypeError:  # Lists and dictionaries are unhashable.
        codes, values = pd.factorize(cells.map(str))
    if isinstance(values.dtype, pd.ArrowDtype):
        values = values.astype("string[pyarrow]")
    return codes, normalize_text(pd.Series(values).astype("str"))


def _find_run_starts(text: pd.Series) -> Flags:
    return np.append(True, text.array[1:] != text.array[:-1])


def normalize_text(text: pd.Series) -> pd.Series:
    """Strip whitespace, apply NFC normalization, and replace no-break spaces."""
    if (is_non_ascii := ~text.str.isascii() & text.notna()).any():
        text = text.copy()
        text[is_non_ascii] = text[is_non_ascii].str.normalize("NFC").str.replace("\xa0", " ")
    return text.str.strip()


def _has_character(text: pd.Series, characters: str) -> bool:
    """Scan the raw bytes, which is much faster than a regular expression."""
    data = [chunk.buffers()[2] for chunk in pa.chunked_array(text).chunks]
    return any(b in item for item in map(bytes, filter(None, data)) for b in characters.encode())


def _strip_zero_decimals(text: pd.Series) -> pd.Series:
    """Convert ``7.0000`` to ``7``. ``7.000`` may mean 7000, unless all decimals are zero."""
    if not _has_character(text, ".,"):
        return text
    stripped = text.str.replace(r"^(-?\d+)[.,]0+$", r"\1", regex=True)
    if text.str.endswith((".000", ",000")).any():
        is_grouped = text.str.fullmatch(r"-?[1-9]\d{0,2}[.,]\d{3}")
        if (text.str.fullmatch(r"[\d.,]+") & (stripped == text)).any():
            return stripped.mask(is_grouped, text)
    return stripped


def normalize_ids(text: pd.Series) -> pd.Series:
    """Strip zero decimals, and convert e-mail addresses to lower case."""
    if _has_character(text, "@"):
        text = text.mask(text.str.fullmatch(_EMAIL), text.str.lower())
    return _strip_zero_decimals(text)


def format_ids(ids: Iterable[object]) -> list[str]:
    """Normalize user-supplied ids as `read_ids` does."""
    return list(normalize_ids(normalize_text(pd.Series(list(map(str, ids)), dtype="str"))))


def to_categorical(codes: Integers, text: pd.Series) -> pd.Categorical:
    """Return ``text[codes]`` with sorted categories."""
    if not text.hasnans and (text.array[:-1] < text.array[1:]).all():  # As in a partition.
        return pd.Categorical.from_codes(codes, pd.Index(text), validate=False)
    merged, labels = pd.factorize(text, sort=True)
    return pd.Categorical.from_codes(merged[codes], labels, validate=False)


def read_labels(table: Table, column: str) -> pd.Categorical:
    """Read labels, missing where blank. Case variants take the most frequent form."""
    codes, verbatim = _factorize_verbatim(table.frame[column])
    text, counts = verbatim.mask(_is_blank(verbatim)), np.bincount(codes)
    is_null_marker = text.isna() & verbatim.fillna("").ne("")  # NA may have meant North America.
    markers, count = format_names(verbatim[is_null_marker].unique()), counts[is_null_marker].sum()
    table.add_note(f"Cells in {column!r} that say {markers}, taken as blank", count)
    sorted_text = text.iloc[np.argsort(-counts, kind="stable")]
    folded = sorted_text.str.normalize("NFKC").str.lower()
    canonical = sorted_text.groupby(folded, sort=False).transform("first").sort_index()
    note = f"Spellings in {column!r} that differ only in case or width, merged into the commonest"
    table.add_note(note, text.nunique() - canonical.nunique())
    return to_categorical(codes, _strip_zero_decimals(canonical.astype("str")))


def read_ids(table: Table, column: str, null_ids: Collection[str] = ()) -> pd.Categorical:
    """Read ids as normalized text, missing where blank or in `null_ids`."""
    cells = table.frame[column]
    codes, text = factorize_text(cells)
    ids = normalize_ids(text)
    is_rounded, is_error = np.zeros((2, len(text)), dtype=bool)
    if _has_character(text, "+#"):
        is_rounded |= text.str.fullmatch(r"-?\d(?:[.,]\d+)?[eE]\+\d+").to_numpy()
        is_error |= text.str.fullmatch(_SPREADSHEET_ERROR).to_numpy()
    if is_float_dtype(cells.dtype):
        bits, digits = (24, 7) if cells.dtype.itemsize == 4 else (53, 15)
        is_rounded |= text.astype(float).abs().ge(2.0**bits).to_numpy()
        is_rounded |= (ids.str.contains(".", regex=False) & (ids.str.len() > digits)).to_numpy()
    # A spreadsheet keeps 15 digits of a number, and writes zeros for the rest.
    long_ids = ids[ids.str.len().gt(15) & ids.str.isdigit()]
    if long_ids.str.fullmatch(r"\d{15}0+").all() and long_ids.str[14].nunique() > 4:
        is_rounded[long_ids.index] = True
    problem = "is an id that lost digits when stored as a number"
    table.validate_rows(is_rounded[codes], column, problem, "Export it again as text.")
    problem = "is a spreadsheet's error, not an id"
    table.validate_rows(is_error[codes], column, problem, "Correct it, or leave it blank.")
    return to_categorical(codes, ids.mask(text.str.lower().eq("none") | ids.isin(null_ids)))


def parse_flags(table: Table, column: str) -> tuple[Floats, Flags]:
    """Return 1, 0 or NaN for each row, and a mask of the invalid cells."""
    cells = table.frame[column]
    if is_numeric_dtype(cells.dtype):
        values = cells.to_numpy(float, na_value=np.nan)
        is_invalid = (values != 0) & (values != 1) & ~np.isnan(values)
        return np.where(is_invalid, np.nan, values), is_invalid
    codes, text = factorize_text(cells)
    values = _strip_zero_decimals(text).str.lower().map(_FLAGS).to_numpy(float)
    return values[codes], (np.isnan(values) & text.notna().to_numpy())[codes]


def read_flags(table: Table, column: str, remedy: str = "Correct it.") -> Floats:
    """Read 1, yes or TRUE as 1; 0, no or FALSE as 0; and a blank as NaN."""
    values, is_invalid = parse_flags(table, column)
    table.validate_rows(is_invalid, column, "is not 0 or 1 (or yes/no, TRUE/FALSE)", remedy)
    return values


def parse_numbers(table: Table, column: str) -> tuple[Floats, Flags]:
    """Return a number or NaN for each row, and a mask of the invalid cells."""
    cells = table.frame[column]
    if is_numeric_dtype(cells.dtype):
        values = cells.to_numpy(float, na_value=np.nan)
        return np.where(np.isinf(values), np.nan, values), np.isinf(values)
    codes, text = factorize_text(cells)
    with_point, with_comma = _parse_both_notations(text)
    comma_margin = with_comma.count() - with_point.count()
    if comma_margin == 0 and (with_point != with_comma)[with_point.notna()].any():
        all_text = factorize_text(pd.concat([table.loaded[column], table.sample[column]]))[1]
        point_count, comma_count = map(pd.Series.count, _parse_both_notations(all_text))
        comma_margin = comma_count - point_count
    # Files with different separators may also have different decimal marks.
    is_undetermined = comma_margin == 0 or len(table.separators) > 1
    if is_undetermined and table.decimal:
        comma_margin = 1 if table.decimal == "," else -1
    elif is_undetermined:
        is_ambiguous = with_point.notna() & with_comma.notna() & (with_point != with_comma)
        if is_ambiguous.any() and not _has_decimal_comma_evidence(table):
            is_ambiguous &= text.str.contains(",")
        problem = "could have a decimal mark or a thousands mark, and no other row determines which"
        remedy = "Pass decimal='.' or decimal=',' (--decimal)."
        table.validate_rows(is_ambiguous.to_numpy()[codes], column, problem, remedy)
    values = (with_comma if comma_margin > 0 else with_point).to_numpy()
    return values[codes], (np.isnan(values) & text.notna().to_numpy())[codes]


def _parse_both_notations(text: pd.Series) -> tuple[pd.Series, pd.Series]:
    """Parse `text` with a decimal point, and with a decimal comma."""
    if not (text.str.isascii() | text.isna()).all():
        text = text.str.translate(_FULL_WIDTH)
    stripped = text.str.replace("[$€£¥\u202f'’ ]", "", regex=True).str.replace("−", "-")
    stripped = stripped.str.replace(r"^\((.*)\)$", r"-\1", regex=True)  # Accounting notation.
    return _parse_notation(stripped, ".", ","), _parse_notation(stripped, ",", ".")


def _has_decimal_comma_evidence(table: Table) -> bool:
    """Whether 1.234 is ambiguous: the separator is a semicolon, or a column has decimal commas."""
    if ";" in table.separators:
        return True
    for _, cells in table.loaded.iloc[:_SAMPLE_ROWS].items():
        text = factorize_text(cells)[1]
        with_point, with_comma = _parse_both_notations(text)
        if with_point.count() < with_comma.count() == text.count():
            return True
    return False


def _parse_notation(text: pd.Series, point: str, group: str) -> pd.Series:
    is_match = text.str.fullmatch(_NUMBER.format(point=point, group=group) + _EXPONENT)
    return text.where(is_match).str.replace(group, "").str.replace(point, ".").astype(float)


def read_numbers(table: Table, column: str) -> Floats:
    """Read finite numbers, NaN where blank."""
    values, is_invalid = parse_numbers(table, column)
    table.validate_rows(is_invalid, column, "is not a number", "Correct it, or leave it blank.")
    return values


def has_code_values(table: Table, column: str) -> bool:
    """Whether some value, such as ``007``, would lose digits as a number."""
    cells = table.frame[column]
    if is_numeric_dtype(cells.dtype):
        return False
    return bool(factorize_text(cells)[1].str.fullmatch(r"0\d+|\d{16,}").any())
