"""The validated ad log, which is the input of survival, attribution and clustering."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from visitant.data.ads.histories import Histories, SummaryCounts, count_ordered_seconds
from visitant.errors import InputError
from visitant.io.columns.cells import format_ids
from visitant.io.names import to_name_list
from visitant.io.summary import ReadSummary
from visitant.numerics.arrays import Flags, Integers
from visitant.partitions.collection import Partitions

TOUCH_COLUMNS = ("user", "time", "click", "channel", "creative", "size_ratio")


class PartitionOffset(NamedTuple):
    """The numbers of users and conversions in earlier partitions."""

    user_count: int = 0
    conversion_count: int = 0


@dataclass(frozen=True, repr=False, eq=False)
class AdLog:
    """Users, their touches and their conversions: the result of `read_ads`.

    Ids are text. Times have microsecond resolution, in the log's time zone.

    Attributes
    ----------
    touches
        Sorted by ``user`` and ``time``, with ``click``, ``channel``, ``creative``, ``size_ratio``,
        ``cost`` if the log has one (missing where unknown), and the columns that have no role.
    conversions
        Sorted by ``user`` (missing where anonymous) and ``time``, with ``weight``, ``visit``, and
        ``value`` if the log has one.
    users
        Indexed by ``user``, with each one's sampling ``weight``.
    anonymous_touches
        As `touches`, with ``visit`` and ``weight``. They count only as spend, unless a visit model
        identifies their owners.
    start, end
        The first and last second of the observation period.
    read_summary, offset
        The result of `summary`, and a partition's offset in the full log.
    excluded_users, parent
        The ids that the reader excluded, and the log from which `identify` derived this one.
    """

    touches: pd.DataFrame
    conversions: pd.DataFrame
    users: pd.DataFrame
    anonymous_touches: pd.DataFrame
    start: pd.Timestamp
    end: pd.Timestamp
    read_summary: ReadSummary
    offset: PartitionOffset = field(default_factory=PartitionOffset)
    excluded_users: pd.Index = field(default_factory=lambda: pd.Index([], "str"))
    parent: "AdLog | None" = None

    @cached_property
    def histories(self) -> Histories:
        """The log as arrays."""
        touches, conversions = self.touches, self.conversions
        end = int((self.end - self.start).total_seconds())
        seconds, conversion_seconds = count_ordered_seconds(self.start, touches, conversions, end)
        return Histories(
            user=touches["user"].array.codes.astype(np.int32, copy=False),
            seconds=seconds,
            click=touches["click"].to_numpy(),
            channel=touches["channel"].array.codes,
            creative=touches["creative"].array.codes,
            size_ratio=touches["size_ratio"].to_numpy(),
            conversion_user=conversions["user"].array.codes.astype(np.int32),
            conversion_seconds=conversion_seconds,
            conversion_value=np.asarray(conversions.get("value", np.zeros(len(conversions)))),
            conversion_weight=conversions["weight"].to_numpy(),
            weight=self.users["weight"].to_numpy(),
            channels=touches["channel"].cat.categories,
            creatives=touches["creative"].cat.categories,
            end=end,
            user_offset=self.offset.user_count,
        )

    @property
    def partitions(self) -> "Partitions[AdLog]":
        """Logs of consecutive users. The first has all the anonymous conversions."""
        return Partitions(self)

    @cached_property
    def counts(self) -> SummaryCounts:
        """The counts, summed over all partitions."""
        return self.partitions.map_and_sum(lambda log: SummaryCounts.from_histories(log.histories))

    @cached_property
    def columns(self) -> dict[str, pd.Index]:
        """The columns of ``touches`` and of ``conversions``."""
        tables = ("touches", "conversions")
        return next(self.partitions.map(lambda log: {t: getattr(log, t).columns for t in tables}))

    def load_in_memory(self) -> "AdLog":
        """Return the log as a single partition in memory."""
        return self

    def summary(self) -> ReadSummary:
        """Return the counts of kept and dropped rows, the unused columns and the assumptions."""
        return self.read_summary

    def select_users(self, keep: ArrayLike) -> "AdLog":
        """Return the log of some users, over the same period and without anonymous rows.

        Parameters
        ----------
        keep
            A boolean mask with one element for each row of `users`.
        """
        keep = np.asarray(keep)
        if keep.dtype != bool or keep.shape != (len(self.users),):
            raise InputError(f"keep must be a boolean mask of length {len(self.users):,}.")
        selected = self.partitions.map(
            lambda log: filter_users(log, keep[log.offset.user_count :][: len(log.users)])
        )
        log = replace(concatenate_logs(selected), excluded_users=self.excluded_users)
        return _add_selection_note(log, len(keep))

    def select_touched_users(self, users: str | Sequence[str]) -> "AdLog":
        """Return the log of the ids in `users`.

        Parameters
        ----------
        users
            One or more user ids, each of which must have a touch.
        """
        ids = pd.Index(format_ids(to_name_list(users)), "str")
        selected = self.partitions.map(
            lambda log: filter_users(log, log.users.index.isin(ids) & log.histories.has_touch)
        )
        log = concatenate_logs(selected)
        if len(missing := ids[~ids.isin(log.users.index)]) or not len(ids):
            description = f"user {missing[0]!r}" if len(ids) else "an empty list of users"
            raise InputError(f"The ad log has no touch for {description}.")
        return _add_selection_note(log, self.counts.user_count)

    def __repr__(self) -> str:
        return str(self.read_summary)


def concatenate_logs(logs: Iterable[AdLog]) -> AdLog:
    """Concatenate consecutive partitions."""
    first, *_ = logs = list(logs)
    if len(logs) == 1:
        return first
    users = pd.concat([log.users for log in logs])
    offsets = np.cumsum([0, *(len(log.users) for log in logs[:-1])])

    def concatenate_tables(table: str) -> pd.DataFrame:
        frames = [getattr(log, table) for log in logs]
        codes = np.concatenate([frame["user"].array.codes for frame in frames])
        codes = np.where(codes < 0, -1, codes + offsets.repeat([len(frame) for frame in frames]))
        return assign_users(pd.concat([item.assign(user=0) for item in frames]), codes, users.index)

    return replace(
        first,
        touches=concatenate_tables("touches"),
        conversions=concatenate_tables("conversions"),
        users=users,
        anonymous_touches=sort_events(concatenate_tables("anonymous_touches")),
    )


def filter_users(partition: AdLog, keep: Flags) -> "AdLog":
    """Apply `AdLog.select_users` to one partition, without validation."""
    users, codes = partition.users[keep], np.where(keep, keep.cumsum() - 1, -1)

    def select_rows(rows: pd.DataFrame) -> pd.DataFrame:
        new_codes = np.append(codes, -1)[rows["user"].array.codes]
        return assign_users(rows[new_codes >= 0], new_codes[new_codes >= 0], users.index)

    tables = partition.touches, partition.conversions, partition.anonymous_touches
    touches, conversions, empty = map(select_rows, tables)
    period = partition.start, partition.end
    return AdLog(touches, conversions, users, empty, *period, partition.read_summary)


def _add_selection_note(log: AdLog, total_count: int) -> AdLog:
    note = f"Only {len(log.users):,} of these {total_count:,} users are selected"
    return replace(log, read_summary=log.read_summary.add_assumption(note))


def assign_users(rows: pd.DataFrame, codes: Integers, users: pd.Index) -> pd.DataFrame:
    """Set the ``user`` column to ``users[codes]``, missing for -1, and reset the index."""
    owners = pd.Categorical.from_codes(codes, users.rename(None), validate=False)
    return rows.assign(user=owners).reset_index(drop=True)


def sort_events(
    rows: pd.DataFrame, indices: Integers | None = None, user_offset: int = 0
) -> pd.DataFrame:
    """Sort the rows at `indices` by user and time, independently of their input order."""
    indices = np.arange(len(rows)) if indices is None else indices
    if not len(indices):
        return rows.iloc[:0]
    key = rows["time"].array.as_unit("s").asi8[indices]
    key -= key.min()
    key += rows["user"].array.codes[indices].astype(np.int64) * (key.max() + 1)
    order = np.argsort(key)
    key, order = key[order], indices[order]
    is_tie = key[1:] == key[:-1]
    tied = np.flatnonzero(np.append(is_tie, False) | np.append(False, is_tie))
    if len(tied):
        # Break ties by hash: alphabetical order would always give one channel the last touch.
        ties = rows.take(order[tied]).drop(columns="time")
        user = ties["user"].array.codes.astype(np.int64)
        ties["user"] = np.where(user < 0, -1, user + user_offset)
        frames = ties.astype(str), ties[ties.columns.intersection(TOUCH_COLUMNS)]
        hashes = [pd.util.hash_pandas_object(frame, index=False) for frame in frames]
        click = ties.get("click", np.zeros(len(tied)))
        instant = rows["time"].array.asi8[order[tied]]
        order[tied] = order[tied][np.lexsort((*hashes, click, instant, key[tied]))]
    return rows.take(order).reset_index(drop=True)


def require_ad_log(ads: object) -> AdLog:
    """Raise unless `ads` is an `AdLog`."""
    if not isinstance(ads, AdLog):
        raise InputError(f"Pass an ad log from read_ads(), not a {type(ads).__name__}.")
    return ads


def select_joined_log(ads: object, joined: AdLog) -> AdLog:
    """Return `ads` in memory, without any users whom `identify` dropped in deriving `joined`."""
    log = require_ad_log(ads).load_in_memory()
    return joined if joined.parent is log else log


class PartitionedLog(AdLog):
    """An `AdLog` whose frames are concatenated in memory only on access."""

    _partitions: Partitions[AdLog]
    touches = property(attrgetter("_concatenated.touches"))
    conversions = property(attrgetter("_concatenated.conversions"))
    anonymous_touches = property(attrgetter("_concatenated.anonymous_touches"))

    def __init__(
        self,
        partitions: Partitions[AdLog],
        start: pd.Timestamp,
        end: pd.Timestamp,
        read_summary: ReadSummary,
        excluded_users: pd.Index,
    ) -> None:
        vars(self).update(_partitions=partitions, start=start, end=end)
        vars(self).update(read_summary=read_summary, excluded_users=excluded_users)

    @property
    def partitions(self) -> Partitions[AdLog]:
        return self._partitions

    def load_in_memory(self) -> AdLog:
        return self._concatenated

    @cached_property
    def users(self) -> pd.DataFrame:
        return pd.concat(self.partitions.map(attrgetter("users")))

    @cached_property
    def _concatenated(self) -> AdLog:
        log = concatenate_logs(self.partitions.map(AdLog.load_in_memory))
        return replace(log, excluded_users=self.excluded_users)
