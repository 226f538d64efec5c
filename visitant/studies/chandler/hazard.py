"""Chandler-Pepelnjak's chapter 4: the retail advertiser's Cox models."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from visitant.clustering import history_features
from visitant.data.ads.log import AdLog
from visitant.studies.chandler import design
from visitant.studies.plan import Study, Summary, Table, build_measurements
from visitant.studies.summaries import compute_recovery, select_grid_family
from visitant.survival import CoxFit, cox, fit_conversions
from visitant.survival.touch_terms import HALF_SECOND, TouchTerms

RECENCIES = ("last", "random-follow", "grid")
TEST_LEVEL = 0.05
# Aliases for terms that are not valid formula identifiers.
FORMULA_NAMES = {"creative[text]": "text"}
PUBLISHED_SIZE = {
    "touches": 1_300_000,
    "converters": 550,
    "users with 1 click": 601,
    "users with 2 clicks": 99,
    "users with more": 62,
    "percent of clickers who convert": 13,
}
PUBLISHED_CHECKS = {
    "click-only coefficient, clicks so far": np.nan,
    "click-only coefficient, total clicks": 0.64,
    "share of logs that fail the calibration test": np.nan,
    "share of logs that fail eq. 4.38": np.nan,
    "lift of the top tenth of scores": np.nan,
}


def fit_equation(ads: AdLog, recency: str, seed: int = 0) -> CoxFit:
    """Eq. 4.37 as printed, without the terms that `fit_conversions` adds to it."""
    rows = TouchTerms.from_counts(ads.counts, "full", recency, seed).build_fit_intervals(
        ads.histories
    )
    terms = {
        FORMULA_NAMES.get(name, name): np.asarray(column, float)
        for name, column in rows.covariates.items()
        if name not in design.NOT_IN_EQUATION
    }
    frame = pd.DataFrame({"start": rows.start, "stop": rows.stop, "event": rows.event} | terms)
    return cox(frame, " + ".join(terms), start="start", stop="stop", event="event")


def compute_two_touch_curves(fit: CoxFit, second_day: float, days: float) -> dict[str, pd.Series]:
    """The probability of having converted after two touches, by which were clicked (figure 4.5)."""
    path = pd.DataFrame({"start": [0, second_day], "stop": [second_day, days]})
    path = path.assign(text=0.0, log_size=0.0, recency=-path["start"])
    clicked = {"no click": (0, 0), "the first": (1, 0), "the second": (0, 1), "both": (1, 1)}
    return {
        name: 1 - fit.curve(path.assign(click=clicks, previous_clicks=[0, clicks[0]]))["survival"]
        for name, clicks in clicked.items()
    }


def measure_replication(replication: int, seed: int, simulation: dict[str, Any]) -> pd.DataFrame:
    """The three fits of eq. 4.37, the click-only model, the checks, and the log's size."""
    ads = design.simulate_log(replication, seed, simulation)
    truth = pd.Series(simulation["effects"]).rename(FORMULA_NAMES)
    fits = [
        fit_equation(ads, recency, replication)
        .summary()
        .rename(columns={"coef": "value"})
        .assign(truth=truth)
        .rename(f"coef[{recency},{{}}]".format)
        for recency in RECENCIES
    ]
    histories, clicks = ads.histories, history_features(ads)["clicks"].to_numpy()
    converted = histories.is_converter
    size = (len(ads.touches), converted.sum(), *np.bincount(clicks.clip(max=3), minlength=4)[1:])
    size += (100 * converted[clicks > 0].mean(),)

    # §4.2 gives each user their total of clicks from the start, which looks ahead.
    stop = histories.last_at_risk + HALF_SECOND - histories.first_touch
    users = pd.DataFrame({"stop": stop, "event": converted})
    total = cox(users.assign(clicks=clicks), "clicks", stop="stop", event="event")
    check = fit_conversions(ads).check(seed=replication)
    checks = (
        fit_conversions(ads, model="clicks").coef["clicks"],
        total.coef["clicks"],
        check.calibration.p < TEST_LEVEL,
        check.hosmer_lemeshow.p < TEST_LEVEL,
        check.lift.table["lift"].iloc[-1],
    )
    numbers = design.label_values("size", PUBLISHED_SIZE, size)
    numbers |= design.label_values("check", PUBLISHED_CHECKS, checks)
    return pd.concat([*fits, build_measurements(numbers)])


def select_coefficients(rows: pd.DataFrame) -> pd.DataFrame:
    """The rows of eq. 4.37's coefficients, with their ``recency`` form and ``term``."""
    return select_grid_family(rows, "coef", "recency", "term")


def summarize_rows(rows: pd.DataFrame) -> Summary:
    """Tabulate each recency form's recovery of the published estimates, which are the truth."""
    table = compute_recovery(select_coefficients(rows), ["recency", "term"])
    table = table.drop(columns="ess").reset_index()
    errors = {FORMULA_NAMES.get(term, term): x for term, (_, x) in design.TABLE_4_2.items()}
    table["printed_width"] = 4 * table["term"].map(errors)  # it prints two errors either side
    findings = []
    for form, terms in table.set_index("term").groupby("recency", sort=False):
        click, covered = terms.loc["click"], terms["coverage"].dropna()
        text = f"With {form} recency, the click effect of {click.truth:.2f} averages "
        text += f"{click.estimate:.2f}"
        if "recency" in terms.index:
            recency = terms.loc["recency"]
            text += f", and the recency of {recency.truth:.3f} averages {recency.estimate:+.3f}"
        findings.append(
            f"{text}. Intervals cover in {covered.min():.0%} to {covered.max():.0%} of the logs."
        )
    checks = design.tabulate_with_published(rows, "check", PUBLISHED_CHECKS)
    size = design.tabulate_with_published(rows, "size", PUBLISHED_SIZE)
    return Summary(
        findings,
        [
            Table("table-4.2", "Table 4.2: eq. 4.37 with each form of recency", table),
            Table("checks", "The click-only model (§4.2), and checks on held-out users", checks),
            Table("table-4.1", "Table 4.1: the size of the logs", size),
        ],
    )


HAZARD = Study(
    title="The retail advertiser's hazard",
    design=(
        "Each log is like the retail advertiser's: 108,000 users and 1.3 million touches over 30 "
        "days, with shares of clickers set to give table 4.1. Conversions follow eq. 4.37 with "
        "table 4.2's estimates as the truth, and with recency as the days since the last touch.",
        "Eq. 4.37 is fitted with that recency (last), with the days since a random touch "
        "(random-follow, the printed table's), and with counts of touches by age (grid).",
        "The checks are those of visitant survival, at the 5% level: users are scored on day 3 by "
        "a model fitted to others, and watched for 10 days. The dissertation scores the fitted "
        "users along paths that end at their conversion, which gives the outcome away.",
    ),
    build_cells=partial(design.build_advertiser_cells, "hazard", "retail", measure_replication),
    summarize=summarize_rows,
    replications=20,
)
