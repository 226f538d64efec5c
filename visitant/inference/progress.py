"""A progress bar for terminals and notebooks."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn


class ProgressBar:
    """One line that shows the current stage."""

    def __init__(self, progress: Progress):
        self._progress, self._task = progress, progress.add_task("", total=None)

    def start_stage(self, stage: str, total: int | None = None) -> None:
        """Start a stage of `total` steps, or of unknown length."""
        self._progress.remove_task(self._task)
        self._task = self._progress.add_task(stage, total=total)

    def advance_stage(self, steps: int = 1) -> None:
        """Count steps; any thread may call this."""
        self._progress.advance(self._task, steps)


def should_show_progress(show: bool | None) -> bool:
    """Whether to show progress: by default, only in a terminal or a notebook."""
    console = Console(stderr=True)
    return (console.is_terminal or console.is_jupyter) if show is None else show


@contextmanager
def open_progress_bar(show: bool | None) -> Iterator[ProgressBar]:
    """A transient progress bar on standard error."""
    console, show = Console(stderr=True), should_show_progress(show)
    columns = "{task.description}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(
        *columns, console=console, disable=not show, transient=True, refresh_per_second=4
    ) as progress:
        yield ProgressBar(progress)
