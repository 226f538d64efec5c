"""Chandler-Pepelnjak's chapter 6: clusters of the hotel advertiser's converters."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from visitant import clustering
from visitant.clustering.converters.features import FLAG_COLUMNS
from visitant.studies.chandler import design
from visitant.studies.plan import Study, Summary, Table, build_measurements
from visitant.studies.summaries import compute_averages, select_family, select_grid_family

CLUSTER_COUNT = 8
PUBLISHED_SIZE = {
    "converters": 7318,
    "mean touches": 32,
    "median touches": 3,
    "95th percentile of touches": 156,
    "percent display only": 71.8,
    "percent search only": 17.3,
    "percent search and display": 11.0,
}
PUBLISHED_SHARES = {
    "single": (71.95, 17.25, 10.7, 0.033, 0.017, 0.017, 0.017, 0.017),
    "complete": (71.733, 17.25, 10.517, 0.217, 0.133, 0.083, 0.033, 0.033),
    "average": (71.733, 17.25, 10.517, 0.217, 0.133, 0.083, 0.033, 0.033),
    "pam": (18.9, 15.35, 13.95, 13.333, 11.033, 10.733, 10.45, 6.25),
}
# From 2 to 15 clusters.
PUBLISHED_COMPOSITION = {
    "search_only": (0.67, 1, 1, 1, 2, 2, 2, 2.15, 2.8, 2.95, 3.05, 3.05, 3.6, 3.7),
    "display_only": (0.97, 1, 2, 3, 3, 3.4, 4.1, 4.8, 5.05, 5.2, 5.55, 6, 6.25, 6.95),
    "search_and_display": (0.36, 1, 1, 1, 1, 1.6, 1.9, 2.05, 2.15, 2.85, 3.4, 3.95, 4.15, 4.35),
}
GAP_RULE, DEFAULT_RULE = "the gap statistic", "silhouette and stability"


def measure_replication(replication: int, seed: int, simulation: dict[str, Any]) -> pd.DataFrame:
    """Tables 6.1 to 6.3, the scree and the gap, for one log's converters."""
    ads = design.simulate_log(replication, seed, simulation)
    features = clustering.history_features(ads)[ads.histories.is_converter]
    options: dict[str, Any] = {"asymmetric": FLAG_COLUMNS, "seed": replication}
    choice = clustering.choose_k(features, **options)
    gap = clustering.gap_statistic(features, **options)
    touches = features["touches"]
    log_size = (len(features), touches.mean(), *touches.quantile([0.5, 0.95]))
    log_size += tuple(100 * features[list(FLAG_COLUMNS)].mean())
    grids = {
        "share": 100
        * clustering.compare_methods(features, CLUSTER_COUNT, **options).rename(lambda n: n + 1),
        "composition": choice.composition.loc[2:],
        "curve": gap.table,
    }
    numbers = design.label_values("size", PUBLISHED_SIZE, log_size)
    numbers |= design.label_values("k", (GAP_RULE, DEFAULT_RULE), (gap.k, choice.k))
    for kind, grid in grids.items():
        numbers |= {f"{kind}[{column},{row}]": x for (row, column), x in grid.stack().items()}
    return build_measurements(numbers)


def average_grid(
    rows: pd.DataFrame, kind: str, index: str, published: pd.DataFrame | None = None
) -> pd.DataFrame:
    """The average of a table that `measure_replication` flattened, with `published` values."""
    found = select_grid_family(rows, kind, "column", index).astype({index: int})
    columns = []
    for name, column_rows in found.groupby("column", sort=False):
        columns.append(compute_averages(column_rows, [index], name).drop(columns="runs"))
        if published is not None and name in published:
            columns.append(published[name].rename(f"printed_{name}"))
    return pd.concat(columns, axis=1).rename_axis(index)


def summarize_rows(rows: pd.DataFrame) -> Summary:
    """Average each table over the logs."""
    shares = average_grid(
        rows, "share", "cluster", pd.DataFrame(PUBLISHED_SHARES, range(1, CLUSTER_COUNT + 1))
    )
    composition = average_grid(
        rows, "composition", "k", pd.DataFrame(PUBLISHED_COMPOSITION, range(2, 16))
    )
    chosen = select_family(rows, "k").astype({"value": int}).groupby("label", sort=False)["value"]
    counts = chosen.value_counts().sort_index(level="value").rename_axis(["rule", "k"])
    ks = chosen.agg(lambda k: f"{k.min()}" if np.ptp(k) == 0 else f"{k.min()} to {k.max()}")
    linkage_shares = shares.loc[:3, ["single", "complete", "average"]].sum()
    findings = [
        f"Cut into {CLUSTER_COUNT}, the three linkages leave at least "
        f"{linkage_shares.min():.1f}% of the converters in "
        f"three clusters. PAM's clusters hold {shares['pam'].min():.1f}% to "
        f"{shares['pam'].max():.1f}%.",
        f"Over the logs, {GAP_RULE} picks {ks[GAP_RULE]} clusters (printed: 7), and "
        f"{DEFAULT_RULE} pick {ks[DEFAULT_RULE]}.",
    ]
    curves = average_grid(rows, "curve", "k")
    log_size = design.tabulate_with_published(rows, "size", PUBLISHED_SIZE)
    tables = [
        ("table-6.2", "Table 6.2: percent of the converters in each cluster", shares),
        ("table-6.3", "Table 6.3: the clusters that each kind of converter fills", composition),
        ("figure-6.9", "Figures 6.8 and 6.9: the scree and the gap", curves),
        ("chosen-k", "The number of clusters that each rule picks", counts.rename("logs")),
    ]
    results = [Table(name, title, frame.reset_index()) for name, title, frame in tables]
    return Summary(findings, [*results, Table("table-6.1", "Table 6.1: the converters", log_size)])


CLUSTERS = Study(
    title="Clusters of converters",
    design=(
        design.HOTEL_DESCRIPTION,
        "Converters are clustered on their counts of touches by Gower distance. Table 6.3 comes "
        "from 20 resamples of 2,000 of each log's converters, and the gap from 20 references that "
        "resample each column.",
    ),
    build_cells=partial(design.build_advertiser_cells, "clusters", "hotel", measure_replication),
    summarize=summarize_rows,
)
