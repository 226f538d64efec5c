"""Counting-process data: (start, stop] rows as arrays."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from visitant.numerics.arrays import Flags, Floats, Integers
from visitant.partitions.collection import Partitions
from visitant.survival.cox_regression.spans import EventTimes


@dataclass(frozen=True, eq=False)
class Intervals:
    """A row is at risk at ``t`` when ``start < t <= stop``. Strata and clusters count from 0."""

    start: Floats
    stop: Floats
    event: Flags
    covariates: dict[str, np.ndarray] = field(default_factory=dict)
    weight: Floats | None = None
    offset: Floats | None = None
    stratum: Integers | None = None
    cluster: Integers | None = None
    stratum_count: int = 1
    fold: Integers | None = None  # of cross-validation

    def get_weights(self) -> Floats:
        return np.ones(len(self.stop)) if self.weight is None else self.weight

    def get_clusters(self) -> Integers:
        assert self.cluster is not None
        return self.cluster

    def get_folds(self) -> Integers:
        assert self.fold is not None
        return self.fold

    def select_rows(self, indices: np.ndarray) -> Intervals:
        return _combine_columns(lambda columns: columns[0][indices], [self])

    def order_by_time(self) -> Integers:
        """The stable order of the rows by stratum, then by `stop`."""
        order = np.argsort(self.stop)  # vectorized, unlike a stable sort
        rank = np.cumsum(np.diff(self.stop[order], prepend=-np.inf) > 0)
        order = np.sort(rank * len(order) + order) % len(order)
        return order if self.stratum is None else order[self.stratum[order].argsort(kind="stable")]

    def find_event_times(self) -> EventTimes:
        time = self.stop[self.event]
        if self.stratum is None:
            distinct = np.unique(time)
            return EventTimes(distinct, np.array([0, len(distinct)]))
        stratum = self.stratum[self.event]
        order = np.lexsort((time, stratum))
        time, stratum = time[order], stratum[order]
        is_first = (np.diff(time, prepend=np.nan) != 0) | (np.diff(stratum, prepend=-1) != 0)
        offsets = np.searchsorted(stratum[is_first], np.arange(self.stratum_count + 1))
        return EventTimes(time[is_first], offsets)

    def find_bounds(self, times: EventTimes) -> tuple[Integers, Integers]:
        """Each row is at risk at ``times.time[first:stop]``; return `first` and `stop`."""
        search = partial(times.search_right, stratum=self.stratum)
        return search(self.start), search(self.stop)


def collect_events(partitions: Partitions[Intervals]) -> Intervals:
    """Concatenate the rows of all partitions that end in an event."""
    events = list(partitions.map(lambda rows: rows.select_rows(np.flatnonzero(rows.event))))
    return events[0] if len(events) == 1 else _combine_columns(np.concatenate, events)


def _combine_columns(combine: Callable[[Any], np.ndarray], tables: list[Intervals]) -> Intervals:
    arrays: dict[str, Any] = {
        name: combine([getattr(table, name) for table in tables])
        for name, value in vars(tables[0]).items()
        if isinstance(value, np.ndarray)
    }
    names = tables[0].covariates
    covariates = {name: combine([table.covariates[name] for table in tables]) for name in names}
    return replace(tables[0], covariates=covariates, **arrays)
