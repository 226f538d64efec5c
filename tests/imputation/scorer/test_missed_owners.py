"""The correction for owners whom retrieval misses."""

import numpy as np
import pytest

from visitant.imputation.scorer.missed_owners import MISSED, MissedOwners
from visitant.numerics.rowwise import compute_probabilities


@pytest.mark.parametrize(("odds", "factor"), [(0, 1), (3, 1.4)])
def test_adjusted_probabilities_are_the_true_ones(odds, factor):
    """The options are two retrieved customers, a sampled one, and an owner with no history."""
    rng, count = np.random.default_rng(0), 20_000
    logits = rng.normal([1, 0, 0, -1], 1.5, (count, 4)).astype(np.float32)
    log_weight = np.tile(np.float32([0, 0, 5]), (count, 1))
    score = np.exp(logits)
    score = np.column_stack([score[:, :3], odds * score[:, 3], factor * score[:, 3]])
    truth = score / score.sum(axis=1, keepdims=True)
    outcome = (truth.cumsum(axis=1)[:, :-1] < rng.random((count, 1))).sum(axis=1)
    option = np.array([0, 1, 2, MISSED, -1])[outcome]

    missed = MissedOwners.from_labels(logits, log_weight, option, np.ones(count))
    missed.adjust_scores(logits, log_weight)
    probability = compute_probabilities(logits)
    assert np.abs(probability[:, [0, 1, 3]] - truth[:, [0, 1, 4]]).max() < 0.05
    individual = probability[:, 2] * np.exp(5 - log_weight[:, 2])
    assert np.abs(individual - truth[:, 2]).max() < 0.05
