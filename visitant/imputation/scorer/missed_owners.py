"""The probability of owners whom retrieval misses, where a query's pool is a sample of customers.

The sampled candidates estimate the other customers' total score without bias, but a few unsampled
customers hold much of it. So the usual estimate is too low, and the best candidates claim too much.
The shortfall is modelled as a multiple of the no-history option, which also ignores the history.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from visitant.numerics.rowwise import compute_probabilities

ODDS_GRID = np.append(0, np.geomspace(0.01, 100, 50))
MISSED = -2
FACTOR_GRID, FACTOR_LOG_SD = np.exp(np.linspace(-1.5, 1.5, 31)), 0.5


class MissedOwners(NamedTuple):
    """The missed owners' score and the corrected no-history one, over the latter's original."""

    odds: float = 0.0
    no_history_factor: float = 1.0

    @classmethod
    def from_labels(
        cls,
        logits: NDArray[Any],
        log_weight: NDArray[Any],
        option: NDArray[Any],
        weight: NDArray[Any],
    ) -> MissedOwners:
        """Fit to weighted queries whose owner is `option`; the candidates were not told of it.

        As an index, `option` is -1 for no history; any owner who is not a candidate is `MISSED`.
        """
        sampled, no_history = _compute_shares(logits, log_weight)
        is_known = option >= 0
        is_exact = is_known & (log_weight[np.arange(len(option)), option.clip(min=0)] <= 0)
        is_other, weight = ~is_exact & (option != -1), weight / weight.mean()
        log_prior = -((np.log(FACTOR_GRID) / FACTOR_LOG_SD) ** 2) / 2
        log_density = np.zeros((len(ODDS_GRID), len(FACTOR_GRID))) + log_prior
        log_density += weight[option == -1].sum() * np.log(FACTOR_GRID)
        for row, odds in zip(log_density, ODDS_GRID, strict=True):
            row += np.log((sampled + odds * no_history)[is_other] + 1e-6) @ weight[is_other]
            row -= np.log1p(np.outer(odds + FACTOR_GRID - 1, no_history)) @ weight
        best = np.unravel_index(log_density.argmax(), log_density.shape)
        return cls(float(ODDS_GRID[best[0]]), float(FACTOR_GRID[best[1]]))

    def adjust_scores(self, logits: NDArray[np.float32], log_weight: NDArray[np.float32]) -> None:
        """Let the sampled candidates stand for the missed owners too, in place."""
        sampled, no_history = _compute_shares(logits, log_weight)
        change = np.log1p(self.odds * no_history / sampled.clip(min=1e-12))[:, None]
        logits[:, :-1] += change * (log_weight > 0)
        logits[:, -1] += np.log(self.no_history_factor)
        log_weight += change * (log_weight > 0)


def _compute_shares(logits: NDArray[Any], log_weight: NDArray[Any]) -> tuple[Any, Any]:
    """Each query's probability of a sampled candidate, and of an owner with no history."""
    probability = compute_probabilities(logits.astype(float))
    return probability[:, :-1].sum(axis=1, where=log_weight > 0), probability[:, -1]
