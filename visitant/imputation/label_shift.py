"""The label shift between the owners of anonymous visits and those of identified visits.

The odds that a visit is anonymous are exp(c · z) up to a constant, where z describes its owner.
Identified visits reweighted by those odds must then match the anonymous ones in the mean of any
function of the visit. The scorer's expected z serves as that function, and the match holds whether
or not the scorer is calibrated (Wang, Shao and Kim 2014). The frequency model is the prior.
"""

from itertools import product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import linalg, special

from visitant.imputation.frequency import SPREADS, FrequencyFit, compute_anonymity_variance
from visitant.models.settings import Priors
from visitant.numerics.rowwise import build_sum_matrix

# The elements of z: log history size, having no history, being in a burst, then each action's
# being in effect, then the owner's share of time under each. With that share in z, an action's
# coefficient compares customers with themselves.
LOG_SIZE, NO_HISTORY, BURST, FIRST_ACTION = range(4)
# Anonymity may also depend on how often a customer visits, which the frequency model leaves out.
# So its NO_HISTORY coefficient has an error with one of these sds, and LOG_SIZE a share of that.
# As (probability, sd).
ERRORS, LOG_SIZE_ERROR_SHARE = ((0.7, 0.15), (0.25, 0.6), (0.05, 2.5)), 0.3
# The visits of a burst identify independently, or all alike. As (probability, mean, sd).
BURST_PRIORS = ((0.6, 0.0, 0.4), (0.4, -3.0, 1.5))
TIME_SHARE_SD, MAX_STEPS = 2.0, 12


class MomentSamples(NamedTuple):
    """Samples of identified and of anonymous visits."""

    traits: NDArray[np.float64]  # identified visits × z, of the true owner
    expected: NDArray[np.float64]  # identified visits × the scorer's expectation of z
    log_weight: NDArray[np.float64]  # the log sampling weight, in visits
    owner: NDArray[np.intp]
    week: NDArray[np.intp]
    anonymous_expected: NDArray[np.float64]
    anonymous_weight: NDArray[np.intp]
    anonymous_week: NDArray[np.intp]


class ShiftPosterior(NamedTuple):
    """A mixture of normal distributions of c, each with one spread of anonymity."""

    probability: NDArray[np.float64]
    spread_index: NDArray[np.intp]
    mean: NDArray[np.float64]
    cholesky_factor: NDArray[np.float64]  # of the covariance

    def draw_coefficients(
        self, rng: np.random.Generator, count: int
    ) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
        """Indices into `SPREADS`, and draws × c."""
        component = rng.choice(len(self.probability), count, p=self.probability)
        noise = rng.standard_normal((count, self.mean.shape[1]))
        coefficients = self.mean[component] + np.matvec(self.cholesky_factor[component], noise)
        return self.spread_index[component], coefficients


