import jax
import numpy as np
from scipy import stats

from visitant.inference.gibbs.random_keys import wrap_key
from visitant.numerics.precision import enable_full_precision


def test_the_stream_is_splitmix64():
    # The generator's first outputs from state 0.
    with enable_full_precision():
        words = jax.random.bits(wrap_key(np.uint32([0, 0])), (3,), np.uint64)
    assert words.tolist() == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]


def test_split_keys_give_independent_normals():
    with enable_full_precision():
        draws = np.array(
            [
                jax.random.normal(key, (20_000,))
                for key in jax.random.split(wrap_key(np.uint32([1, 0])), 8)
            ]
        )
    assert stats.kstest(draws.ravel(), "norm").pvalue > 0.001
    assert np.abs(np.corrcoef(draws) - np.eye(8)).max() < 4.2 / np.sqrt(20_000)
