"""Within-cluster dispersion and silhouette widths."""

from typing import Any, Unpack

import numpy as np
import pandas as pd

from visitant.clustering.distance.distinct_rows import (
    DeduplicatedFrame,
    RowOptions,
    align_to_rows,
    deduplicate_frame,
    sample_by_priority,
)
from visitant.clustering.distance.metric_space import Distances, Indices, validate_values
from visitant.numerics.arrays import Floats, Integers
from visitant.numerics.jit import jit_kernel

MAX_EXACT_ROWS = 20_000
MIN_SAMPLE_SIZE = 200


def compute_log_dispersions(
    distances: Distances, labelings: list[Indices], weights: Floats
) -> Floats:
    """log W of each labeling: Σ over clusters of the pairwise distances over the cluster's size."""
    shares = np.array([weights / np.bincount(labels, weights)[labels] for labels in labelings])
    labels = np.array(labelings, np.int32)
    sums = _sum_within_clusters(distances, labels, weights.astype(np.float32))
    with np.errstate(divide="ignore"):
        return np.log(np.asarray((sums * shares).sum(axis=1)))


@jit_kernel(fastmath={"reassoc", "nsz", "contract"})
def _sum_within_clusters(distances: Distances, labels: Integers, weights: Distances) -> Floats:
    """Labelings × rows: the weighted distance to the preceding rows of the same cluster."""
    sums = np.empty(labels.shape)
    for row in range(len(weights)):
        for labeling in range(len(labels)):
            total, label = np.float32(0), labels[labeling, row]
            for other in range(row):
                term = distances[row, other] * weights[other]
                total += term if labels[labeling, other] == label else np.float32(0)
            sums[labeling, row] = total
    return sums


def compute_widths(
    sums: Floats, labels: Indices, weights: Floats, self_weight: float = 1
) -> Floats:
    """Silhouette widths from rows × clusters `sums` of distances, less a row's `self_weight`."""
    sizes, assigned_cell = np.bincount(labels, weights), (np.arange(len(labels)), labels)
    if len(sizes) == 1:
        return np.zeros(len(labels))
    peer_weight = sizes[labels] - self_weight
    within = sums[assigned_cell] / np.where(peer_weight > 0, peer_weight, 1)
    means = sums / sizes
    means[assigned_cell] = np.inf
    between = means.min(axis=1)
    scale = np.maximum(within, between)
    return np.divide(between - within, scale, np.zeros(len(labels)), where=peer_weight * scale > 0)


def silhouette(frame: Any, labels: Any, **options: Unpack[RowOptions]) -> pd.Series:
    """Compute each row's silhouette width, from −1 to 1. A singleton or a sole cluster gets 0.

    Above 20,000 distinct rows, each row is compared with a sample of each cluster.

    Parameters
    ----------
    frame, **options
        As in `pam`.
    labels
        Each row's cluster.
    """
    table = deduplicate_frame(frame, **options)
    values = align_to_rows(table.frame, labels, "labels")
    validate_values(values, values.isna().to_numpy(), "names no cluster. Label or drop the row.")
    return compute_silhouette(table, pd.factorize(values)[0])


def compute_silhouette(table: DeduplicatedFrame, labels: Indices) -> pd.Series:
    k = int(labels.max()) + 1
    # Equal rows may have different labels.
    pairs, inverse = np.unique(table.inverse_index * k + labels, return_inverse=True)
    points, cluster = table.rows.points[pairs // k], pairs % k
    weights, size = np.bincount(inverse, table.weights), MAX_EXACT_ROWS**2 // len(pairs)
    if size < len(pairs):
        size = max(size // k, MIN_SAMPLE_SIZE)
    rng, sums, space = np.random.default_rng(0), np.empty((len(pairs), k)), table.rows.space
    for label in range(k):
        members = np.flatnonzero(cluster == label)
        sample, sample_weights = sample_by_priority(weights[members], size, rng)
        sample_weights = sample_weights * (weights[members].sum() / sample_weights.sum())
        for chunk, distances in space.iterate_distances(
            points, points[members[sample]], np.float64
        ):
            sums[chunk, label] = distances @ sample_weights
    widths = compute_widths(sums, cluster, weights, min(1.0, table.weights.min()))
    return pd.Series(widths[inverse], table.frame.index, name="silhouette")
