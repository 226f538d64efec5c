"""The arrays of the arrival model, from the `Design` of a log."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from visitant.arrivals import rate_covariates
from visitant.arrivals.controls import mark_segments, match_sends
from visitant.arrivals.steps import BURST_SECONDS, StepTables
from visitant.arrivals.timelines import Timelines, sort_visits, split_segments, split_states
from visitant.data.visits.calendar import ActiveSegments, Calendar
from visitant.data.visits.schedule import ABSENT, ALL_CUSTOMERS, Schedule, build_schedule
from visitant.models.design import Design
from visitant.models.marketing import compute_daily_shares, compute_exposed_shares
from visitant.models.settings import Priors
from visitant.numerics.arrays import Flags, Floats

NEVER = np.iinfo(np.int32).max


@dataclass(frozen=True, eq=False, repr=False)
class ArrivalDesign:
    """The known customers' timelines. A *state* is a set of personal sends and covariate values."""

    timelines: Timelines
    tables: StepTables
    calendar: Calendar
    schedule: Schedule  # with the broadcasts, and only the actions that affect arrivals
    segments: ActiveSegments
    priors: Priors
    has_dynamics: bool
    has_calendar: bool
    customer_covariates: Floats  # customers × (intercept, demographics, exposed shares)
    state_covariates: Floats  # states × rate covariates that differ between customers
    state_controls: Floats  # states × triggered actions: 1 in their matched periods
    day_covariates: Floats  # days × the other rate covariates
    covariate_scaling: rate_covariates.Scaling  # of the two above, in that order
    calendar_basis: Floats
    daily_shares: Floats  # days × actions: the share of customers under each
    is_triggered: Flags
    is_between_customers: Flags

    @property
    def customer_count(self) -> int:
        """The number of known customers."""
        return len(self.customer_covariates)

    @property
    def action_count(self) -> int:
        """The number of actions that affect arrivals."""
        return len(self.is_triggered)

    @property
    def visit_owner(self) -> NDArray[np.intp]:
        """The customer of each visit."""
        return np.arange(self.customer_count).repeat(np.diff(self.timelines.first_visit))

    @cached_property
    def visit_state(self) -> NDArray[np.int32]:
        """The state of each visit."""
        timelines, customers = self.timelines, np.arange(self.customer_count)
        keys = customers.repeat(np.diff(timelines.first_segment)) * NEVER + timelines.segment_start
        segment = keys.searchsorted(self.visit_owner * NEVER + timelines.visit_seconds, "right") - 1
        return timelines.segment_state[segment].astype(np.int32)

    @cached_property
    def visit_actions(self) -> Flags:
        """Actions × visits: whether each is in effect."""
        pattern = self.tables.run_pattern[
            self.schedule.clock.find_runs(self.timelines.visit_seconds)
        ]
        lifts = self.tables.state_lifts[self.visit_state] | self.tables.pattern_lifts[pattern]
        return np.reshape(
            [lifts >> x & 1 > 0 for x in range(self.action_count)], (self.action_count, len(lifts))
        )

    def compute_exposed_shares(self, day_factor: NDArray[Any]) -> Floats:
        """Customers × actions: the share of their time under each, weighted by `day_factor`."""
        exposure = self.segments.compute_exposure(day_factor * self.calendar.weeks)
        return compute_exposed_shares(self.schedule, exposure)[: self.customer_count]

    def replace_visits(self, owner: NDArray[Any], seconds: NDArray[Any]) -> ArrivalDesign:
        """The design with other visits."""
        visits = sort_visits(owner, seconds, self.customer_count)
        return replace(self, timelines=self.timelines._replace(**visits))

    def truncate_at(self, seconds: int) -> ArrivalDesign:
        """The design of the time before `seconds`."""
        end = self.timelines.segment_end.clip(max=seconds)
        return replace(self, timelines=self.timelines._replace(segment_end=end))


