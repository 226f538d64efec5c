"""The plot of a visit log before any model is fitted."""

import numpy as np
from matplotlib.ticker import LogLocator, MaxNLocator

from visitant.report.plots.style import (
    BLUE,
    GREY,
    ORANGE,
    Plot,
    apply_style,
    create_panels,
    format_percent_axes,
)
from visitant.workflows.exploration import Exploration

MAX_ACTIVITIES, MAX_ACTIONS = 15, 4


@apply_style
def plot_exploration(exploration: Exploration) -> Plot:
    """Visits per customer, the commonest activities, and each action's rate ratios."""
    actions = exploration.tests.head(MAX_ACTIONS)
    plot, axes = create_panels(1 + -(-len(actions) // 2), 2, height=2.8)
    counts = exploration.visit_counts
    axes[0].barh(counts.index.astype(str), counts)
    axes[0].set(title="Customers by identified visits", xlabel="customers", ylabel="visits")
    axes[0].invert_yaxis()

    shares = exploration.activity_shares.head(MAX_ACTIVITIES)[::-1]
    for kind, color in (("identified", BLUE), ("anonymous", ORANGE)):
        axes[1].plot(shares[kind], range(len(shares)), "o", color=color, markersize=4, label=kind)
    axes[1].set_yticks(range(len(shares)), [name[:24] for name in shares.index], fontsize=8)
    axes[1].set(title="Share of visits with each activity", xlim=(0, None))
    format_percent_axes(axes[1].xaxis)
    axes[1].legend()

    for axis, test in zip(axes[2:], actions.itertuples(), strict=False):
        ratio = np.sort(exploration.rate_ratios.set_index("action").loc[[test.Index], "ratio"])
        axis.semilogy(ratio, ".", markersize=3)
        axis.axhline(1, color=GREY)
        axis.xaxis.set_major_locator(MaxNLocator(integer=True))
        axis.yaxis.set_major_locator(LogLocator(subs=(1, 3)))
        axis.yaxis.set_major_formatter("{x:g}")
        axis.yaxis.set_minor_formatter("")
        axis.set(
            title=f"Rate with {test.Index} over rate without",
            xlabel=f"{test.faster:,} of {test.customers:,} customers are faster; "
            f"{test.expected:,.0f} expected (p = {test.p_value:.2g})",
        )
    if len(actions) % 2:  # the last one has its row to itself
        axes[-1].remove()
        axes[-2].set_subplotspec(axes[-2].get_gridspec()[-1, :])
    return plot
