"""Cox's partial likelihood and its derivatives, with Efron's or Breslow's ties.

A `RiskBlock` depends on other partitions only through values at the event times, so blocks add.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import compress
from typing import NamedTuple, Self

import numpy as np

from visitant.errors import InputError
from visitant.numerics.arrays import Flags, Floats, Integers
from visitant.partitions.collection import Partitions
from visitant.survival.cox_regression.design import (
    Design,
    mark_sparse_covariates,
    sum_outer_products,
)
from visitant.survival.cox_regression.intervals import Intervals, collect_events
from visitant.survival.cox_regression.spans import EventTimes, Spans
from visitant.validation import validate_choice


@dataclass(frozen=True)
class ScaledRisks:
    """Values in units of exp(`shift`), the midpoint of the linear predictors' range."""

    values: Floats
    minimum: float
    maximum: float

    @property
    def shift(self) -> float:
        return (self.minimum + self.maximum) / 2

    def __add__(self, other: ScaledRisks) -> ScaledRisks:
        minimum, maximum = min(self.minimum, other.minimum), max(self.maximum, other.maximum)
        with np.errstate(all="ignore"):
            scales = np.exp(np.array([self.shift, other.shift]) - (minimum + maximum) / 2)
            return ScaledRisks(self.values * scales[0] + other.values * scales[1], minimum, maximum)


class HazardTerms(NamedTuple):
    """By event time, for a linear predictor of `shift`."""

    beta: Floats
    shift: float
    increments: Floats
    efron_correction: Floats | None  # subtracted for the rows that have an event at that time


class ScoreTerms(NamedTuple):
    """The inputs of the score residuals, by event time."""

    hazards: HazardTerms
    mean_hazards: list[HazardTerms]  # by covariate: each term times its risk set's mean
    mean: Floats
    scale: Floats


@dataclass(frozen=True, eq=False)
class RiskBlock:
    """The rows that span at least one event time, in the order of `spans`."""

    spans: Spans
    x: Design  # centered like `offset`
    weight: Floats | None
    offset: Floats | None
    cluster: Integers | None
    event_rows: Integers
    _risk_cache: dict[bytes, ScaledRisks] = field(default_factory=dict, init=False)

    @classmethod
    def build(
        cls,
        rows: Intervals,
        times: EventTimes,
        center: Floats,
        mean_offset: float,
        is_sparse: Flags,
    ) -> Self:
        spans = Spans.from_bounds(*rows.find_bounds(times), len(times.time))
        order = spans.row.astype(np.intp)
        x = Design.build(rows.covariates.values(), order, center, is_sparse)
        weight = None if rows.weight is None else rows.weight.take(order)
        cluster = None if rows.cluster is None else rows.cluster.take(order)
        offset = None if rows.offset is None else rows.offset.take(order) - mean_offset
        return cls(spans, x, weight, offset, cluster, np.flatnonzero(rows.event.take(order)))

    def compute_bounds(self) -> Floats:
        return self.x.compute_bounds()

    def compute_predictor(self, beta: Floats) -> Floats:
        predictor = self.x.compute_predictor(beta)
        return predictor if self.offset is None else predictor + self.offset

    def sum_risks(self, beta: Floats, with_covariates: bool) -> ScaledRisks:
        """By time, over the rows at risk: Σ risk, then `with_covariates` each Σ risk · x."""
        risks = self._compute_risks(beta)
        if with_covariates:
            return replace(risks, values=self.x.sum_at_times(self.spans, risks.values))
        return replace(risks, values=self.spans.sum_at_times(risks.values))

    def compute_expected(self, hazards: HazardTerms) -> Floats:
        """Each row's expected event count times its weight."""
        risks = self._compute_risks(hazards.beta)
        scale = np.exp(risks.shift - hazards.shift)
        total = self.spans.sum_over_spans(scale * hazards.increments)
        if hazards.efron_correction is not None:
            event_time = self.spans.last[self.event_rows]
            total[self.event_rows] -= scale * hazards.efron_correction[event_time]
        total *= risks.values
        return total

    def sum_first_moments(self, hazards: HazardTerms) -> Floats:
        """Σ expected · x."""
        return self.x.sum_columns(self.compute_expected(hazards))

    def sum_second_moments(self, hazards: HazardTerms) -> Floats:
        """Σ expected · x xᵀ. Summing over rows avoids a matrix for each event time."""
        return self.x.sum_products(self.compute_expected(hazards))

    def sum_score_residuals(
        self, terms: ScoreTerms, group: Integers, group_count: int = 0
    ) -> Floats:
        """Groups × covariates: the sums of the rows' weighted score residuals."""
        expected, time = self.compute_expected(terms.hazards), self.spans.last[self.event_rows]
        weight = terms.scale[time] * (1 if self.weight is None else self.weight[self.event_rows])
        observed = (self.x.take_rows(self.event_rows) - terms.mean[time].T) * weight
        group, group_count = group.astype(np.intp), group_count or int(group.max(initial=0)) + 1
        sums = np.empty((group_count, len(self.x)))
        for column, values in enumerate(self.x):
            residual = self.compute_expected(terms.mean_hazards[column])
            residual -= expected * values
            residual[self.event_rows] += observed[column]
            sums[:, column] = np.bincount(group, residual, group_count)
        return sums

    def sum_cluster_products(self, scores: list[ScoreTerms]) -> Floats:
        """Σ s sᵀ over clusters, where s concatenates a cluster's residuals for all `scores`."""
        assert self.cluster is not None
        residuals = np.hstack([self.sum_score_residuals(terms, self.cluster) for terms in scores])
        return residuals.T @ residuals

    def _compute_risks(self, beta: Floats) -> ScaledRisks:
        """Each row's weight · exp(predictor), cached for the latest `beta`."""
        if (risks := self._risk_cache.get(beta.tobytes())) is None:
            self._risk_cache.clear()
            risk = self.compute_predictor(beta)
            risks = ScaledRisks(risk, risk.min(initial=0), risk.max(initial=0))
            risk -= risks.shift
            with np.errstate(all="ignore"):
                np.exp(risk, out=risk)
                if self.weight is not None:
                    risk *= self.weight
            self._risk_cache[beta.tobytes()] = risks
        return risks


