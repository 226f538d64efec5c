"""Coverage of the visit model's intervals, and calibration of its owners, on simulated logs.

python -m benchmarks.recovery study --seeds 101 102 103
"""

import argparse
import time
from typing import Any

import numpy as np
import pandas as pd

import visitant as vt

STUDY_MODEL = {"activity_effects": ["email"]}
SETTINGS: dict[str, dict[str, Any]] = {
    "study": {},
    "hardest": {"anonymity_sd": 2.5, "anonymity_correlation": 0.9},
}
BINS = [0, 0.01, 0.02, 0.05, 0.1, 0.2, 0.4, 0.7, 1]


def run_replication(
    setting: str, seed: int, anonymous: str, **options: Any
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """One simulated log's population estimates and assignments, each beside the truth."""
    simulated = vt.simulate_visits(**SETTINGS[setting], seed=seed)
    started = time.process_time()
    fit = vt.VisitModel(**STUDY_MODEL, anonymous=anonymous).fit(
        simulated.read(), seed=seed, **options
    )
    population = fit.population().assign(truth=simulated.population)
    owners = fit.assignments(top=32)
    owners["right"] = owners["customer"].to_numpy() == simulated.owners[owners["visit"]].to_numpy()
    print(f"seed {seed}, {time.process_time() - started:.0f} CPU s:", fit.verdict, flush=True)
    return population.dropna(subset="truth"), owners.assign(seed=seed)


def print_summary(population: pd.DataFrame, owners: pd.DataFrame) -> None:
    """Coverage by kind of parameter, and calibration by claimed probability."""
    population["covered"] = population["truth"].between(population["lower"], population["upper"])
    kind = population.index.str.replace(r",?a\d+", "", regex=True)
    summary = population.groupby(kind).agg(
        n=("covered", "size"),
        covered=("covered", "mean"),
        truth=("truth", "mean"),
        estimate=("mean", "mean"),
        median_ess=("ess", "median"),
        least_ess=("ess", "min"),
    )
    print(summary.round(3).to_string(), f"\nAll: {population['covered'].mean():.3f} covered\n")

    known = owners[owners["kind"] == "known"]
    calibration = known.groupby(pd.cut(known["probability"], BINS), observed=True)
    print(
        calibration.agg(
            n=("right", "size"), claimed=("probability", "mean"), right=("right", "mean")
        ).round(4)
    )
    first = known[known["rank"] == 1]
    claimed, right = first[["probability", "right"]].mean()
    print(f"First choice: claimed {claimed:.3f}, right {right:.3f}")
    owner = np.dot(known["probability"], known["right"]) / len(first)
    print(f"True owner's mean probability, counting 0 beyond the top 32: {owner:.3f}")
    outsiders = owners[owners["kind"] == "outsider"].groupby("seed")["probability"].mean()
    print(f"Outsiders' share: mean {outsiders.mean():.4f}, most {outsiders.max():.4f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("setting", choices=SETTINGS)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(101, 105))
    parser.add_argument("--anonymous", choices=["model", "joint"], default="model")
    parser.add_argument("--chains", type=int, default=4)
    parser.add_argument("--sweeps", type=int, help="for each chain; by default, until convergence")
    arguments = parser.parse_args()
    runs = [
        run_replication(
            arguments.setting,
            seed,
            arguments.anonymous,
            chains=arguments.chains,
            sweeps=arguments.sweeps,
        )
        for seed in arguments.seeds
    ]
    print_summary(*(pd.concat(tables) for tables in zip(*runs, strict=True)))
