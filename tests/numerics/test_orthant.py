"""The GHK simulator against SciPy's multivariate normal distribution."""

import numpy as np
import pytest
from scipy import stats

from visitant.numerics.orthant import compute_orthant_log_probability


def test_basket_probabilities_match_the_multivariate_normal():
    correlation = np.array([[1, 0.6, 0.3], [0.6, 1, 0.4], [0.3, 0.4, 1]])
    mean, sd = (
        np.array([[0.3, -0.5, 0.2], [-1.0, 0.8, 1.0]]),
        np.array([[1, 1.2, 0.7], [1.1, 1, 1.5]]),
    )
    lower, upper = np.float32([[0, -np.inf, 0.7]]), np.float32([[np.inf, 0, 1.1]])
    exact = [
        stats.multivariate_normal(m, correlation * np.outer(s, s)).cdf(
            upper[0].clip(max=30), lower_limit=lower[0].clip(min=-30)
        )
        for m, s in zip(mean, sd, strict=True)
    ]
    actual = compute_orthant_log_probability(
        lower, upper, 2, mean, sd, correlation, np.array([[0, 1]]), path_count=256
    )
    assert actual[0] == pytest.approx(np.log(exact), abs=0.02)
