"""`gibbs` on the joint model at retail size: effective draws, memory, and a sweep beside bayesm.

    python -m benchmarks.retail [--anonymous 0.1] [--sweeps 500] [--chains 4]

Without --sweeps the fit runs until the means converge or its budget ends. bayesm's `rmvpGibbs` is
a multivariate probit with no hierarchy and no assignment; it runs if Rscript has the package.
"""

import argparse
import shutil
import subprocess

import visitant as vt
from benchmarks.processes import get_peak_memory
from benchmarks.sampler import measure_ess_rate, report_ess
from benchmarks.sweeps import RETAIL, build_warm_sampler, time_sweep
from visitant.inference.convergence import MEAN_VARIABLES

MODEL = vt.VisitModel(anonymous="joint")
# The difference between a longer and a shorter run excludes the setup time.
BAYESM = """
library(bayesm); size <- as.integer(commandArgs(TRUE)); n <- size[1]; p <- size[2]
shares <- exp(seq(log(0.33), log(0.01), length.out = p))
data <- list(p = p, y = rbinom(n * p, 1, shares), X = diag(p)[rep(1:p, n), ])
seconds <- function(sweeps) sum(system.time(capture.output(
    invisible(rmvpGibbs(data, Mcmc = list(R = sweeps, nprint = 0)))))[1:2])
cat((seconds(7) - seconds(2)) / 5)
"""


def time_bayesm_sweep(visits: int, activities: int) -> float | None:
    """CPU seconds a sweep, or None without R and bayesm."""
    if not shutil.which("Rscript"):
        return None
    command = ["Rscript", "-", str(visits), str(activities)]
    run = subprocess.run(command, input=BAYESM, capture_output=True, text=True)
    return None if run.returncode else float(run.stdout)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--anonymous", type=float, default=0.1)
    parser.add_argument("--chains", type=int, default=4)
    parser.add_argument("--warmup", type=int)
    parser.add_argument("--sweeps", type=int)
    arguments = parser.parse_args()
    log = vt.simulate_visits(**RETAIL | {"anonymous_share": arguments.anonymous}, seed=202).read()
    options = {name: getattr(arguments, name) for name in ("chains", "warmup", "sweeps")}
    options["until"] = (
        () if arguments.sweeps else [kind for kind in MEAN_VARIABLES if kind != "activity_lift"]
    )
    rates = measure_ess_rate(lambda: report_ess(MODEL.fit(log, seed=0, **options)))
    print("Effective draws a CPU second:", {name: round(float(x), 4) for name, x in rates.items()})
    print(f"Peak memory: {get_peak_memory() / 1e9:.1f} GB")

    sweep_seconds = time_sweep(build_warm_sampler(MODEL, log))
    print(f"A sweep: {sweep_seconds:.3f} CPU s")
    if peer_seconds := time_bayesm_sweep(*log.activities.shape):
        print(f"bayesm: {peer_seconds:.2f} CPU s, {peer_seconds / sweep_seconds:.1f} times as long")
    else:
        print("bayesm is not installed.")
