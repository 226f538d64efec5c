"""The Cox engine beside the fastest peer, `survival` on PyPI (Rust), in CPU seconds.

    python -m benchmarks.survival fit 1300000      whole fits from a frame, checks included
    python -m benchmarks.survival large 13000000   one fit per implementation, each in a new process
    python -m benchmarks.survival predict          survival curves along users' paths
    python -m benchmarks.survival report           a raw CSV log to report.html
    python -m benchmarks.survival recover 100      coverage and false alarms over simulated logs
    python -m benchmarks.survival sampled          non-converters sampled 1 in 250

Set OMP_NUM_THREADS=1 and OPENBLAS_NUM_THREADS=1, and install the `bench` extra.
"""

import resource
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import visitant as vt
from benchmarks.processes import get_peak_memory, measure_cpu_time, run_in_subprocess

TERMS = "text + click + log_size + previous_clicks + recency"


def simulate_intervals(row_count: int, event_count: int, continuous: bool = False) -> pd.DataFrame:
    """12 touches per user, a rare click with coefficient 4.25, and about `event_count` events."""
    rng, shape = np.random.default_rng(0), (row_count // 12, 12)
    stop = rng.exponential(2.5, shape).cumsum(axis=1) + 1e-3 * np.arange(1, 13)
    start = np.pad(stop[:, :-1], ((0, 0), (1, 0)))
    click = rng.random(shape) < 0.003
    columns = {
        "text": rng.standard_normal(shape) if continuous else rng.random(shape) < 0.2,
        "click": click,
        "log_size": rng.normal(0, 0.6, shape) if continuous else rng.choice([-0.7, 0, 0.7], shape),
        "previous_clicks": click.cumsum(axis=1) - click,
        "recency": -start if continuous else -np.floor(start),
    }
    rate = np.exp(
        sum(b * x for b, x in zip((0.53, 4.25, 0.33, 0.35, 0.013), columns.values(), strict=True))
    )
    delay = rng.exponential((rate * (stop - start)).sum() / event_count / rate)
    event = delay < stop - start
    is_at_risk = event.cumsum(axis=1) - event == 0
    stop = np.where(event, start + delay + 1e-4, stop)
    frame = {
        "user": np.nonzero(is_at_risk)[0],
        "start": start[is_at_risk],
        "stop": stop[is_at_risk],
    }
    frame |= {"event": event[is_at_risk].astype(int)}
    return pd.DataFrame(frame | {name: x[is_at_risk].astype(float) for name, x in columns.items()})


def fit_with_visitant(frame: pd.DataFrame, cluster: str | None = None) -> tuple[Any, Any]:
    fit = vt.survival.cox(frame, TERMS, cluster=cluster)
    return fit, fit.coef.to_numpy()


def fit_with_peer(frame: pd.DataFrame, cluster: str | None = None) -> tuple[Any, Any]:
    import survival

    formula = f"Surv(start, stop, event) ~ {TERMS}" + (f" + cluster({cluster})" if cluster else "")
    # The peer's search for near ties is disabled; visitant's is not.
    fit = survival.coxph(formula, frame, ties="efron", timefix=False)
    return fit, np.asarray(survival.coef(fit), float)


IMPLEMENTATIONS = {"visitant": fit_with_visitant, "peer": fit_with_peer}


def time_fits(row_count: int = 1_300_000) -> None:
    for implementation in (fit_with_visitant, fit_with_peer):
        implementation(simulate_intervals(20_000, 200), "user")
    frame = simulate_intervals(row_count, 550)
    cases = {
        "550 events": (frame, None),
        "clustered": (frame, "user"),
        "continuous, 7,300 events": (simulate_intervals(row_count, 7300, continuous=True), None),
        "shuffled and clustered": (frame.sample(frac=1, random_state=0), "user"),
    }
    for name, arguments in cases.items():
        ((_, a), seconds), ((_, b), peer_seconds) = (
            measure_cpu_time(run, *arguments, repeats=2)
            for run in (fit_with_visitant, fit_with_peer)
        )
        print(
            f"{name}: {seconds:.2f} s against {peer_seconds:.2f} s, "
            f"{peer_seconds / seconds:.1f} times; coefficients differ by {np.abs(a - b).max():.0e}"
        )


def time_large_fit(row_count: int = 13_000_000) -> None:
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "rows.npz"
        np.savez(path, **simulate_intervals(row_count, row_count * 550 // 1_300_000))
        for implementation in IMPLEMENTATIONS:
            run_in_subprocess(time_implementation, implementation, path)


def time_implementation(implementation: str, path: Path) -> None:
    run = IMPLEMENTATIONS[implementation]
    run(simulate_intervals(20_000, 200))
    frame = pd.DataFrame(dict(np.load(path)), copy=False)
    (_, coef), seconds = measure_cpu_time(run, frame)
    peak = get_peak_memory() / 1e9
    print(
        f"{implementation}: {seconds:.1f} s, peak {peak:.2f} GB with the frame; click {coef[1]:.6f}"
    )


def time_predictions(peer_user_count: int = 200) -> None:
    import survival

    frame = simulate_intervals(1_300_000, 550)
    visitant_fit, peer_fit, user_count = (
        fit_with_visitant(frame)[0],
        fit_with_peer(frame)[0],
        frame["user"].nunique(),
    )
    times, subset = visitant_fit.baseline()["time"], frame[frame["user"] < peer_user_count]
    visitant_fit.predict(subset, times)
    only_events = {"se_fit": False, "censor": False}  # or it returns a point for every row's stop
    curves, peer_seconds = measure_cpu_time(
        lambda: survival.survfit(peer_fit, newdata=subset, id="user", **only_events)
    )
    predictions, curve_seconds = measure_cpu_time(visitant_fit.predict, frame, times, repeats=2)
    scalar_seconds = measure_cpu_time(visitant_fit.predict, frame, repeats=2)[1]
    difference = abs(1 - np.ravel(curves.surv)[-1] - predictions.iloc[peer_user_count - 1, -1])
    peer_rate = peer_user_count / peer_seconds
    print(f"peer: {peer_rate:,.0f} users a second; the last curve differs by {difference:.0e}")
    for name, seconds in (
        (f"curves at {len(times)} times", curve_seconds),
        ("one probability", scalar_seconds),
    ):
        rate = user_count / seconds
        print(f"{name}: {rate:,.0f} users a second, {rate / peer_rate:,.0f} times")


def time_report(user_count: int = 108_000) -> None:
    with tempfile.TemporaryDirectory() as directory:
        events = vt.simulate_ads(user_count, conversions_per_user=0.0055, seed=0).events
        events.to_csv(f"{directory}/ads.csv", index=False)
        command = [
            sys.executable,
            "-m",
            "visitant",
            "survival",
            f"{directory}/ads.csv",
            "--out",
            directory,
        ]
        subprocess.run(command, check=True, capture_output=True)
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(f"{len(events):,} rows of CSV to the report: {usage.ru_utime + usage.ru_stime:.1f} s")


def measure_coverage(log_count: int = 100) -> None:
    covered, estimates, rejections, totals = [], [], [], []
    for seed in range(log_count):
        simulated = vt.simulate_ads(seed=seed)
        hazard = vt.survival.fit_conversions(simulated.read())
        table, check = hazard.summary(), hazard.check(seed=seed)
        covered.append(simulated.effects[table.index].between(table["lower"], table["upper"]))
        estimates.append(table["coef"])
        tests = {"calibration": check.calibration.p, "eq. 4.38": check.hosmer_lemeshow.p}
        tests["proportional hazards"] = hazard.proportional_hazards().loc["GLOBAL", "p"]
        rejections.append(pd.Series(tests) < 0.05)
        totals.append(check.hosmer_lemeshow.table[["observed", "expected"]].sum())
    truth, mean = simulated.effects[table.index], np.mean(estimates, axis=0)
    print(pd.DataFrame({"truth": truth, "mean": mean, "covered": np.mean(covered, axis=0)}))
    print("A true model rejected at 5%:", pd.DataFrame(rejections).mean().to_dict())
    print("With no more ads:", pd.DataFrame(totals).mean().round().to_dict())


def compare_sampled_fit(user_count: int = 1_000_000) -> None:
    options: dict[str, Any] = {"touches_per_user": 6, "conversions_per_user": 0.007, "seed": 0}
    ads = vt.simulate_ads(user_count, **options).read()
    full = vt.survival.fit_conversions(ads)
    subset = vt.simulate_ads(user_count, keep_one_in=250, **options).read(end=ads.end)
    weighted = vt.survival.fit_conversions(subset)
    probabilities = pd.DataFrame({"whole": full.predict(), "sampled": weighted.predict(ads)})
    deciles = probabilities.groupby(pd.qcut(probabilities["whole"], 10, labels=False)).mean()
    print(f"{len(subset.users):,} users kept; means {probabilities.mean().round(5).to_dict()}")
    print("Ratio by decile:", (deciles["sampled"] / deciles["whole"]).round(2).tolist())
    print(pd.DataFrame({"whole": full.coef, "sampled": weighted.coef, "se": weighted.se}))


if __name__ == "__main__":
    benchmarks = {
        "fit": time_fits,
        "large": time_large_fit,
        "predict": time_predictions,
        "report": time_report,
        "recover": measure_coverage,
        "sampled": compare_sampled_fit,
    }
    benchmarks[sys.argv[1]](
        *(int(argument) if argument.isdigit() else argument for argument in sys.argv[2:])
    )
