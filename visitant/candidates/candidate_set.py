"""Candidates' log weights given posterior moments: for scoring new visits, and for the E step."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import special

from visitant.candidates.retrieval import retrieve_candidates
from visitant.candidates.scoring import CandidateScorer, build_basket_features, build_score_table
from visitant.data.visits.schedule import Schedule, find_cells
from visitant.models.devices import VisitGroups, compute_log_device_weight
from visitant.models.estimates import Profiles
from visitant.models.outcomes import Baskets
from visitant.numerics.orthant import PATH_COUNT, compute_orthant_log_probability
from visitant.numerics.rowwise import compute_log_sum_exp, sample_systematic

# The sample size that estimates the total weight of the customers outside the top k.
SAMPLED_COUNT = 16


class Correlations(NamedTuple):
    """Correlations of a visit's utilities, including the variance of the owner's intercepts."""

    known: NDArray[np.float64]
    new: NDArray[np.float64]


class DeviceHistory(NamedTuple):
    """The state of the Chinese restaurant process that assigns visits to devices."""

    visits: NDArray[Any]  # per known customer, on their private devices
    concentration: float


@dataclass(frozen=True, eq=False)
class CandidateSet:
    """Each visit group's candidates: top-k customers, sampled customers, new, then outsiders."""

    schedule: Schedule
    baskets: Baskets
    groups: VisitGroups
    rows: NDArray[np.int32]  # groups × candidates
    log_weight: NDArray[np.float64]  # excludes the rate and basket terms
    first_column: NDArray[np.int32]  # a candidate's first column, if it was sampled repeatedly
    top_count: int
    new_column: int  # the column of the new customers

    @classmethod
    def from_scorer(
        cls,
        scorer: CandidateScorer,
        devices: DeviceHistory,
        unidentified: NDArray[np.intp],
        top_count: int,
    ) -> "CandidateSet":
        """Retrieve the candidates. `unidentified` has the new-customer row, then outsiders'."""
        profiles, schedule, groups = scorer.profiles, scorer.schedule, scorer.groups
        known_count, rng = scorer.known_count, np.random.default_rng(0)
        top_count = min(top_count, known_count)
        sampled_count = SAMPLED_COUNT * (top_count < known_count)
        known = slice(top_count + sampled_count)
        rows = np.zeros((groups.count, known.stop + len(unidentified)), np.int32)
        rows[:, known.stop :] = unidentified
        log_weight = np.zeros(rows.shape)
        first_column = np.tile(np.arange(rows.shape[1], dtype=np.int32), (groups.count, 1))
        for scored in retrieve_candidates(scorer, top_count):
            chunk, sampled = scored.chunk, slice(top_count, known.stop)
            columns, log_weight[chunk, :top_count] = scored.pop_top_scores(top_count)
            if sampled_count:
                drawn, log_weight[chunk, sampled] = _sample_remainder(rng, scored.score)
                columns = np.hstack([columns, drawn])
            rows[chunk, known] = scored.get_customers(columns)
            if scored.weight is not None:
                first_column[chunk, known] = (columns[:, :, None] == columns[:, None]).argmax(2)

        arrays = rows, log_weight, first_column
        result = cls(schedule, scorer.baskets, groups, *arrays, top_count, known.stop)
        scores = result.sum_by_group(result.compute_independent_scores(profiles))
        log_weight[:, known] -= scores[:, known]
        if (naive_bayes := scorer.naive_bayes) is not None:
            log_weight[:, known.stop + 1 :] = result.sum_by_group(naive_bayes.outsiders)[:, None]
        log_weight[groups.is_limited, known.stop :] = -np.inf
        log_weight[~groups.is_out_of_distribution, known.stop + 1 :] = -np.inf

        on_device = slice(groups.single_count, None)
        size = groups.size[on_device, None]
        others = np.pad(devices.visits[rows[on_device, known]], ((0, 0), (0, len(unidentified))))
        log_weight[on_device] += compute_log_device_weight(
            special.gammaln, devices.concentration, others, size
        )
        # An unidentified row's rate sums over many owners, but a device has exactly one.
        typical = np.log(np.exp(profiles.log_rate[schedule.cell_customer < known_count]).mean())
        first_cells = np.searchsorted(schedule.cell_customer, unidentified)
        log_owner_count = profiles.log_rate[first_cells] - typical
        log_weight[on_device, known.stop :] += (1 - size) * log_owner_count.clip(min=0)
        return result

    @cached_property
    def cells(self) -> NDArray[np.int32]:
        """Visits × candidates: the schedule cell at the visit's time."""
        rows, seconds = self.rows[self.groups.group_index], self.baskets.seconds[:, None]
        return np.asarray(find_cells(self.schedule, rows, seconds, self.schedule.search_depth))

    def compute_basket_log_probability(
        self, profiles: Profiles, correlations: Correlations, path_count: int = PATH_COUNT
    ) -> NDArray[Any]:
        """Visits × candidates: log p(basket), with correlated activities."""

        def compute_log_probability(correlation: NDArray[Any], cells: NDArray[Any]) -> NDArray[Any]:
            return compute_orthant_log_probability(
                *self.baskets[1:], *profiles[1:], correlation, cells, path_count
            )

        values = compute_log_probability(correlations.known, self.cells)
        if np.isfinite(profiles.log_rate[self.cells[0, self.new_column]]):
            new = [self.new_column]
            values[:, new] = compute_log_probability(correlations.new, self.cells[:, new])
        return values

    def compute_independent_scores(self, profiles: Profiles) -> NDArray[Any]:
        """Visits × candidates: log rate + log p(basket), with independent activities."""
        return self.apply_score_table(build_score_table(profiles, self.baskets.binary_count))

    def apply_score_table(self, table: NDArray[np.float32]) -> NDArray[np.float32]:
        """Visits × candidates: the product of `table` (cells × features) and basket features."""
        features = build_basket_features(self.baskets)
        return np.column_stack([np.vecdot(table.take(x, axis=0), features) for x in self.cells.T])

    def add_log_weights(self, by_visit: NDArray[Any]) -> NDArray[np.float64]:
        """Groups × candidates: `log_weight` plus the group sums of `by_visit`."""
        return np.asarray(self.log_weight + self.sum_by_group(by_visit))

    def compute_log_weights(
        self, profiles: Profiles, correlations: Correlations
    ) -> NDArray[np.float64]:
        """Groups × candidates: the full log weights, with correlated activities."""
        basket = self.compute_basket_log_probability(profiles, correlations)
        return self.add_log_weights(profiles.log_rate[self.cells] + basket)

    def sum_by_group(self, by_visit: NDArray[Any]) -> NDArray[Any]:
        """Sum the rows of `by_visit` within each visit group."""
        if self.groups.count == len(by_visit):
            return by_visit
        return np.add.reduceat(by_visit, self.groups.first_visit[:-1])

    def compute_visit_shares(self, probability: NDArray[Any]) -> NDArray[np.float64]:
        """Visits × candidates: each candidate's `probability`, summed over its columns."""
        first = self.first_column + probability.shape[1] * np.arange(len(probability))[:, None]
        shares = np.bincount(first.ravel(), probability.ravel())
        return np.asarray(shares[first[self.groups.group_index]])

    def aggregate_categories(
        self, probability: NDArray[Any]
    ) -> tuple[NDArray[np.int32], NDArray[Any]]:
        """The top-k customers, and groups × (top k, other known customers, new, outsider)."""
        edges = [self.top_count, self.new_column, self.new_column + 1]
        top, others, new, outsiders = np.split(probability, edges, 1)
        is_possible = np.isfinite(self.log_weight[:, : self.top_count])
        categories = np.column_stack([top, others.sum(axis=1), new, outsiders.sum(axis=1)])
        return np.where(is_possible, self.rows[:, : self.top_count], -1), categories


def _sample_remainder(
    rng: np.random.Generator, score: NDArray[np.float32]
) -> tuple[Any, NDArray[Any]]:
    """A systematic sample of each row's columns by exp(`score`), and their equal log weights."""
    log_total = compute_log_sum_exp(score)
    cumulative = np.exp(score - np.nan_to_num(log_total, neginf=0)[:, None]).cumsum(axis=1)
    drawn = sample_systematic(cumulative, SAMPLED_COUNT, rng.random(len(score)))
    return drawn, log_total[:, None] - np.log(SAMPLED_COUNT)
