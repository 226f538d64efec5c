"""Landmark metrics and a random survival forest baseline, through scikit-survival."""

import numpy as np
import pandas as pd
from sksurv import metrics
from sksurv.ensemble import RandomSurvivalForest
from sksurv.util import Surv

from visitant.numerics.arrays import Floats
from visitant.numerics.rowwise import sample_systematic
from visitant.partitions.workers import count_cores

# Concordance costs O(converters × users), so larger logs are subsampled.
MAX_USERS, MAX_CONVERTERS = 100_000, 1_000
CONTROLS_PER_CASE, TREE_COUNT, TIME_BIN_COUNT = 5, 60, 7


def compute_landmark_metrics(
    users: pd.DataFrame, features: pd.DataFrame, horizon: float, seed: int
) -> pd.DataFrame:
    """By ``model``: ``concordance``, ``auc`` and ``brier``, all weighted for censoring."""
    rng, x = np.random.default_rng(seed), features.to_numpy(float)
    names = ("weight", "converted", "days", "fold", "complete")
    weight, converted, days, fold, is_complete = (users[name].to_numpy() for name in names)
    # A user who is observed throughout is still at risk just after the horizon.
    days = np.where(is_complete & ~converted, 1.01 * horizon, days.clip(max=0.999 * horizon))
    # scikit-survival's metrics take no weights, so users are resampled in proportion to weight.
    conversion_rate = np.average(converted, weights=weight)
    sample_size = round(
        min(MAX_USERS, weight.sum() / weight.min(), MAX_CONVERTERS / conversion_rate)
    )
    order = rng.permutation(len(weight))
    sample = order[sample_systematic(weight[order].cumsum(), sample_size, rng.random())]
    forest_probability, outcome = np.zeros(len(users)), Surv.from_arrays(converted, days / horizon)
    for index in np.unique(fold):
        train, test = fold != index, np.unique(sample[fold[sample] == index])
        forest_probability[test] = _predict_with_forest(
            x[train], outcome[train], weight[train], x[test], rng
        )
    mean_rate = np.average(converted[is_complete], weights=weight[is_complete])
    forecasts = {
        "cox": users["probability"].to_numpy()[sample],
        "survival forest": forest_probability[sample],
    }
    forecasts["same for everyone"] = np.full(sample_size, mean_rate)
    observed_outcome = Surv.from_arrays(converted[sample], days[sample])
    table = {
        name: {
            "concordance": metrics.concordance_index_ipcw(
                observed_outcome, observed_outcome, probability, horizon
            )[0],
            "auc": metrics.cumulative_dynamic_auc(
                observed_outcome, observed_outcome, probability, horizon
            )[0][0],
            "brier": metrics.brier_score(
                observed_outcome, observed_outcome, 1 - probability, horizon
            )[1][0],
        }
        for name, probability in forecasts.items()
    }
    return pd.DataFrame(table).T.rename_axis("model")


def _predict_with_forest(
    x: Floats, outcome: np.ndarray, weight: Floats, test_x: Floats, rng: np.random.Generator
) -> Floats:
    """P(conversion by time 1) for `test_x`, from a weighted case-control sample of `x`."""
    is_case = outcome["event"]
    case_count = min(is_case.sum(), MAX_CONVERTERS)
    control_rate = CONTROLS_PER_CASE * case_count / (~is_case).sum()
    inclusion = np.where(is_case, case_count / is_case.sum(), control_rate).clip(max=1)
    sample = np.flatnonzero(rng.random(len(x)) < inclusion)
    binned = Surv.from_arrays(is_case[sample], np.ceil(outcome["time"][sample] * TIME_BIN_COUNT))
    # The bootstrap would draw rows by weight, and so omit most converters.
    options = {"min_samples_leaf": 25, "max_depth": 6, "bootstrap": False}
    forest_probability = RandomSurvivalForest(
        TREE_COUNT, n_jobs=count_cores(), random_state=int(rng.integers(2**31)), **options
    )
    forest_probability.fit(x[sample], binned, (weight / inclusion)[sample])
    survival: Floats = forest_probability.predict_survival_function(test_x, return_array=True)
    return (
        1 - survival[:, forest_probability.unique_times_.searchsorted(TIME_BIN_COUNT, "right") - 1]
    )
