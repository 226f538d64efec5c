"""The time and memory of `visitant survival` and `attribute` on large logs under a memory cap.

    python -m benchmarks.large_logs [MILLIONS ...] [--directory DIR]

The sizes default to 10 and 100 million rows. Each log is read once, in a process of its own whose
address space is capped, and each command is charged for that reading. Linux only; 100 million rows
need about 25 GB of free disk. Logs written to a named directory are kept, and used again.
"""

import argparse
import resource
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet

import visitant as vt
from benchmarks.processes import get_peak_memory, run_in_subprocess
from visitant.cli.commands.ads import build_credit_files, build_survival_files
from visitant.cli.output import write_outputs

CAP_BYTES = 8_000_000_000
ROWS_PER_USER = 11.85  # a little under the simulator's mean
CHUNK_USERS = 100_000
DAY_COUNT = 42
WARM_UP_MILLIONS = 0.05  # million rows, so that no measured run compiles


def write_log(path: Path, rows: int) -> None:
    """Independent simulated logs of one period, merged day by day, with random ids as text."""
    users, chunks = round(rows / ROWS_PER_USER), []
    for seed, first in enumerate(range(0, users, CHUNK_USERS)):
        events = vt.simulate_ads(min(CHUNK_USERS, users - first), seed=seed).events
        numbers = np.random.default_rng(seed).integers(2**63, size=CHUNK_USERS)
        ids = pa.array([f"{index:016x}" for index in numbers])
        chunks.append((ids, events.assign(user=events["user"].array.codes)))
    edges = pd.date_range(events["time"].min().floor("D"), periods=DAY_COUNT, freq="D")[1:]
    cuts = [[0, *events["time"].searchsorted(edges), len(events)] for _, events in chunks]

    def build_day_table(index: int) -> pa.Table:
        tables = []
        for (ids, events), cut in zip(chunks, cuts, strict=True):
            day_events = events.iloc[cut[index] : cut[index + 1]]
            table = pa.Table.from_pandas(day_events, preserve_index=False).drop_columns("user")
            tables.append(table.append_column("user", ids.take(day_events["user"].to_numpy())))
        return pa.concat_tables(tables)

    # With no Arrow schema stored, labels are read back as plain text, as from a warehouse.
    with pyarrow.parquet.ParquetWriter(
        path, build_day_table(0).schema, store_schema=False
    ) as writer:
        for index in range(DAY_COUNT):
            writer.write_table(build_day_table(index))


def measure_commands(log: Path, directory: Path) -> dict[str, float]:
    """CPU seconds, imports included, and the peaks of resident memory and of temporary files."""
    resource.setrlimit(resource.RLIMIT_AS, (CAP_BYTES, CAP_BYTES))
    (scratch := directory / "scratch").mkdir()
    disk, seconds = [0], {}
    threading.Thread(target=monitor_disk_usage, args=(scratch, disk), daemon=True).start()

    def record_step(step: str, result: object) -> None:
        seconds[step] = time.process_time() - sum(seconds.values())
        print(result, f"{step}: {seconds[step]:.1f} s", sep="\n", flush=True)

    ads = vt.read_ads(log, scratch=scratch)
    record_step("reading", ads)
    hazard = vt.survival.fit_conversions(ads)
    record_step("cox_fit", hazard)
    write_outputs(directory / "survival", build_survival_files(hazard))
    del hazard
    record_step("cox_files", "")
    credit = vt.emap.attribute(ads)
    record_step("emap_fit", credit)
    write_outputs(directory / "attribute", build_credit_files(credit, []))
    record_step("emap_files", "")
    return seconds | {
        "survival": seconds["reading"] + seconds["cox_fit"] + seconds["cox_files"],
        "attribute": seconds["reading"] + seconds["emap_fit"] + seconds["emap_files"],
        "memory_gb": get_peak_memory() / 1e9,
        "disk_gb": max(disk) / 1e9,
    }


def monitor_disk_usage(scratch: Path, sizes: list[int]) -> None:
    """Append the total size of the temporary files to `sizes` every second."""
    while True:
        with suppress(FileNotFoundError):
            sizes.append(sum(file.stat().st_size for file in scratch.glob("*/*")))
        time.sleep(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("millions", nargs="*", type=float, default=[10, 100])
    parser.add_argument("--directory", help="Where the logs and the temporary files go.")
    options, measured = parser.parse_args(), {}
    for millions in [WARM_UP_MILLIONS, *options.millions]:
        with tempfile.TemporaryDirectory(dir=options.directory) as directory:
            log = Path(options.directory or directory, f"ads-{millions:g}m.parquet")
            if not log.exists():
                run_in_subprocess(write_log, log, round(millions * 1e6))
            rows = pyarrow.parquet.read_metadata(log).num_rows
            measured[rows] = run_in_subprocess(measure_commands, log, Path(directory))
            print(rows, measured[rows], flush=True)
    table = pd.DataFrame(measured).iloc[:, 1:].sort_index(axis=1)
    print(table.assign(ratio=table.iloc[:, -1] / table.iloc[:, 0]).round(1))


if __name__ == "__main__":
    main()
