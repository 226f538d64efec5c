"""The assignment kernel: score each anonymous visit's candidate owners, and draw one.

p(owner = k) ∝ λ_k(t) δ_k p(y* | k). Utilities drawn under one owner favour that owner far more than
the 0/1 activities do, so each candidate is scored on utilities transported to their mean.

Candidates run along the first axis. Every function takes JAX or NumPy arrays: the PyMC step uses
NumPy, since JAX hangs in a forked process.
"""

from functools import reduce
from typing import Any

import jax
import numpy as np

from visitant.data.visits.schedule import ABSENT
from visitant.numerics.precision import add_barrier, gather_rows

# log(1 + x) / x on [0, 1], highest power first: float32 accuracy at twice the speed of log.
_CHEBYSHEV = np.polynomial.Chebyshev.interpolate(lambda x: np.log1p(x) / x, 7, [0, 1])
_LOG1P_OVER_X = _CHEBYSHEV.convert(kind=np.polynomial.Polynomial).coef[::-1].tolist()


def compute_basket_log_likelihood(
    residual: Any, sign: Any, cell: Any, cell_utility: Any, whitener: Any, offset: Any = 0
) -> Any:
    """Candidates × visits, given each candidate's `cell`; the first is the current owner's.

    `residual`, `sign` and `offset` are visits × activities. `sign` is ±1 for 0/1 activities and
    else 0, and `offset` is a part of the mean utility that does not depend on the owner.
    """
    xp = residual.__array_namespace__()
    invariant = _compute_invariant(residual, sign, gather_rows(cell_utility, cell[0]) + offset)

    # XLA's CPU backend multiplies twice as fast into a multiple of 16 columns.
    whitening = xp.pad(whitener.T, ((0, 0), (0, -len(whitener) % 16)))

    def score_cells(cell: Any) -> Any:
        moved = _compute_residual(invariant, sign, gather_rows(cell_utility, cell) + offset)
        whitened = add_barrier(moved @ whitening)
        # The log Jacobian is -sign × residual, up to a constant for the visit.
        signed = add_barrier(sign.ravel() * moved.ravel()).reshape(sign.shape)
        return -(signed @ xp.ones(len(whitener), signed.dtype)) - xp.vecdot(whitened, whitened) / 2

    weights = np.stack([*map(score_cells, cell)]) if xp is np else jax.lax.map(score_cells, cell)
    return xp.where(cell == ABSENT, -np.inf, weights)


def transport_residual(residual: Any, sign: Any, old_mean: Any, new_mean: Any) -> Any:
    """The residuals after the utilities are transported from `old_mean` to `new_mean`."""
    return _compute_residual(_compute_invariant(residual, sign, old_mean), sign, new_mean)


def draw_categorical(uniform: Any, log_weight: Any) -> tuple[Any, Any]:
    """Draw a candidate for each visit; also returns all candidates' probabilities.

    Rounding error is assigned to the first candidate, the current owner.
    """
    xp = log_weight.__array_namespace__()
    weight = compute_relative_weight(log_weight)
    probability = weight / add_barrier(reduce(xp.add, weight))[None]
    chosen = xp.zeros(uniform.shape, np.int32)
    for candidate in range(1, len(probability)):
        chosen = xp.where((uniform >= 0) & (uniform < probability[candidate]), candidate, chosen)
        uniform = uniform - probability[candidate]
    return chosen, probability


def compute_relative_weight(log_weight: Any) -> Any:
    """exp(`log_weight`), scaled so that each visit's maximum is 1."""
    xp = log_weight.__array_namespace__()
    maximum = add_barrier(reduce(xp.maximum, add_barrier(log_weight)))
    return add_barrier(xp.exp(log_weight - maximum[None]))


def select_chosen(values: Any, chosen: Any) -> Any:
    """Each visit's value for its chosen candidate."""
    visits = chosen.__array_namespace__().arange(len(chosen))
    return gather_rows(values.ravel(), chosen * len(chosen) + visits)


def _compute_invariant(residual: Any, sign: Any, mean: Any) -> Any:
    """The coordinate of the utilities that is invariant under a change of owner.

    A 0/1 activity's utility moves with its mean in softplus coordinates, which preserves its sign
    and approximately its quantile. Any other activity's utility is unchanged.
    """
    xp = residual.__array_namespace__()
    residual, sign, mean = (add_barrier(array).ravel() for array in (residual, sign, mean))
    size = xp.maximum(sign * (residual + mean), 1e-6)
    coordinate = size + xp.log(-xp.expm1(-size))
    return add_barrier(xp.where(sign == 0, residual + mean, coordinate - sign * mean))


def _compute_residual(invariant: Any, sign: Any, mean: Any) -> Any:
    xp = invariant.__array_namespace__()
    flat_sign, flat_mean = sign.ravel(), add_barrier(mean).ravel()
    coordinate = invariant + flat_sign * flat_mean
    tail = xp.exp(-xp.abs(coordinate))
    log1p = tail * reduce(lambda value, term: value * tail + term, _LOG1P_OVER_X)
    size = (coordinate + xp.abs(coordinate)) / 2 + log1p
    utility = xp.where(flat_sign == 0, invariant, flat_sign * size)
    return add_barrier(utility - flat_mean).reshape(sign.shape)
