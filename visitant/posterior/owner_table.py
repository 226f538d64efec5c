"""Owner probabilities of anonymous visits, as arrays and as the public table."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from visitant.models.estimates import NEW, OTHER_KNOWN
from visitant.validation import validate_integer

KINDS = ("known", "new", "outsider")


class Owners(NamedTuple):
    """The owner probabilities of the anonymous visits in `visit`."""

    visit: NDArray[Any]  # ids
    candidates: NDArray[np.int32]  # visits × top-k, by descending probability; -1 is padding
    probability: NDArray[np.float32]  # visits × (candidates, other known customers, new, outsider)

    @classmethod
    def from_groups(
        cls,
        visit: NDArray[Any],
        observed_owner: NDArray[np.intp],
        group: NDArray[Any],
        candidates: NDArray[Any],
        probability: NDArray[Any],
    ) -> "Owners":
        """Give probability 1 to each `observed_owner`; where it is -1, use the `group`'s row."""
        width, is_latent = candidates.shape[1], observed_owner < 0
        order = np.argsort(
            -np.where(candidates >= 0, probability[:, :width], -1), axis=1, kind="stable"
        )
        customers = np.full((len(visit), max(width, 1)), -1, np.int32)
        probabilities = np.zeros((len(visit), max(width, 1) + 3), np.float32)
        customers[:, 0], probabilities[:, 0] = observed_owner, 1
        customers[is_latent, :width] = np.take_along_axis(candidates, order, 1)[group[is_latent]]
        probabilities[is_latent, :width] = np.take_along_axis(probability, order, 1)[
            group[is_latent]
        ]
        probabilities[is_latent, OTHER_KNOWN:] = probability[group[is_latent], OTHER_KNOWN:]
        return cls(visit, customers, probabilities)

    def build_table(self, customers: pd.Index, top: int) -> pd.DataFrame:
        """For each visit its `top` known customers, then a row for each other kind of owner."""
        top = min(validate_integer(top, "top"), self.candidates.shape[1])
        customer = np.pad(self.candidates[:, :top], ((0, 0), (0, 2)), constant_values=-1)
        probability = np.hstack([self.probability[:, :top], self.probability[:, NEW:]])
        visit, column = np.nonzero((customer >= 0) | (np.arange(top + 2) >= top))
        return pd.DataFrame(
            {
                "visit": pd.array(self.visit, "str").take(visit),
                "rank": pd.arrays.IntegerArray(column + 1, column >= top),
                "kind": pd.array(KINDS, "str").take((column - top + 1).clip(min=0)),
                "customer": customers.array.take(customer[visit, column], allow_fill=True),
                "probability": probability[visit, column].astype(float),
            }
        )
