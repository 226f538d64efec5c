"""The rows of a credit table: the log's labels with their spend, then uncredited conversions."""

from functools import partial

import numpy as np
import pandas as pd

from visitant.data.ads.labels import UNLABELLED
from visitant.data.ads.log import AdLog
from visitant.io.columns.cells import factorize_text, format_ids
from visitant.io.limits import check_limit
from visitant.io.names import require_name
from visitant.numerics.arrays import Integers

BASELINE, ORGANIC, ANONYMOUS = UNCREDITED = ("baseline", "organic", "anonymous")
MAX_LABELS = 100_000


def escape_reserved_labels(names: pd.Index) -> pd.Index:
    return names.where(~names.isin(UNCREDITED), names + " (in the log)")


def find_touch_column(ads: AdLog, name: str) -> str:
    columns = ads.columns["touches"].drop(["user", "time"])
    return require_name(name, columns, "The ad log's touches", "column")


def collect_labels(ads: AdLog, column: str) -> pd.Index:
    """The sorted labels of `column`, over the identified and the anonymous touches."""

    def list_labels(partition: AdLog) -> list[pd.Index]:
        tables = partition.touches, partition.anonymous_touches
        return [_factorize_labels(table[column])[1] for table in tables]

    names = pd.Index([], "str")
    for labels in ads.partitions.map(list_labels):
        names = names.append(labels).unique()
        check_limit(len(names), MAX_LABELS, f"labels are in {column!r}", "Use touches() instead.")
    return names.sort_values().rename(column)


def encode_labels(touches: pd.DataFrame, names: pd.Index) -> Integers:
    """Each touch's index in `names`, a result of `collect_labels`."""
    codes, labels = _factorize_labels(touches[names.name])
    return codes if labels.equals(names) else names.get_indexer(labels)[codes]


def _factorize_labels(cells: pd.Series) -> tuple[Integers, pd.Index]:
    if cells.name in ("channel", "creative"):
        return cells.array.codes, cells.cat.categories
    codes, text = factorize_text(cells)
    return codes, pd.Index(format_ids(text.fillna(UNLABELLED)), "str")


def sum_spending(ads: AdLog, column: str) -> pd.DataFrame:
    """By label of `column`: the weighted ``touches``, and ``spend`` if the log has costs.

    A missing cost makes its label's spend NaN, unless the label is billed per click or per
    impression: one kind of touch has all its costs, and the other kind has none.
    """
    names = collect_labels(ads, find_touch_column(ads, column))
    totals = ads.partitions.map_and_sum(partial(_sum_partition, names=names))
    if "spend" in totals:
        has_cost = totals.filter(like="known").to_numpy() > 0
        lacks_cost = totals.filter(like="missing").to_numpy() > 0
        is_known = has_cost.any(axis=1) & ~(has_cost & lacks_cost).any(axis=1)
        totals["spend"] = totals["spend"].where(is_known)
    return totals.filter(["touches", "spend"])


def _sum_partition(partition: AdLog, names: pd.Index) -> pd.DataFrame:
    histories, tables = partition.histories, (partition.touches, partition.anonymous_touches)
    label = np.concatenate([encode_labels(table, names) for table in tables])
    weight = np.append(histories.weight[histories.user], partition.anonymous_touches["weight"])
    amounts = {"touches": weight}
    if "cost" in partition.touches:
        cost, click = (np.append(*(table[key] for table in tables)) for key in ("cost", "click"))
        amounts["spend"] = weight * np.nan_to_num(cost)
        for kind, mask in (("clicks", click), ("impressions", ~click)):
            amounts[f"known {kind}"] = mask & ~np.isnan(cost)
            amounts[f"missing {kind}"] = mask & np.isnan(cost)
    sums = {name: np.bincount(label, values, len(names)) for name, values in amounts.items()}
    return pd.DataFrame(sums, names)
