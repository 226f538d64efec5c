"""The posterior of one block's population parameters, with its customers integrated out.

A block is an intercept and its lifts: of one activity, of the visit rate, or of anonymity. Its log
marginal likelihood is replaced by a quadratic surrogate, and the priors are exact. The surrogate
is then checked against the exact gradient at posterior draws, and refitted to it if they differ.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import special

from visitant.inference.em.marginal.customers import (
    BATCH_ROWS,
    CustomerIntegrals,
    CustomerIntegrator,
)
from visitant.inference.em.marginal.dispersion import Dispersion
from visitant.numerics.arrays import Floats
from visitant.numerics.rowwise import sample_systematic, split_rows

MAX_ITERATIONS, UNDAMPED_ITERATIONS, MAX_STEP = 40, 10, 1.0
# In posterior sds: the last Newton step, and the error that the check allows in a posterior mean.
STEP_TOLERANCE, MAX_ERROR = 0.6, 0.3
MAX_SD_GROWTH = 2.0  # between the last two expansions
SEARCH_DRAWS, CHECK_DRAWS, REFIT_DRAWS, MAX_REFITS = 64, 4, 32, 6
MAX_BATCH_DRAWS, OUTLIER_RATIO = 256, 3
# Importance resampling: the proposal's power of the surrogate, and its draws for each one kept.
TEMPERING, PROPOSAL_RATIO, MIN_EFFECTIVE_SHARE = 0.4, 3, 0.2
SEARCH_SWEEPS, FINAL_SWEEPS = 2, 4
DIFFERENCE_STEP, MIN_CURVATURE = 0.02, 0.05


class Population(NamedTuple):
    """A block's parameters; a leading axis of draws is optional."""

    coefficients: Floats  # covariates × parameters
    values: Floats  # as laid out by `Dispersion`


@dataclass(frozen=True, eq=False)
class Block:
    """A block's data and priors."""

    integrator: CustomerIntegrator
    dispersion: Dispersion
    covariates: Floats  # customers × covariates, the intercept first
    rate_score: Floats  # customers × 1 where the block has rate effects, else × 0
    prior_mean: Floats  # of the coefficients
    prior_sd: Floats
    # Each customer's weight, given the prior means and covariance, if it is not 1.
    compute_weights: Callable[[Floats, Floats], Floats] | None = None

    @cached_property
    def regressors(self) -> Floats:
        """Customers × (covariates, rate score), in column-major order for fast products."""
        return np.asfortranarray(np.hstack([self.covariates, self.rate_score]))

    def stack_coefficients(self, population: Population) -> Floats:
        """… × regressors × parameters."""
        coefficients, values = population
        shape = (*values.shape[:-1], self.rate_score.shape[1], coefficients.shape[-1])
        rate_effects = values[..., self.dispersion.rate_effects].reshape(shape)
        return np.concatenate([coefficients, rate_effects], axis=-2)

    def compute_prior(self, population: Population) -> tuple[Floats, Floats]:
        """Each customer's prior mean, and the covariance."""
        mean = self.regressors @ self.stack_coefficients(population)
        return mean, self.dispersion.build_covariance(population.values)

    def integrate_customers(self, population: Population) -> CustomerIntegrals:
        """Each customer's integrals under `population`, with its axis of draws if it has one."""
        arguments = *self.compute_prior(population), self.dispersion.get_noise_sd(population.values)
        if population.values.ndim == 1:
            return self.integrator.integrate_customers(*arguments)
        return self.integrator.integrate_draws(*arguments)


