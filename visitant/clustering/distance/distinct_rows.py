"""Deduplication of a frame's rows into weighted points, and samples of those."""

import itertools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, TypedDict, Unpack

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from visitant.clustering.distance.metric_space import (
    Distances,
    Indices,
    MetricSpace,
    convert_to_floats,
    convert_to_frame,
    fit_metric_space,
    validate_columns,
    validate_values,
)
from visitant.errors import InputError
from visitant.io.limits import check_limit
from visitant.numerics.arrays import Floats
from visitant.numerics.rowwise import sample_systematic
from visitant.validation import validate_integer

MAX_MATRIX_ROWS = 10_000


class RowOptions(TypedDict, total=False):
    """How rows are compared and weighted; `pam` describes each option."""

    asymmetric: Sequence[Hashable]
    nominal: Sequence[Hashable]
    column_weights: Mapping[Any, float] | None
    weights: Any
    sampled: bool
    metric: str


@dataclass(frozen=True, eq=False)
class WeightedPoints:
    """Distinct points, sorted by a hash of their values."""

    space: MetricSpace
    points: Floats
    weights: Floats
    observation_count: int  # the effective sample size of `weights`

    def __len__(self) -> int:
        return len(self.points)

    def validate_k(self, k: int) -> int:
        if validate_integer(k, "k") > (count := len(self)):
            rows = f"{count:,} distinct row{'s' * (count > 1)}"
            raise InputError(f"Cannot make {k:,} clusters of {rows}. Set k to at most {count:,}.")
        return int(k)

    def compute_distance_matrix(self, dtype: Any = np.float32) -> Distances:
        description = "distinct rows need a distance matrix"
        check_limit(len(self), MAX_MATRIX_ROWS, description, "Lower sample= or max_distinct=.")
        return self.space.compute_distances(self.points, self.points, dtype)

    def sample_points(self, size: int, rng: np.random.Generator) -> tuple[Self, Indices]:
        """A priority sample of at most `size` points, and their indices."""
        indices, weights = sample_by_priority(self.weights, size, rng)
        return replace(self, points=self.points[indices], weights=weights), indices

    def sample_observations(self, size: int, rng: np.random.Generator) -> Self:
        """A systematic sample of at most `size` observations, whose weights are counts."""
        size = min(validate_integer(size, "sample", 2), self.observation_count)
        order = rng.permutation(len(self))
        sample = order[sample_systematic(np.cumsum(self.weights[order]), size, 1 - rng.random())]
        indices, counts = np.unique(sample, return_counts=True)
        return type(self)(self.space, self.points[indices], counts.astype(float), size)


@dataclass(frozen=True, eq=False)
class DeduplicatedFrame:
    frame: pd.DataFrame
    weights: Floats  # by row of `frame`
    rows: WeightedPoints
    inverse_index: Indices  # from `frame` to `rows`
    first_index: Indices  # from `rows` to `frame`


def deduplicate_frame(frame: Any, **options: Unpack[RowOptions]) -> DeduplicatedFrame:
    settings: dict[str, Any] = dict(options)
    frame, weights = _extract_weights(convert_to_frame(frame), settings.pop("weights", None))
    observation_count = _count_observations(weights, settings.pop("sampled", False))
    space = fit_metric_space(frame, row_weights=weights, **settings)
    points = encode_nonempty_rows(space, frame)
    first, inverse = find_unique_points(points)
    rows = WeightedPoints(space, points[first], np.bincount(inverse, weights), observation_count)
    return DeduplicatedFrame(frame, weights, rows, inverse, first)


def encode_nonempty_rows(space: MetricSpace, frame: pd.DataFrame) -> Floats:
    points = space.encode_rows(frame)
    if (is_empty := np.isnan(points).all(axis=1)).any():
        raise InputError(
            f"Row {frame.index[is_empty].tolist()[0]!r} has no values, so it cannot be clustered "
            f"({is_empty.sum():,} such rows). Drop them with frame.dropna(how='all')."
        )
    return points


def find_unique_points(points: Floats) -> tuple[Indices, Indices]:
    """The index and inverse of `np.unique` over rows, in hash order. Collisions change the salt."""
    for salt in itertools.count(1):
        key = np.full(len(points), salt, np.uint64)
        for column in points.T:
            key ^= _encode_bits(column)
            for multiplier in (0xFF51AFD7ED558CCD, 0xC4CEB9FE1A85EC53):
                key ^= key >> np.uint64(33)
                key *= np.uint64(multiplier)
        _, first, inverse = np.unique(key, return_index=True, return_inverse=True)
        representative = first[inverse]
        if all((bits[representative] == bits).all() for bits in map(_encode_bits, points.T)):
            break
    return first, inverse


def sample_by_priority(
    weights: Floats, size: int, rng: np.random.Generator
) -> tuple[Indices, Floats]:
    """Priority sampling: indices, and weights that estimate any weighted sum without bias."""
    if len(weights) <= size:
        return np.arange(len(weights)), weights
    priority = weights / (1 - rng.random(len(weights)))
    order = np.argpartition(-priority, size)
    indices = np.sort(order[:size])
    return indices, np.maximum(weights[indices], priority[order[size]])


def align_to_rows(frame: pd.DataFrame, values: Any, name: str) -> pd.Series:
    if np.shape(values) != (len(frame),):
        raise InputError(f"{name} needs one value for each of the {len(frame):,} rows.")
    if isinstance(values, pd.Series) and not values.index.equals(frame.index):
        raise InputError(f"{name} has another index than the frame. Reindex it, or pass an array.")
    return pd.Series(np.asarray(values), frame.index, name=name)


def _count_observations(weights: Floats, is_sampled: bool) -> int:
    """The sum of frequency weights, or Kish's effective sample size for any other weights."""
    if is_sampled or (weights != weights.round()).any() or (weights == weights[0]).all():
        relative = weights / weights.max()
        return round(float(relative.sum() ** 2 / (relative**2).sum()))
    return int(min(weights.sum(), 2**53))


def _encode_bits(column: Floats) -> NDArray[np.uint64]:
    """Canonical bit patterns: 0.0 equals −0.0, and all NaNs are equal."""
    return np.where(np.isnan(column), np.inf, column + 0.0).view(np.uint64)


def _extract_weights(frame: pd.DataFrame, weights: Any) -> tuple[pd.DataFrame, Floats]:
    if weights is None:
        return frame, np.ones(len(frame))
    if isinstance(weights, str):
        validate_columns(frame, weights, "weights")
        frame, values = frame.drop(columns=weights), frame[weights]
    else:
        values = align_to_rows(frame, weights, "weights")
    numbers = convert_to_floats(values).copy()
    problem = "is not a positive, finite weight. Correct it, or drop the row."
    validate_values(values, ~(np.isfinite(numbers) & (numbers > 0)), problem)
    return frame, numbers
