"""Novak's figure 6.1: how many customers made the visits."""

from typing import Any

import pandas as pd

from visitant.inference.registry import get_engine
from visitant.studies.novak import design
from visitant.studies.plan import Cell, Options, Study, Summary, Table, build_measurements
from visitant.studies.summaries import compute_averages, compute_recovery, select_quantity

SPREADS = {"high": 2.5, "low": 0.5}
SIMULATION = {
    "customers": 400,
    "visits_per_customer": 5,
    "activities": 10,
    "season": 0.0,
    "emailed_share": 0.0,
    "activity_lift": None,
    "anonymous_share": 0.15,
    "anonymity_correlation": 0.9,
}
MAX_SWEEPS = 30_000
PUBLISHED = {"high": "nearer the truth than the baselines", "low": "covers"}


def build_cells(options: Options) -> list[Cell]:
    """The baselines need no fit: their count is that of the customers who identified."""
    simulation = design.apply_quick_size(SIMULATION, options)
    fitting = design.build_fit_options(options)
    if "until" in get_engine(fitting["engine"]).supported_options and not (
        options.sweeps or options.quick
    ):
        fitting |= {"sweeps": None, "until": "n_customers", "max_sweeps": MAX_SWEEPS}
    shared = {"model": design.PLAIN_MODEL, "fitting": fitting}
    return [
        Cell(
            {"kind": "count", "heterogeneity": name},
            measure_replication,
            {"seed": options.seed, "logs": name, "simulation": simulation | {"anonymity_sd": sd}}
            | shared,
        )
        for name, sd in SPREADS.items()
    ]


def measure_replication(
    replication: int,
    seed: int,
    logs: str,
    simulation: dict[str, Any],
    **fit_arguments: dict[str, Any],
) -> pd.DataFrame:
    """The count's estimate, and its posterior as ``chance[N]``."""
    shop = design.simulate_replication(replication, seed, logs, simulation)
    fit = design.fit_log(shop.read(customers=None), replication, seed, **fit_arguments)
    truth, identified = shop.owners.nunique(), shop.visits["customer"].nunique()
    draws = pd.Series(fit.idata["posterior"]["n_customers"].to_numpy().ravel()).round().astype(int)
    return pd.concat(
        [
            design.tabulate_estimates(fit, pd.Series({"n_customers": truth})),
            build_measurements({"identified": identified, "baseline_bias": identified - truth}),
            build_measurements(draws.value_counts(normalize=True).rename("chance[{}]".format)),
        ]
    )


def summarize_rows(rows: pd.DataFrame) -> Summary:
    """The model's count beside the baselines'."""
    by = ["heterogeneity"]
    baselines = compute_averages(select_quantity(rows, "baseline_bias"), by, "baseline_bias").drop(
        columns="runs"
    )
    table = compute_recovery(select_quantity(rows, "n_customers"), by).join(baselines)
    table = table.assign(printed=pd.Series(PUBLISHED)).reset_index()
    findings = [
        f"With {row.heterogeneity} heterogeneity, counting the identified misses "
        f"{-row.baseline_bias:.1f} of {row.truth:.0f} customers. The model's count is off by "
        f"{row.bias:+.1f} on average"
        + ("." if pd.isna(row.coverage) else f", and covers in {row.coverage:.0%} of the logs.")
        for row in table.itertuples()
    ]
    title = "Figure 6.1: the number of customers (printed: 398, of whom 377 identified)"
    return Summary(findings, [Table("figure-6.1", title, table)])


COUNT = Study(
    title="The number of customers",
    design=(
        "Each log has 400 customers, 5 visits a customer, 10 activities, and no table of customers "
        "or marketing. 15% of visits are anonymous, and logit δ has a correlation of 0.9 with an "
        "activity's intercept. Its spread between customers is 2.5 (high) or 0.5 (low).",
        "Unless the sweeps are given, each fit runs until the count has an ESS of 100.",
        "The dissertation gives no size for these logs. With 5 visits a customer and the high "
        "spread, about as many customers never identify as in its example.",
    ),
    build_cells=build_cells,
    summarize=summarize_rows,
    replications=40,
    supported_options=design.FIT_OPTIONS,
)
