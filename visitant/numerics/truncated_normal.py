"""The interval-censored standard normal in JAX: likelihood, derivatives and quantiles."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import ndtri

_LOG_ROOT_TWO_PI = 0.9189385332046727


class TruncatedNormal(NamedTuple):
    """A standard normal, mirrored by `sign` to put its interval in the accurate lower tail."""

    sign: Array
    lower_tail: Any  # probability under the interval
    interval_mass: Array
    log_likelihood: Array
    mean: Array  # also the slope of the log likelihood in the normal's centre
    curvature: Array  # minus its second derivative

    def compute_quantile(self, uniform: Array) -> Array:
        """Turn uniform draws into draws from the interval."""
        return self.sign * ndtri(self.lower_tail + uniform * self.interval_mass)


def truncate_one_sided(centre: Array, positive: Array) -> TruncatedNormal:
    """The noise of a 0/1 activity whose utility has this centre and unit variance."""
    sign = jnp.where(positive, -1, 1).astype(centre.dtype)
    # Ten standard deviations keep 32-bit probabilities clear of zero.
    limit = jnp.maximum(-sign * centre, -10)
    interval_mass = _compute_normal_cdf(limit)
    hazard = _compute_normal_density(limit) / interval_mass
    mean, curvature = -sign * hazard, hazard * (hazard + limit)
    return TruncatedNormal(sign, 0, interval_mass, jnp.log(interval_mass), mean, curvature)


def truncate_two_sided(lower: Array, upper: Array) -> TruncatedNormal:
    """Any interval of a standard normal, in 64 bits; a point has its density as likelihood."""
    lower, upper = lower.astype(jnp.float64), upper.astype(jnp.float64)
    is_point = lower == upper
    sign = jnp.where(lower + upper > 0, -1.0, 1.0)
    point = jnp.minimum(sign * lower, sign * upper)
    high = jnp.maximum(sign * lower, sign * upper).clip(-35, 35)
    low = point.clip(-36, None)
    lower_tail = _compute_normal_cdf(jnp.where(is_point, high, low))
    interval_mass = _compute_normal_cdf(high) - lower_tail
    mass = jnp.where(is_point, 1, interval_mass)
    low_density, high_density = _compute_normal_density(low), _compute_normal_density(high)
    mean = (low_density - high_density) / mass
    curvature = mean**2 + (high * high_density - low * low_density) / mass
    return TruncatedNormal(
        sign,
        lower_tail,
        interval_mass,
        jnp.where(is_point, -(lower**2) / 2 - _LOG_ROOT_TWO_PI, jnp.log(mass)),
        jnp.where(is_point, lower, sign * mean),
        jnp.where(is_point, 1, curvature.clip(0, 1)),
    )


def draw_open_uniform(key: Array, shape: tuple[int, ...]) -> Array:
    """32-bit uniforms that are never 0 or 1, whose quantiles would be infinite."""
    return jax.random.uniform(key, shape, jnp.float32) + jnp.float32(2**-24)


def _compute_normal_cdf(x: Array) -> Array:
    return jax.lax.erfc(-x * 0.5**0.5) / 2


def _compute_normal_density(x: Array) -> Array:
    return jnp.exp(-x * x / 2 - _LOG_ROOT_TWO_PI)
