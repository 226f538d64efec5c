"""Integrate out each customer's parameters of one block, by expectation propagation over cells.

With one parameter a customer has one cell, and the integral is exact up to quadrature error.
"""

from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse

from visitant.inference.em.marginal.sites import CountSites, SiteIntegrals, Sites, integrate_sites
from visitant.numerics.arrays import Floats
from visitant.numerics.rowwise import build_sum_matrix

MAX_PASSES, UNDAMPED_PASSES, TOLERANCE = 40, 6, 1e-4
# A draw's gradient is not differenced, so it needs only this accuracy, in posterior sds.
DRAW_TOLERANCE = 0.2
# Customers with equal data and prior means within BIN_WIDTH share one quadrature.
BIN_WIDTH, MIN_BINNED_CELLS = 0.02, 200
MAX_SKEWED_EVENTS = 10
BATCH_ROWS = 8192  # draws × customers in one call


class Cells(NamedTuple):
    """The distinct pairs of a customer and a state of the actions that affect one block."""

    customer: NDArray[np.intp]  # ascending, with every customer present
    design: Floats  # cells × (1, then each action's indicator)
    source_cell: NDArray[np.intp]  # the cell of each of the schedule's cells

    @classmethod
    def from_states(cls, customer: NDArray[Any], state: NDArray[Any], row_count: int) -> Cells:
        """Merge the schedule's cells of `row_count` customers that have equal `state` rows."""
        bits = 1 << np.arange(state.shape[1], dtype=np.int64)
        state_count = 1 << state.shape[1]
        key = customer.astype(np.int64) * state_count + state.astype(np.int64) @ bits
        absent = np.flatnonzero(np.bincount(customer, minlength=row_count) == 0)
        keys, source_cell = np.unique(np.append(key, absent * state_count), return_inverse=True)
        design = np.column_stack([np.ones(len(keys)), (keys[:, None] & bits) > 0])
        return cls(keys // state_count, design, source_cell[: len(key)])


class CustomerIntegrals(NamedTuple):
    """Derivatives of each customer's log marginal likelihood in their prior mean."""

    slope: Floats  # customers × parameters
    information: Floats  # customers × parameters × parameters
    noise_slope: Any  # in the log noise sd, summed over the customers

    def compute_moments(self, prior_mean: Floats, covariance: Floats) -> tuple[Floats, Floats]:
        """Each customer's posterior mean and covariance."""
        reduction = covariance @ self.information @ covariance
        return prior_mean + self.slope @ covariance, covariance - reduction


class CustomerIntegrator:
    """Holds the Gaussian site approximations, so that each call starts from the last one's."""

    def __init__(self, cells: Cells, sites: Sites):
        self.cells, self.sites = cells, sites
        self._precision, self._shift = np.zeros((2, len(cells.customer)))

    def integrate_customers(
        self,
        prior_mean: Floats,
        covariance: Floats,
        noise_sd: float | None,
        tolerance: float = TOLERANCE,
    ) -> CustomerIntegrals:
        """The integrals under θ ~ N(`prior_mean`, `covariance`); `noise_sd` is None if fixed."""
        if len(covariance) == 1:
            mean, variance = prior_mean[:, 0], covariance[0, 0]
            slope, curvature, noise_slope, _ = self._integrate_single_cells(
                mean, variance, noise_sd
            )
            self._update_sites(mean, variance, slope, curvature, 1.0)
            return CustomerIntegrals(slope[:, None], curvature[:, None, None], noise_slope)

        customer, design = self.cells.customer, self.cells.design
        noise_slope, change, prior_precision = 0.0, np.inf, np.linalg.inv(covariance)
        for index in range(MAX_PASSES + 1):
            likelihood_precision = (self._outer_sum @ self._precision).reshape(
                -1, *covariance.shape
            )
            shift = self._customer_sum @ (self._shift[:, None] * design)
            posterior = _invert_matrices(likelihood_precision + prior_precision)
            deviation = np.matvec(posterior, shift - np.matvec(likelihood_precision, prior_mean))
            if change < tolerance or index == MAX_PASSES:
                break
            mean = np.vecdot((prior_mean + deviation)[customer], design)
            variance = self._outer_sum.T @ posterior.ravel()
            cavity_variance = variance / (1 - variance * self._precision).clip(min=1e-9)
            cavity_mean = cavity_variance * (mean / variance - self._shift)
            slope, curvature, noise_slope, _ = integrate_sites(
                self.sites, cavity_mean, cavity_variance, mean, noise_sd
            )
            change = np.sqrt(
                np.mean((cavity_mean + cavity_variance * slope - mean) ** 2 / variance)
            )
            damping = 1.0 if index < UNDAMPED_PASSES else 0.6
            self._update_sites(cavity_mean, cavity_variance, slope, curvature, damping)
        information = prior_precision @ posterior @ likelihood_precision
        return CustomerIntegrals(deviation @ prior_precision, information, noise_slope)

    @property
    def batch_draw_count(self) -> int:
        """How many draws `integrate_draws` can take in one vectorised call at little cost."""
        cell_count, size = self.cells.design.shape
        is_batched = size == 1 and isinstance(self.sites, CountSites)
        return BATCH_ROWS // cell_count if is_batched and cell_count < MIN_BINNED_CELLS else 1

    @property
    def is_small_and_skewed(self) -> bool:
        """Whether `compute_log_likelihood` is cheap, and there are few events or few non-events."""
        if self.batch_draw_count == 1 or not isinstance(self.sites, CountSites):
            return False
        events = self.sites.events.sum()
        return bool(min(events, abs(self.sites.size.sum() - events)) <= MAX_SKEWED_EVENTS)

    def integrate_draws(
        self, prior_mean: Floats, covariance: Floats, noise_sd: Floats | None
    ) -> CustomerIntegrals:
        """`integrate_customers` along a leading axis of draws."""
        draw_count = len(prior_mean)
        if self.batch_draw_count == 1:
            noise_sds = [None] * draw_count if noise_sd is None else noise_sd
            tolerance = DRAW_TOLERANCE / prior_mean.shape[1] ** 0.5
            results = map(
                partial(self.integrate_customers, tolerance=tolerance),
                prior_mean,
                covariance,
                noise_sds,
                strict=True,
            )
            return CustomerIntegrals(*map(np.array, zip(*results, strict=True)))
        integrals = self._integrate_batch(prior_mean, covariance)
        slope, curvature = (x.reshape(prior_mean.shape) for x in integrals[:2])
        return CustomerIntegrals(slope, curvature[..., None], np.zeros(draw_count))

    def compute_log_likelihood(self, prior_mean: Floats, covariance: Floats) -> Floats:
        """Each draw's log marginal likelihood, up to a constant; needs `batch_draw_count` > 1."""
        log_integral = self._integrate_batch(prior_mean, covariance).log_integral
        return np.asarray(log_integral.reshape(len(prior_mean), -1).sum(axis=1))

    def _integrate_batch(self, prior_mean: Floats, covariance: Floats) -> SiteIntegrals:
        assert isinstance(self.sites, CountSites)
        draw_count, customer_count, _ = prior_mean.shape
        mean, variance = prior_mean.ravel(), covariance.repeat(customer_count)
        cells = np.tile(np.arange(customer_count), draw_count)
        start = (mean + variance * self._shift[cells]) / (1 + variance * self._precision[cells])
        return integrate_sites(self.sites.select_cells(cells), mean, variance, start, None)

    def _integrate_single_cells(
        self, mean: Floats, variance: float, noise_sd: float | None
    ) -> SiteIntegrals:
        start = (mean + variance * self._shift) / (1 + variance * self._precision)
        if not isinstance(self.sites, CountSites) or len(mean) < MIN_BINNED_CELLS:
            return integrate_sites(self.sites, mean, variance, start, noise_sd)
        bin_index = ((mean - mean.min()) / BIN_WIDTH).astype(np.int64)
        group = pd.factorize(bin_index * len(mean) + self._pattern)[0]
        size = np.bincount(group)
        member = np.empty(len(size), np.intp)
        member[group] = np.arange(len(group))
        centre = np.bincount(group, mean) / size
        sites = self.sites.select_cells(member)
        slope, curvature, *_ = integrate_sites(sites, centre, variance, start[member], None)
        slope, curvature = (slope + curvature * centre)[group], curvature[group]
        return SiteIntegrals(slope - curvature * mean, curvature, 0.0)

    def _update_sites(
        self, mean: Floats, variance: Any, slope: Floats, curvature: Floats, damping: float
    ) -> None:
        inflation = 1 / (1 - variance * curvature)
        self._precision += damping * (curvature * inflation - self._precision)
        self._shift += damping * ((slope + curvature * mean) * inflation - self._shift)

    @cached_property
    def _pattern(self) -> NDArray[np.intp]:
        """A code for each distinct pair of events and size."""
        assert isinstance(self.sites, CountSites)
        return np.asarray(pd.factorize(self.sites.events + 1j * self.sites.size)[0])

    @cached_property
    def _customer_sum(self) -> Any:
        return build_sum_matrix(self.cells.customer, self.cells.customer[-1] + 1, float)

    @cached_property
    def _outer_sum(self) -> Any:
        """(customers × parameters²) × cells: sums weighted outer products of the design rows."""
        design, size = self.cells.design, self.cells.design.shape[1]
        cell, first, second = np.nonzero((design > 0)[:, :, None] & (design > 0)[:, None, :])
        row = (self.cells.customer[cell] * size + first) * size + second
        shape = (self._customer_sum.shape[0] * size**2, len(design))
        return sparse.csr_array((np.ones(len(cell)), (row, cell)), shape)


def _invert_matrices(matrices: Floats) -> Floats:
    """Batched inverses of symmetric matrices; LAPACK's overhead dominates at 2 × 2."""
    if matrices.shape[1] != 2:
        return np.asarray(np.linalg.inv(matrices))
    determinant = matrices[:, 0, 0] * matrices[:, 1, 1] - matrices[:, 0, 1] ** 2
    adjugate = matrices[:, ::-1, ::-1] * np.array([[1.0, -1.0], [-1.0, 1.0]])
    return np.asarray(adjugate / determinant[:, None, None])
