"""The plot of an evaluation on masked ids."""

import numpy as np

from visitant.report.plots.style import (
    BLUE,
    GREY,
    SKY,
    Plot,
    apply_style,
    create_panels,
    format_percent_axes,
)
from visitant.workflows.evaluation.evaluate import Evaluation


@apply_style
def plot_evaluation(evaluation: Evaluation) -> Plot:
    """Each rule's accuracy, and the model's calibration."""
    plot, (accuracy_axes, calibration_axes) = create_panels(1, 2, height=3.3)
    scores = evaluation.scores[::-1]
    accuracy_axes.barh(scores.index, scores["top_10"], color=SKY, alpha=0.5, label="in the top ten")
    accuracy_axes.barh(scores.index, scores["first"], color=BLUE, label="first")
    accuracy_axes.set(title="How often the owner is found")
    accuracy_axes.grid(axis="y", visible=False)
    plot.legend(loc="outside lower center", ncols=2, reverse=True)

    curves = (
        dict(iter(evaluation.reliability.groupby("masking"))) if len(evaluation.reliability) else {}
    )
    calibration_axes.axline((0, 0), slope=1, color=GREY, linewidth=1)
    for name, bins in (curves | {"even": evaluation.calibration}).items():
        error = 2 * np.sqrt(bins["claimed"] * (1 - bins["claimed"]).clip(lower=0) / bins["count"])
        calibration_axes.errorbar(
            bins["claimed"], bins["right"], error, fmt="o", markersize=4, label=f"{name} masking"
        )
    calibration_axes.legend(loc="upper left")
    calibration_axes.set(title="Calibration", xlabel="probability claimed", ylabel="share right")
    calibration_axes.set_ylim(-0.03, min(calibration_axes.get_ylim()[1], 1.03))
    format_percent_axes(accuracy_axes.xaxis, calibration_axes.xaxis, calibration_axes.yaxis)
    return plot
