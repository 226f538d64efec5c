"""Clustering beside SciPy with kmedoids, in CPU seconds on one thread.

    python -m benchmarks.clustering [pam] [gap] [million] [default-k]

Needs the ``bench`` extra. With no argument it runs all four.
"""

import os

os.environ.update(OPENBLAS_NUM_THREADS="1", OMP_NUM_THREADS="1")

import sys
from collections.abc import Callable
from typing import Any

import kmedoids
import numpy as np
import pandas as pd
from scipy.spatial.distance import cdist, pdist

import visitant as vt
from benchmarks.processes import get_peak_memory, measure_cpu_time, run_in_subprocess
from visitant.clustering.converters.features import FLAG_COLUMNS

K, MAX_K, REFERENCE_COUNT = 8, 15, 20


def simulate_hotel_features(user_count: int, has_duplicates: bool = True) -> pd.DataFrame:
    """Histories shaped like table 6.1; without `has_duplicates`, noise makes every row distinct."""
    rng = np.random.default_rng(user_count)
    segment = rng.choice(3, user_count, p=[0.72, 0.17, 0.11])
    views = np.ceil(rng.lognormal(1.3, 2.1, user_count)).clip(max=3_000).astype(int) * (
        segment != 1
    )
    searches = rng.geometric(0.53, user_count) * (segment > 0)
    text, display = rng.binomial(views, 0.002), rng.binomial(views, 0.0015)
    clicks = rng.poisson(rng.gamma(0.08, 1.4, user_count)) * (segment != 1)
    counts = pd.DataFrame(
        {
            "touches": views + searches + clicks,
            "text": text + searches,
            "display": display,
            "flash": (views + clicks - text - display).clip(0),
            "search_events": searches,
            "clicks": searches + clicks,
            "display_clicks": clicks,
        }
    )
    if not has_duplicates:
        counts += rng.random(counts.shape)
    return counts.assign(
        **{flag: (segment == index).astype(int) for index, flag in enumerate(FLAG_COLUMNS)}
    )


def compute_peer_distances(frame: pd.DataFrame) -> np.ndarray:
    """Gower from SciPy's city-block distance, each pair once, in blocks that stay in cache."""
    scaled = np.ascontiguousarray((frame - frame.min()) / (frame.max() - frame.min()))
    absent = 1 - frame[list(FLAG_COLUMNS)].to_numpy(np.float32)
    distances = np.empty((len(frame), len(frame)), np.float32)
    for start in range(0, len(frame), 128):
        rows = slice(start, start + 128)
        block = cdist(scaled[rows], scaled[start:], "cityblock").astype(np.float32)
        block /= frame.shape[1] - absent[rows] @ absent[start:].T
        distances[rows, start:], distances[start:, rows] = block, block.T
    return distances.T  # kmedoids is three times as fast on column order


def run_peer_pam(frame: pd.DataFrame) -> float:
    """The objective of one FasterPAM search."""
    result = kmedoids.fasterpam(compute_peer_distances(frame), K, random_state=0, n_cpu=1)
    return result.loss / len(frame)


def compute_peer_scree(frame: pd.DataFrame) -> list[float]:
    """One replicate of the gap statistic: log W for each k."""
    distances, scree = compute_peer_distances(frame), []
    for k in range(1, MAX_K + 1):
        labels = kmedoids.fasterpam(distances, k, random_state=k, n_cpu=1).labels
        members = np.eye(k, dtype=np.float32)[labels]
        within = (members * (distances @ members)).sum(axis=0) / members.sum(axis=0)
        scree.append(np.log(within.sum() / 2))
    return scree


def time_pam() -> None:
    """Gower and PAM from the frame, k = 8."""
    print("users distinct   ours s  peer s  speed-up  our cost  peer cost")
    for has_duplicates in (True, False):
        for user_count in (7_318, 20_000):
            frame = simulate_hotel_features(user_count, has_duplicates)
            runs = [
                measure_cpu_time(vt.clustering.pam, frame, K, asymmetric=FLAG_COLUMNS)
                for _ in range(3)
            ]
            result, seconds = runs[0][0], np.median([run[1] for run in runs])
            cost, peer_seconds = measure_cpu_time(run_peer_pam, frame)
            print(
                f"{user_count:6,} {len(result.table.rows):7,} {seconds:8.3f} "
                f"{peer_seconds:7.2f} {peer_seconds / seconds:9.1f} {result.cost:9.7f} {cost:9.7f}"
            )


