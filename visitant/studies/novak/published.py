"""The figures that Novak (2015) prints, each from one run."""

import pandas as pd

type Estimate = tuple[float, float, float]

# For each table, its truth, and each method's estimate and interval in cases 1 to 4.
# fmt: off
ESTIMATES: dict[str, tuple[float, dict[str, list[Estimate]]]] = {
    "6.1": (3.83, {
        "model": [(3.86, 3.55, 4.12), (3.67, 3.44, 3.93), (3.41, 3.19, 3.65), (3.73, 3.52, 4.04)],
        "drop": [(3.96, 3.69, 4.23), (3.51, 3.19, 3.81), (3.52, 3.18, 3.82), (3.84, 3.52, 4.12)],
        "nearest": [(3.75, 3.53, 3.98), (3.56, 3.3, 3.82), (3.37, 3.11, 3.65), (3.63, 3.42, 3.84)],
    }),
    "6.3": (0.7, {
        "model": [(0.78, 0.64, 0.97), (0.75, 0.56, 0.9), (0.67, 0.51, 0.84), (0.75, 0.6, 0.91)],
        "drop": [(0.72, 0.51, 0.92), (0.72, 0.53, 0.92), (0.39, 0.2, 0.59), (0.72, 0.55, 0.89)],
        "nearest": [(-0.14, -0.27, -0.02), (0.31, 0.15, 0.46),
                    (0.02, -0.13, 0.14), (-0.34, -0.5, -0.19)],
    }),
    "6.5": (-0.5, {
        "model": [(-0.39, -0.51, -0.26), (-0.4, -0.51, -0.27),
                  (-0.43, -0.56, -0.3), (-0.44, -0.54, -0.32)],
        "drop": [(-0.44, -0.6, -0.3), (-0.6, -0.76, -0.44),
                 (-0.88, -1.02, -0.7), (-0.58, -0.71, -0.4)],
        "nearest": [(-0.14, -0.25, -0.02), (-0.21, -0.33, -0.1),
                    (-0.36, -0.52, -0.21), (-0.2, -0.3, -0.1)],
    }),
    "7.1": (2.16, {
        "model": [(2.05, 1.79, 2.51), (2.18, 1.99, 2.37), (1.65, 1.52, 1.76), (2.19, 1.95, 2.45)],
        "drop": [(1.97, 1.87, 2.06), (1.83, 1.69, 1.98), (1.84, 1.65, 2.05), (2.17, 1.83, 2.47)],
        "nearest": [(2.15, 1.95, 2.35), (1.97, 1.86, 2.1), (1.86, 1.73, 1.99), (2.05, 1.9, 2.19)],
    }),
    "7.2": (0.62, {
        "model": [(0.61, 0.53, 0.69), (0.69, 0.62, 0.75), (0.69, 0.61, 0.79), (0.66, 0.58, 0.74)],
        "drop": [(0.53, 0.46, 0.6), (0.51, 0.44, 0.57), (0.49, 0.43, 0.55), (0.57, 0.51, 0.64)],
        "nearest": [(0.56, 0.48, 0.63), (0.58, 0.5, 0.66), (0.59, 0.52, 0.66), (0.58, 0.52, 0.65)],
    }),
}
# Table B.2's estimates, from the full step and from a tenth of the customers.
FULL_STEP = (0.1, -0.05, -0.17, 0.63, 0.67, 0.7, 0.02, -0.09, -0.01, 0, -0.96, -0.84,
             -0.78, -0.76, -0.77, -0.74, -0.97, 0.09, -0.1, 0.02, -0.01, 0.11, -0.53)
SUBSAMPLED = (0.11, 0.05, -0.09, 0.65, 0.62, 0.67, 0.07, -0.07, 0, 0.01, -0.88, -0.77,
              -0.76, -0.71, -0.76, -0.71, -0.84, 0.09, -0.08, 0.03, -0.01, 0.12, -0.47)
# fmt: on

# Hits in cases 1 and 2: of 100 in chapter 6, and of 25 in chapter 7.
HITS = {
    "6.2": {"model": (72, 75), "drop": (40, 46), "nearest": (60, 36)},
    "6.4": {"model": (64, 55), "drop": (27, 27), "nearest": (26, 26)},
    "6.6": {"model": (59, 57), "drop": (20, 21), "nearest": (22, 23)},
    "7.3": {"model": (15, 18), "drop": (12, 2), "nearest": (4, 5)},
}
TRUE_MISSINGNESS = {
    "model": "1.36 (1.11, 1.66)",
    "drop": "2.41 (2.13, 2.70)",
    "nearest": "2.37 (2.12, 2.63)",
}
# Table B.1's intervals that hold the truth. That of Γ₁₁ does not, though the text says all do.
COVERED = {"means": "7 of 8", "spreads": "3 of 3", "customers' own": "4 of 4"}
# Table B.3's hits among the top 50, 100 and 150.
TOP_HITS = {
    "all": (10, 44, 108),
    "tenth": (8, 40, 106),
    "drop": (13, 55, 96),
    "nearest": (12, 51, 94),
}


def get_published_estimates(table: str) -> pd.DataFrame:
    """By case and method: the ``printed`` estimate and interval, its error, and if it covers."""
    truth, methods = ESTIMATES[table]
    rows = [
        {
            "case": f"case{case}",
            "method": method,
            "printed": f"{mean:.2f} ({lower:.2f}, {upper:.2f})",
            "printed_error_percent": round(100 * (mean - truth) / abs(truth)),
            "printed_covers": "yes" if lower <= truth <= upper else "no",
        }
        for method, cases in methods.items()
        for case, (mean, lower, upper) in enumerate(cases, 1)
    ]
    return pd.DataFrame(rows).set_index(["case", "method"])


def get_published_hits(table: str) -> pd.Series:
    """By case and method."""
    hits = pd.DataFrame(HITS[table], ["case1", "case2"]).rename_axis("case")
    return hits.rename_axis(columns="method").stack().astype("Int64").rename("printed")
