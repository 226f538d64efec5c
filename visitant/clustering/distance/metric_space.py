"""Columns' measurement scales, and the distance between rows: Gower's or scaled Euclidean."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.spatial.distance import cdist

from visitant.errors import InputError
from visitant.io.frames import (
    convert_to_pandas,
    decode_categories,
    find_label_indices,
    validate_rows,
)
from visitant.io.limits import check_limit
from visitant.numerics.arrays import Flags, Floats
from visitant.numerics.jit import jit_kernel
from visitant.validation import validate_choice, validate_number

type Distances = NDArray[Any]  # single or double precision
type Indices = NDArray[np.intp]

MAX_GOWER_ROWS = 20_000
CHUNK_CELLS = 2**22


@dataclass(frozen=True, eq=False)
class ColumnEncoder:
    name: Hashable
    kind: Literal["interval", "ordinal", "nominal", "asymmetric"]
    levels: pd.Index | None = None  # of an ordinal or nominal column

    @classmethod
    def from_values(cls, values: pd.Series, *, is_asymmetric: bool, is_nominal: bool) -> Self:
        """Numbers and times are intervals, ordered categories ordinal, and the rest nominal."""
        if is_asymmetric:
            return cls(values.name, "asymmetric")
        if not is_nominal and isinstance(values.dtype, pd.CategoricalDtype) and values.cat.ordered:
            return cls(values.name, "ordinal", values.cat.categories)
        if not is_nominal and values.dtype.kind in "iufmM":
            return cls(values.name, "interval")
        try:
            levels = sorted(values.dropna().unique(), key=str)
        except TypeError:
            raise InputError(f"Column {values.name!r} holds lists. Give scalars.") from None
        return cls(values.name, "nominal", pd.Index(levels, dtype=object, tupleize_cols=False))

    def encode_values(self, values: pd.Series) -> Floats:
        """A missing value becomes NaN, and an unseen nominal category −1."""
        is_present = values.notna().to_numpy()
        if self.levels is not None:
            codes = np.where(is_present, find_label_indices(self.levels, values), np.nan)
            if self.kind == "ordinal":
                validate_values(values, codes < 0, "is not one of the training levels. Recode it.")
            return codes
        numbers = convert_to_floats(values)
        if self.kind == "asymmetric":
            problem = "is not 0 or 1. Recode it, or remove the column from asymmetric=."
            validate_values(values, (numbers != 0) & (numbers != 1) & is_present, problem)
        problem = "is not a finite number. Correct it, or make it missing."
        validate_values(values, ~np.isfinite(numbers) & is_present, problem)
        return numbers


def convert_to_floats(values: pd.Series) -> Floats:
    """Times become seconds, and non-numeric values NaN."""
    values = decode_categories(values)
    if values.dtype.kind == "M":
        values = pd.to_datetime(values, utc=True) - pd.Timestamp(0, tz="UTC")
    if values.dtype.kind == "m":
        values = values.dt.total_seconds()
    if values.dtype.kind not in "biuf":
        values = pd.to_numeric(values.astype(object), errors="coerce")
    return np.asarray(values.to_numpy(float, na_value=np.nan))


def validate_values(values: pd.Series, is_invalid: Flags, problem: str) -> None:
    if is_invalid.any():
        value = values[is_invalid].head(1).astype(object).item()
        validate_rows(values.index, is_invalid, values.name, f"{value!r} {problem}")


def convert_to_frame(table: Any) -> pd.DataFrame:
    """`convert_to_pandas`, which also accepts a series or a 2-D array."""
    is_array = isinstance(table, pd.Series) or (isinstance(table, np.ndarray) and table.ndim == 2)
    return convert_to_pandas(pd.DataFrame(table) if is_array else table)


def validate_columns(frame: pd.DataFrame, names: Any, option: str) -> list[Hashable]:
    """Return one or more column `names` of `frame` as a list."""
    columns = [] if names is None else list(names) if pd.api.types.is_list_like(names) else [names]
    for name in columns:
        if name not in frame.columns:
            known = ", ".join(map(repr, frame.columns))
            raise InputError(f"{option} names {name!r}, which the frame lacks. It has: {known}.")
    return columns


@dataclass(frozen=True, eq=False)
class MetricSpace:
    """A point is an encoded row: ``(value - origin) / scale``, with NaN where it is missing."""

    columns: tuple[ColumnEncoder, ...]
    weights: Floats
    origin: Floats
    scale: Floats
    metric: str
    notes: tuple[str, ...]

    def encode_rows(self, frame: pd.DataFrame) -> Floats:
        """For Gower distance, numbers are clipped to the training range."""
        validate_columns(frame, [column.name for column in self.columns], "The clustering")
        points = np.empty((len(self.columns), len(frame)))
        for index, column in enumerate(self.columns):
            values = frame[column.name]
            points[index] = (column.encode_values(values) - self.origin[index]) / self.scale[index]
            if self.metric == "euclidean":
                problem = "is missing. Impute it, or use metric='gower'."
                validate_values(values, np.isnan(points[index]), problem)
            elif column.kind != "nominal":
                np.clip(points[index], 0, 1, out=points[index])
        return points.T

    def mark_columns(self, kind: str) -> Flags:
        return np.array([column.kind == kind for column in self.columns])

    def compute_distances(
        self, rows: Floats, others: Floats, dtype: Any = np.float32, *, undefined: float = 1.0
    ) -> Distances:
        """`rows` × `others`. Unequal points with no comparable column get `undefined`."""
        if self.metric == "euclidean":
            return np.asarray(cdist(rows, others, w=self.weights), dtype)
        out = np.empty((len(rows), len(others)), dtype)
        rows, transposed = (
            np.require(rows, None, ["C", "W"]),
            np.require(others.T, None, ["C", "W"]),
        )
        is_complete = ~np.isnan(transposed).any(axis=1)
        masks = np.array([*map(self.mark_columns, ("nominal", "asymmetric")), is_complete])
        _compute_gower(rows, transposed, self.weights, masks, undefined, out)
        return out

    def iterate_distances(
        self, rows: Floats, others: Floats, dtype: Any = np.float32
    ) -> Iterator[tuple[slice, Distances]]:
        """`compute_distances` in chunks of `rows`, in bounded memory."""
        step = max(1, CHUNK_CELLS // len(others))
        for start in range(0, len(rows), step):
            chunk = slice(start, start + step)
            yield chunk, self.compute_distances(rows[chunk], others, dtype)

    def find_nearest(self, rows: Floats, others: Floats) -> tuple[Indices, Floats]:
        """Each row's nearest point in `others` (the first, in a tie), and its distance."""
        nearest, distance = np.empty(len(rows), np.intp), np.empty(len(rows))
        for chunk, distances in self.iterate_distances(rows, others, np.float64):
            nearest[chunk] = distances.argmin(axis=1)
            distance[chunk] = distances[np.arange(len(distances)), nearest[chunk]]
        return nearest, distance