def time_gap() -> None:
    """All 7,318 users, unsampled. The peer's time is estimated from the data and one reference."""
    rng = np.random.default_rng(0)
    for has_duplicates in (True, False):
        frame = simulate_hotel_features(7_318, has_duplicates)
        options = {"references": REFERENCE_COUNT, "asymmetric": FLAG_COLUMNS}
        result, seconds = measure_cpu_time(
            vt.clustering.gap_statistic, frame, MAX_K, sample=len(frame), **options
        )
        _, default = measure_cpu_time(vt.clustering.gap_statistic, frame, MAX_K, **options)
        reference = frame.apply(lambda column: rng.choice(column, len(column)))
        (scree, data_seconds), (_, reference_seconds) = (
            measure_cpu_time(compute_peer_scree, frame),
            measure_cpu_time(compute_peer_scree, reference),
        )
        peer_seconds = data_seconds + REFERENCE_COUNT * reference_seconds
        print(
            f"gap, repeated rows {has_duplicates}: visitant {seconds:.1f} s "
            f"(default sample {default:.1f} s), "
            f"peer {peer_seconds:.0f} s, {peer_seconds / seconds:.1f} times; mean log W "
            f"{result.table['log_w'].mean():.3f} and {np.mean(scree):.3f}"
        )


def _time_million_case(case: str) -> str:
    if case == "ad log":
        options = {"search_only": 0.17, "search_and_display": 0.11, "effects": {"click": 0}}
        ads = vt.simulate_ads(10**6, touches_per_user=4, conversions_per_user=2, seed=0, **options)
        ads = ads.read()
        table, seconds = measure_cpu_time(lambda: vt.clustering.cluster_converters(ads).summary())
        result = (
            f"{len(ads.touches):,} touches, {table['members'].sum():,} converters, k {len(table)}"
        )
    else:
        frame = simulate_hotel_features(10**6, case == "repeated rows")
        default, selection_seconds = measure_cpu_time(
            vt.clustering.pam, frame, asymmetric=FLAG_COLUMNS
        )
        result = f"{len(default.table.rows):,} distinct; "
        result += f"default k {default.k} in {selection_seconds:.1f} s; k 8"
        del default
        _, seconds = measure_cpu_time(vt.clustering.pam, frame, K, asymmetric=FLAG_COLUMNS)
    peak = get_peak_memory() / 2**30
    return f"a million users, {case}: {result} in {seconds:.1f} s; peak {peak:.2f} GiB"


def time_million_users() -> None:
    """Each case runs in a new process, whose peak memory includes simulating the data."""
    for case in ("repeated rows", "no repeated rows", "ad log"):
        print(run_in_subprocess(_time_million_case, case))


def draw_blobs(rng: np.random.Generator, k: int, rows: int, separation: float) -> np.ndarray:
    """Spherical clusters in four columns, whose nearest centers are `separation` sd apart."""
    centers = rng.normal(size=(k, 4))
    centers *= separation / pdist(centers).min()
    return centers[rng.integers(k, size=rows)] + rng.normal(size=(rows, 4))


def measure_default_k(runs: int = 25) -> None:
    """How often the default k equals the simulated k."""
    cases: dict[str, tuple[int, Callable[[np.random.Generator], Any]]] = {
        "uniform, 1 column": (1, lambda rng: rng.random((400, 1))),
        "uniform, 3 columns": (1, lambda rng: rng.random((400, 3))),
        "one correlated mode": (
            1,
            lambda rng: rng.normal(size=(400, 1)) + rng.normal(0, 0.3, (400, 4)),
        ),
        "one skewed mode": (1, lambda rng: rng.lognormal(rng.normal(size=(400, 1)), 0.5, (400, 3))),
        "Poisson counts": (1, lambda rng: rng.poisson(2, (400, 3))),
        "3 clusters, 3 sd apart": (3, lambda rng: draw_blobs(rng, 3, 400, 3)),
        "3 clusters, 5 sd apart": (3, lambda rng: draw_blobs(rng, 3, 400, 5)),
        "6 clusters, 7 sd apart": (6, lambda rng: draw_blobs(rng, 6, 400, 7)),
        "3 clusters, 10 sd apart, 45 rows": (3, lambda rng: draw_blobs(rng, 3, 45, 10)),
        "3 clusters in 1 column of 3": (
            3,
            lambda rng: rng.normal(size=(400, 3)) + rng.integers(3, size=(400, 1)) * [10, 0, 0],
        ),
    }
    for name, (k, draw) in cases.items():
        frames = (draw(np.random.default_rng(1_000 + run)) for run in range(runs))
        result = [vt.clustering.choose_k(frame).k for frame in frames]
        print(f"{name}: right in {result.count(k)} of {runs}; no structure in {result.count(1)}")


if __name__ == "__main__":
    benchmarks = {
        "million": time_million_users,
        "pam": time_pam,
        "gap": time_gap,
        "default-k": measure_default_k,
    }
    _, startup_seconds = measure_cpu_time(
        lambda: vt.clustering.pam(simulate_hotel_features(300), K, asymmetric=FLAG_COLUMNS)
    )
    print(f"Imports and the first call, left out of the times below: {startup_seconds:.1f} s")
    run_peer_pam(simulate_hotel_features(2_000))
    for name, run_benchmark in benchmarks.items():
        if name in sys.argv[1:] or len(sys.argv) == 1:
            run_benchmark()
