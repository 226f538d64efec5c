"""The candidate owners of conversions: each segment of each user's rate, times a likelihood ratio.

No array is conversions × users. A visit's top-k users are stored sparsely; the others share one
likelihood ratio for each kind of user, so their total is a cumulative sum over time.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import sparse

from visitant.data.ads.rate_segments import RateSegments
from visitant.numerics.arrays import Floats, Integers, expand_ranges
from visitant.numerics.rowwise import draw_columns

_MAX_PROPOSALS = 200_000  # per batch, over all pending conversions


@dataclass(frozen=True, eq=False)
class ConversionCandidates:
    """`segments` are sorted by user, and `day` is ascending."""

    segments: RateSegments
    kind: Integers  # of each segment's user: its column of `flat`
    day: Floats
    flat: Floats
    top_rates: sparse.csr_array  # conversions × segments: rate × extra likelihood ratio
    changes: dict[float, sparse.csr_array]  # by decay: (kinds × conversions) × segments

    @classmethod
    def from_segments(
        cls,
        segments: RateSegments,
        kind: Integers,
        day: Floats,
        flat: Floats,
        extra: sparse.csr_array,
    ) -> Self:
        """`extra` is conversions × users."""
        ratios = extra.tocoo()
        first, stop = (segments.user.searchsorted(ratios.col, side) for side in ("left", "right"))
        entry, segment = expand_ranges(first, stop - first)
        rate = segments.level[segment] * _compute_decay_factor(
            segments, segment, day[ratios.row[entry]]
        )
        entry, segment, rate = entry[rate > 0], segment[rate > 0], rate[rate > 0]
        shape = (len(day), len(segments.user))
        top_rates = sparse.csr_array(
            (rate * ratios.data[entry], (ratios.row[entry], segment)), shape
        )

        start_index = day.searchsorted(segments.start)
        end_index = day.searchsorted(segments.start + segments.length)
        changes = {}
        for decay in np.unique(segments.decay):
            active = np.flatnonzero((segments.decay == decay) & (end_index > start_index))
            ending = active[end_index[active] < len(day)]
            segment = np.append(active, ending)
            time = np.append(start_index[active], end_index[ending])
            value = segments.level[segment] * np.exp(-decay * (day[time] - segments.start[segment]))
            value[len(active) :] *= -1
            row = kind[segment] * len(day) + time
            changes[decay] = sparse.csr_array((value, (row, segment)), (flat.size, shape[1]))
        return cls(segments, kind, day, flat, top_rates, changes)

    def sum_rates(self, values: Floats) -> Floats:
        """Conversions × kinds × columns: Σ rate × each segment's `values`, over all users."""
        total = np.zeros((*self.flat.shape, values.shape[1]))
        for decay, changes in self.changes.items():
            running = (changes @ values).reshape(-1, len(self.day), values.shape[1]).swapaxes(0, 1)
            for time, kept in enumerate(np.exp(-decay * np.diff(self.day)), 1):
                running[time] += kept * running[time - 1]
            total += running
        return total

    def sum_weighted_rates(self, values: Floats) -> Floats:
        """Conversions × columns: Σ rate × likelihood ratio × each segment's `values`."""
        top_rates: Floats = self.top_rates @ values
        if not self.flat.any():
            return top_rates
        return np.asarray(top_rates + (self.sum_rates(values) * self.flat[..., None]).sum(axis=1))

    def draw_owners(self, multiplier: Floats, rng: np.random.Generator) -> Integers:
        """Draw a user for each conversion, with each segment's rate times `multiplier`."""
        top_rates = sparse.csr_array(self.top_rates * multiplier)
        kind_rates = self.sum_rates(multiplier[:, None])[..., 0]
        # The cumulative sums leave rounding error where a kind has no active segment.
        kind_rates[kind_rates < 1e-10 * kind_rates.max(axis=0)] = 0
        masses = np.column_stack([kind_rates * self.flat, top_rates.sum(axis=1)])
        component = draw_columns(sparse.csr_array(masses), rng)
        segment = draw_columns(top_rates, rng)
        for kind in range(self.flat.shape[1]):
            if len(rows := np.flatnonzero(component == kind)):
                segment[rows] = self._draw_non_candidate(kind, self.day[rows], multiplier, rng)
        return np.where(segment < 0, -1, self.segments.user[segment])

    def _draw_non_candidate(
        self, kind: int, day: Floats, multiplier: Floats, rng: np.random.Generator
    ) -> Integers:
        """Rejection sampling: propose a started segment by its peak rate; accept by rate / peak."""
        segments, members = self.segments, np.flatnonzero(self.kind == kind)
        members = members[np.argsort(segments.start[members], kind="stable")]
        growth = np.exp((-segments.decay[members]).clip(min=0) * segments.length[members])
        peak = np.cumsum(segments.level[members] * multiplier[members] * growth)
        cumulative_peak = peak[segments.start[members].searchsorted(day, "right") - 1]
        chosen, pending, attempt_count = np.empty(len(day), np.intp), np.arange(len(day)), 8
        while len(pending):
            row = pending.repeat(max(min(attempt_count, _MAX_PROPOSALS // len(pending)), 1))
            proposal = peak.searchsorted(rng.random(len(row)) * cumulative_peak[row])
            accepted = rng.random(len(row)) * growth[proposal] < _compute_decay_factor(
                segments, members[proposal], day[row]
            )
            chosen[row[accepted]] = members[proposal[accepted]]
            pending, attempt_count = np.setdiff1d(pending, row[accepted]), 4 * attempt_count
        return chosen


def _compute_decay_factor(segments: RateSegments, segment: Integers, day: Floats) -> Floats:
    """Each segment's rate on each `day`, divided by its level."""
    start, length = segments.start[segment], segments.length[segment]
    inside = (day >= start) & (day < start + length)
    return np.exp(-segments.decay[segment] * (day - start) * inside) * inside
