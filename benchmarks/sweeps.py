"""The CPU time of one `gibbs` sweep on the joint model, in total and by kernel.

python -m benchmarks.sweeps [--retail]
"""

import argparse
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import pandas as pd

import visitant as vt
from visitant.inference.engine import FitOptions
from visitant.inference.gibbs import sweep
from visitant.inference.gibbs.kernels import owners, unidentified
from visitant.inference.gibbs.random_keys import wrap_key
from visitant.inference.gibbs.sampler import GibbsSampler
from visitant.models.design import build_design, drop_latent_visits
from visitant.numerics.precision import enable_full_precision

# The kernels of a sweep, by the module in which `run_sweep` looks them up.
KERNELS = {
    sweep: (
        "update_utilities",
        "update_noise",
        "update_calendar",
        "update_hierarchy",
        "update_arrivals",
    ),
    owners: ("draw_owners", "commit_owners"),
    unidentified: ("update_outsider_rates", "redraw_augmented", "redraw_inclusion"),
}
RETAIL: dict[str, Any] = {
    "customers": 24_000,
    "visits_per_customer": 6.625,
    "activities": 21,
    "activity_range": (0.01, 0.33),
    "activity_lift": None,
    "anonymous_share": 0.1,
    "weeks": 104,
    "emailed_share": 0.1,
}


def build_warm_sampler(model: vt.VisitModel, log: vt.VisitLog) -> GibbsSampler:
    """One chain of the model's sampler, briefly warmed up."""
    design = build_design(log, model)
    design = drop_latent_visits(design) if model.anonymous == "model" else design
    sampler = GibbsSampler(design, FitOptions(seed=0, chains=1), lambda _: None)
    sampler.run_warmup(10)
    return sampler


def time_sweep(sampler: GibbsSampler, sweeps: int = 20) -> float:
    """CPU seconds of a whole sweep, with its share of the recording."""
    started = time.process_time()
    sampler.run_sweeps(sampler.sweeps + sweeps)
    return (time.process_time() - started) / sweeps


def profile_kernels(sampler: GibbsSampler) -> pd.Series:
    """CPU seconds of each kernel, compiled alone."""
    chain, times = jax.tree.map(lambda x: x[0], sampler.batches[0]), {}

    def wrap_kernel(name: str, kernel: Callable[..., Any]) -> Callable[..., Any]:
        def run_kernel(*arguments: Any) -> Any:
            compiled = jax.jit(kernel)
            result = jax.block_until_ready(compiled(*arguments))
            started = time.process_time()
            for _ in range(5):
                jax.block_until_ready(compiled(*arguments))
            times[name] = (time.process_time() - started) / 5
            return result

        return run_kernel

    for module, names in KERNELS.items():
        for name in names:
            setattr(module, name, wrap_kernel(name, getattr(module, name)))
    task = (sampler.problem, sampler.proposal, chain.state, chain.tuning, np.zeros(()))
    sweep.run_sweep(wrap_key(chain.key_words), *task)
    return pd.Series(times)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--retail", action="store_true", help="159,000 visits, and not 6,000")
    retail = parser.parse_args().retail
    log = vt.simulate_visits(**(RETAIL if retail else {}), seed=201).read()
    sampler = build_warm_sampler(
        vt.VisitModel(anonymous="joint", activity_effects=[] if retail else ["email"]), log
    )
    print(f"A whole sweep: {1000 * time_sweep(sampler):.1f} ms")
    with enable_full_precision():
        print((1000 * profile_kernels(sampler)).round(1).to_string())
