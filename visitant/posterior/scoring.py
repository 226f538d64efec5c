"""Posterior predictions for visits: each owner's rate and activity profile over a time span."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import special

from visitant.candidates.candidate_set import CandidateSet, Correlations
from visitant.candidates.naive_bayes import NaiveBayesScorer
from visitant.candidates.scoring import TOP_K, CandidateScorer
from visitant.data.visits.log import VisitLog
from visitant.data.visits.schedule import Schedule, build_schedule
from visitant.errors import InputError
from visitant.imputation.scorer.exposure import Exposure
from visitant.io.names import format_names
from visitant.models.devices import VisitGroups, group_visits
from visitant.models.estimates import PosteriorMoments, Profiles
from visitant.models.marketing import encode_sends
from visitant.models.outcomes import Baskets
from visitant.models.structure import LOGIT_ANONYMOUS
from visitant.numerics.orthant import compute_correlation
from visitant.numerics.rowwise import compute_probabilities
from visitant.numerics.time_axis import count_seconds_since
from visitant.posterior.record import Record
from visitant.posterior.visit_evidence import Evidence

MAX_DAYS = 60 * 365  # times are 32-bit seconds


@dataclass(frozen=True, eq=False)
class Predictor:
    """A fit over a time span. Its rows are the known customers, a new customer, then outsiders.

    Activity parameters enter by their posterior moments, and rates by their posterior mean.
    """

    record: Record
    origin: pd.Timestamp
    windows: NDArray[np.int64]
    schedule: Schedule

    @classmethod
    def from_record(cls, record: Record, log: VisitLog | None = None) -> "Predictor":
        """Span the fit and `log`, extending each window that reaches an end of the fit."""
        spans: list[Any] = [record] if log is None else [record, log]
        origin, end = min(span.start for span in spans), max(span.end for span in spans)
        if (end - origin).days > MAX_DAYS:
            raise InputError(
                f"The visits and the fitted log span {(end - origin).days:,} days; the limit is "
                f"{MAX_DAYS:,}. Check their dates."
            )
        shift, fitted_end, length = (
            int((t - origin).total_seconds()) for t in (record.start, record.end, end)
        )
        window_start, window_end = (record.windows + shift).T
        known = np.column_stack(
            [
                np.where(window_start == shift, 0, window_start),
                np.where(window_end == fitted_end, length, window_end),
            ]
        )
        windows = np.vstack([known, np.tile([0, length], (len(record.unidentified.rate), 1))])

        actions = record.structure.actions
        sends = record.sends._replace(
            start=record.sends.start + shift, end=record.sends.end + shift
        )
        if log is not None:
            if absent := [a for a in record.structure.activities if a not in log.activities]:
                raise InputError(
                    f"The log lacks these activities of the fit: {format_names(absent)}."
                )
            if unknown := [action for action in log.actions if action not in actions]:
                raise InputError(
                    f"The fit lacks these actions of the log: {format_names(unknown)}."
                )
            sends = sends.append_rows(encode_sends(log.sends, record.customers, actions, origin))
        return cls(record, origin, windows, build_schedule(sends, windows, len(actions), length))

    def group_visits(self, log: VisitLog) -> tuple[NDArray[np.intp], VisitGroups]:
        """Return the indices of `log`'s anonymous visits, sorted by visit group, and the groups."""
        record, frame = self.record, log.visits
        anonymous = np.flatnonzero(frame["customer"].isna())
        logins = record.logins.add_visits(
            frame["device"], record.customers.get_indexer(frame["customer"])
        )
        device = logins.mask_public_devices(frame["device"].iloc[anonymous])
        seconds = count_seconds_since(self.origin, frame["time"].iloc[anonymous])
        windows = self.windows[: len(record.customers)]
        is_out_of_distribution = (
            np.ones(len(anonymous), bool)
            if record.density_ratio is None
            else record.density_ratio.is_out_of_distribution(log, anonymous)
        )
        order, groups = group_visits(
            device,
            logins.find_candidates(device, seconds, windows),
            seconds,
            windows,
            is_out_of_distribution,
        )
        return anonymous[order], groups

    def assign_groups(
        self, log: VisitLog, visits: NDArray[np.intp], groups: VisitGroups
    ) -> tuple[Any, Any]:
        """Return the joint model's `Estimates.candidates` and `probability` for grouped visits."""
        evidence = Evidence.from_log(log, visits, self.record.outcomes, self.record.feature_model)
        seconds = count_seconds_since(self.origin, log.visits["time"].iloc[visits])
        candidate_set = self.build_candidate_set(
            self.build_baskets(seconds, evidence), groups, self.build_feature_scorer(evidence)
        )
        return candidate_set.aggregate_categories(
            compute_probabilities(
                candidate_set.compute_log_weights(self.profiles, self.correlations)
            )
        )

    @property
    def exposure(self) -> Exposure:
        """The schedule in the owner scorer's form."""
        record = self.record
        offset = int((record.start - self.origin).total_seconds())
        windows = self.windows[: len(record.customers)]
        return Exposure(self.schedule, windows, record.structure.arrival_effects, offset)

    def build_baskets(self, seconds: NDArray[np.int64], evidence: Evidence) -> Baskets:
        """Combine `evidence` with its times, in `seconds` from `origin`."""
        return Baskets(seconds, evidence.lower, evidence.upper, self.record.structure.binary_count)

    def build_feature_scorer(self, evidence: Evidence) -> NaiveBayesScorer | None:
        """Return the scorer of `evidence.tokens`, or None if the fit has no feature model."""
        model = self.record.feature_model
        return None if model is None else NaiveBayesScorer(model, evidence.tokens)

    def build_candidate_set(
        self,
        baskets: Baskets,
        groups: VisitGroups,
        feature_scorer: NaiveBayesScorer | None,
    ) -> CandidateSet:
        """Select the top-k candidate owners of each visit group."""
        known_count = len(self.record.customers)
        scorer = CandidateScorer(
            self.profiles, self.schedule, known_count, baskets, groups, feature_scorer
        )
        unidentified = np.arange(known_count, len(self.windows))
        return CandidateSet.from_scorer(scorer, self.record.devices, unidentified, TOP_K)

    @cached_property
    def profiles(self) -> Profiles:
        """Each cell's anonymous visit rate and utility moments."""
        record = self.record
        # A fit without anonymous visits has no δ, so the identified rate is used.
        rate = self.mean_rates[1 if record.structure.has_anonymity else 0]
        return self.build_profiles(record.moments, rate)

    def build_profiles(self, known: PosteriorMoments, rate: NDArray[Any]) -> Profiles:
        """Build profiles from the `known` customers' moments and each cell's anonymous `rate`."""
        moments = known.append_rows(self.record.unidentified.moments)
        return moments.compute_profiles_at_rate(rate, self.record.structure, self.schedule)

    @cached_property
    def mean_rates(self) -> Any:
        """2 × cells: the posterior mean of identified and anonymous visits a week."""
        draws = self.record.snapshots.arrival
        return sum(self.compute_rates(arrival) for arrival in draws) / len(draws)

    def compute_rates(self, arrival: NDArray[Any]) -> NDArray[np.float64]:
        """Compute `mean_rates` for one draw of the known customers' `arrival` parameters."""
        structure, unidentified = self.record.structure, self.record.unidentified
        lifts = unidentified.moments.mean[:, structure.arrival_columns] * np.append(
            np.ones(arrival.shape[1] - 1), 0
        )
        rows, state = self.schedule.cell_customer, self.schedule.cell_state
        rate = np.exp(structure.compute_log_rate(np.vstack([arrival, lifts])[rows], state))
        logit = (
            arrival[:, LOGIT_ANONYMOUS]
            if structure.has_anonymity
            else np.full(len(arrival), -np.inf)
        )
        shift = state[:, structure.arrival_effects] @ self.record.anonymity_shift
        share = special.expit(np.append(logit, np.inf + unidentified.rate)[rows] + shift)
        rate *= np.append(np.ones(len(arrival)), unidentified.rate)[rows]
        return np.asarray(rate * [1 - share, share])

    @cached_property
    def correlations(self) -> Correlations:
        """The correlation matrices of a visit's utilities, for known and new customers."""
        snapshots, intercepts = self.record.snapshots, self.record.structure.intercept_columns
        noise = snapshots.noise_covariance.mean(axis=0, dtype=float)
        known = np.diag(self.record.moments.variance[:, intercepts].mean(axis=0))
        new = snapshots.covariance[:, intercepts, intercepts].mean(axis=0)
        return Correlations(compute_correlation(noise + known), compute_correlation(noise + new))
