"""The frequency model: the label shift implied by each sd of logit δ, given visit counts.

A customer makes 1 + Poisson(rate) visits, with the rates a nonparametric mixture. Each visit is
anonymous with probability δ, and logit δ is normal between customers.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import special

SPREAD_STEP = 0.3
SPREADS = np.arange(0, 4.6, SPREAD_STEP)  # sds of logit δ
NODES = special.ndtri((np.arange(64) + 0.5) / 64)
NODES /= NODES.std()
RATE_COUNT, BIN_RATIO, EM_STEPS, REPLICATE_COUNT = 40, 1.35, 400, 16


class FrequencyFit(NamedTuple):
    """Spreads × bootstrap replicates; the first replicate is the log itself."""

    log_likelihood: NDArray[np.float64]  # of the log's own histogram, for each spread
    size_exponent: NDArray[np.float64]  # the exponent of history size in the odds of anonymity
    no_history_shift: NDArray[np.float64]  # the change in log odds for an empty history
    unseen_visit_mean: NDArray[np.float64]  # mean visits per never-identified customer


def find_logit_mean(share: Any, spread: Any) -> NDArray[np.float64]:
    """The mean of logit δ at which δ averages `share`, by bisection. The inputs broadcast."""
    middle = np.zeros(np.broadcast(share, spread).shape)
    for step in 20 * 0.5 ** np.arange(20):
        average = special.expit(middle[..., None] + np.multiply.outer(spread, NODES)).mean(axis=-1)
        middle += np.where(average < share, step, -step)
    return middle


def compute_anonymity_variance(share: float) -> NDArray[np.float64]:
    """For each spread, Var(δ) / (share × (1 − share))², which is near its square when small."""
    logits = find_logit_mean(share, SPREADS)[:, None] + np.outer(SPREADS, NODES)
    return np.asarray(special.expit(logits).var(axis=1) / (share * (1 - share)) ** 2)


def fit_frequencies(
    rng: np.random.Generator, visit_counts: NDArray[np.int64], share: float
) -> FrequencyFit:
    """Fit the mixture to customers' identified `visit_counts`; `share` of visits are anonymous."""
    counts = visit_counts[visit_counts > 0]
    bin_count = np.log(counts.max() + 8) / np.log(BIN_RATIO) + 2
    upper = np.unique(np.append(0, np.floor(BIN_RATIO ** np.arange(bin_count))))
    rates = np.geomspace(0.01, 4 * upper[-1] / (1 - share), RATE_COUNT)
    probability, anonymous = _tabulate_bins(upper, rates, share)

    # Each replicate resamples the histogram, and starts from another smooth mixture.
    histogram: NDArray[Any] = np.bincount(upper.searchsorted(counts), minlength=len(upper))[1:]
    resampled = rng.gamma(histogram, size=(REPLICATE_COUNT - 1, len(histogram)))
    histograms = np.vstack([histogram, resampled])
    tilt = rng.normal(0, 0.3, (REPLICATE_COUNT, RATE_COUNT)).cumsum(axis=1)
    tilt[0] = 0
    mixture = np.tile(np.exp(tilt) / (1 + rates), (len(SPREADS), 1, 1))
    identified = probability[:, 1:]
    total = 1 - probability[:, :1]
    for _ in range(EM_STEPS):
        expected = mixture @ identified.swapaxes(1, 2) + 1e-12
        mixture = (mixture * ((histograms / expected) @ identified) / total).clip(min=1e-30)
    log_likelihood = np.log(expected[:, 0] / expected[:, 0].sum(axis=1, keepdims=True)) @ histogram

    # At zero spread, anonymous and left-out identified visits have the same history sizes.
    visits = mixture @ anonymous.swapaxes(1, 2) + 1e-12
    known, log_size = visits[..., 1:], np.log((upper[1:] + upper[:-1] + 1) / 2)
    weight = np.sqrt(known * known[0])
    centred = log_size - (weight @ log_size / weight.sum(axis=2))[..., None]
    exponent = (weight * centred * np.log(known / known[0])).sum(axis=2)
    exponent /= (weight * centred**2).sum(axis=2)
    tilted = (known[0] * np.exp(exponent[..., None] * log_size)).sum(axis=2)
    shift = np.log(visits[..., 0] / known.sum(axis=2) * tilted / visits[0, :, 0])
    unseen_count = (mixture * probability[:, :1]).sum(axis=2) + 1e-12
    unseen_visit_mean = (visits[..., 0] / unseen_count).clip(min=1)
    return FrequencyFit(log_likelihood, exponent, shift, unseen_visit_mean)


def _tabulate_bins(
    upper: NDArray[Any], rates: NDArray[Any], share: float
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Spreads × bins × rates: P(identified count in the bin), and E[anonymous count; the same]."""
    delta = special.expit(find_logit_mean(share, SPREADS)[:, None] + np.outer(SPREADS, NODES))
    delta, limit = delta[:, None, None], upper[:, None, None]
    mean = rates[:, None] * (1 - delta)
    at_most = special.gammaincc(limit + 1, mean)
    below = at_most - np.exp(special.xlogy(limit, mean) - mean - special.gammaln(limit + 1))
    cumulative = delta * at_most + (1 - delta) * below
    anonymous = delta * (at_most + cumulative * rates[:, None])
    bin_probability = np.diff([cumulative.mean(axis=3), anonymous.mean(axis=3)], axis=2, prepend=0)
    probability, visits = bin_probability.clip(min=0)
    return probability, visits
