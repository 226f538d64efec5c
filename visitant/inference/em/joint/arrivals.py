"""The M step for rates, lifts, anonymity, the calendar and the number of new customers."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import special, stats

from visitant.inference.em.joint.hierarchy import MAX_STEP, NormalHierarchy
from visitant.models.design import Design
from visitant.models.estimates import PosteriorMoments, compute_marginal_logit
from visitant.models.marketing import compute_total_lift
from visitant.models.structure import LOG_RATE, LOGIT_ANONYMOUS
from visitant.numerics.rowwise import build_sum_matrix

MAX_LOG_RATE = 20
# With uncertain owners the sd of logit δ is weakly identified, and its EM estimate diverges. So its
# prior has the weight of this share of the customers.
ANONYMITY_PRIOR_SHARE = 0.2


class CellCounts(NamedTuple):
    """Fractional visits in each cell."""

    identified: NDArray[np.float64]
    anonymous: NDArray[np.float64]
    certainty: NDArray[np.float64]  # Σ p² over the anonymous ones

    @classmethod
    def from_fractions(
        cls, design: Design, visit: NDArray[Any], cell: NDArray[Any], share: NDArray[Any]
    ) -> "CellCounts":
        """Add up fractional visits."""
        anonymous, cell_count = design.anonymous[visit], len(design.schedule.cell_customer)
        weights = (share * ~anonymous, share * anonymous, share**2 * anonymous)
        return cls(*(np.bincount(cell, weight, cell_count) for weight in weights))


class ArrivalFit:
    """Augmented customers are fixed population quantiles, weighted by P(never identified)."""

    def __init__(self, design: Design, start: PosteriorMoments):
        self.design, self.structure, schedule = design, design.structure, design.schedule
        self.hierarchy = NormalHierarchy(design, start, self.structure.arrival_columns)
        if self.structure.has_anonymity:
            prior_count = ANONYMITY_PRIOR_SHARE * len(design.customers)
            self.hierarchy.prior_customers[LOGIT_ANONYMOUS] += prior_count
        self.mean = self.hierarchy.mean
        row_count, column_count = self.mean.shape
        self.covariance = self.hierarchy.variance[:, :, None] * np.eye(column_count)
        self.rows, self.known_count = schedule.cell_customer, len(design.customers)
        self.augmented = slice(self.known_count, self.hierarchy.members.stop)
        self.row_sum = build_sum_matrix(self.rows, row_count, float)
        # How each cell's log rate depends on its row's parameters.
        self.indicators = self.structure.compute_log_rate(
            np.eye(column_count)[None], schedule.cell_state[:, None]
        ) + np.zeros((len(self.rows), 1))
        self.effects = np.zeros(design.calendar_basis.shape[1])
        self._set_calendar()
        self.member_weight = (np.arange(self.augmented.stop) < self.known_count).astype(float)
        total_rate = len(design.out_of_distribution_visits) / design.calendar.weeks.sum()
        count = design.outsider_count
        self.outsider_rate = np.full(count, total_rate / max(count, 1))
        hypercube = stats.qmc.LatinHypercube(column_count, scramble=False, rng=0)
        self.quantiles = special.ndtri(hypercube.random(design.augmentation.size))
        self._update_augmented()

    def run_newton_step(self, counts: CellCounts) -> None:
        """A Newton step for every known customer, the population and the calendar."""
        hierarchy, members = self.hierarchy, self.hierarchy.members
        rate, share = self._compute_rates()
        expected = rate * self.exposure
        is_augmented = self.rows >= self.known_count
        # Augmented customers are exchangeable, so each gets its expected anonymous count.
        anonymous = np.where(is_augmented, expected * share, counts.anonymous)
        certainty = np.where(is_augmented, 0, (counts.certainty + 1e-9) / (counts.anonymous + 1e-6))
        identified_jacobian, anonymous_jacobian = self.indicators.copy(), self.indicators.copy()
        if self.structure.has_anonymity:
            identified_jacobian[:, LOGIT_ANONYMOUS] = -share
            anonymous_jacobian[:, LOGIT_ANONYMOUS] = 1 - share
        slope = self.row_sum @ (
            (counts.identified - expected * (1 - share))[:, None] * identified_jacobian
            + (anonymous - expected * share)[:, None] * anonymous_jacobian
        )

        def sum_information(weight: NDArray[Any], direction: NDArray[Any]) -> NDArray[Any]:
            outer = weight[:, None, None] * direction[:, :, None] * direction[:, None, :]
            return np.reshape(self.row_sum @ outer.reshape(len(outer), -1), self.covariance.shape)

        identified = sum_information(expected * (1 - share), identified_jacobian)
        complete = identified + sum_information(expected * share, anonymous_jacobian)
        observed = identified + sum_information(expected * share * certainty, anonymous_jacobian)
        known, prior = slice(self.known_count), np.diag(hierarchy.sd**-2.0)
        gradient = slope[known] - (self.mean[known] - hierarchy.centre[known]) @ prior
        step = np.linalg.solve(complete[known] + prior, gradient[..., None])[..., 0]
        step = step.clip(-MAX_STEP, MAX_STEP)
        self.mean[known] += step
        self.covariance[known] = np.linalg.inv(observed[known] + prior)
        hierarchy.variance[:] = np.diagonal(self.covariance, axis1=1, axis2=2)
        slope[known] -= np.einsum("cab,cb->ca", complete[known], step)

        # Augmented customers are point masses: zero slope, and effectively infinite curvature.
        curvature = np.diagonal(complete, axis1=1, axis2=2)[members].copy()
        slope[self.augmented], curvature[self.augmented] = 0, 1e6
        # They inform only the log rate; on the weakly identified δ they would cause feedback.
        weight = np.tile(self.member_weight[:, None], len(hierarchy.sd))
        weight[self.augmented, :LOG_RATE] = 0
        hierarchy.update_sd(weight)
        moved = hierarchy.update_coefficients(slope[members], curvature, weight)
        self.mean[members] += moved / (1 + curvature * hierarchy.sd**2)
        self.update_outsiders(counts)
        self._update_augmented()
        self._update_calendar()

    def update_outsiders(self, counts: CellCounts) -> None:
        """Each profile's rate is its visits over its exposure."""
        outsiders = slice(self.augmented.stop, None)
        visits, exposure = self.row_sum @ counts.anonymous, self.row_sum @ self.exposure
        self.outsider_rate = visits[outsiders] / exposure[outsiders]

    def compute_anonymous_rate(self) -> NDArray[np.float64]:
        """Each cell's anonymous rate; the first augmented row pools all new customers."""
        rate, share = self._compute_rates()
        rate, unidentified = rate * share, self.compute_unidentified_rates()
        cell_counts = np.bincount(self.rows)[self.augmented.stop :]
        rate[self.rows >= self.augmented.stop] = np.repeat(unidentified[1:], cell_counts)
        if self.design.augmentation.size:
            rate[self.rows == self.known_count] = unidentified[0]
        return rate

    def compute_leverage(self) -> NDArray[np.float64]:
        """For each cell, how much an anonymous visit raises its log rate of anonymous visits."""
        direction = self.indicators.copy()
        direction[:, LOGIT_ANONYMOUS] = 1 - self._compute_rates()[1]
        covariance = self.covariance[self.rows]
        return np.asarray(np.einsum("ca,cab,cb->c", direction, covariance, direction))

    def compute_unidentified_rates(self) -> NDArray[np.float64]:
        """Anonymous visits per week by all new customers, then by each outsider profile."""
        visits = self.member_weight[self.augmented] @ self._compute_augmented_visits()[1]
        return np.append(visits / self.design.calendar.weeks.sum(), self.outsider_rate)

    def count_new_customers(self) -> tuple[float, float]:
        """The expected numbers of new customers with a visit, and without one."""
        weight = self.member_weight[self.augmented]
        visitless = np.exp(-self._compute_augmented_visits()[1])
        return float(weight @ (1 - visitless)), float(weight @ visitless)

    def compute_total_lift(self) -> NDArray[np.float64]:
        """The total lift of each action that affects arrivals."""
        visits = self._cell_weight * self._compute_rates()[0] * self.exposure
        mean = self.mean[self.rows]
        lifts = slice(len(self.structure.arrival_effects))
        covariance = self.covariance[self.rows]
        # E[rate / lift] under the normal approximation.
        log_lift = mean + np.matvec(covariance, self.indicators) - covariance.diagonal(0, 1, 2) / 2
        state = self.indicators[:, lifts]
        return np.asarray(compute_total_lift(np, visits, state, log_lift[:, lifts]))

    def draw_parameters(self, rng: np.random.Generator, count: int) -> NDArray[np.float32]:
        """Draws × known customers × parameters."""
        mean = self.mean[: self.known_count].astype(np.float32)
        cholesky_factor = np.linalg.cholesky(self.covariance[: self.known_count]).astype(np.float32)
        draws = rng.standard_normal((count, *mean.shape), np.float32)
        for draw in draws:  # in place, since this is a fit's largest array
            draw[:] = mean + np.einsum("cab,cb->ca", cholesky_factor, draw)
        return draws

    @property
    def _cell_weight(self) -> NDArray[np.float64]:
        return np.asarray(np.append(self.member_weight, 0 * self.outsider_rate)[self.rows])

    def _compute_rates(
        self, cells: slice = slice(None)
    ) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Each cell's expected rate and anonymous share."""
        rows, indicators = self.rows[cells], self.indicators[cells]
        mean, covariance = self.mean.take(rows, axis=0), self.covariance.take(rows, axis=0)
        log_rate_variance = np.einsum("ca,cab,cb->c", indicators, covariance, indicators)
        rate = np.exp(
            ((mean * indicators).sum(axis=1) + log_rate_variance / 2).clip(max=MAX_LOG_RATE)
        )
        if not self.structure.has_anonymity:
            return rate, np.zeros(len(rate))
        return rate, special.expit(
            compute_marginal_logit(
                mean[:, LOGIT_ANONYMOUS], covariance[:, LOGIT_ANONYMOUS, LOGIT_ANONYMOUS]
            )
        )

    def _compute_augmented_visits(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        cells = slice(*np.searchsorted(self.rows, [self.augmented.start, self.augmented.stop]))
        rate, share = self._compute_rates(cells)
        row, visits = self.rows[cells] - self.known_count, rate * self.exposure[cells]
        identified, anonymous = (np.bincount(row, visits * x) for x in (1 - share, share))
        return identified, anonymous

    def _update_augmented(self) -> None:
        augmentation, hierarchy = self.design.augmentation, self.hierarchy
        if not augmentation.size:
            return
        self.mean[self.augmented] = hierarchy.centre[self.augmented] + hierarchy.sd * self.quantiles
        self.covariance[self.augmented] = 0
        unseen = np.exp(-self._compute_augmented_visits()[0]) + 1e-300
        unseen_total = augmentation.identified_count * unseen.mean() / max(1 - unseen.mean(), 1e-6)
        new_count = np.clip(unseen_total - augmentation.roster_only_count, 0, augmentation.size)
        self.member_weight[self.augmented] = new_count * unseen / unseen.sum()

    def _update_calendar(self) -> None:
        """A Newton step of a Poisson regression on the weekdays and seasons."""
        design, basis = self.design, self.design.calendar_basis
        rate = self._compute_rates()[0] * self._cell_weight
        expected = design.segments.sum_by_day(rate) + self.outsider_rate.sum()
        expected *= self.calendar * design.calendar.weeks
        expected *= design.daily_visits.sum() / expected.sum()
        centred = basis - expected @ basis / expected.sum()
        precision = centred.T @ (expected[:, None] * centred) + np.eye(basis.shape[1])
        gradient = centred.T @ (design.daily_visits - expected) - self.effects
        step = np.linalg.solve(precision, gradient)
        self.effects += step / max(1, np.abs(basis @ step).max())
        self._set_calendar()

    def _set_calendar(self) -> None:
        calendar = self.design.calendar
        daily = np.where(calendar.is_open, np.exp(self.design.calendar_basis @ self.effects), 0)
        self.calendar = daily / np.average(daily, weights=calendar.weeks)
        self.exposure = self.design.segments.compute_exposure(self.calendar * calendar.weeks)
