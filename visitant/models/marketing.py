"""A log's sends as arrays, with exposure shares and identifiability checks."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from visitant.data.visits.calendar import ActiveSegments, Calendar
from visitant.data.visits.log import VisitLog
from visitant.data.visits.schedule import ALL_CUSTOMERS, Schedule, Sends
from visitant.numerics.arrays import find_indices
from visitant.numerics.time_axis import SECONDS_PER_DAY, count_seconds_since

# An action is triggered when recency at its sends, in bins with these edges, differs from recency
# `CONTROL_DAYS` away by this total variation distance, beyond sampling error.
RECENCY_DAYS, CONTROL_DAYS = (1, 3, 7, 14, 21, 28, 35, 45, 60, 90), (-35, -21, -7, 7, 21, 35)
TRIGGERED_DISTANCE, TRIGGERED_MIN_SENDS, MAX_TESTED_SENDS = 0.2, 20, 100_000
# The least share of the variance of exposure that must lie within customers.
MIN_WITHIN_SHARE = 0.2
CONFOUNDED_SHARE = 0.8


def encode_sends(
    sends: pd.DataFrame, customers: pd.Index, actions: Sequence[str], start: pd.Timestamp
) -> Sends:
    """Sends by index and second, without those to other customers or of other actions."""
    is_site_wide = sends["customer"].isna().to_numpy()
    customer = find_indices(customers, sends["customer"])
    action = find_indices(pd.Index(actions, "str"), sends["action"])
    applies = (is_site_wide | (customer >= 0)) & (action >= 0)
    columns = (
        np.where(is_site_wide, ALL_CUSTOMERS, customer),
        action,
        count_seconds_since(start, sends["start"]),
        count_seconds_since(start, sends["end"]),
    )
    return Sends(*(column[applies].astype(np.int64) for column in columns))


def compute_exposed_shares(
    schedule: Schedule, exposure: NDArray[np.float64]
) -> NDArray[np.float64]:
    """Customers × actions: the share of each customer's time spent under each action."""
    exposed = np.zeros((len(schedule.first_segment) - 1, schedule.cell_state.shape[1]))
    np.add.at(exposed, schedule.cell_customer, schedule.cell_state * exposure[:, None])
    total = np.bincount(schedule.cell_customer, exposure, len(exposed))
    return np.asarray(exposed / total.clip(min=1e-12)[:, None])


def compute_daily_shares(schedule: Schedule, segments: ActiveSegments) -> NDArray[np.float64]:
    """Days × actions: the share of the customers present who are under each action."""
    present = segments.sum_by_day(np.ones(len(schedule.cell_state))).clip(min=1e-9)
    shares = [segments.sum_by_day(state) / present for state in schedule.cell_state.T]
    return np.reshape(shares, (-1, len(present))).T


def find_confounded_actions(shares: NDArray[np.float64], calendar: Calendar) -> list[int]:
    """Actions whose daily `shares` are mostly explained by the weekday and season."""
    terms = calendar.build_weekday_basis(), calendar.build_season_basis()
    basis = np.column_stack([np.ones(len(shares)), *terms])
    basis, shares = basis[calendar.is_open], shares[calendar.is_open]
    explained = (basis @ np.linalg.lstsq(basis, shares)[0]).var(axis=0)
    total = shares.mean(axis=0) * (1 - shares.mean(axis=0))
    return np.flatnonzero(explained >= CONFOUNDED_SHARE * total - 1e-9).tolist()


def find_between_customer_actions(shares: NDArray[np.float64]) -> list[int]:
    """Actions that most customers are always or never under; `shares` is customers × actions."""
    mean = shares.mean(axis=0)
    within = (shares * (1 - shares)).mean(axis=0)
    return np.flatnonzero(within < MIN_WITHIN_SHARE * mean * (1 - mean)).tolist()


def find_triggered_actions(log: VisitLog, sends: Sends) -> list[int]:
    """Actions whose sends depend on the time since a visit, as receipts and win-back mail do.

    A recipient's recency at a send is compared with theirs at nearby times.
    """
    length = int((log.end - log.start).total_seconds())
    owners, seconds = log.owners, count_seconds_since(log.start, log.visits["time"])
    visits = np.append(-1, np.sort((owners * length + seconds)[owners >= 0]))
    sends = sends.select_rows((sends.customer != ALL_CUSTOMERS) & (sends.start >= 0))
    triggered = []
    for action in np.unique(sends.action):
        rows = np.flatnonzero(sends.action == action)
        rows = rows[:: -(-len(rows) // MAX_TESTED_SENDS)]
        times = sends.start[rows] + SECONDS_PER_DAY * np.array([0, *CONTROL_DAYS])[:, None]
        keys = sends.customer[rows] * length + times.clip(0, length - 1)
        previous = visits[visits.searchsorted(keys, side="right") - 1]
        recency = np.searchsorted(RECENCY_DAYS, (keys - previous) / SECONDS_PER_DAY)
        # Before a first visit, recency follows the log's clock alone.
        is_valid = (times >= 0) & (times < length) & (previous >= sends.customer[rows] * length)
        is_valid &= is_valid[0]
        at_sends, nearby = (
            np.bincount(recency[x][is_valid[x]], minlength=len(RECENCY_DAYS) + 1)
            for x in (slice(1), slice(1, None))
        )
        if min(at_sends.sum(), nearby.sum()) >= TRIGGERED_MIN_SENDS:
            distance = np.abs(at_sends / at_sends.sum() - nearby / nearby.sum()).sum() / 2
            if distance > TRIGGERED_DISTANCE + at_sends.sum() ** -0.5:
                triggered.append(int(action))
    return triggered


def compute_total_lift(array_module: Any, visits: Any, state: Any, log_lift: Any) -> Any:
    """By action, expected visits under it over those without it; `state` is cells × actions."""
    exposed = visits[:, None] * state + 1e-30
    return exposed.sum(axis=0) / (exposed * array_module.exp(-log_lift)).sum(axis=0)
