"""Attribution's accuracy against simulated truths, and its speed, in CPU seconds.

    python -m benchmarks.attribution accuracy 6     each rule's error, over 6 logs per process
    python -m benchmarks.attribution recover 100    coverage of the direct fit and of its credit
    python -m benchmarks.attribution join 5         45% anonymous, with fitted visit models
    python -m benchmarks.attribution scale          E-Map credit on 10M touches
    python -m benchmarks.attribution markov         1M paths, beside ChannelAttribution

Set OMP_NUM_THREADS=1 and OPENBLAS_NUM_THREADS=1, and install the `bench` extra.
"""

import contextlib
import io
import sys
import tempfile
import time
from typing import Any

import numpy as np
import pandas as pd

import visitant as vt
from benchmarks.processes import get_peak_memory, run_in_subprocess
from visitant.emap.models.rules import RULES
from visitant.simulation.ads import CHANNELS

# Equal weights and no baseline, as `linear` assumes.
EQUAL_EFFECTS = dict.fromkeys(["weight[flash]", "weight[text]", "weight[video]", "click"], 1.0)
EQUAL_EFFECTS |= dict.fromkeys(["size", "recency", "order", "baseline"], 0.0)
PROCESSES: dict[str, dict[str, Any]] = {
    "E-Map": {"process": "emap"},
    "E-Map, targeted": {"process": "emap", "targeting": 1.0},
    "saturating": {"process": "saturating"},
    "retargeting": {"process": "saturating", "targeting": 1.5, "effects": {"baseline": 5}},
    "all alike": {
        "process": "emap",
        "effects": EQUAL_EFFECTS,
        "search_only": 0,
        "search_and_display": 0,
    },
    "Cox": {"process": "cox"},
    "Cox, hours": {"process": "cox", "effects": {"recency": -3}},
}


def compute_share_error(credit: pd.Series, truth: pd.Series) -> float:
    """The percentage of the ads' credit that is in the wrong channel (total variation distance)."""
    shares = [
        conversions[list(CHANNELS)] / conversions[list(CHANNELS)].sum()
        for conversions in (credit, truth)
    ]
    return 50 * (shares[0] - shares[1]).abs().sum()


def compute_count_error(credit: pd.Series, truth: pd.Series) -> float:
    """The channels' absolute errors, as a percentage of the true conversions."""
    return 100 * (credit - truth)[list(CHANNELS)].abs().sum() / truth[list(CHANNELS)].sum()


def measure_accuracy(log_count: int = 6, user_count: int = 40_000) -> None:
    errors = []
    for name, options in PROCESSES.items():
        for seed in range(10, 10 + log_count):
            simulated = vt.simulate_ads(user_count, seed=seed, **options)
            ads = simulated.read()
            models = {
                "fitted": vt.emap.fit(ads),
                "from Cox": vt.emap.from_hazard(vt.survival.fit_conversions(ads)),
                "balanced": "balanced",
            } | {rule: rule for rule in RULES}
            for label, model in models.items():
                credit = (
                    vt.emap.attribute(ads, model)
                    .by()["conversions"]
                    .reindex(CHANNELS, fill_value=0)
                )
                for measure in (compute_share_error, compute_count_error):
                    errors.append(
                        (measure.__name__, name, label, measure(credit, simulated.incremental))
                    )
    for measure, rows in pd.DataFrame(
        errors, columns=["measure", "process", "model", "error"]
    ).groupby("measure"):
        table = rows.pivot_table("error", "model", "process", sort=False)
        print(measure, table.assign(mean=table.mean(axis=1)).round(1).to_string(), sep="\n")


def measure_coverage(log_count: int = 100) -> None:
    covered = []
    for seed in range(log_count):
        simulated = vt.simulate_ads(30_000, process="emap", seed=seed)
        ads, truth = simulated.read(), simulated.effects.copy()
        fit = vt.emap.fit(ads)
        truth["baseline"] *= truth["scale"]
        truth = truth.rename({"click": "click[text]"}).drop("weight[display]")
        truth = pd.concat([truth, simulated.incremental])
        credit = vt.emap.attribute(ads, fit).by().loc[list(CHANNELS)]
        table = pd.concat([fit.summary(), credit]).loc[truth.index]
        covered.append(truth.between(table["lower"], table["upper"]))
    print(pd.DataFrame(covered).mean().round(2).to_string())


