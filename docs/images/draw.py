"""Draw the README's figure from simulated logs: python docs/images/draw.py"""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.patches import Patch

import visitant as vt
from visitant.report.plots.style import (
    BLACK,
    BLUE,
    ORANGE,
    SKY,
    Plot,
    apply_style,
    create_panels,
    format_percent_axes,
    render_png,
)

VISITS = 8


def draw_owners(axis: Any) -> None:
    """Plot the log's first anonymous visits, which avoids selecting them by their result."""
    shop = vt.simulate_visits(200, activity_lift=None, taste_sd=1.0, anonymous_share=0.3, seed=1)
    fit = vt.VisitModel(roster=True).fit(shop.read(), engine="em", seed=1)
    rows = fit.assignments(top=10).query("kind == 'known'").head(10 * VISITS)
    axis.barh(
        rows["visit"].factorize()[0] + 1,
        rows["probability"],
        left=rows.groupby("visit")["probability"].cumsum() - rows["probability"],
        color=np.where(rows["customer"] == shop.owners[rows["visit"]].to_numpy(), ORANGE, SKY),
        edgecolor="white",
    )
    axis.set(title="Who made each anonymous visit?", ylabel="visit", xlim=(0, 1))
    axis.set(xlabel="probability of its ten likeliest customers", yticks=range(1, VISITS + 1))
    format_percent_axes(axis.xaxis)


def draw_credit(axis: Any) -> None:
    """Fitted credit and the last ad's, against the conversions that each channel caused."""
    advertiser = vt.simulate_ads(60_000, process="emap", seed=1)
    truth = advertiser.incremental.sort_values(ascending=False)
    credit = vt.emap.attribute(advertiser.read()).compare().set_index(["model", "channel"])
    fitted, last = (credit.loc[model].loc[truth.index] for model in ("fitted", "last-ad"))
    axis.barh(truth.index, fitted["conversions"], 0.6, color=SKY)
    axis.hlines(truth.index, fitted["lower"], fitted["upper"], BLUE, label="95% interval")
    axis.plot(truth, truth.index, "|", color=ORANGE, markersize=26, markeredgewidth=3)
    axis.plot(last["conversions"], truth.index, "x", color=BLACK, label="last-ad rule")
    axis.set(title="Which ads earned the conversions?", xlabel="conversions")


@apply_style
def plot_overview() -> Plot:
    """Both questions, each beside its truth."""
    plot, axes = create_panels(1, 2, height=3.1)
    for axis, draw in zip(axes, (draw_owners, draw_credit), strict=True):
        draw(axis)
        axis.invert_yaxis()
        axis.grid(axis="y", visible=False)
    handles = [Patch(color=SKY, label="estimate"), Patch(color=ORANGE, label="truth")]
    handles += axes[1].get_legend_handles_labels()[0]
    plot.legend(handles=handles, loc="outside lower center", ncols=4)
    return plot


if __name__ == "__main__":
    Path(__file__).with_name("overview.png").write_bytes(render_png(plot_overview()))
