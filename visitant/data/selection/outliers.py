"""Detection of outlying times, bots and placeholder ids from row counts."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from visitant.numerics.arrays import Flags, Integers, count_by_code, is_in

OVERRIDE = "keep_outliers=True keeps them"
OUTLIER_TIME = f"a time far outside the period of the other rows ({OVERRIDE})"
BOT = (
    "an id with implausibly many rows, such as a bot's (name it in anonymous_ids= if it means "
    f"unknown; {OVERRIDE})"
)
_MAX_OUTLIER_SHARE = 0.05  # of the rows, at each end of the log
_EXPECTED_IN_GAP = 15  # rows; a Poisson process leaves such a gap empty 3 times in 10 million
_LONG_GAP_DAYS = 90
_RECENT_DAYS, _MIN_ACTIVE_DAYS = 30, 7
_MAX_BOTS, _TAIL_LENGTH = 10, 20
_MIN_BOT_SHARE = 0.005
_TAIL_GAPS = 7  # mean gaps, which an exponential gap exceeds once in 1,000
# Conventional placeholders for "unknown". Sequential ids differ from them in the last digit.
_PLACEHOLDERS = ["0" * n for n in range(1, 21)] + ["9" * n for n in range(3, 21)]
_NEIGHBORS = [item[:-1] + digit for item in _PLACEHOLDERS for digit in "0123456789"]


@dataclass(frozen=True)
class IdCounts:
    """Row counts of the most frequent ids and of possible placeholders. Partitions' counts add."""

    counts: pd.Series
    id_count: int
    row_count: int

    @classmethod
    def from_ids(cls, ids: pd.Categorical) -> Self:
        counts = count_by_code(ids.codes, len(ids.categories))
        kept = is_in(ids.categories, _NEIGHBORS)
        kept[pd.Series(counts).nlargest(_MAX_BOTS + _TAIL_LENGTH + 1).index] = True
        kept &= counts > 0
        series = pd.Series(counts[kept], ids.categories[kept])
        return cls(series, int(np.count_nonzero(counts)), int(counts.sum()))

    def __add__(self, other: Self) -> "IdCounts":
        counts = pd.concat([self.counts, other.counts])
        return IdCounts(counts, self.id_count + other.id_count, self.row_count + other.row_count)

    def find_placeholders(self) -> list[str]:
        """Return ids such as ``0`` and ``9999`` that have too many rows to be ordinary ids."""
        is_candidate = self.counts.index.isin(_PLACEHOLDERS)
        candidates, other_count = self.counts[is_candidate], self.id_count - is_candidate.sum()
        if other_count < 2:
            return []
        mean = (self.row_count - candidates.sum()) / other_count
        is_sequential = candidates.index.str[:-1].isin(self.counts.index[~is_candidate].str[:-1])
        limit_in_sequence = 2 * self.counts[~is_candidate].max() if other_count >= 10 else np.inf
        is_placeholder = candidates >= np.where(is_sequential, limit_in_sequence, 2 * mean)
        return sorted(candidates.index[is_placeholder & (candidates >= 5)])

    def find_bots(self, min_rows: int = 50, sufficient_ratio: float = 10) -> list[str]:
        """Return the few ids whose row counts are far beyond the tail of the others'.

        A bot has at least 3 times the next id's rows; `sufficient_ratio` times always suffices.
        """
        top = self.counts.sort_values(ascending=False)
        logs = np.log(top.to_numpy(float))
        for count in range(min(max(self.id_count // 20, 1), _MAX_BOTS, self.id_count - 4), 0, -1):
            tail = logs[count : count + _TAIL_LENGTH + 1]
            # In a Pareto tail, the gap is exponential with the mean that Hill's estimate gives.
            gap, mean_gap = logs[count - 1] - tail[0], (tail[:-1] - tail[-1]).mean() / count
            min_gap = np.clip(_TAIL_GAPS * mean_gap, np.log(3), np.log(sufficient_ratio))
            min_count = max(min_rows, _MIN_BOT_SHARE * self.row_count)
            if gap >= min_gap and top.iloc[count - 1] >= min_count:
                return sorted(top.index[:count])
        return []


def get_day_numbers(times: pd.Series) -> Integers:
    """Return the days since 1970, in UTC."""
    return np.asarray(times.dt.tz_convert(None)).astype("M8[D]").astype(np.int64)


def count_by_day(days: Integers, id_codes: Integers) -> pd.DataFrame:
    """Return ``rows`` and ``ids`` (1, or 2 for several) for each day number that has rows.

    `id_codes` is -1 for anonymous rows, which count as several ids.
    """
    first = days.min() if len(days) else 0
    counts = np.bincount(days := days - first)
    representative = np.zeros(len(counts), id_codes.dtype)
    representative[days] = id_codes
    has_others = np.bincount(days, id_codes != representative[days]) > 0
    table = pd.DataFrame({"rows": counts, "ids": 1 + (has_others | (representative < 0))})
    return table.set_axis(table.index + first)[counts > 0]


def mark_outside_period(times: pd.Series, period: tuple[int, int]) -> Flags:
    """Mark the `times` outside `period`, whose first and last day number are inclusive."""
    days = get_day_numbers(times)
    return (days < period[0]) | (days > period[1])


def find_period(by_day: pd.DataFrame) -> tuple[int, int]:
    """Return the first and last day of `count_by_day`, without the outlying days."""
    days, counts, id_counts = by_day.reset_index().to_numpy(np.int64).T
    is_single = id_counts == 1
    first = -_find_last_day(-days[::-1], counts[::-1], is_single[::-1])
    return first, _find_last_day(days, counts, is_single)


def find_ad_period(touches: pd.DataFrame, conversions: pd.DataFrame) -> tuple[int, int]:
    """Return the union of both kinds' periods, since conversions may follow a campaign."""
    first, last = find_period(touches if len(touches) else conversions)
    min_rows = 1 / _MAX_OUTLIER_SHARE
    if conversions["rows"].sum() >= min_rows or touches["rows"].sum() < min_rows:
        days = list(find_period(conversions)) if len(conversions) else []
    else:  # Too few conversions to estimate their period.
        low, high = first - _LONG_GAP_DAYS, last + _LONG_GAP_DAYS
        days = [day for day in conversions.index if low <= day <= high]
    return min([first, *days]), max([last, *days])


def _find_last_day(days: Integers, counts: Integers, is_single: Flags) -> int:
    """Return the day before an implausible gap, or before a dense log drops to one id a day."""
    cumulative, gaps = counts.cumsum(), np.diff(days) - 1
    later_rows, limit = cumulative[-1] - cumulative[:-1], _MAX_OUTLIER_SHARE * cumulative[-1]
    core = int(np.argmax(cumulative > limit))  # Earlier days may be outliers too.
    for index in np.flatnonzero(later_rows <= limit).tolist():
        recent, gap = max(core, index - _RECENT_DAYS + 1), gaps[index]
        # The rate of the last three days tracks a decaying log.
        rate = min(
            counts[first : index + 1].sum() / (days[index] - days[first] + 1)
            for first in (recent, max(core, index - 2))
        )
        is_long_gap = gap >= max(_LONG_GAP_DAYS, 2 * gaps[core:index].max(initial=0))
        # After a closure, the log resumes at its usual rate.
        is_sparse = later_rows[index] / (len(gaps) - index) <= max(rate / 2, 2)
        is_unusual = index + 1 >= _MIN_ACTIVE_DAYS and gap > 2 * gaps[recent:index].max(initial=0)
        if gap * rate >= _EXPECTED_IN_GAP and (is_long_gap or (is_sparse and is_unusual)):
            return int(days[index])
        is_dense = not (is_single[recent:index].any() or gaps[recent:index].any())
        is_dense &= rate >= _EXPECTED_IN_GAP and index + 1 >= _MIN_ACTIVE_DAYS
        if is_dense and is_single[index + 1 :].all() and days[-1] > days[index] + 1:
            return int(days[index])
    return int(days[-1])
