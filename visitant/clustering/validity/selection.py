"""Selection of the cluster count k by silhouette, bootstrap stability and separation."""

from dataclasses import dataclass
from typing import Any, Unpack

import numpy as np
import pandas as pd

from visitant.clustering.distance.distinct_rows import RowOptions, WeightedPoints, deduplicate_frame
from visitant.clustering.distance.metric_space import Distances, Indices
from visitant.clustering.medoids import search_each_k
from visitant.clustering.validity.quality import compute_log_dispersions, compute_widths
from visitant.clustering.validity.separation import SeparationTest
from visitant.numerics.arrays import Floats
from visitant.numerics.bootstrap import draw_bootstrap_counts
from visitant.plotting import PlotSet, get_backend
from visitant.validation import validate_integer

MAX_K = 15
SAMPLE_SIZE = 2_000
RESAMPLE_COUNT = 20
START_COUNT, RESAMPLE_START_COUNT = 8, 2
MIN_STABILITY = 0.75
MIN_SILHOUETTE_RATIO = 0.8  # to the best silhouette
MIN_RELIABLE_ROWS = 30


@dataclass(frozen=True, eq=False, repr=False)
class Choice:
    """The evidence on each number of clusters.

    Attributes
    ----------
    table
        By ``k``: ``cost`` and ``log_w`` (the scree), mean ``silhouette``, ``stability`` (the
        minimum over clusters of the mean Jaccard index with their match in a resample) and
        ``groups`` (the cluster count after merging those with no density valley between them).
    composition
        By ``k``, how many clusters each asymmetric column fills, on average over resamples
        (the dissertation's table 6.3). Integers indicate a stable split.
    row_count
        The sample size.
    """

    table: pd.DataFrame
    composition: pd.DataFrame
    row_count: int

    @property
    def k(self) -> int:
        """The default number of clusters; 1 if there is no cluster structure.

        It is the largest stable, fully separated k with a silhouette near the best of those; or
        else the stable k with the best silhouette among those with any separated groups.
        """
        table = self.table[(self.table["groups"] > 1) & (self.table["stability"] >= MIN_STABILITY)]
        if table.empty:
            return 1
        separated = table.loc[table["groups"] == table.index, "silhouette"]
        if separated.empty or separated.max() <= 0:
            return int(table["silhouette"].idxmax())
        return int(separated.index[separated >= MIN_SILHOUETTE_RATIO * separated.max()].max())

    @property
    def has_structure(self) -> bool:
        """Whether any stable solution has separated groups."""
        return self.k > 1

    @property
    def plot(self) -> PlotSet:
        """The plots, as in ``choice.plot.scree()``."""
        return get_backend().ChoicePlots(self)

    def supports_k(self, k: int) -> bool:
        """Whether `k` clusters are stable and all separated.

        Parameters
        ----------
        k
            The number of clusters.
        """
        row = self.table.reindex([k]).iloc[0]
        return bool(k > 1 and row["groups"] == k and row["stability"] >= MIN_STABILITY)

    def verdict(self, k: int | None = None) -> str:
        """Describe the evidence in words.

        Parameters
        ----------
        k
            The number of clusters; by default the selected one.
        """
        k = self.k if k is None else k
        if not self.has_structure:
            caveat = "There are few rows to show any. " * (self.row_count < MIN_RELIABLE_ROWS)
            ending = f"These {k} clusters are slices of one population."
            return (
                "No cluster structure was found: no stable split into up to "
                f"{max(self.table.index[-1], 2)} clusters leaves groups that stand apart. {caveat}"
                f"{'Set k to cut segments all the same.' if k == 1 else ending}"
            )
        default = "" if k == self.k else f" The data support {self.k} clusters."
        if k == 1 or k not in self.table.index:
            return default.strip()
        row, findings = self.table.loc[k], {k: "stand apart", 1: "run into one another"}
        groups = int(row["groups"])
        finding = findings.get(groups, f"are slices of {groups} groups that stand apart")
        recurrence = "recur" if row["stability"] >= MIN_STABILITY else "do not all recur"
        return (
            f"The {k} clusters {finding}, and {recurrence} when the data are resampled (silhouette "
            f"{row['silhouette']:.2f}, stability {row['stability']:.2f}).{default}"
        )

    def __repr__(self) -> str:
        return f"{self.verdict()}\n{self.table.to_string(float_format='{:.3f}'.format)}"


