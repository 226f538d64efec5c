"""The owners of the latent-owner visits, before and after the arrival block's move."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from visitant.data.visits.schedule import find_cells
from visitant.inference.assignment import (
    compute_basket_log_likelihood,
    compute_relative_weight,
    draw_categorical,
    select_chosen,
    transport_residual,
)
from visitant.inference.gibbs.kernels.arrivals import MAX_LOG_RATE, MarginalizedVisits
from visitant.inference.gibbs.kernels.devices import draw_device_owners, update_concentration
from visitant.inference.gibbs.kernels.proposal import Candidates, Proposal, draw_candidates
from visitant.inference.gibbs.kernels.unidentified import draw_inclusion, propose_births
from visitant.inference.gibbs.problem import Problem
from visitant.inference.gibbs.state import State
from visitant.models.structure import LOGIT_ANONYMOUS
from visitant.numerics.precision import add_barrier, gather_rows, to_float32


class CandidateDraw(NamedTuple):
    """The candidates of one sweep, and the choice among them."""

    candidates: Candidates
    cell: Array  # candidates × latent-owner visits
    log_weight: Array  # candidates × groups; excludes the factor λδ
    probability: Array
    chosen: Array


def draw_owners(
    key: Array, problem: Problem, state: State, proposal: Proposal, known_weights: Array
) -> tuple[State, CandidateDraw]:
    """Draw candidates of every category for each visit group, score them, and choose one.

    Births and deaths change the inclusion indicators here, so `commit_owners` must follow.
    """
    shape, schedule = problem.shape, problem.schedule
    draw_key, birth_key, single_key, device_key = jax.random.split(key, 4)
    latent, singles = shape.latent, slice(shape.single_count)
    devices = slice(shape.single_count, None)

    birth_death = propose_births(problem, state) if shape.augmented_count else None
    outsiders = jnp.exp(to_float32(state.outsiders.log_rate).clip(-MAX_LOG_RATE, MAX_LOG_RATE))
    new_weights = birth_death.candidate_weights if birth_death else jnp.zeros(0)
    weights = known_weights, new_weights, outsiders
    owner = get_group_owners(problem, state)
    candidates = draw_candidates(draw_key, proposal, owner, weights, shape.candidate_count)
    rows, seconds = _expand_to_visits(problem, candidates.row), problem.seconds[None, latent]
    cell = find_cells(schedule, rows, seconds, shape.search_depth, gather_rows)
    residual, signs = state.residual[:, latent].T, _build_signs(problem)
    utility, whitener = problem.compute_cell_utility(state), to_float32(state.noise.whitener)
    basket = compute_basket_log_likelihood(residual, signs, cell, utility, whitener)
    log_weight = candidates.log_weight + _sum_by_group(problem, basket)
    logits = log_weight + _sum_by_group(problem, _compute_log_rate(problem, state, cell))

    if birth_death:
        is_fixed = jnp.zeros(shape.member_count, bool).at[owner[devices]].set(True, mode="drop")
        row = candidates.row[:, singles]
        is_included = draw_inclusion(
            birth_key, birth_death, state.is_included, is_fixed, row, logits[:, singles]
        )
        state = state._replace(is_included=is_included)
        is_eligible = gather_rows(jnp.append(is_included, True), candidates.row)
        logits = jnp.where(is_eligible, logits, -jnp.inf)

    chosen, probability = _draw_choice(single_key, logits[:, singles])
    if shape.device_count:
        device_chosen, device_probability = draw_device_owners(
            device_key,
            problem,
            state.log_concentration,
            candidates.row[:, devices],
            logits[:, devices],
        )
        chosen = jnp.concatenate([chosen, device_chosen])
        probability = jnp.hstack([probability, device_probability])
    return state, CandidateDraw(candidates, cell, log_weight, probability, chosen)


def marginalize_visits(
    problem: Problem, state: State, draw: CandidateDraw
) -> tuple[MarginalizedVisits, Array, Array]:
    """Marginalise each single visit assigned to a known customer over its known candidates.

    Also returns every visit's cell under `draw`, and whether that cell is fixed.
    """
    shape = problem.shape
    singles = slice(shape.single_count)
    log_weight, is_marginalized = _restrict_to_known(problem, draw)
    weight = jnp.where(is_marginalized[None], compute_relative_weight(log_weight), 0)
    visits = MarginalizedVisits(draw.cell[:, singles], weight, is_marginalized)
    chosen = select_chosen(draw.cell, _expand_to_visits(problem, draw.chosen))
    is_fixed = jnp.pad(~is_marginalized, (shape.observed_count, 0), constant_values=True)
    is_fixed = jnp.pad(is_fixed, (0, len(state.cell) - len(is_fixed)), constant_values=True)
    return visits, state.cell.at[shape.latent].set(chosen), is_fixed


def commit_owners(key: Array, problem: Problem, state: State, draw: CandidateDraw) -> State:
    """Redraw the marginalised visits' owners under the new rates, and update all cells."""
    shape = problem.shape
    pick_key, device_key = jax.random.split(key)
    singles, latent = slice(shape.single_count), shape.latent
    log_weight, is_marginalized = _restrict_to_known(problem, draw)
    logits = log_weight + _compute_log_rate(problem, state, draw.cell[:, singles])
    choice = jnp.where(is_marginalized, _draw_choice(pick_key, logits)[0], draw.chosen[singles])
    chosen = draw.chosen.at[singles].set(choice)

    cell = select_chosen(draw.cell, _expand_to_visits(problem, chosen))
    utility = problem.compute_cell_utility(state)
    residual, signs = state.residual[:, latent].T, _build_signs(problem)
    residual = transport_residual(residual, signs, utility[state.cell[latent]], utility[cell])
    residual = state.residual.at[:, latent].set(add_barrier(residual.T))
    state = state._replace(cell=state.cell.at[latent].set(cell), residual=residual)
    if shape.device_count:
        owner = get_group_owners(problem, state)[shape.single_count :]
        redrawn = update_concentration(device_key, problem, state.log_concentration, owner)
        state = state._replace(log_concentration=redrawn)
    return state


