"""Concordance, and the score test of proportional hazards."""

from collections.abc import Callable
from functools import partial
from itertools import compress

import numpy as np
import pandas as pd
from scipy import special

from visitant.numerics.arrays import Floats, Integers
from visitant.numerics.jit import jit_kernel
from visitant.numerics.newton import invert_information
from visitant.partitions.collection import Partitions
from visitant.survival.cox_regression.estimates import CoxSolution
from visitant.survival.cox_regression.intervals import Intervals
from visitant.survival.cox_regression.likelihood import PartialLikelihood, RiskBlock
from visitant.survival.cox_regression.product_limit import estimate_product_limit
from visitant.validation import validate_choice

_PREDICTOR_DECIMALS = 10  # makes equal covariates tie whatever the order of summation
_ENTER, _EXIT, _COMPARE = range(3)  # the operations of the sweep, in their order at one time


def compute_concordance(likelihood: PartialLikelihood) -> pd.Series:
    """Harrell's C within strata. A pair's weight is the product of its rows' weights."""
    sets, beta = likelihood.sets, likelihood.beta
    predictor = sets.compute_event_predictor(beta).round(_PREDICTOR_DECIMALS)
    weight, time = sets.event_weight, sets.event_time
    compare = partial(_compare_events, beta=beta, time=time, predictor=predictor, weight=weight)
    concordant, tied_x, total = sets.blocks.map_and_sum(compare)
    rank = np.unique(predictor, return_inverse=True)[1]
    tie_group = np.unique(time * np.int64(len(rank)) + rank, return_inverse=True)[1]
    tied_xy = (np.square(np.bincount(tie_group, weight)).sum() - weight @ weight) / 2
    tied_y = (np.square(sets.sum_by_time(weight)).sum() - weight @ weight) / 2 - tied_xy
    counts = [concordant, total - concordant - tied_x, tied_x, tied_y, tied_xy]
    index = ["C", "concordant", "discordant", "tied_x", "tied_y", "tied_xy"]
    return pd.Series([(concordant + tied_x / 2) / total if total else np.nan, *counts], index)


def _compare_events(
    block: RiskBlock, beta: Floats, time: Integers, predictor: Floats, weight: Floats
) -> tuple[float, float, float]:
    """Compare every event (`time`, `predictor`, `weight`) with the rows of `block`."""
    spans, row_count = block.spans, len(block.spans.row)
    predictors = np.append(block.compute_predictor(beta).round(_PREDICTOR_DECIMALS), predictor)
    levels, rank = np.unique(predictors, return_inverse=True)
    weight = np.append(np.ones(row_count) if block.weight is None else block.weight, weight)
    exit_time = spans.last + 1
    exit_time[block.event_rows] -= 1  # An event is not compared with its ties.
    keys = np.concatenate([3 * spans.first + _ENTER, 3 * exit_time + _EXIT, 3 * time + _COMPARE])
    order = np.argsort(keys, kind="stable")
    row = np.append(np.arange(row_count), np.arange(len(rank)))[order]
    return _count_pairs(keys[order] % 3, rank[row], weight[row], len(levels))


@jit_kernel()
def _count_pairs(
    operation: Integers, rank: Integers, weight: Floats, rank_count: int
) -> tuple[float, float, float]:
    """The weight of concordant, tied and all pairs, with the risk set in a Fenwick tree."""
    tree, rank_weight = np.zeros(rank_count + 1), np.zeros(rank_count)
    at_risk = concordant = tied = total = 0.0
    for step in range(len(operation)):
        node = rank[step]
        if operation[step] == _COMPARE:
            tied += weight[step] * rank_weight[node]
            total += weight[step] * at_risk
            while node > 0:
                concordant += weight[step] * tree[node]
                node -= node & -node
        else:
            change = -weight[step] if operation[step] == _EXIT else weight[step]
            rank_weight[node] += change
            at_risk += change
            node += 1
            while node <= rank_count:
                tree[node] += change
                node += node & -node
    return concordant, tied, total


def run_proportional_hazards_test(
    solution: CoxSolution, transform: str, robust: bool
) -> pd.DataFrame:
    """Test that each coefficient, and all jointly, are constant in transformed time."""
    likelihood, is_tested = solution.optimum.likelihood, solution.optimum.is_estimated
    transform_times = _TRANSFORMS[validate_choice(transform, "transform", _TRANSFORMS)]
    time = transform_times(likelihood.sets.times.time[likelihood.sets.event_time], solution.rows)
    time -= time.mean()
    cross_information, score = likelihood.compute_information(time), likelihood.compute_score(time)
    projection = cross_information @ invert_information(likelihood.compute_information())
    variance = likelihood.compute_information(time**2) - projection @ cross_information
    if robust:
        contrast = np.hstack([np.eye(len(score)), -projection])
        variance = contrast @ likelihood.compute_score_covariance(time, 1.0) @ contrast.T
    score, variance = score[is_tested], variance[np.ix_(is_tested, is_tested)]
    with np.errstate(divide="ignore", invalid="ignore"):  # All events may have the same time.
        joint = score @ invert_information(variance) @ score
        chi_square = np.append(score**2 / variance.diagonal(), joint)
    df = np.append(np.ones(len(score), int), len(score))
    table = {"chi_square": chi_square, "df": df, "p": special.chdtrc(df, chi_square)}
    terms = [*compress(likelihood.sets.names, is_tested), "GLOBAL"]
    return pd.DataFrame(table, pd.Index(terms, name="term"))


def _transform_to_ranks(time: Floats, partitions: Partitions[Intervals]) -> Floats:
    def count_earlier_stops(rows: Intervals) -> Floats:
        stops = np.sort(rows.stop)
        return (stops.searchsorted(time, "left") + stops.searchsorted(time, "right")) / 2

    return partitions.map_and_sum(count_earlier_stops) + 0.5


def _transform_to_kaplan_meier(time: Floats, partitions: Partitions[Intervals]) -> Floats:
    unweighted = partitions.map_lazily(lambda rows: Intervals(rows.start, rows.stop, rows.event))
    curve = estimate_product_limit(unweighted).table["survival"]
    survival: Floats = np.append(1, curve)[curve.index.searchsorted(time)]
    return 1 - survival


_TRANSFORMS: dict[str, Callable[[Floats, Partitions[Intervals]], Floats]] = {
    "km": _transform_to_kaplan_meier,
    "identity": lambda time, _: time,
    "rank": _transform_to_ranks,
}
