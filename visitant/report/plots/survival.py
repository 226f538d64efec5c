"""Plots of conversion hazards."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from visitant.data.ads.sampling import sample_users
from visitant.numerics.intervals import Z_95
from visitant.numerics.time_axis import SECONDS_PER_DAY
from visitant.report.plots.style import (
    BLACK,
    GREY,
    Plot,
    apply_style,
    create_panels,
    draw_intervals,
    format_percent_axes,
)
from visitant.report.plots.touch_marks import TIME_AXIS_LABEL, add_touch_legend, mark_touches
from visitant.survival.conversion_fit import ConversionFit
from visitant.survival.cox_regression.estimates import Estimates
from visitant.survival.cox_regression.product_limit import KaplanMeier
from visitant.survival.held_out_check import HeldOutCheck

EXAMPLE_COUNT = 6
MAX_STEPS = 5000  # of a curve, which is more than a plot has pixels


@dataclass(frozen=True)
class ConversionPlots:
    """Each method returns a Matplotlib figure."""

    fit: ConversionFit

    def coefficients(self) -> Plot:
        """Hazard ratios with 95% intervals."""
        return plot_coefficients(self.fit)

    def kaplan_meier(self) -> Plot:
        """The share of users who have converted."""
        return plot_kaplan_meier(
            self.fit.kaplan_meier(), TIME_AXIS_LABEL, "Users who have converted"
        )

    @apply_style
    def curves(self, users: str | Sequence[str] | None = None) -> Plot:
        """Some users' probability of having converted, with their touches (figures 5.1 to 5.3)."""
        ads = self.fit.ads.select_touched_users(
            select_example_users(self.fit) if users is None else users
        )
        histories, columns = ads.histories, min(len(ads.users), 3)
        days = np.linspace(0, max(histories.end / SECONDS_PER_DAY, 1), 400)
        curves = self.fit.predict(ads, days).iloc[:24]
        plot, axes = create_panels(-(-len(curves) // columns), columns, height=2.3, sharex=True)
        for number, (axis, (user, curve)) in enumerate(zip(axes, curves.iterrows(), strict=False)):
            observed = curve[
                days <= (histories.end - histories.first_touch[number]) / SECONDS_PER_DAY
            ]
            axis.plot(observed.index, observed)
            mark_touches(axis, ads, number, observed)
            axis.set_title(str(user)[:24], fontsize=9)
            format_percent_axes(axis.yaxis)
        for axis in axes[len(curves) :]:
            axis.set_visible(False)
        plot.supxlabel(TIME_AXIS_LABEL, fontsize=9.5)
        add_touch_legend(plot)
        return plot


@apply_style
def plot_coefficients(fit: Estimates) -> Plot:
    """Hazard ratios on a log scale; terms with no finite estimate are left out."""
    table = fit.summary().rename(columns={"coef": "mean"})[["mean", "lower", "upper"]].dropna()
    plot, (axis,) = create_panels(height=1.1 + 0.26 * len(table))
    draw_intervals(axis, np.exp(table.clip(-20, 20)))
    axis.axvline(1, color=GREY, linewidth=0.8)
    axis.set(
        xscale="log", title="Effects on the hazard", xlabel="hazard ratio, with its 95% interval"
    )
    if np.ptp(np.log10(axis.get_xlim())) < 3.5:
        axis.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axis.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axis.xaxis.set_minor_formatter(NullFormatter())
    return plot


@apply_style
def plot_kaplan_meier(
    curve: KaplanMeier, time_label: str = "time", title: str = "Share with the event"
) -> Plot:
    """One minus the survival curve, with its 95% band."""
    table = 1 - curve.table[["survival", "lower", "upper"]]
    table = table.iloc[:: -(len(table) // MAX_STEPS + 1)].iloc[::-1]
    plot, (axis,) = create_panels(height=2.8)
    axis.step(table.index, table["survival"], where="post")
    axis.fill_between(table.index, table["upper"], table["lower"], step="post", alpha=0.2, lw=0)
    format_percent_axes(axis.yaxis)
    axis.set(title=title, xlabel=time_label, ylim=(0, None))
    return plot


@apply_style
def plot_held_out_check(check: HeldOutCheck) -> Plot:
    """Calibration (figure 4.4) and lift (figure 4.6), from the lowest scores to the highest."""
    plot, (left, right) = create_panels(1, 2)
    table, lift = check.calibration.table, check.lift.table["lift"]
    observed, expected, se = (
        100 * table[name] / table["users"] for name in ("observed", "expected", "se")
    )
    margins = np.minimum(Z_95 * se, expected), Z_95 * se
    left.errorbar(table.index, expected, margins, fmt="o", mfc="white", label="expected, 95% range")
    left.plot(table.index, observed, "o", color=BLACK, markersize=4, zorder=3, label="observed")
    left.set(title="Calibration", ylabel="conversions per 100 users", ylim=(0, None))
    plot.legend(loc="outside lower left", ncols=2)
    right.bar(lift.index, lift)
    right.axhline(1, color=GREY, linewidth=0.8)
    right.set(title="Lift", ylabel="times the average rate")
    for axis, groups in ((left, table.index), (right, lift.index)):
        axis.set(xlabel="group of users, from the lowest scores", xticks=groups)
    return plot


def select_example_users(fit: ConversionFit) -> list[str]:
    """Users from the first half of the log, spread over the range of probabilities."""
    ads = sample_users(fit.ads)
    histories = ads.histories
    first = histories.first_touch[histories.has_touch]
    ranked = fit.predict(ads)[first <= np.median(first)]
    ranks = (1 - np.geomspace(0.8, 0.004, EXAMPLE_COUNT)) * (len(ranked) - 1)
    return list(ranked.sort_values(kind="stable").index[np.unique(ranks.round().astype(int))])
