"""Owners' probabilities: the scorer's, corrected for label shift, devices and outsiders."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse, special

from visitant.candidates.scoring import TOP_K
from visitant.data.visits.schedule import is_present
from visitant.imputation.label_shift import BURST, FIRST_ACTION, LOG_SIZE, split_action_terms
from visitant.imputation.outsiders import floor_no_history
from visitant.imputation.owner_model import OwnerModel
from visitant.imputation.scorer import features
from visitant.imputation.scorer.exposure import Exposure
from visitant.imputation.scorer.missed_owners import MissedOwners
from visitant.imputation.scorer.owner_scorer import Candidates, OwnerScorer
from visitant.imputation.scorer.queries import Queries
from visitant.models.estimates import NEW, OUTSIDER
from visitant.models.tokens import ACTIVITIES
from visitant.numerics.rowwise import compute_probabilities, pop_top_scores, sample_systematic

NO_HISTORY_CANDIDATES = 8


class Assignment(NamedTuple):
    """Queries' owners, laid out as in `Estimates`."""

    candidates: NDArray[np.int32]  # queries × known customers; -1 pads
    probability: NDArray[np.float32]  # queries × (candidates, other known, new, outsider)
    drawn: NDArray[np.int32]  # queries × draws: a known customer, NEW or OUTSIDER
    no_history: NDArray[np.float32]  # the probability that the owner has no history


class ScoredQueries(NamedTuple):
    """Queries' options, before the label shift."""

    customer: NDArray[np.int32]  # queries × candidates
    log_weight: NDArray[np.float32]
    logits: NDArray[np.float32]  # queries × options
    traits: NDArray[np.float32]  # see `describe_owners`


class TrainingScores(NamedTuple):
    """The scores that training computed for some of the queries, and the correction of all."""

    row: NDArray[np.intp]  # of each query in `scored`, or -1
    scored: ScoredQueries
    missed: MissedOwners


def describe_owners(candidates: Candidates) -> NDArray[np.float32]:
    """Queries × options × the label shift's z."""
    size = candidates.history_size
    burst = np.pad(candidates.options.pair[..., features.IS_BURST], ((0, 0), (0, 1)))
    traits = np.stack([np.log(size.clip(min=1)), size == 0, burst], axis=2, dtype=np.float32)
    return np.concatenate([traits, candidates.exposure], axis=2)


def compute_log_shift(traits: NDArray[np.float32], shift: NDArray[Any]) -> NDArray[np.float32]:
    """Queries × options: the log odds of anonymity under one draw of the coefficients."""
    flat = traits.reshape(-1, len(shift)) @ shift.astype(np.float32)
    log_shift = flat.reshape(traits.shape[:2])
    # The no-history option pools many customers, only some of whom are under each action.
    share, effect = split_action_terms(traits[:, -1])[0], split_action_terms(shift)[0]
    log_shift[:, -1] += (np.log1p(share * np.expm1(effect)) - share * effect).sum(axis=1)
    return log_shift