def get_group_owners(problem: Problem, state: State) -> Array:
    """The row that owns each visit group."""
    owner = problem.schedule.cell_customer[state.cell[problem.shape.latent]]
    if not problem.shape.device_count:
        return jnp.asarray(owner)
    return jnp.zeros(problem.shape.group_count, owner.dtype).at[problem.group_index].set(owner)


def _draw_choice(key: Array, logits: Array) -> tuple[Array, Array]:
    return draw_categorical(jax.random.uniform(key, logits.shape[1:], jnp.float32), logits)


def _restrict_to_known(problem: Problem, draw: CandidateDraw) -> tuple[Array, Array]:
    singles = slice(problem.shape.single_count)
    known = draw.candidates.row[:, singles] < problem.shape.known_count
    is_marginalized = select_chosen(known, draw.chosen[singles])
    is_eligible = known | ~is_marginalized[None]
    return jnp.where(is_eligible, draw.log_weight[:, singles], -jnp.inf), is_marginalized


def _compute_log_rate(problem: Problem, state: State, cell: Array) -> Array:
    """log λδ at each of `cell`."""
    arrival = problem.compute_arrival_parameters(state)
    log_share = jax.nn.log_sigmoid(arrival[:, LOGIT_ANONYMOUS])[problem.schedule.cell_customer]
    log_rate = jnp.minimum(problem.compute_cell_log_rate(arrival), MAX_LOG_RATE)
    return gather_rows(log_rate + log_share, cell)


def _build_signs(problem: Problem) -> Array:
    signs = jnp.where(problem.positive[:, problem.shape.latent].T, 1, -1)
    return add_barrier(jnp.pad(to_float32(signs), ((0, 0), (0, len(problem.lower)))))


def _expand_to_visits(problem: Problem, by_group: Array) -> Array:
    return by_group[..., problem.group_index] if problem.shape.device_count else by_group


def _sum_by_group(problem: Problem, by_visit: Array) -> Array:
    if not problem.shape.device_count:
        return by_visit
    return jax.ops.segment_sum(by_visit.T, problem.group_index, problem.shape.group_count, True).T
