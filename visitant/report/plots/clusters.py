"""Plots of clusters of any frame, and of the evidence on their number."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.ticker import MaxNLocator

from visitant.clustering.clusters import Clusters
from visitant.clustering.converters.features import compute_quantiles
from visitant.clustering.profiles import compute_contrasts
from visitant.clustering.validity.gap import Gap
from visitant.clustering.validity.selection import MIN_STABILITY, Choice
from visitant.report.plots.style import (
    BLACK,
    BLUE,
    GREY,
    ORANGE,
    PALETTE,
    Plot,
    apply_style,
    create_panels,
)

MAX_COLUMNS = 30


def get_cluster_color(cluster: int) -> str:
    """The color of a cluster, shared by all plots."""
    return PALETTE[cluster % len(PALETTE)]


def label_cluster_axis(axis: Any, k: int) -> None:
    """Give an axis one row for each cluster, the first on top."""
    axis.set_yticks(range(k), [f"Cluster {label}" for label in range(k)])
    axis.set_ylim(k - 0.5, -0.5)
    axis.grid(False, axis="y")


def draw_spread(axis: Any, clusters: Clusters, values: Any) -> None:
    """Each cluster's median, middle half and middle 90% of one value a row."""
    labels = clusters.labels.to_numpy()
    for label in range(clusters.k):
        is_member = labels == label
        quantiles = compute_quantiles(
            values[is_member], clusters.table.weights[is_member], [0.05, 0.25, 0.5, 0.75, 0.95]
        )
        color = get_cluster_color(label)
        axis.hlines([label] * 2, quantiles[[0, 1]], quantiles[[4, 3]], color, linewidth=[1, 5])
        axis.plot(quantiles[2], label, "o", color=color, markerfacecolor="white")
    label_cluster_axis(axis, clusters.k)


@dataclass(frozen=True)
class ChoicePlots:
    """Each method returns a Matplotlib figure."""

    choice: Choice

    @apply_style
    def scree(self) -> Plot:
        """Cost, silhouette and stability by k. Filled points have all their clusters separated."""
        table = self.choice.table
        separated = table[table["groups"] == table.index]
        plot, axes = create_panels(1, 3, height=2.7)
        titles = {
            "cost": "Distance to medoid",
            "silhouette": "Silhouette",
            "stability": "Stability",
        }
        for axis, (column, title) in zip(axes, titles.items(), strict=True):
            first = 1 if column == "cost" else 2
            axis.plot(table[column].loc[first:], "o-", color=BLUE, markerfacecolor="white", ms=5)
            axis.plot(separated[column].loc[2:], "o", color=BLUE, ms=5)
            axis.set_ylim(min(0, table[column].min()), None if column == "cost" else 1.05)
            _label_k_axis(axis, title, self.choice.k)
        axes[-1].axhline(MIN_STABILITY, color=GREY, linestyle=":")
        return plot


@dataclass(frozen=True)
class GapPlots:
    """Each method returns a Matplotlib figure."""

    result: Gap

    @apply_style
    def gap(self) -> Plot:
        """Dispersion beside the references', and the gap with one standard error."""
        table = self.result.table
        plot, (left, right) = create_panels(1, 2, height=2.7)
        left.plot(table["log_w"], "o-", color=BLUE, ms=4, label="data")
        left.plot(table["reference_log_w"], "o-", color=GREY, ms=4, label="references")
        left.legend()
        right.errorbar(table.index, table["gap"], table["se"], fmt="o-", color=BLUE, ms=4)
        _label_k_axis(left, "Log dispersion", self.result.k)
        _label_k_axis(right, "Gap", self.result.k)
        return plot


@dataclass(frozen=True)
class ClusterPlots:
    """Each method returns a Matplotlib figure."""

    clusters: Clusters

    def scree(self) -> Plot:
        """See `ChoicePlots.scree`."""
        return ChoicePlots(self.clusters.choice).scree()

    def gap(self) -> Plot:
        """See `GapPlots.gap`."""
        return GapPlots(self.clusters.gap).gap()

    @apply_style
    def profiles(self) -> Plot:
        """Each cluster's typical values, coloured by their distance from the overall mean."""
        clusters = self.clusters
        scores = compute_contrasts(
            clusters.table, clusters.labels.to_numpy()[clusters.table.first_index]
        )
        top_columns = scores.abs().max().fillna(0).nlargest(MAX_COLUMNS).index
        scores, typical = scores.loc[:, scores.columns.isin(top_columns)], clusters.profiles()
        plot, (axis,) = create_panels(height=1 + 0.26 * scores.shape[1])
        image = axis.imshow(scores.T, colormaps["RdBu_r"], aspect="auto", vmin=-3, vmax=3)
        for row, name in enumerate(scores):
            for label, value in enumerate(typical[name]):
                text = f"{value:.3g}" if isinstance(value, float) else str(value)[:12]
                color = "white" if abs(scores.at[label, name]) > 2 else BLACK
                axis.text(label, row, text, ha="center", va="center", color=color, size=8)
        shares = clusters.sizes()["share"]
        axis.set_xticks(shares.index, [f"{label}\n{share:.0%}" for label, share in shares.items()])
        axis.set_yticks(range(scores.shape[1]), [str(name)[:40] for name in scores])
        axis.set(title="Typical values", xlabel="cluster and its share")
        axis.grid(False)
        plot.colorbar(image, label="standard deviations from the mean")
        return plot

    @apply_style
    def silhouettes(self) -> Plot:
        """The spread of silhouette widths in each cluster."""
        plot, (axis,) = create_panels(height=1 + 0.28 * self.clusters.k)
        widths = self.clusters.silhouette()
        draw_spread(axis, self.clusters, widths)
        axis.axvline(np.average(widths, weights=self.clusters.table.weights), color=GREY, ls=":")
        axis.set(title="Silhouette widths", xlim=(min(0, axis.get_xlim()[0]), 1.02))
        return plot


def _label_k_axis(axis: Any, title: str, chosen: int) -> None:
    axis.axvline(chosen, color=ORANGE, linewidth=1, zorder=1)
    axis.xaxis.set_major_locator(MaxNLocator(integer=True))
    axis.set(title=title, xlabel="clusters")
