"""Summaries of any frame's clusters. Here `labels` are always those of the distinct rows."""

from functools import partial
from itertools import starmap
from typing import Any

import numpy as np
import pandas as pd

from visitant.clustering.distance.distinct_rows import DeduplicatedFrame
from visitant.clustering.distance.metric_space import ColumnEncoder, Indices, convert_to_floats
from visitant.numerics.arrays import Floats

MIN_CONTRAST = 0.5  # in standard deviations from the overall mean
MAX_TRAITS = 3


def compute_profiles(table: DeduplicatedFrame, labels: Indices) -> pd.DataFrame:
    """By cluster, the mean of each numeric column and the mode of any other."""
    frame, weights = table.frame.iloc[table.first_index], table.rows.weights
    columns: dict[Any, Any] = {}
    for column, points in zip(table.rows.space.columns, table.rows.points.T, strict=True):
        values = frame[column.name]
        if column.levels is not None:
            totals = pd.Series(weights).groupby([labels, values.to_numpy(object)], sort=False).sum()
            columns[column.name] = totals.groupby(level=0).idxmax().str[1]
        elif values.dtype.kind in "mM":
            deviations = np.abs(points - _compute_means(points, labels, weights)[labels])
            nearest = pd.Series(deviations).dropna().groupby(pd.Series(labels)).idxmin()
            columns[column.name] = values.iloc[nearest].set_axis(nearest.index)
        else:
            columns[column.name] = _compute_means(convert_to_floats(values), labels, weights)
    return pd.DataFrame(columns, pd.RangeIndex(labels.max() + 1, name="cluster"))


def compute_contrasts(table: DeduplicatedFrame, labels: Indices) -> pd.DataFrame:
    """Each cluster's standardized mean; for a nominal column, of the indicator of its mode."""
    profiles, columns = compute_profiles(table, labels), {}
    standardize = partial(_standardize_means, labels=labels, weights=table.rows.weights)
    for column, points in zip(table.rows.space.columns, table.rows.points.T, strict=True):
        if column.kind == "nominal":
            codes = column.encode_values(table.frame[column.name].iloc[table.first_index])
            columns[column.name] = [
                standardize(np.where(np.isnan(codes), np.nan, codes == mode))[label]
                for label, mode in enumerate(column.encode_values(profiles[column.name]))
            ]
        else:
            columns[column.name] = list(standardize(points))
    return pd.DataFrame(columns, profiles.index)


def describe_clusters(table: DeduplicatedFrame, labels: Indices) -> pd.Series:
    """The columns with each cluster's largest contrasts, in words."""
    profiles, lines = compute_profiles(table, labels), []
    columns = {column.name: column for column in table.rows.space.columns}
    for label, contrasts in compute_contrasts(table, labels).iterrows():
        names = contrasts[contrasts.abs() >= MIN_CONTRAST].abs().nlargest(MAX_TRAITS).index
        traits = ((columns[name], profiles.at[label, name], contrasts[name] > 0) for name in names)
        text = "; ".join(starmap(_format_trait, traits))
        lines.append(text or "near the average in every column")
    return pd.Series(lines, profiles.index, name="description")


def _compute_means(values: Floats, labels: Indices, weights: Floats) -> Floats:
    """Weighted means that skip NaN; NaN for a cluster with no value."""
    total = np.bincount(labels, weights * ~np.isnan(values))
    sums = np.bincount(labels, weights * np.nan_to_num(values))
    return sums / np.where(total > 0, total, np.nan)


def _standardize_means(values: Floats, labels: Indices, weights: Floats) -> Floats:
    centered = values - _compute_means(values, np.zeros_like(labels), weights)
    sd = np.sqrt(_compute_means(centered**2, np.zeros_like(labels), weights)).item()
    return _compute_means(centered, labels, weights) / (sd if sd > 1e-12 else np.inf)


def _format_trait(column: ColumnEncoder, value: Any, is_high: bool) -> str:
    if column.kind == "nominal":
        return f"{column.name} {'mostly' if is_high else 'less often'} {value}"
    if column.kind == "asymmetric":
        return f"{column.name} in {value:.0%}"
    if isinstance(value, float):
        value = f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return f"{'high' if is_high else 'low'} {column.name} ({value})"
