"""Join the hierarchical fit of the observed-owner visits to the model of the latent-owner ones.

The hierarchy measures the rate of observed-owner visits. With odds e^η that a visit's owner is
latent, the rate of all visits is that times 1 + e^η. Assignments do not feed back into the
hierarchy or the scorer, so wrong ones cannot reinforce a customer's rate.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import special

from visitant.imputation.anonymity import AnonymityDraws, add_observed_share, draw_observed_shares
from visitant.imputation.assignment import Assignment
from visitant.imputation.frequency import NODES
from visitant.models.design import Design
from visitant.models.estimates import (
    NEW,
    OUTSIDER,
    Draw,
    Estimates,
    PosteriorMoments,
    UnidentifiedOwners,
)
from visitant.models.outcomes import compute_typical_values
from visitant.models.structure import LOG_RATE, LOGIT_ANONYMOUS

# The anonymity can explain at most this share of the variance of the observed log rates.
MAX_EXPLAINED_SHARE = 0.95
NEWTON_STEPS = 4
MIN_LINK_Z_SCORE = 2.0


def pool_draws(design: Design, observed: Draw, anonymity: AnonymityDraws) -> Draw:
    """The population of all visits. The two inputs' chain and draw axes broadcast."""
    lifts = design.structure.log_lift_columns
    log_odds = anonymity.latent_mean[..., None] + anonymity.spread[..., None] * NODES
    log_factor = np.logaddexp(0, log_odds)
    shape = anonymity.spread.shape
    observed = Draw(*(np.broadcast_to(x, (*shape, *x.shape[2:])) for x in observed))
    mean, sd = observed.mean.copy(), observed.sd.copy()
    mean[..., lifts] += anonymity.log_lift_correction
    mean[..., LOG_RATE] += log_factor.mean(axis=-1)
    explained = np.minimum(log_factor.var(axis=-1), MAX_EXPLAINED_SHARE * sd[..., LOG_RATE] ** 2)
    sd[..., LOG_RATE] = np.sqrt(sd[..., LOG_RATE] ** 2 - explained)
    return observed._replace(
        mean=_insert_anonymity(mean, anonymity.logit_mean),
        sd=_insert_anonymity(sd, anonymity.logit_sd),
        covariate_effect=_insert_anonymity(observed.covariate_effect),
        anonymity_correlation=np.zeros((*shape, 0)),
        total_lift=observed.total_lift * np.exp(anonymity.log_lift_correction),
        anonymity_shift=anonymity.anonymity_shift,
        visitor_count=anonymity.visitor_count,
        new_count=anonymity.new_count,
        visitless_count=(observed.visitless_count - anonymity.new_count).clip(min=0),
        new_visits=anonymity.new_visits,
        outsider_visits=anonymity.outsider_visits,
    )


def pool_estimates(
    rng: np.random.Generator,
    design: Design,
    observed: Estimates,
    draws: Draw,
    anonymity: AnonymityDraws,
    assignment: Assignment,
) -> Estimates:
    """Estimates for all visits. `anonymity` has one draw for each of the snapshots."""
    snapshots, structure = observed.snapshots, design.structure
    arrival = _draw_customers(rng, design, observed, anonymity, assignment)
    owner = _number_new_customers(rng, design, assignment.drawn, anonymity.new_count)
    covariance = _insert_anonymity(_insert_anonymity(snapshots.covariance), axis=1)
    covariance[:, LOGIT_ANONYMOUS, LOGIT_ANONYMOUS] = anonymity.logit_sd**2
    mean, variance, noise_sd = observed.customers
    # The engine's means are averaged over more draws than the snapshots hold.
    change = arrival.mean(axis=0) - _insert_anonymity(snapshots.arrival.mean(axis=0))
    mean = _insert_anonymity(mean)
    mean[:, structure.arrival_columns] += change
    variance = np.hstack([variance[:, structure.activity_columns], arrival.var(axis=0)])
    snapshots = snapshots._replace(owner=owner, arrival=arrival, covariance=covariance)
    return replace(
        observed,
        draws=draws,
        snapshots=snapshots._replace(coefficients=_insert_anonymity(snapshots.coefficients)),
        customers=PosteriorMoments(mean, variance, noise_sd),
        unidentified=_describe_unidentified(design, draws, assignment, noise_sd),
        candidates=assignment.candidates,
        probability=assignment.probability,
    )


