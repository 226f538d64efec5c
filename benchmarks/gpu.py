"""Fits at retail size on a machine with a GPU, and whether the GPU's posterior is the CPU's.

python -m benchmarks.gpu [default] [gibbs] [agreement]        # needs the `gpu` extra and a GPU
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import jax

import visitant as vt
from benchmarks.sweeps import RETAIL
from tests.support.monte_carlo_error import compute_z_scores

MAX_SWEEPS = 20_000


def save_small_fit(seed: int, path: str) -> None:
    """Fit the joint model, which runs every kernel."""
    log = vt.simulate_visits(150, activities=10, seed=203).read()
    vt.VisitModel(anonymous="joint").fit(log, seed=seed, sweeps=2000).save(path)


def measure_agreement() -> None:
    with tempfile.TemporaryDirectory() as directory:
        cpu_path, gpu_path = (str(Path(directory, name)) for name in ("cpu.nc", "gpu.nc"))
        program = f"from benchmarks.gpu import save_small_fit; save_small_fit(1, {cpu_path!r})"
        cpu_environment = os.environ | {"JAX_PLATFORMS": "cpu"}
        with subprocess.Popen([sys.executable, "-c", program], env=cpu_environment):
            save_small_fit(2, gpu_path)
        z_scores = compute_z_scores(vt.load(cpu_path), vt.load(gpu_path))
    print(f"CPU against {jax.devices()[0].device_kind}, in Monte Carlo errors:")
    print(z_scores.describe().round(2).to_string())


def time_retail_fit(**options: Any) -> None:
    log = vt.simulate_visits(**RETAIL, seed=202).read()
    for run in ("with compiling", "compiled"):
        started = time.monotonic()
        fit = vt.VisitModel().fit(log, seed=0, **options)
        seconds, statistics = time.monotonic() - started, fit.record.run_statistics
        print(f"{fit.record.engine}, {run}: {seconds:.0f} s.", fit.verdict, statistics, flush=True)


STUDIES = {
    "default": time_retail_fit,
    "gibbs": lambda: time_retail_fit(max_sweeps=MAX_SWEEPS),
    "agreement": measure_agreement,
}

if __name__ == "__main__":
    if jax.default_backend() == "cpu":
        print("JAX finds no GPU.")
    else:
        for name in sys.argv[1:] or STUDIES:
            STUDIES[name]()
