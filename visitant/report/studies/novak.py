"""Figures of the studies from Novak's dissertation."""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import pandas as pd
from matplotlib.ticker import MaxNLocator, PercentFormatter

from visitant.report.pages.page import CaptionedPlot
from visitant.report.plots.style import (
    BLACK,
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    Plot,
    apply_style,
    create_panels,
    format_percent_axes,
)
from visitant.studies.novak.candidates import pair_means
from visitant.studies.novak.design import CASES, METHODS
from visitant.studies.result import StudyResult
from visitant.studies.summaries import select_family

COLORS = dict(zip(METHODS, (BLUE, ORANGE, GREEN), strict=True))


def build_method_figures(
    result: StudyResult, titles: Mapping[str, str]
) -> dict[str, CaptionedPlot]:
    """Bias and coverage, for the tables that have `titles`."""
    tables = {title: result.tables[name] for name, title in titles.items() if name in result.tables}
    if not tables:
        return {}
    caption = "Bars are two Monte Carlo errors either side. Crosses are the printed single runs."
    return {"bias": CaptionedPlot(plot_methods(tables), caption)}


@apply_style
def plot_methods(tables: Mapping[str, pd.DataFrame]) -> Plot:
    """A column for each table: the methods' bias, and below it any coverage."""
    covered = any(table["coverage"].notna().any() for table in tables.values())
    plot, axes = create_panels(1 + covered, len(tables), height=2.8, sharex=True)
    for (title, table), column in zip(tables.items(), axes.reshape(1 + covered, -1).T, strict=True):
        for shift, method in zip((-0.22, 0, 0.22), METHODS, strict=True):
            subset = table[table["method"] == method]
            positions = pd.Index(CASES).get_indexer(subset["case"]) + 1 + shift
            for axis, name in zip(column, ("bias_percent", "coverage"), strict=False):
                error = 2 * subset[f"{name}_mce"].fillna(0)
                axis.errorbar(
                    positions, subset[name], error, fmt="o", ms=4, c=COLORS[method], label=method
                )
            column[0].plot(positions, subset["printed_error_percent"], "x", ms=4, c=COLORS[method])
        column[0].axhline(0, color=GREY, linewidth=0.8)
        column[0].yaxis.set_major_formatter(PercentFormatter(decimals=0))
        column[0].set_title(title)
        column[-1].set(xticks=range(1, len(CASES) + 1), xlabel="case")
        if covered:
            column[1].axhline(0.95, color=GREY, linewidth=0.8)
            format_percent_axes(column[1].yaxis)
            column[1].set_ylim(-0.03, 1.03)
    for axis, label in zip(axes[:: len(tables)], ("bias", "coverage"), strict=False):
        axis.set_ylabel(label)
    plot.legend(*axes[0].get_legend_handles_labels(), loc="outside upper right", ncols=3)
    return plot


def build_count_figures(result: StudyResult) -> dict[str, CaptionedPlot]:
    """Figure 6.1."""
    caption = (
        "Figure 6.1. Above, the posterior for the first log. Below, each log's estimate and 95% "
        "interval less its truth, beside the count of the identified, which the baselines report."
    )
    return {"figure-6.1": CaptionedPlot(plot_counts(result.replications), caption)}


@apply_style
def plot_counts(rows: pd.DataFrame) -> Plot:
    """A column for each level of heterogeneity."""
    groups = rows.groupby("heterogeneity", sort=False)
    plot, axes = create_panels(2, len(groups), height=2.6)
    for (name, subset), (posterior_axis, error_axis) in zip(
        groups, axes.reshape(2, -1).T, strict=True
    ):
        log_rows = subset.set_index(["quantity", "replication"]).sort_index()
        count, identified = log_rows.loc["n_customers"], log_rows.loc["identified", "value"]
        probability = select_family(subset[subset["replication"] == count.index[0]], "chance")
        posterior_axis.bar(probability["label"].astype(int), probability["value"], label="model")
        posterior_axis.axvline(count["truth"].iloc[0], color=BLACK, label="truth")
        posterior_axis.axvline(identified.iloc[0], color=ORANGE, label="identified")
        posterior_axis.set(title=f"{name.capitalize()} heterogeneity", xlabel="customers")
        format_percent_axes(posterior_axis.yaxis)
        logs, errors = np.arange(1, len(count) + 1), _compute_errors(count)
        error_axis.axhline(0, color=BLACK, linewidth=0.8)
        error_axis.vlines(logs, errors["lower"], errors["upper"], color=BLUE, alpha=0.35)
        error_axis.plot(logs, errors["value"], "o", color=BLUE, markersize=3)
        error_axis.plot(logs, identified - count["truth"], "_", color=ORANGE)
        error_axis.set(xlabel="log", ylabel="customers too many")
        posterior_axis.xaxis.set_major_locator(MaxNLocator(integer=True))
        error_axis.xaxis.set_major_locator(MaxNLocator(integer=True))
    plot.legend(*axes[0].get_legend_handles_labels(), loc="outside upper right", ncols=3)
    return plot


