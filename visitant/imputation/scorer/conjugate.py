"""The fitted population as conjugate priors, under which a visit can be left out exactly.

A 0/1 activity is beta-binomial, any other is normal, and visit rates are gamma.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import special

from visitant.models.design import Design
from visitant.models.estimates import Draw
from visitant.models.structure import LOG_RATE

NODES, NODE_WEIGHTS = np.polynomial.hermite_e.hermegauss(21)


class ConjugatePrior(NamedTuple):
    """Arrays run along the activities, the 0/1 ones first."""

    rate_shape: float  # of the gamma distribution of visit rates
    log_lift: NDArray[np.float64]  # of each action, on observed-owner visits
    binary_count: int
    activity_mean: NDArray[np.float64]  # the share of visits, or the mean utility
    activity_strength: NDArray[np.float64]  # in visits
    noise_variance: NDArray[np.float64]
    loading: NDArray[np.float64]  # the leading eigenvector of the activities' correlation

    def expand_baskets(self, values: NDArray[Any]) -> NDArray[np.float32]:
        """Baskets × terms, whose product with `tabulate_customers` is a log density ratio."""
        centred = values - self.activity_mean
        terms = [np.ones((len(values), 1)), centred, centred[:, self.binary_count :] ** 2]
        return np.hstack(terms, dtype=np.float32)

    def tabulate_customers(self, counts: NDArray[Any], sums: NDArray[Any]) -> NDArray[np.float32]:
        """Customers × terms: their predictive log density less a new customer's."""
        new = self._tabulate_density(np.zeros(1), np.zeros((1, sums.shape[1])))
        return (self._tabulate_density(counts, sums) - new).astype(np.float32)

    def project_values(self, values: NDArray[Any]) -> NDArray[np.float32]:
        """The activities' common factor, in standard units."""
        binary, variance = slice(self.binary_count), self.noise_variance.copy()
        variance[binary] = self.activity_mean[binary] * (1 - self.activity_mean[binary])
        return np.asarray((values @ (self.loading / np.sqrt(variance))).astype(np.float32))

    def predict_values(self, counts: NDArray[Any], sums: NDArray[Any]) -> NDArray[np.float64]:
        """Customers × activities: the posterior mean, given visit `counts` and value `sums`."""
        strength = self.activity_strength
        return np.asarray((sums + strength * self.activity_mean) / (counts[:, None] + strength))

    def _tabulate_density(self, counts: NDArray[Any], sums: NDArray[Any]) -> NDArray[np.float64]:
        binary, other = slice(self.binary_count), slice(self.binary_count, None)
        mean = self.predict_values(counts, sums)
        share = mean[:, binary].clip(1e-9, 1 - 1e-9)
        log_odds, deviation = special.logit(share), (mean - self.activity_mean)[:, other]
        sample_size = counts[:, None] + self.activity_strength[other]
        variance = self.noise_variance[other] * (1 + 1 / sample_size)
        base = np.log1p(-share).sum(axis=1) + log_odds @ self.activity_mean[binary]
        base -= (deviation**2 / variance + np.log(variance)).sum(axis=1) / 2
        return np.hstack([base[:, None], log_odds, deviation / variance, -0.5 / variance])


def build_conjugate_prior(design: Design, draws: Draw) -> ConjugatePrior:
    """Match the moments of the fitted population, with the covariates' part in its spread."""
    structure, binary = design.structure, slice(design.structure.binary_count)
    average = Draw(*(np.mean(values, axis=(0, 1), dtype=float) for values in draws))
    mean, effect, noise_sd = average.mean, average.covariate_effect, average.noise_sd
    covariance = np.atleast_2d(np.cov(design.covariates.to_numpy().T, ddof=0))[1:, 1:]
    variance = average.sd**2 + (effect * (covariance @ effect)).sum(axis=0) + 1e-4
    centre, spread = mean[structure.intercept_columns].copy(), variance[structure.intercept_columns]
    strength = noise_sd**2 / spread
    utility = centre[binary] + np.outer(NODES, np.sqrt(spread[binary]))
    share = special.ndtr(utility).clip(1e-5, 1 - 1e-5)
    centre[binary] = np.average(share, 0, NODE_WEIGHTS)
    share_variance = np.average((share - centre[binary]) ** 2, 0, NODE_WEIGHTS) + 1e-12
    strength[binary] = (centre[binary] * (1 - centre[binary]) / share_variance - 1).clip(min=0.05)
    return ConjugatePrior(
        rate_shape=float(1 / np.expm1(min(variance[LOG_RATE], 10))),
        log_lift=mean[structure.log_lift_columns].copy(),
        binary_count=structure.binary_count,
        activity_mean=centre,
        activity_strength=strength,
        noise_variance=noise_sd**2,
        loading=np.linalg.eigh(average.activity_correlation)[1][:, -1:].ravel().copy(),
    )
