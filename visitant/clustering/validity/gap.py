"""The gap statistic (Tibshirani, Walther and Hastie 2001), with references for mixed data."""

from dataclasses import dataclass, replace
from typing import Any, Unpack

import numpy as np
import pandas as pd

from visitant.clustering.distance.distinct_rows import (
    RowOptions,
    WeightedPoints,
    deduplicate_frame,
    find_unique_points,
)
from visitant.clustering.medoids import search_each_k
from visitant.clustering.validity.quality import compute_log_dispersions
from visitant.clustering.validity.selection import MAX_K, SAMPLE_SIZE
from visitant.numerics.arrays import Floats
from visitant.plotting import PlotSet, get_backend
from visitant.validation import validate_choice, validate_integer

REFERENCE_COUNT = 20


@dataclass(frozen=True, eq=False, repr=False)
class Gap:
    """The clusters' dispersion, compared with that of reference data.

    Attributes
    ----------
    table
        By ``k``: ``log_w``, the references' mean ``reference_log_w``, their difference ``gap``
        and its ``se``. It stops before the first k with zero dispersion.
    reference
        As in `gap_statistic`.
    """

    table: pd.DataFrame
    reference: str

    @property
    def k(self) -> int:
        """The smallest k whose gap is within one standard error of the next, or else the last."""
        gap, se = self.table["gap"], self.table["se"]
        candidates = gap.index[gap >= (gap - se).shift(-1)]
        return int(candidates[0]) if len(candidates) else max(len(gap), 1)

    @property
    def plot(self) -> PlotSet:
        """The plot, as ``gap.plot.gap()``."""
        return get_backend().GapPlots(self)

    def __repr__(self) -> str:
        table = self.table.to_string(float_format="{:.3f}".format)
        return f"Gap statistic ({self.reference} reference): k = {self.k}\n{table}"


def gap_statistic(
    frame: Any,
    max_k: int = MAX_K,
    *,
    references: int = REFERENCE_COUNT,
    reference: str = "bootstrap",
    sample: int = SAMPLE_SIZE,
    seed: int = 0,
    **options: Unpack[RowOptions],
) -> Gap:
    """Compare 1 to `max_k` clusters with those of reference data.

    Parameters
    ----------
    frame, max_k, seed, **options
        As in `pam`.
    references, sample
        The number of reference data sets, and the maximum number of rows to use.
    reference
        ``"bootstrap"`` resamples each column independently, so it tests for dependence between
        columns, clustered or not. ``"uniform"`` draws uniformly over each range or set of levels.
    """
    rows = deduplicate_frame(frame, **options).rows
    return compute_gap(rows, max_k, seed, references, reference, sample)


def compute_gap(
    rows: WeightedPoints,
    max_k: int,
    seed: int,
    reference_count: int = REFERENCE_COUNT,
    reference: str = "bootstrap",
    size: int = SAMPLE_SIZE,
) -> Gap:
    is_uniform = validate_choice(reference, "reference", ("bootstrap", "uniform")) == "uniform"
    max_k = validate_integer(max_k, "max_k", 2)
    count = validate_integer(reference_count, "references", 2)
    rng = np.random.default_rng(validate_integer(seed, "seed", 0))
    sample = rows.sample_observations(size, rng)
    screes = [_compute_scree(sample, max_k, rng)]
    references = (_draw_reference(sample, is_uniform, rng) for _ in range(count))
    screes += [_compute_scree(points, max_k, rng) for points in references]
    last_k = int(np.cumprod(np.isfinite(screes).all(axis=0)).sum())
    observed, null = screes[0][:last_k], np.array(screes)[1:, :last_k]
    columns = {"log_w": observed, "reference_log_w": null.mean(axis=0)}
    columns["gap"] = null.mean(axis=0) - observed
    columns["se"] = null.std(axis=0) * np.sqrt(1 + 1 / count)
    return Gap(pd.DataFrame(columns, pd.RangeIndex(1, last_k + 1, name="k")), reference)


def _compute_scree(rows: WeightedPoints, max_k: int, rng: np.random.Generator) -> Floats:
    """log W for each k. The data and the references get the same search, so its bias cancels."""
    distances, ks = rows.compute_distance_matrix(), range(1, min(max_k, len(rows)) + 1)
    labelings = [labels for labels, _ in search_each_k(distances, rows.weights, ks, 1, rng)]
    scree = compute_log_dispersions(distances, labelings, rows.weights)
    return np.append(scree, np.full(max_k - len(scree), -np.inf))


def _draw_reference(
    sample: WeightedPoints, is_uniform: bool, rng: np.random.Generator
) -> WeightedPoints:
    shape = (sample.observation_count, sample.points.shape[1])
    indices = rng.choice(len(sample), shape, p=sample.weights / sample.weights.sum())
    points = np.take_along_axis(sample.points, indices, axis=0)
    for index, column in enumerate(sample.space.columns if is_uniform else ()):
        is_present = ~np.isnan(points[:, index])
        values = np.unique(sample.points[:, index][~np.isnan(sample.points[:, index])])
        if is_present.any() and column.kind == "interval":
            points[is_present, index] = rng.uniform(values[0], values[-1], is_present.sum())
        elif is_present.any():
            points[is_present, index] = rng.choice(values, is_present.sum())
    first, inverse = find_unique_points(points)
    return replace(sample, points=points[first], weights=np.bincount(inverse).astype(float))
