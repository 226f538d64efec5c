"""A fitted hazard without its training rows, and its integral along covariate paths."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from visitant.numerics.arrays import Floats, Integers
from visitant.numerics.jit import jit_kernel
from visitant.survival.cox_regression.intervals import Intervals
from visitant.survival.cox_regression.likelihood import PartialLikelihood
from visitant.survival.cox_regression.spans import EventTimes


@dataclass(frozen=True, eq=False)
class FittedHazard:
    """At each event time, a row's hazard is ``increments · exp(xβ + offset − shift)``."""

    beta: dict[str, float]
    shift: float
    times: EventTimes
    increments: Floats

    @classmethod
    def from_likelihood(cls, likelihood: PartialLikelihood) -> Self:
        sets = likelihood.sets
        beta = dict(zip(sets.names, likelihood.beta.tolist(), strict=True))
        shift = float(likelihood.beta @ sets.center + sets.mean_offset + likelihood.shift)
        return cls(beta, shift, sets.times, sets.sum_by_time(likelihood.term_hazard))

    def compute_risk(self, rows: Intervals) -> Floats:
        """Each row's multiple of `increments`."""
        predictor = np.full(len(rows.stop), -self.shift)
        if rows.offset is not None:
            predictor += rows.offset
        for name, beta in self.beta.items():
            predictor += beta * rows.covariates[name]
        return np.exp(predictor.clip(max=700))

    def integrate_paths(
        self, rows: Intervals, path: Integers, path_count: int, grid: Floats
    ) -> Floats:
        """Paths × the ascending times of `grid`: Σ ΔΛ₀ · exp(xβ) over each path's rows."""
        strata = np.arange(len(self.times.offsets) - 1).repeat(len(grid))
        edges = self.times.search_right(np.resize(grid, len(strata)), strata).reshape(-1, len(grid))
        stratum = np.zeros(len(path), np.int32) if rows.stratum is None else rows.stratum
        indices = path.astype(np.int32), stratum.astype(np.int32), *rows.find_bounds(self.times)
        first_cell = np.searchsorted(grid, rows.start, "right")
        prefix = np.append(0, self.increments.cumsum())
        suffix = np.append(self.increments[::-1].cumsum()[::-1], 0)
        total = np.zeros((path_count, len(grid)))
        _add_hazards(indices, first_cell, self.compute_risk(rows), edges, (prefix, suffix), total)
        return total.cumsum(axis=1, out=total)


def convert_to_probability(cumulative_hazard: Floats) -> Floats:
    """1 − exp(−Λ), computed in place."""
    np.expm1(np.negative(cumulative_hazard, out=cumulative_hazard), out=cumulative_hazard)
    return np.abs(cumulative_hazard, out=cumulative_hazard)


@jit_kernel()
def _add_hazards(
    indices: tuple[Integers, ...],
    first_cell: Integers,
    risk: Floats,
    edges: Integers,
    cumulative_sums: tuple[Floats, Floats],
    total: Floats,
) -> None:
    (path, stratum, first, stop), (prefix, suffix) = indices, cumulative_sums
    for row in range(len(path)):
        low, cell = first[row], first_cell[row]
        while low < stop[row] and cell < total.shape[1]:
            high = min(stop[row], edges[stratum[row], cell])
            # The smaller cumulative sum has less cancellation error.
            use_prefix = prefix[high] < suffix[low]
            hazard = prefix[high] - prefix[low] if use_prefix else suffix[low] - suffix[high]
            total[path[row], cell] += risk[row] * hazard
            low, cell = high, cell + 1
