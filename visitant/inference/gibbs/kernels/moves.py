"""General Markov moves, each a pure function of a key and a position."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve_triangular

from visitant.numerics.precision import add_barrier

TARGET_ACCEPTANCE = 0.8
WALK_STEPS = 4
# The fraction by which a move passes the conditional mean (Adler's overrelaxation). Conditionals
# here are much narrower than the posterior, and this suppresses random-walk behaviour.
OVERRELAXATION = 0.7


class Expansion(NamedTuple):
    """The second-order expansion of a concave log density, with auxiliary outputs in `extra`."""

    value: Array
    gradient: Array
    precision: Array
    extra: Any = None


def select_tree(condition: Array, chosen: Any, otherwise: Any) -> Any:
    """`jnp.where` over two pytrees."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, otherwise)


def draw_acceptance(key: Array, log_ratio: Array) -> Array:
    """The Metropolis decision; a NaN `log_ratio` is a rejection."""
    return -jax.random.exponential(key, log_ratio.shape, log_ratio.dtype) < log_ratio


class NewtonNoise(NamedTuple):
    """The randomness of Newton moves, drawn at once since keys are slow inside loops."""

    normal: Array
    drift_scale: Array
    threshold: Array

    @classmethod
    def from_key(cls, key: Array, batch: tuple[int, ...], size: int) -> "NewtonNoise":
        """Noise for a batch of moves in `size` dimensions."""
        normal_key, uniform_key = jax.random.split(key)
        uniform, threshold = jax.random.uniform(uniform_key, (2, *batch))
        # One move in ten is shortened, so that a chain can leave a poorly approximated tail.
        drift_scale = (1 + OVERRELAXATION) * jnp.minimum(10 * uniform + 0.01, 1) ** 2
        return cls(jax.random.normal(normal_key, (*batch, size)), drift_scale, jnp.log(threshold))

    @property
    def noise_scale(self) -> Array:
        """The noise scale with which `drift_scale` leaves a normal distribution invariant."""
        return jnp.sqrt(self.drift_scale * (2 - self.drift_scale))


def run_newton_move(
    noise: NewtonNoise, expand_density: Callable[[Array], Expansion], is_greedy: Array
) -> tuple[Array, Any]:
    """Metropolis-Hastings from the origin, proposing from the local normal approximation.

    Returns the step taken and the `extra` at its end. If `is_greedy`, as in early warm-up, any step
    that increases the density is accepted.
    """
    drift_scale = jnp.where(is_greedy, jnp.minimum(noise.drift_scale, 1), noise.drift_scale)
    noise = noise._replace(drift_scale=drift_scale)
    noise_scale = noise.noise_scale

    def approximate_normal(expansion: Expansion) -> tuple[Array, Array, Array]:
        cholesky_factor = jnp.linalg.cholesky(expansion.precision, symmetrize_input=False)
        drift = noise.drift_scale * solve_triangular(
            cholesky_factor, expansion.gradient, lower=True
        )
        return cholesky_factor, drift, jnp.log(jnp.diagonal(cholesky_factor)).sum()

    current = expand_density(jnp.zeros_like(noise.normal))
    cholesky_factor, drift, log_det = approximate_normal(current)
    step = solve_triangular(
        cholesky_factor, drift + noise_scale * noise.normal, lower=True, trans=1
    )
    proposed = expand_density(step)
    proposed_root, proposed_drift, proposed_log_det = approximate_normal(proposed)
    reverse_noise = (step @ proposed_root + proposed_drift) / noise_scale
    increase = proposed.value - current.value
    noise_term = (noise.normal**2 - reverse_noise**2).sum() / 2
    log_ratio = increase + proposed_log_det - log_det + noise_term
    accepted = (noise.threshold < log_ratio) | (is_greedy & (increase > 0))
    return jnp.where(accepted, step, 0), select_tree(accepted, proposed.extra, current.extra)


class Trajectory(NamedTuple):
    """The outcome of a Hamiltonian move."""

    position: Any
    gradient: Any  # at the start, for tuning
    acceptance: Array


