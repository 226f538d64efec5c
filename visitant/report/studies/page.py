"""The report of a study."""

from collections.abc import Mapping

from visitant.report.pages.page import (
    Block,
    Callout,
    CaptionedPlot,
    Collapsible,
    Subheading,
    render_page,
)
from visitant.studies.catalog import STUDIES
from visitant.studies.result import StudyResult
from visitant.studies.table_text import format_table


def build_study_figures(result: StudyResult) -> dict[str, CaptionedPlot]:
    """The study's figures by name."""
    # Deferred, so that a study of ad logs does not load JAX.
    if result.name.startswith("novak"):
        from visitant.report.studies.novak import FIGURE_BUILDERS
    else:
        from visitant.report.studies.chandler import FIGURE_BUILDERS
    return FIGURE_BUILDERS[result.name](result)


def render_study_report(result: StudyResult, figures: Mapping[str, CaptionedPlot]) -> str:
    """The HTML page."""
    settings = [f"{name}: {value}" for name, value in vars(result.options).items() if value]
    tables: list[Block] = []
    for title, table in result.format_tables().items():
        tables += [Subheading(title), table]
    return render_page(
        result.study.title,
        f"{STUDIES[result.name][1]}.",
        {
            "Findings": [result.findings],
            "Uncertainty": [
                *map(Callout, result.cautions),
                "Each figure in the tables is a mean over the replications, ± its Monte Carlo "
                "error. Intervals hold 95%. Columns marked printed are the dissertation's, from "
                "one run.",
            ],
            "Figures": list(figures.values()),
            "Tables": tables,
            "Design": [*result.study.design, f"Options: {'; '.join(settings) or 'the defaults'}."],
            "Checks": [
                result.progress,
                Collapsible(
                    "Time and effective draws for each cell",
                    [format_table(result.tabulate_run_statistics())],
                ),
            ],
        },
    )
