"""Novak's tables B.2 and B.3: the owner step over a sample of candidates, and over all."""

from dataclasses import replace

import numpy as np
import pandas as pd

from visitant.numerics.intervals import Z_95
from visitant.studies.novak import design, published
from visitant.studies.plan import Cell, Options, Study, Summary, Table
from visitant.studies.result import CPU
from visitant.studies.summaries import compute_averages, select_population_means, select_quantity

STEPS = ["all", "tenth"]
HITS_TITLE = "Table B.3: hits among the top 50, 100 and 150 in 400 by lift, or the same shares"


def build_cells(options: Options) -> list[Cell]:
    """The baselines' cells are those of ``novak-recovery``, and are reused from its directory."""
    model, *baselines = (
        design.build_shop_cell(options, "lift", "case2", m) for m in design.METHODS
    )
    counts = ("all", max(2, model.settings["simulation"]["customers"] // 10))
    steps = [
        replace(
            model,
            labels=model.labels | {"method": step},
            settings=model.settings | {"fitting": model.settings["fitting"] | {"candidates": n}},
        )
        for step, n in zip(STEPS, counts, strict=True)
    ]
    return [*steps, *baselines]


def pair_means(rows: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Both steps' estimates of the population means, on the logs that both have fitted."""
    means = select_population_means(rows)
    full, tenth = (
        means[means["method"] == step].set_index(["replication", "quantity"]) for step in STEPS
    )
    full, tenth = full.align(tenth, join="inner", axis=0)
    return full, tenth


def summarize_rows(rows: pd.DataFrame) -> Summary:
    """Compare the two steps, which should differ only by Monte Carlo error."""
    full, tenth = pair_means(rows)
    difference = tenth["value"] - full["value"]
    variance = sum(((x["upper"] - x["lower"]) / (2 * Z_95)) ** 2 / x["ess"] for x in (full, tenth))
    overlap = (tenth["lower"] <= full["upper"]) & (full["lower"] <= tenth["upper"])
    published_difference = np.subtract(published.SUBSAMPLED, published.FULL_STEP)
    measures = {
        "share of intervals that overlap": (overlap, 1.0),
        "mean difference": (difference, published_difference.mean()),
        "mean size of the difference": (difference.abs(), np.abs(published_difference).mean()),
        "the size that sampling noise alone gives": (np.sqrt(2 / np.pi * variance), np.nan),
    }
    logs = pd.DataFrame({name: x for name, (x, _) in measures.items()}).groupby("replication")
    agreement = compute_averages(logs.mean().melt(var_name="measure"), ["measure"], "ours")
    agreement["printed"] = pd.Series({name: x for name, (_, x) in measures.items()})

    hits = compute_averages(select_quantity(rows, CPU), ["method"], CPU)
    for position, top in enumerate(design.TOP_SHARES):
        found = compute_averages(
            select_quantity(rows, f"top_{top}[lift alone]"), ["method"], f"top_{top}"
        )
        hits = hits.join(found.drop(columns="runs"))
        hits[f"printed_{top}"] = [published.TOP_HITS[method][position] for method in hits.index]
    findings = [
        "Of the top quarter of customers by lift, the methods find: "
        + ", ".join(f"{method} {count:.0f}" for method, count in hits["top_100"].items())
        + "."
    ]
    if len(agreement):
        size, noise = agreement["ours"].iloc[2:]
        findings.insert(
            0,
            f"The two steps' population means differ by {size:.3f} on average, where sampling "
            f"noise alone would give {noise:.3f}.",
        )
    return Summary(
        findings,
        [
            Table("table-B.2", "Table B.2: the two steps' means", agreement.reset_index()),
            Table("table-B.3", HITS_TITLE, hits.reset_index()),
        ],
    )


CANDIDATES = Study(
    title="A tenth of the candidates against all",
    design=(
        "The logs are those of table 6.1, case 2. In each sweep, the sampler weighs either all 400 "
        "customers as an anonymous visit's owner, or a tenth of them. Weighing all costs the "
        "square of their number. With fewer customers, the tops of 50, 100 and 150 shrink in "
        "proportion.",
        "The dissertation draws the owner among a random tenth, which changes the posterior. Here "
        "the current owner is always a candidate and the weights allow for how the others were "
        "drawn, so both steps have the same posterior.",
    ),
    build_cells=build_cells,
    summarize=summarize_rows,
    supported_options=design.BASELINE_OPTIONS - {"engine"} | {"customers"},
)
