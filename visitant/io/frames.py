"""Conversion of NumPy, Arrow, Polars and object data to pandas, one dtype per kind of value."""

from collections.abc import Hashable
from contextlib import suppress
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike
from pandas.api.types import infer_dtype

from visitant.errors import InputError
from visitant.io.names import format_row_count
from visitant.numerics.arrays import Integers, count_by_code


def convert_to_pandas(table: Any) -> pd.DataFrame:
    """Return a nonempty pandas frame with unique column names and normalized dtypes."""
    if not isinstance(table, pd.DataFrame):
        if not hasattr(table, "__arrow_c_stream__"):
            raise InputError(f"Pass a pandas, Polars or Arrow frame, not a {type(table).__name__}.")
        try:
            table = pa.table(table).to_pandas(types_mapper=pd.ArrowDtype)
        except pa.ArrowException as error:
            raise InputError(f"The frame cannot be read as an Arrow table ({error}).") from error
    if table.empty:
        raise InputError("The frame has no rows or no columns.")
    if table.columns.has_duplicates:
        name = table.columns[table.columns.duplicated()][0]
        raise InputError(f"The frame has two columns named {name!r}. Rename or drop one.")
    normalized = table.copy(deep=False)
    for index, (_, cells) in enumerate(table.items()):
        if (converted := normalize_dtype(cells)) is not cells:
            normalized.isetitem(index, converted)
    if isinstance(table.index.dtype, pd.ArrowDtype):
        normalized.index = pd.Index(normalize_dtype(table.index.to_series()))
    return normalized


def validate_rows(index: pd.Index, is_invalid: ArrayLike, column: Hashable, problem: str) -> None:
    """Raise `InputError` for the first row at which `is_invalid` is true."""
    if count := int(np.count_nonzero(is_invalid)):
        location = f"Column {column!r}, at index {index[np.argmax(is_invalid)]}"
        raise InputError(f"{location}{format_row_count(count)}: {problem}")


def normalize_dtype(values: pd.Series) -> pd.Series:
    """Convert to NumPy numbers, booleans or times, to ``str``, or to a categorical of those.

    Integers and booleans with missing values stay nullable, since floats would round long ids.
    Other values, such as lists, stay objects.
    """
    dtype = values.dtype
    if isinstance(dtype, pd.ArrowDtype):
        converted = _convert_arrow(pa.chunked_array(values, dtype.pyarrow_dtype))
        return converted.set_axis(values.index).rename(values.name)
    if isinstance(dtype, pd.CategoricalDtype):
        return values.cat.rename_categories(pd.Index(normalize_dtype(pd.Series(dtype.categories))))
    if isinstance(dtype, pd.SparseDtype):
        return normalize_dtype(values.sparse.to_dense())
    if isinstance(dtype, pd.StringDtype):
        return values.astype("str")
    if dtype == "object":
        return _convert_objects(values)
    if dtype.kind == "f" and dtype != np.float64:
        return values.astype(float)
    if dtype.kind in "biu" and not isinstance(dtype, np.dtype) and not values.hasnans:
        return values.astype(dtype.numpy_dtype)
    return values


def normalize_cells(values: pd.Series) -> pd.Series:
    """Apply `normalize_dtype`, and decode bytes and non-text categoricals.

    The readers validate float width and time zone awareness, so both are preserved.
    """
    if str(values.dtype) in ("float32", "Float32", "float[pyarrow]"):
        return values.astype(np.float32)
    if values.dtype == "object" and infer_dtype(values) in ("date", "datetime"):
        return values.infer_objects()
    values = normalize_dtype(values)
    if values.dtype == "category" and values.cat.categories.dtype != "str":
        return normalize_cells(decode_categories(values))
    is_bytes = values.dtype == "object" and infer_dtype(values) == "bytes"
    return _decode_bytes(values) if is_bytes else values


def _decode_bytes(values: pd.Series) -> pd.Series:
    """Decode text that Hive or Impala stored as bytes. Other bytes become hexadecimal."""
    with suppress(pa.ArrowInvalid):
        text = pa.array(values, from_pandas=True).cast(pa.large_string())
        if not pc.any(pc.match_substring_regex(text, r"[\x00-\x08\x0e-\x1f]")).as_py():
            return text.to_pandas().set_axis(values.index)
    return values.map(bytes.hex, na_action="ignore").astype("str")


def convert_array_to_series(values: Any) -> pd.Series:
    """Convert a list or 1-D array to a normalized series. A pandas series keeps its index."""
    if not isinstance(values, pd.Series) and hasattr(values, "__arrow_c_stream__"):
        return _convert_arrow(pa.chunked_array(values))
    if isinstance(values, pa.Array):
        return _convert_arrow(pa.chunked_array([values]))
    return normalize_dtype(pd.Series(values))


