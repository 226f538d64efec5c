"""Plots of a log's summaries against those of replicates from the model."""

from typing import Any

import numpy as np
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.ticker import MaxNLocator

from visitant.inference.convergence import compute_interval
from visitant.report.plots.style import (
    BLACK,
    BLUE,
    Plot,
    apply_style,
    create_panels,
    format_percent_axes,
)


@apply_style
def plot_checks(observed: Any, simulated: Any) -> Plot:
    """The log's summaries in black, over the central 95% of the replicates'."""
    names = list(observed.data_vars)
    plot, axes = create_panels(-(-len(names) // 3), 3, height=2.5)
    for name, axis in zip(names, axes, strict=False):
        values, replicates = observed[name].to_numpy(), simulated[name].to_numpy()[0]
        if name == "visits_per_customer":
            share = np.arange(0.5, 100) / 100
            values = np.quantile(values, share)
            replicates = np.quantile(replicates, share, axis=1).T
            _draw_band(axis, share, values, replicates, "Identified visits each", "quantile")
            axis.set_yscale("symlog", linthresh=1, linscale=0.4)
            axis.yaxis.set_major_formatter("{x:,.0f}")
        elif name == "gap_days":
            share = observed["gap_quantile"]
            _draw_band(axis, share, values, replicates, "Days between visits", "quantile")
        elif name == "anonymous_share":
            _draw_band(axis, observed["period"], values, replicates, "Anonymous share", "")
            axis.xaxis.set_major_locator(dates := AutoDateLocator(minticks=2, maxticks=5))
            axis.xaxis.set_major_formatter(ConciseDateFormatter(dates))
            format_percent_axes(axis.yaxis)
        else:
            title = "Activity shares" if name == "activity_share" else "Pairs of activities"
            bounds = compute_interval(replicates)
            axis.vlines(values, bounds["lower"], bounds["upper"], color=BLUE, alpha=0.5)
            axis.axline((0, 0), slope=1, color=BLACK, linewidth=1)
            axis.set(title=title, xlabel="in the log", ylabel="in replicates")
            axis.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5]))
            format_percent_axes(axis.xaxis, axis.yaxis)
    for axis in axes[len(names) :]:
        axis.remove()
    return plot


def _draw_band(axis: Any, x: Any, values: Any, replicates: Any, title: str, label: str) -> None:
    is_finite = np.isfinite(replicates)
    bounds = compute_interval(replicates[is_finite.all(axis=1)] if is_finite.any() else replicates)
    axis.fill_between(x, bounds["lower"], bounds["upper"], color=BLUE, alpha=0.35, linewidth=0)
    axis.plot(x, values, color=BLACK, linewidth=1)
    axis.set(title=title, xlabel=label)
