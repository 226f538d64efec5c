"""JAX random keys on the SplitMix64 generator (Steele, Lea and Flood).

A sweep has about seventy call sites that draw random numbers. JAX's own generators emit hundreds of
operations at each, which doubles the compilation time.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.random import define_prng_impl

from visitant.numerics.precision import add_barrier

_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)
# Splitting, folding and drawing use disjoint counter ranges of a key's stream.
_SPLIT, _FOLD = np.uint64(1 << 62), np.uint64(1 << 63)


def wrap_key(words: Array) -> Array:
    """Two 32-bit words as a key for `jax.random`; requires `enable_full_precision`."""
    return jax.random.wrap_key_data(words, impl=SPLITMIX)


def _mix_bits(word: Array) -> Array:
    word = (word ^ (word >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    word = (word ^ (word >> 27)) * np.uint64(0x94D049BB133111EB)
    return word ^ (word >> 31)


def _generate_words(key: Array, counter: Array) -> Array:
    state = jax.lax.bitcast_convert_type(key, jnp.uint64)
    return _mix_bits(state + (counter + 1) * _GOLDEN_RATIO)


def _build_counters(shape: tuple[int, ...]) -> Array:
    return jax.lax.iota(jnp.uint64, math.prod(shape)).reshape(shape)


def _split_words(words: Array) -> Array:
    # The barrier stops XLA from recomputing a key inside every operation that uses it.
    return add_barrier(jax.lax.bitcast_convert_type(words, jnp.uint32))


SPLITMIX = define_prng_impl(
    key_shape=(2,),
    seed=lambda seed: _split_words(_mix_bits(jnp.asarray(seed).astype(jnp.uint64))),
    split=lambda key, shape: _split_words(_generate_words(key, _SPLIT + _build_counters(shape))),
    fold_in=lambda key, data: _split_words(
        _generate_words(key, _FOLD + jnp.asarray(data, jnp.uint64))
    ),
    random_bits=lambda key, width, shape: (
        _generate_words(key, _build_counters(shape)) >> (64 - width)
    ).astype(f"uint{width}"),
    name="splitmix64",
    tag="smx",
)
