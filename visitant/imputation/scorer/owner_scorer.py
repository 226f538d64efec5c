"""The owner scorer: retrieval, features and the network, joined over one history."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import optimize

from visitant.imputation.scorer import features
from visitant.imputation.scorer.calibration import UNCALIBRATED, Calibration, fit_calibration
from visitant.imputation.scorer.conjugate import ConjugatePrior
from visitant.imputation.scorer.exposure import ExposedShare, Exposure, Targeting
from visitant.imputation.scorer.features import compute_features
from visitant.imputation.scorer.history import CustomerTotals, HistoryIndex
from visitant.imputation.scorer.network import Network, Options, fit_linear_weights, train_network
from visitant.imputation.scorer.pool_scan import SAMPLED_COUNT
from visitant.imputation.scorer.queries import NO_CUSTOMER, Queries
from visitant.imputation.scorer.retrieval import (
    BASKET_TERM,
    COUNT_TERM,
    TOP_COUNT,
    LeftOutOwners,
    RetrievalIndex,
)
from visitant.numerics.rowwise import split_rows
from visitant.partitions.workers import count_cores

BATCH_PAIRS = 32_768
MAX_TRAINING_VISITS, PILOT_QUERIES = 16_000, 1500


class Candidates(NamedTuple):
    """A batch of queries × options: the candidates, then last an owner with no history."""

    history_size: NDArray[np.int64]
    exposure: NDArray[np.float32]  # × (action probabilities, time shares)
    options: Options
    log_weight: NDArray[np.float32]  # queries × candidates, which `options.offset` includes


class ScorerWeights(NamedTuple):
    """The scorer's trained parameters."""

    retrieval: NDArray[np.float64]
    network: Network