def _insert_anonymity(theta: NDArray[Any], values: Any = 0, axis: int = -1) -> NDArray[Any]:
    """Insert logit δ, which the observed-owner fit lacks, before the log rate."""
    return np.insert(theta, LOG_RATE, values, axis=axis)


def _draw_customers(
    rng: np.random.Generator,
    design: Design,
    observed: Estimates,
    anonymity: AnonymityDraws,
    assignment: Assignment,
) -> NDArray[np.float32]:
    """Snapshots × known customers × (log lifts, logit δ, log rate), over all visits.

    An assigned visit's evidence about η is weighted by its probability, so where the assignments
    equal the prior, η keeps the population's spread.
    """
    customer_count, sizes = len(design.customers), design.groups.size
    owner = assignment.drawn.clip(min=-1) + 1
    assigned = sum(np.bincount(x, sizes, customer_count + 1)[1:] for x in owner.T) / owner.shape[1]
    weight = sizes[:, None] * assignment.probability[:, : assignment.candidates.shape[1]] ** 2
    squares = np.bincount(assignment.candidates.ravel() + 1, weight.ravel(), customer_count + 1)[1:]
    certainty = (squares / (assigned + 1e-3)).clip(max=1)

    snapshots, schedule = observed.snapshots, design.schedule
    cells = np.flatnonzero(schedule.cell_customer < customer_count)
    customer, state = schedule.cell_customer[cells], schedule.cell_state[cells]
    day_weeks = snapshots.calendar.mean(axis=0) * design.calendar.weeks
    weeks = design.segments.compute_exposure(day_weeks)[cells]
    rate_mean = observed.draws.mean[..., LOG_RATE].mean()
    rate_variance = observed.draws.sd[..., LOG_RATE].mean() ** 2

    lifts = design.structure.log_lift_columns
    lift_variance = (observed.draws.sd[..., lifts] ** 2).mean(axis=(0, 1))
    reliability = (1 - observed.customers.variance[:, lifts] / lift_variance).clip(0, 1)
    # Where lifts clearly covary with the rate, the hierarchy shrinks them to that regression.
    links = snapshots.covariance[:, lifts, LOG_RATE]
    link_reliability = links.mean(axis=0) ** 2 / ((links**2).mean(axis=0) + 1e-30)

    arrival, added_slopes = _insert_anonymity(snapshots.arrival), []
    for draw, mean, spread, shift in zip(
        arrival, anonymity.latent_mean, anonymity.spread, anonymity.latent_shift, strict=True
    ):
        # Anonymity lowers the observed rate: Cov(η, observed log rate) = −σ² E[δ] (Stein's lemma).
        covariance = -(spread**2) * special.expit(mean + spread * NODES).mean()
        total_variance = max(rate_variance, covariance**2 / spread**2 / MAX_EXPLAINED_SHARE)
        centre = mean + covariance / total_variance * (draw[:, LOG_RATE] - rate_mean)
        variance = spread**2 - covariance**2 / total_variance

        shifted = draw + np.append(shift, [0, 0])
        log_rate = design.structure.compute_log_rate(shifted[customer], state)
        exposure = np.bincount(customer, np.exp(log_rate.clip(max=20)) * weeks, customer_count)
        expected = exposure * np.exp(centre + variance / 2)
        expected *= assigned.sum() / expected.sum()
        max_count = certainty * (assigned + expected) + squares
        count = (assigned - (1 - certainty) * expected).clip(0, max_count)
        log_odds = _draw_log_odds(rng, centre, variance, count, certainty * exposure)

        log_factor = np.logaddexp(0, log_odds)
        correction = np.logaddexp(0, log_odds[:, None] + shift) - log_factor[:, None]
        # An observed lift is shrunk to the population's, so its correction is shrunk equally.
        mean_correction = correction.mean(axis=0)
        deviation, log_rate = (
            correction - mean_correction,
            draw[:, LOG_RATE] - draw[:, LOG_RATE].mean(),
        )
        predicted = np.outer(log_rate, log_rate @ deviation / (log_rate @ log_rate + 1e-9))
        deviation = reliability * deviation + (1 - reliability) * link_reliability * predicted
        added_slopes.append(log_rate @ deviation / (log_rate @ log_rate + 1e-9))
        draw[:, :LOGIT_ANONYMOUS] += mean_correction + deviation
        draw[:, LOGIT_ANONYMOUS] = add_observed_share(log_odds, draw_observed_shares(rng, design))
        draw[:, LOG_RATE] += log_factor

    slopes = links / snapshots.covariance[:, LOG_RATE, LOG_RATE, None] + added_slopes
    log_rate = snapshots.arrival[..., LOG_RATE].mean(axis=0)
    _shrink_links(arrival[..., :LOGIT_ANONYMOUS], log_rate, slopes, design)
    return arrival


