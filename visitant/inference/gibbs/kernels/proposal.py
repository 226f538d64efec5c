"""Candidate owners for each visit, sampled so that the choice among them is an exact update.

Each *category* (a top-k customer, or one of three pooled sets of rows) has an interval of a
circular integer range. The candidates are a systematic sample of that range, starting from a random
point in the current owner's interval, and each weight is divided by its interval's width. So a
sweep's cost does not grow with the customer count, and probable owners are nearly always included.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from visitant.models.estimates import OTHER_KNOWN
from visitant.numerics.arrays import search_sorted_segments
from visitant.numerics.precision import add_barrier, gather_rows, to_float32

STRIDE = 4096  # the spacing of the systematic sample


class Proposal(NamedTuple):
    """Each group's proposal distribution: its top-k customers, then three pooled categories."""

    customer: Any  # groups × k, ascending
    edges: Any  # groups × (categories + 1): interval edges
    log_weight: Any  # groups × categories: minus the log proposal probability


class Candidates(NamedTuple):
    """Candidates × groups; the first is the current owner."""

    row: Array
    category: Array
    log_weight: Array


def draw_candidates(
    key: Array, proposal: Proposal, owner: Array, weights: tuple[Array, ...], count: int
) -> Candidates:
    """Draw `count` candidates for each group, the first of them its current `owner`.

    `weights` holds one array each for the known customers, augmented customers and outsiders.
    """
    top_count, first_rows = proposal.customer.shape[1], np.cumsum([0, *map(len, weights)]).tolist()
    # The arrays are groups × candidates until the end, which keeps a group's tables in cache.
    owner = owner[:, None]
    bits = add_barrier(jax.random.bits(key, (len(owner), count), jnp.uint32))
    owner_category = _find_top_index(proposal, owner)
    pooled_category = top_count + sum((owner >= x).astype(jnp.int32) for x in first_rows[1:-1])
    owner_category = jnp.where(owner_category >= 0, owner_category, pooled_category)
    category = _sample_categories(proposal, owner_category, bits[:, :1], count)

    row = _gather_columns(proposal.customer, jnp.minimum(category, top_count - 1))
    log_probabilities = []
    for kind, kind_weights in enumerate(weights):
        if len(kind_weights):
            sampled, log_probability = _sample_rows(kind_weights, first_rows[kind], bits)
            row = jnp.where(category == top_count + kind, sampled, row)
            log_probabilities.append(log_probability)
    row = add_barrier(jnp.where(jnp.arange(count)[None] == 0, owner, row))

    row_log_weight = -jnp.concatenate(log_probabilities)
    # A top-k customer drawn from the pooled category would be counted twice.
    within = jnp.where(
        _find_top_index(proposal, row) >= 0, -jnp.inf, gather_rows(row_log_weight, row)
    )
    log_weight = _gather_columns(proposal.log_weight, category)
    log_weight += jnp.where(category < top_count, 0, within)
    return Candidates(*(add_barrier(add_barrier(x).T) for x in (row, category, log_weight)))


def build_proposal(
    customer: NDArray[np.int32],
    probability: NDArray[Any],
    is_possible: NDArray[np.bool_],
    count: int,
) -> Proposal:
    """Allocate intervals to the `possible` categories (groups × categories) by `probability`."""
    period = count * STRIDE
    if count >= is_possible.shape[1]:
        widths = np.ones(is_possible.shape)
    else:
        widths = np.where(is_possible, probability + 1e-4, 0)
        for _ in range(6):  # cap the widths, since a repeated top-k customer wastes a candidate
            widths /= widths.sum(axis=1, keepdims=True)
            widths[:, :OTHER_KNOWN] = widths[:, :OTHER_KNOWN].clip(max=1 / count)
    cumulative = widths.cumsum(axis=1)
    free_length = period - is_possible.shape[1]
    edges = np.rint(cumulative / cumulative[:, -1:] * free_length) + np.arange(widths.shape[1]) + 1
    edges = np.pad(edges, ((0, 0), (1, 0))).astype(np.int32)
    log_weight = np.where(is_possible, -np.log(np.diff(edges) / period), -np.inf)
    return Proposal(customer, edges, log_weight.astype(np.float32))


def _sample_rows(weights: Array, first_row: int, bits: Array) -> tuple[Array, Array]:
    """Rows drawn approximately by weight from a lookup table, and each row's log probability."""
    share = weights / jnp.maximum(weights.sum(), 1e-30)
    entry_counts = (weights > 0) + jnp.floor(3 * len(weights) * share).astype(jnp.int32)
    rows = first_row + jnp.arange(len(weights), dtype=jnp.int32)
    size = jnp.maximum(entry_counts.sum(), 1)
    # Only an empty table yields a row with no entry; +inf cancels that row's weight.
    log_probability = jnp.where(entry_counts > 0, jnp.log(entry_counts / size), jnp.inf)
    table = jnp.repeat(rows, entry_counts, total_repeat_length=4 * len(weights))
    return gather_rows(table, bits % size.astype(jnp.uint32)), to_float32(log_probability)


def _sample_categories(proposal: Proposal, owner_category: Array, bits: Array, count: int) -> Array:
    """A systematic sample of categories, from a random point in the owner's interval."""
    start, end = (_gather_columns(proposal.edges, owner_category + step) for step in (0, 1))
    point = start + (bits % (end - start).astype(jnp.uint32)).astype(jnp.int32)
    points = (point + STRIDE * jnp.arange(count, dtype=jnp.int32)[None]) % (STRIDE * count)
    return _search_rows(proposal.edges, add_barrier(points))


def _find_top_index(proposal: Proposal, row: Array) -> Array:
    """The index of each `row` among its group's top k, or -1."""
    position = _search_rows(proposal.customer, row)
    return add_barrier(jnp.where(_gather_columns(proposal.customer, position) == row, position, -1))


def _search_rows(table: Array, limit: Array) -> Array:
    """In each ascending row of `table`, the last column whose value is at most `limit`."""
    first, width = _compute_row_starts(table), table.shape[1]
    depth = (width - 1).bit_length()
    last = first + width - 1
    index: Array = search_sorted_segments(table.ravel(), first, last, limit, depth, gather_rows)
    return index - first


def _gather_columns(table: Array, column: Array) -> Array:
    return gather_rows(table.ravel(), _compute_row_starts(table) + column)


def _compute_row_starts(table: Array) -> Array:
    return jnp.arange(len(table), dtype=jnp.int32)[:, None] * table.shape[1]
