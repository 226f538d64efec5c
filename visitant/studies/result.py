"""A study's results."""

from dataclasses import dataclass
from functools import cached_property

import pandas as pd

from visitant.plotting import Figure, get_backend
from visitant.studies.plan import Options, Study, Summary, Table
from visitant.studies.summaries import select_quantity
from visitant.studies.table_text import format_table

CPU = "cpu_seconds"
MIN_ESS = 100


@dataclass(frozen=True, eq=False, repr=False)
class StudyResult:
    """Tables beside the dissertation's printed figures, from the replications that are finished.

    Attributes
    ----------
    name, study, options
        The study's name, its definition, and the options that it ran with.
    replications
        Every measurement: a row for each ``cell``, ``replication`` and ``quantity``.
    planned, ran, unused
        Replication counts: planned over all cells, run by this call, and saved in the directory
        with other settings.
    """

    name: str
    study: Study
    options: Options
    replications: pd.DataFrame
    planned: int
    ran: int
    unused: int

    @property
    def findings(self) -> list[str]:
        """The results in words."""
        return self._summary.findings

    @property
    def tables(self) -> dict[str, pd.DataFrame]:
        """The tables by name. A column ``x_mce`` holds the Monte Carlo error of ``x``."""
        return {table.name: table.frame for table in self._tables}

    def figures(self) -> dict[str, Figure]:
        """Matplotlib figures by name. Those that show one ad log simulate and fit it afresh."""
        figures = get_backend().build_study_figures(self)
        return {name: figure.plot for name, figure in figures.items()}

    def tabulate_run_statistics(self) -> pd.DataFrame:
        """For each cell, a run's mean CPU time, and the median of its median and least ESS."""
        rows = self.replications
        seconds = select_quantity(rows, CPU).groupby("cell", sort=False)["value"]
        ess = rows.groupby(["cell", "replication"])["ess"].agg(["median", "min"])
        ess = ess.groupby("cell").median().set_axis(["median_ess", "least_ess"], axis=1)
        table = pd.DataFrame({"runs": seconds.size(), CPU: seconds.mean()}).join(ess)
        return table.dropna(axis=1, how="all").reset_index()

    @property
    def progress(self) -> str:
        """How much is finished."""
        text = f"{self._finished_count:,} of {self.planned:,} replications are finished"
        saved = self._finished_count - self.ran
        return f"{text}; {saved:,} found saved." if saved else f"{text}."

    @property
    def cautions(self) -> list[str]:
        """Warnings about the size, completeness and precision of the run."""
        statistics, rows = self.tabulate_run_statistics(), self.replications
        low_ess_count = (
            (statistics["median_ess"] < MIN_ESS).sum() if "median_ess" in statistics else 0
        )
        applies = {
            "This is the quick size, which is too small to compare with the printed figures.": (
                self.options.quick
            ),
            "The study is not finished: run it again to resume.": self._finished_count
            < self.planned,
            f"{self.unused:,} saved replications have other settings, and are not used.": (
                self.unused
            ),
            "EM gives the population no intervals, so there is no coverage.": (
                rows["ess"].isna().all() and self.options.engine is not None
            ),
            f"In {low_ess_count} of {len(statistics)} cells the median parameter has an ESS "
            f"below {MIN_ESS}, so intervals are rough and tend to be too narrow. "
            "Raise the sweeps.": low_ess_count,
        }
        return [caution for caution, shown in applies.items() if shown]

    def format_tables(self) -> dict[str, pd.DataFrame]:
        """The tables by title, as text: each figure is followed by ± its Monte Carlo error."""
        return {table.title: format_table(table.frame) for table in self._tables}

    def format_markdown(self) -> str:
        """The tables, to paste into a document."""
        sections = []
        for title, table in self.format_tables().items():
            lines = [list(table), ["---"] * table.shape[1], *table.to_numpy().tolist()]
            sections.append(f"{title}\n\n" + "".join(f"| {' | '.join(row)} |\n" for row in lines))
        return "\n".join(sections)

    @cached_property
    def _summary(self) -> Summary:
        return self.study.summarize(self.replications)

    @property
    def _tables(self) -> list[Table]:
        return [table for table in self._summary.tables if len(table.frame)]

    @property
    def _finished_count(self) -> int:
        return len(select_quantity(self.replications, CPU))

    def __repr__(self) -> str:
        return "\n".join([f"{self.study.title}. {self.progress}", *self.cautions, *self.findings])
