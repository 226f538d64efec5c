"""Score the samples of identified and anonymous queries that the label shift compares."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from visitant.imputation.assignment import ScoredQueries, describe_owners
from visitant.imputation.scorer.missed_owners import MISSED
from visitant.imputation.scorer.network import FOLD_COUNT, Network
from visitant.imputation.scorer.owner_scorer import OwnerScorer
from visitant.imputation.scorer.queries import Queries
from visitant.numerics.rowwise import compute_probabilities


def score_identified(
    rng: np.random.Generator, scorer: OwnerScorer, network: Network, queries: Queries, fold: Any
) -> list[NDArray[Any]]:
    """The expected traits under each query's `fold`, then the arguments of `MissedOwners`."""

    def score_batch(rows: slice, batch: Queries, rng: np.random.Generator) -> tuple[Any, ...]:
        customer, log_weight = scorer.retrieve_candidates(rng, batch)
        candidates = scorer.describe_candidates(batch, customer, log_weight)
        logits = network.compute_fold_logits(candidates.options, fold[rows])
        expected = np.vecmat(compute_probabilities(logits), describe_owners(candidates))
        is_owner = customer == batch.owner[:, None]
        option = np.where(is_owner.any(axis=1), is_owner.argmax(axis=1), MISSED)
        option[scorer.history.visit_count[batch.owner] == batch.sizes] = -1
        return expected.astype(float), logits, log_weight, option

    return list(
        map(np.concatenate, zip(*scorer.map_batches(rng, queries, score_batch), strict=True))
    )


def score_anonymous(
    rng: np.random.Generator, scorer: OwnerScorer, network: Network, queries: Queries
) -> tuple[NDArray[np.float64], ScoredQueries]:
    """The expected traits under each query's own fold, and the scores of all folds together."""

    def score_batch(rows: slice, batch: Queries, rng: np.random.Generator) -> tuple[Any, ...]:
        customer, log_weight = scorer.retrieve_candidates(rng, batch)
        candidates, index = (
            scorer.describe_candidates(batch, customer, log_weight),
            np.arange(len(customer)),
        )
        logits, traits = network.compute_logits(candidates.options), describe_owners(candidates)
        probability = compute_probabilities(logits[(rows.start + index) % FOLD_COUNT, index])
        return np.vecmat(probability, traits), customer, log_weight, logits.mean(axis=0), traits

    expected, *columns = map(
        np.concatenate, zip(*scorer.map_batches(rng, queries, score_batch), strict=True)
    )
    return expected.astype(float), ScoredQueries(*columns)


def describe_true_owners(scorer: OwnerScorer, queries: Queries) -> NDArray[np.float64]:
    """Queries × the label shift's z, of each one's own owner."""
    owner = queries.owner[:, None].astype(np.int32)
    candidates = scorer.describe_candidates(queries, owner, np.zeros(owner.shape, np.float32))
    history_size = scorer.history.visit_count[owner] - queries.sizes[:, None]
    candidates = candidates._replace(history_size=np.pad(history_size, ((0, 0), (0, 1))))
    return describe_owners(candidates)[:, 0].astype(float)
