"""A naive Bayes likelihood ratio against a hand-computed value."""

import numpy as np
import pandas as pd

from visitant.candidates.naive_bayes import compute_log_ratio, count_features
from visitant.models.tokens import encode_one_hot


def test_log_ratio_uses_the_frequencies_of_all_visits():
    identified, anonymous = ["north", "south", "south", "south"], ["north"] * 6
    stores = encode_one_hot(pd.Series(identified + anonymous))
    known = stores._replace(indicators=stores.indicators[:4])
    feature = count_features({"store": known}, np.array([0, 1, 1, 1]), 3)["store"]
    feature = feature._replace(totals=stores.indicators.sum(axis=0))

    table = feature.build_tables(np.array([1.0, 0, 0, 0]))
    ratios = np.exp(compute_log_ratio(stores.indicators[[4]], np.ones(1), 0, *table))[0]

    # With a smoothing count of 1, P(north | customer) is (count + share) / (n + 1).
    share = 7 / 10
    np.testing.assert_allclose(
        ratios, np.array([(1 + share) / 2, share / 4, share]) / share, rtol=1e-6
    )
