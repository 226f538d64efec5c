"""Markers for a user's touches and conversions on a curve over days since their first touch."""

from typing import Any

import numpy as np
import pandas as pd

from visitant.data.ads.log import AdLog
from visitant.numerics.time_axis import SECONDS_PER_DAY
from visitant.report.plots.style import BLUE, GREEN, ORANGE, Plot

TIME_AXIS_LABEL = "days since the first touch"
_MARKS = {"impression": ("o", BLUE, 3), "click": ("^", ORANGE, 7), "conversion": ("*", GREEN, 11)}


def mark_touches(axis: Any, ads: AdLog, user: int, curve: pd.Series) -> None:
    """Put a user's touches and conversions on their curve."""
    histories = ads.histories
    is_user = histories.user == user
    times = (
        histories.seconds[is_user & ~histories.click],
        histories.seconds[is_user & histories.click],
        histories.conversion_seconds[
            histories.is_attributable & (histories.conversion_user == user)
        ],
    )
    for seconds, (name, (marker, color, size)) in zip(times, _MARKS.items(), strict=True):
        day = (seconds - histories.first_touch[user]) / SECONDS_PER_DAY
        day = day[day <= np.ceil(curve.index[-1])]
        height = curve.to_numpy()[curve.index.searchsorted(day).clip(max=len(curve) - 1)]
        axis.plot(day, height, marker, color=color, markersize=size, label=name)


def add_touch_legend(plot: Plot) -> None:
    """Add the legend of `mark_touches`."""
    plot.legend(*plot.axes[0].get_legend_handles_labels(), loc="outside upper right", ncols=3)
