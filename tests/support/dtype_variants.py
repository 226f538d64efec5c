"""The same values in each dtype that pandas, Arrow and Polars offer for them."""

from decimal import Decimal

import pandas as pd
import polars as pl
import pyarrow as pa


def _convert_to_decimals(values):
    return [None if value is None else Decimal(value).quantize(Decimal("0.01")) for value in values]


def _build_pandas_converter(dtype):
    return lambda values: pd.Series(values, dtype=object).astype(dtype)


def _build_arrow_converter(arrow_type):
    return lambda values: pd.array(pa.array(values, arrow_type), pd.ArrowDtype(arrow_type))


def _encode_dictionary(values):
    return pd.arrays.ArrowExtensionArray(pa.array(values).dictionary_encode())


# Each converter takes a list in which None is a missing value.
_ANY = [pd.Series, _build_pandas_converter(object)]
_FLOATS = [
    *_ANY,
    *map(_build_pandas_converter, ("float32", "float64", "Float32", "Float64", "double[pyarrow]")),
    _convert_to_decimals,
    lambda values: _build_arrow_converter(pa.decimal128(12, 2))(_convert_to_decimals(values)),
]
CONVERTERS = {
    "float": _FLOATS,
    "integer": [
        *_FLOATS,
        *map(
            _build_pandas_converter,
            ("Int32", "UInt32", "Int64", "int32[pyarrow]", "uint64[pyarrow]"),
        ),
        lambda values: pd.Series(values, dtype="Int32" if None in values else "int32"),
    ],
    "boolean": [
        *_ANY,
        _build_pandas_converter("boolean"),
        _build_pandas_converter("bool[pyarrow]"),
    ],
    "text": [
        *_ANY,
        *map(_build_pandas_converter, ("string[python]", "string[pyarrow]", "category")),
        *map(_build_arrow_converter, (pa.string(), pa.large_string())),
        _encode_dictionary,
    ],
    "date": [
        *_ANY,
        *map(_build_pandas_converter, ("datetime64[s]", "datetime64[ns]")),
        _build_arrow_converter(pa.date32()),
    ],
}
CONTAINERS = [
    lambda frame: frame,
    lambda frame: pa.Table.from_pandas(frame),
    lambda frame: pa.concat_tables([pa.table(frame)[:7], pa.table(frame)[7:]]),
    lambda frame: pl.from_arrow(pa.table(frame)),
]


def draw_variant(columns, rng):
    """A frame of `columns`, name to (kind, values), with a random dtype for each and container."""
    frame = pd.DataFrame(
        {name: rng.choice(CONVERTERS[kind])(values) for name, (kind, values) in columns.items()}
    )
    return rng.choice(CONTAINERS)(frame)


def build_reference(columns):
    """The frame that pandas makes by default."""
    return pd.DataFrame({name: values for name, (_, values) in columns.items()})
