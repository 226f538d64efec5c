"""A whole `em` fit or a `gibbs` sweep, for a log and one ten times as large.

python -m benchmarks.scaling [--engine em|gibbs] [--customers 10000]
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import pandas as pd

import visitant as vt
from benchmarks.processes import get_peak_memory, run_in_subprocess
from benchmarks.sweeps import build_warm_sampler, time_sweep
from tests.support.preference_shop import simulate_preference_shop
from visitant.io.limits import estimate_fit_memory


def write_log(directory: Path, customers: int) -> None:
    """3.5 visits a customer, a tenth anonymous, with email, 21 activities, stores and items."""
    tables, options, owners = simulate_preference_shop(customers)
    for name, table in (tables | {"owners": owners.reset_index()}).items():
        table.to_parquet(directory / f"{name}.parquet", index=False)
    (directory / "options.json").write_text(json.dumps(options))


def read_log(directory: Path) -> vt.VisitLog:
    """The log that `write_log` wrote."""
    tables = {name: directory / f"{name}.parquet" for name in ("visits", "customers", "marketing")}
    return vt.read_visits(**tables, **json.loads((directory / "options.json").read_text()))


def measure_em_job(directory: Path) -> dict[str, float]:
    """Read, fit, list the owners and save."""
    timestamps = [time.process_time()]
    log = read_log(directory)
    timestamps.append(time.process_time())
    fit = vt.VisitModel().fit(log, engine="em", seed=0, progress=False)
    timestamps.append(time.process_time())
    assignments = fit.assignments()
    fit.save(directory / "fit.nc", overwrite=True)
    timestamps.append(time.process_time())
    peak = get_peak_memory()

    print(f"{len(log.customers):,} customers: {fit.verdict}", flush=True)
    owners = pd.read_parquet(directory / "owners.parquet").set_index("visit")["customer"]
    first = assignments[assignments["rank"] == 1].set_index("visit")
    return {
        "visits": len(log.visits),
        "CPU s": timestamps[3] - timestamps[0],
        "  reading": timestamps[1] - timestamps[0],
        "  fitting": timestamps[2] - timestamps[1],
        "  listing and saving": timestamps[3] - timestamps[2],
        "peak GB": peak / 1e9,
        "  estimated": estimate_fit_memory(len(log.visits), len(owners), log.activities.shape[1])
        / 1e9,
        "saved GB": (directory / "fit.nc").stat().st_size / 1e9,
        "right first": (first["customer"] == owners[first.index]).mean(),
        "  claimed": first["probability"].mean(),
    }


def measure_gibbs_sweep(directory: Path) -> dict[str, float]:
    """A chain of `gibbs`."""
    log = read_log(directory)
    started = time.process_time()
    sampler = build_warm_sampler(vt.VisitModel(), log)
    return {
        "visits": len(log.visits),
        "CPU s to prepare": time.process_time() - started,
        "CPU s a sweep": time_sweep(sampler),
        "peak GB": get_peak_memory() / 1e9,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", default="em", choices=["em", "gibbs"])
    parser.add_argument("--customers", type=int, default=10_000, help="in the smaller log")
    arguments = parser.parse_args()
    job, results = measure_em_job if arguments.engine == "em" else measure_gibbs_sweep, {}
    for size in (arguments.customers, 10 * arguments.customers):
        with tempfile.TemporaryDirectory() as scratch:
            run_in_subprocess(write_log, Path(scratch), size)
            results[f"{size:,}"] = run_in_subprocess(job, Path(scratch))
    table = pd.DataFrame(results)
    table["ratio"] = table.iloc[:, 1] / table.iloc[:, 0]
    print(table.to_string(float_format="{:,.3f}".format))