@dataclass(frozen=True, eq=False)
class RiskSets:
    """The events in time order, and the blocks of rows at risk."""

    times: EventTimes
    blocks: Partitions[RiskBlock]
    names: list[str]
    is_clustered: bool
    center: Floats  # the events' mean covariates, subtracted from every row; 0 if sparse
    mean_offset: float
    covariate_range: Floats
    event_order: Integers  # each event's index among the input's events
    event_time: Integers  # an index into `times`
    event_x: Floats  # events × covariates
    event_weight: Floats
    event_offset: Floats
    tie_offsets: Integers  # the index of each time's first event
    efron_fraction: Floats  # by event: the fraction of its ties removed from its risk set

    @classmethod
    def build(cls, rows: Partitions[Intervals], ties: str) -> Self:
        is_efron = validate_choice(ties, "ties", ("efron", "breslow")) == "efron"
        events = collect_events(rows)
        if not len(events.stop):
            raise InputError("No row ends in an event; a Cox model needs at least 1.")
        times = events.find_event_times()
        order, names = events.order_by_time(), list(events.covariates)
        x = np.empty((len(order), len(names)), order="F")
        for values, column in zip(events.covariates.values(), x.T, strict=True):
            values.astype(float, copy=False).take(order, out=column, mode="clip")
        events = replace(events, covariates={}).select_rows(order)
        time = times.search_right(events.stop, events.stratum) - 1
        tie_count = np.bincount(time)
        tie_offsets = tie_count.cumsum() - tie_count
        offset = np.zeros(len(x)) if events.offset is None else events.offset
        is_sparse = mark_sparse_covariates(x)
        center, mean_offset = x.mean(axis=0) * ~is_sparse, float(offset.mean())
        blocks = rows.map_and_persist(
            lambda item: RiskBlock.build(item, times, center, mean_offset, is_sparse)
        )
        return cls(
            times=times,
            blocks=blocks,
            names=names,
            is_clustered=events.cluster is not None,
            center=center,
            mean_offset=mean_offset,
            covariate_range=np.ptp(np.vstack(list(blocks.map(RiskBlock.compute_bounds))), axis=0),
            event_order=order,
            event_time=time,
            event_x=np.subtract(x, center, out=x),
            event_weight=events.get_weights(),
            event_offset=offset - mean_offset,
            tie_offsets=tie_offsets,
            efron_fraction=(np.arange(len(x)) - tie_offsets[time]) / tie_count[time] * is_efron,
        )

    def select_covariates(self, mask: Flags) -> Self:
        return replace(
            self,
            blocks=self.blocks.map_and_persist(
                lambda block: replace(block, x=block.x.select_covariates(mask))
            ),
            names=list(compress(self.names, mask)),
            center=self.center[mask],
            covariate_range=self.covariate_range[mask],
            event_x=self.event_x[:, mask],
        )

    @cached_property
    def term_weight(self) -> Floats:
        """The mean weight of each event's ties."""
        return (self.sum_by_time(self.event_weight) / np.bincount(self.event_time))[self.event_time]

    @cached_property
    def event_sum(self) -> Floats:
        """Σ weight · x over the events."""
        return self.event_weight @ self.event_x

    @property
    def has_ties(self) -> bool:
        return len(self.tie_offsets) < len(self.event_time)

    @cached_property
    def has_efron_terms(self) -> bool:
        return bool(self.efron_fraction.any())

    def sum_by_time(self, event_values: Floats) -> Floats:
        if not self.has_ties:
            return event_values
        if event_values.ndim == 1:  # `reduceat` is slow for short groups.
            return np.bincount(self.event_time, event_values).astype(float, copy=False)
        return np.add.reduceat(event_values, self.tie_offsets)

    def compute_event_predictor(self, beta: Floats) -> Floats:
        return self.event_x @ beta + self.event_offset


