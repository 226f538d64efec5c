"""Numba kernels, with and without a writable cache directory."""

import os
import subprocess
import sys

import pytest

KERNELS = """
import pickle, sys
from visitant.numerics.jit import jit_kernel

@jit_kernel(inline="always")
def double(value):
    return 2 * value

@jit_kernel()
def increment(value):
    return value + 1

@jit_kernel(fastmath=True)
def combine(value):
    return double(value) + increment(value)

assert "numba" not in sys.modules
assert pickle.loads(pickle.dumps(combine)) is combine
print(combine(3), sum(combine.dispatcher.stats.cache_hits.values()))
"""


@pytest.mark.parametrize(("is_writable", "expected_hit_count"), [(True, "1"), (False, "0")])
def test_a_kernel_is_cached_only_where_a_directory_is_writable(
    tmp_path, is_writable, expected_hit_count
):
    (tmp_path / "kernels.py").write_text(KERNELS)
    # A regular file at a cache path blocks it, whatever the user's privileges.
    (tmp_path / "home").touch()
    if not is_writable:
        (tmp_path / "__pycache__").touch()
    environment = os.environ | dict.fromkeys(["HOME", "XDG_CACHE_HOME"], str(tmp_path / "home"))
    environment.pop("NUMBA_CACHE_DIR", None)
    command = [sys.executable, str(tmp_path / "kernels.py")]
    outputs = [subprocess.check_output(command, env=environment, text=True) for _ in range(2)]
    assert [output.split() for output in outputs] == [["10", "0"], ["10", expected_hit_count]]
