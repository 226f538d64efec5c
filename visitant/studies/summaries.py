"""Averages over replications, with their Monte Carlo errors."""

import numpy as np
import pandas as pd

from visitant.inference.convergence import MEAN_VARIABLES, is_of_kind


def compute_averages(rows: pd.DataFrame, by: list[str], name: str) -> pd.DataFrame:
    """Each group's ``runs``, and its mean value as `name`."""
    groups = rows.groupby(by, sort=False)["value"]
    return pd.DataFrame({"runs": groups.count(), name: groups.mean(), f"{name}_mce": groups.sem()})


def compute_coverage(rows: pd.DataFrame) -> pd.Series:
    """1 where the interval holds the truth, 0 where not, and missing where either is."""
    inside = rows["truth"].between(rows["lower"], rows["upper"]).astype(float)
    return inside.where(rows[["lower", "truth"]].notna().all(axis=1))


def compute_recovery(rows: pd.DataFrame, by: list[str], relative: bool = False) -> pd.DataFrame:
    """Each group's bias, coverage and interval width, from one estimate a replication.

    With `relative`, the bias is ``bias_percent`` of the truth's size.
    """
    error, bias = rows["value"] - rows["truth"], "bias_percent" if relative else "bias"
    groups = rows.assign(
        error=100 * error / rows["truth"].abs() if relative else error,
        covered=compute_coverage(rows),
        width=rows["upper"] - rows["lower"],
    ).groupby(by, sort=False)
    # The Agresti-Coull proportion, whose error is not 0 when every interval covers.
    trials = groups["covered"].count().where(lambda count: count > 0) + 4
    share = (groups["covered"].sum() + 2) / trials
    return pd.DataFrame(
        {
            "runs": groups["value"].count(),
            "truth": groups["truth"].mean(),
            "estimate": groups["value"].mean(),
            bias: groups["error"].mean(),
            f"{bias}_mce": groups["error"].sem(),
            "coverage": groups["covered"].mean(),
            "coverage_mce": np.sqrt(share * (1 - share) / trials),
            "width": groups["width"].mean(),
            "width_mce": groups["width"].sem(),
            "ess": groups["ess"].median(),
        }
    )


def compute_joint_coverage(rows: pd.DataFrame, by: list[str]) -> pd.DataFrame:
    """Coverage of many parameters. Those of one fit are dependent, so each fit counts once."""
    fits = list(dict.fromkeys([*by, "cell", "replication"]))
    shares = rows.assign(value=compute_coverage(rows)).groupby(fits, sort=False)["value"].mean()
    return compute_averages(shares.reset_index(), by, "coverage")


def select_quantity(rows: pd.DataFrame, quantity: str) -> pd.DataFrame:
    """The rows of one quantity."""
    return rows[rows["quantity"] == quantity]


def select_population_means(rows: pd.DataFrame) -> pd.DataFrame:
    """The rows of a visit model's population means."""
    return rows[is_of_kind(rows["quantity"], MEAN_VARIABLES)]


def select_family(rows: pd.DataFrame, kind: str) -> pd.DataFrame:
    """The rows of the quantities ``kind[label]``, with a column ``label``."""
    found = rows[rows["quantity"].str.startswith(f"{kind}[")]
    return found.assign(label=found["quantity"].str.slice(len(kind) + 1, -1))


def select_grid_family(rows: pd.DataFrame, kind: str, first: str, second: str) -> pd.DataFrame:
    """The rows of the quantities ``kind[a,b]``, with a and b in columns of these names."""
    found = select_family(rows, kind)
    labels = found["label"].str.partition(",")
    return found.assign(**{first: labels[0], second: labels[2]})
