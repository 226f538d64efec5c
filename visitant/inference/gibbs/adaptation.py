"""Warm-up adaptation of each visit group's top-k candidates and proposal probabilities."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import special

from visitant.candidates.retrieval import TopCandidates, select_candidates
from visitant.candidates.scoring import TOP_K, CandidateScorer
from visitant.errors import InputError
from visitant.inference.engine import CandidateCount
from visitant.inference.gibbs.kernels.proposal import Proposal, build_proposal
from visitant.models.design import Design
from visitant.models.estimates import NEW, OTHER_KNOWN, PosteriorMoments
from visitant.numerics.rowwise import pop_top_scores

# k is limited by groups × k. With the three pooled categories, 124 needs seven bisections.
MAX_TOP_K_ENTRIES, MAX_TOP_K = 2_000_000, 124
# Fewer candidates suffice where the mean top-1 probability exceeds MIN_CONCENTRATION.
CONCENTRATED_COUNT, DIFFUSE_COUNT, MIN_CONCENTRATION = 8, 32, 0.35
MAX_CANDIDATES, MAX_CANDIDATE_PAIRS = 512, 20_000_000
INITIAL_PROBABILITY = 0.1  # of the new-customer and outsider categories


class AdaptationState(NamedTuple):
    """The top-k candidates, and each category's estimated probability."""

    top_candidates: TopCandidates
    probability: NDArray[Any]


class ProposalAdapter:
    """Builds and adapts the owner proposal of a design that has latent-owner visits."""

    def __init__(self, design: Design, moments: PosteriorMoments, count: CandidateCount):
        self._design = design
        known_count, group_count = len(design.customers), design.groups.count
        self._top_count = int(np.clip(MAX_TOP_K_ENTRIES // group_count, TOP_K, MAX_TOP_K))
        if count == "all":
            self._top_count, count = known_count, known_count - OTHER_KNOWN
        max_count = int(np.clip(MAX_CANDIDATE_PAIRS // group_count, DIFFUSE_COUNT, MAX_CANDIDATES))
        if count and count > max_count:
            raise InputError(f"candidates must be at most {max_count} for this log, not {count:,}.")
        self.state = self._score_customers(moments, np.full((group_count, 2), INITIAL_PROBABILITY))
        log_score = self.state.top_candidates.log_score
        top_probability = special.softmax(log_score, axis=1)[:, :-1].max(axis=1)
        is_concentrated = top_probability.mean() > MIN_CONCENTRATION
        self.candidate_count = count or (CONCENTRATED_COUNT if is_concentrated else DIFFUSE_COUNT)

    def reselect_candidates(self, moments: PosteriorMoments, probability: NDArray[Any]) -> None:
        """Reselect the top k from `moments`, given the categories' current `probability`."""
        self.state = self._score_customers(moments, probability[:, NEW:])

    def update_probabilities(self, probability: NDArray[Any]) -> None:
        """Move the proposal probabilities towards the categories' posterior `probability`."""
        smoothed = 0.7 * probability + 0.3 * self.state.probability
        self.state = self.state._replace(probability=smoothed)

    def build_proposal(self) -> Proposal:
        """The `Proposal` from which a sweep draws candidates."""
        (top_candidates, probability), groups = self.state, self._design.groups
        may_be_new = ~groups.is_limited & (self._design.augmentation.size > 0)
        is_eligible = np.isfinite(top_candidates.log_score)
        is_possible = np.column_stack([is_eligible, may_be_new, groups.is_out_of_distribution])
        # Excluded augmented customers are in the NEW category, and a birth needs a proposal.
        probability = probability.copy()
        probability[:, NEW] = np.maximum(probability[:, NEW], np.sqrt(probability[:, NEW].mean()))
        return build_proposal(
            top_candidates.customer, probability, is_possible, self.candidate_count
        )

    def select_top_candidates(
        self, probability: NDArray[Any]
    ) -> tuple[NDArray[np.int32], NDArray[Any]]:
        """Truncate the candidates and `probability` to the `TOP_K` most probable customers."""
        top, pooled = np.split(probability, [OTHER_KNOWN], axis=1)
        best, kept = pop_top_scores(top.copy(), min(TOP_K, top.shape[1]))
        others = pooled[:, :1] + (top.sum(axis=1) - kept.sum(axis=1)).clip(min=0)[:, None]
        customers = np.take_along_axis(self.state.top_candidates.eligible_customers, best, 1)
        return customers, np.hstack([kept, others, pooled[:, 1:]])

    def _score_customers(
        self, moments: PosteriorMoments, unidentified: NDArray[Any]
    ) -> AdaptationState:
        design = self._design
        # Only known customers are scored, so the other rows are zero padding.
        padding = np.zeros((len(design.windows) - len(moments.mean), moments.mean.shape[1]))
        moments = moments.append_rows(PosteriorMoments(padding, padding, moments.noise_sd))
        profiles = moments.compute_profiles(design.structure, design.schedule)
        known_count = len(design.customers)
        scorer = CandidateScorer(
            profiles, design.schedule, known_count, design.baskets, design.groups
        )
        top_candidates = select_candidates(scorer, self._top_count)
        # The scores assume independent activities and are overconfident, so temper them.
        known = special.softmax(0.8 * top_candidates.log_score, axis=1)
        known *= 1.05 - unidentified.sum(axis=1, keepdims=True)
        return AdaptationState(top_candidates, np.hstack([known, unidentified], dtype=np.float32))
