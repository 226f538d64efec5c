"""The command that reproduces the dissertations' tables and figures."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import visitant as vt
from visitant.cli.options import (
    DEFAULT_OUTPUT,
    OutputDirectory,
    Seed,
    Strings,
    declare_list,
    expand_option_groups,
)
from visitant.cli.output import validate_outputs, write_outputs
from visitant.cli.process import enable_compilation_cache
from visitant.io.atomic_write import expand_path
from visitant.studies.catalog import find_study, format_catalog

if TYPE_CHECKING:
    from visitant.studies.result import StudyResult


@dataclass(frozen=True)
class StudyOptions:
    """The keyword arguments of `visitant.study`."""

    replications: Annotated[
        int | None, Option(min=1, help="Replications per cell; raise it to extend a run.")
    ] = None
    quick: Annotated[bool, Option("--quick", help="Use a small size, as a trial run.")] = False
    minutes: Annotated[
        float | None, Option(min=0, help="The time limit; 0 only writes the saved results.")
    ] = None
    scheduler: Annotated[str | None, Option(help="The address of a Dask scheduler.")] = None
    engine: Annotated[str | None, Option(help="gibbs, em, pymc or numpyro.")] = None
    chains: Annotated[int | None, Option(min=1, help="Chains per fit (2).")] = None
    warmup: Annotated[int | None, Option(min=1, help="Warm-up sweeps per chain (300).")] = None
    sweeps: Annotated[int | None, Option(min=1, help="Sweeps per chain (1,000).")] = None
    baseline_sweeps: Annotated[
        int | None, Option(min=1, help="Sweeps for the baselines (a third as many).")
    ] = None
    data: Annotated[Path | None, Option(help="The path of a real log.")] = None
    customers: Annotated[int | None, Option(min=1, help="Customers per log.")] = None
    seed: Seed = 0


@expand_option_groups
def run_study(
    options: StudyOptions,
    name: Annotated[str | None, Argument(help="Omit it to list the studies.")] = None,
    cell: Annotated[Strings, declare_list("Run only these cells", "PATTERN")] = None,
    output_directory: OutputDirectory = DEFAULT_OUTPUT,
) -> None:
    """Reproduce a dissertation's tables and figures. Run it again to resume."""
    if name is None:
        print(format_catalog())
        return
    validate_outputs(
        output_directory, ("tables.md", "effort.csv", "replications.csv", "report.html"), options
    )
    if "sweeps" in find_study(name).supported_options:
        enable_compilation_cache()
    result = vt.study(name, expand_path(output_directory), cells=cell or "*", **vars(options))
    print(result)
    write_outputs(output_directory, build_study_files(result))


def build_study_files(result: "StudyResult") -> dict[str, Any]:
    from visitant.report.plots.style import render_png
    from visitant.report.studies.page import build_study_figures, render_study_report

    figures = build_study_figures(result)
    return {
        **{f"{name}.csv": table for name, table in result.tables.items()},
        **{f"{name}.png": render_png(figure.plot) for name, figure in figures.items()},
        "tables.md": result.format_markdown(),
        "effort.csv": result.tabulate_run_statistics(),
        "replications.csv": result.replications,
        "report.html": render_study_report(result, figures),
    }