def fit_metric_space(
    frame: pd.DataFrame,
    asymmetric: Sequence[Hashable] = (),
    nominal: Sequence[Hashable] = (),
    column_weights: Mapping[Any, float] | None = None,
    metric: str = "gower",
    row_weights: Floats | None = None,
) -> MetricSpace:
    validate_choice(metric, "metric", ("gower", "euclidean"))
    asymmetric = validate_columns(frame, asymmetric, "asymmetric")
    nominal = validate_columns(frame, nominal, "nominal")
    weights = _validate_column_weights(frame, column_weights)
    columns, scales, notes = [], [], []
    for name in (name for name in frame.columns if weights[name] > 0):
        kinds = {"is_asymmetric": name in asymmetric, "is_nominal": name in nominal}
        column = ColumnEncoder.from_values(frame[name], **kinds)
        numbers = column.encode_values(frame[name])
        low, high = float(np.fmin.reduce(numbers)), float(np.fmax.reduce(numbers))
        if np.isnan(low):
            notes.append(f"Column {name!r} is empty, and was not used.")
            continue
        if np.isinf(high - low):
            raise InputError(f"Column {name!r} overflows: {low:g} to {high:g}. Rescale it.")
        if low == high:
            notes.append(f"Column {name!r} is constant, so it tells no rows apart.")
        elif column.kind == "nominal" and high + 1 == len(frame) > 20:
            notes.append(f"Column {name!r} is unique. If it is an id, make it the index.")
        columns.append(column)
        if metric == "euclidean":
            scales.append(_compute_mean_deviation(column, numbers, row_weights))
        else:
            scales.append((low, high - low) if column.kind in ("interval", "ordinal") else (0, 1))
    if not columns:
        raise InputError("Every column is empty or has a weight of 0 in column_weights.")
    origin, scale = np.array(scales, float).T
    scale = np.where(scale, scale, np.inf)  # A constant column then stays 0 for new rows too.
    used_weights = np.array([weights[column.name] for column in columns])
    return MetricSpace(tuple(columns), used_weights, origin, scale, metric, tuple(notes))


