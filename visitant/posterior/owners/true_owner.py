"""The probability that a fit gives to a visit's true owner, in or outside the top k."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from visitant.candidates.scoring import CandidateScorer
from visitant.data.visits.log import VisitLog
from visitant.imputation.assignment import compute_contributions
from visitant.models.devices import VisitGroups
from visitant.models.estimates import NEW, OTHER_KNOWN
from visitant.numerics.rowwise import compute_probabilities
from visitant.posterior.record import Record
from visitant.posterior.scoring import Predictor
from visitant.posterior.visit_evidence import Evidence


def compute_owner_probability(
    record: Record, log: VisitLog, truth: pd.Series
) -> NDArray[np.float64]:
    """The probability of the true owners of some anonymous visits of the fitted `log`, by id.

    For an owner who is not a known customer, it is that of a new customer or an outsider.
    """
    rows = pd.Index(record.owners.visit).get_indexer(truth.index)
    owner = record.customers.get_indexer(truth)
    candidates, probability = record.owners.candidates[rows], record.owners.probability[rows]
    is_owner = candidates == owner[:, None]
    known = (probability[:, :OTHER_KNOWN] * is_owner).sum(axis=1, dtype=float)
    if (is_non_candidate := (owner >= 0) & ~is_owner.any(axis=1)).any():
        visits = log.visits.index.get_indexer(truth.index[is_non_candidate])
        subsets = (array[is_non_candidate] for array in (owner, candidates, probability))
        known[is_non_candidate] = _score_non_candidates(record, log, visits, *subsets)
    known[owner < 0] = probability[owner < 0, NEW:].sum(axis=1)
    return np.asarray(known)


def _score_non_candidates(
    record: Record,
    log: VisitLog,
    visits: NDArray[np.intp],
    owner: NDArray[np.intp],
    candidates: NDArray[np.int32],
    probability: NDArray[np.float32],
) -> NDArray[np.float64]:
    predictor, model = Predictor.from_record(record), record.owner_model
    if model is None:
        return probability[:, OTHER_KNOWN] * _compute_joint_share(
            predictor, log, visits, owner, candidates
        )

    # The owner's odds against the most probable candidate with a history.
    has_history = model.totals.visit_count > 0
    anchor = (np.arange(len(visits)), has_history[candidates].argmax(axis=1))
    pairs = np.column_stack([candidates[anchor].clip(min=0), owner])
    logits = sum(compute_contributions(model, predictor.exposure, visits, pairs).values())
    scored = probability[anchor] * np.exp(np.diff(logits)[:, 0].astype(float))

    # Those with no history share their probability evenly.
    no_history = (probability[:, :OTHER_KNOWN] * ~has_history[candidates]).max(axis=1)
    if model.roster_share < 1:
        odds = model.roster_share / (1 - model.roster_share)
        no_history = probability[:, NEW] * odds / max(int(np.sum(~has_history)), 1)
    return np.minimum(np.where(has_history[owner], scored, no_history), probability[:, OTHER_KNOWN])


def _compute_joint_share(
    predictor: Predictor,
    log: VisitLog,
    visits: NDArray[np.intp],
    owner: NDArray[np.intp],
    candidates: NDArray[np.int32],
) -> NDArray[np.float64]:
    """The owner's share of the total probability of the non-candidates."""
    record, known_count = predictor.record, len(log.customers)
    evidence = Evidence.from_log(log, visits, record.outcomes, record.feature_model)
    baskets = predictor.build_baskets(record.visits.seconds[visits], evidence)
    groups = VisitGroups.from_single_visits(len(visits), known_count)
    retriever = CandidateScorer(
        predictor.profiles,
        predictor.schedule,
        known_count,
        baskets,
        groups,
        predictor.build_feature_scorer(evidence),
    )
    share = np.empty(len(visits))
    for chunk in retriever.split_groups():
        score = retriever.score_groups(chunk)
        columns = np.where(candidates[chunk] >= 0, candidates[chunk], candidates[chunk, :1])
        np.put_along_axis(score, columns, -np.inf, 1)
        share[chunk] = compute_probabilities(score)[np.arange(len(score)), owner[chunk]]
    return share
