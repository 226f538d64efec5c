"""Log-wide statistics that detect outliers, repeated orders and date-only conversions."""

from collections import Counter
from functools import reduce
from operator import add
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from visitant.data.selection.outliers import IdCounts, count_by_day, find_ad_period, get_day_numbers
from visitant.numerics.arrays import Integers

_MIN_BOT_ROWS = {"row": 50, "click": 50, "conversion": 20}
# Lower than for visits: credit is linear in a user's rows, whereas the visit model shrinks.
_BOT_RATIO = 4
# An order can have two cookies. A value that more users share is a campaign id or a counter.
_USERS_PER_ORDER, _SHARED_ORDERS = 3, 0.1


class LogStatistics(NamedTuple):
    """Row counts of one partition or of all.

    `ids` and `days` are keyed by kind of row. `orders` has the conversions with an order id, and
    `time_counts` counts touches and conversions with a time of day, a date only, or midnight.
    """

    ids: dict[str, IdCounts]
    days: dict[str, pd.DataFrame]
    orders: pd.DataFrame
    time_counts: Counter[str]

    @classmethod
    def from_rows(cls, rows: pd.DataFrame, orders: pd.DataFrame) -> "LogStatistics":
        """``rows`` has ``user``, ``time``, and flags for the kind of row and of time."""
        user, days = rows["user"].array, get_day_numbers(rows["time"])
        touch, conversion = rows["touch"].to_numpy(), rows["conversion"].to_numpy()
        ids = {"row": user, "click": user[rows["click"].to_numpy()], "conversion": user[conversion]}
        masks = {"touch": touch, "conversion": conversion}
        id_counts = {kind: IdCounts.from_ids(item) for kind, item in ids.items()}
        day_counts = {kind: count_by_day(days[m], user.codes[m]) for kind, m in masks.items()}
        return cls(id_counts, day_counts, orders, _count_time_kinds(rows))

    @classmethod
    def from_partitions(cls, partitions: list["LogStatistics"]) -> "LogStatistics":
        """Sum the statistics of at least one partition."""
        ids, days, orders, time_counts = zip(*partitions, strict=True)
        id_counts = {kind: reduce(add, (item[kind] for item in ids)) for kind in ids[0]}
        daily_counts = {
            k: pd.concat(item[k] for item in days).groupby(level=0).sum() for k in days[0]
        }
        all_orders = pd.concat(orders, ignore_index=True)
        return cls(id_counts, daily_counts, all_orders, reduce(add, time_counts))

    def find_bots(self) -> list[str]:
        """Return the users with implausibly many rows, clicks or conversions."""
        bots = (item.find_bots(_MIN_BOT_ROWS[kind], _BOT_RATIO) for kind, item in self.ids.items())
        return sorted(set[str]().union(*bots))

    def find_period(self, has_end: bool) -> tuple[int, int] | None:
        """Return the first and last day, or None if no row is outside. `has_end` fixes the last."""
        first, last = find_ad_period(self.days["touch"], self.days["conversion"])
        days = self.days["touch"].index.union(self.days["conversion"].index)
        period = first, days.max() if has_end else last
        return None if period == (days.min(), days.max()) else period

    @property
    def has_order_ids(self) -> bool:
        """Whether the order column identifies conversions, as opposed to campaigns."""
        users = self.orders.groupby("order")["user"].transform("nunique")
        return bool((users >= _USERS_PER_ORDER).sum() <= _SHARED_ORDERS * len(users))

    def find_repeated_orders(self) -> tuple[Integers, int]:
        """Return the keys of the rows that repeat an order, and how many have another value.

        The row that is kept has a user and a value if any row does, and is otherwise the earliest.
        """
        orders = self.orders[self.orders.duplicated("order", keep=False)]
        null_flags = {"no_user": orders["user"].isna(), "no_value": orders["value"].isna()}
        orders = orders.assign(**null_flags).sort_values([*null_flags, "time", "key"])
        repeats = orders.duplicated("order")
        differs = (orders["value"] - orders.groupby("order")["value"].transform("first")).abs() > 0
        return orders["key"][repeats].to_numpy(), int(differs.sum())

    def choose_date_flag(self) -> str | None:
        """Return the name of the flag that marks date-only conversions, if there are any."""
        counts = self.time_counts
        if not counts["timed touches"]:
            return None
        # A datetime column stores a date as midnight. Infer that if such conversions precede a
        # touch of the same day, and midnight is far more frequent for conversions than for touches.
        midnights, timed = counts["midnight conversions"], counts["timed conversions"]
        expected = timed * (counts["midnight touches"] + 1) / counts["timed touches"]
        is_frequent = not timed or (midnights >= 5 and midnights > 10 * expected)
        if is_frequent and counts["midnight conversions before a touch"]:
            return "is_midnight"
        return "is_date" if counts["date conversions"] else None


def _count_time_kinds(rows: pd.DataFrame) -> Counter[str]:
    touch, midnight = rows["touch"].to_numpy(), rows["is_midnight"].to_numpy()
    midnight_conversions = rows[~touch & midnight]
    counts: dict[str, Any] = {
        "timed touches": np.count_nonzero(touch & ~midnight),
        "timed conversions": np.count_nonzero(~touch & ~midnight),
        "midnight touches": np.count_nonzero(touch & midnight),
        "midnight conversions": len(midnight_conversions),
        "date conversions": np.count_nonzero(midnight_conversions["is_date"]),
    }
    if len(midnight_conversions):
        codes = rows["user"].array.codes
        has_midnight = np.isin(codes, codes[~touch & midnight & (codes >= 0)])
        conversion_days = _index_by_user_and_day(midnight_conversions)
        touch_days = _index_by_user_and_day(rows[touch & ~midnight & has_midnight])
        counts["midnight conversions before a touch"] = conversion_days.isin(touch_days).sum()
    return Counter({name: int(count) for name, count in counts.items()})


def _index_by_user_and_day(rows: pd.DataFrame) -> pd.MultiIndex:
    days = rows["time"].dt.tz_localize(None).dt.floor("D")
    return pd.MultiIndex.from_arrays([rows["user"].array.codes, days])
