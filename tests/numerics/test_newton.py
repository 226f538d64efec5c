import numpy as np
import pytest

from visitant.numerics.newton import run_newton


def compute_objective(x):
    """A concave function on which full Newton steps diverge from any |x| > 1."""
    return -np.sqrt(1 + x @ x)


def compute_step(x):
    return None if abs(x[0]) < 1e-6 else -x * (1 + x @ x)


def try_step(x, step):
    return x + step if compute_objective(x + step) > compute_objective(x) else None


def test_line_search_converges_where_full_steps_diverge():
    x, converged = run_newton(np.array([3.0]), compute_step, try_step, max_iterations=20)
    assert converged and abs(x[0]) < 1e-6


@pytest.mark.parametrize(("max_iterations", "max_halvings", "expected"), [(1, 4, -0.75), (9, 3, 3)])
def test_a_limit_returns_the_last_accepted_state(max_iterations, max_halvings, expected):
    # The full step from 3 is -30, and the first accepted one is -30 / 8.
    limits = {"max_iterations": max_iterations, "max_halvings": max_halvings}
    x, converged = run_newton(np.array([3.0]), compute_step, try_step, **limits)
    assert not converged and x[0] == expected
