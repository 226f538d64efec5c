"""Whether the customers who are predicted to respond most to an action go on to do so."""

from typing import NamedTuple

import numpy as np

from visitant.arrivals.density import ArrivalLikelihood
from visitant.arrivals.filter import LIFTS
from visitant.arrivals.hessian import STEP
from visitant.arrivals.parameters import DISABLED
from visitant.arrivals.population import Population
from visitant.numerics.arrays import Flags, Floats

TARGETED_SHARES = np.arange(1, 11) / 10
MIN_Z_SCORE = 2.0
MAX_CUSTOMERS = 200_000  # a larger log is checked on a sample


class UpliftCheck(NamedTuple):
    """By action, the held-out log lift of the top `TARGETED_SHARES` less that of all customers."""

    excess: Floats  # actions × shares
    standard_error: Floats
    z_score: Floats  # of the held-out response against the predicted one

    @property
    def is_validated(self) -> Flags:
        """Whether each action's response differs between customers as predicted."""
        return self.z_score > MIN_Z_SCORE


def check_uplift(population: Population) -> UpliftCheck:
    """Rank customers on the first half of the visits, and measure their lifts on the second.

    Each customer's own influence on the covariates' effects is removed from their prediction. So
    where an action has no contrast within customers, the whole log serves as the held-out data.
    """
    mode = population.mode
    likelihood, design, layout = mode.likelihood, mode.likelihood.design, mode.likelihood.layout
    customers = np.arange(design.customer_count)
    if len(customers) > MAX_CUSTOMERS:
        customers = np.sort(np.random.default_rng(0).permutation(customers)[:MAX_CUSTOMERS])
        likelihood = ArrivalLikelihood(design, customers)
    excess, error = np.zeros((2, design.action_count, len(TARGETED_SHARES)))
    z_score = np.zeros(design.action_count)
    if not design.action_count:
        return UpliftCheck(excess, error, z_score)
    early = ArrivalLikelihood(
        design.truncate_at(int(np.median(design.timelines.visit_seconds))), customers
    )
    predictions = np.where(
        design.is_between_customers | design.is_triggered,  # Only covariates can predict these.
        likelihood.covariates @ layout.split_vector(mode.vector).coefficients[:, 1:],
        early.filter_customers(mode.vector).mean[:, LIFTS],
    )

    common = mode.vector.copy()
    views = layout.split_vector(common)
    views.coefficients[0, 1:] += views.log_mean_lift
    views.coefficients[1:, 1:], views.links[:], views.log_sd[LIFTS] = 0, 0, DISABLED
    is_split = ~design.is_between_customers

    def compute_slopes(vector: Floats) -> Floats:
        whole, first = (x.evaluate(vector).customer_slopes[:, 1:] for x in (likelihood, early))
        return np.asarray(whole - is_split * first)

    slopes, covariates = compute_slopes(common), likelihood.covariates[:, 1:]
    for action, (intercept, *effects) in enumerate(layout.indices.coefficients.T[1:]):
        moved = compute_slopes(common + STEP * (np.arange(len(common)) == intercept))
        information = ((slopes - moved)[:, action] / STEP).clip(min=0)
        rows = np.flatnonzero(information > 1e-9)
        if len(rows) < len(TARGETED_SHARES) or np.ptp(predictions[rows, action]) < 1e-9:
            continue
        leverage = ((covariates[rows] @ mode.root[effects]) ** 2).sum(axis=1)
        influence = leverage * mode.evaluation.customer_slopes[customers[rows], 1 + action]
        predicted = predictions[rows, action] - influence
        information, residual = information[rows], slopes[rows, action]
        residual = residual - information * residual.sum() / information.sum()
        product = (predicted - np.average(predicted, weights=information)) * residual
        z_score[action] = product.sum() / (np.linalg.norm(product) + 1e-30)
        rank = np.argsort(np.argsort(-predicted)) + 1
        is_top = rank <= np.ceil(TARGETED_SHARES[:, None] * len(rows))
        contrast = is_top / (is_top @ information)[:, None] - 1 / information.sum()
        excess[action], error[action] = contrast @ residual, np.sqrt(contrast**2 @ residual**2)
    return UpliftCheck(excess, error, z_score)
