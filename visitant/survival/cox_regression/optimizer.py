"""Maximization of the partial likelihood, with detection of collinearity and separation."""

from typing import NamedTuple

import numpy as np

from visitant.errors import InputError
from visitant.numerics.arrays import Flags, Floats
from visitant.numerics.newton import find_independent_columns, invert_information, run_newton
from visitant.survival.cox_regression.likelihood import PartialLikelihood, RiskSets

_LIMITS = {"max_iterations": 60, "max_halvings": 12}
# From zero, Newton's step for a rare, strong covariate overshoots by tens of units.
INITIAL_TRUST_RADIUS = 4.0  # on the log hazard ratio across a covariate's range
TOLERANCE, SEPARATION_TOLERANCE = 1e-16, 1e-8  # on the Newton decrement, for events of weight 1
DIVERGENT_VARIANCE_RATIO = 1.2  # between the last two iterations
PRIOR_SD = 2.5  # of the log hazard ratio across the range of a covariate with no finite estimate


class Optimum(NamedTuple):
    """`likelihood`, `variance` and the later masks cover the `is_independent` covariates.

    A covariate that is neither infinite nor estimated varies only among rows whose risk the
    infinite coefficients make zero, so the likelihood is flat in it.
    """

    likelihood: PartialLikelihood
    variance: Floats
    is_independent: Flags
    is_infinite: Flags
    is_estimated: Flags
    null_log_likelihood: float
    score_test: float
    converged: bool


class _NewtonState:
    """An iterate under a zero-mean normal prior with the diagonal `precision`."""

    def __init__(self, likelihood: PartialLikelihood, information: Floats, precision: Floats):
        self.likelihood, self.precision = likelihood, precision
        self.variance = invert_information(information + np.diag(precision))
        self.previous_variance = self.variance
        score = likelihood.compute_score() - precision * likelihood.beta
        self.step = self.variance @ score
        self.step_size = np.abs(self.step) * likelihood.sets.covariate_range
        self.decrement = float(abs(self.step @ score) / likelihood.sets.event_weight.mean())
        self.previous_decrement, self.trust_radius = np.inf, INITIAL_TRUST_RADIUS

    def compute_step(self) -> Floats | None:
        # The decrement falls quadratically near a maximum, and by a factor of e under separation.
        is_stalled = SEPARATION_TOLERANCE > self.decrement > 0.1 * self.previous_decrement
        if self.decrement < TOLERANCE or is_stalled:
            return None
        return self.step * min(1, self.trust_radius / self.step_size.max())

    def try_step(self, step: Floats) -> _NewtonState | None:
        current = self.likelihood
        trial = PartialLikelihood(current.sets, current.beta + step)
        penalty = self.precision @ (trial.beta**2 - current.beta**2) / 2
        threshold = current.log_likelihood - 1e-12 * abs(current.log_likelihood)
        if not trial.is_finite or trial.log_likelihood - penalty < threshold:
            return None
        state = _NewtonState(trial, trial.compute_information(), self.precision)
        state.previous_variance, state.previous_decrement = self.variance, self.decrement
        state.trust_radius = 2 * self.trust_radius
        return state

    def iterate_to_maximum(self) -> tuple[_NewtonState, bool]:
        return run_newton(self, _NewtonState.compute_step, _NewtonState.try_step, **_LIMITS)


def maximize_partial_likelihood(sets: RiskSets) -> Optimum:
    null = PartialLikelihood(sets, np.zeros(len(sets.names)))
    if not null.is_finite:
        raise InputError("The likelihood overflows at coef = 0. Rescale offset= or weights=.")
    information = null.compute_information()
    second_moments = information.diagonal() + sets.term_weight @ null.mean**2
    if not (is_independent := find_independent_columns(information, second_moments)).all():
        null = PartialLikelihood(sets.select_covariates(is_independent), null.beta[is_independent])
        information = information[np.ix_(is_independent, is_independent)]
    initial = _NewtonState(null, information, np.zeros(len(information)))
    final, converged = initial.iterate_to_maximum()
    is_infinite = converged & (final.step_size > 0.01)
    variance_limit = DIVERGENT_VARIANCE_RATIO * final.previous_variance.diagonal()
    is_flat = is_infinite.any() & (final.variance.diagonal() > variance_limit)
    masks = is_independent, is_infinite, ~(is_infinite | is_flat)
    null_statistics = null.log_likelihood, float(initial.step @ null.compute_score())
    return Optimum(final.likelihood, final.variance, *masks, *null_statistics, converged)


def find_posterior_mode(optimum: Optimum) -> PartialLikelihood:
    """Refit with a N(0, `PRIOR_SD`²) prior on the coefficients that have no finite estimate."""
    sets = optimum.likelihood.sets
    precision = ~optimum.is_estimated * (sets.covariate_range / PRIOR_SD) ** 2
    null = PartialLikelihood(sets, np.zeros(len(precision)))
    final, _ = _NewtonState(null, null.compute_information(), precision).iterate_to_maximum()
    return final.likelihood
