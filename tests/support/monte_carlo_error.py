"""Differences between two runs of a sampler, in Monte Carlo standard errors."""

import numpy as np
import pandas as pd

import visitant as vt
from visitant.inference.convergence import MEAN_VARIABLES, summarise_draws


def compute_z_scores(first: vt.VisitFit, second: vt.VisitFit) -> pd.Series:
    """The absolute z-score of the two fits' difference in each population mean and sd."""
    tables = [
        summarise_draws(fit.idata["posterior"].dataset, (*MEAN_VARIABLES, "sd"))
        for fit in (first, second)
    ]
    variance = sum(((x["upper"] - x["lower"]) / 3.92) ** 2 / x["ess"] for x in tables)
    return (tables[0]["mean"] - tables[1]["mean"]).abs() / np.sqrt(variance)
