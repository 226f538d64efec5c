"""The posterior mode of the arrival model's population, and a checked normal approximation."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import linalg, optimize, special

from visitant.arrivals.density import ArrivalLikelihood, CalendarSpreads, Evaluation, evaluate_prior
from visitant.arrivals.hessian import estimate_information
from visitant.numerics.arrays import Flags, Floats

MAX_ROUNDS, MAX_ITERATIONS, SPREAD_UPDATES = 8, 20, 2
# The mode is found once a Newton step is shorter than this many posterior sds.
TOLERANCE, ROUGH_TOLERANCE = 1.0, 10.0
SPREAD_GRID = np.geomspace(0.002, 2, 80)
PROBE_SDS = 2.0


@dataclass(frozen=True, eq=False)
class Approximation:
    """A point, and the curvature of the log posterior there in the `is_free` parameters."""

    likelihood: ArrivalLikelihood
    vector: Floats
    is_free: Flags
    spreads: CalendarSpreads
    information: Floats  # of the likelihood alone
    sample: ArrivalLikelihood | None = None  # the customers on whom to measure it; by default all

    @cached_property
    def evaluation(self) -> Evaluation:
        """The likelihood at `vector`."""
        return self.likelihood.evaluate(self.vector)

    @cached_property
    def root(self) -> Floats:
        """Parameters × free parameters: a square root of the covariance."""
        curvature = evaluate_prior(self.likelihood.layout, self.vector, self.spreads)[2]
        precision = (self.information + np.diag(curvature))[np.ix_(self.is_free, self.is_free)]
        root = np.zeros((len(self.vector), len(precision)))
        try:
            factor = linalg.cholesky(precision)
            root[self.is_free] = linalg.solve_triangular(factor, np.eye(len(factor)))
        except linalg.LinAlgError:  # away from the mode
            scale = np.sqrt(np.abs(precision.diagonal()) + curvature[self.is_free])
            values, vectors = np.linalg.eigh(precision / np.outer(scale, scale))
            root[self.is_free] = vectors / np.sqrt(np.abs(values).clip(min=1e-4)) / scale[:, None]
        return root

    @property
    def whitened_gradient(self) -> Floats:
        """The Newton step, in posterior sds."""
        slope = evaluate_prior(self.likelihood.layout, self.vector, self.spreads)[1]
        return np.asarray((self.evaluation.gradient + slope) @ self.root)

    @property
    def distance(self) -> float:
        """The length of the Newton step, in posterior sds."""
        return float(np.linalg.norm(self.whitened_gradient))

    def evaluate_posterior(self, vector: Floats) -> tuple[float, Floats]:
        """The log posterior density and its gradient."""
        likelihood = self.likelihood.evaluate(vector)
        prior, slope, _ = evaluate_prior(self.likelihood.layout, vector, self.spreads)
        return likelihood.value + prior[self.is_free].sum(), likelihood.gradient + slope

    def refresh_information(self) -> Approximation:
        """A copy with the information measured at `vector`."""
        sample = self.sample or self.likelihood
        information = estimate_information(
            sample, self.vector, sample.evaluate(self.vector), self.is_free
        )
        scale = len(self.likelihood.covariates) / len(sample.covariates)
        return replace(self, information=information * scale)


def find_mode(start: Approximation, tolerance: float = TOLERANCE) -> Approximation:
    """Alternate L-BFGS, whitened by the information, with new measurements of it."""
    current = start
    for _ in range(MAX_ROUNDS):
        has_calendar = current.likelihood.design.has_calendar
        # New spreads move the mode, so the first search need not be exact.
        current = _run_lbfgs(current, ROUGH_TOLERANCE if has_calendar else tolerance)
        if has_calendar:
            for _ in range(SPREAD_UPDATES):
                posteriors = (
                    compute_day_spread_posterior(current),
                    _compute_season_posterior(current),
                )
                spreads = CalendarSpreads._make(np.sqrt(np.array(posteriors) @ SPREAD_GRID**2))
                current = _run_lbfgs(replace(current, spreads=spreads), tolerance)
        current = current.refresh_information()
        if current.distance < tolerance:
            break
    return current


def compute_day_spread_posterior(point: Approximation) -> Floats:
    """The probabilities of `SPREAD_GRID` for the day factors' sd, given the other parameters."""
    likelihood, layout = point.likelihood, point.likelihood.layout
    observed = np.bincount(layout.day_group, likelihood.daily_visits)
    expected = observed - np.bincount(layout.day_group, point.evaluation.day_slopes)
    expected = expected.clip(min=1e-9) / np.exp(point.vector[layout.indices.day_noise])
    shape = SPREAD_GRID[:, None] ** -2
    terms = special.gammaln(shape + observed) - special.gammaln(shape) - observed * np.log(shape)
    terms -= (shape + observed) * np.log1p(expected / shape)
    prior = np.log(SPREAD_GRID) - (SPREAD_GRID / likelihood.design.priors.day_noise) ** 2 / 2
    return np.asarray(special.softmax(terms.sum(axis=1) + prior))


