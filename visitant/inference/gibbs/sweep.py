"""One sweep of the Gibbs sampler: every kernel once, in an order that preserves the posterior."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from visitant.inference.gibbs.kernels import owners, unidentified
from visitant.inference.gibbs.kernels.activities import update_hierarchy
from visitant.inference.gibbs.kernels.arrivals import ArrivalTuning, FixedVisits, update_arrivals
from visitant.inference.gibbs.kernels.calendar import update_calendar
from visitant.inference.gibbs.kernels.moves import update_running_mean
from visitant.inference.gibbs.kernels.proposal import Proposal
from visitant.inference.gibbs.kernels.utilities import update_noise, update_utilities
from visitant.inference.gibbs.problem import Problem
from visitant.inference.gibbs.state import State
from visitant.numerics.precision import to_float32

# Gains above this mark early warm-up, when any step that increases the density is accepted.
GREEDY_GAIN = 0.1


class Tuning(NamedTuple):
    """The parameters that warm-up adapts. They affect mixing, never the stationary distribution."""

    arrivals: ArrivalTuning
    noise_step: Array
    marginalized_mean: Array  # each known customer's mean count of marginalised visits

    @classmethod
    def from_state(cls, problem: Problem, state: State) -> "Tuning":
        """Conservative initial values."""
        shape = problem.shape
        visits = jnp.full(shape.known_count, shape.group_count / shape.known_count, jnp.float32)
        return cls(ArrivalTuning.from_state(problem, state), jnp.array(0.2), visits)


def run_sweep(
    key: Array,
    problem: Problem,
    proposal: Proposal | None,
    state: State,
    tuning: Tuning,
    gain: Array,
) -> tuple[State, Tuning, owners.CandidateDraw | None]:
    """Advance the chain. A positive `gain` adapts the tuning; at 0 the posterior is invariant.

    `proposal` is None if and only if there are no latent-owner visits.
    """
    shape, keys = problem.shape, iter(jax.random.split(key, 12))
    is_greedy = gain > GREEDY_GAIN
    if shape.structure.activities:
        state = update_utilities(next(keys), problem, state, is_greedy)
        state, noise_step = update_noise(next(keys), problem, state, tuning.noise_step, gain)
        tuning = tuning._replace(noise_step=noise_step)
    if problem.calendar_basis.shape[1]:
        state = update_calendar(next(keys), problem, state, is_greedy)
    if shape.outsider_count:
        state = unidentified.update_outsider_rates(next(keys), problem, state)
    state = update_hierarchy(next(keys), problem, state)
    if shape.augmented_count:
        state = unidentified.redraw_augmented(next(keys), problem, state)

    draw = None
    visits, cell, is_fixed = None, state.cell, state.cell >= 0
    if proposal is not None:
        known_weights = tuning.marginalized_mean + 1e-3
        state, draw = owners.draw_owners(next(keys), problem, state, proposal, known_weights)
        visits, cell, is_fixed = owners.marginalize_visits(problem, state, draw)
    fixed = FixedVisits.from_cells(problem, cell, is_fixed & problem.is_data)
    state, arrivals = update_arrivals(
        next(keys), problem, state, fixed, visits, tuning.marginalized_mean, tuning.arrivals, gain
    )
    if shape.augmented_count:
        state = unidentified.redraw_inclusion(next(keys), problem, state, fixed.row_counts)
    if draw is not None:
        state = owners.commit_owners(next(keys), problem, state, draw)

    owner = problem.schedule.cell_customer[state.cell]
    counts = jax.ops.segment_sum(to_float32(~is_fixed), owner, shape.known_count)
    marginalized_mean = update_running_mean(tuning.marginalized_mean, counts, to_float32(gain))
    return state, tuning._replace(arrivals=arrivals, marginalized_mean=marginalized_mean), draw
