"""Users' touches and conversions as arrays, and their summary counts, for the ad models."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from visitant.numerics.arrays import Flags, Floats, Integers, count_by_code, find_top_indices
from visitant.numerics.bootstrap import BLOCK_COUNT
from visitant.numerics.time_axis import SECONDS_PER_DAY, count_seconds_since

NO_EVENT = -1
TOP_CHANNEL_COUNT = 8
_BLOCK_SEED = (0, 2)  # A tuple gives a stream that no integer seed, such as a sample's, can repeat.


@dataclass(frozen=True, eq=False, repr=False)
class Histories:
    """Touches and conversions, sorted by user and time, in integer seconds from the log's start.

    At equal times, impressions precede clicks, and touches precede conversions.

    Attributes
    ----------
    user, seconds, click, channel, creative, size_ratio
        By touch. `channel` and `creative` are indices into `channels` and `creatives`.
    conversion_user, conversion_seconds, conversion_value, conversion_weight
        By conversion. Anonymous conversions have user -1 and come first.
    weight, end, user_offset
        Each user's sampling weight; the last second; the number of users in earlier partitions.
    """

    user: Integers
    seconds: Integers
    click: Flags
    channel: Integers
    creative: Integers
    size_ratio: Floats
    conversion_user: Integers
    conversion_seconds: Integers
    conversion_value: Floats
    conversion_weight: Floats
    weight: Floats
    channels: pd.Index
    creatives: pd.Index
    end: int
    user_offset: int = 0

    @property
    def user_count(self) -> int:
        return len(self.weight)

    @cached_property
    def offsets(self) -> Integers:
        """User ``u`` has the touches ``offsets[u]:offsets[u + 1]``."""
        return np.append(0, np.bincount(self.user, minlength=self.user_count).cumsum())

    @cached_property
    def has_touch(self) -> Flags:
        return np.diff(self.offsets) > 0

    @cached_property
    def first_touch(self) -> Integers:
        """The second of each user's first touch, or `NO_EVENT`."""
        first = np.full(self.user_count, NO_EVENT)
        first[self.has_touch] = self.seconds[self.offsets[:-1][self.has_touch]]
        return first

    @cached_property
    def is_attributable(self) -> Flags:
        """By conversion: whether it is at or after its user's first touch."""
        first = np.append(self.first_touch, NO_EVENT)[self.conversion_user]
        return (first > NO_EVENT) & (self.conversion_seconds >= first)

    @cached_property
    def first_conversion(self) -> Integers:
        """The second of each user's first attributable conversion, or `NO_EVENT`."""
        first = np.full(self.user_count, NO_EVENT)
        users, rows = np.unique(self.conversion_user[self.is_attributable], return_index=True)
        first[users] = self.conversion_seconds[self.is_attributable][rows]
        return first

    @property
    def is_converter(self) -> Flags:
        """By user: whether they have an attributable conversion."""
        return self.first_conversion > NO_EVENT

    @property
    def last_at_risk(self) -> Integers:
        """The second of each user's first conversion, or else the log's end."""
        return np.where(self.is_converter, self.first_conversion, self.end)

    @property
    def is_censored(self) -> Flags:
        return self.has_touch & ~self.is_converter

    @property
    def has_conversion(self) -> Flags:
        return count_by_code(self.conversion_user, self.user_count) > 0

    @cached_property
    def is_before_conversion(self) -> Flags:
        """By touch: whether it is at or before its user's first conversion, if there is one."""
        conversion_time = self.first_conversion[self.user]
        return (conversion_time <= NO_EVENT) | (self.seconds <= conversion_time)

    @cached_property
    def previous_clicks(self) -> Integers:
        """By touch: the number of the user's earlier clicks."""
        before = np.append(np.int32(0), self.click.cumsum(dtype=np.int32))
        return before[:-1] - before[self.offsets[:-1]][self.user]

    @cached_property
    def top_channels(self) -> Integers:
        """The indices of the `TOP_CHANNEL_COUNT` channels with the most touches."""
        return find_top_indices(np.bincount(self.channel), TOP_CHANNEL_COUNT)

    def draw_uniforms(self, seed: int | tuple[int, ...]) -> Floats:
        """Draw one uniform variate for each user, independently of the partitioning."""
        stream = np.random.PCG64(seed).advance(self.user_offset)
        return np.random.Generator(stream).random(self.user_count)

    def assign_blocks(self) -> Integers:
        """Each user's random block: a cluster of the bootstrap and of the sandwich estimator."""
        return (self.draw_uniforms(_BLOCK_SEED) * BLOCK_COUNT).astype(np.int64)

    def get_labels(self, by: str) -> tuple[pd.Index, Integers]:
        """Return the channel or creative labels, and each touch's index into them."""
        return (self.channels, self.channel) if by == "channel" else (self.creatives, self.creative)

    def find_touch_ends(self, user: Integers, seconds: Integers) -> Integers:
        """Return the index after each `user`'s last touch at or before `seconds`."""
        clipped = np.clip(seconds, -1, self.end)
        return np.searchsorted(self._key, user.astype(np.int64) * (self.end + 1) + clipped, "right")

    @cached_property
    def _key(self) -> Integers:
        return self.user.astype(np.int64) * (self.end + 1) + self.seconds


