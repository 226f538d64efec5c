"""Fit the owner model to a log, given the hierarchical fit of its observed-owner visits."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import special

from visitant.imputation.assignment import TrainingScores
from visitant.imputation.frequency import FrequencyFit, fit_frequencies
from visitant.imputation.label_shift import (
    FIRST_ACTION,
    NO_HISTORY,
    MomentSamples,
    ShiftPosterior,
    fit_label_shift,
)
from visitant.imputation.outsiders import fit_odds_factor, floor_no_history
from visitant.imputation.owner_model import OwnerModel, number_private_devices
from visitant.imputation.sample_scores import (
    describe_true_owners,
    score_anonymous,
    score_identified,
)
from visitant.imputation.scorer.conjugate import build_conjugate_prior
from visitant.imputation.scorer.exposure import Targeting
from visitant.imputation.scorer.history import CustomerTotals
from visitant.imputation.scorer.missed_owners import MissedOwners
from visitant.imputation.scorer.network import FOLD_COUNT
from visitant.imputation.scorer.owner_scorer import (
    MAX_TRAINING_VISITS,
    OwnerScorer,
    ScorerWeights,
    compute_inclusion,
)
from visitant.imputation.scorer.queries import Queries
from visitant.imputation.scorer.visit_table import Vocabulary, read_token_columns, read_visit_table
from visitant.models.design import Design
from visitant.models.estimates import Draw
from visitant.models.marketing import compute_exposed_shares
from visitant.numerics.time_axis import SECONDS_PER_WEEK

SHIFT_DRAWS = 32  # over which the owners' probabilities are averaged
# Reused weights have seen the visits that fit the label shift, which matters in a smaller log.
MIN_REUSED_VISITS = 2000


class AnonymityFit(NamedTuple):
    """The posterior of anonymity, and the identified visits on which to evaluate it."""

    shift: ShiftPosterior
    frequencies: FrequencyFit
    samples: MomentSamples
    is_by_device: bool  # whether the frequency model counts devices, and not visits

    def compute_no_history_share(self, shift: NDArray[Any]) -> NDArray[np.float64]:
        """For each draw of the coefficients, the share of anonymous visits with no history."""
        traits, group = np.unique(self.samples.traits, axis=0, return_inverse=True)
        weight = np.exp(shift @ traits.T) * np.bincount(group, np.exp(self.samples.log_weight))
        # A pseudo-count of 1/2 covers logs in which no customer has exactly one visit.
        no_history = weight @ traits[:, NO_HISTORY] + np.exp(shift[:, NO_HISTORY]) / 2
        return np.asarray(no_history / (weight @ (1 - traits[:, NO_HISTORY]) + no_history + 0.5))


def build_owner_model(design: Design, draws: Draw) -> OwnerModel:
    """An untrained model with no label shift. `draws` are of the hierarchical fit."""
    log, customer_count = design.log, len(design.customers)
    rows = np.arange(len(log.visits))
    columns = read_token_columns(log, rows, design.settings.clues is not False)
    vocabulary = Vocabulary.from_columns(columns)
    tokens = vocabulary.encode_columns(columns, len(rows))
    visits = read_visit_table(log, rows, log.start, design.outcomes, tokens)
    owner = np.full(len(rows), -1)
    owner[design.visits[: design.observed_count]] = design.observed_owner
    totals = CustomerTotals.from_visits(visits, owner, customer_count)
    return OwnerModel(
        vocabulary=vocabulary,
        prior=build_conjugate_prior(design, draws),
        totals=totals,
        targeting=_describe_targeting(design, totals),
        windows=design.windows[:customer_count],
        length=int(design.calendar.edges[-1]),
        visits=visits,
        owner=owner,
        device=number_private_devices(log.visits["device"], owner),
        shift=np.zeros((1, FIRST_ACTION + 2 * len(design.structure.arrival_effects))),
        roster_share=_estimate_roster_share(design, totals, np.sum(totals.visit_count == 1)),
        outsider_odds=0.0,
    )


def get_reusable_weights(
    previous: OwnerModel | None, design: Design, model: OwnerModel
) -> ScorerWeights | None:
    """The weights of `previous`, if they suit the features of `model`; tokens may be new."""
    if previous is None or previous.weights is None:
        return None
    has_same_columns = list(previous.vocabulary.values) == list(model.vocabulary.values)
    # Weights that were trained on no device would extrapolate to one.
    has_first_devices = design.groups.device_count > 0 and not (previous.device >= 0).any()
    is_large = previous.totals.visit_count.sum() >= MIN_REUSED_VISITS
    return previous.weights if has_same_columns and is_large and not has_first_devices else None


def train_owner_model(
    rng: np.random.Generator, design: Design, model: OwnerModel, scorer: OwnerScorer
) -> tuple[OwnerModel, AnonymityFit, TrainingScores]:
    """Train the scorer unless it has weights, then fit the label shift and the outsiders' odds.

    The latent-owner queries that this scores are returned, so that none is scored twice.
    """
    groups = design.groups
    labelled, inclusion_scale = model.sample_training_queries(rng, groups.device_count > 0)
    weights = scorer.weights or scorer.train_weights(rng, labelled, inclusion_scale)
    scorer, network = scorer.with_weights(weights), weights.network

    # Where whole devices are anonymous, they are compared with whole devices left out.
    device_share = np.mean(groups.group_index >= groups.single_count)
    observed_share = np.mean(model.device[model.owner >= 0] >= 0)
    is_by_device = bool(min(device_share, observed_share) > 0.5)
    matched = np.flatnonzero(labelled.is_device == is_by_device)
    identified = labelled.select_queries(matched)
    if is_by_device:
        devices = slice(groups.single_count, None)
        anonymous = build_latent_queries(design, model).select_queries(devices)
        inclusion, counts = _compare_sizes(identified.sizes, anonymous.sizes), _count_devices(model)
    else:
        anonymous = Queries.from_single_visits(model.visits, design.visits[design.latent])
        counts = model.totals.visit_count
        inclusion = compute_inclusion(counts[identified.owner] - 1, inclusion_scale)
    latent_share = anonymous.query_count / (anonymous.query_count + counts.sum())
    sample = rng.permutation(anonymous.query_count)[:MAX_TRAINING_VISITS]
    anonymous = anonymous.select_queries(sample)
    # Both samples are scored by one fold at a time, an identified query by the fold without it.
    expected, logits, log_weight, option = score_identified(
        rng, scorer, network, identified, matched % FOLD_COUNT
    )
    missed = MissedOwners()
    if scorer.has_sampled_pool:
        missed = MissedOwners.from_labels(logits, log_weight, option, 1 / inclusion)
    anonymous_expected, scored = score_anonymous(rng, scorer, network, anonymous)
    group = sample + groups.single_count * is_by_device
    reusable = np.flatnonzero(is_by_device | (sample < groups.single_count))
    cache = TrainingScores(np.full(groups.count, -1), scored, missed)
    cache.row[group[reusable]] = reusable
    cache.row[np.diff(groups.allowed.indptr) > 0] = -1

    identified_rows = identified.first_rows
    is_flagged = np.full(len(identified_rows), bool(design.settings.outsiders))
    if design.density_ratio is not None:
        is_flagged = design.density_ratio.is_out_of_distribution(design.log, identified_rows)
    is_anonymous_flagged = np.isin(anonymous.first_rows, design.out_of_distribution_visits)
    base_odds = np.exp(scorer.no_history_log_odds)
    odds_factor, outsider = fit_odds_factor(
        floor_no_history(anonymous_expected[:, NO_HISTORY], base_odds),
        is_anonymous_flagged,
        floor_no_history(expected[:, NO_HISTORY], base_odds)[is_flagged],
        special.softmax(-np.log(inclusion))[is_flagged],
    )
    is_customer = rng.random(anonymous.query_count) >= outsider
    is_customer |= ~is_customer.any()
    samples = MomentSamples(
        describe_true_owners(scorer, identified),
        expected,
        np.log(identified.sizes / inclusion),
        identified.owner,
        identified.visits.seconds[identified.first_rows] // SECONDS_PER_WEEK,
        anonymous_expected[is_customer],
        anonymous.sizes[is_customer],
        anonymous.visits.seconds[anonymous.first_rows][is_customer] // SECONDS_PER_WEEK,
    )

    share = special.expit(special.logit(latent_share) + np.log(is_customer.mean()))
    latent_count = share / (1 - share) * counts.sum()
    frequencies = fit_frequencies(rng, counts, share)
    posterior = fit_label_shift(samples, frequencies, share, design.settings.priors)
    anonymity = AnonymityFit(posterior, frequencies, samples, is_by_device)
    spread_index, shift = posterior.draw_coefficients(rng, 64 * SHIFT_DRAWS)
    unseen_visits = latent_count * anonymity.compute_no_history_share(shift)
    unseen_count = np.median(unseen_visits / frequencies.unseen_visit_mean[spread_index, 0])
    # The draws are stratified by the share that they give to customers with no history.
    shift = _match_moments(shift[np.argsort(unseen_visits)[32::64]], shift)
    # Divide out the factor by which no-history customers are overrepresented in all visits.
    unshifted_share = anonymity.compute_no_history_share(0 * shift[:1])[0]
    customer_factor = np.median(unseen_visits) / latent_count / unshifted_share
    outsider_odds = max(odds_factor / max(customer_factor, 1) - 1, 0)
    roster_share = _estimate_roster_share(design, model.totals, unseen_count)
    model = replace(model, weights=weights, shift=rng.permutation(shift), roster_share=roster_share)
    return replace(model, outsider_odds=float(outsider_odds)), anonymity, cache


def build_latent_queries(design: Design, model: OwnerModel) -> Queries:
    """One query for each visit group of `design`."""
    groups, rows = design.groups, design.visits[design.latent]
    return Queries.from_groups(model.visits, rows, groups.group_index, groups.single_count)


def _match_moments(sample: NDArray[Any], draws: NDArray[Any]) -> NDArray[np.float64]:
    """Move a small `sample` to the mean of `draws`; to their covariance too, if it has the rank."""
    deviation = sample - sample.mean(axis=0)
    if 2 * sample.shape[1] <= len(sample):
        # The nearest points with that covariance: the orthogonal Procrustes solution.
        values, vectors = np.linalg.eigh(np.cov(draws.T))
        root = vectors * np.sqrt(values.clip(min=0)) @ vectors.T
        left, _, right = np.linalg.svd(deviation @ root, full_matrices=False)
        deviation = np.sqrt(len(sample)) * left @ right @ root * (draws.std(axis=0) > 0)
    return np.asarray(draws.mean(axis=0) + deviation)


def _describe_targeting(design: Design, totals: CustomerTotals) -> Targeting:
    actions = design.structure.arrival_effects
    is_triggered = np.isin(actions, design.triggered)
    shares = compute_exposed_shares(design.schedule, design.open_exposure)
    shares = shares[: len(design.customers), actions]
    shares -= np.average(shares, 0, totals.visit_count)
    return Targeting((shares * ~is_triggered).astype(np.float32), is_triggered)


def _compare_sizes(
    sizes: NDArray[np.intp], anonymous_sizes: NDArray[np.intp]
) -> NDArray[np.float64]:
    """How overrepresented each device size is; small devices are likeliest never to log in."""
    band, anonymous_band = (np.log2(x).astype(int) for x in (sizes, anonymous_sizes))
    anonymous_count = np.bincount(anonymous_band, minlength=band.max() + 1)[band]
    return np.asarray(np.bincount(band)[band] / (anonymous_count + 0.01))


def _count_devices(model: OwnerModel) -> NDArray[np.int64]:
    """Each customer's private devices; their visits on no private device count as one more."""
    pairs = np.unique(np.column_stack([model.owner, model.device])[model.owner >= 0], axis=0)
    return np.bincount(pairs[:, 0], minlength=len(model.windows))


def _estimate_roster_share(design: Design, totals: CustomerTotals, unseen_count: float) -> float:
    """The share of the `unseen_count` never-identified visitors who are in the input tables.

    It is at most the share among customers with one visit, since identifying may be what adds a
    customer to a table. The share is uniform up to that bound, and this is its mean.
    """
    if design.settings.roster:
        return 1.0
    log, counts = design.log, totals.visit_count
    if counts.all():
        return 0.0
    is_in_roster = np.isin(np.arange(len(counts)), design.sends.customer)
    is_in_roster |= log.demographics.notna().any(axis=1).to_numpy()
    # A customers table with only ids is detectable only through customers with no visit.
    rates = [(is_in_roster[x].sum() + 0.5) / (x.sum() + 1) for x in (counts == 1, counts == 0)]
    roster_count = np.sum(counts == 0)
    return float(min(rates[0] / rates[1], roster_count / (unseen_count + 0.5), 1)) / 2
