"""A test for a density valley between two clusters, on the line through their means.

Silhouettes do not detect multimodality: the halves of one skewed distribution score 0.5 to 0.8.
"""

from functools import cache
from itertools import combinations

import numpy as np
from scipy.special import xlogy

from visitant.clustering.distance.distinct_rows import WeightedPoints
from visitant.clustering.distance.metric_space import Indices
from visitant.numerics.arrays import Floats

BIN_COUNT = 20
MAX_DENSITY_RATIO = 0.7  # of a valley to each of its sides
# Likelihood-ratio thresholds for a valley between any pair of clusters, between all pairs, and
# between the only pair. They give a false-positive rate of a few percent on uniform data.
ANY_PAIR_THRESHOLD, ALL_PAIRS_THRESHOLD, SINGLE_PAIR_THRESHOLD = 16.0, 8.0, 12.0
MAX_DISCRETE_VALUES = 5

_STARTS, _ENDS = np.triu_indices(BIN_COUNT + 1, 1)
_WIDTHS = _ENDS - _STARTS
# Every (valley, side) pair of intervals, with the side on the left; mirroring gives the right.
_VALLEY, _SIDE = np.nonzero((_STARTS[:, None] >= _ENDS) & (_WIDTHS[:, None] >= 4) & (_WIDTHS >= 2))


class SeparationTest:
    """Tests labelings of one sample, whose weights are counts."""

    def __init__(self, sample: WeightedPoints, rng: np.random.Generator) -> None:
        self._row = np.repeat(np.arange(len(sample)), sample.weights.astype(int))
        coordinates, self._spacings = _embed_points(sample)
        self._points = coordinates[self._row]
        self._jitter = rng.triangular(-1, 0, 1, len(self._row))

    def count_groups(self, labels: Indices) -> int:
        """The number of clusters after merging those with no valley between them."""
        labels = labels[self._row]
        members = [np.flatnonzero(labels == label) for label in range(labels.max() + 1)]
        means = np.array([self._points[rows].mean(axis=0) for rows in members])
        k, pairs = len(members), list(combinations(range(len(members)), 2))
        pairs.sort(key=lambda pair: np.abs(means[pair[0]] - means[pair[1]]).sum())

        @cache
        def compute_statistic(a: int, b: int) -> float:
            left = self._project_rows(members[a], means[a], means[b])
            right = -self._project_rows(members[b], means[b], means[a])
            return _compute_valley_statistic(left, right)

        threshold = ALL_PAIRS_THRESHOLD if k > 2 else SINGLE_PAIR_THRESHOLD
        if all(compute_statistic(a, b) > threshold for a, b in pairs):
            return k
        group = np.arange(k)
        for a, b in pairs:
            if group[a] != group[b] and compute_statistic(a, b) <= ANY_PAIR_THRESHOLD:
                group[group == group[b]] = group[a]
        return len(np.unique(group))

    def _project_rows(self, rows: Indices, mean: Floats, other_mean: Floats) -> Floats:
        """Project a cluster's `rows` on the line to `other_mean`, with 0 at the midpoint."""
        points, size = self._points[rows], len(rows)
        # Leave-one-out means, or noise in many columns would produce a valley.
        start = (mean * size - points) / (size - 1) if size > 1 else points
        position: Floats = ((points - (start + other_mean) / 2) * (other_mean - start)).sum(axis=1)
        # Jitter, or every gap between adjacent integers would be a valley.
        return position + self._jitter[rows] * (np.abs(other_mean - mean) @ self._spacings)


def _compute_valley_statistic(left: Floats, right: Floats) -> float:
    """The largest likelihood ratio for an interval that is less dense than both its sides."""
    low, high = np.median(left), np.median(right)
    if not high - low > 1e-9 * max(abs(low), abs(high)):
        return 0.0
    margin = (high - low) * 5 / 32
    counts, _ = np.histogram(np.append(left, right), BIN_COUNT, (low - margin, high + margin))
    mirrored = _compute_left_ratios(counts[::-1])[::-1, ::-1].T
    return float(np.minimum(_compute_left_ratios(counts), mirrored).max())


def _compute_left_ratios(counts: Indices) -> Floats:
    """By (start, end) of a valley, the largest likelihood ratio for a denser left side."""
    cumulative = np.concatenate([[0], np.cumsum(counts)])
    count = cumulative[_ENDS] - cumulative[_STARTS]
    valley, side = count[_VALLEY], count[_SIDE]
    is_deep = valley * _WIDTHS[_SIDE] < MAX_DENSITY_RATIO * side * _WIDTHS[_VALLEY]
    index, valley, side = _VALLEY[is_deep], valley[is_deep], side[is_deep]
    expected = (valley + side) * _WIDTHS[index] / (_WIDTHS[index] + _WIDTHS[_SIDE[is_deep]])
    ratio = xlogy(valley, valley / expected) + xlogy(side, side / (valley + side - expected))
    maxima = np.zeros((BIN_COUNT + 1, BIN_COUNT + 1))
    np.maximum.at(maxima, (_STARTS[index], _ENDS[index]), 2 * ratio)
    return maxima


def _embed_points(sample: WeightedPoints) -> tuple[Floats, Floats]:
    """Euclidean coordinates of the points, and each coordinate's lattice spacing or 0."""
    space, rng = sample.space, np.random.default_rng(0)
    coordinates, spacings = [], []
    for index, column in enumerate(space.columns):
        values, scale = sample.points[:, index].copy(), np.sqrt(space.weights[index])
        if (is_missing := np.isnan(values)).all():
            continue
        # Imputing one constant would create a mode.
        probability = sample.weights[~is_missing] / sample.weights[~is_missing].sum()
        values[is_missing] = rng.choice(values[~is_missing], is_missing.sum(), p=probability)
        distinct, counts = np.unique(values, return_counts=True)
        if column.kind == "nominal":
            top_levels = distinct[np.argsort(-counts)[:50]]
            coordinates += [(values == level) * scale / np.sqrt(2) for level in top_levels]
            spacings += [0.0] * len(top_levels)
            continue
        spacing = np.diff(distinct).min() if len(distinct) > 2 else 0.0
        is_integer = np.isclose(spacing, 1 / space.scale[index], atol=0)
        coordinates.append(values * scale)
        spacings.append(spacing * scale if is_integer or len(distinct) > MAX_DISCRETE_VALUES else 0)
    return np.column_stack(coordinates), np.array(spacings)
