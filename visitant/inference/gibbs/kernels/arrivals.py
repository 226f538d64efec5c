"""Visit rates, lifts and anonymity: one Hamiltonian move on customers and population together.

The conditional given the owners is much narrower than the marginal posterior. So the move
marginalises over each visit's known candidates, and over the inclusion indicator of each augmented
customer without visits.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.nn import log_sigmoid

from visitant.inference.gibbs.kernels import moves
from visitant.inference.gibbs.kernels.population import (
    compute_normal_log_prior,
    draw_link_precision,
)
from visitant.inference.gibbs.problem import Problem
from visitant.inference.gibbs.state import State
from visitant.models.structure import LOG_RATE, LOGIT_ANONYMOUS
from visitant.numerics.precision import (
    add_barrier,
    gather_rows,
    sum_float64,
    to_float32,
    to_float64,
)

LEAPFROG_STEPS = 12
# Keeps the rates of excluded augmented customers, which have no data, finite in float32.
MAX_LOG_RATE = 25.0


class MarginalizedVisits(NamedTuple):
    """Candidates × visits whose owners are marginalised; a fixed visit has weight 0."""

    cell: Array
    weight: Array  # excludes the factor λδ
    is_marginalized: Array


class FixedVisits(NamedTuple):
    """Counts of the visits whose owner is fixed during the move."""

    cell_counts: Array
    row_counts: Array
    anonymous: Array  # by row

    @classmethod
    def from_cells(cls, problem: Problem, cell: Array, fixed: Array) -> "FixedVisits":
        """Count the visits in `cell` for which `fixed` is true."""
        flags = to_float32(jnp.stack([fixed, fixed & problem.anonymous], 1))
        cell_counts = problem.sum_by_cell(cell, flags)
        row_counts = problem.sum_by_row(cell_counts)
        return cls(cell_counts[:, 0], row_counts[:, 0], row_counts[:, 1])


class Coordinates(NamedTuple):
    """The position of the move. Columns run over log lifts, logit δ and the log rate."""

    core: Array  # intercepts, scales, then the inclusion logits
    effects: Array  # of covariates
    links: Array
    noise: Array  # members × columns, about standard normal a posteriori


class ArrivalTuning(NamedTuple):
    """The step size, and running means of squared gradients that determine the masses."""

    step: Array
    core: Array
    effects: Array
    per_visit: Array
    scale_squared: Array
    standard_squared: Array

    @classmethod
    def from_state(cls, problem: Problem, state: State) -> "ArrivalTuning":
        """Conservative initial values."""
        column_count = problem.shape.structure.arrival_parameter_count
        information, ones = float(len(problem.seconds)), jnp.ones(column_count)
        return cls(
            step=jnp.array(0.1),
            core=information * jnp.eye(2 * column_count + len(state.inclusion_logits)),
            effects=jnp.full((state.covariates.shape[1] - 1, column_count), information),
            per_visit=ones / 10,
            scale_squared=ones,
            standard_squared=ones,
        )


def compute_fixed_log_likelihood(
    problem: Problem, arrival: Array, cell_log_rate: Array, fixed: FixedVisits
) -> Array:
    """Σ log λ over the fixed visits, with δ for the anonymous and 1 − δ for the identified."""
    value = sum_float64(fixed.cell_counts * cell_log_rate)
    if problem.shape.structure.has_anonymity:
        logit = arrival[:, LOGIT_ANONYMOUS]
        identified = fixed.row_counts - fixed.anonymous
        value += sum_float64(fixed.row_counts * log_sigmoid(logit) - identified * logit)
    return value


@jax.custom_jvp
def _compute_marginal_log_likelihood(anonymous_rate: Array, visits: MarginalizedVisits) -> Array:
    return sum_float64(jnp.log(_compute_mixture(anonymous_rate, visits)))


@_compute_marginal_log_likelihood.defjvp
def _differentiate_marginal(
    primals: tuple[Array, MarginalizedVisits], tangents: Any
) -> tuple[Array, Array]:
    """A hand-written JVP: it dominates a leapfrog step, and autodiff is twice as slow."""
    anonymous_rate, visits = primals
    mixture = _compute_mixture(anonymous_rate, visits)
    shares = add_barrier(visits.weight * add_barrier(1 / mixture)[None]).ravel()
    slope = jax.ops.segment_sum(shares, visits.cell.ravel(), len(anonymous_rate))
    return sum_float64(add_barrier(jnp.log(mixture))), sum_float64(slope * tangents[0])


def _compute_mixture(anonymous_rate: Array, visits: MarginalizedVisits) -> Array:
    rates = gather_rows(anonymous_rate, visits.cell)
    return add_barrier(sum(visits.weight * rates) + ~visits.is_marginalized)


def compute_inclusion_log_priors(logits: Array) -> tuple[Array, Array]:
    """The log prior that an augmented customer is excluded, and that it is a new customer."""
    return log_sigmoid(-logits[0]), log_sigmoid(logits[0]) + log_sigmoid(-logits[1:]).sum()


def update_arrivals(
    key: Array,
    problem: Problem,
    state: State,
    fixed: FixedVisits,
    visits: MarginalizedVisits | None,
    marginalized_mean: Array,
    tuning: ArrivalTuning,
    gain: Array,
) -> tuple[State, ArrivalTuning]:
    """Move the arrival block; marginalised owners and inclusion indicators must be redrawn next.

    `marginalized_mean` is each known customer's mean count of marginalised visits, from `Tuning`.
    """
    link_key, move_key = jax.random.split(key)
    first = problem.shape.structure.arrival_columns.start
    link_precision = draw_link_precision(link_key, problem.priors, state.population.links[first:])
    block = ArrivalBlock(problem, state, fixed, visits, link_precision, tuning)
    size = block.count.at[: len(marginalized_mean)].add(marginalized_mean)
    start = block.compute_coordinates()
    density, mass = block.compute_log_density, block.compute_mass(size)
    moved = moves.run_hamiltonian_move(move_key, density, start, mass, tuning.step, LEAPFROG_STEPS)
    state = block.build_state(moved.position)

    gradient, included = moved.gradient, to_float32(state.is_included)
    excess = to_float64(((gradient.noise**2 - start.noise**2) * included[:, None]).sum(axis=0))
    observed = ArrivalTuning(
        step=tuning.step,
        core=jnp.outer(gradient.core, gradient.core),
        effects=gradient.effects**2,
        per_visit=excess / size.sum(),
        scale_squared=state.population.scale[first:] ** 2,
        standard_squared=to_float64(included @ state.standard[:, first:] ** 2 / included.sum()),
    )
    step = moves.adapt_step_size(tuning.step, moved.acceptance, gain)
    return state, moves.update_running_mean(tuning, observed, gain)._replace(step=step)


class ArrivalBlock:
    """The conditional density of the arrival block, reparameterised for a gradient move.

    Lifts and logit δ are non-centred. A log rate is measured from a normal approximation to its
    conditional posterior, so it is centred for frequent visitors and non-centred for rare ones.
    """

    def __init__(
        self,
        problem: Problem,
        state: State,
        fixed: FixedVisits,
        visits: MarginalizedVisits | None,
        link_precision: Array,
        tuning: ArrivalTuning,
    ):
        self.problem, self.state, self.fixed, self.visits = problem, state, fixed, visits
        self.link_precision, self.tuning = link_precision, tuning
        self.shape, self.structure = problem.shape, problem.shape.structure
        self.first = self.structure.arrival_columns.start
        self.column_count = self.structure.arrival_parameter_count
        self.members = slice(self.shape.member_count)
        self.activity_standard = state.standard[:, : self.first]
        self.count = fixed.row_counts[self.members]
        # Only a known customer's anonymous visits can be marginalised, and so be uncounted.
        marginalized_share = self.shape.single_count / jnp.maximum(problem.anonymous.sum(), 1)
        is_known = jnp.arange(self.shape.member_count) < self.shape.known_count
        self.marginalized_share = to_float32(marginalized_share * is_known)
        # A link's curvature is about the intercept's, in the units of its regressor.
        known = to_float32(is_known)
        mean_square = to_float64(known @ self.activity_standard**2 / known.sum())
        mean_square = jnp.append(mean_square, tuning.standard_squared)
        intercept = jnp.diagonal(tuning.core)[: self.column_count] * (tuning.scale_squared + 0.1)
        self.is_link = jnp.tril(jnp.ones(link_precision.shape, bool), self.first - 1)
        self.link_information = jnp.where(self.is_link, jnp.outer(intercept, mean_square), 0)

    def compute_coordinates(self) -> Coordinates:
        """The coordinates of the current state."""
        population, standard = self.state.population, self.state.standard
        mean, scale = population.mean[:, self.first :], population.scale[self.first :]
        innovation = standard @ to_float32(population.innovation_matrix[self.first :].T)
        arrival = self.state.covariates @ to_float32(mean)
        arrival += to_float32(scale[None]) * standard[:, self.first :]
        prior_mean = arrival[:, LOG_RATE] - to_float32(scale[LOG_RATE]) * innovation[:, LOG_RATE]
        others, rate_scale = list(arrival.T[:LOG_RATE]), to_float32(scale[LOG_RATE])
        centre, precision, _ = self._approximate_log_rate(others, prior_mean, rate_scale)
        return Coordinates(
            core=jnp.concatenate([mean[0], scale, self.state.inclusion_logits]),
            effects=mean[1:],
            links=population.links[self.first :] * jnp.exp(self._compute_link_log_scale(scale)),
            noise=innovation.at[:, LOG_RATE].set(
                (innovation[:, LOG_RATE] - centre) * jnp.sqrt(precision)
            ),
        )

    def build_state(self, point: Coordinates) -> State:
        """The state at `point`."""
        mean, scale, inclusion_logits = self._unpack_core(point)
        old, standard = self.state.population, jnp.stack(self._compute_customers(point)[0], axis=1)
        return self.state._replace(
            population=old._replace(
                mean=old.mean.at[:, self.first :].set(mean),
                scale=old.scale.at[self.first :].set(scale),
                links=old.links.at[self.first :].set(self._compute_links(point)),
            ),
            standard=self.state.standard.at[:, self.first :].set(standard),
            inclusion_logits=inclusion_logits,
        )

    def compute_mass(self, size: Array) -> Coordinates:
        """The mass matrices, from the tuning and from quantities that the move holds fixed."""
        priors, tuning = self.problem.priors, self.tuning
        return Coordinates(
            core=tuning.core + jnp.diag(0.02 * jnp.diagonal(tuning.core) + 0.25),
            effects=tuning.effects + priors.coefficient_sd[1:, self.first :] ** -2,
            links=jnp.where(self.is_link, self.link_precision + self.link_information, jnp.inf),
            noise=1 + jnp.outer(size, to_float32(jnp.maximum(tuning.per_visit, 0))),
        )

    def compute_log_density(self, point: Coordinates) -> Array:
        """The log density at `point`, up to a constant."""
        mean, scale, inclusion_logits = self._unpack_core(point)
        _, columns, cell_lift, log_prior = self._compute_customers(point)
        value = log_prior + compute_normal_log_prior(self.problem.priors, mean, scale)
        value -= (self.link_precision * self._compute_links(point) ** 2).sum() / 2
        value -= self._compute_link_log_scale(scale).sum()

        outsiders = self.problem.build_outsider_parameters(self.state.outsiders)[:, self.first :]
        arrival = jnp.concatenate([jnp.stack(columns, axis=1), outsiders])
        rows = self.problem.schedule.cell_customer
        log_rate = jnp.minimum(arrival[:, LOG_RATE][rows] + cell_lift, MAX_LOG_RATE)
        value += compute_fixed_log_likelihood(self.problem, arrival, log_rate, self.fixed)
        rate = jnp.exp(log_rate)
        expected = self.problem.sum_by_row(rate * self.state.days.exposure)
        value -= sum_float64(expected[: self.shape.known_count])

        if self.visits is not None:
            anonymous_rate = rate * jax.nn.sigmoid(arrival[:, LOGIT_ANONYMOUS])[rows]
            value += _compute_marginal_log_likelihood(anonymous_rate, self.visits)
        if self.shape.augmented_count:
            augmented = self.shape.augmented
            excluded, new_customer = compute_inclusion_log_priors(inclusion_logits)
            included = to_float32(new_customer) - expected[augmented]
            either = jnp.logaddexp(included, to_float32(excluded))
            value += sum_float64(jnp.where(self.count[augmented] > 0, included, either))
            identified, roster_only = self.problem.donor_counts
            value += (identified + roster_only) * log_sigmoid(inclusion_logits[0])
            value += roster_only * log_sigmoid(inclusion_logits[1:]).sum()
            value += (log_sigmoid(inclusion_logits) + log_sigmoid(-inclusion_logits)).sum()
        return value

    def _unpack_core(self, point: Coordinates) -> tuple[Array, Array, Array]:
        intercept, scale, logits = jnp.split(point.core, [self.column_count, 2 * self.column_count])
        return jnp.vstack([intercept, point.effects]), scale, logits

    def _compute_links(self, point: Coordinates) -> Array:
        return point.links * jnp.exp(-self._compute_link_log_scale(self._unpack_core(point)[1]))

    def _compute_link_log_scale(self, scale: Array) -> Array:
        """A link's log rescaling: the data inform link × scale, and the prior the link alone."""
        measured = self.link_information / (self.link_information + self.link_precision)
        growth = (scale**2 + 0.01) / (self.tuning.scale_squared + 0.01)
        return measured * jnp.log(growth)[:, None] / 2

    def _compute_customers(
        self, point: Coordinates
    ) -> tuple[list[Array], list[Array], Array, Array]:
        """Columns of `standard` and of θ, each cell's log lift, and the coordinates' log prior."""
        mean, scale, _ = (to_float32(array) for array in self._unpack_core(point))
        links = to_float32(self._compute_links(point))
        base = self.state.covariates @ mean
        activity_term = self.activity_standard @ links[:, : self.first].T
        standard: list[Array] = []
        columns: list[Array] = []
        for column in range(self.column_count):
            predicted = activity_term[:, column]
            for earlier, values in enumerate(standard):
                predicted += links[column, self.first + earlier] * values
            innovation = point.noise[:, column]
            if column == self.column_count - 1:
                prior_mean = base[:, column] + scale[column] * predicted
                centre, precision, cell_lift = self._approximate_log_rate(
                    columns, prior_mean, scale[column]
                )
                innovation = centre + innovation * jax.lax.rsqrt(precision)
            standard.append(predicted + innovation)
            columns.append(base[:, column] + scale[column] * standard[-1])
        squares = sum_float64(point.noise[:, :LOG_RATE] ** 2)
        squares += sum_float64(innovation**2 + jnp.log(precision))
        return standard, columns, cell_lift, -squares / 2

    def _approximate_log_rate(
        self, columns: list[Array], prior_mean: Array, scale: Array
    ) -> tuple[Array, Array, Array]:
        """The approximate mean and precision of the rate's innovation, and each cell's log lift."""
        arrival = jnp.stack([*columns, jnp.zeros_like(prior_mean)], axis=1)
        arrival = jnp.pad(arrival, ((0, self.shape.outsider_count), (0, 0)))
        cell_lift = self.problem.compute_cell_log_rate(arrival)
        lifted = jnp.exp(jnp.minimum(cell_lift, MAX_LOG_RATE)) * self.state.days.exposure
        exposure = self.problem.sum_by_row(lifted)[self.members]
        if self.shape.single_count:
            share = self.marginalized_share  # the last of `columns` is logit δ
            exposure *= 1 - share + share * jax.nn.sigmoid(-columns[-1])
        observed = jnp.log(jnp.maximum(self.count, 1)) - jnp.log(exposure + 1e-10)
        precision = 1 + scale**2 * self.count
        return scale * self.count * (observed - prior_mean) / precision, precision, cell_lift
