"""Baseline rules for a visit's owner, against which the model is scored."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from visitant.candidates.naive_bayes import (
    SMOOTHING_COUNTS,
    NaiveBayesModel,
    NaiveBayesScorer,
    count_features,
)
from visitant.candidates.scoring import CHUNK_PAIRS
from visitant.data.visits.log import VisitLog
from visitant.data.visits.schedule import is_present
from visitant.models.baselines import NearestCustomer
from visitant.models.design import compute_customer_windows
from visitant.models.tokens import ACTIVITIES, read_tokens
from visitant.numerics.rowwise import compute_log_sum_exp
from visitant.numerics.time_axis import count_seconds_since

# Maps indices among the masked visits to log scores: those visits × customers.
type Rule = Callable[[NDArray[np.intp]], NDArray[Any]]

WITHOUT_PROBABILITIES = ("nearest neighbour",)
# A floor that keeps the log score finite when an owner has probability 0.
MIN_PROBABILITY = 1e-9
MAX_PAIRS, MIN_VISITS = 100_000_000, 2000


def score_baselines(
    log: VisitLog, masked: NDArray[np.intp], owner: NDArray[np.intp]
) -> list[pd.Series]:
    """Score each rule, at each smoothing, against the `owner` of the `masked` visits."""
    customer_count = len(log.customers)
    # Rules score every customer, so a large log is scored on a systematic sample of visits.
    step = -(-len(masked) // max(MAX_PAIRS // customer_count, MIN_VISITS))
    masked, owner = masked[::step], owner[::step]
    return [
        _score_rule(name, rule, owner, customer_count) for name, rule in _build_rules(log, masked)
    ]


def _build_rules(log: VisitLog, masked: NDArray[np.intp]) -> list[tuple[str, Rule]]:
    """Named log scores. A name comes once for each of its settings, and its best one counts."""
    identified, customer_count = np.flatnonzero(log.owners >= 0), len(log.customers)
    owners = log.owners[identified]
    log_rate = np.log(np.bincount(owners, minlength=customer_count) + 0.5, dtype=np.float32)
    nearest = NearestCustomer(log.activities.to_numpy(float), log.owners, customer_count)
    frequencies = count_features(read_tokens(log, identified), owners, customer_count)
    tokens = read_tokens(log, masked)

    def build_naive_bayes(names: list[str], strength: int) -> Rule:
        weights = np.eye(len(SMOOTHING_COUNTS))[[strength]]
        used = {
            name: frequencies[name]._replace(weights=weights)
            for name in names
            if name in frequencies
        }
        has_history, offset = np.ones(customer_count, bool), np.zeros(customer_count, np.float32)
        ratio = NaiveBayesScorer(NaiveBayesModel(used, np.zeros(3), has_history, offset), tokens)
        return lambda visits: ratio(visits) + log_rate

    windows = compute_customer_windows(log.customers, log.start)
    seconds = count_seconds_since(log.start, log.visits["time"].iloc[masked])[:, None]

    def restrict_to_present(rule: Rule) -> Rule:
        def score_visits(visits: NDArray[np.intp]) -> NDArray[Any]:
            return np.where(is_present(windows, seconds[visits]), rule(visits), -np.inf)

        return score_visits

    rules: list[tuple[str, Rule]] = [
        ("most frequent", lambda visits: np.tile(log_rate, (len(visits), 1))),
        (
            "nearest neighbour",
            lambda visits: -nearest.compute_distances(masked[visits]).clip(max=1e300),
        ),
        *(("naive Bayes", build_naive_bayes([ACTIVITIES], strength)) for strength in range(3)),
        *(
            ("naive Bayes with clues", build_naive_bayes(list(frequencies), strength))
            for strength in range(3)
        ),
    ]
    return [(name, restrict_to_present(rule)) for name, rule in rules]


def _score_rule(name: str, rule: Rule, owner: NDArray[np.intp], customer_count: int) -> pd.Series:
    chunk_scores = []
    for visits in np.array_split(
        np.arange(len(owner)), -(-len(owner) * customer_count // CHUNK_PAIRS)
    ):
        score = rule(visits)
        owner_score = score[np.arange(len(visits)), owner[visits], None]
        above, tied = (score > owner_score).sum(axis=1), (score == owner_score).sum(axis=1)
        # Ties are broken at random, in expectation.
        scores = {
            column: ((top - above) / tied).clip(0, 1)
            for column, top in (("first", 1), ("top_10", 10))
        }
        if name not in WITHOUT_PROBABILITIES:
            log_total = compute_log_sum_exp(score)
            scores["claimed"] = np.exp(score.max(axis=1) - log_total)
            scores["log_score"] = (owner_score[:, 0] - log_total).clip(min=np.log(MIN_PROBABILITY))
        chunk_scores.append(pd.DataFrame(scores))
    return pd.concat(chunk_scores).mean().rename(name)