def assign_owners(
    rng: np.random.Generator,
    model: OwnerModel,
    scorer: OwnerScorer,
    queries: Queries,
    allowed: sparse.csr_array,
    is_out_of_distribution: NDArray[np.bool_],
    draw_count: int = 0,
    cache: TrainingScores | None = None,
) -> Assignment:
    """Score the queries, and draw `draw_count` owners for each.

    A non-empty row of `allowed` (queries × customers) limits a query to those customers. Only
    queries flagged in `is_out_of_distribution` can be an outsider's.
    """
    without_history = np.flatnonzero(model.totals.visit_count == 0)
    base_odds = np.exp(scorer.no_history_log_odds)

    def score_batch(rows: slice, batch: Queries, rng: np.random.Generator) -> ScoredQueries:
        if cache is None:
            return _score_queries(rng, scorer, batch, allowed[rows])
        scored = ScoredQueries._make(x[cache.row[rows]] for x in cache.scored)
        if len(missing := np.flatnonzero(cache.row[rows] < 0)):
            others = _score_queries(
                rng, scorer, batch.select_queries(missing), allowed[rows][missing]
            )
            for column, values in zip(scored, others, strict=True):
                column[missing] = values
        cache.missed.adjust_scores(scored.logits, scored.log_weight)
        return scored

    def assign_batch(rows: slice, batch: Queries, rng: np.random.Generator) -> Assignment:
        customer, log_weight, logits, traits = score_batch(rows, batch, rng)
        sampled, sampled_log_weight, split = _split_no_history(
            rng, model, scorer, batch, without_history
        )
        no_history = floor_no_history(compute_probabilities(logits)[:, -1:], base_odds)
        outsider_odds = model.outsider_odds * is_out_of_distribution[rows, None] * no_history
        outsider = (outsider_odds / (1 + outsider_odds)).astype(np.float32)
        # Columns of `option`: the candidates, the sampled no-history customers, NEW, OUTSIDER.
        pooled = np.tile(np.array([NEW, OUTSIDER], np.int32), (len(split), 1))
        option = np.hstack([customer, sampled, pooled])
        mean, drawn = np.zeros(option.shape, np.float32), np.empty((len(option), draw_count), "i4")
        split = split.astype(np.float32)
        for index, shift in enumerate(model.shift):
            shifted = logits + compute_log_shift(traits, shift)
            shifted = np.hstack([shifted[:, :-1], shifted[:, -1:] + split])
            probability = compute_probabilities(shifted)
            probability = np.hstack([probability * (1 - outsider), outsider])
            mean += probability / len(model.shift)
            if len((draws := drawn[:, index :: len(model.shift)]).T):
                draws[:] = _draw_options(rng, option, probability, draws.shape[1])

        # Divide out the sampling weight to get a sampled candidate's individual probability.
        weight = np.nan_to_num(np.hstack([log_weight, sampled_log_weight]), neginf=0).clip(min=0)
        individual = np.where(option[:, :NEW] >= 0, mean[:, :NEW] * np.exp(-weight), -1)
        column, best = pop_top_scores(individual, min(TOP_K, individual.shape[1]))
        best = best.clip(min=0)
        others = (mean[:, :NEW].sum(axis=1) - best.sum(axis=1)).clip(min=0)
        probability = np.column_stack([best, others, mean[:, NEW:]])
        no_history = mean[:, customer.shape[1] : OUTSIDER].sum(axis=1)
        return Assignment(np.take_along_axis(option, column, 1), probability, drawn, no_history)

    batches = scorer.map_batches(rng, queries, assign_batch)
    return Assignment(*map(np.concatenate, zip(*batches, strict=True)))


def _score_queries(
    rng: np.random.Generator, scorer: OwnerScorer, queries: Queries, allowed: sparse.csr_array
) -> ScoredQueries:
    customer, log_weight = scorer.retrieve_candidates(rng, queries)
    is_limited = _limit_candidates(customer, log_weight, allowed)
    candidates = scorer.describe_candidates(queries, customer, log_weight)
    logits = scorer.compute_logits(candidates)
    logits[is_limited, -1] = -np.inf
    return ScoredQueries(customer, log_weight, logits, describe_owners(candidates))


def _limit_candidates(
    customer: NDArray[np.int32], log_weight: NDArray[np.float32], allowed: sparse.csr_array
) -> NDArray[np.bool_]:
    """Replace the candidates of limited queries in place, and return which those are."""
    is_limited = np.diff(allowed.indptr) > 0
    customer[is_limited], log_weight[is_limited] = -1, -np.inf
    row = np.arange(len(customer)).repeat(np.diff(allowed.indptr))
    column = np.arange(len(row)) - allowed.indptr[row]
    customer[row, column], log_weight[row, column] = allowed.indices, 0
    return np.asarray(is_limited)


