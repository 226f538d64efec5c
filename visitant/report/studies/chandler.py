"""Figures of the studies from Chandler-Pepelnjak's dissertation."""

from collections.abc import Callable, Mapping

import numpy as np
import pandas as pd

from visitant import emap
from visitant.clustering import Gap
from visitant.data.ads.log import AdLog
from visitant.numerics.time_axis import SECONDS_PER_DAY
from visitant.report.pages.page import CaptionedPlot
from visitant.report.plots.style import GREY, Plot, apply_style, create_panels, format_percent_axes
from visitant.report.plots.survival import plot_coefficients
from visitant.report.plots.touch_marks import TIME_AXIS_LABEL
from visitant.studies.chandler.design import simulate_log
from visitant.studies.chandler.hazard import (
    compute_two_touch_curves,
    fit_equation,
    select_coefficients,
)
from visitant.studies.chandler.scores import compute_example_credit, count_touches
from visitant.studies.result import StudyResult
from visitant.survival import fit_conversions

DAYS = np.linspace(0, 28, 225)


def build_hazard_figures(result: StudyResult) -> dict[str, CaptionedPlot]:
    """Chapter 4. All but the first show one log."""
    ads = _simulate_first_log(result)
    hazard, equation = fit_conversions(ads), fit_equation(ads, "last")
    clicks = pd.DataFrame(
        [
            (f"clicks: {n}", second / SECONDS_PER_DAY, second < n)
            for n in range(3)
            for second in range(2)
        ],
        columns=["scenario", "day", "click"],
    )
    click_curves = fit_conversions(ads, model="clicks").what_if(clicks, DAYS)
    return {
        "recency": CaptionedPlot(
            plot_recency(select_coefficients(result.replications)),
            "Table 4.2. Each log's estimate under each form of recency. The line is the truth.",
        ),
        "figure-4.1": CaptionedPlot(
            hazard.plot.kaplan_meier(), "Figure 4.1. One minus the Kaplan-Meier curve."
        ),
        "figure-4.2": CaptionedPlot(
            plot_curves("The click-only model", dict(click_curves.iterrows())),
            "Figure 4.2. The probability of having converted, after clicks on the first day.",
        ),
        "figure-4.3": CaptionedPlot(
            plot_coefficients(equation), "Figure 4.3. Eq. 4.37, with recency since the last touch."
        ),
        "figure-4.4": CaptionedPlot(
            hazard.check().plot(), "Figures 4.4 and 4.6. Calibration and lift on held-out users."
        ),
        "figure-4.5": CaptionedPlot(
            plot_curves(
                "Two touches, on days 0 and 7", compute_two_touch_curves(equation, 7, DAYS[-1])
            ),
            "Figure 4.5. A touch replaces the one before, so a first click counts in full only "
            "until the second touch.",
        ),
    }


def build_score_figures(result: StudyResult) -> dict[str, CaptionedPlot]:
    """Chapters 2 and 5."""
    ads = _simulate_first_log(result)
    hazard, histories = fit_conversions(ads), ads.histories
    # Users who arrive in the log's first days, so that their curves are long.
    touches = count_touches(ads)[histories.first_touch <= np.quantile(histories.first_touch, 0.4)]
    extremes = [touches.idxmax(), touches.idxmin()]
    ten_touch_users = (touches - 10).abs().nsmallest(10).index
    curves = hazard.predict(ads.select_touched_users(list(ten_touch_users)), DAYS)
    scores = emap.score_curves(
        ads, list(ten_touch_users[:2]), emap.from_hazard(hazard), hazard=hazard
    )
    return {
        "figure-2.1": CaptionedPlot(
            plot_example_credit(compute_example_credit().set_index("touch")),
            "Figure 2.1. Table 2.2's touches under three models. Their times and sizes, and most "
            "of the presets' values, are ours.",
        ),
        "figure-5.1": CaptionedPlot(
            hazard.plot.curves(extremes),
            "Figures 5.1 and 5.2. The probability of having converted, for a user with the "
            f"fewest touches ({touches.min()}) and one with the most ({touches.max():,}).",
        ),
        "figure-5.3": CaptionedPlot(
            plot_curves("Ten users with ten touches", dict(curves.iterrows()), legend=False),
            "Figure 5.3. Equal counts of touches give unequal curves.",
        ),
        "figure-5.4": CaptionedPlot(
            scores.plot(), "Figures 5.4 and 5.5. Two of those users' E-Map scores and Cox curves."
        ),
    }