def choose_k(
    frame: Any,
    max_k: int = MAX_K,
    *,
    sample: int = SAMPLE_SIZE,
    resamples: int = RESAMPLE_COUNT,
    seed: int = 0,
    **options: Unpack[RowOptions],
) -> Choice:
    """Evaluate each number of clusters from 1 to `max_k`.

    Parameters
    ----------
    frame, max_k, seed, **options
        As in `pam`.
    sample, resamples
        The maximum number of rows to use, and the number of bootstrap resamples.
    """
    return evaluate_each_k(deduplicate_frame(frame, **options).rows, max_k, seed, sample, resamples)


def evaluate_each_k(
    rows: WeightedPoints,
    max_k: int,
    seed: int,
    size: int = SAMPLE_SIZE,
    resamples: int = RESAMPLE_COUNT,
) -> Choice:
    rng = np.random.default_rng(validate_integer(seed, "seed", 0))
    sample = rows.sample_observations(size, rng)
    resamples = validate_integer(resamples, "resamples")
    distances, weights = sample.compute_distance_matrix(), sample.weights
    separation, labelings, records = SeparationTest(sample, rng), [], []
    ks = pd.RangeIndex(1, min(validate_integer(max_k, "max_k", 2), len(sample)) + 1, name="k")
    for labels, cost in search_each_k(distances, weights, ks, START_COUNT, rng):
        membership = (np.eye(labels.max() + 1)[labels] * weights[:, None]).astype(distances.dtype)
        widths = compute_widths((distances @ membership).astype(float), labels, weights)
        records.append((cost, np.average(widths, weights=weights), separation.count_groups(labels)))
        labelings.append(labels)
    stability, composition = _bootstrap_clusters(sample, distances, labelings, resamples, rng)
    table = pd.DataFrame(records, ks, ["cost", "silhouette", "groups"])
    table.insert(1, "log_w", compute_log_dispersions(distances, labelings, weights))
    table.insert(3, "stability", stability)
    names = [column.name for column in sample.space.columns if column.kind == "asymmetric"]
    return Choice(table, pd.DataFrame(composition, ks, names), sample.observation_count)


def _bootstrap_clusters(
    sample: WeightedPoints,
    distances: Distances,
    labelings: list[Indices],
    resample_count: int,
    rng: np.random.Generator,
) -> tuple[list[float], Floats]:
    """Recluster bootstrap resamples; return each labeling's stability and composition."""
    flags = sample.points[:, sample.space.mark_columns("asymmetric")] == 1
    jaccard_sums = [np.zeros(labels.max() + 1) for labels in labelings]
    composition = np.zeros((len(labelings), flags.shape[1]))
    for _ in range(resample_count):
        (counts,) = draw_bootstrap_counts(rng, sample.weights, 1)
        rows = np.flatnonzero(counts)
        submatrix, counts = distances[rows].take(rows, axis=1), counts[rows]
        ks = [min(k, len(rows)) for k in range(1, len(labelings) + 1)]
        searches = search_each_k(submatrix, counts, ks, RESAMPLE_START_COUNT, rng)
        for index, (labels, _) in enumerate(searches):
            intersection = np.zeros((index + 1, ks[index]))
            np.add.at(intersection, (labelings[index][rows], labels), counts)
            sizes = intersection.sum(axis=0)
            union = intersection.sum(axis=1)[:, None] + sizes - intersection
            jaccard_sums[index] += (intersection / union).max(axis=1)
            composition[index] += (counts / sizes[labels]) @ flags[rows]
    return [sums.min() / resample_count for sums in jaccard_sums], composition / resample_count