def measure_identity_errors(
    log_count: int = 5, customer_count: int = 2000, engine: str = "em"
) -> None:
    """Errors are against the same model's credit had every conversion been identified."""
    cases: dict[str, dict[str, Any]] = {
        "by channel": {"channel_dependence": 6},
        "random": {},
        "Cox": {"process": "cox", "effects": {"click": 1.5}, "click_rate": 0.05},
    }
    for name, options in cases.items():
        results = []
        for seed in range(10, 10 + log_count):
            visits = vt.simulate_visits(
                customer_count, visits_per_customer=10, weeks=8, activity_lift=None, seed=seed
            )
            shop = vt.simulate_shop(visits, conversions_per_user=1.5, seed=seed, **options)
            model = vt.VisitModel(outsiders=False, roster=True)
            fit = model.fit(shop.visits.read(), engine=engine, seed=seed)
            results.append(_compute_identity_errors(shop, fit, name == "Cox", seed))
            print(
                name,
                {key: round(float(value), 2) for key, value in results[-1].items()},
                flush=True,
            )
        print(f"{name}, mean:", pd.DataFrame(results).mean().round(2).to_dict(), flush=True)


def _compute_identity_errors(shop: Any, fit: Any, cox: bool, seed: int) -> dict[str, float]:
    ads, complete, events = shop.ads.read(), shop.complete_ads.read(), shop.ads.events
    identity = vt.identify(ads, fit, draws=10, seed=seed)
    drawn = fit.completed_logs(1).set_index("visit")["customer"]
    naive = vt.read_ads(
        events.assign(user=events["user"].astype("str").fillna(events["visit"].map(drawn)))
    )
    if cox:
        fits = {
            "complete": (complete, None),
            "joined": (ads, identity),
            "visit model's owners": (naive, None),
            "dropped": (ads, None),
        }
        return {
            name: vt.survival.fit_conversions(log, identity=log_identity).coef["click"]
            for name, (log, log_identity) in fits.items()
        }
    credit, truth = (
        vt.emap.attribute(ads, identity=identity),
        vt.emap.attribute(complete).by()["conversions"],
    )
    table = credit.by()
    return {
        "joined": compute_count_error(table["conversions"], truth),
        "drop and scale": compute_count_error(table["drop_and_scale"], truth),
        "visit model's owners": compute_count_error(
            vt.emap.attribute(naive).by()["conversions"], truth
        ),
        "dependence found": "Anonymity depends" in " ".join(credit.notes),
    }


def time_large_log(touches: int = 10_000_000) -> None:
    with tempfile.TemporaryDirectory() as directory:
        events = vt.simulate_ads(touches // 12 + 15_000, process="emap", seed=0).events
        events.astype({"user": "str"}).to_parquet(path := f"{directory}/ads.parquet")
        del events
        run_in_subprocess(time_attribution, path)


def time_attribution(path: str) -> None:
    def print_timing(step: str) -> None:
        nonlocal start_time
        peak = get_peak_memory() / 1e9
        print(f"{step}: {time.process_time() - start_time:.1f} s; peak so far {peak:.2f} GB")
        start_time = time.process_time()

    attribute, read_ads = vt.emap.attribute, vt.read_ads
    start_time = time.process_time()
    ads = read_ads(path)
    print_timing(f"reading {len(ads.touches):,} touches and {len(ads.conversions):,} conversions")
    attribute(ads, "balanced").by("channel")
    print_timing("a preset's credit by channel, with intervals")
    credit = attribute(ads)
    credit.by("channel")
    print_timing("the direct fit and its credit, with intervals")
    credit.compare()
    print_timing("that and all seven baseline rules")


def time_markov(paths: int = 1_000_000) -> None:
    with contextlib.redirect_stdout(io.StringIO()):
        from ChannelAttribution import markov_model

    rng = np.random.default_rng(0)
    names = np.array([f"channel{n}" for n in range(10)], object)
    length = rng.geometric(0.25, paths)
    steps = names[rng.choice(10, length.sum(), p=np.arange(1, 11) / 55)]
    converts = (rng.random(paths) < 0.05).astype(int)
    table = pd.DataFrame({"path": [" > ".join(p) for p in np.split(steps, length.cumsum()[:-1])]})
    table = table.assign(conversions=converts, nulls=1 - converts)
    vt.emap.attribute_paths(table[:100])
    for order in (1, 2, 3):
        start_time = time.process_time()
        credit = vt.emap.attribute_paths(table, vt.emap.Rule("markov", order=order))
        split_time = time.process_time()
        with contextlib.redirect_stdout(io.StringIO()):
            peer_credit = markov_model(
                table, "path", "conversions", var_null="nulls", order=order, flg_pro=False
            )
        seconds, peer_seconds = split_time - start_time, time.process_time() - split_time
        ratio = (
            peer_credit.set_index("channel_name")["total_conversions"]
            / credit.set_index("channel")["conversions"]
        )
        print(
            f"order {order}: {seconds:.2f} s against {peer_seconds:.2f} s, "
            f"{peer_seconds / seconds:.1f} times; its largest error is {abs(ratio - 1).max():.1%}"
        )


if __name__ == "__main__":
    benchmarks = {
        "accuracy": measure_accuracy,
        "recover": measure_coverage,
        "join": measure_identity_errors,
        "scale": time_large_log,
        "markov": time_markov,
    }
    benchmarks[sys.argv[1]](
        *(int(argument) if argument.isdigit() else argument for argument in sys.argv[2:])
    )
