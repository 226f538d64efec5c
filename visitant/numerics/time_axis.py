"""Conversions between timestamps, integer seconds and local times."""

from datetime import tzinfo

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

SECONDS_PER_DAY = 86_400
SECONDS_PER_WEEK = 7 * SECONDS_PER_DAY


def count_seconds_since(
    start: pd.Timestamp, times: pd.Series | pd.DatetimeIndex
) -> NDArray[np.int64]:
    """Return the seconds from `start` to each time, rounded down."""
    if len(times) == 0:
        return np.zeros(0, np.int64)
    return np.asarray((times - start) // pd.Timedelta(seconds=1), np.int64)


def localize_times(naive_times: ArrayLike, zone: str | tzinfo) -> pd.DatetimeIndex:
    """Localize to `zone`: ambiguous times take the first offset, nonexistent ones shift forward."""
    times = pd.DatetimeIndex(naive_times)
    return times.tz_localize(zone, ambiguous=np.ones(len(times), bool), nonexistent="shift_forward")
