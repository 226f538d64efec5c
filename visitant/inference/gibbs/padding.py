"""Round a problem's sizes up, so that similar logs share one compiled sweep.

Padding has no effect on the posterior. Added customers are never present, so they are prior draws
from the population. Added visits belong to a *dummy* row after the last, and are inserted between
the observed-owner visits and the latent-owner ones.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from visitant.data.visits.schedule import ABSENT, Schedule
from visitant.inference.gibbs.kernels.proposal import Proposal
from visitant.inference.gibbs.problem import Problem
from visitant.inference.gibbs.recording import MomentSums
from visitant.inference.gibbs.state import State
from visitant.models.estimates import Snapshot


def compute_padding(size: int, step: int) -> int:
    """The padding to a multiple of `step`; small sizes get finer steps, large ones about 3%."""
    step = max(min(step, 1 << size.bit_length()), 1 << max(size.bit_length() - 6, 0))
    return -size % step


class Padding:
    """Pads the sweep's inputs for one problem, and strips its outputs."""

    def __init__(self, problem: Problem):
        self._shape = shape = problem.shape
        self._customer_count = compute_padding(shape.known_count, 32)
        self._observed_count = compute_padding(shape.observed_count, 512)
        self._single_count = compute_padding(shape.single_count, 128)
        self._visit_count = self._observed_count + self._single_count
        self._dummy_row = shape.row_count + self._customer_count
        self._dummy_cell = len(problem.schedule.cell_customer)
        self._cell_count = 1 + compute_padding(self._dummy_cell + 1, 256)

    def pad_problem(self, problem: Problem) -> Problem:
        """Pad `problem`, which must have the sizes of the constructor's."""
        shape, segments = problem.shape, problem.segments
        padded = replace(
            shape,
            known_count=shape.known_count + self._customer_count,
            observed_count=shape.observed_count + self._observed_count,
            single_count=shape.single_count + self._single_count,
        )
        extra_segments = compute_padding(len(segments.cell), 2048)
        return replace(
            problem,
            shape=padded,
            schedule=self._pad_schedule(problem.schedule),
            segments=segments.map_columns(lambda column: np.pad(column, (0, extra_segments))),
            is_data=self._pad_visits(problem.is_data, False),
            seconds=self._pad_visits(problem.seconds, 0),
            anonymous=self._pad_visits(
                problem.anonymous, np.arange(self._visit_count) >= self._observed_count
            ),
            group_index=np.append(
                np.arange(self._single_count), problem.group_index + self._single_count
            ).astype(np.int32),
            positive=self._pad_visits(problem.positive, False),
            lower=self._pad_visits(problem.lower, 0),
            upper=self._pad_visits(problem.upper, 0),
            donors=np.resize(problem.donors, padded.known_count * bool(len(problem.donors))),
            private_device_visits=self._pad_rows(problem.private_device_visits, 0),
        )

    def pad_state(self, state: State, rng: np.random.Generator) -> State:
        """Pad `state`, with the added customers drawn from its population."""
        links = state.population.links
        noise = rng.standard_normal((len(links), self._customer_count))
        standard = np.linalg.solve(np.eye(len(links)) - links, noise).T
        return state._replace(
            standard=self._pad_rows(state.standard, standard),
            covariates=self._pad_rows(state.covariates, 0),
            is_included=self._pad_rows(state.is_included, True),
            residual=self._pad_visits(state.residual, 0),
            cell=self._pad_visits(state.cell, self._dummy_cell),
            days=state.days._replace(exposure=np.pad(state.days.exposure, (0, self._cell_count))),
        )

    def pad_proposal(self, proposal: Proposal) -> Proposal:
        """Pad `proposal`; an added visit's only candidate is the dummy row."""
        edges = np.append(0, np.full(proposal.edges.shape[1] - 1, proposal.edges[0, -1]))
        fill_values = zip(proposal, (self._dummy_row, edges, 0), strict=True)
        return Proposal(*(_insert_padding(x, 0, self._single_count, y) for x, y in fill_values))

    def strip_categories(self, categories: NDArray[Any]) -> NDArray[Any]:
        """Groups × categories, without the added groups."""
        return categories[self._single_count :]

    def strip_moments(self, moments: MomentSums) -> MomentSums:
        """One chain's moments, without the added customers."""
        added = self._shape.known_count + np.arange(self._customer_count)
        weight, first, second = (np.delete(x, added, axis=0) for x in moments[:3])
        return MomentSums(weight, first, second, moments.noise_sd)

    def strip_snapshots(self, snapshots: Snapshot) -> Snapshot:
        """Stacked snapshots, with the unpadded problem's row indices."""
        known_count = self._shape.known_count
        owner = snapshots.owner[:, self._single_count :]
        return snapshots._replace(
            owner=np.where(owner < known_count, owner, owner - self._customer_count),
            arrival=snapshots.arrival[:, :known_count],
            activity_parameters=snapshots.activity_parameters[:, :known_count],
        )

    def _pad_visits(self, values: Any, fill: Any) -> Any:
        position = self._shape.observed_count
        return _insert_padding(values.T, position, self._visit_count, fill).T

    def _pad_rows(self, values: Any, fill: Any) -> Any:
        return _insert_padding(values, self._shape.known_count, self._customer_count, fill)

    def _pad_schedule(self, schedule: Schedule) -> Schedule:
        """Add one absent segment per added customer, and one segment and cell for the dummy row."""
        known_count, added = self._shape.known_count, self._customer_count
        lengths = np.append(self._pad_rows(np.diff(schedule.first_segment), 1), 1)
        segment_padding = 1 + compute_padding(int(lengths.sum()), 2048)

        def pad_segments(values: Any, absent: int, dummy: int) -> Any:
            values = _insert_padding(values, schedule.first_segment[known_count], added, absent)
            return np.pad(values, (0, segment_padding), constant_values=dummy)

        rows = schedule.cell_customer + np.int32(added) * (schedule.cell_customer >= known_count)
        return schedule._replace(
            first_segment=np.append(0, lengths.cumsum()).astype(np.int32),
            segment_start=pad_segments(schedule.segment_start, 0, 0),
            segment_end=pad_segments(schedule.segment_end, 0, 0),
            segment_cell=pad_segments(schedule.segment_cell, ABSENT, self._dummy_cell),
            cell_customer=np.pad(rows, (0, self._cell_count), constant_values=self._dummy_row),
            cell_state=np.pad(schedule.cell_state, ((0, self._cell_count), (0, 0))),
        )


def _insert_padding(values: Any, position: int, count: int, fill: Any) -> Any:
    padding = np.full((count, *values.shape[1:]), fill, values.dtype)
    return np.concatenate([values[:position], padding, values[position:]])
