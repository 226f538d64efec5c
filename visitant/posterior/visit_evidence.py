"""The activities and feature tokens of anonymous visits, as the joint model scores them."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from visitant.candidates.naive_bayes import NaiveBayesModel
from visitant.data.visits.log import VisitLog
from visitant.models.outcomes import Outcome, compute_utility_bounds
from visitant.models.tokens import Tokens, read_tokens


class Evidence(NamedTuple):
    """The bounds of the visits' utilities, and their tokens if the fit has a feature model."""

    lower: NDArray[np.float32]
    upper: NDArray[np.float32]
    tokens: dict[str, Tokens]

    @classmethod
    def from_log(
        cls,
        log: VisitLog,
        visits: NDArray[np.intp],
        outcomes: Mapping[str, Outcome],
        feature_model: NaiveBayesModel | None,
    ) -> "Evidence":
        """Encode the rows `visits` of `log`."""
        tokens = {} if feature_model is None else read_tokens(log, visits)
        return cls(*compute_utility_bounds(outcomes, log.activities.iloc[visits]), tokens)
