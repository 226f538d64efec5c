"""CPU seconds of every command and public call, cold and warm, on small and large inputs.

    python -m benchmarks.calls [small] [large]

Cold starts from empty compilation caches. A cold call is the first in its process, and also pays
for imports that no call above it needed; a warm one is the second. Each command is a new process.
Python's own bytecode is kept throughout, as it is after any usual installation.
"""

import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import pandas as pd

import visitant as vt
from benchmarks.processes import run_in_subprocess

# Customers, with 15 visits each, and users of the ad log, with 12 touches each.
SIZES = {"small": (100, 2_000), "large": (2_000, 50_000)}
# Each line is run as written, in the directory that the commands filled.
CALLS = """
shop = vt.simulate_visits(customers, activities=10, seed=7)
vt.simulate_ads(users, seed=7)
joined = vt.simulate_shop(shop, seed=7)
log = vt.read_visits("visits.csv", customers="customers.csv", marketing="marketing.csv")
vt.explore(log)
vt.hold_out(log)
fit = vt.VisitModel().fit(log)
fit.forecast(), fit.uplift("email"), fit.customer_draws(log.customers.index[:5])
fit.save_report("report.html", overwrite=True)
fit.assignments(), fit.population(), fit.customers(), fit.n_customers()
fit.targets("email"), fit.explain(fit.assignments()["visit"][0]), fit.completed_logs()
fit.assign("visits.csv")
fit.save("saved.nc", overwrite=True), vt.load("saved.nc")
vt.evaluate(log)
vt.compare({"a": vt.VisitModel(), "b": vt.VisitModel(calendar=False)}, log)
vt.identify(joined.ads.read(), joined.visits.read())
ads = vt.read_ads("ads.csv")
hazard = vt.survival.fit_conversions(ads)
hazard.predict(), hazard.gain("video"), hazard.proportional_hazards()
hazard.check()
features = vt.clustering.history_features(ads)
vt.survival.cox(spells, "x", stop="stop", event="event")
vt.survival.kaplan_meier(spells, stop="stop", event="event")
vt.survival.hosmer_lemeshow(spells["x"], spells["event"])
direct = vt.emap.fit(ads)
vt.emap.attribute(ads, vt.emap.from_hazard(hazard)).compare()
vt.emap.rank(ads, ["brand", "balanced"])
vt.emap.score_curves(ads, "u0000001", direct)
vt.emap.attribute_paths(paths)
vt.clustering.cluster_converters(ads)
vt.clustering.cluster_customers(fit, 4)
groups = vt.clustering.pam(features, 8)
vt.clustering.silhouette(features, groups.labels)
vt.clustering.gower(features[:5000])
vt.clustering.hierarchical(features, 8)
vt.clustering.choose_k(features)
vt.clustering.gap_statistic(features)
vt.clustering.compare_methods(features, 8)
"""
# NUTS suits only tiny logs. NumPyro comes last, as it turns on 64 bits for the whole process.
SIZELESS_CALLS = """tiny = vt.simulate_visits(15, activities=3, seed=7).read()
vt.VisitModel().build(tiny)
vt.VisitModel().fit(tiny, engine="pymc", chains=1, warmup=100, sweeps=100)
vt.VisitModel().fit(tiny, engine="numpyro", chains=1, warmup=100, sweeps=100)
"""
COMMANDS = """
--help
simulate visits --customers {customers} --activities 10 --seed 7 --out .
simulate ads --users {users} --seed 7 --out .
check visits.csv
fit visits.csv {tables} --out {fresh}-fit
assign {fresh}-fit/fit.nc visits.csv
forecast {fresh}-fit/fit.nc
evaluate visits.csv {tables}
survival ads.csv
attribute ads.csv
cluster ads.csv
"""
SIZELESS_COMMANDS = "study chandler-hazard --quick --out {fresh}\ndemo"
TABLES = "--customers customers.csv --marketing marketing.csv"


def time_commands(size: str) -> dict[str, list[float]]:
    """Time each command twice, starting from empty caches."""
    (customers, users), seconds = SIZES[size], {}
    for line in (COMMANDS + SIZELESS_COMMANDS * (size == "small")).strip().splitlines():
        with tempfile.TemporaryDirectory() as cache:
            runs = []
            for run in ("cold", "warm"):
                arguments = line.format(customers=customers, users=users, tables=TABLES, fresh=run)
                before = resource.getrusage(resource.RUSAGE_CHILDREN)
                command = [sys.executable, "-m", "visitant", *arguments.split()]
                subprocess.run(
                    command,
                    env=os.environ | _build_cache_environment(cache),
                    check=True,
                    capture_output=True,
                )
                runs.append(sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - sum(before[:2]))
        seconds[f"visitant {line}"] = _print_timings(line, runs)
    return seconds


def time_calls(size: str) -> dict[str, list[float]]:
    """Time each call twice, in one process."""
    import numpy as np

    (customers, users), rng = SIZES[size], np.random.default_rng(0)
    stop, x, uniform = rng.random((3, 12 * users))
    steps = pd.DataFrame(rng.choice(list("abcdef"), (users, 4)))
    paths = {"path": steps[0].str.cat(steps.iloc[:, 1:], " > "), "conversions": 1}
    names: dict[str, Any] = {
        "vt": vt,
        "customers": customers,
        "users": users,
        "spells": pd.DataFrame({"stop": stop, "x": x, "event": uniform < x / 10}),
        "paths": pd.DataFrame(paths),
    }
    seconds = {}
    for line in (CALLS + SIZELESS_CALLS * (size == "small")).strip().splitlines():
        runs = []
        for _ in range(2):
            started = time.process_time()
            exec(line, names)
            runs.append(time.process_time() - started)
        seconds[line.split(" = ")[-1]] = _print_timings(line, runs)
    return seconds


def _build_cache_environment(directory: str) -> dict[str, str]:
    return {"NUMBA_CACHE_DIR": f"{directory}/numba", "XDG_CACHE_HOME": directory}


def _print_timings(line: str, runs: list[float]) -> list[float]:
    print(f"{runs[0]:7.2f} {runs[1]:7.2f}  {line}", file=sys.stderr, flush=True)
    return runs


if __name__ == "__main__":
    repository, tables = Path.cwd(), {}
    for name in ("PYTHONDONTWRITEBYTECODE", "JAX_COMPILATION_CACHE_DIR"):
        os.environ.pop(name, None)
    for size in sys.argv[1:] or SIZES:
        with tempfile.TemporaryDirectory() as directory:
            os.chdir(directory)
            os.environ.update(_build_cache_environment(directory), PYTHONPATH=str(repository))
            seconds = time_commands(size) | run_in_subprocess(time_calls, size)
            tables[size] = pd.DataFrame(seconds, ["cold", "warm"]).T
            os.chdir(repository)
    print(pd.concat(tables, axis=1).round(1).to_string())
