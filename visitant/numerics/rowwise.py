"""Row-wise operations on large arrays: chunking, group sums, top-k, log-sum-exp and sampling."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray
from scipy import sparse


def split_rows(stop: int, step: int, start: int = 0) -> list[slice]:
    """Slices that cover `start` to `stop`, each of at most max(`step`, 1) rows."""
    step = max(step, 1)
    return [slice(first, min(first + step, stop)) for first in range(start, stop, step)]


def build_sum_matrix(
    group: NDArray[Any], group_count: int, dtype: DTypeLike = np.float32
) -> sparse.csr_array:
    """Groups × rows: its product with an array adds up the rows of each `group`."""
    entries = (np.ones(len(group), dtype), (group, np.arange(len(group))))
    return sparse.csr_array(entries, (group_count, len(group)))


def pop_top_scores(score: NDArray[np.float32], count: int) -> tuple[NDArray[np.intp], NDArray[Any]]:
    """Replace each row's top `count` scores by -inf; returns their columns and values, sorted."""
    best = np.argpartition(score, -count, axis=1)[:, -count:]
    best = np.take_along_axis(best, np.argsort(-np.take_along_axis(score, best, 1), 1), 1)
    values = np.take_along_axis(score, best, 1)
    np.put_along_axis(score, best, -np.inf, 1)
    return best, values


def compute_log_sum_exp(scores: NDArray[Any]) -> NDArray[Any]:
    """Log-sum-exp of each row; several times as fast as SciPy's."""
    row_maximum = np.nan_to_num(scores.max(axis=1), neginf=0)
    with np.errstate(divide="ignore"):
        return np.asarray(row_maximum + np.log(np.exp(scores - row_maximum[:, None]).sum(axis=1)))


def draw_columns(weights: sparse.csr_array, rng: np.random.Generator) -> NDArray[np.intp]:
    """Draw a column of each row in proportion to `weights`; -1 where the row is empty."""
    row = np.arange(weights.shape[0]).repeat(np.diff(weights.indptr))
    order = np.lexsort((np.log(weights.data.clip(min=1e-300)) + rng.gumbel(size=len(row)), row))
    best = np.append(weights.indices[order], -1)[weights.indptr[1:] - 1]
    return np.where(np.diff(weights.indptr) > 0, best, -1)


def compute_probabilities(logits: NDArray[Any]) -> NDArray[Any]:
    """The softmax of each row; a row with no possible option is all zero."""
    weights = np.exp(logits - np.nan_to_num(logits.max(axis=1, keepdims=True), neginf=0))
    return np.asarray(weights / weights.sum(axis=1, keepdims=True).clip(min=1e-30))


def sample_systematic(
    cumulative: NDArray[Any], count: int, uniform: ArrayLike, spacing: float | None = None
) -> NDArray[np.intp]:
    """The indices of the items that hold `count` equally spaced points; an item can repeat.

    Parameters
    ----------
    cumulative
        Cumulative weights: a vector that all samples share, or samples × items.
    count
        The sample size.
    uniform
        The first point, as a fraction of the spacing: a scalar, or one for each sample.
    spacing
        By default the total weight over `count`. With a larger spacing, a point beyond the total
        gets the index ``len(cumulative)``.
    """
    total = cumulative[..., -1:]
    points = np.arange(count) + np.asarray(uniform)[..., None]
    points = np.minimum(points / count * total, total) if spacing is None else points * spacing
    points = points.astype(cumulative.dtype, copy=False)
    if cumulative.ndim == 1:
        return np.asarray(cumulative.searchsorted(points))
    return np.array([row.searchsorted(x) for row, x in zip(cumulative, points, strict=True)])