def run_hamiltonian_move(
    key: Array,
    log_density: Callable[[Any], Array],
    position: Any,
    mass: Any,
    step: Array,
    step_count: int,
) -> Trajectory:
    """Hamiltonian Monte Carlo on a pytree. A mass is diagonal, or a matrix for a vector leaf."""
    momentum_key, jitter_key, accept_key = jax.random.split(key, 3)
    # Occasional short steps handle regions of higher curvature than the tuning saw.
    step = step * jnp.minimum(0.1 + 3 * jax.random.uniform(jitter_key), 1)

    def compute_inverse_root(leaf: Array, leaf_mass: Array) -> Array:
        if leaf_mass.ndim > leaf.ndim:
            return jnp.asarray(jnp.linalg.inv(jnp.linalg.cholesky(leaf_mass)).T)
        return jax.lax.rsqrt(leaf_mass).astype(leaf.dtype)

    roots = jax.tree.map(compute_inverse_root, position, mass)

    def advance_tree(target: Any, direction: Any, amount: Array, transpose: bool) -> Any:
        def advance_leaf(leaf: Array, change: Array, cholesky_factor: Array) -> Array:
            if cholesky_factor.ndim > leaf.ndim:
                return leaf + amount * (
                    change @ cholesky_factor if transpose else cholesky_factor @ change
                )
            return leaf + amount.astype(leaf.dtype) * cholesky_factor * change

        return jax.tree.map(advance_leaf, target, direction, roots)

    def compute_kinetic_energy(momentum: Any) -> Any:
        return sum((leaf**2).sum(dtype=jnp.float64) for leaf in jax.tree.leaves(momentum)) / 2

    leaves, tree = jax.tree.flatten(position)
    keys = jax.random.split(momentum_key, len(leaves))
    normals = [jax.random.normal(k, x.shape, x.dtype) for k, x in zip(keys, leaves, strict=True)]
    first_momentum = jax.tree.unflatten(tree, normals)

    # The first pass only evaluates the start, so that the density is compiled once.
    def run_leapfrog_step(index: Array, carry: Any) -> Any:
        point, momentum, _, start = carry
        point = advance_tree(point, momentum, step * (index > 0), transpose=False)
        value, gradient = jax.value_and_grad(log_density)(point)
        momentum_step = jnp.where((index == 0) | (index == step_count), step / 2, step)
        momentum = advance_tree(momentum, gradient, momentum_step, transpose=True)
        return point, momentum, value, select_tree(index == 0, (value, gradient), start)

    zero = jnp.zeros(())
    end, momentum, value, (first_value, gradient) = jax.lax.fori_loop(
        0, step_count + 1, run_leapfrog_step, (position, first_momentum, zero, (zero, position))
    )
    first_energy, energy = map(compute_kinetic_energy, (first_momentum, momentum))
    log_ratio = value - first_value + first_energy - energy
    acceptance = jnp.nan_to_num(jnp.exp(jnp.minimum(log_ratio, 0)))
    is_accepted = draw_acceptance(accept_key, log_ratio)
    return Trajectory(select_tree(is_accepted, end, position), gradient, acceptance)


def adapt_step_size(step: Array, acceptance: Array, gain: Array) -> Array:
    """Adapt `step` towards `TARGET_ACCEPTANCE` by stochastic approximation."""
    return jnp.minimum(step * jnp.exp(3 * gain * (acceptance - TARGET_ACCEPTANCE)), 1.0)


def update_running_mean(mean: Any, value: Any, gain: Array) -> Any:
    """Move an exponentially weighted mean towards a new value."""
    return jax.tree.map(lambda old, new: old + gain * (jnp.nan_to_num(new) - old), mean, value)


def run_random_walk(key: Array, log_density: Callable[[Array], Array], position: Array) -> Array:
    """Metropolis steps on a scalar, with random scales from 0.03 to 2 instead of tuning."""
    length_key, normal_key, accept_key = jax.random.split(key, 3)
    length = 2 * jnp.exp(-4.2 * jax.random.uniform(length_key, (WALK_STEPS + 1,)))
    jumps = (length * jax.random.normal(normal_key, (WALK_STEPS + 1,))).at[0].set(0)

    def run_step(carry: Any, noise: Any) -> Any:
        (point, value), (jump, threshold) = carry, noise
        trial = log_density(point + jump)
        return select_tree(trial + threshold > value, (point + jump, trial), carry), None

    threshold = jax.random.exponential(accept_key, (WALK_STEPS + 1,))
    return jax.lax.scan(run_step, (position, jnp.array(-jnp.inf)), (jumps, threshold))[0][0]


def diagonalise_pair(base: Array, other: Array) -> tuple[Array, Array]:
    """Axes V and values d with V' base V = I and V' other V = diag(d)."""
    whiten = jnp.linalg.inv(jnp.linalg.cholesky(base))
    values, vectors = jnp.linalg.eigh(whiten @ other @ whiten.T)
    return whiten.T @ vectors, jnp.maximum(values, 0)


def draw_normal_step(key: Array, gradient: Array, precision: Array) -> Array:
    """An overrelaxed Gibbs step for independent normals, from their gradient and precision."""
    noise: Array = add_barrier(jax.random.normal(key, gradient.shape, jnp.float32))
    spread: float = (1 - OVERRELAXATION**2) ** 0.5
    drift: Array = (1 + OVERRELAXATION) * gradient / precision
    return add_barrier(drift + spread * noise * jax.lax.rsqrt(precision))
