"""Time-varying covariates of the visit rate, such as price or weather, as regression columns."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from visitant.arrivals.timelines import Timelines, split_segments, split_states
from visitant.data.visits.schedule import ABSENT
from visitant.numerics.arrays import Floats
from visitant.numerics.time_axis import count_seconds_since

if TYPE_CHECKING:
    from visitant.models.design import Design


class Scaling(NamedTuple):
    """A covariate's value is `centre` + `unit` × its column."""

    names: tuple[str, ...]
    centre: Floats
    unit: Floats


class EncodedCovariates(NamedTuple):
    """Timelines that are also split where a customer's own value changes, and the columns."""

    timelines: Timelines
    parent_state: NDArray[Any]  # the marketing state of each new state
    state_values: Floats
    day_values: Floats
    scaling: Scaling


def encode_covariates(
    design: "Design", timelines: Timelines, state_count: int
) -> EncodedCovariates:
    """Standardise the log's covariates. Those with no customer's own value are daily means."""
    table, start = design.log.covariates, design.log.start
    has_own = table.loc[table["customer"].notna(), design.log.covariate_names].notna().any()
    own, shared = has_own.index[has_own].tolist(), has_own.index[~has_own].tolist()
    day_values = compute_daily_means(table, shared, start, design.calendar.edges)
    parent_state, state_values = np.arange(state_count), np.zeros((state_count, 0))
    if own:
        timelines = split_segments(timelines, *_list_changes(table, own, design.customers, start))
        owner = np.arange(len(design.customers)).repeat(np.diff(timelines.first_segment))
        values = look_up_values(table, own, design.customers[owner], start, timelines.segment_start)
        timelines, parent_state, state_values = split_states(timelines, values)
        is_present = timelines.segment_state != ABSENT
        duration = (timelines.segment_end - timelines.segment_start)[is_present]
        state_weight = np.bincount(timelines.segment_state[is_present], duration)
    else:
        state_weight = np.ones(state_count)
    state_values, *state_scaling = _standardise(state_values, state_weight)
    day_values, *day_scaling = _standardise(day_values, design.calendar.weeks)
    scaling = Scaling((*own, *shared), *map(np.append, state_scaling, day_scaling, strict=True))
    return EncodedCovariates(timelines, parent_state, state_values, day_values, scaling)


def compute_daily_means(
    table: pd.DataFrame, names: list[str], origin: pd.Timestamp, edges: NDArray[Any]
) -> Floats:
    """Days × `names`: the time average of everyone's value between `edges`."""
    times = np.union1d(edges, count_seconds_since(origin, table["time"]).clip(edges[0], edges[-1]))
    values = look_up_values(
        table, names, pd.Index([None] * (len(times) - 1), "str"), origin, times[:-1]
    )
    totals = np.add.reduceat(values * np.diff(times)[:, None], times.searchsorted(edges[:-1]))
    return np.asarray(totals / np.diff(edges)[:, None])


def look_up_values(
    table: pd.DataFrame, names: list[str], customers: pd.Index, origin: pd.Timestamp, seconds: Any
) -> Floats:
    """Queries × `names`: a customer's latest own value, else everyone's latest, else the mean."""
    queries = pd.DataFrame({"customer": customers, "seconds": seconds}).sort_values("seconds")
    table = table.assign(seconds=count_seconds_since(origin, table["time"]))
    values = np.zeros((len(queries), len(names)))
    for column, name in enumerate(names):
        rows = table.loc[table[name].notna(), ["seconds", "customer", name]]
        is_own = rows["customer"].notna()
        own = pd.merge_asof(queries, rows[is_own], on="seconds", by="customer")[name]
        shared = pd.merge_asof(queries, rows[~is_own], on="seconds")[name]
        values[queries.index, column] = own.fillna(shared).fillna(rows[name].mean())
    return values


def _list_changes(
    table: pd.DataFrame, names: list[str], customers: pd.Index, origin: pd.Timestamp
) -> tuple[NDArray[Any], NDArray[Any]]:
    """The customer and the time of each change in `names`."""
    table = table[table[names].notna().any(axis=1)]
    owner, seconds = (
        customers.get_indexer(table["customer"]),
        count_seconds_since(origin, table["time"]),
    )
    shared = seconds[table["customer"].isna()]
    everyone = np.arange(len(customers)).repeat(len(shared))
    return (
        np.append(owner[owner >= 0], everyone),
        np.append(seconds[owner >= 0], np.tile(shared, len(customers))),
    )


def _standardise(values: Floats, weight: Floats) -> tuple[Floats, Floats, Floats]:
    centre = weight @ values / weight.sum()
    unit = np.sqrt(weight @ (values - centre) ** 2 / weight.sum())
    unit[unit <= 1e-9 * np.abs(centre)] = 1
    return (values - centre) / unit, centre, unit