def build_cluster_figures(result: StudyResult) -> dict[str, CaptionedPlot]:
    """Chapter 6."""
    gap = Gap(result.tables["figure-6.9"].set_index("k"), "bootstrap")
    return {
        "table-6.3": CaptionedPlot(
            plot_composition(result.tables["table-6.3"].set_index("k")),
            "Table 6.3. How many clusters each kind of converter fills. Crosses are as printed.",
        ),
        "figure-6.9": CaptionedPlot(
            gap.plot.gap(),
            "Figures 6.8 and 6.9, averaged over the logs. The line marks the gap rule's choice on "
            "the average curve.",
        ),
    }


@apply_style
def plot_recency(rows: pd.DataFrame) -> Plot:
    """The two coefficients that depend on the form of recency."""
    plot, axes = create_panels(1, 2, height=2.4, sharey=True)
    forms = pd.Index(rows["recency"].unique())
    for axis, term in zip(axes, ("click", "recency"), strict=True):
        term_rows = rows[rows["term"] == term]
        axis.axvline(term_rows["truth"].iloc[0], color=GREY)
        axis.plot(term_rows["value"], forms.get_indexer(term_rows["recency"]), "o", alpha=0.4)
        axis.set(title=term.capitalize(), xlabel="log hazard ratio", ylim=(len(forms) - 0.5, -0.5))
        axis.set_yticks(range(len(forms)), forms)
    return plot


@apply_style
def plot_curves(title: str, curves: Mapping[str, pd.Series], legend: bool = True) -> Plot:
    """Probabilities of having converted."""
    plot, (axis,) = create_panels()
    for label, curve in curves.items():
        axis.plot(curve, label=label)
    format_percent_axes(axis.yaxis)
    axis.set(title=title, xlabel=TIME_AXIS_LABEL, ylim=(0, None))
    if legend:
        axis.legend()
    return plot


@apply_style
def plot_example_credit(percent: pd.DataFrame) -> Plot:
    """Touches × models."""
    plot, (axis,) = create_panels()
    positions = np.arange(len(percent))
    for shift, (model, shares) in zip((-0.27, 0, 0.27), percent.items(), strict=True):
        axis.bar_label(
            axis.bar(positions + shift, shares, 0.27, label=model), fmt="{:.1f}", fontsize=7.5
        )
    axis.set_xticks(positions, percent.index.str.replace(" ", "\n"))
    axis.set(title="Percent of the credit, from the first touch to the last")
    axis.grid(axis="x", visible=False)
    axis.margins(y=0.08)
    axis.legend()
    return plot


@apply_style
def plot_composition(table: pd.DataFrame) -> Plot:
    """Table 6.3, beside the printed one."""
    plot, (axis,) = create_panels()
    for kind in table.filter(like="printed_").columns.str.removeprefix("printed_"):
        (line,) = axis.plot(table[kind], "o-", markersize=4, label=kind.replace("_", " "))
        axis.plot(table[f"printed_{kind}"], "x", color=line.get_color())
    axis.set(title="Clusters by kind of converter", xlabel="clusters", xticks=table.index)
    axis.legend()
    return plot


def _simulate_first_log(result: StudyResult) -> AdLog:
    (cell,) = result.study.build_cells(result.options)
    return simulate_log(1, **cell.settings)


FIGURE_BUILDERS: dict[str, Callable[[StudyResult], dict[str, CaptionedPlot]]] = {
    "chandler-hazard": build_hazard_figures,
    "chandler-scores": build_score_figures,
    "chandler-clusters": build_cluster_figures,
}
