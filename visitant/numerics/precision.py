"""Arrays along visits or customers are 32-bit; population arrays and all sums are 64-bit."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray


@contextmanager
def enable_full_precision() -> Iterator[None]:
    """Allow 64-bit arrays and forbid reduced-precision products, in this thread alone."""
    with jax.enable_x64(True), jax.default_matmul_precision("highest"):
        yield


def to_float32(array: Array) -> Array:
    """Cast `array` to float32."""
    return array.astype(jnp.float32)


def to_float64(array: Array) -> Array:
    """Cast `array` to float64."""
    return array.astype(jnp.float64)


def sum_float64(array: Array) -> Array:
    """The sum of all elements, accumulated in 64 bits."""
    return array.sum(dtype=jnp.float64)


def add_barrier[Tree](arrays: Tree) -> Tree:
    """Force `arrays` to be computed here, with an optimisation barrier.

    XLA's CPU backend otherwise fuses arithmetic into the gathers, stacks and updates that use it,
    where it is repeated and no longer vectorised.
    """
    is_numpy = isinstance(arrays, np.ndarray)
    return arrays if is_numpy else cast(Tree, jax.lax.optimization_barrier(arrays))


def gather_rows[Values: (Array, NDArray[Any])](array: Values, index: Any) -> Values:
    """``array[index]`` behind optimisation barriers; indices out of range are clipped."""
    rows: Values = add_barrier(array).take(index, axis=0, mode="clip")
    return add_barrier(rows)
