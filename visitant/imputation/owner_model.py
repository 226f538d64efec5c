"""The fitted owner model: the state needed to compute owner probabilities for any visits."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from visitant.imputation.scorer.conjugate import ConjugatePrior
from visitant.imputation.scorer.exposure import Exposure, Targeting
from visitant.imputation.scorer.history import CustomerTotals, HistoryIndex
from visitant.imputation.scorer.owner_scorer import (
    MAX_TRAINING_VISITS,
    OwnerScorer,
    ScorerWeights,
    compute_inclusion,
    find_inclusion_scale,
)
from visitant.imputation.scorer.queries import Queries
from visitant.imputation.scorer.visit_table import VisitTable, Vocabulary

# The scorer for visits outside the fitted span is trained on this last share of the history. The
# features do not depend on the direction of time, so it also serves visits before the span.
LATER_SHARE = 0.2


@dataclass(frozen=True, eq=False)
class OwnerModel:
    """A log's visits and customer totals, with the parameters fitted to them."""

    vocabulary: Vocabulary
    prior: ConjugatePrior
    totals: CustomerTotals
    targeting: Targeting
    windows: NDArray[np.int64]  # customers × (start, end)
    length: int  # of the fitted log, in seconds
    visits: VisitTable  # all of the log's, or none
    owner: NDArray[np.intp]  # of each visit; -1 where it is latent
    device: NDArray[np.intp]  # the index of a visit's private device, or -1
    shift: NDArray[np.float64]  # draws × the coefficients of the label shift
    roster_share: float  # the share of no-history owners who are known customers
    outsider_odds: float  # per unit of no-history probability, if out of distribution
    weights: ScorerWeights | None = None  # trained on visits within the fitted span

    def build_scorer(self, exposure: Exposure, query_count: int) -> OwnerScorer:
        """A scorer over the whole history."""
        seconds = self.visits.seconds[self.owner >= 0]
        history = HistoryIndex.from_totals(
            self.totals, self.visits, self.owner, self.vocabulary.token_column
        )
        # The largest distance between a training query and the history.
        margin = int(self.length * LATER_SHARE / (1 - LATER_SHARE))
        window_seconds = np.diff(self.windows)[:, 0]
        query_count += min(len(seconds), MAX_TRAINING_VISITS)
        return OwnerScorer(
            self.totals,
            history,
            self.prior,
            exposure,
            self.targeting,
            window_seconds,
            (
                int(seconds.min(initial=0)) - margin,
                int(seconds.max(initial=self.length)) + margin,
            ),
            query_count,
            self.weights,
        )

    def sample_training_queries(
        self, rng: np.random.Generator, use_devices: bool
    ) -> tuple[Queries, float]:
        """Left-out visits, and devices if `use_devices`; and the visits' inclusion scale."""
        observed = np.flatnonzero(self.owner >= 0)
        history_size = self.totals.visit_count[self.owner[observed]] - 1
        device = np.where(use_devices, self.device[observed], -1)
        queries, scale = self._sample_queries(rng, observed, history_size, device)
        return queries._replace(is_left_out=True), scale

    def sample_last_queries(
        self, rng: np.random.Generator, last_count: int, max_count: int
    ) -> Queries:
        """Up to `max_count` of the `last_count` observed-owner visits, each left out."""
        observed = np.flatnonzero(self.owner >= 0)
        rows = observed[-1 - rng.permutation(last_count)[:max_count]]
        queries = Queries.from_single_visits(self.visits, rows)
        return queries._replace(owner=self.owner[rows], is_left_out=True)

    def train_later_weights(
        self, exposure: Exposure, use_times: bool = True
    ) -> ScorerWeights | None:
        """Train on the last visits against the earlier ones; None where the log cannot be split."""
        rng, observed = np.random.default_rng(0), np.flatnonzero(self.owner >= 0)
        split = np.quantile(self.visits.seconds[observed], 1 - LATER_SHARE, method="higher")
        earlier = np.flatnonzero(self.visits.seconds < split)
        later = observed[self.visits.seconds[observed] >= split]
        if len(later) == len(observed):
            return None
        visits, owner = self.visits.select_rows(earlier), self.owner[earlier]
        totals = CustomerTotals.from_visits(visits, owner, len(self.windows))
        windows = self.windows.clip(max=split)
        past = replace(self, totals=totals, visits=visits, owner=owner, windows=windows)
        past = past if use_times else past.drop_visits()

        history_size = totals.visit_count[self.owner[later]]
        # A device in the history would determine its visits' owner.
        device = np.where(np.isin(self.device[later], self.device[earlier]), -1, self.device[later])
        queries, scale = self._sample_queries(rng, later, history_size, device)
        return past.build_scorer(exposure, 0).train_weights(rng, queries, scale)

    def drop_visits(self) -> OwnerModel:
        """The model with its totals alone. Its weights must be trained without times."""
        empty = np.zeros(0, np.intp)
        return replace(self, visits=self.visits.select_rows(empty), owner=empty, device=empty)

    def _sample_queries(
        self, rng: np.random.Generator, rows: Any, history_size: Any, device: Any
    ) -> tuple[Queries, float]:
        """Labelled queries from `rows` in random order, and the inclusion scale.

        They are a sample of single visits, and a sample of the whole devices in `device`.
        """
        devices = rng.permutation(np.unique(device[device >= 0]))[: MAX_TRAINING_VISITS // 2]
        on_devices = np.flatnonzero(np.isin(device, devices))
        scale = find_inclusion_scale(history_size)
        singles = np.flatnonzero(rng.random(len(rows)) < compute_inclusion(history_size, scale))
        device_group = np.unique(device[on_devices], return_inverse=True)[1]
        group = np.append(np.arange(len(singles)), len(singles) + device_group)
        rows = rows[np.append(singles, on_devices)]
        queries = Queries.from_groups(self.visits, rows, group, len(singles))
        queries = queries._replace(owner=self.owner[queries.first_rows])
        return queries.select_queries(rng.permutation(queries.query_count)), scale


def number_private_devices(device: pd.Series, owner: NDArray[np.intp]) -> NDArray[np.intp]:
    """Number the devices whose observed-owner visits have one owner; -1 for other visits."""
    code = np.where(owner >= 0, pd.factorize(device)[0], -1)
    owner_count = pd.Series(owner).groupby(code).transform("nunique").to_numpy()
    return np.where(owner_count == 1, code, -1)
