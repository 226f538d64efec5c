"""Time and peak memory of reading, and of an `em` fit, beside the estimates that `check` shows.

python -m benchmarks.reading [--rows 4000000] [--fits]
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import visitant as vt
from benchmarks.processes import get_peak_memory, run_in_subprocess
from visitant.io.files.sizes import estimate_file_size
from visitant.io.limits import estimate_fit_memory

# Customers, activities and the anonymous share, at 6.6 visits per customer.
FITS = [(3_000, 21, 0.45), (3_000, 80, 0.1), (24_000, 21, 0.1)]


def write_tables(directory: Path, row_count: int) -> None:
    """Line items, eight to a visit, and wide visits with 25 activities."""
    rng = np.random.default_rng(0)
    visit_count = row_count // 8
    seconds = np.sort(rng.integers(0, 365 * 86_400, visit_count)).astype("m8[s]")
    visits = pd.DataFrame(
        {
            "visit": [f"v{number:09}" for number in range(visit_count)],
            "time": np.datetime64("2024-01-01") + seconds,
            "customer": [
                f"c{number:07}" for number in rng.integers(0, visit_count // 8, visit_count)
            ],
        }
    )
    lines = visits.loc[visits.index.repeat(8)]
    lines = lines.assign(
        activity=np.char.add("product ", (rng.zipf(1.3, row_count) % 5000).astype(str))
    )
    wide = visits.assign(**{f"a{n}": rng.integers(0, 2, visit_count) for n in range(25)})
    for name, table in {"lines": lines, "wide": wide}.items():
        table.to_csv(directory / f"{name}.csv", index=False)
        table.to_parquet(directory / f"{name}.parquet", index=False)
    lines.iloc[: row_count // 40].to_excel(directory / "lines.xlsx", index=False)


def read_file(path: Path) -> float:
    """Read a file, and return the estimate of its peak memory."""
    vt.read_visits(path)
    return estimate_file_size(path).peak_bytes


def fit_simulated_log(customers: int, activities: int, anonymous_share: float) -> float:
    """Simulate and fit a log, and return the estimate of its peak memory."""
    log = vt.simulate_visits(
        customers, visits_per_customer=6.6, activities=activities, anonymous_share=anonymous_share
    ).read()
    vt.VisitModel().fit(log, engine="em", seed=0, progress=False)
    return estimate_fit_memory(len(log.visits), (log.owners < 0).sum(), activities)


def _measure_resources(name: str, function: Callable[..., float], *arguments: Any) -> None:
    started = time.process_time()
    estimate = function(*arguments)
    peak = get_peak_memory()
    print(
        f"{name}: {time.process_time() - started:.1f} CPU s, {peak / 1e9:.2f} GB, "
        f"estimate / peak {estimate / peak:.2f}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=4_000_000)
    parser.add_argument("--fits", action="store_true", help="measure fits, and not reading")
    options = parser.parse_args()
    if options.fits:
        for case in FITS:
            run_in_subprocess(_measure_resources, f"em {case}", fit_simulated_log, *case)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            run_in_subprocess(write_tables, Path(scratch), options.rows)
            for path in sorted(Path(scratch).iterdir()):
                run_in_subprocess(_measure_resources, path.name, read_file, path)
