"""A `Design` as the arrays that the kernels read, with the quantities derived from a state."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from visitant.data.visits.calendar import ActiveSegments
from visitant.data.visits.schedule import Schedule
from visitant.inference.gibbs.state import OutsiderState, State, Tensor
from visitant.models.design import Design
from visitant.models.marketing import compute_daily_shares
from visitant.models.settings import Priors
from visitant.models.structure import LOG_RATE, LOGIT_ANONYMOUS, PriorArrays, Structure
from visitant.numerics.precision import to_float32

MAX_CALENDAR_ACTIONS = 4
# logit δ of an outsider: δ is 1 to within 32-bit rounding.
ALWAYS_ANONYMOUS = 30.0


@dataclass(frozen=True)
class ProblemShape:
    """The static sizes and settings on which the compiled sweep is specialised."""

    structure: Structure
    priors: Priors
    known_count: int
    augmented_count: int
    outsider_count: int
    observed_count: int
    single_count: int
    device_count: int
    demographic_count: int
    has_roster_donors: bool
    calendar_actions: tuple[int, ...]  # log lifts that move together with the calendar
    search_depth: int
    candidate_count: int

    @property
    def member_count(self) -> int:
        """Rows that follow the population's distribution: all but the outsiders."""
        return self.known_count + self.augmented_count

    @property
    def row_count(self) -> int:
        """The number of possible owners."""
        return self.member_count + self.outsider_count

    @property
    def group_count(self) -> int:
        """The number of visit groups, each with one latent owner."""
        return self.single_count + self.device_count

    @property
    def augmented(self) -> slice:
        """The rows of the augmented customers."""
        return slice(self.known_count, self.member_count)

    @property
    def latent(self) -> slice:
        """The visits whose owner is inferred."""
        return slice(self.observed_count, None)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Problem:
    """A `Design` on the device."""

    shape: ProblemShape = field(metadata={"static": True})
    priors: PriorArrays
    schedule: Schedule
    segments: ActiveSegments
    is_data: Tensor  # False for padding
    seconds: Tensor
    anonymous: Tensor
    group_index: Tensor  # of each latent-owner visit
    positive: Tensor  # binary activities × visits
    lower: Tensor  # other activities × visits
    upper: Tensor
    open_weeks: Tensor
    total_weeks: Tensor
    daily_visits: Tensor
    calendar_basis: Tensor
    donors: Tensor
    donor_counts: Tensor  # identified, and roster-only
    private_device_visits: Tensor  # each row's observed-owner visits on private devices
    private_devices: Tensor  # the total number of private devices

    def compute_parameters(self, state: State, columns: slice = slice(None)) -> Array:
        """Rows × `columns` of θ, including the outsiders' rows."""
        population = state.population
        members = state.covariates @ to_float32(population.mean[:, columns])
        members += to_float32(population.scale[None, columns]) * state.standard[:, columns]
        outsiders = self.build_outsider_parameters(state.outsiders)
        return jnp.concatenate([members, outsiders[:, columns]])

    def build_outsider_parameters(self, outsiders: OutsiderState) -> Array:
        """Outsiders as rows of θ: they ignore marketing and never identify."""
        shape = self.shape
        rows = jnp.zeros((shape.outsider_count, len(shape.structure.parameters)), jnp.float32)
        if not shape.outsider_count:
            return rows
        rows = rows.at[:, shape.structure.intercept_columns].set(to_float32(outsiders.utility))
        rows = rows.at[:, LOGIT_ANONYMOUS].set(ALWAYS_ANONYMOUS)
        return rows.at[:, LOG_RATE].set(to_float32(outsiders.log_rate))

    def compute_cell_utility(self, state: State) -> Array:
        """Cells × activities: the mean of y*."""
        structure, schedule = self.shape.structure, self.schedule
        row_parameters = self.compute_parameters(state, structure.activity_columns)
        cell_parameters = row_parameters[schedule.cell_customer]
        return jnp.asarray(structure.compute_utility(cell_parameters, schedule.cell_state))

    def compute_arrival_parameters(self, state: State) -> Array:
        """Rows × (log lifts, logit δ, log rate)."""
        return self.compute_parameters(state, self.shape.structure.arrival_columns)

    def compute_cell_log_rate(self, arrival: Array) -> Array:
        """Log visits per week in each cell."""
        cell_parameters = arrival[self.schedule.cell_customer]
        return jnp.asarray(
            self.shape.structure.compute_log_rate(cell_parameters, self.schedule.cell_state)
        )

    def get_row_inclusion(self, state: State) -> Array:
        """The inclusion indicator of each row; outsiders are always included."""
        return jnp.pad(state.is_included, (0, self.shape.outsider_count), constant_values=True)

    def sum_by_cell(self, cell: Array, values: Array) -> Array:
        """Sum `values`, which run along visits, by `cell`."""
        return jax.ops.segment_sum(values, cell, len(self.schedule.cell_customer))

    def sum_by_row(self, values: Array) -> Array:
        """Sum `values`, which run along cells, by row."""
        rows = self.schedule.cell_customer
        return jax.ops.segment_sum(values, rows, self.shape.row_count, indices_are_sorted=True)

    def count_cell_visits(self, cell: Array) -> Array:
        """The number of visits in each cell."""
        return self.sum_by_cell(cell, jnp.ones(len(cell), jnp.float32))


def build_problem(design: Design, candidate_count: int = 1) -> Problem:
    """The arrays that the kernels need, still in NumPy."""
    structure, augmentation, groups = design.structure, design.augmentation, design.groups
    shape = ProblemShape(
        structure=structure,
        priors=design.settings.priors,
        known_count=len(design.customers),
        augmented_count=augmentation.size,
        outsider_count=design.outsider_count,
        observed_count=design.observed_count,
        single_count=groups.single_count,
        device_count=groups.device_count,
        demographic_count=len(design.demographics.unit),
        has_roster_donors=augmentation.roster_only_count > 0,
        calendar_actions=_select_calendar_actions(design),
        search_depth=design.schedule.search_depth,
        candidate_count=candidate_count,
    )
    private_visits, private_devices = design.private_devices
    binary, other = slice(structure.binary_count), slice(structure.binary_count, None)
    return Problem(
        shape=shape,
        priors=design.priors,
        schedule=design.schedule,
        segments=design.segments,
        is_data=np.ones(len(design.seconds), bool),
        seconds=design.seconds.astype(np.int32),
        anonymous=design.anonymous,
        group_index=groups.group_index,
        positive=design.upper[:, binary].T > 0,
        lower=design.lower[:, other].T,
        upper=design.upper[:, other].T,
        open_weeks=design.open_weeks,
        total_weeks=design.calendar.weeks.sum(),
        daily_visits=design.daily_visits.astype(float),
        calendar_basis=design.calendar_basis,
        donors=augmentation.donors.astype(np.int32),
        donor_counts=np.array(
            [augmentation.identified_count, augmentation.roster_only_count], float
        ),
        private_device_visits=np.pad(
            private_visits, (0, shape.row_count - shape.known_count)
        ).astype(float),
        private_devices=float(private_devices),
    )


def _select_calendar_actions(design: Design) -> tuple[int, ...]:
    """The indices of the log lifts whose actions' daily shares are most dispersed."""
    shares = compute_daily_shares(design.schedule, design.segments)
    shares = shares[:, list(design.structure.arrival_effects)]
    dispersion: NDArray[np.float64] = shares.var(axis=0) / (shares.mean(axis=0) + 1e-9)
    return tuple(sorted(np.argsort(-dispersion)[:MAX_CALENDAR_ACTIONS].tolist()))
