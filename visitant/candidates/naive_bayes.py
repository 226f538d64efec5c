"""Naive Bayes ratios of token columns: each customer's frequencies, shrunk to the population's.

`evaluate` uses them as a baseline. Fits saved in formats 1 and 2 hold weights for them, and score
later visits with those.
"""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse

from visitant.models.tokens import ITEMS, Tokens, align_tokens
from visitant.numerics.rowwise import build_sum_matrix

# Prior sample sizes, in visits, of the population's frequencies; `weights` mixes them.
SMOOTHING_COUNTS = np.array([1.0, 8.0, 64.0, 512.0])


class FeatureCounts(NamedTuple):
    """The counts of one token column's values in each customer's identified visits."""

    values: pd.Index
    counts: sparse.csr_array  # customers × values
    anonymous_counts: NDArray[np.float32]  # summed over all anonymous visits
    # Over all visits. Excluding the anonymous ones would bias the smoothed frequencies of rarely
    # identified customers towards those of frequently identified ones.
    totals: NDArray[np.float32]
    tokens_per_visit: float
    weights: NDArray[np.float64]  # size exponents × smoothing counts

    @property
    def exponents(self) -> NDArray[np.float64]:
        """The exponents e for which a log ratio is divided by (token count)^e."""
        return np.arange(len(self.weights)) / 2

    def build_tables(self, weights: NDArray[np.float64]) -> tuple[Any, NDArray[np.float32]]:
        """Values × customers of gains, and each customer's cost per token, mixed by `weights`."""
        value_counts = sparse.csr_array(self.counts.T, dtype=np.float32)
        share = self.totals.clip(min=0.5) / self.totals.sum().clip(min=1)
        share = np.repeat(share, np.diff(value_counts.indptr))
        customer_totals = value_counts.sum(axis=0)
        pseudo_counts = SMOOTHING_COUNTS * self.tokens_per_visit
        gains = np.zeros_like(value_counts.data)
        for weight, pseudo_count in zip(weights, pseudo_counts, strict=True):
            gains += weight * np.log1p(value_counts.data / (pseudo_count * share)) if weight else 0
        value_counts.data = gains
        cost = np.log1p(customer_totals[:, None] / pseudo_counts) @ weights
        is_dense = value_counts.nnz > 0.05 * np.prod(value_counts.shape)
        return value_counts.toarray() if is_dense else value_counts, cost.astype(np.float32)

    def compute_outsider_ratio(
        self, indicators: sparse.csr_array, size: NDArray[Any]
    ) -> NDArray[Any]:
        """The log ratio for outsiders, whose counts are those of all anonymous visits."""
        totals = self.totals.clip(min=0.5)
        scaled_counts = self.anonymous_counts * totals.sum() / totals
        history = self.anonymous_counts.sum()
        pseudo_counts = SMOOTHING_COUNTS * self.tokens_per_visit
        smoothed_ratios = indicators @ np.log1p(scaled_counts[:, None] / pseudo_counts)
        smoothed_ratios -= size[:, None] * np.log1p(history / pseudo_counts)
        damping = size.clip(min=1)[:, None] ** -self.exponents
        return np.asarray((smoothed_ratios @ self.weights.T * damping).sum(axis=1))


class NaiveBayesModel(NamedTuple):
    """The feature counts and their fitted coefficients."""

    features: dict[str, FeatureCounts]
    history_coefficients: NDArray[np.float64]  # on `build_size_terms`, if `has_history`
    has_history: NDArray[np.bool_]
    customer_offset: NDArray[np.float32]  # subtracted from each customer's log ratio


class NaiveBayesScorer:
    """Log likelihood ratios of known customers against an unidentified owner, given `tokens`."""

    def __init__(self, model: NaiveBayesModel, tokens: dict[str, Tokens]):
        self._model = model
        features = {name: feature for name, feature in model.features.items() if name in tokens}
        self._indicators = {k: align_tokens(tokens[k], x.values) for k, x in features.items()}
        self._sizes = {name: token.indicators.sum(axis=1) for name, token in tokens.items()}
        self._history_term = (build_size_terms(tokens) @ model.history_coefficients).astype("f4")
        ratios = [
            features[name].compute_outsider_ratio(indicators, self._sizes[name])
            for name, indicators in self._indicators.items()
        ]
        self.outsiders = np.sum(ratios, axis=0)
        self._tables = {
            name: [
                (exponent, *feature.build_tables(weights))
                for exponent, weights in zip(feature.exponents, feature.weights, strict=True)
                if weights.any()
            ]
            for name, feature in model.features.items()
        }

    def __call__(self, visits: NDArray[np.intp]) -> NDArray[np.float32]:
        """Visits × customers: the total log ratio."""
        offset = np.outer(self._history_term[visits], self._model.has_history)
        offset = offset - self._model.customer_offset
        return sum(self.compute_feature_ratios(visits).values(), offset)

    def compute_feature_ratios(self, visits: NDArray[np.intp]) -> dict[str, Any]:
        """The log ratio of each feature, as visits × customers."""
        return {
            name: sum(
                compute_log_ratio(indicators[visits], self._sizes[name][visits], *table)
                for table in self._tables[name]
            )
            for name, indicators in self._indicators.items()
            if self._tables[name]
        }


def compute_log_ratio(
    indicators: sparse.csr_array,
    size: NDArray[Any],
    exponent: float,
    gains: Any,
    cost: NDArray[Any],
) -> NDArray[np.float32]:
    """Visits × customers: the log ratio under one table of `FeatureCounts.build_tables`."""
    ratio = indicators @ gains
    ratio = ratio.toarray() if sparse.issparse(ratio) else ratio
    ratio -= np.outer(size, cost)
    if exponent:
        ratio *= size.clip(min=1)[:, None] ** np.float32(-exponent)
    return np.asarray(ratio)


def build_size_terms(tokens: dict[str, Tokens]) -> NDArray[np.float64]:
    """Visits × (1, √items, items)."""
    visit_count = tokens["hour"].indicators.shape[0]
    items = tokens[ITEMS].indicators.sum(axis=1) if ITEMS in tokens else np.zeros(visit_count)
    return np.column_stack([np.ones(visit_count), np.sqrt(items), items])


def count_features(
    tokens: dict[str, Tokens], owners: NDArray[np.intp], customer_count: int
) -> dict[str, FeatureCounts]:
    """Feature counts with zero weights, from identified visits' `tokens` and `owners`."""
    customer_sum = build_sum_matrix(owners, customer_count)
    return {
        name: FeatureCounts(
            token.values,
            customer_sum @ token.indicators,
            np.zeros(len(token.values), np.float32),
            token.indicators.sum(axis=0),
            max(token.indicators.nnz / len(owners), 1.0),
            np.zeros((1, len(SMOOTHING_COUNTS))),
        )
        for name, token in tokens.items()
    }
