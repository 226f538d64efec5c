"""Partitioning around medoids (PAM) of a frame's rows or a fit's customers, and its result."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np
import pandas as pd

from visitant.clustering.distance.distinct_rows import (
    DeduplicatedFrame,
    RowOptions,
    deduplicate_frame,
    encode_nonempty_rows,
)
from visitant.clustering.distance.metric_space import Indices, convert_to_frame, validate_columns
from visitant.clustering.medoids import MAX_DISTINCT, find_medoids
from visitant.clustering.profiles import compute_profiles, describe_clusters
from visitant.clustering.validity.gap import Gap, compute_gap
from visitant.clustering.validity.quality import compute_silhouette
from visitant.clustering.validity.selection import MAX_K, Choice, evaluate_each_k
from visitant.numerics.arrays import Floats
from visitant.plotting import PlotSet, get_backend
from visitant.posterior.fit_validation import require_visit_fit
from visitant.terminal import escape_control_characters
from visitant.validation import validate_integer

if TYPE_CHECKING:
    from visitant.posterior.fit import VisitFit


@dataclass(frozen=True, eq=False, repr=False)
class Clusters:
    """Rows grouped around medoids. Clusters are numbered from 0, largest first.

    Attributes
    ----------
    medoids, cost
        The row position of each cluster's medoid, and the mean distance from a row to its medoid.
    notes, table
        What was assumed, omitted or sampled; and the clustered frame with its distinct rows.
    """

    medoids: Indices
    cost: float
    notes: tuple[str, ...]
    table: DeduplicatedFrame
    _labels: Indices  # like `_distances`, by distinct row
    _distances: Floats
    _max_k: int
    _seed: int
    _choice: Choice | None

    @property
    def k(self) -> int:
        """The number of clusters."""
        return len(self.medoids)

    @property
    def labels(self) -> pd.Series:
        """Each row's cluster, by the frame's index."""
        labels = self._labels[self.table.inverse_index]
        return pd.Series(labels, self.table.frame.index, name="cluster")

    @cached_property
    def choice(self) -> Choice:
        """The evidence on each number of clusters; computed on first use if k was given."""
        return self._choice or evaluate_each_k(self.table.rows, self._max_k, self._seed)

    @cached_property
    def gap(self) -> Gap:
        """The gap statistic with the bootstrap reference, computed on first use."""
        return compute_gap(self.table.rows, self._max_k, self._seed)

    @property
    def verdict(self) -> str:
        """Whether the data support these clusters, in words."""
        return self.choice.verdict(self.k)

    @property
    def plot(self) -> PlotSet:
        """The plots, as in ``clusters.plot.profiles()``."""
        return get_backend().ClusterPlots(self)

    def members(self) -> pd.DataFrame:
        """Each row's ``cluster``, and its ``distance`` to the medoid."""
        return self.labels.to_frame().assign(distance=self._distances[self.table.inverse_index])

    def medoid_rows(self) -> pd.DataFrame:
        """The medoids' rows of the frame, in cluster order."""
        return self.table.frame.iloc[self.medoids]

    def sizes(self) -> pd.DataFrame:
        """Each cluster's ``rows``, and its ``share`` of the total weight."""
        weight = np.bincount(self._labels, self.table.rows.weights)
        columns = {"rows": np.bincount(self.labels), "share": weight / weight.sum()}
        return pd.DataFrame(columns).rename_axis("cluster")

    def profiles(self) -> pd.DataFrame:
        """Each cluster's weighted mean of each numeric column, and mode of the others."""
        return compute_profiles(self.table, self._labels)

    def describe(self) -> pd.Series:
        """Each cluster's most distinctive columns, in words."""
        return describe_clusters(self.table, self._labels)

    def silhouette(self) -> pd.Series:
        """Each row's silhouette width."""
        return compute_silhouette(self.table, self._labels[self.table.inverse_index])

    def assign(self, frame: Any) -> pd.DataFrame:
        """Compute `members` for new rows, on the training scales. The clusters do not change.

        Parameters
        ----------
        frame
            Rows with the training columns.
        """
        frame, rows = convert_to_frame(frame), self.table.rows
        medoids = rows.points[self.table.inverse_index[self.medoids]]
        points = encode_nonempty_rows(rows.space, frame)
        labels, distances = rows.space.find_nearest(points, medoids)
        return pd.DataFrame({"cluster": labels, "distance": distances}, frame.index)

    def __repr__(self) -> str:
        row_count, shares, texts = len(self.table.frame), self.sizes()["share"], self.describe()
        heading = (
            f"{row_count:,} row{'s' * (row_count > 1)} ({len(self.table.rows):,} distinct) in "
            f"{self.k} cluster{'s' * (self.k > 1)}; mean distance to the medoid {self.cost:.4g}"
        )
        lines = [f"{label:>3} {shares[label]:>6.1%}  {texts[label]}" for label in range(self.k)]
        evidence = [self.verdict] if self._choice else []
        return escape_control_characters("\n".join([heading, *evidence, *self.notes, *lines]))