def split_action_terms(values: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Views of the last axis of z or c: the actions in effect, and the shares of time."""
    effects, time_shares = np.split(values[..., FIRST_ACTION:], 2, axis=-1)
    return effects, time_shares


def fit_label_shift(
    samples: MomentSamples, frequencies: FrequencyFit, share: float, priors: Priors
) -> ShiftPosterior:
    """The posterior of c and the spread, where `share` of the visits are anonymous."""
    equations, components = _MomentEquations(samples), []
    heterogeneity = priors.logit_anonymous.heterogeneity
    log_prior = frequencies.log_likelihood - (SPREADS / heterogeneity) ** 2 / 2
    log_prior[0] -= np.log(2)  # the grid's first cell is half as wide
    anonymity_variance = compute_anonymity_variance(share)
    for index, (error_probability, error_sd), (burst_probability, *burst) in product(
        range(len(SPREADS)), ERRORS, BURST_PRIORS
    ):
        implied = np.array([frequencies.size_exponent[index], frequencies.no_history_shift[index]])
        mean = np.zeros(samples.traits.shape[1])
        variance = np.full(len(mean), priors.anonymity_shift**2)
        split_action_terms(variance)[1][:] = TIME_SHARE_SD**2
        mean[:BURST] = implied[:, 0]
        error_sds = error_sd * np.array([LOG_SIZE_ERROR_SHARE, 1])
        variance[:BURST] = implied.var(axis=1) + error_sds**2
        mean[BURST], variance[BURST] = burst[0], burst[1] ** 2
        log_evidence, *normal = equations.find_mode(mean, variance, anonymity_variance[index])
        log_weight = log_prior[index] + np.log(error_probability * burst_probability)
        components.append((log_weight + log_evidence, index, *normal))
    log_probability, spread_index, means, roots = map(np.array, zip(*components, strict=True))
    # An element of z that is always 0 keeps a coefficient of 0.
    is_used = (np.arange(len(mean)) < FIRST_ACTION) | samples.traits.any(axis=0)
    probability = special.softmax(log_probability)
    return ShiftPosterior(probability, spread_index, means * is_used, roots * is_used[:, None])


class _MomentEquations:
    """Moment equations: the difference of the samples' means given c, with a normal likelihood."""

    def __init__(self, samples: MomentSamples):
        self.samples, anonymous = samples, samples.anonymous_expected
        weight = samples.anonymous_weight / samples.anonymous_weight.sum()
        self.target = weight @ anonymous
        self.anonymous_terms = weight[:, None] * (anonymous - self.target)
        week_count = int(max(samples.week.max(), samples.anonymous_week.max())) + 1
        self.by_week = build_sum_matrix(samples.week, week_count, float)
        by_week = build_sum_matrix(samples.anonymous_week, week_count, float)
        self.anonymous_by_week = by_week @ self.anonymous_terms
        owner = np.unique(samples.owner, return_inverse=True)[1]
        self.by_owner = build_sum_matrix(owner, int(owner.max()) + 1, float)

    def find_mode(
        self, prior_mean: NDArray[Any], prior_variance: NDArray[Any], anonymity_variance: float
    ) -> tuple[float, NDArray[np.float64], NDArray[np.float64]]:
        """Gauss-Newton and Laplace's method: the log evidence, the mode and a covariance root."""
        point = prior_mean.copy()
        for _ in range(MAX_STEPS):
            residual, jacobian, covariance = self._linearise_equations(point, anonymity_variance)
            cholesky_factor = np.linalg.cholesky(covariance)
            residual = linalg.solve_triangular(cholesky_factor, residual, lower=True)
            jacobian = linalg.solve_triangular(cholesky_factor, jacobian, lower=True)
            precision = jacobian.T @ jacobian + np.diag(1 / prior_variance)
            gradient = jacobian.T @ residual - (point - prior_mean) / prior_variance
            step = np.linalg.solve(precision, gradient)
            squares = residual @ residual + ((point - prior_mean) ** 2 / prior_variance).sum()
            point += step / max(np.abs(step).max(), 1)
            if gradient @ step < 0.01:
                break
        log_determinant = np.linalg.slogdet(precision)[1] + np.log(prior_variance).sum()
        log_evidence = -(squares + log_determinant) / 2 - np.log(cholesky_factor.diagonal()).sum()
        return log_evidence, point, np.linalg.cholesky(np.linalg.inv(precision))

    def _linearise_equations(
        self, point: NDArray[Any], anonymity_variance: float
    ) -> tuple[Any, Any, Any]:
        """The residual, the Jacobian of the identified mean, and the residual's covariance."""
        samples = self.samples
        weight = special.softmax(samples.traits @ point + samples.log_weight)
        mean = weight @ samples.expected
        terms = weight[:, None] * (samples.expected - mean)
        identified = terms.T @ terms
        covariance = identified + self.anonymous_terms.T @ self.anonymous_terms
        # Visits are clustered by owner, through that customer's δ.
        by_owner = self.by_owner @ terms
        values, vectors = np.linalg.eigh(by_owner.T @ by_owner - identified)
        covariance += anonymity_variance * (vectors * values.clip(min=0)) @ vectors.T
        # They are also clustered by week, through changes in the anonymous share.
        weekly = ((self.anonymous_by_week - self.by_week @ terms) ** 2).sum(axis=0)
        floor = min(len(terms), len(self.anonymous_terms)) ** -2.0
        covariance += np.diag((weekly - covariance.diagonal()).clip(min=0) + floor)
        return self.target - mean, terms.T @ samples.traits, covariance