@apply_style
def plot_parameters(rows: pd.DataFrame) -> Plot:
    """A row for each parameter, with a line in it for each log."""
    rows = rows.dropna(subset="truth")
    is_sd = rows["quantity"].str.startswith("sd[")
    position, names = pd.factorize(rows["quantity"].mask(is_sd, rows["quantity"].str[3:-1]))
    positions = position + 0.7 * (rows["replication"].rank(pct=True) - 0.5)
    errors = _compute_errors(rows).assign(position=positions)
    plot, axes = create_panels(1, 2, height=1 + 0.4 * len(names), sharey=True)
    for axis, title, subset in zip(
        axes, ("Means", "Spreads"), (errors[~is_sd], errors[is_sd]), strict=True
    ):
        axis.axvline(0, color=BLACK, linewidth=0.8)
        axis.hlines(
            subset["position"],
            subset["lower"],
            subset["upper"],
            color=BLUE,
            alpha=0.35,
            linewidth=1,
        )
        axis.plot(subset["value"], subset["position"], "o", color=BLUE, markersize=2)
        axis.set(title=title, xlabel="estimate less truth", ylim=(len(names) - 0.5, -0.5))
    axes[0].set_yticks(range(len(names)), names)
    return plot


def build_parameter_figures(result: StudyResult) -> dict[str, CaptionedPlot]:
    """Table B.1."""
    caption = "Every population parameter in every log, with its 95% interval."
    return {"parameters": CaptionedPlot(plot_parameters(result.replications), caption)}


@apply_style
def plot_candidates(full: pd.DataFrame, tenth: pd.DataFrame) -> Plot:
    """The two steps' estimates, and their effective draws."""
    plot, (means, draws) = create_panels(1, 2, height=3.4)
    for axis, column, title in ((means, "value", "Means"), (draws, "ess", "Effective draws")):
        axis.axline((0, 0), slope=1, color=GREY, linewidth=0.8)
        axis.plot(full[column], tenth[column], ".", alpha=0.5)
        axis.set(title=title, xlabel="weighing all", ylabel="weighing a tenth")
    return plot


def build_candidate_figures(result: StudyResult) -> dict[str, CaptionedPlot]:
    """Table B.2."""
    full, tenth = pair_means(result.replications)
    caption = "A point for each population mean in each log."
    return {"steps": CaptionedPlot(plot_candidates(full, tenth), caption)} if len(full) else {}


def _compute_errors(rows: pd.DataFrame) -> pd.DataFrame:
    return rows[["value", "lower", "upper"]].sub(rows["truth"], axis=0)


_SIMULATED = {"table-6.1": "Lift in visits", "table-6.3": "Effect on an activity"}
_REAL = partial(
    build_method_figures, titles={"table-7.1": "Lift in visits", "table-7.2": "Visit rate"}
)
FIGURE_BUILDERS: dict[str, Callable[[StudyResult], dict[str, CaptionedPlot]]] = {
    "novak-recovery": partial(build_method_figures, titles=_SIMULATED | {"table-6.5": "Intercept"}),
    "novak-count": build_count_figures,
    "novak-journey": _REAL,
    "novak-retail": _REAL,
    "novak-parameters": build_parameter_figures,
    "novak-candidates": build_candidate_figures,
}
