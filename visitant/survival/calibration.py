"""Calibration and lift tests over groups of users ranked by score."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import special

from visitant.errors import InputError
from visitant.io.frames import convert_array_to_series
from visitant.numerics.arrays import Flags, Floats
from visitant.survival.cox_regression.frame_reader import FrameReader

PERMUTATION_COUNT = 999


@dataclass(frozen=True, eq=False, repr=False)
class GroupTest:
    """A hypothesis test over groups of users.

    Attributes
    ----------
    table
        One row for each group, from the lowest scores to the highest.
    statistic, df, p
        The test statistic, its degrees of freedom (None for a permutation test) and the p-value.
    """

    table: pd.DataFrame
    statistic: float
    df: int | None
    p: float

    def __repr__(self) -> str:
        df_text = "" if self.df is None else f" on {self.df} degrees of freedom"
        return f"{self.table}\nStatistic {self.statistic:.3g}{df_text}, p = {self.p:.2g}"


def hosmer_lemeshow(
    probability: ArrayLike,
    converted: ArrayLike,
    weight: ArrayLike = 1.0,
    groups: int = 10,
    held_out: bool = True,
) -> GroupTest:
    """Test predicted probabilities against outcomes (eq. 4.38).

    Parameters
    ----------
    probability, converted
        Each user's prediction and 0/1 outcome. Series are aligned by index, arrays by position.
    weight
        Sampling weights: they increase each group's variance, and are not repeated users.
    groups, held_out
        The group count g. The test has g degrees of freedom if `held_out`, and otherwise g − 2.
    """
    frame = _align_arguments(probability=probability, converted=converted, weight=weight)
    reader = FrameReader(frame)
    score, weights = reader.read_floats("probability"), reader.read_weights("weight")
    reader.validate_rows((score < 0) | (score > 1), "probability", "it must be from 0 to 1.")
    table = _tabulate_counts(score, score, reader.read_events("converted"), weights, groups)
    return _run_chi_square_test(table, 1 - table["expected"] / table["users"], 0 if held_out else 2)


def run_martingale_test(users: pd.DataFrame, group_count: int) -> GroupTest:
    """Grønnesby and Borgan's test, with each user's hazard summed only while at risk.

    Observed − expected is then a martingale under any later ads and any censoring, and its
    variance is the expected count.
    """
    names = ("probability", "expected", "converted", "weight")
    score, expected, converted, weight = (users[name].to_numpy() for name in names)
    table = _tabulate_counts(score, expected, converted, weight, group_count)
    return _run_chi_square_test(table, 1.0, 0)


def run_lift_test(users: pd.DataFrame, group_count: int, seed: int) -> GroupTest:
    """A permutation test of the converters' mean score percentile."""
    names = ("probability", "converted", "weight")
    score, converted, weight = (users[name].to_numpy() for name in names)
    table = _sum_by_quantile(score, weight, group_count, observed=weight * converted)
    table["rate"] = table["observed"] / table["users"]
    table["lift"] = table["rate"] / np.average(converted, weights=weight)
    # Unweighted, because sampled users are exchangeable too under the null hypothesis.
    percentile, size = (pd.Series(score).rank().to_numpy() - 0.5) / len(score), converted.sum()
    rng, statistic = np.random.default_rng(seed), float(percentile[converted].mean())
    null_statistics = [
        rng.choice(percentile, size, replace=False).mean() for _ in range(PERMUTATION_COUNT)
    ]
    tail_count = np.count_nonzero(np.array(null_statistics) >= statistic - 1e-12)
    return GroupTest(table, statistic, None, (1 + tail_count) / (1 + PERMUTATION_COUNT))


def _align_arguments(**arguments: Any) -> pd.DataFrame:
    """Equal-length arrays, and scalars, as the columns of a frame."""
    arrays = {name: value for name, value in arguments.items() if np.ndim(value)}
    shapes = {name: np.shape(values) for name, values in arrays.items()}
    if len(set(shapes.values())) != 1 or any(len(shape) != 1 for shape in shapes.values()):
        raise InputError(
            f"probability, converted and weight must have equal lengths. The shapes are {shapes}."
        )
    columns = {name: convert_array_to_series(values) for name, values in arrays.items()}
    indexes = {
        name: values.index for name, values in arrays.items() if isinstance(values, pd.Series)
    }
    index = next(iter(indexes.values()), next(iter(columns.values())).index)
    for name in (name for name, other in indexes.items() if not other.equals(index)):
        # An array without an index could be in the order of either series.
        if len(indexes) < len(arrays) or not (index.is_unique and index.isin(indexes[name]).all()):
            raise InputError(
                f"{name} has another index than {next(iter(indexes))}. Give every argument the "
                "same unique index labels, or pass arrays to pair the values by position."
            )
        columns[name] = columns[name].reindex(index)
    return pd.DataFrame(arguments | {name: values.array for name, values in columns.items()}, index)


def _sum_by_quantile(score: Floats, weight: Floats, count: int, **columns: Floats) -> pd.DataFrame:
    """Sum `columns` over `count` groups of equal weight. Tied scores share a group."""
    level = np.unique(score, return_inverse=True)[1]
    mass = np.bincount(level, weight)
    group = (count * (mass.cumsum() - mass / 2) / mass.sum()).astype(int)[level]
    table = pd.DataFrame({"users": weight, **columns}).groupby(group).sum()
    table.insert(0, "highest_score", pd.Series(score).groupby(group).max())
    return table.set_axis(pd.RangeIndex(1, len(table) + 1, name="group"))


def _tabulate_counts(
    score: Floats, expected: Floats, converted: Flags, weight: Floats, group_count: int
) -> pd.DataFrame:
    converter_weight = weight[converted].mean() if converted.any() else weight.min()
    columns = {"observed": weight * converted, "expected": weight * expected}
    columns["count_variance"] = converter_weight * weight * expected
    excess_weight = (weight * (weight - converter_weight)).clip(min=0)
    columns["sampling_variance"] = excess_weight * expected**2 * ~converted
    return _sum_by_quantile(score, weight, group_count, **columns)


def _run_chi_square_test(table: pd.DataFrame, factor: pd.Series | float, ddof: int) -> GroupTest:
    table["se"] = np.sqrt(table.pop("count_variance") * factor + table.pop("sampling_variance"))
    statistic = float((((table["observed"] - table["expected"]) / table["se"]) ** 2).sum())
    df = len(table) - ddof
    return GroupTest(table, statistic, df, float(special.chdtrc(df, statistic)))