def gower(
    frame: Any,
    asymmetric: Sequence[Hashable] = (),
    *,
    nominal: Sequence[Hashable] = (),
    column_weights: Mapping[Any, float] | None = None,
) -> Floats:
    """Compute the square array of Gower distances between rows, equal to R's ``daisy``.

    Numbers, times and ordered categories differ by their difference over the column's range; other
    values by 0 or 1. A pair omits the columns where a value is missing, and is NaN if that is all.

    Parameters
    ----------
    frame
        A pandas, Polars or Arrow frame, or a 2-D array, of at most 20,000 rows.
    asymmetric, nominal
        The 0/1 columns that a pair omits where both are 0, and numeric columns that are categories.
    column_weights
        By column name; the default is 1.

    Examples
    --------
    >>> float(gower(pd.DataFrame({"ads": [1, 2, 5], "search": [0, 0, 1]}), ["search"])[0, 1])
    0.25
    """
    frame = convert_to_frame(frame)
    check_limit(len(frame), MAX_GOWER_ROWS, "rows are in frame", "pam() needs no distance matrix.")
    space = fit_metric_space(frame, asymmetric, nominal, column_weights)
    points = space.encode_rows(frame)
    distances = space.compute_distances(points, points, np.float64, undefined=np.nan)
    np.fill_diagonal(distances, 0)
    return distances


def _validate_column_weights(frame: pd.DataFrame, weights: Any) -> dict[Hashable, float]:
    if not isinstance(weights, Mapping | pd.Series | None):
        raise InputError("column_weights maps column names to numbers, as in {'spend': 2}.")
    weights = {} if weights is None else dict(weights)
    return dict.fromkeys(frame.columns, 1.0) | {
        name: validate_number(weights[name], f"The weight of column {name!r}")
        for name in validate_columns(frame, list(weights), "column_weights")
    }


def _compute_mean_deviation(
    column: ColumnEncoder, numbers: Floats, weights: Floats | None
) -> tuple[float, float]:
    """The weighted mean and mean absolute deviation."""
    if column.kind == "nominal" and np.nanmax(numbers) > 1:
        raise InputError(f"Column {column.name!r} has over two categories. Use metric='gower'.")
    if np.isnan(numbers).any():
        return 0.0, 1.0  # `MetricSpace.encode_rows` raises the error.
    mean = np.average(numbers, weights=weights)
    return mean, np.average(np.abs(numbers - mean), weights=weights) if np.ptp(numbers) else 0.0


@jit_kernel(error_model="numpy")
def _compute_gower(
    rows: Floats, others: Floats, weights: Floats, masks: Flags, undefined: float, out: Distances
) -> None:
    """`others` is columns × points, so that the inner loops are contiguous and branch-free."""
    is_nominal, is_asymmetric, is_complete, count = masks[0], masks[1], masks[2], others.shape[1]
    total, pair_weight = np.empty(count), np.empty(count)
    for i in range(len(rows)):
        common_weight = 0.0
        for j in range(count):
            total[j] = pair_weight[j] = 0.0
        for column in range(len(others)):
            value, weight, values = rows[i, column], weights[column], others[column]
            omits_zeros = is_asymmetric[column] and value == 0
            if np.isnan(value):
                continue
            if is_complete[column] and not (omits_zeros or is_nominal[column]):
                common_weight += weight
                for j in range(count):
                    total[j] += weight * abs(value - values[j])
            else:
                minimum = 1.0 if omits_zeros else -np.inf
                for j in range(count):
                    is_used, gap = values[j] >= minimum, abs(value - values[j])  # false for NaN
                    total[j] += weight * (gap if gap < 1.0 else 1.0) if is_used else 0.0
                    pair_weight[j] += weight if is_used else 0.0
        for j in range(count):
            out[i, j] = total[j] / (pair_weight[j] + common_weight)
        if common_weight == 0 and not np.isnan(undefined):
            for j in range(count):
                if pair_weight[j] == 0:
                    out[i, j] = 0.0
                    for column in range(len(others)):
                        if np.isnan(rows[i, column]) != np.isnan(others[column, j]):
                            out[i, j] = undefined
