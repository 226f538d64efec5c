"""Hierarchical clustering, for comparison with PAM."""

from dataclasses import dataclass
from typing import Any, Unpack

import numpy as np
import pandas as pd
from scipy.cluster.hierarchy import linkage
from scipy.spatial.distance import squareform

from visitant.clustering.clusters import pam
from visitant.clustering.distance.distinct_rows import RowOptions, deduplicate_frame
from visitant.clustering.distance.metric_space import Indices
from visitant.clustering.medoids import MAX_DISTINCT
from visitant.numerics.arrays import Flags, Floats
from visitant.validation import validate_choice, validate_integer

METHODS = ("single", "complete", "average", "divisive")


@dataclass(frozen=True, eq=False, repr=False)
class Hierarchy:
    """A tree cut into clusters, numbered from 0, largest first.

    Attributes
    ----------
    method, labels, shares
        The linkage, each row's cluster, and each cluster's share of the total weight.
    heights
        Ascending: the distances at which distinct rows merge, or for ``"divisive"`` the
        diameters of the clusters that were split.
    """

    method: str
    labels: pd.Series
    shares: pd.Series
    heights: Floats

    def __repr__(self) -> str:
        shares = ", ".join(f"{share:.1%}" for share in self.shares)
        return f"{len(self.labels):,} rows in {len(self.shares)} {self.method} clusters: {shares}"


def hierarchical(
    frame: Any,
    k: int,
    method: str = "average",
    *,
    max_distinct: int = MAX_DISTINCT,
    seed: int = 0,
    **options: Unpack[RowOptions],
) -> Hierarchy:
    """Build a tree of the rows, and cut it into `k` clusters.

    Parameters
    ----------
    frame, k, seed, **options
        As in `pam`.
    method
        ``"single"``, ``"complete"``, ``"average"`` or ``"divisive"``.
    max_distinct
        Above this count, a sample is clustered, and other rows take their nearest sampled label.
    """
    validate_choice(method, "method", METHODS)
    table = deduplicate_frame(frame, **options)
    rows, rng = table.rows, np.random.default_rng(validate_integer(seed, "seed", 0))
    size = max(validate_integer(max_distinct, "max_distinct"), rows.validate_k(k))
    sample, indices = rows.sample_points(size, rng)
    distances = sample.compute_distance_matrix(np.float64)
    if method == "divisive" or len(sample) == 1:
        labels, heights = _divide_clusters(distances, sample.weights, k)
    else:
        merges = _compute_merges(distances, sample.weights, method)
        labels, heights = _cut_tree(merges, k), np.sort(merges[:, 2])
    if len(sample) < len(rows):
        nearest, _ = rows.space.find_nearest(rows.points, sample.points)
        nearest[indices] = np.arange(len(indices))
        labels = labels[nearest]
    shares = np.bincount(labels, rows.weights) / rows.weights.sum()
    order = np.argsort(-shares, kind="stable")
    clusters = pd.Series(np.argsort(order)[labels][table.inverse_index], table.frame.index)
    sorted_shares = pd.Series(shares[order], name="share").rename_axis("cluster")
    return Hierarchy(method, clusters.rename("cluster"), sorted_shares, heights)


def compare_methods(
    frame: Any, k: int, *, seed: int = 0, **options: Unpack[RowOptions]
) -> pd.DataFrame:
    """Tabulate the clusters' shares under each tree and PAM (the dissertation's table 6.2).

    Parameters
    ----------
    frame, k, seed, **options
        As in `pam`.
    """
    shares = {name: hierarchical(frame, k, name, seed=seed, **options).shares for name in METHODS}
    return pd.DataFrame(shares | {"pam": pam(frame, k, seed=seed, **options).sizes()["share"]})


def _compute_merges(distances: Floats, weights: Floats, method: str) -> Floats:
    """Rows of (a member of one cluster, a member of the other, height)."""
    if method == "average":
        return _compute_average_linkage(distances, weights.copy())
    tree, member = linkage(squareform(distances, checks=False), method), list(range(len(weights)))
    for left in tree[:, 0].astype(int):
        member.append(member[left])
    return np.column_stack([np.array(member)[tree[:, :2].astype(int)], tree[:, 2]])


def _compute_average_linkage(distances: Floats, weights: Floats) -> Floats:
    """The nearest-neighbor chain algorithm, with the row weights that SciPy's lacks."""
    np.fill_diagonal(distances, np.inf)
    merges, chain = list[tuple[int, int, float]](), list[int]()
    while len(merges) < len(weights) - 1:
        chain = chain or [int(weights.argmax())]
        a, b = chain[-1], int(distances[chain[-1]].argmin())
        if len(chain) == 1 or distances[a, b] < distances[a, chain[-2]]:
            chain.append(b)
            continue
        a, b = chain.pop(), chain.pop()
        merges.append((a, b, distances[a, b]))
        merged = (weights[a] * distances[a] + weights[b] * distances[b]) / (weights[a] + weights[b])
        distances[a] = distances[:, a] = merged
        distances[b] = distances[:, b] = np.inf
        weights[a], weights[b] = weights[a] + weights[b], 0
    return np.array(merges)


def _cut_tree(merges: Floats, k: int) -> Indices:
    """Apply the lowest merges until exactly `k` clusters remain, even if heights tie."""
    labels = np.arange(len(merges) + 1)
    lowest = np.argsort(merges[:, 2], kind="stable")[: len(labels) - k]
    for a, b in merges[lowest, :2].astype(int):
        labels[labels == labels[b]] = labels[a]
    return np.unique(labels, return_inverse=True)[1]


def _divide_clusters(distances: Floats, weights: Floats, k: int) -> tuple[Indices, Floats]:
    """DIANA (Kaufman and Rousseeuw): split the cluster of largest diameter, k − 1 times."""

    def compute_diameter(members: Indices) -> float:
        return distances[np.ix_(members, members)].max() if len(members) > 1 else -1.0

    labels, heights = np.zeros(len(weights), np.intp), []
    diameters = [compute_diameter(np.arange(len(weights)))]
    for new_label in range(1, k):
        widest_label = int(np.argmax(diameters))
        members = np.flatnonzero(labels == widest_label)
        is_splinter = _find_splinter_group(distances[np.ix_(members, members)], weights[members])
        labels[members[is_splinter]] = new_label
        heights.append(diameters[widest_label])
        diameters[widest_label] = compute_diameter(members[~is_splinter])
        diameters.append(compute_diameter(members[is_splinter]))
    return labels, np.sort(heights)


def _find_splinter_group(distances: Floats, weights: Floats) -> Flags:
    """Start from the most distant row; add rows that are nearer to the group than to the rest."""
    mask, self_weight = np.zeros(len(weights), bool), min(1.0, weights.min())
    total, splinter_total = distances @ weights, np.zeros(len(weights))
    row = total.argmax()
    while True:
        mask[row] = True
        splinter_total += weights[row] * distances[row]
        if mask.sum() == len(weights) - 1:
            return mask
        remainder_mean = (total - splinter_total) / (weights[~mask].sum() - self_weight)
        gain = np.where(mask, -np.inf, remainder_mean - splinter_total / weights[mask].sum())
        if gain[row := gain.argmax()] <= 0:
            return mask