def draw_vectors(rng: np.random.Generator, mode: Approximation, count: int) -> tuple[Floats, float]:
    """Posterior draws, and the largest factor by which the check changed an interval's side.

    The density is probed on both sides along each mean log lift, and the draws are stretched to
    match it, as in INLA's split normal.
    """
    layout = mode.likelihood.layout
    half = rng.standard_normal((-(-count // 2), mode.root.shape[1]))
    standard = rng.permutation(np.vstack([half, -half])[:count])
    standard += mode.whitened_gradient * (mode.distance < TOLERANCE)
    peak, worst = mode.evaluate_posterior(mode.vector)[0], 1.0
    # A sample's curvature gives an inexact direction, which must not narrow an interval.
    max_drop = 4 if mode.sample is None else PROBE_SDS**2 / 2
    probed = layout.indices.coefficients[0, 1:]
    for row in mode.root[probed[mode.is_free[probed]]]:
        direction = row / np.linalg.norm(row)
        step = PROBE_SDS * mode.root @ direction
        drops = np.array(
            [peak - mode.evaluate_posterior(mode.vector + x * step)[0] for x in (-1, 1)]
        )
        stretch = PROBE_SDS / np.sqrt(2 * drops.clip(0.5, max_drop))
        along = standard @ direction
        standard += np.outer(along * (stretch[(along > 0).astype(int)] - 1), direction)
        worst = max(worst, *stretch, *1 / stretch)
    deviation = standard @ mode.root.T
    # An sd near zero is closer to normal than its logarithm is.
    log_sd = layout.indices.log_sd
    deviation[:, log_sd] = np.log(np.abs(1 + deviation[:, log_sd]))
    return mode.vector + deviation, worst


def _compute_season_posterior(point: Approximation) -> Floats:
    """The probabilities of `SPREAD_GRID` for the season's scale, with the rest integrated out.

    A slow season is hard to tell from customers' ageing, so the faster waves set its size.
    """
    season = point.likelihood.layout.season_indices
    precision = np.linalg.inv(point.root[season] @ point.root[season].T)
    values, vectors = np.linalg.eigh(precision)
    evidence = (point.vector[season] @ vectors * values) ** 2
    information, variance = (
        (values - point.spreads.season**-2).clip(min=0),
        SPREAD_GRID[:, None] ** 2,
    )
    terms = evidence / (information + 1 / variance) - np.log1p(information * variance)
    return np.asarray(
        special.softmax((terms.sum(axis=1) - SPREAD_GRID**2) / 2 + np.log(SPREAD_GRID))
    )


def _run_lbfgs(start: Approximation, tolerance: float) -> Approximation:
    distance = np.inf

    def compute_loss(standard: Floats) -> tuple[float, Floats]:
        nonlocal distance
        value, gradient = start.evaluate_posterior(start.vector + start.root @ standard)
        distance = float(np.linalg.norm(gradient := gradient @ start.root))
        return -value, -gradient

    def stop_if_near(_: Floats) -> None:
        if distance < tolerance / 2:
            raise StopIteration

    if start.distance < tolerance / 2:
        return start
    result = optimize.minimize(
        compute_loss,
        np.zeros(start.root.shape[1]),
        jac=True,
        method="L-BFGS-B",
        callback=stop_if_near,
        options={"maxiter": MAX_ITERATIONS, "ftol": 0, "maxcor": MAX_ITERATIONS},
    )
    return replace(start, vector=start.vector + start.root @ result.x)