@dataclass(frozen=True, eq=False)
class Surrogate:
    """A log likelihood that is quadratic in x = (flattened coefficients, coordinates)."""

    block: Block
    offset: Floats  # of the coordinates
    centre: Floats
    gradient: Floats  # at `centre`
    information: Floats

    def encode_population(self, population: Population) -> Floats:
        """The x of `population`."""
        coefficients, values = population
        coordinates = self.block.dispersion.convert_to_coordinates(values, self.offset)
        return np.concatenate([coefficients.reshape(*values.shape[:-1], -1), coordinates], axis=-1)

    def decode_population(self, point: Floats) -> Population:
        """The inverse of `encode_population`."""
        size, shape = self.block.prior_mean.size, (*point.shape[:-1], *self.block.prior_mean.shape)
        values = self.block.dispersion.convert_to_values(point[..., size:], self.offset)
        return Population(point[..., :size].reshape(shape), values)

    def compute_exact_gradient(
        self, population: Population, integrals: CustomerIntegrals | None = None
    ) -> Floats:
        """The gradient in x of the log marginal likelihood at each draw of `population`."""
        block, dispersion, size = self.block, self.block.dispersion, self.block.prior_mean.size
        slope, information, noise_slope = integrals or block.integrate_customers(population)
        weighted = slope
        if block.compute_weights is not None:
            weight = block.compute_weights(*block.compute_prior(population))[..., None]
            weighted, information = weight * slope, weight[..., None] * information
        regression = (block.regressors.T @ weighted).reshape(*slope.shape[:-2], -1)
        covariance_gradient = (weighted.mT @ slope - information.sum(axis=-3)) / 2

        # The chain rule, with the derivatives of Ω by differences.
        coordinates = dispersion.convert_to_coordinates(population.values, self.offset)
        steps, count = _choose_steps(coordinates, dispersion, 1e-7), coordinates.shape[-1]
        moved = coordinates[..., None, :] + steps[..., None, :] * np.eye(count + 1, count)
        covariances = dispersion.build_covariance(dispersion.convert_to_values(moved, self.offset))
        changes = covariances[..., :-1, :, :] - covariances[..., -1:, :, :]
        gradient = np.einsum("...kab,...ab->...k", changes, covariance_gradient) / steps
        gradient[..., dispersion.rate_effects] = regression[..., size:]
        gradient[..., dispersion.noise] = np.asarray(noise_slope)[..., None] / 2
        return np.concatenate([regression[..., :size], gradient], axis=-1)

    def draw_values(self, rng: np.random.Generator, count: int, sweep_count: int) -> Floats:
        """Posterior draws of the dispersion, with the coefficients integrated out."""
        precision, score = self._reduce_to_coordinates()
        mean = self.centre[self.block.prior_mean.size :] + np.linalg.solve(precision, score)
        return self.block.dispersion.draw_values(
            rng, mean, precision, self.offset, count, sweep_count
        )

    def complete_draws(self, values: Floats, standard_normal: Floats) -> Population:
        """Add coefficients given `values`; `standard_normal` is draws × coefficients."""
        size = self.block.prior_mean.size
        coordinates = self.block.dispersion.convert_to_coordinates(values, self.offset)
        score = self._coefficient_score - (coordinates - self.centre[size:]) @ self._coupling.T
        covariance = self._coefficient_covariance
        noise = standard_normal @ np.linalg.cholesky(covariance).T
        coefficients = self.centre[:size] + score @ covariance + noise
        return Population(coefficients.reshape(-1, *self.block.prior_mean.shape), values)

    def draw_populations(self, rng: np.random.Generator, count: int) -> Population:
        """Posterior draws from short chains, for the search and the check."""
        noise = rng.standard_normal((count // 2, self.block.prior_mean.size))
        values = self.draw_values(rng, count, SEARCH_SWEEPS)
        return self.complete_draws(values, np.vstack([noise, -noise]))

    def draw_independent(self, rng: np.random.Generator, count: int) -> Population:
        """Independent posterior draws."""
        values = self.draw_values(rng, count, FINAL_SWEEPS)
        return self.complete_draws(values, rng.standard_normal((count, self.block.prior_mean.size)))

    def make_concave(self) -> Surrogate:
        """A copy whose curvature is at least `MIN_CURVATURE` once coefficients are integrated."""
        size, information = self.block.prior_mean.size, (self.information + self.information.T) / 2
        values, vectors = np.linalg.eigh(information[:size, :size])
        information[:size, :size] = vectors * np.abs(values) @ vectors.T
        precision = replace(self, information=information)._reduce_to_coordinates()[0]
        values, vectors = np.linalg.eigh(precision)
        excess = np.abs(values).clip(min=MIN_CURVATURE) - values
        information[size:, size:] += vectors * excess @ vectors.T
        return replace(self, information=information)

    def _reduce_to_coordinates(self) -> tuple[Floats, Floats]:
        size = self.block.prior_mean.size
        gain = self._coupling.T @ self._coefficient_covariance
        precision = self.information[size:, size:] - gain @ self._coupling
        return precision, self.gradient[size:] - gain @ self._coefficient_score

    @property
    def _coupling(self) -> Floats:
        return self.information[: self.block.prior_mean.size, self.block.prior_mean.size :]

    @property
    def _coefficient_score(self) -> Floats:
        mean, sd = self.block.prior_mean.ravel(), self.block.prior_sd.ravel()
        return np.asarray(self.gradient[: len(mean)] - (self.centre[: len(mean)] - mean) / sd**2)

    @cached_property
    def _coefficient_covariance(self) -> Floats:
        sd = self.block.prior_sd.ravel()
        return np.asarray(np.linalg.inv(self.information[: len(sd), : len(sd)] + np.diag(sd**-2.0)))


class BlockFit(NamedTuple):
    """A block's surrogate, and the largest error of a posterior mean that its check allows for."""

    surrogate: Surrogate
    error: float  # in posterior sds
    refit_count: int

    def draw_posterior(self, rng: np.random.Generator, count: int) -> Population:
        """Draws from the surrogate, or by importance resampling where a small block is skewed."""
        surrogate, block = self.surrogate, self.surrogate.block
        if block.integrator.is_small_and_skewed and block.compute_weights is None:
            gradient, information = (
                TEMPERING * surrogate.gradient,
                TEMPERING * surrogate.information,
            )
            proposal = replace(surrogate, gradient=gradient, information=information)
            draws = proposal.draw_independent(rng, PROPOSAL_RATIO * count)
            exact = [
                block.integrator.compute_log_likelihood(
                    *block.compute_prior(Population(*(x[rows] for x in draws)))
                )
                for rows in split_rows(len(draws.values), block.integrator.batch_draw_count)
            ]
            deviation = proposal.encode_population(draws) - proposal.centre
            approximate = np.vecdot(deviation, gradient - deviation @ information / 2)
            weight = special.softmax(np.concatenate(exact) - approximate)
            if 1 / (weight @ weight) > MIN_EFFECTIVE_SHARE * count:
                chosen = rng.permutation(sample_systematic(weight.cumsum(), count, rng.random()))
                return Population(*(x[chosen] for x in draws))
        return surrogate.draw_independent(rng, count)


def expand_likelihood(block: Block, population: Population) -> Surrogate:
    """The second-order expansion at `population`: analytic in the means, else by differences."""
    dispersion, regressors = block.dispersion, block.regressors
    integrals = block.integrate_customers(population)
    information = integrals.information
    if block.compute_weights is not None:
        information = (
            information * block.compute_weights(*block.compute_prior(population))[:, None, None]
        )
    # The sampling variance at which a balanced design has the same skewness in a variance.
    diagonal = information.diagonal(axis1=1, axis2=2).clip(min=0)
    squares = diagonal**2
    total_variance = (squares.sum(axis=0) + 1e-12) / (np.vecdot(squares.T, diagonal.T) + 1e-18)
    offset = total_variance - population.values[dispersion.sds] ** 2
    offset = offset.clip(1e-4, 10 * dispersion.heterogeneity**2)

    size, count = block.prior_mean.size, information.shape[1]
    hessian = np.zeros((size + dispersion.noise.stop,) * 2)
    surrogate = Surrogate(block, offset, hessian[0], hessian[0], hessian)
    centre = surrogate.encode_population(population)
    gradient = surrogate.compute_exact_gradient(population, integrals)
    linear = np.append(
        np.arange(size), size + np.arange(dispersion.noise.stop)[dispersion.rate_effects]
    )
    for first in range(count):
        for second in range(count):
            products = regressors.T @ (regressors * information[:, first, second, None])
            hessian[np.ix_(linear[first::count], linear[second::count])] = products

    differenced = np.setdiff1d(np.arange(len(centre)), linear)
    if block.compute_weights is not None:
        differenced = np.append(np.arange(count), differenced)
    steps = np.append(
        np.full(size, DIFFERENCE_STEP), _choose_steps(centre[size:], dispersion, DIFFERENCE_STEP)
    )
    for index in differenced:
        moved = centre.copy()
        moved[index] += steps[index]
        change = gradient - surrogate.compute_exact_gradient(surrogate.decode_population(moved))
        hessian[index] = hessian[:, index] = change / steps[index]
    return Surrogate(block, offset, centre, gradient, hessian).make_concave()


def _choose_steps(coordinates: Floats, dispersion: Dispersion, size: float) -> Floats:
    """Steps of about `size` that stay within the parameter space."""
    steps = np.full(coordinates.shape, size)
    correlations = coordinates[..., dispersion.correlations]
    steps[..., dispersion.correlations] = np.where(correlations > 0, -size, size) / 20
    return steps


def fit_block(rng: np.random.Generator, block: Block, start: Population) -> BlockFit:
    """Move the expansion to the posterior mean, then check it over the posterior."""
    population, size, previous_sd = start, block.prior_mean.size, np.zeros(1)
    for iteration in range(MAX_ITERATIONS):
        surrogate = expand_likelihood(block, population)
        points = surrogate.encode_population(surrogate.draw_populations(rng, SEARCH_DRAWS))
        step = points.mean(axis=0) - surrogate.centre
        # Far from the mean a nearly flat direction inflates the sds, and any step looks short.
        sd = points.std(axis=0)
        if (np.abs(step) <= STEP_TOLERANCE * sd + 1e-6).all() and (
            sd <= MAX_SD_GROWTH * previous_sd + 1e-6
        ).all():
            break
        previous_sd = sd
        mean_change = block.covariates @ step[:size].reshape(block.prior_mean.shape)
        length = max(np.sqrt((mean_change**2).mean(axis=0).max()), np.abs(step[size:]).max())
        damping = 1.0 if iteration < UNDAMPED_ITERATIONS else 0.5
        step *= damping * min(MAX_STEP / length, 1)
        population = surrogate.decode_population(surrogate.centre + step)
    return _check_surrogate(rng, surrogate, points)


def _check_surrogate(rng: np.random.Generator, surrogate: Surrogate, points: Floats) -> BlockFit:
    """Compare the surrogate's gradient with the exact one, and refit while they differ.

    Adding a constant g to the gradient moves the posterior mean by its covariance times g, which
    converts each difference to posterior sds.
    """

    def compute_residuals(points: Floats) -> Floats:
        batches = split_rows(len(points), BATCH_ROWS // len(surrogate.block.covariates))
        populations = (surrogate.decode_population(points[batch]) for batch in batches)
        exact = np.concatenate([surrogate.compute_exact_gradient(x) for x in populations])
        return np.asarray(
            exact - surrogate.gradient + (points - surrogate.centre) @ surrogate.information
        )

    def measure_shift(points: Floats, residuals: Floats) -> Floats:
        return np.asarray(residuals @ np.cov(points.T) / (points.std(axis=0) + 1e-12))

    residuals = compute_residuals(points[:CHECK_DRAWS])
    error = float(np.sqrt((measure_shift(points, residuals) ** 2).mean(axis=0).max()))
    if error < MAX_ERROR:
        gradient = surrogate.gradient + residuals.mean(axis=0)
        return BlockFit(replace(surrogate, gradient=gradient), error / np.sqrt(CHECK_DRAWS), 0)

    size = len(surrogate.centre)
    draw_count = (
        min(max(REFIT_DRAWS, surrogate.block.integrator.batch_draw_count), MAX_BATCH_DRAWS) // 2 * 2
    )
    for refit_count in range(1, MAX_REFITS + 1):
        count = draw_count * refit_count
        points = surrogate.encode_population(surrogate.draw_populations(rng, max(count, 4 * size)))
        used = points[:count]
        residuals, mean = compute_residuals(used), used.mean(axis=0)
        # Near a spread of 0 the coordinates are singular, and one draw could decide the regression.
        lengths = np.abs(measure_shift(points, residuals)).max(axis=1, keepdims=True)
        residuals /= np.maximum(lengths / (OUTLIER_RATIO * max(np.median(lengths), 1)), 1)
        # Full steps can alternate between the modes of a link, near 0 and far from it.
        damping = 1.0 if refit_count == 1 else 0.5
        # A ridge regression of the residuals on the draws corrects the curvature.
        deviation, ridge = used - mean, size * np.cov(points.T) + 1e-12 * np.eye(size)
        correction = np.linalg.solve(deviation.T @ deviation + ridge, deviation.T @ residuals)
        gradient = surrogate.gradient - surrogate.information @ (mean - surrogate.centre)
        surrogate = replace(
            surrogate,
            centre=mean,
            gradient=gradient + damping * residuals.mean(axis=0),
            information=surrogate.information - damping * correction,
        ).make_concave()
        error = float(np.abs(measure_shift(points, residuals.mean(axis=0))).max())
        if error < MAX_ERROR:
            break

    return BlockFit(surrogate, error, refit_count)