def _split_no_history(
    rng: np.random.Generator,
    model: OwnerModel,
    scorer: OwnerScorer,
    queries: Queries,
    without_history: NDArray[np.intp],
) -> tuple[NDArray[np.int32], NDArray[np.float32], NDArray[np.float64]]:
    """Split the no-history option between sampled known customers without history and NEW.

    Returns the sampled customers, their log weights, and the log shares with NEW's last.
    """
    count, exposure = min(len(without_history), NO_HISTORY_CANDIDATES), scorer.exposure
    weight = len(without_history) / max(count, 1)
    cumulative, uniform = 1.0 + np.arange(len(without_history)), rng.random(queries.query_count)
    customer = without_history[sample_systematic(cumulative, count, uniform, weight)].astype("i4")
    first, last = queries.seconds[queries.starts[:-1]], queries.seconds[queries.starts[1:] - 1]
    windows = (exposure.windows[customer] - exposure.offset).reshape(-1, 2)
    is_eligible = is_present(windows, first.repeat(count)) & is_present(windows, last.repeat(count))
    is_eligible = is_eligible.reshape(customer.shape)

    shift = split_action_terms(model.shift)[0].mean(axis=0)
    effect = model.prior.log_lift * ~model.targeting.is_triggered + shift
    rate = is_eligible * np.exp(exposure.get_states(customer, first[:, None]) @ effect)
    total = rate.sum(axis=1, keepdims=True)
    roster = model.roster_share * rate / total.clip(min=1e-30)
    new = 1 - model.roster_share * ((total > 0) | (model.roster_share == 1))
    log_weight = np.full(customer.shape, np.log(max(weight, 1)), np.float32)
    log_shares = special.xlogy(1, np.hstack([roster, new]))
    return np.where(is_eligible, customer, -1), log_weight, log_shares


def _draw_options(
    rng: np.random.Generator, option: NDArray[np.int32], probability: NDArray[Any], count: int
) -> NDArray[np.int32]:
    """Rows × `count` independent draws."""
    cumulative = probability.cumsum(axis=1)
    points = rng.random((len(option), count, 1), np.float32) * cumulative[:, None, -1:]
    return np.take_along_axis(option, (cumulative[:, None, :-1] <= points).sum(axis=2), 1)


def compute_contributions(
    model: OwnerModel, exposure: Exposure, rows: NDArray[np.intp], customers: NDArray[Any]
) -> dict[str, NDArray[np.float32]]:
    """By kind of evidence, the log odds of `customers` (visits × some) for the log's `rows`.

    They sum to the scorer's logits under the mean label shift, up to a constant for each visit.
    """
    queries = Queries.from_single_visits(model.visits, rows)
    scorer = model.build_scorer(exposure, len(rows))
    customers = customers.astype(np.int32)
    candidates = scorer.describe_candidates(queries, customers, np.zeros(customers.shape, "f4"))
    pair, model_terms = candidates.options.pair, slice(features.COMMON_FACTOR)
    terms = model.weights.network.split_logits(candidates.options) if model.weights else 0 * pair
    terms[..., model_terms] += pair[..., model_terms]
    shift = describe_owners(candidates)[:, :-1] * model.shift.mean(axis=0)
    terms[..., features.LOG_COUNT] += shift[..., LOG_SIZE]
    terms[..., features.IS_BURST] += shift[..., BURST]
    terms[..., features.MARKETING] += shift[..., FIRST_ACTION:].sum(axis=2)

    kinds = np.full(features.FIRST_COLUMN, "timing", object)
    kinds[[features.LOG_RATE, features.LOG_COUNT, features.HAS_ONE_VISIT]] = "rate"
    kinds[[features.BASKET, features.COMMON_FACTOR]] = "basket"
    kinds[features.MARKETING] = "marketing"
    columns = [_get_column_kind(name) for name in model.vocabulary.values]
    kinds = np.append(kinds, np.repeat(columns, features.COLUMN_WIDTH))
    names = dict.fromkeys(["rate", "marketing", "basket", *kinds])
    return {name: terms[..., kinds == name].sum(axis=2) for name in names}


def _get_column_kind(name: str) -> str:
    if name in (ACTIVITIES, "basket size") or name.startswith("size of "):
        return "basket"
    return "hour" if name == "time of day" else name