def decode_categories(values: pd.Series) -> pd.Series:
    """Convert a categorical to the dtype of its categories; return other columns unchanged."""
    if not isinstance(values.dtype, pd.CategoricalDtype):
        return values
    decoded = values.cat.categories.array.take(values.cat.codes.to_numpy(), allow_fill=True)
    return pd.Series(decoded, values.index, name=values.name)


def find_label_indices(labels: pd.Index, values: pd.Series) -> Integers:
    """Each value's index in `labels`, or -1. ``101``, ``101.0`` and ``"101"`` are one label."""
    indices: dict[Any, int] = {_format_label(label): index for index, label in enumerate(labels)}
    indices |= {label: index for index, label in enumerate(labels)}
    codes, unique_values = pd.factorize(values)
    matches = [indices.get(item, indices.get(_format_label(item), -1)) for item in unique_values]
    return np.asarray(np.array([*matches, -1])[codes])


def _format_label(value: Any) -> str:
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _convert_arrow(array: pa.ChunkedArray) -> pd.Series:
    if pa.types.is_dictionary(array.type):
        return _convert_dictionary(array)
    # `to_pandas` fails on the string views in a Polars list, and gives a UUID as bytes.
    if pa.types.is_nested(array.type) or array.type == pa.uuid():
        return pd.Series(array.to_pylist(), dtype=object)
    if pa.types.is_integer(array.type) and array.null_count:
        nullable = pd.UInt64Dtype() if array.type == pa.uint64() else pd.Int64Dtype()
        return array.to_pandas(types_mapper=lambda _: nullable)
    return normalize_dtype(array.to_pandas(date_as_object=False))


def _convert_dictionary(array: pa.ChunkedArray) -> pd.Series:
    value_type = array.type.value_type
    # Arrow can neither unify nor decode a dictionary of string views, which Polars exports.
    value_type = pa.large_string() if value_type == pa.string_view() else value_type
    encoded = array.cast(pa.dictionary(pa.int64(), value_type, array.type.ordered))
    if array.type.ordered:
        return normalize_dtype(encoded.to_pandas())
    # The order of an unordered dictionary is arbitrary, so sort its values.
    if not len(array) or value_type not in (pa.string(), pa.large_string()):
        return _convert_arrow(encoded.cast(value_type)).astype("category")
    # Decoded text would take several times the memory.
    dictionaries = pa.chunked_array([chunk.dictionary for chunk in encoded.chunks])
    offsets = np.cumsum([0, *map(len, dictionaries.chunks)]).tolist()
    pairs = zip(encoded.chunks, offsets, strict=False)
    indices = (
        pa.chunked_array([pc.add(x.indices, offset) for x, offset in pairs])
        .fill_null(-1)
        .to_numpy()
    )
    is_used = count_by_code(indices, len(dictionaries)) > 0
    values = _convert_arrow(dictionaries).where(is_used).astype("category")
    codes = np.append(values.cat.codes, -1).astype(np.int32)[indices]
    return pd.Series(pd.Categorical.from_codes(codes, dtype=values.dtype))


def _convert_objects(values: pd.Series) -> pd.Series:
    non_null, nullable = values.dropna(), values.mask(values.isna(), None)
    kind = infer_dtype(non_null)
    if kind == "string":
        return values.astype("str")
    if kind == "boolean":
        return normalize_dtype(nullable.astype("boolean"))
    if kind in ("date", "datetime", "datetime64"):
        has_zone = any(getattr(value, "tzinfo", None) for value in non_null)
        return pd.to_datetime(nullable, utc=has_zone)
    if kind in ("timedelta", "timedelta64"):
        return pd.to_timedelta(nullable)
    is_mixed = kind.startswith("mixed") and all(isinstance(x, Real | Decimal) for x in non_null)
    if not (is_mixed or kind in ("integer", "floating", "decimal")):
        return values
    # Integers stay exact, since they may be long ids. Those beyond 64 bits stay objects.
    if kind == "integer" or (kind != "floating" and (non_null.astype(float) % 1 == 0).all()):
        integers = np.array([None if item is None else int(item) for item in nullable], object)
        for dtype, limits in (("Int64", np.iinfo(np.int64)), ("UInt64", np.iinfo(np.uint64))):
            if limits.min <= non_null.min() and non_null.max() <= limits.max:
                return normalize_dtype(pd.Series(integers, values.index, dtype, values.name))
        return values
    return nullable.astype(float)
