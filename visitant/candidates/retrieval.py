"""One pass over the visit groups, at a cost per group that is bounded in the customer count.

A small log is scored exhaustively. In a large one only a sample of customers, drawn by their rate,
is scored, after an exhaustive pilot has found the sample size that retains the most probable
owners. Each weight is one over the inclusion probability, so weighted sums are unbiased.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from visitant.candidates.scoring import CandidateScorer
from visitant.numerics import rowwise

# Scoring is exhaustive up to this many customers, or this many (visit, customer) pairs.
MAX_EXHAUSTIVE_CUSTOMERS, MAX_EXHAUSTIVE_PAIRS = 30_000, 500_000_000
# The initial sample size per group, and the share of customers past which sampling saves little.
SAMPLE_SIZE, MAX_SAMPLE_SHARE = 128, 1 / 30
# The sample size doubles until the pilot's top-1 probability drops by at most MAX_LOSS.
PILOT_GROUPS, PILOT_TOP_K, PILOT_CHUNK_PAIRS, MAX_LOSS = 256, 8, 16_000_000, 0.005
SAMPLED_CHUNK_PAIRS = 250_000


class ScoredChunk(NamedTuple):
    """Log scores of a chunk of visit groups × the customers scored for them."""

    chunk: slice
    customer: NDArray[Any]  # a single row if scoring is exhaustive
    score: NDArray[np.float32]
    weight: NDArray[np.float32] | None = None  # sampling weights; None if all are 1

    def pop_top_scores(self, count: int) -> tuple[NDArray[np.intp], NDArray[Any]]:
        """The top `count` columns and scores; `score` then sums to the remainder's total."""
        columns, values = rowwise.pop_top_scores(self.score, count)
        if self.weight is not None:
            tail_weight = self.weight.copy()
            np.put_along_axis(
                tail_weight, columns, np.take_along_axis(tail_weight, columns, 1) - 1, 1
            )
            np.put_along_axis(self.score, columns, values, 1)
            with np.errstate(divide="ignore"):
                np.add(self.score, np.log(tail_weight.clip(min=0)), out=self.score)
        return columns, values

    def get_customers(self, columns: Any) -> NDArray[Any]:
        """The customers in each row's `columns`."""
        return np.take_along_axis(self.customer, np.asarray(columns), 1)


class _RateSampler:
    """Systematic samples of `size` known customers, with probability proportional to their rate."""

    def __init__(self, rng: np.random.Generator, scorer: CandidateScorer, size: int):
        self.size, self._rng, self._allowed = size, rng, scorer.groups.allowed
        self._inclusion = (size * scorer.compute_rate_shares()).clip(max=1)
        self._cumulative = self._inclusion.cumsum()

    def draw_customers(self, chunk: slice) -> tuple[NDArray[np.intp], NDArray[np.float32]]:
        """Groups × `size`: customers and their sampling weights. Padding has weight 0."""
        allowed, columns = self._allowed[chunk], np.arange(self.size)
        drawn = rowwise.sample_systematic(
            self._cumulative, self.size, self._rng.random(allowed.shape[0]), 1
        )
        customer = drawn.clip(max=len(self._inclusion) - 1)
        weight = np.where(drawn == customer, 1 / self._inclusion[customer].clip(min=1e-30), 0)
        # A limited group gets all its logins. Its padding can reach the top k, so it is distinct.
        for group in np.flatnonzero(np.diff(allowed.indptr)):
            logins = allowed.indices[allowed.indptr[group] : allowed.indptr[group + 1]]
            customer[group] = np.append(logins, np.setdiff1d(columns, logins))[: self.size]
            weight[group] = columns < len(logins)
        return customer, weight.astype(np.float32)


