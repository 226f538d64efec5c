"""Owners against exact enumeration: the kernel alone, then the whole fit."""

import itertools

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import visitant as vt
from visitant.inference.assignment import (
    compute_basket_log_likelihood,
    draw_categorical,
    select_chosen,
    transport_residual,
)

MEANS = np.array([[1.2, -0.8, 0.3], [-0.6, -0.5, 1.0], [0.2, 0.3, -0.6]])
COVARIANCE = np.array([[1, 0.6, 0.3], [0.6, 1, -0.2], [0.3, -0.2, 0.8]])
RATES = np.array([0.5, 2.0, 1.0])
SIGN, AMOUNT = np.array([1.0, -1.0, 0.0]), 0.4


def draw_residuals(rng, owner):
    """Exact draws of the residuals: two 0/1 activities that read (1, 0), and an amount."""
    gain = COVARIANCE[:2, 2] / COVARIANCE[2, 2]
    cholesky_factor = np.linalg.cholesky(COVARIANCE[:2, :2] - np.outer(gain, COVARIANCE[2, :2]))
    residual = np.column_stack([np.zeros((len(owner), 2)), AMOUNT - MEANS[owner, 2]])
    rejected = np.arange(len(owner))
    while len(rejected):
        residual[rejected, :2] = (
            residual[rejected, 2:] * gain + rng.normal(size=(len(rejected), 2)) @ cholesky_factor.T
        )
        rejected = rejected[((residual[rejected] + MEANS[owner[rejected]]) * SIGN < 0).any(axis=1)]
    return residual


def test_the_kernel_finds_the_exact_owner_probabilities():
    gain = COVARIANCE[:2, 2] / COVARIANCE[2, 2]
    given_amount = COVARIANCE[:2, :2] - np.outer(gain, COVARIANCE[2, :2])
    exact = [
        rate
        * stats.norm.pdf(AMOUNT, mean[2], COVARIANCE[2, 2] ** 0.5)
        * stats.multivariate_normal(cov=given_amount * np.outer(SIGN[:2], SIGN[:2])).cdf(
            SIGN[:2] * (mean[:2] + gain * (AMOUNT - mean[2]))
        )
        for mean, rate in zip(MEANS, RATES, strict=True)
    ]
    rng, replicate_count = np.random.default_rng(0), 20_000
    owner, sign = np.ones(replicate_count, int), np.tile(SIGN, (replicate_count, 1))
    whitener = np.linalg.inv(np.linalg.cholesky(COVARIANCE))
    for _ in range(12):
        residual = draw_residuals(rng, owner)
        cell = (owner + np.arange(3)[:, None]) % 3
        weights = (
            compute_basket_log_likelihood(residual, sign, cell, MEANS, whitener)
            + np.log(RATES)[cell]
        )
        before, owner = (
            owner,
            select_chosen(cell, draw_categorical(rng.random(replicate_count), weights)[0]),
        )

    assert (
        stats.chisquare(np.bincount(owner), replicate_count * np.array(exact) / sum(exact)).pvalue
        > 0.001
    )
    transported = transport_residual(residual, sign, MEANS[before], MEANS[owner]) + MEANS[owner]
    assert (transported[:, :2] * SIGN[:2] > 0).all()
    assert transported[:, 2] == pytest.approx(AMOUNT)


def test_a_fit_matches_the_enumerated_posterior_of_a_tiny_log():
    """All 27 ways to assign three visits, with θ integrated out by a million prior draws.

    The log also has one activity and no marketing, which must not raise.
    """
    customer, bought = [*"aaaabbc", None, None, None], np.array([1, 1, 1, 0, 0, 0, 1, 1, 0, 0])
    times = pd.Timestamp("2024-01-01 12:00") + pd.to_timedelta(np.linspace(0, 6, 10), "D")
    log = vt.read_visits(pd.DataFrame({"time": times, "customer": customer, "bought": bought}))
    prior = vt.Prior(0.0, 0.7, 1.0)
    priors = vt.Priors(activity=prior, logit_anonymous=prior, log_rate=vt.Prior(1.0, 0.5, 0.7))
    model = vt.VisitModel(
        roster=True, outsiders=False, calendar=False, priors=priors, anonymous="joint"
    )
    fit = model.fit(log, seed=0, chains=2, sweeps=8000)

    rng, draw_count = np.random.default_rng(0), 1_000_000
    standard = rng.normal(size=(3, 3, draw_count))  # parameter, customer, draw
    for later, earlier in ((1, 0), (2, 0), (2, 1)):
        standard[later] += rng.standard_cauchy(draw_count) / 3 * standard[earlier]
    intercept, logit, log_rate = (
        rng.normal(p.mean, p.sd, draw_count)
        + np.abs(rng.normal(0, p.heterogeneity, draw_count)) * values
        for p, values in zip((prior, prior, priors.log_rate), standard, strict=True)
    )

    def compute_visit_log_likelihood(number, owner):
        login = special.log_expit((1 if customer[number] is None else -1) * logit[owner])
        return (
            log_rate[owner] + login + special.log_ndtr((2 * bought[number] - 1) * intercept[owner])
        )

    identified = sum(
        compute_visit_log_likelihood(number, "abc".index(name))
        for number, name in enumerate(customer[:7])
    )
    identified -= np.exp(log_rate.clip(max=50)).sum(axis=0)
    options = [
        [compute_visit_log_likelihood(number, owner) for owner in range(3)] for number in (7, 8, 9)
    ]
    joint = np.reshape(
        [np.exp(identified + sum(assignment)).mean() for assignment in itertools.product(*options)],
        (3, 3, 3),
    )
    joint /= joint.sum()
    exact = np.array([joint.sum(axis=others) for others in ((1, 2), (0, 2), (0, 1))])

    actual = (
        fit.assignments()
        .query("kind == 'known'")
        .pivot(index="visit", columns="customer", values="probability")
    )
    # Each side's Monte Carlo error is about 0.004.
    assert actual.loc[["8", "9", "10"]].to_numpy() == pytest.approx(exact, abs=0.02)
    assert np.abs(exact - 1 / 3).max() > 0.1, "uniform probabilities must fail this test"