def _shrink_links(log_lifts: Any, log_rate: Any, slopes: Any, design: Design) -> None:
    """Shrink, in place, how the draws × customers × actions of `log_lifts` follow `log_rate`.

    An action that prompts logins also makes observed lifts follow the rate. So that dependence is
    kept only as far as `slopes`, its draws after the correction, exclude 0.
    """
    covariates = design.covariates.to_numpy()[: len(log_rate)]
    residual = log_rate - covariates @ np.linalg.lstsq(covariates, log_rate)[0]
    squared_z = slopes.mean(axis=0) ** 2 / (slopes.var(axis=0) + 1e-30)
    slope = residual @ log_lifts.mean(axis=0) / (residual @ residual + 1e-9)
    log_lifts -= np.outer(residual, slope / np.maximum(squared_z / MIN_LINK_Z_SCORE**2, 1))


def _draw_log_odds(
    rng: np.random.Generator, centre: Any, variance: float, count: Any, exposure: Any
) -> NDArray[np.float64]:
    """η from Laplace's approximation, with count ~ Poisson(exposure × e^η) and a normal prior."""
    observed = np.log((count + 0.5) / (exposure + 1e-9))
    mode = centre + (observed - centre) * count / (count + 1 / variance)
    for _ in range(NEWTON_STEPS):
        expected = exposure * np.exp(mode)
        precision = expected + 1 / variance
        mode += ((count - expected - (mode - centre) / variance) / precision).clip(-1, 1)
    return np.asarray(rng.normal(mode, precision**-0.5))


def _number_new_customers(
    rng: np.random.Generator, design: Design, drawn: NDArray[np.int32], new_counts: NDArray[Any]
) -> NDArray[np.int32]:
    """Snapshots × latent-owner visits: rows that run over known, new, then outsider."""
    owner, first_new = drawn.T.copy(), len(design.customers)
    owner[owner == OUTSIDER] = first_new + len(design.groups.group_index)
    for row, new_count in zip(owner, new_counts.clip(min=1), strict=True):
        # New customers are exchangeable: each gets one query, and the rest are assigned at random.
        new = rng.permutation(np.flatnonzero(row == NEW))
        number = np.arange(len(new))
        at_random = rng.integers(new_count, size=len(new))
        row[new] = first_new + np.where(number < new_count, number, at_random)
    return owner[:, design.groups.group_index]


def _describe_unidentified(
    design: Design, draws: Draw, assignment: Assignment, noise_sd: NDArray[Any]
) -> UnidentifiedOwners:
    """Moments of new customers (the population's) and of outsiders (their visits' mean)."""
    mean, variance = draws.mean.mean(axis=(0, 1))[None], draws.sd.mean(axis=(0, 1))[None] ** 2
    weight = assignment.probability[design.groups.group_index, OUTSIDER].astype(float)
    if weight.any():
        binary_count, latent = design.structure.binary_count, design.latent
        values = compute_typical_values(*design.compute_bounds(latent), binary_count)
        utility = (weight @ values + 0.25) / (weight.sum() + 0.5)
        utility[:binary_count] = special.ndtri(utility[:binary_count])
        mean = np.vstack([mean, np.pad(utility, (0, mean.shape[1] - len(utility)))])
        variance = np.vstack([variance, 0 * variance])
    rate = np.array([draws.new_visits.mean(), weight.sum()]) / design.calendar.weeks.sum()
    moments = PosteriorMoments(mean, variance, noise_sd)
    return UnidentifiedOwners.from_rates(rate[: len(mean)], moments)
