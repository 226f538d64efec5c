"""The layout of Novak's chapters 6 and 7: three methods in four cases, beside the printed."""

import pandas as pd

from visitant.studies.novak.design import METHODS
from visitant.studies.novak.published import ESTIMATES, get_published_estimates, get_published_hits
from visitant.studies.plan import Table
from visitant.studies.summaries import compute_averages, compute_recovery

GROUP_COLUMNS = ["case", "method"]


def build_estimate_table(number: str, subject: str, rows: pd.DataFrame, suffix: str = "") -> Table:
    """Bias, coverage and width for one quantity."""
    frame = compute_recovery(rows, GROUP_COLUMNS, relative=True).join(
        get_published_estimates(number)
    )
    title = f"Table {number}: {subject} (the printed truth is {ESTIMATES[number][0]:.2f})"
    return Table(f"table-{number}{suffix}", title, sort_by_method(frame))


def build_hit_table(number: str, subject: str, rows: pd.DataFrame, name: str = "hits") -> Table:
    """Tabulate each method's hit count among the top customers."""
    frame = compute_averages(rows, GROUP_COLUMNS, name).join(get_published_hits(number))
    return Table(f"table-{number}", f"Table {number}: {subject}", sort_by_method(frame))


def sort_by_method(frame: pd.DataFrame) -> pd.DataFrame:
    """A table indexed by case and method, with the model first in each case."""
    rank = {method: index for index, method in enumerate(METHODS)}
    return frame.reset_index().sort_values(
        GROUP_COLUMNS, key=lambda labels: labels.replace(rank).astype("str"), ignore_index=True
    )


def describe_bias(subject: str, table: Table) -> list[str]:
    """Each method's range of bias, and where the model's is not the least."""
    if table.frame.empty:
        return []
    bias = table.frame.pivot(index="case", columns="method", values="bias_percent")
    ranges = [
        f"{bias[method].min():+z.0f}% to {bias[method].max():+z.0f}% for {method}"
        for method in METHODS
        if method in bias
    ]
    text = f"The bias in {subject} is {', '.join(ranges)}."
    correlated = bias.reindex(columns=METHODS).drop("case1", errors="ignore").dropna().abs()
    if len(correlated):
        other_best_cases = correlated.index[correlated.idxmin(axis=1) != "model"]
        text += (
            f" The model's is the least in {len(correlated) - len(other_best_cases)} "
            f"of {len(correlated)} cases with a correlation"
            + (f", not in {', '.join(other_best_cases)}." if len(other_best_cases) else ".")
        )
    return [text]


def describe_hits(subject: str, table: Table, name: str = "hits") -> list[str]:
    """Each method's hits, averaged over the cases."""
    hits = table.frame.groupby("method", sort=False)[name].mean()
    descriptions = ", ".join(f"{method} {count:.0f}" for method, count in hits.items())
    return [f"{subject}, on average over the cases: {descriptions}."] if descriptions else []
