"""Posterior draws of anonymity, of its effect on the lifts, and of the number of customers.

η is the log odds that a visit's owner is latent. It equals logit δ unless devices determine the
owners of some anonymous visits.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import special

from visitant.imputation.assignment import Assignment
from visitant.imputation.frequency import (
    NODES,
    SPREAD_STEP,
    SPREADS,
    compute_anonymity_variance,
    find_logit_mean,
)
from visitant.imputation.label_shift import LOG_SIZE, NO_HISTORY, split_action_terms
from visitant.imputation.owner_model import OwnerModel
from visitant.imputation.training import AnonymityFit
from visitant.models.design import Design
from visitant.models.estimates import OUTSIDER


class AnonymityDraws(NamedTuple):
    """Posterior draws of the population quantities that depend on latent-owner visits."""

    latent_mean: NDArray[np.float64]  # of η between customers, without marketing
    spread: NDArray[np.float64]  # the sd of η between customers
    latent_shift: NDArray[np.float64]  # draws × actions: the change in η
    logit_mean: NDArray[np.float64]  # of δ, which includes visits assigned by device
    logit_sd: NDArray[np.float64]
    anonymity_shift: NDArray[np.float64]  # draws × actions: the change in logit δ
    log_lift_correction: NDArray[np.float64]  # draws × actions
    visitor_count: NDArray[np.int64]  # known customers who visited
    new_count: NDArray[np.int64]
    new_visits: NDArray[np.int64]
    outsider_visits: NDArray[np.int64]


def draw_anonymity(
    rng: np.random.Generator,
    design: Design,
    model: OwnerModel,
    fit: AnonymityFit,
    assignment: Assignment,
    count: int,
) -> AnonymityDraws:
    """Draw `count` independent samples of `AnonymityDraws`."""
    sizes, visit_counts = design.groups.size, model.totals.visit_count
    spread_index, shift = fit.shift.draw_coefficients(rng, count)
    spread = np.abs(SPREADS[spread_index] + SPREAD_STEP * rng.uniform(-0.5, 0.5, count))
    outsider = assignment.probability[:, OUTSIDER].astype(float)
    outsider_sd = np.sqrt(2 * sizes**2 @ (outsider * (1 - outsider)).clip(min=0))
    outsider_visits = rng.normal(sizes @ outsider, outsider_sd, count).round().clip(0, sizes.sum())
    latent_visits = sizes.sum() - outsider_visits

    # The log's odds differ from the population's by sampling error in visits and in customers' δ.
    odds = rng.gamma(latent_visits + 0.5) / rng.gamma(design.observed_count + 0.5, size=count)
    log_odds = np.log(odds)
    concentration = (visit_counts**2).sum() / visit_counts.sum() ** 2
    variance = compute_anonymity_variance(special.expit(log_odds.mean()))[spread_index]
    population_error = rng.normal(0, np.sqrt(variance * concentration))
    marginal_shift, time_share_shift = split_action_terms(shift)
    customer_odds = np.exp(model.targeting.time_share @ time_share_shift.mean(axis=0))
    base_log_odds, correction = _apply_shift(design, log_odds, marginal_shift, customer_odds)
    base_log_odds += population_error
    latent_mean = find_logit_mean(special.expit(base_log_odds), spread)
    # The label shift is marginal over customers, and so attenuated; convert it to conditional.
    shifted_share = special.expit(base_log_odds[:, None] + marginal_shift)
    latent_shift = find_logit_mean(shifted_share, spread[:, None]) - latent_mean[:, None]

    observed_share = np.resize(draw_observed_shares(rng, design), (count, len(NODES)))
    observed_share = rng.permuted(observed_share, axis=1)
    logit = add_observed_share(latent_mean[:, None] + np.outer(spread, NODES), observed_share)

    # The assignment fixes the mean number of no-history visits, and the label shift its spread.
    share = fit.compute_no_history_share(shift)
    expected = (sizes @ assignment.no_history + 1e-6) / (latent_visits.mean() + 1)
    share_logit = special.logit(share) + special.logit(expected) - special.logit(share.mean())
    share = special.expit(share_logit)
    unseen_visits = rng.binomial(latent_visits.astype(int), share)
    visit_mean = fit.frequencies.unseen_visit_mean
    visit_mean = visit_mean[spread_index, rng.integers(visit_mean.shape[1], size=count)]
    # Excess no-history visits may mean more customers or more visits each; interpolate at random.
    implied = np.zeros_like(shift)
    implied[:, LOG_SIZE] = fit.frequencies.size_exponent[spread_index, 0]
    implied[:, NO_HISTORY] = fit.frequencies.no_history_shift[spread_index, 0]
    visit_mean *= (share / fit.compute_no_history_share(implied)) ** rng.random(count)
    # One device has one owner, so it bounds the number of customers as a single visit does.
    query_size = sizes @ assignment.no_history / (assignment.no_history.sum() + 1e-9)
    visit_mean = np.maximum(visit_mean * (query_size if fit.is_by_device else 1), query_size)
    unseen_count = rng.binomial(unseen_visits, 1 / visit_mean.clip(min=1))
    unseen_count = unseen_count.clip(min=unseen_visits > 0)
    roster_share = 1 if design.settings.roster else rng.uniform(0, 2 * model.roster_share, count)
    roster_count = rng.binomial(unseen_count, roster_share).clip(max=np.sum(visit_counts == 0))
    new_count = (unseen_count - roster_count) * (not design.settings.roster)
    return AnonymityDraws(
        latent_mean=latent_mean,
        spread=spread,
        latent_shift=latent_shift,
        logit_mean=logit.mean(axis=1),
        logit_sd=logit.std(axis=1),
        anonymity_shift=_draw_anonymity_shift(rng, design, latent_mean, latent_shift),
        log_lift_correction=correction,
        visitor_count=np.count_nonzero(visit_counts) + roster_count,
        new_count=new_count,
        new_visits=np.rint(unseen_visits * new_count / unseen_count.clip(min=1)).astype(int),
        outsider_visits=outsider_visits.astype(int),
    )


def draw_observed_shares(rng: np.random.Generator, design: Design) -> NDArray[np.float64]:
    """For each known customer, the share of their observed-owner visits that are anonymous."""
    is_anonymous, customer_count = design.anonymous[: design.observed_count], len(design.customers)
    if not is_anonymous.any():
        return np.zeros(customer_count)
    anonymous, identified = (
        np.bincount(design.observed_owner, flag, customer_count) + 4 * flag.mean()
        for flag in (is_anonymous, ~is_anonymous)
    )
    return rng.beta(anonymous, identified).clip(max=1 - 1e-4)


def add_observed_share(log_odds: Any, observed_share: Any) -> Any:
    """Logit δ, from η and the anonymous share of the observed-owner visits."""
    return np.logaddexp(log_odds, special.xlogy(1, observed_share)) - np.log1p(-observed_share)


def _apply_shift(
    design: Design, log_odds: NDArray[Any], shift: NDArray[Any], customer_odds: NDArray[Any]
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """η without marketing, and each action's log lift of all visits less that of observed ones.

    `customer_odds` is each customer's factor on the odds, from their shares of time.
    """
    cell_state = design.schedule.cell_state[:, design.structure.arrival_effects]
    states, cell_group = np.unique(cell_state, axis=0, return_inverse=True)
    group = cell_group[design.observed_cell]
    visits, weight = (
        np.bincount(group, values, len(states)) + 1e-6
        for values in (None, customer_odds[design.observed_owner])
    )
    latent = np.exp(shift @ states.T) * weight
    scale = np.exp(log_odds) * visits.sum() / latent.sum(axis=1)
    with_action = scale[:, None] * (latent @ states) / (visits @ states + 1e-9)
    correction = np.log1p(with_action) - np.log1p(with_action * np.exp(-shift))
    return np.log(scale * weight.sum() / visits.sum()), correction


def _draw_anonymity_shift(
    rng: np.random.Generator, design: Design, latent_mean: NDArray[Any], shift: NDArray[Any]
) -> NDArray[np.float64]:
    """Draws × actions: the median customer's change in logit δ, from their `shift` of η."""
    state = design.schedule.cell_state[design.observed_cell][:, design.structure.arrival_effects]
    is_anonymous = design.anonymous[: design.observed_count]
    with_action, without_action = (
        rng.beta(is_anonymous @ x + 0.5, ~is_anonymous @ x + 0.5, shift.shape) * is_anonymous.any()
        for x in (state, 1 - state)
    )
    logit = add_observed_share(latent_mean[:, None] + shift, with_action)
    return np.asarray(logit - add_observed_share(latent_mean[:, None], without_action))
