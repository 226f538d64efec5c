"""The study runner. Runs are resumable, and several processes can share one."""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from fnmatch import fnmatchcase
from os import PathLike
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd
from filelock import BaseFileLock, Timeout

from visitant.errors import InputError
from visitant.inference.progress import ProgressBar, open_progress_bar
from visitant.io.atomic_write import expand_path
from visitant.partitions.workers import Scheduler, map_tasks
from visitant.studies.catalog import find_study
from visitant.studies.plan import Cell, Options, build_measurements
from visitant.studies.result import CPU, StudyResult
from visitant.studies.store import ReplicationStore
from visitant.validation import validate_integer

QUICK_REPLICATIONS = 2
MAX_REPLICATIONS = 9999

type Task = tuple[ReplicationStore, int]


def study(
    name: str,
    out: str | PathLike[str] | None = None,
    *,
    replications: int | None = None,
    cells: str | Sequence[str] = "*",
    minutes: float | None = None,
    scheduler: Scheduler = None,
    progress: bool | None = None,
    **options: Any,
) -> StudyResult:
    """Reproduce some of a dissertation's tables and figures; ``visitant study`` lists the names.

    Parameters
    ----------
    name
        The study's name.
    out
        A directory that keeps each finished replication, so that it is not run again. Processes
        with the same directory share the work. By default nothing is kept.
    replications
        The replication count per cell; cells are scheduled round-robin.
    cells
        Run only the cells whose names match a pattern, such as ``"*-case3-*"``. The tables
        still hold every cell that is finished.
    minutes
        Start no replication after this timeout. With 0, only summarize what is saved.
    scheduler
        The address of a Dask scheduler, or a client.
    progress
        Whether to show a progress bar. Default: in a terminal or a notebook.
    **options
        - ``quick``: use reduced sample sizes.
        - ``seed``: the root of every replication's randomness.
        - ``engine``, ``chains``, ``warmup``, ``sweeps``: as in `VisitModel.fit`. By default 2
          chains of ``gibbs`` take 300 + 1,000 sweeps.
        - ``baseline_sweeps``: the baselines' sweeps; by default a third of ``sweeps``.
        - ``data``: the path of a real log.
        - ``customers``: the size of its sample, or of the logs of ``novak-candidates``.
    """
    design, settings = find_study(name), Options(**options)
    for option, value in vars(settings).items():
        if value is not None and option not in {"quick", "seed", *design.supported_options}:
            raise InputError(f"The study {name!r} does not take the option {option}.")
        if isinstance(value, int) and option != "quick":
            validate_integer(value, option, minimum=int(option != "seed"))
    if replications is None:
        replications = QUICK_REPLICATIONS if settings.quick else design.replications
    validate_integer(replications, "replications", maximum=MAX_REPLICATIONS)
    deadline = None if minutes is None else time.monotonic() + 60 * minutes

    with ExitStack() as stack:
        directory = expand_path(stack.enter_context(TemporaryDirectory()) if out is None else out)
        stores = [ReplicationStore(directory, cell) for cell in design.build_cells(settings)]
        selected = _select_stores(stores, [cells] if isinstance(cells, str) else cells)
        tasks = [
            (store, replication)
            for replication in range(1, replications + 1)
            for store in stores
            if replication == 1 or not store.cell.is_deterministic
        ]
        pending = [
            (store, replication)
            for store, replication in tasks
            if store in selected and not store.has_replication(replication)
        ]
        with open_progress_bar(progress) as bar:
            bar.start_stage("Replicating", len(pending))
            run_count = _run_tasks(pending, deadline, scheduler, bar) if pending else 0
        saved = [
            store.load_replication(replication)
            for store, replication in tasks
            if store.has_replication(replication)
        ]
        other_settings_count = sum(store.count_other_settings() for store in stores)
    if not saved:
        hint = (
            f" {other_settings_count:,} are saved with other settings."
            if other_settings_count
            else ""
        )
        raise InputError(f"No replication of {name!r} with these settings is finished.{hint}")
    rows = pd.concat(saved, ignore_index=True)
    return StudyResult(name, design, settings, rows, len(tasks), run_count, other_settings_count)


def _select_stores(
    stores: list[ReplicationStore], patterns: Sequence[str]
) -> set[ReplicationStore]:
    selected = set()
    for pattern in patterns:
        if not (found := {store for store in stores if fnmatchcase(store.cell.name, pattern)}):
            names = ", ".join(store.cell.name for store in stores)
            raise InputError(f"No cell matches {pattern!r}. The cells are: {names}.")
        selected |= found
    return selected


def _run_tasks(
    tasks: list[Task], deadline: float | None, scheduler: Scheduler, bar: ProgressBar
) -> int:
    """Run the unlocked tasks, then wait for the locked ones and run any that were abandoned."""
    claimed: deque[tuple[ReplicationStore, int, BaseFileLock]] = deque()

    def claim_tasks(batch: list[Task], wait: bool) -> Iterator[tuple[Cell, int]]:
        for store, replication in batch:
            seconds_left = -1.0 if deadline is None else deadline - time.monotonic()
            if deadline is not None and seconds_left <= 0:
                return
            lock = store.create_lock(replication)
            try:
                lock.acquire(timeout=seconds_left if wait else 0)
            except Timeout:
                continue
            if store.has_replication(replication):
                lock.release()
                bar.advance_stage()
            else:
                claimed.append((store, replication, lock))
                yield store.cell, replication

    def run_batch(batch: list[Task], wait: bool) -> int:
        finished_count = 0
        for rows in map_tasks(_measure_task, claim_tasks(batch, wait), scheduler):
            store, replication, _ = claimed[0]
            store.save_replication(replication, rows)
            claimed.popleft()[2].release()
            bar.advance_stage()
            finished_count += 1
        return finished_count

    try:
        run_count = run_batch(tasks, wait=False)
        # One at a time, so that no process waits for a lock while it holds another.
        for store, replication in tasks:
            if not store.has_replication(replication) and (
                deadline is None or time.monotonic() < deadline
            ):
                run_count += run_batch([(store, replication)], wait=True)
        return run_count
    finally:
        for _, _, lock in claimed:
            lock.release()


def _measure_task(task: tuple[Cell, int]) -> pd.DataFrame:
    cell, replication = task
    started = time.process_time()
    rows = cell.measure_replication(replication, **cell.settings)
    return pd.concat([rows, build_measurements({CPU: time.process_time() - started})])
