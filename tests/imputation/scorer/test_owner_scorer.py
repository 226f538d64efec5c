"""Leaving a visit out is exact, and weighted candidate sums are unbiased."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import special, stats

from visitant.imputation.scorer import retrieval
from visitant.imputation.scorer.conjugate import ConjugatePrior
from visitant.imputation.scorer.history import CustomerTotals
from visitant.imputation.scorer.network import Options, train_network
from visitant.imputation.scorer.queries import Queries
from visitant.numerics.rowwise import compute_probabilities
from visitant.posterior.scoring import Predictor


def build_scorer(fit, model=None):
    return (model or fit.record.owner_model).build_scorer(
        Predictor.from_record(fit.record).exposure, 0
    )


def describe_all_customers(scorer, queries):
    customers = np.flatnonzero(scorer.totals.visit_count).astype(np.int32)
    customers = np.tile(customers, (queries.query_count, 1))
    return scorer.describe_candidates(queries, customers, np.zeros(customers.shape, np.float32))


@pytest.mark.parametrize("size", [1, 3])
def test_a_left_out_query_has_the_features_of_a_masked_one(fit_masked, size):
    fit = fit_masked(0)[0]
    model, group = fit.record.owner_model, (np.zeros(size, int), int(size == 1))
    observed = np.flatnonzero(model.owner >= 0)
    for owner in np.flatnonzero(model.totals.visit_count > size)[:4]:
        rows = np.flatnonzero(model.owner[observed] == owner)[:size]
        left_out = Queries.from_groups(model.visits, observed[rows], *group)
        left_out = left_out._replace(owner=np.array([owner]), is_left_out=True)
        owners = model.owner.copy()
        owners[observed[rows]] = -1
        totals = CustomerTotals.from_visits(model.visits, owners, len(model.windows))
        masked = build_scorer(fit, replace(model, owner=owners, totals=totals))
        anonymous = Queries.from_groups(model.visits, observed[rows], *group)

        expected = describe_all_customers(masked, anonymous).options
        actual = describe_all_customers(build_scorer(fit), left_out).options
        # The rates' normaliser is that of the whole history.
        np.testing.assert_allclose(actual.pair[..., 0], expected.pair[..., 0], atol=0.005)
        np.testing.assert_allclose(actual.pair[..., 1:], expected.pair[..., 1:], atol=1e-4)
        np.testing.assert_allclose(actual.single, expected.single, atol=1e-4)


@pytest.mark.parametrize("pool_size", [2048, 128])
def test_weighted_candidates_sum_to_all_customers(fit_masked, monkeypatch, pool_size):
    monkeypatch.setattr(retrieval, "POOL_RANGE", (pool_size, pool_size))
    fit = fit_masked(0)[0]
    model, scorer = fit.record.owner_model, build_scorer(fit)
    queries = Queries.from_single_visits(model.visits, np.flatnonzero(model.owner < 0)[:400])
    sampled = scorer.describe_candidates(
        queries, *scorer.retrieve_candidates(np.random.default_rng(0), queries)
    )
    estimate, exact = (
        special.logsumexp(x.options.offset[:, :-1], axis=1)
        for x in (sampled, describe_all_customers(scorer, queries))
    )
    ratio = np.exp(estimate - exact)
    assert ratio.std() > 0.01
    # Four standard errors: the false-alarm rate is below 0.001.
    assert abs(ratio.mean() - 1) < 4 * stats.sem(ratio) < 0.2


def test_the_basket_score_is_the_conjugate_predictive_ratio():
    mean, strength, noise = np.array([[0.25, 1.0], [4.0, 2.0], [1.0, 0.5]])
    prior = ConjugatePrior(1.0, np.zeros(0), 1, mean, strength, noise, np.ones(2))
    table = prior.tabulate_customers(np.array([4]), np.array([[3.0, 10.0]]))
    score = prior.expand_baskets(np.array([[1.0, 2.5], [0.0, 2.5]])) @ table[0]
    # The share is (3 + 1) / 8, and the mean (10 + 2) / 6 with variance 0.5 × (1 + 1 / 6).
    normal = stats.norm.logpdf(2.5, 2, np.sqrt(0.5 * 7 / 6)) - stats.norm.logpdf(
        2.5, 1, np.sqrt(0.75)
    )
    np.testing.assert_allclose(score, np.log([0.5 / 0.25, 0.5 / 0.75]) + normal, atol=1e-5)


def test_the_network_shrinks_to_the_model_with_fewer_queries():
    rng = np.random.default_rng(0)

    def simulate_options(count):
        pair = rng.standard_normal((count, 8, 6), np.float32)
        offset = rng.standard_normal((count, 9), np.float32)
        logits = offset + np.pad(pair[..., 0] + np.abs(pair[..., 1]), ((0, 0), (0, 1)))
        label = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
        return Options(pair, np.zeros((count, 1), np.float32), offset), label, logits

    options, _, true_logits = simulate_options(500)

    def measure_distances(count):
        network = train_network(rng, *simulate_options(count)[:2])
        actual = compute_probabilities(network.compute_logits(options).mean(axis=0))
        targets = map(compute_probabilities, (options.offset, true_logits))
        return [np.abs(actual - target).sum(axis=1).mean() / 2 for target in targets]

    tiny, small, large = map(measure_distances, (3, 60, 4000))
    assert tiny[0] < 0.06 < small[0] < large[0]
    assert large[1] < 0.06 < small[1] < tiny[1]
