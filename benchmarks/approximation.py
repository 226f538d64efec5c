"""The default fit against the truth, and the `em` engine against a long `gibbs` run.

    python -m benchmarks.approximation coverage [--replications 9]
    python -m benchmarks.approximation agreement [--case case1] [--sweeps 6000]

The logs are those of Novak's four cases. For agreement, both engines fit the observed-owner visits.
"""

import argparse
import time
from typing import Any

import pandas as pd

import visitant as vt
from visitant.inference.convergence import summarise_draws
from visitant.inference.engine import FitOptions
from visitant.inference.labelling import label_draws
from visitant.inference.registry import get_engine
from visitant.models.design import build_design, drop_arrival_effects, drop_latent_visits
from visitant.simulation.visits import SimulatedVisits
from visitant.studies.novak.design import CASES, KINDS, SHOP

MODEL = vt.VisitModel(activity_effects=["email"], roster=True)
VARIABLES = ("log_rate", "activity", "activity_lift", "sd", "activity_correlation")
ACTIVITY_CORRELATION = 0.2


def simulate_case(case: str, seed: int) -> SimulatedVisits:
    """Anonymity is correlated with a lift, a response or a taste, in turn by `seed`."""
    keywords = SHOP | CASES[case]._asdict() | {"activity_correlation": ACTIVITY_CORRELATION}
    return vt.simulate_visits(**keywords, correlated_with=list(KINDS.values())[seed % 3], seed=seed)


def describe_rows(table: pd.DataFrame) -> pd.DataFrame:
    """Add each row's kind of parameter and its posterior sd."""
    kind = table.index.str.replace(r"\[(email,|a\d+,)?a\d+\]", "", regex=True)
    return table.assign(kind=kind, sd=(table["upper"] - table["lower"]) / 3.92)


def fit_default(case: str, seed: int) -> pd.DataFrame:
    """The rows of a whole default fit that have a true value."""
    simulated = simulate_case(case, seed)
    fit = MODEL.fit(simulated.read(), seed=seed, progress=False)
    print(f"{case}, seed {seed}: {fit.verdict}", flush=True)
    table = describe_rows(fit.population()).assign(truth=simulated.population, case=case)
    return table.dropna(subset="truth")


def fit_engine(case: str, seed: int, engine: str, **options: Any) -> pd.DataFrame:
    """The rows that an engine fits in the default model."""
    design = build_design(simulate_case(case, seed).read(), MODEL)
    design, started = drop_arrival_effects(drop_latent_visits(design)), time.process_time()
    estimates, status = get_engine(engine).fit(design, FitOptions(seed=seed, **options))
    print(f"{engine}, {time.process_time() - started:.0f} CPU s: {status}", flush=True)
    return describe_rows(summarise_draws(label_draws(estimates.draws, design), VARIABLES))


def measure_coverage(arguments: argparse.Namespace) -> pd.DataFrame:
    """By kind of parameter: the share of 95% intervals that hold the truth, and the mean error."""
    table = pd.concat(
        fit_default(case, 1000 * (1 + index) + replication)
        for replication in range(arguments.replications)
        for index, case in enumerate(CASES)
    )
    table["covered"] = table["truth"].between(table["lower"], table["upper"])
    coverage = table.pivot_table("covered", "kind", "case", margins=True)
    error = ((table["mean"] - table["truth"]) / table["sd"]).groupby(table["kind"]).mean()
    return coverage.assign(**{"mean error in sds": error})


def measure_agreement(arguments: argparse.Namespace) -> pd.DataFrame:
    """By kind: the means' differences in posterior sds, and the ratio of the intervals' widths."""
    approximate = fit_engine(arguments.case, 100, "em")
    exact = fit_engine(arguments.case, 100, "gibbs", chains=1, sweeps=arguments.sweeps)
    difference = (approximate["mean"] - exact["mean"]) / exact["sd"]
    columns = {
        "mean difference": difference,
        "mean absolute difference": difference.abs(),
        "within 0.3 sd": difference.abs() < 0.3,
        "width ratio": approximate["sd"] / exact["sd"],
        "gibbs ESS": exact["ess"],
    }
    return pd.DataFrame(columns).groupby(exact["kind"]).mean()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    studies = {"coverage": measure_coverage, "agreement": measure_agreement}
    parser.add_argument("study", choices=studies)
    parser.add_argument("--replications", type=int, default=9, help="of each case")
    parser.add_argument("--case", choices=CASES, default="case1")
    parser.add_argument("--sweeps", type=int, default=6000)
    arguments = parser.parse_args()
    print(studies[arguments.study](arguments).round(3).to_string())
