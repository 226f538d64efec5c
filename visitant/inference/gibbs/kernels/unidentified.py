"""Unidentified owners: the augmented customers, their births and deaths, and outsiders' rates.

Births and deaths marginalise the owners of single visits. Otherwise a birth would need an included
customer without visits, and a death would need all of a customer's visits to be reassigned by
chance. So some excluded augmented customers are candidates too, and each proposed indicator is
redrawn from its effect on the likelihood of all visits.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from visitant.inference.assignment import compute_relative_weight
from visitant.inference.gibbs.kernels.arrivals import MAX_LOG_RATE, compute_inclusion_log_priors
from visitant.inference.gibbs.kernels.moves import draw_acceptance
from visitant.inference.gibbs.problem import Problem
from visitant.inference.gibbs.state import State
from visitant.models.structure import LOGIT_ANONYMOUS
from visitant.numerics.precision import add_barrier, gather_rows, to_float32, to_float64

MAX_PROPOSED = 32


def redraw_augmented(key: Array, problem: Problem, state: State) -> State:
    """Redraw excluded augmented customers from the population, and all imputed demographics."""
    donor_key, noise_key = jax.random.split(key)
    augmented = problem.shape.augmented
    if problem.shape.demographic_count and len(problem.donors):
        state = _update_donors(donor_key, problem, state)
    noise = jax.random.normal(noise_key, state.standard[augmented].shape, jnp.float32)
    prior_draw = noise @ to_float32(state.population.standard_root.T)
    standard = jnp.where(state.is_included[augmented, None], state.standard[augmented], prior_draw)
    return state._replace(standard=state.standard.at[augmented].set(standard))


def redraw_inclusion(key: Array, problem: Problem, state: State, row_visits: Array) -> State:
    """Redraw the inclusion indicator of each augmented customer without visits."""
    augmented = problem.shape.augmented
    expected = compute_augmented_visits(problem, state)
    log_odds = compute_inclusion_log_odds(state.inclusion_logits, expected)
    indicator = jax.random.bernoulli(key, jax.nn.sigmoid(log_odds))
    indicator |= row_visits[augmented] > 0
    return state._replace(is_included=state.is_included.at[augmented].set(indicator))


def compute_augmented_visits(problem: Problem, state: State) -> Array:
    """Λ, the expected visit count of each augmented customer if included."""
    arrival = problem.compute_arrival_parameters(state)
    log_rate = jnp.minimum(problem.compute_cell_log_rate(arrival), MAX_LOG_RATE)
    expected = problem.sum_by_row(jnp.exp(log_rate) * state.days.exposure)
    return expected[problem.shape.augmented]


def compute_inclusion_log_odds(inclusion_logits: Array, expected: Array) -> Array:
    """The log odds that an augmented customer is included with no visits, against excluded."""
    excluded, new_customer = compute_inclusion_log_priors(inclusion_logits)
    return to_float32(new_customer - excluded) - expected


def update_outsider_rates(key: Array, problem: Problem, state: State) -> State:
    """Redraw the outsiders' rates, whose gamma prior has a mean of one visit in the whole log."""
    outsiders = slice(problem.shape.member_count, None)
    gamma_shape = problem.shape.priors.outsider_rate
    visits = to_float64(problem.sum_by_row(problem.count_cell_visits(state.cell))[outsiders])
    exposure = to_float64(problem.sum_by_row(state.days.exposure)[outsiders])
    log_rate = jax.random.loggamma(key, gamma_shape + visits)
    log_rate -= jnp.log(gamma_shape * problem.open_weeks.sum() + exposure)
    return state._replace(outsiders=state.outsiders._replace(log_rate=log_rate))