def build_arrival_design(design: Design) -> ArrivalDesign:
    """The design of the observed-owner visits."""
    schedule, count, clock = design.schedule, len(design.customers), design.schedule.clock
    actions, bits = (
        list(design.structure.arrival_effects),
        1 << np.arange(len(design.structure.arrival_effects)),
    )
    if clock.pattern_count > 1:
        sends = design.sends.select_rows(design.sends.customer != ALL_CUSTOMERS)
        size = len(design.structure.actions), int(design.calendar.edges[-1])
        schedule = build_schedule(sends, design.windows[:count], *size)
    cell_lifts = schedule.cell_state[:, actions].astype(np.int64) @ bits
    state_lifts, cell_group = np.unique(cell_lifts, return_inverse=True)
    pattern_lifts = (clock.pattern_actions[:, None] >> np.array(actions, int) & 1) @ bits
    known = slice(schedule.first_segment[count])
    timelines = Timelines(
        first_segment=schedule.first_segment[: count + 1].astype(np.int64),
        segment_start=schedule.segment_start[known].astype(np.int64),
        segment_end=schedule.segment_end[known].astype(np.int64),
        segment_state=np.append(cell_group, ABSENT)[schedule.segment_cell[known]],
        enrolment=_find_enrolment(design),
        **sort_visits(design.observed_owner, design.seconds[: design.observed_count], count),
    )
    covariates = rate_covariates.encode_covariates(design, timelines, len(state_lifts))
    timelines, parent, controls = _add_controls(
        covariates.timelines, design, len(covariates.parent_state)
    )
    state_lifts, has_dynamics = (
        state_lifts[covariates.parent_state[parent]],
        design.settings.dynamics is not False,
    )
    burst_seconds = BURST_SECONDS if has_dynamics else -1
    return ArrivalDesign(
        timelines=timelines,
        tables=StepTables.from_clock(
            clock, design.calendar.edges, pattern_lifts, state_lifts, burst_seconds
        ),
        calendar=design.calendar,
        schedule=design.schedule._replace(cell_state=design.schedule.cell_state[:, actions]),
        segments=design.segments,
        priors=design.settings.priors,
        has_dynamics=has_dynamics,
        has_calendar=design.settings.calendar,
        customer_covariates=design.covariates.to_numpy()[:count],
        state_covariates=covariates.state_values[parent],
        state_controls=controls,
        day_covariates=covariates.day_values,
        covariate_scaling=covariates.scaling,
        calendar_basis=design.calendar_basis,
        daily_shares=compute_daily_shares(design.schedule, design.segments)[:, actions],
        is_triggered=np.isin(actions, design.triggered),
        is_between_customers=np.isin(actions, design.between_customers),
    )


def _add_controls(
    timelines: Timelines, design: Design, state_count: int
) -> tuple[Timelines, Any, Any]:
    """Split the states by each triggered action's matched periods; see `split_states`."""
    sends = design.sends.select_rows(design.sends.customer != ALL_CUSTOMERS)
    actions = [x for x in design.structure.arrival_effects if x in design.triggered]
    if not actions:
        return timelines, np.arange(state_count), np.zeros((state_count, 0))
    periods = [match_sends(timelines, sends.select_rows(sends.action == x)) for x in actions]
    for period in periods:
        timelines = split_segments(
            timelines, np.tile(period.customer, 2), np.append(period.start, period.end)
        )
    marks = np.column_stack([mark_segments(timelines, period) for period in periods])
    return split_states(timelines, marks.astype(float))


def _find_enrolment(design: Design) -> NDArray[np.int64]:
    """The time from which each customer would be in the tables even without a visit.

    A table that lists only visitors was filtered to them, so a first visit then carries no
    information. Otherwise a recipient counts from their first send, and the other listed customers
    from the first send to anyone.
    """
    count, sends = len(design.customers), design.sends
    if design.settings.roster:
        return np.zeros(count, np.int64)
    has_visit = np.bincount(design.observed_owner, minlength=count) > 0
    sends = sends.select_rows(
        (sends.customer != ALL_CUSTOMERS) & ~np.isin(sends.action, design.triggered)
    )
    enrolment = np.full(count, NEVER, np.int64)
    np.minimum.at(enrolment, sends.customer, sends.start)
    is_recipient = enrolment < NEVER
    # A customer who is known only from a triggered send is in no cohort.
    is_listed_only = ~has_visit & ~np.isin(np.arange(count), design.sends.customer)
    if is_listed_only.any():
        return np.where(is_recipient, enrolment, sends.start.min() if len(sends.start) else 0)
    return np.where(has_visit[is_recipient].all(), NEVER, enrolment)
