"""The population's means, scales and links, with every customer's θ fixed.

These centred moves mix well where the data identify each customer. The other kernels move the same
parameters with the standardised values fixed, which mixes well where they do not.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from visitant.inference.gibbs.kernels import moves
from visitant.inference.gibbs.problem import Problem
from visitant.inference.gibbs.state import PopulationState, State
from visitant.models.structure import PriorArrays
from visitant.numerics.precision import to_float32, to_float64


def compute_normal_log_prior(priors: PriorArrays, mean: Array, scale: Array) -> Array:
    """The log prior of the last columns of the means and scales, up to a constant."""
    columns = slice(len(priors.heterogeneity) - len(scale), None)
    standard = (mean - priors.mean[:, columns]) / priors.coefficient_sd[:, columns]
    return -((standard**2).sum() + ((scale / priors.heterogeneity[columns]) ** 2).sum()) / 2


def draw_link_precision(key: Array, priors: PriorArrays, links: Array) -> Array:
    """Draw the latent precisions of the Cauchy prior, which is a scale mixture of normals."""
    return 2 * jax.random.exponential(key, links.shape) / (priors.link_scale**2 + links**2)


def update_population(key: Array, problem: Problem, state: State) -> State:
    """Redraw the means, links and scales given included members; `redraw_augmented` must follow."""
    mean_key, link_key, scale_key = jax.random.split(key, 3)
    population, is_included = state.population, to_float32(state.is_included[:, None])

    covariates = state.covariates * is_included
    step = _draw_mean_step(mean_key, problem.priors, population, covariates, state.standard)
    standard = state.standard - state.covariates @ to_float32(step)
    population = population._replace(mean=population.mean + step * population.scale[None, :])

    scatter = to_float64((standard * is_included).T @ standard)
    links = _draw_links(link_key, problem.priors, population.links, scatter)
    population, count = population._replace(links=links), to_float64(is_included.sum())
    population, factor = _draw_scales(scale_key, problem.priors, population, scatter, count)
    return state._replace(population=population, standard=standard * to_float32(factor[None, :]))


def _draw_mean_step(
    key: Array, priors: PriorArrays, population: PopulationState, covariates: Array, standard: Array
) -> Array:
    """A step of the means in units of their scales; its precision is two Kronecker products."""
    scale = population.scale
    gradient = to_float64(covariates.T @ standard) @ population.precision
    gradient -= (population.mean - priors.mean) * scale[None, :] / priors.coefficient_sd**2
    gram = to_float64(covariates.T @ covariates)
    left, left_values = moves.diagonalise_pair(jnp.diag(priors.covariate_sd**-2), gram)
    prior_precision = jnp.diag((scale / priors.parameter_sd) ** 2)
    right, right_values = moves.diagonalise_pair(population.precision, prior_precision)
    precision = left_values[:, None] + right_values[None, :] + 1e-12
    return left @ moves.draw_normal_step(key, left.T @ gradient @ right, precision) @ right.T


def _draw_links(key: Array, priors: PriorArrays, links: Array, scatter: Array) -> Array:
    """Overrelaxed Gibbs over the columns of the links; the rows are independent regressions."""
    precision_key, normal_key = jax.random.split(key)
    precision = draw_link_precision(precision_key, priors, links) + jnp.diagonal(scatter)[None, :]
    sd = jnp.sqrt((1 - moves.OVERRELAXATION**2) / precision)
    noise = jax.random.normal(normal_key, links.shape) * sd

    def draw_column(column: Array, links: Array) -> Array:
        others = links @ scatter[column] - links[:, column] * scatter[column, column]
        mean = (scatter[column] - others) / precision[:, column]
        drawn = mean + moves.OVERRELAXATION * (mean - links[:, column]) + noise[:, column]
        return links.at[:, column].set(jnp.where(jnp.arange(len(links)) > column, drawn, 0))

    return jnp.asarray(jax.lax.fori_loop(0, len(links), draw_column, links))


def _draw_scales(
    key: Array,
    priors: PriorArrays,
    population: PopulationState,
    scatter: Array,
    customer_count: Array,
) -> tuple[PopulationState, Array]:
    """Rescale each standardised parameter, with its scale and links adjusted to preserve θ.

    Only that parameter's innovations change, so the proposal is a normal approximation to their
    likelihood. It is taken in the cube root of the variance (Wilson and Hilferty), where both tails
    are light, so that a chain which starts in a tail can leave it.
    """
    size = len(scatter)
    squares = ((population.innovation_matrix @ scatter) * population.innovation_matrix).sum(axis=1)
    noise = moves.NewtonNoise.from_key(key, (size,), 1)
    mode = jnp.cbrt(customer_count / squares)
    sd = mode * jnp.sqrt(2 / (9 * customer_count))
    root = 1 + noise.drift_scale * (mode - 1) + noise.noise_scale * sd * noise.normal[:, 0]
    likelihood = (1.5 * customer_count - 1) * jnp.log(root) - squares * (root**3 - 1) / 2
    margin = likelihood + ((root - mode) ** 2 - (1 - mode) ** 2) / (2 * sd**2) - noise.threshold

    def rescale_column(links: Array, drawn: Any) -> tuple[Array, Array]:
        index, factor, scale, margin = drawn
        row, column = links[index], links[:, index]
        log_ratio = compute_link_log_prior(priors, jnp.append(row * factor, column / factor))
        log_ratio -= compute_link_log_prior(priors, jnp.append(row, column))
        log_ratio += scale**2 * (1 - factor**-2) / 2
        log_ratio += (2 * index - size) * jnp.log(factor)
        factor = jnp.where(log_ratio + margin > 0, factor, 1)
        return links.at[index].set(row * factor).at[:, index].set(column / factor), factor

    drawn = (jnp.arange(size), root**1.5, population.scale / priors.heterogeneity, margin)
    links, factor = jax.lax.scan(rescale_column, population.links, drawn)
    return population._replace(scale=population.scale / factor, links=links), factor


def compute_link_log_prior(priors: PriorArrays, links: Array) -> Array:
    """The Cauchy log prior of `links`, up to a constant."""
    return -jnp.log1p((links / priors.link_scale) ** 2).sum()