class LikelihoodValue:
    """The likelihood at `beta`. Each event has one term, which a method's `scale` multiplies."""

    def __init__(self, sets: RiskSets, beta: Floats) -> None:
        self.sets, self.beta = sets, beta
        self._evaluate_terms(with_covariates=False)

    def _evaluate_terms(self, with_covariates: bool) -> Floats:
        """Set the attributes; return each term's Σ risk, then `with_covariates` each Σ risk · x."""
        sets, beta = self.sets, self.beta
        risks = sets.blocks.map_and_sum(lambda block: block.sum_risks(beta, with_covariates))
        self.shift = risks.shift
        # Overflow makes `is_finite` false, and the line search then rejects the step.
        with np.errstate(all="ignore"):
            sums = risks.values.take(sets.event_time, axis=0) if sets.has_ties else risks.values
            if sets.has_efron_terms:
                risk = sets.event_weight * np.exp(sets.compute_event_predictor(beta) - self.shift)
                x = np.insert(sets.event_x[:, : sums.shape[1] - 1], 0, 1, axis=1)
                tied_sums = sets.sum_by_time(risk[:, None] * x)
                sums -= sets.efron_fraction[:, None] * tied_sums[sets.event_time]
            self.risk_sum = sums[:, 0].copy()
            self.term_hazard = sets.term_weight / self.risk_sum
            log_numerator = sets.event_sum @ beta + sets.event_weight @ (
                sets.event_offset - self.shift
            )
            log_denominator = sets.term_weight @ np.log(self.risk_sum)
            self.log_likelihood = float(log_numerator - log_denominator)
            self.is_finite = bool(np.isfinite(self.log_likelihood + self.term_hazard.sum()))
        return sums

    def compute_hazards(self, scale: Floats | float = 1.0) -> HazardTerms:
        sets, hazard = self.sets, scale * self.term_hazard
        increments = sets.sum_by_time(hazard)
        correction = (
            sets.sum_by_time(hazard * sets.efron_fraction) if sets.has_efron_terms else None
        )
        return HazardTerms(self.beta, self.shift, increments, correction)

    def compute_second_moments(self, scale: Floats | float = 1.0) -> Floats:
        sum_moments = partial(RiskBlock.sum_second_moments, hazards=self.compute_hazards(scale))
        return self.sets.blocks.map_and_sum(sum_moments)

    def compute_gradient(self) -> Floats:
        """The score, as a sum over rows, which needs no risk set's mean."""
        sum_moments = partial(RiskBlock.sum_first_moments, hazards=self.compute_hazards())
        return self.sets.event_sum - self.sets.blocks.map_and_sum(sum_moments)


class PartialLikelihood(LikelihoodValue):
    """Adds `mean`: events × covariates, the weighted mean of each term's risk set."""

    def __init__(self, sets: RiskSets, beta: Floats) -> None:
        self.sets, self.beta = sets, beta
        sums = self._evaluate_terms(with_covariates=True)
        with np.errstate(all="ignore"):
            sums /= self.risk_sum[:, None]
            self.mean = sums[:, 1:]
            self.is_finite &= bool(np.isfinite(sums.sum()))

    @property
    def mean_by_time(self) -> Floats:
        """Times × covariates: the risk sets' weighted means, averaged over tied events."""
        return self.sets.sum_by_time(self.mean) / np.bincount(self.sets.event_time)[:, None]

    def compute_score(self, scale: Floats | float = 1.0) -> Floats:
        sets = self.sets
        return (scale * sets.event_weight) @ sets.event_x - (scale * sets.term_weight) @ self.mean

    def compute_information(self, scale: Floats | float = 1.0) -> Floats:
        total = self.compute_second_moments(scale)
        total -= sum_outer_products(self.mean.T, scale * self.sets.term_weight)
        return (total + total.T) / 2

    def compute_score_terms(self, scale: Floats | float = 1.0) -> ScoreTerms:
        """Tied events must have the same `scale`."""
        mean_hazards = [self.compute_hazards(scale * mean) for mean in self.mean.T]
        time_scale = np.broadcast_to(scale, len(self.mean))[self.sets.tie_offsets]
        return ScoreTerms(self.compute_hazards(scale), mean_hazards, self.mean_by_time, time_scale)

    def compute_score_covariance(self, *scales: Floats | float) -> Floats:
        """The cluster-robust covariance of the concatenated scores at these `scales`."""
        scores = [self.compute_score_terms(scale) for scale in scales]
        return self.sets.blocks.map_and_sum(partial(RiskBlock.sum_cluster_products, scores=scores))
