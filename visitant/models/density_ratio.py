"""Detection of anonymous visits that are out of distribution relative to identified visits.

Outsider profiles are fitted to anonymous visits alone, so they would also absorb any basket that
the customer model fits poorly. So a visit is eligible for outsiders only where the density ratio of
anonymous to identified visits is significantly above `MIN_DENSITY_RATIO`.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse
from scipy.sparse.linalg import lsqr

from visitant.data.visits.log import VisitLog
from visitant.models.tokens import Tokens, align_tokens, read_size_tokens, read_tokens

MAX_TRAINING_ROWS, RIDGE = 20_000, 100
# Quantile bands of the anonymous visits, highest score first. A band is out of distribution if its
# density ratio exceeds MIN_DENSITY_RATIO by MIN_Z_SCORE standard errors.
BANDS = np.array([0.01, 0.025, *np.arange(1, 20) / 20, 1])
MIN_DENSITY_RATIO, MIN_Z_SCORE = 2, 2


class DensityRatioClassifier(NamedTuple):
    """A linear score on a visit's tokens, with a cutoff."""

    values: dict[str, pd.Index]
    weights: NDArray[np.float64]
    cutoff: float = np.inf

    def is_out_of_distribution(self, log: VisitLog, visits: NDArray[np.intp]) -> NDArray[np.bool_]:
        """Whether the score of each of `visits` reaches `cutoff`."""
        tokens = _read_all_tokens(log, visits)
        empty = Tokens(pd.Index([], "str"), sparse.csr_array((len(visits), 0)))
        columns = [align_tokens(tokens.get(name, empty), x) for name, x in self.values.items()]
        return np.asarray(sparse.hstack(columns) @ self.weights >= self.cutoff)


def fit_anonymity_classifier(
    log: VisitLog, reference: NDArray[np.intp], other: NDArray[np.intp]
) -> tuple[DensityRatioClassifier, NDArray[np.float64], NDArray[np.float64]]:
    """A ridge classifier, and its cross-fitted scores for the `reference` and `other` visits."""
    rng = np.random.default_rng(0)  # independent of the fit's seed
    reference = rng.permutation(reference)[: 2 * MAX_TRAINING_ROWS]
    tokens = _read_all_tokens(log, np.append(reference, other))
    features = sparse.hstack([x.indicators for x in tokens.values()], format="csr", dtype=float)
    is_other = np.arange(features.shape[0]) >= len(reference)
    rank = np.append(np.arange(len(reference)), rng.permutation(len(other)))
    score, weights = np.zeros(len(rank)), []
    for fold in (0, 1):
        fitted = (rank % 2 == fold) & (rank < 2 * MAX_TRAINING_ROWS)
        target = is_other[fitted] - is_other[fitted].mean()
        weights.append(lsqr(features[fitted], target, damp=RIDGE**0.5, iter_lim=100)[0])
        score[rank % 2 != fold] = features[rank % 2 != fold] @ weights[-1]
    values = {name: token.values for name, token in tokens.items()}
    classifier = DensityRatioClassifier(values, np.mean(weights, axis=0))
    return classifier, score[~is_other], score[is_other]


def find_out_of_distribution(
    log: VisitLog, anonymous: NDArray[np.intp]
) -> tuple[DensityRatioClassifier | None, NDArray[np.bool_]]:
    """The classifier, or None if no band is flagged; and the flags of the `anonymous` visits."""
    identified = np.flatnonzero(log.owners >= 0)
    if min(len(identified), len(anonymous)) < 2:
        return None, np.zeros(len(anonymous), bool)
    classifier, reference, score = fit_anonymity_classifier(log, identified, anonymous)
    cutoff = np.inf
    for lower in np.quantile(score, 1 - BANDS, method="lower"):
        count, reference_count = (np.sum((lower <= x) & (x < cutoff)) for x in (score, reference))
        scale = MIN_DENSITY_RATIO * len(score) / len(reference)
        excess = count - scale * reference_count
        if excess > MIN_Z_SCORE * np.sqrt(count + scale**2 * (reference_count + 1)):
            cutoff = float(lower)  # an inconclusive band is merged with the next one
        elif excess < 0:
            break
    return classifier._replace(cutoff=cutoff) if cutoff < np.inf else None, score >= cutoff


def _read_all_tokens(log: VisitLog, visits: NDArray[np.intp]) -> dict[str, Tokens]:
    return read_tokens(log, visits) | read_size_tokens(log, visits)
