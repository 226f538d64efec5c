"""The bounds that an activity's value implies for its latent utility y*."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray


class Baskets(NamedTuple):
    """The times and utility bounds of latent-owner visits."""

    seconds: NDArray[Any]
    lower: NDArray[np.float32]
    upper: NDArray[np.float32]
    binary_count: int


@dataclass(frozen=True)
class Outcome:
    """One activity's link to its utility.

    A 0/1 activity is 1 where y* > 0. A count is c where log c ≤ y* < log(c + 1). An amount is
    ``unit × sinh(y*)``, which is logarithmic for large amounts; unless it is `signed`, it is 0
    wherever y* ≤ 0.
    """

    kind: str
    unit: float = 1.0
    signed: bool = False

    @classmethod
    def from_values(cls, kind: str, values: NDArray[Any]) -> "Outcome":
        """The outcome of this `kind`, with an amount's unit and sign taken from `values`."""
        if kind != "amount" or not values.any():
            return cls(kind)
        return cls(kind, float(np.median(np.abs(values[values != 0]))), bool(values.min() < 0))

    def compute_bounds(self, values: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        """The lower and upper limits of y*; they are equal where it is known."""
        if self.kind == "binary":
            return np.where(values > 0, 0, -np.inf), np.where(values > 0, np.inf, 0)
        if self.kind == "count":
            return np.where(values > 0, np.log(values.clip(min=1)), -np.inf), np.log1p(values)
        utility = np.arcsinh(values / self.unit)
        return np.where(self.signed | (values > 0), utility, -np.inf), utility


def compute_utility_bounds(
    outcomes: Mapping[str, Outcome], activities: pd.DataFrame
) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Lower and upper limits of y*, each visits × activities, in the order of `outcomes`."""
    limits = np.empty((2, len(outcomes), len(activities)), np.float32)
    for column, (name, outcome) in enumerate(outcomes.items()):
        limits[:, column] = outcome.compute_bounds(activities[name].to_numpy(float))
    return limits[0].T, limits[1].T


def compute_typical_utility(lower: NDArray[Any], upper: NDArray[Any]) -> NDArray[Any]:
    """A point within each interval: the middle, or half a unit in from its one finite end."""
    lower, upper = np.where(np.isinf(lower), upper - 1, lower), upper.copy()
    upper[np.isinf(upper)] = 1
    return np.asarray((lower + upper) / 2)


def compute_typical_values(
    lower: NDArray[Any], upper: NDArray[Any], binary_count: int
) -> NDArray[Any]:
    """The 0/1 activities as 0 and 1, then the others' typical utilities."""
    values = compute_typical_utility(lower, upper)
    values[:, :binary_count] += 0.5
    return values
