"""Comparison of a fit's owner probabilities with the true owners."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from visitant.posterior.fit import VisitFit

BIN_EDGES = [0, 0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1]


def match_owners(fit: VisitFit, truth: pd.Series) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
    """For `truth`'s visits, return `Owners.probability` and a mask of the true candidate."""
    owners, owner = fit.record.owners, fit.record.customers.get_indexer(truth)
    rows = pd.Index(owners.visit).get_indexer(truth.index)
    return owners.probability[rows], (owners.candidates[rows] == owner[:, None]) & (
        owner[:, None] >= 0
    )


def tabulate_reliability(probability: NDArray[Any], is_right: NDArray[np.bool_]) -> pd.DataFrame:
    """The top ten assignments by bin: ``claimed`` probability, share ``right``, and ``count``."""
    claimed = probability[:, : is_right.shape[1]][:, :10].ravel()
    top = pd.DataFrame({"claimed": claimed, "right": is_right[:, :10].ravel()})
    bins = top.groupby(pd.cut(top["claimed"].clip(upper=1), BIN_EDGES), observed=True)
    return bins.mean().assign(count=bins.size()).reset_index(drop=True)