def retrieve_candidates(scorer: CandidateScorer, top_count: int) -> Iterator[ScoredChunk]:
    """Score all visit groups in chunks, with at least `top_count` customers each."""
    groups, size = scorer.groups, max(SAMPLE_SIZE, top_count)
    if (
        scorer.naive_bayes is None  # a sample by rate would miss the owners that features identify
        and scorer.known_count > MAX_EXHAUSTIVE_CUSTOMERS
        and scorer.known_count * len(groups.group_index) > MAX_EXHAUSTIVE_PAIRS
    ):
        rng, pilot = np.random.default_rng(0), list(_run_pilot(scorer))
        while size < MAX_SAMPLE_SHARE * scorer.known_count:
            if _estimate_loss(sampler := _RateSampler(rng, scorer, size), pilot) <= MAX_LOSS:
                return _score_sampled(scorer, sampler, top_count)
            size *= 2
    return _score_exhaustively(scorer, slice(0, groups.count))


def _score_exhaustively(scorer: CandidateScorer, groups: slice) -> Iterator[ScoredChunk]:
    all_customers = np.arange(scorer.known_count)[None]
    for chunk in scorer.split_groups(groups):
        yield ScoredChunk(chunk, all_customers, scorer.score_groups(chunk))


def _score_sampled(
    scorer: CandidateScorer, sampler: _RateSampler, top_count: int
) -> Iterator[ScoredChunk]:
    is_limited = scorer.groups.is_limited
    for chunk in rowwise.split_rows(scorer.groups.count, SAMPLED_CHUNK_PAIRS // sampler.size):
        customer, weight = sampler.draw_customers(chunk)
        score = np.where(weight > 0, scorer.score_pairs(chunk, customer), -np.inf)
        # When few customers are present, a sample can miss all of them.
        if (is_limited[chunk] | (np.isfinite(score).sum(axis=1) >= top_count)).all():
            yield ScoredChunk(chunk, customer, score, weight)
        else:
            yield from _score_exhaustively(scorer, chunk)


def _run_pilot(scorer: CandidateScorer) -> Iterator[tuple[slice, NDArray[np.intp], NDArray[Any]]]:
    """Evenly spaced chunks of groups, with their exact top customers and probabilities."""
    count = scorer.groups.count
    # A chunk shares the lookup of its customers' cells.
    chunk_size = int(np.clip(PILOT_CHUNK_PAIRS // scorer.known_count, 1, 16))
    for first in range(0, count, max(chunk_size, -(-count * chunk_size // PILOT_GROUPS))):
        chunk = slice(first, min(first + chunk_size, count))
        probability = rowwise.compute_probabilities(scorer.score_groups(chunk))
        yield chunk, *rowwise.pop_top_scores(probability, PILOT_TOP_K)


def _estimate_loss(sampler: _RateSampler, pilot: list[Any]) -> float:
    """The mean drop in top-1 probability when only the sampled customers are eligible."""
    losses = []
    for chunk, top_customers, probability in pilot:
        customer, weight = sampler.draw_customers(chunk)
        is_drawn = (np.where(weight > 0, customer, -1)[:, None] == top_customers[..., None]).any(-1)
        losses.append(probability[:, 0] - (probability * is_drawn).max(axis=1))
    return float(np.concatenate(losses).mean())


class TopCandidates(NamedTuple):
    """Groups × (top-k customers in ascending order, then all other known customers pooled)."""

    customer: NDArray[np.int32]  # without the last column
    log_score: NDArray[np.float32]

    @property
    def eligible_customers(self) -> NDArray[np.int32]:
        """`customer`, with -1 where fewer than k customers are present and allowed."""
        return np.where(np.isfinite(self.log_score[:, :-1]), self.customer, -1)


def select_candidates(scorer: CandidateScorer, top_count: int) -> TopCandidates:
    """Select each group's `top_count` best customers, one chunk in memory at a time."""
    top_count = min(scorer.known_count, top_count)
    customer = np.empty((scorer.groups.count, top_count), np.int32)
    log_score = np.zeros((scorer.groups.count, top_count + 1), np.float32)
    for scored in retrieve_candidates(scorer, top_count):
        columns, top_scores = scored.pop_top_scores(top_count)
        order = np.argsort(scored.get_customers(columns), axis=1)
        customer[scored.chunk] = scored.get_customers(np.take_along_axis(columns, order, 1))
        log_score[scored.chunk, :-1] = np.take_along_axis(top_scores, order, 1)
        log_score[scored.chunk, -1] = rowwise.compute_log_sum_exp(scored.score)
    return TopCandidates(customer, log_score)