@dataclass(frozen=True, eq=False)
class OwnerScorer:
    """Scores queries against a history; with no `weights`, by the hierarchical model alone."""

    totals: CustomerTotals
    history: HistoryIndex
    prior: ConjugatePrior
    exposure: Exposure
    targeting: Targeting
    window_seconds: NDArray[np.int64]  # how long each customer was observed
    time_range: tuple[int, int]  # to which queries' times are clipped
    query_count: int  # an estimate, which sets the retrieval's pool size
    weights: ScorerWeights | None = None
    top_count: int = TOP_COUNT
    calibration: Calibration = UNCALIBRATED

    @property
    def has_sampled_pool(self) -> bool:
        """Whether each query scores only a sample of the customers."""
        return len(self._retrieval_index.pool.stratum_starts) > 2

    def map_batches[Result](
        self,
        rng: np.random.Generator,
        queries: Queries,
        function: Callable[[slice, Queries, np.random.Generator], Result],
    ) -> list[Result]:
        """Apply `function` to each batch of the queries, in threads, with its own generator."""
        batches = split_rows(queries.query_count, BATCH_PAIRS // (self.top_count + SAMPLED_COUNT))

        def apply_function(batch: slice, batch_rng: np.random.Generator) -> Result:
            return function(batch, queries.select_queries(batch), batch_rng)

        # The first batch runs alone, so that only one thread builds the cached arrays.
        generators = rng.spawn(len(batches))
        results = list(map(apply_function, batches[:1], generators, strict=False))
        with ThreadPoolExecutor(count_cores()) as threads:
            return results + list(threads.map(apply_function, batches[1:], generators[1:]))

    def with_weights(
        self, weights: ScorerWeights | None, calibration: Calibration = UNCALIBRATED
    ) -> OwnerScorer:
        """A copy with other parameters that shares the cached arrays, none of which uses them."""
        scorer = replace(self)
        vars(scorer).update(vars(self), weights=weights, calibration=calibration)
        return scorer

    def calibrate_logits(self, rng: np.random.Generator, queries: Queries) -> OwnerScorer:
        """A copy whose logits are recalibrated on the labelled `queries`."""

        def score_batch(_: slice, batch: Queries, rng: np.random.Generator) -> tuple[Any, ...]:
            selected = self._select_candidates(rng, batch, self._retrieval_weights, batch.owner)
            logits = self.compute_logits(self.describe_candidates(batch, *selected[:2]))
            return logits, selected[1], _find_owner_options(selected[0], batch.owner)

        arrays = map(np.concatenate, zip(*self.map_batches(rng, queries, score_batch), strict=True))
        return self.with_weights(self.weights, fit_calibration(*arrays))

    def retrieve_candidates(
        self, rng: np.random.Generator, queries: Queries
    ) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
        """Queries × candidates: customers and log weights."""
        required = np.full_like(queries.owner, NO_CUSTOMER)
        return self._select_candidates(rng, queries, self._retrieval_weights, required)[:2]

    def describe_candidates(
        self, queries: Queries, customer: NDArray[np.int32], log_weight: NDArray[np.float32]
    ) -> Candidates:
        """The features and the model's log score of these candidates."""
        arrays = queries.build_arrays(self.time_range)
        sizes, log_lift = queries.sizes, self.prior.log_lift
        pair, single = compute_features(self.history, arrays, customer, self._column_count)
        # As for the basket, the evidence of a device's visits grows as the root of their number.
        pair[..., features.FIRST_COLUMN :] *= np.sqrt(sizes, dtype=np.float32)[:, None, None]
        is_owner = customer == arrays.left_out_owner[:, None]
        history_size = (self.totals.visit_count[customer] - is_owner * sizes[:, None]).clip(min=1)
        log_rate = np.log(history_size + self.prior.rate_shape) - self._log_exposure[customer]
        baskets, basket_factor, owner_score, owner_factor = self._summarise_baskets(queries)
        score = np.matvec(self._basket_table[customer], baskets)
        factor = np.where(is_owner, owner_factor[:, None], self._common_factor[customer])
        visit_states = self.exposure.get_states(customer.repeat(sizes, 0), queries.seconds[:, None])
        state = queries.average_visits(visit_states) * ~self.targeting.is_triggered
        pair[..., features.LOG_RATE], pair[..., features.MARKETING] = log_rate, state @ log_lift
        pair[..., features.BASKET] = np.where(is_owner, owner_score[:, None], score)
        pair[..., features.COMMON_FACTOR] = np.hypot(1, basket_factor[:, None] - factor)
        model_score = pair[..., : features.COMMON_FACTOR].sum(axis=2) + log_weight

        share = queries.average_visits(self._no_history_share.get_shares(queries.seconds))
        share = share * ~self.targeting.is_triggered
        lifted = 1 + share * np.expm1(log_lift)
        log_lifted = np.log(lifted).sum(axis=1)
        single = np.column_stack([single, np.log(sizes), queries.is_device, log_lifted])
        offset = np.column_stack([model_score, self.no_history_log_odds + log_lifted])
        exposure = np.hstack([state, (share * np.exp(log_lift) / lifted)[:, None]], dtype="f4")
        time_shares = self._time_shares[np.pad(customer, ((0, 0), (0, 1)), constant_values=-1)]
        options = Options(pair, single.astype(np.float32), offset.astype(np.float32))
        history_size = np.pad(history_size, ((0, 0), (0, 1)))
        return Candidates(history_size, np.dstack([exposure, time_shares]), options, log_weight)

    def compute_logits(self, candidates: Candidates) -> NDArray[np.float32]:
        """Queries × options, averaged over the network's folds."""
        logits = candidates.options.offset.copy()
        if self.weights is not None:
            logits = self.weights.network.compute_logits(candidates.options).mean(axis=0)
        return self.calibration.adjust_logits(logits, candidates.log_weight)

    def train_weights(
        self, rng: np.random.Generator, queries: Queries, inclusion_scale: float
    ) -> ScorerWeights:
        """Fit to labelled queries, whose single visits were sampled by `compute_inclusion`.

        A pilot on the first of them finds the retrieval's weights.
        """
        weights, pilot = self._retrieval_weights, queries.select_queries(slice(PILOT_QUERIES))
        options, label, proximity = self._prepare_training(rng, pilot, weights, inclusion_scale)
        columns = options.pair[..., features.FIRST_COLUMN + 1 :: features.COLUMN_WIDTH]
        model_terms = options.pair[..., [features.LOG_COUNT, features.BASKET]]
        terms = np.dstack([model_terms, proximity, columns])
        weights = fit_linear_weights(options._replace(pair=terms), label).astype(float)
        weights[[COUNT_TERM, BASKET_TERM]] += 1  # the model's score is in the offset
        options, label, _ = self._prepare_training(rng, queries, weights, inclusion_scale)
        return ScorerWeights(weights, train_network(rng, options, label))

    def _prepare_training(
        self,
        rng: np.random.Generator,
        queries: Queries,
        weights: NDArray[np.float64],
        inclusion_scale: float,
    ) -> tuple[Options, NDArray[np.intp], NDArray[np.float32]]:
        """The options, each owner's option, and the candidates' proximity in time."""

        def prepare_batch(_: slice, batch: Queries, rng: np.random.Generator) -> tuple[Any, ...]:
            customer, log_weight, proximity = self._select_candidates(
                rng, batch, weights, batch.owner
            )
            candidates = self.describe_candidates(batch, customer, log_weight)
            # Sampling by the owner's history size shifts each option's log odds by a known amount.
            inclusion = compute_inclusion(candidates.history_size, inclusion_scale)
            candidates.options.offset[~batch.is_device] += np.log(inclusion[~batch.is_device])
            return *candidates.options, _find_owner_options(customer, batch.owner), proximity

        batches = self.map_batches(rng, queries, prepare_batch)
        pair, single, offset, label, proximity = map(np.concatenate, zip(*batches, strict=True))
        return Options(pair, single, offset), label, proximity

    def _select_candidates(
        self, rng: np.random.Generator, queries: Queries, weights: NDArray[Any], required: Any
    ) -> tuple[NDArray[np.int32], NDArray[np.float32], NDArray[np.float32]]:
        seconds = queries.seconds + self.exposure.offset
        baskets, _, owner_score, _ = self._summarise_baskets(queries)
        return self._retrieval_index.select_candidates(
            rng,
            weights,
            queries.build_arrays(self.time_range),
            baskets,
            LeftOutOwners(self.totals.token_counts, owner_score),
            np.column_stack([seconds[queries.starts[:-1]], seconds[queries.starts[1:] - 1]]),
            required,
            self.top_count,
        )

    def _summarise_baskets(self, queries: Queries) -> tuple[NDArray[np.float32], ...]:
        """Each query's basket terms and common factor; then its owner's score and factor."""
        prior, sizes = self.prior, queries.sizes * queries.is_left_out
        values = queries.average_visits(queries.visits.values[queries.rows])
        # The visits of one device are dependent, so their evidence grows as √count.
        baskets = prior.expand_baskets(values) * np.sqrt(queries.sizes, dtype=np.float32)[:, None]
        counts = self.totals.visit_count[queries.owner] - sizes
        sums = self.totals.value_sums[queries.owner] - values * sizes[:, None]
        owner_score = np.vecdot(prior.tabulate_customers(counts, sums), baskets)
        owner_factor = prior.project_values(prior.predict_values(counts, sums))
        return baskets, prior.project_values(values), owner_score, owner_factor

    @cached_property
    def _column_count(self) -> int:
        return int(self.history.token_column.max(initial=-1)) + 1

    @cached_property
    def _basket_table(self) -> NDArray[np.float32]:
        return self.prior.tabulate_customers(self.totals.visit_count, self.totals.value_sums)

    @cached_property
    def _common_factor(self) -> NDArray[np.float32]:
        values = self.prior.predict_values(self.totals.visit_count, self.totals.value_sums)
        return self.prior.project_values(values)

    @property
    def _retrieval_weights(self) -> NDArray[np.float64]:
        default = np.append([1, 0.7], np.full(1 + self._column_count, 0.5))
        return default if self.weights is None else self.weights.retrieval

    @cached_property
    def _retrieval_index(self) -> RetrievalIndex:
        empty_basket = self.prior.expand_baskets(np.zeros((1, len(self.prior.activity_mean))))[0]
        return RetrievalIndex.from_history(
            self.history,
            self.totals.token_counts,
            self._basket_table,
            empty_basket,
            self.exposure.windows,
            self.query_count,
        )

    @cached_property
    def _log_exposure(self) -> NDArray[np.float64]:
        """Each customer's posterior rate is (visits + shape) / exposure; the rates sum to 1."""
        counts, shape = self.history.visit_count, self.prior.rate_shape
        exposure = self.window_seconds + shape * self.window_seconds.sum() / counts.sum()
        return np.asarray(np.log(exposure * ((counts + shape) / exposure)[counts > 0].sum()))

    @cached_property
    def no_history_log_odds(self) -> float:
        """The prior log odds of an owner with no history: the Good-Turing estimate."""
        single_count, total = np.sum(self.history.visit_count == 1), self.history.visit_count.sum()
        return float(np.log((single_count + 0.5) / (total - single_count + 0.5)))

    @cached_property
    def _is_donor(self) -> NDArray[np.bool_]:
        """The customers with the shortest histories, whose sends are imputed for no history."""
        counts = self.history.visit_count
        return counts <= max(np.quantile(counts, 0.1), 1)

    @cached_property
    def _no_history_share(self) -> ExposedShare:
        return ExposedShare.from_customers(self.exposure, self._is_donor)

    @cached_property
    def _time_shares(self) -> NDArray[np.float32]:
        """Each customer's time share under each action; the last row is for no history."""
        shares = self.targeting.time_share
        return np.vstack([shares, shares[self._is_donor].mean(axis=0)])


def _find_owner_options(customer: NDArray[np.int32], owner: NDArray[np.intp]) -> NDArray[np.intp]:
    """Each `owner`'s column among the candidates, or -1, the no-history option."""
    is_owner = customer == owner[:, None]
    return np.where(is_owner.any(axis=1), is_owner.argmax(axis=1), -1)


def compute_inclusion(history_size: NDArray[Any], scale: float) -> NDArray[np.float64]:
    """A visit's probability of being a training query; short histories are oversampled."""
    return np.asarray(np.minimum(scale / np.sqrt(history_size + 1), 1))


def find_inclusion_scale(history_size: NDArray[Any]) -> float:
    """The `scale` at which at most `MAX_TRAINING_VISITS` of these visits are expected."""
    if len(history_size) <= MAX_TRAINING_VISITS:
        return np.inf

    def compute_excess(scale: float) -> float:
        return compute_inclusion(history_size, scale).sum() - MAX_TRAINING_VISITS

    return float(optimize.brentq(compute_excess, 0, np.sqrt(history_size.max() + 2), rtol=1e-3))
