"""Newton's method with a backtracking line search, and algebra on information matrices.

The caller defines the state, the step and the acceptance test, so one loop serves exact Newton,
Fisher scoring and Gauss-Newton, with or without bounds or a trust region.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from visitant.numerics.arrays import Flags, Floats

MIN_RELATIVE_PIVOT = 1e-11


def run_newton[State](
    state: State,
    compute_step: Callable[[State], Floats | None],
    try_step: Callable[[State, Floats], State | None],
    *,
    max_iterations: int,
    max_halvings: int = 30,
) -> tuple[State, bool]:
    """Iterate from `state`; return the last accepted state and whether it converged.

    Parameters
    ----------
    state
        The initial parameters, with any values that the callbacks cache.
    compute_step
        Returns the full step from a state, or None if that state has converged.
    try_step
        Returns the state after a step, or None to reject the step, which is then halved.
    max_iterations, max_halvings
        Reaching either limit ends the iteration without convergence.
    """
    for _ in range(max_iterations):
        if (step := compute_step(state)) is None:
            return state, True
        if (accepted := run_line_search(partial(try_step, state), step, max_halvings)) is None:
            break
        state = accepted
    return state, False


def run_line_search[State](
    try_step: Callable[[Floats], State | None], step: Floats, max_halvings: int
) -> State | None:
    """The first result of `try_step` on `step`, `step` / 2, … that is not None, if any."""
    trials = (try_step(step / 2**halving_count) for halving_count in range(max_halvings))
    return next((trial for trial in trials if trial is not None), None)


def find_independent_columns(information: Floats, scale: Floats) -> Flags:
    """Mark the columns whose Cholesky pivot exceeds `MIN_RELATIVE_PIVOT` × their `scale`."""
    residual, is_independent = information.copy(), np.zeros(len(information), bool)
    for column in range(len(residual)):
        if (pivot := residual[column, column]) > MIN_RELATIVE_PIVOT * scale[column]:
            is_independent[column] = True
            residual -= np.outer(residual[column], residual[column] / pivot)
    return is_independent


def invert_information(information: Floats) -> Floats:
    """A pseudo-inverse that is invariant to the parameters' units."""
    scale = np.sqrt(np.abs(information.diagonal()).clip(min=1e-300))
    scales = np.outer(scale, scale)
    inverse: Floats = np.linalg.pinv(information / scales, hermitian=True) / scales
    return inverse
