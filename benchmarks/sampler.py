"""Effective draws a second at study size: `gibbs` against two NUTS samplers, in one run.

    python -m benchmarks.sampler [--draws 100] [--depth 8]
    python -m benchmarks.sampler --default-model   # `gibbs` alone, without the joint owners

The measure is the bulk ESS of the worst population mean over CPU seconds, with compilation and
warm-up included. `gibbs` runs with its defaults until the means converge. NUTS gets the declared
model: non-centred, with the owners summed out, in 32 bits, which doubles its speed, and in one
chain, which spares it a second warm-up. All go without the calendar, which 32 bits could not hold.
"""

import argparse
import sys
import time
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd
from arviz_stats.base import array_stats
from jax.flatten_util import ravel_pytree

import visitant as vt
from visitant.inference.convergence import MEAN_LIMITS, MEAN_VARIABLES, is_of_kind

MODEL = vt.VisitModel(
    activity_effects=["email"], calendar=False, roster=True, outsiders=False, anonymous="joint"
)

type EffectiveSizes = tuple[Any, Any]  # the ESS of the population's means, and of its spreads


class FlatModel(NamedTuple):
    """The declared model on one vector."""

    start: Any
    log_density: Callable[[Any], Any]
    report: Callable[[Any], Any]  # the means and the spreads

    @classmethod
    def from_log(cls, log: vt.VisitLog) -> "FlatModel":
        from pymc.sampling.jax import get_jaxified_graph, get_jaxified_logp

        declared = MODEL.build(log, sum_owners=True)
        logp, point = get_jaxified_logp(declared), declared.initial_point()
        reported = declared.replace_rvs_by_values([declared["population_mean"], declared["sd"]])
        report = get_jaxified_graph(declared.value_vars, reported)
        with jax.enable_x64(False):
            start, split = ravel_pytree([np.float32(point[x.name]) for x in declared.value_vars])
        return cls(start, lambda x: logp(split(x)), lambda x: report(*split(x)))

    def compute_ess(self, draws: Any) -> EffectiveSizes:
        with jax.enable_x64(False):
            reported = jax.vmap(self.report)(np.float32(draws))
        means, spreads = (array_stats.ess(np.asarray(x, float)[None], 0, 1) for x in reported)
        return means, spreads


def run_gibbs(log: vt.VisitLog, seed: int, model: vt.VisitModel = MODEL) -> EffectiveSizes:
    return report_ess(model.fit(log, seed=seed, until=MEAN_VARIABLES))


def report_ess(fit: vt.VisitFit) -> EffectiveSizes:
    print(fit.verdict, fit.record.run_statistics)
    table = fit.population()
    means, spreads = (table[is_of_kind(table.index, kinds)] for kinds in (MEAN_VARIABLES, ("sd",)))
    r_hat, ess = MEAN_LIMITS
    unconverged = means[(means["r_hat"] > r_hat) | (means["ess"] < ess)]
    print(
        f"{len(unconverged)} of {len(means)} means fall short",
        unconverged.round(3).to_string(),
        sep="\n",
    )
    return means["ess"], spreads["ess"]


def run_numpyro_nuts(log: vt.VisitLog, seed: int, draws: int, depth: int) -> EffectiveSizes:
    from numpyro.infer import MCMC, NUTS

    flat = FlatModel.from_log(log)
    with jax.enable_x64(False):
        kernel = NUTS(potential_fn=lambda x: -flat.log_density(x), max_tree_depth=depth)
        chain = MCMC(kernel, num_warmup=draws, num_samples=draws, progress_bar=False)
        chain.run(jax.random.key(seed), init_params=flat.start, extra_fields=["num_steps"])
    print(f"NumPyro took {np.mean(chain.get_extra_fields()['num_steps']):.0f} steps a draw")
    return flat.compute_ess(chain.get_samples())


def run_nutpie_nuts(log: vt.VisitLog, seed: int, draws: int, depth: int) -> EffectiveSizes:
    import nutpie
    from nutpie.compiled_pyfunc import from_pyfunc

    flat = FlatModel.from_log(log)
    value_and_gradient, size = jax.jit(jax.value_and_grad(flat.log_density)), len(flat.start)

    def compute_log_density(point: Any) -> tuple[float, Any]:
        with jax.enable_x64(False):
            value, gradient = value_and_gradient(np.float32(point))
        return float(value), np.asarray(gradient, float)

    model = from_pyfunc(
        size,
        lambda: compute_log_density,
        lambda *seeds: lambda point: {"point": point},
        [np.dtype(float)],
        [(size,)],
        ["point"],
        make_initial_point_fn=lambda seed: np.random.default_rng(0).normal(flat.start, 0.01),
    )
    options = {"chains": 1, "seed": seed, "maxdepth": depth, "progress_bar": False}
    trace = nutpie.sample(model, draws=draws, tune=draws, **options)
    print(f"nutpie took {float(trace['sample_stats']['n_steps'].mean()):.0f} steps a draw")
    return flat.compute_ess(trace["posterior"]["point"].to_numpy()[0])


def measure_ess_rate(sampler: Callable[..., EffectiveSizes], *arguments: Any) -> dict[str, float]:
    """Effective draws a CPU second."""
    started, wall = time.process_time(), time.monotonic()
    with warnings.catch_warnings(action="ignore"):
        means, spreads = sampler(*arguments)
    seconds, wall = time.process_time() - started, time.monotonic() - wall
    row = {
        "worst mean": min(means),
        "median mean": np.median(means),
        "worst sd": min(spreads),
        "median sd": np.median(spreads),
    }
    sizes = ", ".join(f"{name} {ess:.1f}" for name, ess in row.items())
    print(f"{seconds:.0f} CPU s, {wall:.0f} s on the clock; ESS: {sizes}\n", flush=True)
    return {name: ess / seconds for name, ess in row.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=201)
    parser.add_argument("--draws", type=int, default=100, help="of NUTS, after as many of warm-up")
    parser.add_argument("--depth", type=int, default=8, help="of NUTS' trees")
    parser.add_argument("--default-model", action="store_true")
    parsed = parser.parse_args()
    task = (vt.simulate_visits(seed=parsed.seed).read(), parsed.seed)
    if parsed.default_model:
        measure_ess_rate(run_gibbs, *task, replace(MODEL, anonymous="model"))
        sys.exit()
    table = pd.DataFrame(
        {
            "gibbs": measure_ess_rate(run_gibbs, *task),
            "NumPyro": measure_ess_rate(run_numpyro_nuts, *task, parsed.draws, parsed.depth),
            "nutpie": measure_ess_rate(run_nutpie_nuts, *task, parsed.draws, parsed.depth),
        }
    )
    table["ratio"] = table["gibbs"] / table[["NumPyro", "nutpie"]].max(axis=1)
    print("Effective draws a CPU second", table.round(4), sep="\n")
