"""Measurement of CPU time and peak memory, in this process or a subprocess."""

import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any


def run_in_subprocess[T](function: Callable[..., T], *arguments: Any) -> T:
    """Call `function` in a new process, so that its imports and peak memory are isolated."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def get_peak_memory() -> int:
    """This process's peak resident memory in bytes, on Linux."""
    # ru_maxrss would start at the parent's peak.
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024


def measure_cpu_time[T](
    function: Callable[..., T], *arguments: Any, repeats: int = 1, **options: Any
) -> tuple[T, float]:
    """The result, and the least CPU seconds that it took."""
    seconds = []
    for _ in range(repeats):
        start = time.process_time()
        result = function(*arguments, **options)
        seconds.append(time.process_time() - start)
    return result, min(seconds)
