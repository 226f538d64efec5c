"""The search for medoids: FasterPAM (Schubert and Rousseeuw), with weights, in bounded memory.

One pass evaluates the removal of every medoid for a block of candidates, so the inner loop
vectorizes.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic
from numpy.typing import NDArray

from visitant.clustering.distance.distinct_rows import WeightedPoints, sample_by_priority
from visitant.clustering.distance.metric_space import Distances, Indices
from visitant.numerics.arrays import Floats
from visitant.numerics.jit import jit_kernel

MAX_DISTINCT = 3_000
POOL_SIZE = 100_000  # the rows on which a sample's medoids are refined
CANDIDATE_COUNT = 256
CENTRALITY_SAMPLE_SIZE = 500  # the members of a cluster against which its candidates are ranked
MAX_ITERATIONS = 5
BLOCK_SIZE = 128
PREFETCH_ROWS = 12

type _Assignment = tuple[NDArray[np.int32], Distances, Distances]  # see `_assign_rows`


def find_medoids(
    rows: WeightedPoints, k: int, start_count: int, max_distinct: int, rng: np.random.Generator
) -> Indices:
    """Search all rows, or above `max_distinct` a sample, whose medoids are then refined."""
    pool, pool_indices = rows.sample_points(max(POOL_SIZE, max_distinct), rng)
    sample, sample_indices = pool.sample_points(max(max_distinct, k), rng)
    distances = sample.compute_distance_matrix()
    medoids = sample_indices[search_medoids(distances, sample.weights, k, start_count, rng)[0]]
    for _ in range(MAX_ITERATIONS if len(sample) < len(pool) else 0):
        previous, medoids = medoids, _refine_medoids(pool, medoids, rng)
        if (previous == medoids).all():
            break
    return pool_indices[medoids]


def _refine_medoids(pool: WeightedPoints, medoids: Indices, rng: np.random.Generator) -> Indices:
    """Swap among each cluster's most central members, with the cost evaluated on all of `pool`."""
    space, points, candidates = pool.space, pool.points, medoids
    labels, _ = space.find_nearest(points, points[medoids])
    for cluster in np.unique(labels):
        members = np.flatnonzero(labels == cluster)
        sample, weights = sample_by_priority(pool.weights[members], CENTRALITY_SAMPLE_SIZE, rng)
        chunks = space.iterate_distances(points[members], points[members[sample]])
        costs = np.concatenate([distances @ weights.astype(np.float32) for _, distances in chunks])
        most_central = np.argsort(costs)[: max(1, CANDIDATE_COUNT // len(medoids))]
        candidates = np.union1d(candidates, members[most_central])
    selected = np.searchsorted(candidates, medoids)
    distances = space.compute_distances(points, points[candidates])
    swap_medoids(distances, pool.weights / pool.weights.sum(), selected)
    return candidates[selected]


def search_medoids(
    distances: Distances,
    weights: Floats,
    k: int,
    start_count: int,
    rng: np.random.Generator,
    initial: Indices | None = None,
) -> tuple[Indices, float]:
    """The best of `start_count` local optima, and its weighted mean distance.

    The first start extends `initial`. Later starts alternate between new medoids and the best
    solution with two medoids redrawn, which escapes most single-swap optima.
    """
    share = weights / weights.sum()
    best, best_cost = np.empty(0, np.intp) if initial is None else initial, np.inf
    for start in range(start_count):
        fixed = best if start == 0 else rng.permutation(best)[2 : 0 if start % 2 else k]
        medoids = _seed_medoids(distances, share, fixed, rng.random(k))
        if (cost := swap_medoids(distances, share, medoids)) < best_cost:
            best, best_cost = medoids, cost
        if k == 1 or best_cost == 0:
            break
    return best, best_cost


def search_each_k(
    distances: Distances,
    weights: Floats,
    ks: Iterable[int],
    start_count: int,
    rng: np.random.Generator,
) -> Iterator[tuple[Indices, float]]:
    """Yield the labels and cost for each of the ascending `ks`, with warm starts."""
    medoids = None
    for k in ks:
        medoids, cost = search_medoids(distances, weights, k, start_count, rng, medoids)
        labels = distances[medoids].argmin(axis=0)
        labels[medoids] = np.arange(k)  # Missing values can put two medoids at distance 0.
        yield labels, cost


@jit_kernel()
def _seed_medoids(distances: Distances, share: Floats, fixed: Indices, uniforms: Floats) -> Indices:
    """Extend `fixed` as in k-means++: draw each medoid in proportion to its current cost."""
    row_count, k = len(share), len(uniforms)
    medoids, nearest, is_eligible = np.empty(k, np.intp), np.ones(row_count), np.ones(row_count)
    for cluster in range(k):
        if cluster < len(fixed):
            medoids[cluster] = fixed[cluster]
        else:
            total = 0.0
            for row in range(row_count):
                total += is_eligible[row] * (share[row] * nearest[row] + 1e-200)
            remaining = total * uniforms[cluster]
            for row in range(row_count):
                if is_eligible[row]:
                    medoids[cluster] = row
                    remaining -= share[row] * nearest[row] + 1e-200
                    if remaining < 0:
                        break
        is_eligible[medoids[cluster]] = 0
        for row in range(row_count):
            distance = distances[medoids[cluster], row]
            if cluster == 0 or distance < nearest[row]:
                nearest[row] = distance
    return medoids


@jit_kernel()
def swap_medoids(distances: Distances, share: Floats, medoids: Indices) -> float:
    """Improve `medoids`, columns of a rows × candidates matrix, in place; return the cost."""
    (row_count, candidate_count), k = distances.shape, len(medoids)
    to_medoid, is_medoid = np.empty((k, row_count), np.float32), np.zeros(candidate_count, np.bool_)
    for cluster in range(k):
        is_medoid[medoids[cluster]] = True
        for row in range(row_count):
            to_medoid[cluster, row] = distances[row, medoids[cluster]]
    first, second = np.empty(row_count, np.float32), np.empty(row_count, np.float32)
    label = np.empty(row_count, np.int32)
    cost = _assign_rows(to_medoid, share, (label, first, second))
    gain, loss = np.empty(BLOCK_SIZE, np.float32), np.empty((k, BLOCK_SIZE), np.float32)
    block, unchanged_count, block_count = 0, 0, (candidate_count + BLOCK_SIZE - 1) // BLOCK_SIZE
    while unchanged_count < block_count:
        start = block * BLOCK_SIZE
        block, unchanged_count = (block + 1) % block_count, unchanged_count + 1
        _evaluate_swaps(distances, start, share, (label, first, second), gain, loss)
        change, removed, added = 0.0, -1, -1
        for cluster in range(k):
            for offset in range(min(BLOCK_SIZE, candidate_count - start)):
                if loss[cluster, offset] - gain[offset] < change and not is_medoid[start + offset]:
                    change = loss[cluster, offset] - gain[offset]
                    removed, added = cluster, start + offset
        if removed < 0:
            continue
        # `change` has single precision. The exact cost decides, so the search cannot cycle.
        new_cost = 0.0
        for row in range(row_count):
            remaining = second[row] if label[row] == removed else first[row]
            new_cost += share[row] * min(remaining, distances[row, added])
        if new_cost < cost * (1 - 1e-12):
            is_medoid[medoids[removed]], is_medoid[added] = False, True
            medoids[removed], unchanged_count = added, 0
            for row in range(row_count):
                to_medoid[removed, row] = distances[row, added]
            cost = _assign_rows(to_medoid, share, (label, first, second))
    return cost


@jit_kernel()
def _assign_rows(to_medoid: Distances, share: Floats, out: _Assignment) -> float:
    """Write each row's nearest medoid and its two smallest distances; return the cost."""
    label, first, second = out
    for row in range(len(share)):
        label[row], first[row], second[row] = 0, to_medoid[0, row], np.inf
    for cluster in range(1, len(to_medoid)):
        for row in range(len(share)):
            distance, nearest = to_medoid[cluster, row], first[row]
            label[row] = cluster if distance < nearest else label[row]
            second[row] = min(second[row], max(distance, nearest))
            first[row] = min(distance, nearest)
    cost = 0.0
    for row in range(len(share)):
        cost += share[row] * first[row]
    return cost


@jit_kernel(fastmath={"nnan", "nsz", "contract"})
def _evaluate_swaps(
    distances: Distances,
    start: int,
    share: Floats,
    assignment: _Assignment,
    gain: Distances,
    loss: Distances,
) -> None:
    """The `gain` from adding each candidate, and the `loss` from then removing each medoid."""
    (label, first, second), width = assignment, min(BLOCK_SIZE, distances.shape[1] - start)
    gain.fill(0)
    loss.fill(0)
    for row in range(len(share)):
        weight, nearest, next_nearest = np.float32(share[row]), first[row], second[row]
        cluster, row_offset = np.uint64(label[row]), (row + PREFETCH_ROWS) * distances.strides[0]
        address = np.intp(distances.ctypes.data) + row_offset + 4 * start
        for byte in range(0, 4 * BLOCK_SIZE + 1, 64):
            _prefetch_address(address + byte)  # type: ignore[call-arg]
        # Signed indices, or slices, would cost more than the arithmetic.
        for offset in range(np.uint64(width)):
            distance = distances[row, np.uint64(start) + offset]
            minimum = min(distance, nearest)
            gain[offset] += weight * (nearest - minimum)
            loss[cluster, offset] += weight * (min(distance, next_nearest) - minimum)


@intrinsic
def _prefetch_address(typing_context: Any, address: Any) -> Any:
    """Prefetch a cache line, as the CPU does not for strided reads. Any address is safe."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer, flag = ir.IntType(8).as_pointer(), ir.IntType(32)
        function_type = ir.FunctionType(ir.VoidType(), [pointer, flag, flag, flag])
        prefetch = builder.module.declare_intrinsic("llvm.prefetch.p0", fnty=function_type)
        read, locality, data_cache = flag(0), flag(3), flag(1)
        target = builder.inttoptr(arguments[0], pointer)
        builder.call(prefetch, [target, read, locality, data_cache])
        return context.get_dummy_value()

    return numba.void(numba.intp), generate_code
