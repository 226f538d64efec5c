"""Sampled retrieval of candidates against exhaustive scoring."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import special

import visitant as vt
from tests.support.preference_shop import simulate_preference_shop
from visitant.candidates import retrieval
from visitant.candidates.naive_bayes import NaiveBayesModel, NaiveBayesScorer, count_features
from visitant.candidates.retrieval import select_candidates
from visitant.candidates.scoring import CandidateScorer
from visitant.imputation.scorer import retrieval as scorer_retrieval
from visitant.inference.initialization import estimate_initial_moments
from visitant.models.design import build_design
from visitant.models.tokens import read_tokens
from visitant.posterior import predictive_checks as checks

CUSTOMER_COUNT, TOP_COUNT = 2000, 16


@pytest.fixture(scope="module")
def shop():
    tables, options, owners = simulate_preference_shop(
        CUSTOMER_COUNT, stores=20, items=2000, activities=6
    )
    return vt.read_visits(**tables, **options), owners


@pytest.fixture(scope="module")
def naive_bayes(shop):
    """A naive Bayes model like that of a fit saved in format 2."""
    log, identified = shop[0], np.flatnonzero(shop[0].owners >= 0)
    features = count_features(read_tokens(log, identified), log.owners[identified], CUSTOMER_COUNT)
    weights = np.array([[0.0, 1, 0, 0]])
    features = {name: features[name]._replace(weights=weights) for name in ("trait store", "items")}
    return NaiveBayesModel(
        features, np.zeros(3), np.ones(CUSTOMER_COUNT, bool), np.zeros(CUSTOMER_COUNT, np.float32)
    )


@pytest.fixture(scope="module")
def exhaustive_fit(shop):
    return vt.VisitModel().fit(shop[0], engine="em", seed=0)


@pytest.fixture
def force_sampling(monkeypatch):
    """A function that makes each visit group sample 64 of the 2,000 customers."""

    def set_limits(**overrides):
        limits = {"MAX_EXHAUSTIVE_CUSTOMERS": 0, "MAX_EXHAUSTIVE_PAIRS": 0, "SAMPLE_SIZE": 64}
        for name, value in (limits | overrides).items():
            monkeypatch.setattr(retrieval, name, value)

    return set_limits


def build_scorer(log, naive_bayes=None):
    design = build_design(log, vt.VisitModel())
    profiles = estimate_initial_moments(design).compute_profiles(design.structure, design.schedule)
    feature_scorer = naive_bayes and NaiveBayesScorer(
        naive_bayes, read_tokens(log, design.visits[design.latent])
    )
    return CandidateScorer(
        profiles, design.schedule, CUSTOMER_COUNT, design.baskets, design.groups, feature_scorer
    )


def add_devices(log):
    """Put some anonymous visits on devices with a few logins, and some on devices with none."""
    number, anonymous = np.arange(len(log.visits)), log.owners < 0
    device = np.where(anonymous & (number % 3 == 0), 5000 + number % 400, number % 1500)
    visits = log.visits.assign(device=device.astype(str))
    visits["device"] = visits["device"].mask(number % 3 == 1)
    return replace(log, visits=visits)


def score_exhaustively(scorer):
    return scorer.score_groups(slice(0, scorer.groups.count))


def test_top_k_scores_are_exact_and_the_remainder_is_unbiased(shop, force_sampling):
    scorer = build_scorer(add_devices(shop[0]))
    force_sampling(MAX_LOSS=1)
    assert all(
        scored.score.shape[1] == 64 for scored in retrieval.retrieve_candidates(scorer, TOP_COUNT)
    )
    top_candidates, score = select_candidates(scorer, TOP_COUNT), score_exhaustively(scorer)
    assert (np.diff(top_candidates.customer) > 0).all()
    expected = np.take_along_axis(score, top_candidates.customer, 1)
    np.testing.assert_allclose(top_candidates.log_score[:, :-1], expected, atol=1e-3)

    ratio = np.exp(special.logsumexp(top_candidates.log_score, 1) - special.logsumexp(score, 1))
    limited = np.diff(scorer.groups.allowed.indptr) > 0
    assert min(limited.sum(), scorer.groups.count - scorer.groups.single_count) > 50
    np.testing.assert_allclose(ratio[limited], 1, atol=1e-3)
    # Four standard errors: the false-alarm rate is below 0.001.
    assert abs(ratio.mean() - 1) < 4 * ratio.std() / np.sqrt(len(ratio)) < 0.2


def compute_recall(scorer):
    best = score_exhaustively(scorer).argmax(axis=1)
    return (select_candidates(scorer, TOP_COUNT).customer == best[:, None]).any(1).mean()


def test_the_pilot_rejects_a_sample_whose_loss_exceeds_the_limit(shop, force_sampling):
    scorer = build_scorer(shop[0])
    force_sampling(MAX_LOSS=0)
    assert compute_recall(scorer) == 1
    force_sampling(MAX_LOSS=1)
    assert compute_recall(scorer) < 0.2


def test_a_feature_model_is_scored_exhaustively(shop, naive_bayes, force_sampling):
    force_sampling(MAX_LOSS=1)
    assert compute_recall(build_scorer(shop[0], naive_bayes)) == 1


def test_sampling_finds_all_of_a_few_present_customers(shop, force_sampling):
    log = shop[0]
    start = log.customers["start"].copy()
    start.iloc[5:] = log.visits["time"].iloc[300]
    kept = (log.owners < 5) | (log.visits["time"] >= start.iloc[5]).to_numpy()
    visits = log.visits.assign(customer=log.visits["customer"].where(kept))
    log = replace(log, visits=visits, customers=log.customers.assign(start=start))
    force_sampling(MAX_LOSS=1)
    first = select_candidates(build_scorer(log), TOP_COUNT).eligible_customers[0]
    assert first[first >= 0].tolist() == [0, 1, 2, 3, 4]


def test_a_smaller_retrieval_pool_preserves_accuracy(shop, exhaustive_fit, monkeypatch):
    log, owners = shop
    monkeypatch.setattr(scorer_retrieval, "POOL_RANGE", (256, 256))
    sampled_fit = vt.VisitModel().fit(log, engine="em", seed=0)

    def compute_scores(fit):
        table = fit.assignments(32).query("kind == 'known'")
        is_correct = table["customer"] == table["visit"].map(owners)
        first = table["rank"] == 1
        truth = (table["probability"] * is_correct).groupby(table["visit"]).sum()
        return (
            is_correct[first].mean(),
            table["probability"][first].mean(),
            np.log(truth + 1e-3).mean(),
        )

    exhaustive, sampled = compute_scores(exhaustive_fit), compute_scores(sampled_fit)
    assert exhaustive[0] > 0.4
    assert sampled != exhaustive
    assert sampled[:2] == pytest.approx(exhaustive[:2], abs=0.02)
    assert sampled[2] == pytest.approx(exhaustive[2], abs=0.1)


def test_predictive_checks_on_a_sample_match_those_on_all_customers(
    shop, exhaustive_fit, monkeypatch
):
    design = build_design(shop[0], vt.VisitModel())
    monkeypatch.setattr(checks, "MAX_SIMULATED", 1000)
    groups = checks.compute_predictive_checks(
        np.random.default_rng(0), design, exhaustive_fit.record
    )
    observed = groups["observed_data"]["visits_per_customer"].to_series()
    identified = exhaustive_fit.customers()["identified_visits"]
    assert observed.tolist() == identified[observed.index].tolist()
    assert len(observed) == 1000

    sampled = groups["posterior_predictive"].mean(["chain", "draw"])
    exhaustive = exhaustive_fit.idata["posterior_predictive"].mean(["chain", "draw"])
    assert np.corrcoef(sampled["visits_per_customer"], observed)[0, 1] > 0.8
    for name in ("anonymous_share", "activity_share"):
        np.testing.assert_allclose(sampled[name], exhaustive[name], atol=0.025)
