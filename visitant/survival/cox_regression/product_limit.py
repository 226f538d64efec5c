"""The Kaplan-Meier (product-limit) estimator."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from visitant.numerics.arrays import Floats
from visitant.numerics.intervals import Z_95
from visitant.partitions.collection import Partitions
from visitant.plotting import Figure, get_backend
from visitant.survival.cox_regression.frame_reader import FrameReader
from visitant.survival.cox_regression.intervals import Intervals, collect_events
from visitant.survival.cox_regression.spans import EventTimes, Spans


@dataclass(frozen=True, eq=False, repr=False)
class KaplanMeier:
    """A survival curve.

    Attributes
    ----------
    table
        By ``time``: ``at_risk``, ``events``, ``survival``, ``se``, ``lower`` and ``upper`` (95%).
    """

    table: pd.DataFrame

    def plot(self) -> Figure:
        """Plot the cumulative incidence, 1 − ``survival``."""
        return get_backend().plot_kaplan_meier(self)

    def __repr__(self) -> str:
        return f"Kaplan-Meier curve\n{self.table}"


def kaplan_meier(
    frame: Any,
    *,
    start: str | None = "start",
    stop: str = "stop",
    event: str = "event",
    weights: str | None = None,
) -> KaplanMeier:
    """Estimate the survival curve, with Greenwood's standard errors.

    Parameters
    ----------
    frame, start, stop, event
        As in `cox`.
    weights
        A column of frequency weights. `ConversionFit.kaplan_meier` handles sampling weights.
    """
    reader = FrameReader(frame)
    rows, _ = reader.read_intervals(reader.find_start_column(start), stop, event, weights)
    return estimate_product_limit(Partitions(rows))


def estimate_product_limit(rows: Partitions[Intervals], is_sampled: bool = False) -> KaplanMeier:
    """The curve of unstratified rows. If `is_sampled`, the weights are sampling weights."""
    event_rows = collect_events(rows)
    times, weight = event_rows.find_event_times(), event_rows.get_weights()
    time = times.search_right(event_rows.stop, None) - 1
    at_risk, sampling_variance = rows.map_and_sum(partial(_sum_weights_at_risk, times=times)).T
    events = np.bincount(time, weight)
    survivors = np.where(at_risk - events > 1e-12 * at_risk, at_risk - events, 0)
    survival = np.cumprod(survivors / at_risk)
    with np.errstate(divide="ignore", invalid="ignore"):
        event_variance = np.bincount(time, weight**2) if is_sampled else events
        variance = np.cumsum(event_variance / (at_risk * survivors))
        if is_sampled:  # The sampling error of the number at risk is correlated across times.
            relative_error = np.sqrt(sampling_variance.clip(min=0)) / at_risk
            variance += np.cumsum(events / survivors * relative_error) ** 2
        exponent = np.exp(Z_95 * np.sqrt(variance) / -np.log(survival))  # a log-log interval
        table = {"at_risk": at_risk, "events": events, "survival": survival}
        table["se"] = survival * np.sqrt(variance)
        table |= {"lower": survival**exponent, "upper": survival ** (1 / exponent)}
    return KaplanMeier(pd.DataFrame(table, pd.Index(times.time, name="time")))


def _sum_weights_at_risk(rows: Intervals, times: EventTimes) -> Floats:
    """Times × 2: Σ w and Σ w · (w − 1)."""
    spans = Spans.from_bounds(*rows.find_bounds(times), len(times.time))
    weight = rows.get_weights()[spans.row]
    return spans.sum_at_times(weight, weight[None] - 1)
