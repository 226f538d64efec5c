"""Likelihood ratios for every customer, from each visit's top-k owner probabilities.

A ratio is an owner's posterior probability over their prior. Frequent or distinctive customers
enter the top k more often, so absence from it is stronger evidence against them. Customers are
therefore banded by the fraction of their prior mass that is in top-k sets, and the remaining
probability is raked so that each band's ratios average 1 over the fit's anonymous visits.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from visitant.numerics.arrays import Floats, Integers

BANDS = 8
# If the fit has no unidentified owners, users that it lacks get an average ratio.
MIN_UNIDENTIFIED_SHARE = 0.01


class Ratios(NamedTuple):
    """A ratio is ``flat[visit, band] + extra[visit, customer]``; the last band is unidentified."""

    visits: pd.Index
    band: Integers
    flat: Floats
    extra: sparse.coo_array
    unidentified_probability: Floats


def compute_likelihood_ratios(assignments: pd.DataFrame, prior: pd.Series) -> Ratios:
    """`prior` is each customer's share of the known customers' anonymous visits."""
    row, visits = pd.factorize(assignments["visit"])
    known, count = (assignments["kind"] == "known").to_numpy(), len(visits)
    probability, share = assignments["probability"].to_numpy(), prior.to_numpy()
    unidentified = np.bincount(row[~known], probability[~known], count)
    mean_unidentified = min(unidentified.sum() / max(count, 1), 1 - 1e-6)
    row, known_probability = row[known], probability[known]
    customer = prior.index.get_indexer(assignments["customer"][known])
    top_probability = sparse.coo_array((known_probability, (row, customer)), (count, len(prior)))

    covered = top_probability.sum(axis=0) / share
    band = covered.argsort(kind="stable").argsort() * BANDS // len(prior)
    band_share, candidate_band = np.bincount(band, share, BANDS), band[customer]
    candidate_share = np.bincount(row * BANDS + candidate_band, share[customer], count * BANDS)
    remaining_share = (band_share - candidate_share.reshape(count, BANDS)).clip(min=1e-12)
    assigned_mass = np.bincount(candidate_band, known_probability, BANDS)
    remaining_mass = (count * (1 - mean_unidentified) * band_share - assigned_mass).clip(min=1e-6)
    remainder = _rake_table(
        remaining_share,
        (1 - unidentified - top_probability.sum(axis=1)).clip(min=1e-9),
        remaining_mass,
    )
    scale = count * band_share / (assigned_mass + remainder.sum(axis=0)).clip(min=1e-12)
    flat = np.where(remaining_share > 1e-9, scale * remainder / remaining_share, 0)

    uncertainty = 1 - top_probability.max(axis=1).toarray().clip(max=1 - 1e-9)
    unidentified_ratio = (unidentified + MIN_UNIDENTIFIED_SHARE * uncertainty) / (
        mean_unidentified + MIN_UNIDENTIFIED_SHARE
    )
    ratio = (
        scale[candidate_band] * known_probability / share[customer] - flat[row, candidate_band]
    ).clip(min=0)
    extra = sparse.coo_array((ratio, (row, customer)), top_probability.shape)
    return Ratios(visits, band, np.column_stack([flat, unidentified_ratio]), extra, unidentified)


def _rake_table(table: Floats, row_sums: Floats, column_sums: Floats) -> Floats:
    """Iterative proportional fitting: match `row_sums`, and the proportions of `column_sums`."""
    for _ in range(30):
        table = table * (column_sums / table.sum(axis=0).clip(min=1e-300))
        table *= (row_sums / table.sum(axis=1))[:, None]
    return table
