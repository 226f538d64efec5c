"""Novak's table B.1: parameter recovery from few visits per customer."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from visitant.studies.novak import design
from visitant.studies.novak.published import COVERED
from visitant.studies.plan import Cell, Options, Study, Summary, Table, build_measurements
from visitant.studies.summaries import (
    compute_averages,
    compute_joint_coverage,
    compute_recovery,
    select_family,
)

SMALL_SHOP = design.SHOP | {
    "visits_per_customer": 5,
    "activities": 5,
    "anonymous_share": 0.3,
    "log_lift": 1.0,
    "means": {"activity[a01]": -0.84, "activity[a02]": 0, "activity[a03]": 0, "activity[a04]": 0.7},
}
# The customers' parameters that a fit gives intervals for, and their inverse links.
CUSTOMER_PARAMETERS = {
    "visits_per_week": ("log_rate", np.exp),
    "lift[email]": (design.LIFT, np.exp),
    "anonymous_share": ("logit_anonymous", special.expit),
}


def build_cells(options: Options) -> list[Cell]:
    """A single cell."""
    settings = {
        "seed": options.seed,
        "simulation": design.apply_quick_size(SMALL_SHOP, options),
        "model": design.SHOP_MODEL,
        "fitting": design.build_fit_options(options),
    }
    return [Cell({"kind": "parameters"}, measure_replication, settings)]


def measure_replication(
    replication: int, seed: int, simulation: dict[str, Any], **fit_arguments: dict[str, Any]
) -> pd.DataFrame:
    """The population's estimates, and the coverage of the customer-level intervals."""
    shop = design.simulate_replication(replication, seed, "parameters", simulation)
    fit = design.fit_log(shop.read(), replication, seed, **fit_arguments)
    customers = fit.customers().loc[shop.parameters.index]
    covered = {
        f"customer_coverage[{name}]": inverse_link(shop.parameters[parameter])
        .between(customers[f"{name}_lower"], customers[f"{name}_upper"])
        .mean()
        for name, (parameter, inverse_link) in CUSTOMER_PARAMETERS.items()
    }
    return pd.concat([design.tabulate_estimates(fit, shop.population), build_measurements(covered)])


def summarize_rows(rows: pd.DataFrame) -> Summary:
    """Coverage by kind of parameter, then each parameter."""
    population = rows.dropna(subset="truth")
    is_sd = population["quantity"].str.startswith("sd[")
    population = population.assign(parameters=np.where(is_sd, "spreads", "means"))
    customer_coverage = (
        select_family(rows, "customer_coverage").groupby("replication")[["value"]].mean()
    )
    by = ["parameters"]
    coverage_table = pd.concat(
        [
            compute_joint_coverage(population, by),
            compute_averages(customer_coverage.assign(parameters="customers' own"), by, "coverage"),
        ]
    ).dropna(subset="coverage")
    descriptions = ", ".join(
        f"{share:.0%} of {name}" for name, share in coverage_table["coverage"].items()
    )
    coverage_table = coverage_table.assign(printed=pd.Series(COVERED)).reset_index()
    return Summary(
        [f"The 95% intervals cover {descriptions} parameters."],
        [
            Table("table-B.1", "Table B.1: coverage by kind of parameter", coverage_table),
            Table(
                "table-B.1b",
                "Table B.1: each population parameter",
                compute_recovery(population, ["quantity"]).reset_index(),
            ),
        ],
    )


PARAMETERS = Study(
    title="Recovery of every parameter",
    design=(
        "Each log has 400 customers, 5 visits a customer and 5 activities with email effects, and "
        "is 30% anonymous. The first four mean intercepts are the printed ones. Customers' own "
        "parameters are their visit rate, lift and anonymous share.",
        "The printed table also estimates the diagonal of Σ, which a probit cannot identify. Here "
        "it is fixed at 1.",
    ),
    build_cells=build_cells,
    summarize=summarize_rows,
    supported_options=design.FIT_OPTIONS,
)
