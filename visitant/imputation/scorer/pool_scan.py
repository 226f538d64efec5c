"""The kernel of `retrieval`: score each query's pool of customers, and select its candidates.

A pool is one stratum of the short histories, the longest histories, and the customers whom rare
tokens or times match best, in that order. Loops over it are written so that they vectorise.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from visitant.numerics.jit import jit_loop

SAMPLED_COUNT = 16
NEIGHBOUR_COUNT = 192  # visits on each side of the query's time
# Tempers the retrieval score for sampling, so that no weight is large where that score is wrong.
SAMPLING_POWER, MAX_EXPONENT = 0.7, 20.0
BLOCK_SIZE = 64
MAX_EXTRA = 384  # customers who join a pool for their matches
INELIGIBLE = np.float32(-1e30)


class PoolArrays(NamedTuple):
    """The customers with a history, by position."""

    table: NDArray[np.float32]  # terms × positions
    posting_starts: NDArray[np.int64]  # tokens + 1
    posting_position: NDArray[np.int32]
    posting_gain: NDArray[np.float32]
    stratum_starts: NDArray[np.int64]  # strata + 1; the longest histories precede the first
    visit_count: NDArray[np.int64]
    window_start: NDArray[np.int32]
    window_end: NDArray[np.int32]
    timeline_visit: NDArray[np.int64]  # the history's rows in time order
    timeline_position: NDArray[np.int64]  # of their owners


class ScanQueries(NamedTuple):
    """A batch of queries."""

    terms: NDArray[np.float32]  # queries × the table's terms
    token_starts: NDArray[np.int64]
    token: NDArray[np.int32]
    token_weight: NDArray[np.float32]
    timeline_index: NDArray[np.int64]  # of the first visit that is not earlier
    time_weight: float
    starts: NDArray[np.int64]  # queries + 1, into `history_row`
    history_row: NDArray[np.int64]
    owner: NDArray[np.int64]  # the position whose history holds the query, or -1
    owner_score: NDArray[np.float64]  # without the query: from the table, and from the postings
    owner_evidence: NDArray[np.float64]
    spans: NDArray[np.int32]  # queries × (first, last)
    required: NDArray[np.int64]  # a position, or -1
    uniform: NDArray[np.float64]  # queries × 2


class ScanScratch(NamedTuple):
    """Work arrays. `evidence`, `time_score` and `is_left_out` are zero between queries."""

    evidence: NDArray[np.float32]  # by position: the score from postings and times
    time_score: NDArray[np.float32]
    scores: NDArray[np.float32]  # along the pool
    matched: NDArray[np.int64]  # the positions with evidence
    values: NDArray[np.float32]  # their evidence, contiguous
    extra: NDArray[np.int64]  # those of them that end the pool
    is_left_out: NDArray[np.bool_]
    largest: NDArray[np.float32]  # top k + 1
    block_mass: NDArray[np.float64]


class ScanResult(NamedTuple):
    """Queries × candidates."""

    position: NDArray[np.int64]
    log_weight: NDArray[np.float32]
    proximity: NDArray[np.float32]


@jit_loop
def scan_pool(
    pool: PoolArrays, queries: ScanQueries, scratch: ScanScratch, result: ScanResult
) -> None:
    """Fill `result`, whose entries start as padding."""
    evidence, scores, matched, extra = (
        scratch.evidence,
        scratch.scores,
        scratch.matched,
        scratch.extra,
    )
    head, stratum_count, values = (
        pool.stratum_starts[0],
        len(pool.stratum_starts) - 1,
        scratch.values,
    )
    for query in range(len(queries.owner)):
        owner, target = queries.owner[query], queries.required[query]
        match_count = _match_query(pool, queries, query, scratch)
        for entry in range(match_count):
            values[entry] = evidence[np.uint64(matched[entry])]
        # With one stratum every customer is in the pool, and none needs adding.
        cutoff = np.inf if stratum_count == 1 else 0.0
        while cutoff < np.inf:
            total, count = 0.0, 0
            for entry in range(match_count):
                value = values[entry]
                total, count = total + (value if value > cutoff else 0.0), count + (value > cutoff)
            if count <= MAX_EXTRA:
                break
            cutoff = total / count + 1e-6

        stratum = int(queries.uniform[query, 0] * stratum_count)
        if target >= head and evidence[target] <= cutoff:
            stratum = 0
            while pool.stratum_starts[stratum + 1] <= target:
                stratum += 1
        first = pool.stratum_starts[stratum]
        length = pool.stratum_starts[stratum + 1] - first
        _score_range(pool, queries, query, first, scores[:length])
        _score_range(pool, queries, query, np.int64(0), scores[length : length + head])

        # Only the matches that are in the pool are kept.
        extra_count = kept_count = 0
        for entry in range(match_count):
            position, value = matched[entry], values[entry]
            evidence[np.uint64(position)] = 0
            extra[extra_count], matched[kept_count], values[kept_count] = position, position, value
            extra_count += (position >= head) & (value > cutoff)
            kept_count += (
                (position < head)
                | (value > cutoff)
                | (np.uint64(position - first) < np.uint64(length))
            )
        size, target_index = length + head, -1
        _score_positions(pool, queries, query, extra, scores[size : size + extra_count])
        for entry in range(kept_count):
            position, index = matched[entry], -1
            if position < head or first <= position < first + length:
                index = length + position if position < head else position - first
            if position >= head and values[entry] > cutoff:
                if index >= 0:
                    scores[index] = INELIGIBLE
                index, size = size, size + 1
            if index >= 0 and scores[index] > INELIGIBLE:
                if position == owner:
                    score = queries.owner_score[query]
                    scores[index] = score if score > INELIGIBLE else INELIGIBLE
                scores[index] += values[entry]
            if position == target:
                target_index = index
        if target >= 0 and target_index < 0:
            target_index = length + target if target < head else target - first

        positions = result.position[query]
        _sample_pool(
            scores[:size], length, stratum_count, target_index, queries.uniform[query, 1],
            scratch, positions, result.log_weight[query],
        )  # fmt: skip
        for column in range(len(positions)):
            index = positions[column]
            if index >= 0:
                position = first + index if index < length else index - length
                positions[column] = position if index < length + head else extra[position - head]
                result.proximity[query, column] = scratch.time_score[positions[column]]
        centre, radius = (
            queries.timeline_index[query],
            NEIGHBOUR_COUNT + queries.starts[query + 1] - queries.starts[query],
        )
        for entry in range(max(centre - radius, 0), min(centre + radius, len(pool.timeline_visit))):
            scratch.time_score[pool.timeline_position[entry]] = 0


@jit_loop
def _match_query(pool: PoolArrays, queries: ScanQueries, query: int, scratch: ScanScratch) -> int:
    """Fill `evidence` from the postings and the nearest visits; returns the count of `matched`.

    `time_score` gets a customer's proximity: log(1 + share of those visits / share of all visits).
    """
    evidence, time_score, matched = scratch.evidence, scratch.time_score, scratch.matched
    owner, match_count = queries.owner[query], 0
    if owner >= 0:  # always matched, since their score is replaced
        matched[0], evidence[owner], match_count = owner, 1, 1
    for entry in range(queries.token_starts[query], queries.token_starts[query + 1]):
        token, weight = queries.token[entry], queries.token_weight[entry]
        for posting in range(pool.posting_starts[token], pool.posting_starts[token + 1]):
            position = pool.posting_position[np.uint64(posting)]
            matched[np.uint64(match_count)], earlier = position, evidence[np.uint64(position)]
            match_count += earlier == 0
            evidence[np.uint64(position)] = earlier + weight * pool.posting_gain[np.uint64(posting)]
    first, stop = queries.starts[query], queries.starts[query + 1]
    left_out_count = stop - first if owner >= 0 else 0
    if owner >= 0:
        evidence[owner] = queries.owner_evidence[query]
    for entry in range(first, first + left_out_count):
        scratch.is_left_out[queries.history_row[entry]] = True

    centre, visit_count = queries.timeline_index[query], len(pool.timeline_visit)
    for direction in range(-1, 2, 2):
        entry, rank = centre - (direction < 0), 0
        while 0 <= entry < visit_count and rank < NEIGHBOUR_COUNT:
            position = pool.timeline_position[entry]
            if position != owner or not scratch.is_left_out[pool.timeline_visit[entry]]:
                rank += 1
                time_score[position] -= 0.1 / (rank + 1)
            entry += direction
    radius = NEIGHBOUR_COUNT + left_out_count
    for entry in range(centre - radius, centre + radius):
        if 0 <= entry < visit_count and time_score[pool.timeline_position[entry]] < 0:
            position = pool.timeline_position[entry]  # its score is negative until it is converted
            count = pool.visit_count[position] - left_out_count * (position == owner)
            matched[match_count] = position
            match_count += evidence[position] == 0 and position != owner
            time_score[position] = np.log(
                np.float32(1 - time_score[position] * visit_count / count)
            )
            evidence[position] += queries.time_weight * time_score[position]
    for entry in range(first, first + left_out_count):
        scratch.is_left_out[queries.history_row[entry]] = False
    return match_count


@jit_loop
def _score_range(
    pool: PoolArrays, queries: ScanQueries, query: int, first: Any, scores: NDArray[np.float32]
) -> None:
    """Fill `scores` from the table, for the positions from `first` on."""
    start, end = pool.window_start[first:], pool.window_end[first:]
    earliest, latest = queries.spans[query, 0], queries.spans[query, 1]
    for index in range(len(scores)):
        is_present = (start[index] <= earliest) & (latest < end[index])
        scores[index] = np.float32(0) if is_present else INELIGIBLE
    for term in range(len(pool.table)):
        weight = queries.terms[query, term]
        if weight != 0:
            row = pool.table[term, first:]
            for index in range(len(scores)):
                scores[index] += weight * row[index]


@jit_loop
def _score_positions(
    pool: PoolArrays,
    queries: ScanQueries,
    query: int,
    positions: NDArray[np.int64],
    scores: NDArray[np.float32],
) -> None:
    """`_score_range` for scattered `positions`; independent loads overlap their cache misses."""
    earliest, latest = queries.spans[query, 0], queries.spans[query, 1]
    for index in range(len(scores)):
        start, end = pool.window_start[positions[index]], pool.window_end[positions[index]]
        scores[index] = np.float32(0) if (start <= earliest) & (latest < end) else INELIGIBLE
    for term in range(len(pool.table)):
        weight = queries.terms[query, term]
        for index in range(len(scores) if weight != 0 else 0):
            scores[index] += weight * pool.table[term, positions[index]]


@jit_loop
def _sample_pool(
    scores: NDArray[np.float32],
    stratum_size: int,
    stratum_count: int,
    target: int,
    uniform: float,
    scratch: ScanScratch,
    indices: NDArray[np.int64],
    log_weights: NDArray[np.float32],
) -> None:
    """Fill one row with the pool's best and a systematic sample of the rest that holds `target`."""
    largest = scratch.largest  # ascending
    for rank in range(len(largest)):
        largest[rank] = INELIGIBLE
    threshold = INELIGIBLE
    # The longest histories tend to score highest, so a backward scan inserts less often.
    for stop in range(len(scores), 0, -BLOCK_SIZE):
        block, count = scores[(stop - BLOCK_SIZE) * (stop > BLOCK_SIZE) : stop], 0
        for index in range(len(block)):
            count += block[index] > threshold
        for index in range(len(block) if count else 0):
            if block[index] > threshold:
                rank = 1
                while rank < len(largest) and largest[rank] < block[index]:
                    largest[rank - 1] = largest[rank]
                    rank += 1
                largest[rank - 1] = block[index]
                threshold = largest[0]
    if len(scores) <= len(indices):
        threshold = INELIGIBLE

    # Replace each score by its sampling mass: (1 + x / 32)⁻³², which is near exp(−x).
    column, total, start = 0, 0.0, -1.0
    for first in range(0, len(scores), BLOCK_SIZE):
        block, count = scores[first : first + BLOCK_SIZE], 0
        for index in range(len(block)):
            count += block[index] > threshold
        for index in range(len(block) if count else 0):
            if block[index] > threshold:
                indices[column], block[index] = first + index, INELIGIBLE
                log_weights[column] = np.log(stratum_count) if first + index < stratum_size else 0
                column += 1
        mass, boundary = np.float32(0), stratum_size - first
        for index in range(len(block)):
            x = np.float32(SAMPLING_POWER / 32) * (threshold - block[index])
            x = np.float32(1) + (
                x if x < np.float32(MAX_EXPONENT / 32) else np.float32(MAX_EXPONENT / 32)
            )
            x *= x
            x *= x
            x *= x
            x *= x
            scale = np.float32(stratum_count) if index < boundary else np.float32(1)
            block[index] = scale / (x * x) if block[index] > INELIGIBLE else np.float32(0)
        for index in range(len(block)):
            mass += block[index]
        if first <= target < first + BLOCK_SIZE and scores[target] > 0:
            start = total + uniform * scores[target]
            for index in range(target - first):
                start += block[index]
        scratch.block_mass[first // BLOCK_SIZE] = mass
        total = total + mass  # type: ignore[assignment]  # Numba keeps 64 bits
    if total == 0:
        return

    spacing = total / SAMPLED_COUNT
    point = start - spacing * int(start / spacing) if start >= 0 else uniform * spacing
    block_start = 0.0
    for first in range(0, len(scores), BLOCK_SIZE):
        cumulative, block_start = block_start, block_start + scratch.block_mass[first // BLOCK_SIZE]
        if point > block_start * (1 + 1e-5):
            continue
        block = scores[first : first + BLOCK_SIZE]
        for index in range(len(block)):
            cumulative += block[index]
            if point < cumulative and block[index] > 0 and column < len(indices):
                hits = int((cumulative - point) / spacing) + 1
                scale = np.float32(stratum_count if first + index < stratum_size else 1)
                indices[column] = first + index
                log_weights[column] = np.log(scale * hits * spacing / block[index])
                column, point = column + 1, point + hits * spacing
