"""Approximate log scores of known customers as the owners of latent-owner visits.

Activities are treated as independent, which makes scoring a matrix product. The scores only select
candidates, whose probabilities come from the full model.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import special

from visitant.candidates.naive_bayes import NaiveBayesScorer
from visitant.data.visits.schedule import ABSENT, Schedule, find_cells, find_segments
from visitant.models.devices import MAX_LOGINS, VisitGroups
from visitant.models.estimates import Profiles
from visitant.models.outcomes import Baskets, compute_typical_utility
from visitant.numerics.rowwise import build_sum_matrix, split_rows

TOP_K = MAX_LOGINS  # so that all logins of a shared device are candidates
CHUNK_PAIRS = 2_000_000


@dataclass(eq=False)
class CandidateScorer:
    """Log scores of every known customer, for one chunk of visit groups at a time."""

    profiles: Profiles
    schedule: Schedule
    known_count: int
    baskets: Baskets
    groups: VisitGroups
    naive_bayes: NaiveBayesScorer | None = None

    def __post_init__(self) -> None:
        self._first_visit, self._depth = self.groups.first_visit, self.schedule.search_depth
        self._seconds = self.baskets.seconds.astype(np.int32)
        self._features = build_basket_features(self.baskets)
        self._table = build_score_table(self.profiles, self.baskets.binary_count)

    def split_groups(self, groups: slice = slice(None)) -> list[slice]:
        """Split `groups` into chunks of at most `CHUNK_PAIRS` (group, customer) pairs."""
        start, stop, _ = groups.indices(self.groups.count)
        return split_rows(stop, CHUNK_PAIRS // self.known_count, start)

    def compute_rate_shares(self) -> NDArray[np.float64]:
        """Each known customer's maximum rate over their cells, normalised to sum to 1."""
        highest = np.full(len(self.schedule.first_segment), -np.inf)
        np.maximum.at(highest, self.schedule.cell_customer, self.profiles.log_rate)
        return np.asarray(special.softmax(highest[: self.known_count]))

    def score_groups(self, chunk: slice) -> NDArray[np.float32]:
        """Groups × customers: the log score, or -inf where the customer is ineligible."""
        score = self._sum_by_group(self._score_visits, chunk, self.known_count)
        if self.naive_bayes is not None:
            score += self._sum_by_group(self.naive_bayes, chunk, self.known_count)
        allowed = self.groups.allowed[chunk]
        limited = np.flatnonzero(np.diff(allowed.indptr))
        score[limited] = np.where(allowed[limited].toarray(), score[limited], -np.inf)
        return score

    def score_pairs(self, chunk: slice, customers: NDArray[np.intp]) -> NDArray[np.float32]:
        """The rate and basket score of `customers` (groups × sample size)."""

        def score_visits(visits: NDArray[np.intp]) -> NDArray[np.float32]:
            rows = customers[self.groups.group_index[visits] - chunk.start]
            seconds = self._seconds[visits, None]
            cell = find_cells(self.schedule, rows, seconds, self._depth, np.take)
            score = np.matvec(self._table.take(cell, axis=0), self._features[visits])
            return np.where(cell == ABSENT, -np.inf, score)

        return self._sum_by_group(score_visits, chunk, customers.shape[1])

    def _sum_by_group(
        self, score_visits: Callable[[Any], Any], chunk: slice, width: int
    ) -> NDArray[np.float32]:
        visits = np.arange(self._first_visit[chunk.start], self._first_visit[chunk.stop])
        group = self.groups.group_index[visits] - self.groups.group_index[visits[0]]
        if group[-1] + 1 == len(visits):
            return np.asarray(score_visits(visits))
        group_sum = build_sum_matrix(group, group[-1] + 1).tocsc()
        total = np.zeros((group[-1] + 1, width), np.float32)
        step = max(CHUNK_PAIRS // self.known_count, len(total))
        for batch in split_rows(len(visits), step):
            total += group_sum[:, batch] @ score_visits(visits[batch])
        return total

    def _score_visits(self, visits: NDArray[np.intp]) -> NDArray[np.float32]:
        """Score all customers at the earliest time, then rescore those whose cell changes."""
        schedule, seconds, features = self.schedule, self._seconds[visits], self._features[visits]
        customers = np.arange(self.known_count)
        times = schedule.clock.convert_times(seconds)
        segment = find_segments(schedule, customers, seconds[times.argmin()], self._depth)

        def score_segments(segment: NDArray[np.int32]) -> NDArray[np.float32]:
            cell = schedule.segment_cell[segment]
            score = features @ self._table[cell].T
            score[:, cell == ABSENT] = -np.inf
            return np.asarray(score)

        score = score_segments(segment)
        while (changes := schedule.segment_end[segment] <= times.max()).any():
            customers, segment = customers[changes], segment[changes] + 1
            has_started = schedule.segment_start[segment] <= times[:, None]
            rescored = score_segments(segment)
            score[:, customers] = np.where(has_started, rescored, score[:, customers])
        return score


def build_basket_features(baskets: Baskets) -> NDArray[np.float32]:
    """Visits × features, whose product with `build_score_table` is the log score."""
    binary, other = slice(baskets.binary_count), slice(baskets.binary_count, None)
    amounts = compute_typical_utility(baskets.lower[:, other], baskets.upper[:, other])
    columns = [np.ones((len(amounts), 1)), baskets.upper[:, binary] > 0, amounts, amounts**2]
    return np.hstack(columns, dtype=np.float32)


def build_score_table(profiles: Profiles, binary_count: int) -> NDArray[np.float32]:
    """Cells × features: the coefficients of `build_basket_features`."""
    standardized_utility = profiles.utility / profiles.utility_sd
    present, absent = (
        special.log_ndtr(sign * standardized_utility[:, :binary_count]) for sign in (1, -1)
    )
    standardized_utility = standardized_utility[:, binary_count:]
    sd = profiles.utility_sd[:, binary_count:]
    base = (
        profiles.log_rate
        + absent.sum(axis=1)
        - (standardized_utility**2 / 2 + np.log(sd)).sum(axis=1)
    )
    base = base.clip(min=-1e30)  # BLAS would turn -inf into NaN
    return np.hstack(
        [base[:, None], present - absent, standardized_utility / sd, -0.5 / sd**2], dtype="f4"
    )