def pam(
    frame: Any,
    k: int | None = None,
    *,
    max_k: int = MAX_K,
    starts: int = 12,
    max_distinct: int = MAX_DISTINCT,
    seed: int = 0,
    **options: Unpack[RowOptions],
) -> Clusters:
    """Cluster a frame's rows around `k` medoids. The result does not depend on the row order.

    Parameters
    ----------
    frame
        A pandas, Polars or Arrow frame, or a 2-D array.
    k, max_k
        By default `choose_k` selects k from 1 to `max_k`, where 1 means no cluster structure.
    starts, seed
        The number of local searches, of which the best is returned; and their random seed.
    max_distinct
        With more distinct rows than this, the search runs on a sample of that size, its medoids
        are refined on up to 100,000 rows, and all rows are assigned.
    **options
        ``asymmetric``, ``nominal`` and ``column_weights`` are as in `gower`. ``weights`` is a
        column name, or a positive number for each row. ``sampled=True`` marks them as sampling
        weights, not counts, as is assumed if they are all equal or not all integers.
        ``metric="euclidean"`` scales columns by their mean absolute deviation, instead of Gower.

    Examples
    --------
    >>> pam(pd.DataFrame({"ads": [1, 2, 3, 40, 41]}), k=2).labels.tolist()
    [0, 0, 0, 1, 1]
    """
    table = deduplicate_frame(frame, **options)
    max_distinct = validate_integer(max_distinct, "max_distinct")
    rows, notes, starts = table.rows, table.rows.space.notes, validate_integer(starts, "starts")
    rng, choice = np.random.default_rng(validate_integer(seed, "seed", 0)), None
    if k is None:
        choice = evaluate_each_k(rows, max_k, seed)
        k = choice.k
    medoids = find_medoids(rows, rows.validate_k(k), starts, max_distinct, rng)
    if len(rows) > max_distinct:
        notes += (f"Medoids were found in a sample of {max_distinct:,} rows, then refined.",)
    labels, distances = rows.space.find_nearest(rows.points, rows.points[medoids])
    medoids = medoids[np.argsort(-np.bincount(labels, rows.weights, k), kind="stable")]
    # Reassign after sorting, so that ties go to the larger cluster, as in `Clusters.assign`.
    labels, distances = rows.space.find_nearest(rows.points, rows.points[medoids])
    labels[medoids] = np.arange(k)
    indices, cost = table.first_index[medoids], float(np.average(distances, weights=rows.weights))
    indices.flags.writeable = False
    max_k = max(validate_integer(max_k, "max_k", 2), min(k, 2 * MAX_K))
    return Clusters(indices, cost, notes, table, labels, distances, max_k, seed, choice)


def cluster_customers(
    fit: "VisitFit", k: int | None = None, *, columns: Sequence[str] | None = None, **options: Any
) -> Clusters:
    """Cluster the known customers. Those with few visits are shrunk towards a central cluster.

    Parameters
    ----------
    fit, columns
        A fitted visit model, and the columns of ``fit.customers()`` to use; by default the
        activity intercepts, the lifts and the log visit rate.
    k, **options
        As in `pam`.
    """
    summaries = require_visit_fit(fit, "To cluster a frame's rows, use pam.").customers()
    if columns is None:
        columns = [name for name in fit.record.structure.names if name != "logit_anonymous"]
    return pam(summaries[validate_columns(summaries, columns, "columns")], k, **options)
