"""Novak's tables 6.1 to 6.6: parameter recovery when anonymity correlates with behaviour."""

import pandas as pd

from visitant.studies.novak import design, tables
from visitant.studies.plan import Cell, Options, Study, Summary, Table
from visitant.studies.summaries import (
    compute_joint_coverage,
    compute_recovery,
    select_population_means,
    select_quantity,
)

# For each kind of correlation: two table numbers, and the estimand's name and description.
LAYOUT = {
    "lift": ("6.1", "6.2", "lift[email]", "email's lift in visits"),
    "response": ("6.3", "6.4", design.RESPONSE, "email's effect on an activity"),
    "taste": ("6.5", "6.6", design.INTERCEPT, "an activity's intercept"),
}
RANKED_BY = {
    "lift": "visit rate with email",
    "response": "the activity's utility with email",
    "taste": "the activity's intercept",
}


def build_cells(options: Options) -> list[Cell]:
    """Ten kinds of log, each fitted by three methods."""
    all_cells = (
        design.build_shop_cell(options, kind, case, method)
        for kind in design.KINDS
        for case in design.CASES
        for method in design.METHODS
    )
    return list({cell.name: cell for cell in all_cells}.values())


def summarize_rows(rows: pd.DataFrame) -> Summary:
    """Build an estimate table and a hit table for each kind in `LAYOUT`, and a coverage table."""
    findings, results, focal_rows = [], [], []
    for kind, (number, hit_number, quantity, subject) in LAYOUT.items():
        kind_rows = rows[rows["kind"].isin([kind, "none"])]
        focal_rows.append(select_quantity(kind_rows, quantity))
        estimates = tables.build_estimate_table(number, subject, focal_rows[-1])
        hit_subject = f"hits among the top 100 by {RANKED_BY[kind]}"
        hit_rows = select_quantity(kind_rows, f"top_100[{kind}]")
        hits = tables.build_hit_table(hit_number, hit_subject, hit_rows)
        results += [estimates, hits]
        findings += tables.describe_bias(subject, estimates)
        findings += tables.describe_hits(hit_subject.capitalize(), hits)
        if kind == "lift":
            rate_rows = select_quantity(kind_rows, design.EMAILED_RATE)
            results.insert(
                1, tables.build_estimate_table(number, "visits a week with email", rate_rows, "b")
            )

    coverage = compute_recovery(pd.concat(focal_rows, ignore_index=True), tables.GROUP_COLUMNS)
    coverage = coverage[["runs", "coverage", "coverage_mce"]].rename(columns={"runs": "intervals"})
    all_means = (
        compute_joint_coverage(select_population_means(rows), tables.GROUP_COLUMNS)
        .drop(columns="runs")
        .add_prefix("all_means_")
    )
    coverage = tables.sort_by_method(coverage.join(all_means).dropna(subset="coverage"))
    title = "Coverage of the parameters of tables 6.1, 6.3 and 6.5, and of all population means"
    model_rows = coverage[coverage["method"] == "model"]
    if len(model_rows):
        descriptions = ", ".join(
            f"{row.coverage:.0%} in {row.case}" for row in model_rows.itertuples()
        )
        findings.insert(
            0, f"The model's 95% intervals hold the truth in these shares: {descriptions}."
        )
    return Summary(findings, [*results, Table("coverage", title, coverage)])


RECOVERY = Study(
    title="Recovery when anonymity is tied to behaviour",
    design=(
        "Each log has 400 customers, 15 visits a customer and 25 activities. The median customer "
        "visits about 0.5 times a week, and 3.83 times in a week with an email. One activity has "
        "a mean intercept of −0.5, which email raises by 0.7.",
        design.CASES_DESCRIPTION,
        "That parameter is the lift in visits (table 6.1), email's effect on the activity (6.3) "
        "or its intercept (6.5). The three tables share their fits of case 1.",
        "The methods see the same logs, and differ only in what they do with anonymous visits: "
        "model infers their owners, drop leaves them out, and nearest gives each to the customer "
        "with the most similar baskets. All are told the list of customers.",
        "The printed 3.83 can be read as a lift or as visits a week, so table 6.1 is given on both "
        "scales. Dropping visits lowers a rate by construction; the lift is the fair comparison.",
    ),
    build_cells=build_cells,
    summarize=summarize_rows,
    supported_options=design.BASELINE_OPTIONS,
)
