"""The share of outsiders among out-of-distribution visits that match no known customer.

A rarely identified customer also makes out-of-distribution visits. Those match that customer's
history, and are not attributed to outsiders.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

# A lower bound on no-history odds over the base odds; the scorer is untrained on such visits.
MIN_ODDS_RATIO = 0.1
# The prior count that shrinks known customers' excess of such visits to zero.
KNOWN_PRIOR_COUNT = 100
EM_STEPS = 100


def floor_no_history(probability: NDArray[Any], base_odds: float) -> NDArray[Any]:
    """Add a floor of `MIN_ODDS_RATIO` × the base rate to the no-history `probability`."""
    return np.asarray(np.minimum(probability + MIN_ODDS_RATIO * base_odds / (1 + base_odds), 1))


def fit_odds_factor(
    no_history: NDArray[Any],
    is_out_of_distribution: NDArray[np.bool_],
    identified_no_history: NDArray[Any],
    identified_weight: NDArray[Any],
) -> tuple[float, NDArray[np.float64]]:
    """The factor on the no-history odds of out-of-distribution anonymous visits, by EM.

    `no_history` is each anonymous visit's probability of a no-history owner. The last two arguments
    are the same for out-of-distribution identified visits, and their shares of all identified
    visits. Also returns each anonymous visit's outsider probability.
    """
    probability, factor = no_history[is_out_of_distribution], 1.0
    outsider = np.zeros(len(no_history))
    shares = identified_weight @ np.column_stack([identified_no_history, 1 - identified_no_history])
    prior_counts = np.array([np.median(no_history), KNOWN_PRIOR_COUNT])
    for _ in range(EM_STEPS):
        shifted = factor * probability / (1 + (factor - 1) * probability)
        outsider[is_out_of_distribution] = shifted * (1 - 1 / factor)
        counts = np.array([shifted.sum(), (1 - shifted).sum()])
        excess = (counts + prior_counts) / (shares * (1 - outsider).sum() + prior_counts)
        factor = max(excess[0] / max(excess[1], 1), 1)
    return factor, outsider
