"""Simulated ad logs at the sizes of Chandler-Pepelnjak's two advertisers."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import pandas as pd

from visitant.data.ads.log import AdLog
from visitant.simulation.ads import simulate_ads
from visitant.studies.plan import Cell, Options, derive_seed
from visitant.studies.summaries import compute_averages, select_family

# Table 4.2's estimates and standard errors. The estimates are the retail logs' true coefficients.
TABLE_4_2 = {
    "creative[text]": (0.53, 0.169),
    "click": (4.253, 0.179),
    "log_size": (0.327, 0.12),
    "previous_clicks": (0.351, 0.055),
    "recency": (-0.013, 0.0016),
}
NOT_IN_EQUATION = ("creative[flash]", "creative[video]", "click:previous_clicks", "log_touches")
# Shares and rates are set so that the logs have the margins of tables 4.1 and 6.1.
ADVERTISERS: dict[str, dict[str, Any]] = {
    "retail": {
        "users": 108_000,
        "days": 30,
        "conversions_per_user": 0.0054,
        "click_rate": 0.00025,
        "search_only": 0.002,
        "search_and_display": 0.002,
        "effects": {term: coef for term, (coef, _) in TABLE_4_2.items()}
        | dict.fromkeys(NOT_IN_EQUATION, 0.0),
    },
    "hotel": {
        "users": 57_318,
        "days": 30,
        "touches_per_user": 35,
        "touch_shape": 0.15,
        "conversions_per_user": 0.15,
        "search_only": 0.04,
        "search_and_display": 0.072,
        "effects": {"click": 2.0, "previous_clicks": 0.1},
    },
}
QUICK_OVERRIDES = {
    "retail": {"users": 3000, "conversions_per_user": 0.1, "click_rate": 0.01},
    "hotel": {"users": 1500, "touches_per_user": 10, "touch_shape": 0.6},
}
HOTEL_DESCRIPTION = (
    "Each log is like the hotel advertiser's: 57,318 users over 30 days, of whom about 7,300 "
    "convert. Its shares of searchers and its spread of touches were set to give table 6.1's "
    "margins. Conversions follow a Cox model in which a click multiplies the hazard by 7."
)


def build_advertiser_cells(
    kind: str, advertiser: str, measure_replication: Callable[..., pd.DataFrame], options: Options
) -> list[Cell]:
    """A study's one cell."""
    simulation = ADVERTISERS[advertiser] | (QUICK_OVERRIDES[advertiser] if options.quick else {})
    return [
        Cell({"kind": kind}, measure_replication, {"seed": options.seed, "simulation": simulation})
    ]


def simulate_log(replication: int, seed: int, simulation: dict[str, Any]) -> AdLog:
    """One replication's log."""
    return simulate_ads(**simulation, seed=derive_seed(seed, replication, "ads")).read()


def tabulate_with_published(
    rows: pd.DataFrame, kind: str, published: Mapping[str, Any]
) -> pd.DataFrame:
    """The means of the quantities ``kind[label]``, and the printed figure for each label."""
    table = compute_averages(select_family(rows, kind), ["label"], "ours").assign(
        printed=pd.Series(published, dtype=float)
    )
    return table.rename_axis("measure").reset_index()


def label_values(kind: str, labels: Iterable[str], numbers: Iterable[Any]) -> dict[str, Any]:
    """Name each number ``kind[label]``."""
    return {f"{kind}[{label}]": number for label, number in zip(labels, numbers, strict=True)}
