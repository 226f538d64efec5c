"""Chandler-Pepelnjak's chapters 2 and 5: E-Map scores, and how they follow the Cox curve."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from visitant import emap
from visitant.data.ads.log import AdLog
from visitant.data.read_ads import read_ads
from visitant.simulation.visits import START
from visitant.studies.chandler import design
from visitant.studies.plan import Study, Summary, Table, build_measurements, derive_seed
from visitant.survival import fit_conversions

USERS = 1000
PUBLISHED_CORRELATIONS = {
    "mean": 0.61,
    "lower quartile": 0.11,
    "upper quartile": 0.97,
    "mean, users with one touch": 0.17,
    "mean, users with more": 0.93,
}
# Table 2.2's touches. The dissertation does not give their times and sizes, so these are ours.
EXAMPLE = {
    "creative": ["flash", "flash", "display", "display", "text", "flash", "text"],
    "event": ["impression"] * 6 + ["click"],
    "size_ratio": [1, 2.3, 1, 0.5, 1, 3.4, 1],
}
PUBLISHED_CREDIT = [4.1, 4.1, 3.2, 3.2, 0.3, 4.1, 81.0]
BASE_WEIGHTS = emap.EMap({"flash": 1.25, "display": 1, "text": 0.1}, click=25, name="base weights")


def compute_example_credit() -> pd.DataFrame:
    """Table 2.2's touches, a day apart, with each model's percent of the credit."""
    touches = pd.DataFrame(EXAMPLE)
    events = pd.concat([touches, pd.DataFrame({"event": ["conversion"]})], ignore_index=True)
    days = pd.to_timedelta([*range(len(touches)), len(touches) - 0.5], "D")
    ads = read_ads(events.assign(user="example", time=START + days))
    table = pd.DataFrame({"touch": touches["creative"] + " " + touches["event"]})
    for model in (BASE_WEIGHTS, emap.preset("brand"), emap.preset("direct-response")):
        credit = emap.attribute(ads, model).touches().sort_values("time")["credit"]
        table[model.name] = 100 * credit.to_numpy()
    return table


def count_touches(ads: AdLog) -> pd.Series:
    """Each user's number of touches."""
    return ads.touches["user"].value_counts(sort=False).rename(str)


def measure_replication(replication: int, seed: int, simulation: dict[str, Any]) -> pd.DataFrame:
    """§5.2's correlations between the cumulative score and the probability of conversion."""
    ads = design.simulate_log(replication, seed, simulation)
    hazard = fit_conversions(ads)
    touches = count_touches(ads).sample(USERS, random_state=derive_seed(seed, replication, "users"))
    curves = emap.score_curves(ads, list(touches.index), emap.from_hazard(hazard), hazard=hazard)
    correlations = curves.correlation().reindex(touches.index)
    numbers = (correlations.mean(), *np.nanquantile(correlations, [0.25, 0.75]))
    numbers += (correlations[touches == 1].mean(), correlations[touches > 1].mean())
    return build_measurements(design.label_values("correlation", PUBLISHED_CORRELATIONS, numbers))


def summarize_rows(rows: pd.DataFrame) -> Summary:
    """Tabulate the correlations, and table 2.2, which is deterministic."""
    credit = compute_example_credit()
    credit.insert(2, "printed", PUBLISHED_CREDIT)
    correlations = design.tabulate_with_published(rows, "correlation", PUBLISHED_CORRELATIONS)
    mean, _, _, single, several = correlations["ours"]
    findings = [
        f"By base weights the click earns {credit[BASE_WEIGHTS.name].iloc[-1]:.1f}% of the credit; "
        f"table 2.2 prints {PUBLISHED_CREDIT[-1]:.0f}%.",
        f"A user's cumulative score and Cox curve have a mean correlation of {mean:.2f}: "
        f"{single:.2f} for users with one touch, and {several:.2f} for the others.",
    ]
    return Summary(
        findings,
        [
            Table("table-2.2", "Table 2.2: percent of the credit", credit),
            Table("correlations", "§5.2: the cumulative score and the Cox curve", correlations),
        ],
    )


SCORES = Study(
    title="Scores and conversion curves",
    design=(
        design.HOTEL_DESCRIPTION,
        "Correlations are over 30 days, for 1,000 random users, under the E-Map model that the Cox "
        "fit suggests. The printed means overall and for one touch are those for 30 days; the "
        "other printed figures run past the end of the dissertation's baseline hazard.",
    ),
    build_cells=partial(design.build_advertiser_cells, "scores", "hotel", measure_replication),
    summarize=summarize_rows,
)