def count_ordered_seconds(
    start: pd.Timestamp, touches: pd.DataFrame, conversions: pd.DataFrame, end: int
) -> tuple[Integers, Integers]:
    """Return the integer seconds of touches and conversions, preserving their sub-second order.

    A touch that follows its user's conversion within one second moves to the next second, and that
    user's later events shift as needed. The result is clipped at `end`.
    """
    tables = touches, conversions
    seconds = np.concatenate([count_seconds_since(start, table["time"]) for table in tables])
    instants = np.concatenate([table["time"].array.as_unit("us").asi8 for table in tables])
    if (instants % 1_000_000).any():
        users = np.concatenate([table["user"].array.codes for table in tables])
        converters = users[len(touches) :]
        rows = np.flatnonzero(np.isin(users, converters[converters >= 0]))
        rows = rows[np.lexsort((instants[rows], users[rows]))]  # Stable: a touch precedes a tie.
        is_touch = rows < len(touches)
        steps = np.cumsum(is_touch & ~np.append(True, is_touch[:-1]))
        latest = pd.Series(seconds[rows] - steps).groupby(users[rows]).cummax().to_numpy()
        seconds[rows] = latest + steps
    seconds = seconds.clip(max=end)
    return seconds[: len(touches)], seconds[len(touches) :]


class SummaryCounts(NamedTuple):
    """Counts of a log. A converter is a user who converts at or after their first touch.

    Attributes
    ----------
    weighted_user_count, sampled_user_count
        Users whose weight is not 1, and users whose weight is above 1.
    converting_touch_count, attributable_count
        Touches of the users with any conversion; conversions at or after their user's first touch.
    channels, creatives
        The ``touches`` and ``views`` of each label.
    time_steps, max_follow_ups
        In seconds, by partition: the GCD of the times, and the longest time at risk.
    """

    user_count: int
    touched_user_count: int
    converter_count: int
    weighted_user_count: int
    sampled_user_count: int
    touched_weight: float
    unconverted_weight: float
    touch_count: int
    converting_touch_count: int
    conversion_count: int
    anonymous_count: int
    attributable_count: int
    channels: pd.DataFrame
    creatives: pd.DataFrame
    time_steps: list[int]
    max_follow_ups: list[int]

    @classmethod
    def from_histories(cls, histories: Histories) -> "SummaryCounts":
        has_touch = histories.has_touch
        times = histories.seconds, histories.conversion_seconds
        follow_up = (histories.last_at_risk - histories.first_touch)[has_touch]
        return cls(
            user_count=histories.user_count,
            touched_user_count=int(has_touch.sum()),
            converter_count=int(np.count_nonzero(histories.is_converter)),
            weighted_user_count=int(np.count_nonzero(histories.weight != 1)),
            sampled_user_count=int(np.count_nonzero(histories.weight > 1)),
            touched_weight=float(histories.weight @ has_touch),
            unconverted_weight=float(histories.weight @ histories.is_censored),
            touch_count=len(histories.user),
            converting_touch_count=int(np.diff(histories.offsets) @ histories.has_conversion),
            conversion_count=len(histories.is_attributable),
            anonymous_count=int(np.count_nonzero(histories.conversion_user < 0)),
            attributable_count=int(histories.is_attributable.sum()),
            channels=_count_by_label(histories, histories.channels, histories.channel),
            creatives=_count_by_label(histories, histories.creatives, histories.creative),
            time_steps=[int(np.gcd.reduce(seconds)) for seconds in times],
            max_follow_ups=[int(follow_up.max(initial=0))],
        )

    def get_label_counts(self, by: str) -> pd.DataFrame:
        return self.channels if by == "channel" else self.creatives

    @property
    def resolution(self) -> int:
        """The time resolution in seconds, at most one day."""
        return min(int(np.gcd.reduce(self.time_steps)) or 1, SECONDS_PER_DAY)


def _count_by_label(histories: Histories, names: pd.Index, codes: Integers) -> pd.DataFrame:
    touches = np.bincount(codes, minlength=len(names))
    clicks = np.bincount(codes[histories.click], minlength=len(names))
    return pd.DataFrame({"touches": touches, "views": touches - clicks}, names)