def _update_donors(key: Array, problem: Problem, state: State) -> State:
    """Impute augmented customers' demographics from donors, with sampled Dirichlet weights."""
    shape, population, donor_count = problem.shape, state.population, len(problem.donors)
    weight_key, donor_key, accept_key = jax.random.split(key, 3)
    augmented, imputed = shape.augmented, slice(1, 1 + shape.demographic_count)
    is_included = state.is_included[augmented]

    # A gamma variable with integer shape is a sum of exponentials: 1 + the donor's recipients.
    exponentials = jax.random.exponential(weight_key, (donor_count + shape.augmented_count,))
    base, recipients = jnp.split(exponentials, [donor_count])
    weights = base.at[state.donor].add(recipients * is_included)
    weights *= jnp.arange(donor_count) < problem.donor_counts.sum()  # the rest are padding
    proposed = jax.random.choice(donor_key, donor_count, state.donor.shape, p=weights).astype("i4")

    current = state.covariates[augmented, imputed]
    donated = state.covariates[problem.donors[proposed], imputed]
    standard = state.standard[augmented]
    effects = to_float32(population.mean[imputed] / population.scale[None])
    moved = standard + (current - donated) @ effects
    innovation_matrix = to_float32(population.innovation_matrix.T)
    before, after = (((x @ innovation_matrix) ** 2).sum(1) for x in (standard, moved))
    accepted = ~is_included | draw_acceptance(accept_key, (before - after) / 2)
    covariates = jnp.where(accepted[:, None], donated, current)
    return state._replace(
        donor=jnp.where(accepted, proposed, state.donor),
        covariates=state.covariates.at[augmented, imputed].set(covariates),
        standard=state.standard.at[augmented].set(jnp.where(accepted[:, None], moved, standard)),
    )


class BirthDeathProposal(NamedTuple):
    """The augmented rows whose inclusion is redrawn, chosen independently of their indicators."""

    rows: Array
    log_odds: Array  # of being included and making no visit
    candidate_weights: Array  # of every augmented row, for drawing candidates


def propose_births(problem: Problem, state: State) -> BirthDeathProposal:
    """Select the augmented rows most likely to make anonymous visits and no identified ones."""
    augmented = problem.shape.augmented
    expected = compute_augmented_visits(problem, state)
    logit = problem.compute_arrival_parameters(state)[augmented, LOGIT_ANONYMOUS]
    anonymous = expected * jax.nn.sigmoid(logit)
    log_odds = compute_inclusion_log_odds(state.inclusion_logits, expected)
    log_inclusion = jnp.minimum(log_odds + anonymous, 0)
    priority = log_inclusion + jnp.log(-jnp.expm1(-anonymous))
    chosen = jax.lax.top_k(priority, min(MAX_PROPOSED, problem.shape.augmented_count))[1]
    eligibility = jnp.where(state.is_included[augmented], 1, 0 * expected)
    eligibility = eligibility.at[chosen].set(jnp.exp(log_inclusion[chosen] / 2))
    weights = jnp.where(eligibility > 0, eligibility * anonymous + 1e-20, 0)
    return BirthDeathProposal(augmented.start + chosen, log_odds[chosen], weights)


def draw_inclusion(
    key: Array,
    proposal: BirthDeathProposal,
    is_included: Array,
    is_fixed: Array,
    row: Array,
    log_weight: Array,
) -> Array:
    """Redraw the proposed indicators in sequence; returns all members' indicators.

    `row` and `log_weight` are candidates × single visits. `is_fixed` marks the rows that own a
    device, and so stay included.
    """
    count, visit_count = len(proposal.rows), row.shape[1]
    rank = jnp.full(len(is_fixed) + 1, count, jnp.int32)
    rank = rank.at[proposal.rows].set(jnp.arange(count, dtype=jnp.int32))
    index = gather_rows(rank, row) * visit_count + jnp.arange(visit_count, dtype=jnp.int32)[None]
    weight, segments = compute_relative_weight(log_weight).ravel(), add_barrier(index).ravel()
    weight = jax.ops.segment_sum(weight, segments, (count + 1) * visit_count).reshape(count + 1, -1)
    # Prefix and suffix sums are kept separately, since subtracting a term would lose precision.
    is_later = np.triu(np.ones((count, count + 1), np.float32), 1)
    later = add_barrier(is_later * jnp.append(is_included[proposal.rows], True)[None]) @ weight

    def redraw_indicator(earlier: Array, inputs: Any) -> tuple[Array, Array]:
        row_weight, later, threshold = inputs
        log_ratio = add_barrier(jnp.log(1 + row_weight / (earlier + later + 1e-30))).sum()
        indicator = log_ratio > threshold
        return earlier + indicator * row_weight, indicator

    threshold = jax.random.logistic(key, (count,), jnp.float32) - proposal.log_odds
    threshold = jnp.where(is_fixed[proposal.rows], -jnp.inf, threshold)
    indicator = jax.lax.scan(redraw_indicator, 0 * weight[0], (weight[:count], later, threshold))[1]
    return is_included.at[proposal.rows].set(indicator)
