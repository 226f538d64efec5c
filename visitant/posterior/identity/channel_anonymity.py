"""Model selection for the dependence of anonymity on the channel.

A channel's users may have fewer identified conversions than the ad model predicts because their δ
is higher or because their rate is lower. These are the likelihood's two modes. Each is fitted as
an exponential tilt of the ad model's rate, and the Laplace marginal likelihood selects one.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from visitant.data.ads.histories import Histories
from visitant.data.ads.rate_segments import RateSegments
from visitant.numerics.arrays import Floats, Integers
from visitant.numerics.newton import run_newton
from visitant.numerics.time_axis import SECONDS_PER_DAY
from visitant.posterior.identity.candidates import ConversionCandidates

NARROW_SD, WIDE_SD = 0.2, 4.0  # priors on log ratios between channels
LOG_BAYES_FACTOR_THRESHOLD = np.log(20)  # closer hypotheses cause a warning
MAX_ITERATIONS, TOLERANCE = 30, 1e-2
AUDIENCE, TOUCH = range(2)  # features: a user's mix of channels, and the latest touch's channel


class Hypothesis(NamedTuple):
    """The prior sd of log rate ratios between audiences, and the features of logit δ."""

    audience_sd: float
    anonymity_features: int | None
    log_prior: float


NO_DIFFERENCE, RATE_DIFFERS = Hypothesis(NARROW_SD, None, 0), Hypothesis(WIDE_SD, None, 0)
ANONYMITY_DIFFERS = Hypothesis(NARROW_SD, AUDIENCE, -np.log(3))
BOTH_DIFFER = Hypothesis(WIDE_SD, AUDIENCE, -np.log(30))
ANONYMITY_BY_TOUCH = Hypothesis(NARROW_SD, TOUCH, -np.log(30))
HYPOTHESES = (NO_DIFFERENCE, RATE_DIFFERS, ANONYMITY_DIFFERS, BOTH_DIFFER, ANONYMITY_BY_TOUCH)


class Tilts(NamedTuple):
    """A normal approximation to the rate's tilt, the level of logit δ, and any dependence."""

    hypothesis: Hypothesis
    mean: Floats
    covariance: Floats
    log_posterior: float


class _ScoringState(NamedTuple):
    coefficients: Floats
    value: float
    score: Floats
    information: Floats


def compute_channel_features(
    histories: Histories, segments: RateSegments, channels: Integers
) -> Floats:
    """Segments × (1, the user's share of touches in each channel, the latest touch's channel)."""
    member = histories.channel[:, None] == channels
    counts = np.column_stack(
        [np.bincount(histories.user, m, histories.user_count) for m in member.T]
    )
    mix = counts / np.diff(histories.offsets).clip(min=1)[:, None]
    second = (segments.start * SECONDS_PER_DAY + 0.25).astype(int)
    latest = histories.find_touch_ends(segments.user, second) - 1
    # A baseline, which runs to the log's end and beyond, belongs to no touch.
    touched = (latest >= histories.offsets[segments.user]) & (
        segments.length * SECONDS_PER_DAY < histories.end + 0.75
    )
    features = np.column_stack(
        [np.ones(len(latest)), mix[segments.user], member[latest] & touched[:, None]]
    )
    # Only differences between channels count: a user with no touch is of the average channel.
    for block in np.split(features[:, 1:], 2, axis=1):
        block -= block.mean(axis=1, keepdims=True)
    return features


@dataclass(frozen=True, eq=False)
class ConversionLikelihood:
    """Identified and anonymous conversions under one rate; `log_odds` is each segment's logit δ."""

    identified: ConversionCandidates
    anonymous: ConversionCandidates
    features: Floats
    log_odds: Floats

    def fit_hypothesis(self, hypothesis: Hypothesis, start: Tilts | None) -> Tilts:
        """Find the posterior mode by Fisher scoring, from `start` if given."""
        channel_count = self.features.shape[1] // 2
        anonymity_features = self._select_anonymity_features(hypothesis)
        # An unconstrained tilt by touch approximates a refit of the ad model's weights.
        prior_sds = [hypothesis.audience_sd, WIDE_SD, WIDE_SD]
        precision = (
            np.repeat(prior_sds, [channel_count, channel_count, anonymity_features.shape[1]])
            ** -2.0
        )
        parameter_count = len(precision)

        def compute_state(coefficients: Floats) -> _ScoringState:
            value, slopes = self._compute_log_likelihood(coefficients, anonymity_features)
            return _ScoringState(
                coefficients,
                value - precision @ coefficients**2 / 2,
                slopes.sum(axis=0) - precision * coefficients,
                slopes.T @ slopes + np.diag(precision),
            )

        def compute_step(state: _ScoringState) -> Floats | None:
            step = np.linalg.solve(state.information, state.score)
            return step if step @ state.score >= TOLERANCE else None

        def try_step(state: _ScoringState, step: Floats) -> _ScoringState | None:
            trial = compute_state(state.coefficients + step)
            return trial if trial.value > state.value else None

        initial = compute_state(np.zeros(parameter_count) if start is None else start.mean)
        (mean, value, _, information), _ = run_newton(
            initial, compute_step, try_step, max_iterations=MAX_ITERATIONS, max_halvings=10
        )
        value += (np.log(precision).sum() - np.linalg.slogdet(information)[1]) / 2
        return Tilts(hypothesis, mean, np.linalg.inv(information), value + hypothesis.log_prior)

    def select_hypothesis(
        self, channels: pd.Index, audiences_alike: bool
    ) -> tuple[Tilts, list[str]]:
        """Return the most probable hypothesis's tilts, and notes for the user."""
        allowed = [e for e in HYPOTHESES if e.audience_sd == NARROW_SD or not audiences_alike]
        fits = [
            self.fit_hypothesis(hypothesis, None)
            for hypothesis in (allowed if len(channels) > 1 else [NO_DIFFERENCE])
        ]
        best = max(fits, key=lambda tilts: tilts.log_posterior)
        plausible = {
            t.hypothesis
            for t in fits
            if t.log_posterior > best.log_posterior - LOG_BAYES_FACTOR_THRESHOLD
        }
        notes = ["Anonymity is taken not to depend on the channel."]
        if best.hypothesis.anonymity_features is not None:
            odds = pd.Series(best.mean[-len(channels) :], channels)
            notes = [
                f"Anonymity depends on the channel: its odds are about {np.exp(np.ptp(odds)):.0f} "
                f"times as high for {odds.idxmax()!r} as for {odds.idxmin()!r}."
            ]
        if {ANONYMITY_DIFFERS, RATE_DIFFERS} <= plausible and best.hypothesis != NO_DIFFERENCE:
            notes.append(
                "That is in doubt: the visits can hardly tell users who hide from users who "
                "convert less, so channels' shares may be off by more than their intervals."
            )
        return best, notes

    def draw_owners(self, tilts: Tilts, rng: np.random.Generator) -> Integers:
        """The anonymous conversions' owners, under a draw of their tilt."""
        drawn = rng.multivariate_normal(tilts.mean, tilts.covariance, method="cholesky")
        multiplier, anonymous = self._compute_factors(
            drawn, self._select_anonymity_features(tilts.hypothesis)
        )
        return self.anonymous.draw_owners(multiplier * anonymous, rng)

    def _select_anonymity_features(self, hypothesis: Hypothesis) -> Floats:
        """Segments × the features of logit δ under `hypothesis`."""
        if hypothesis.anonymity_features is None:
            return self.features[:, :1]
        values = np.split(self.features[:, 1:], 2, axis=1)[hypothesis.anonymity_features]
        return np.hstack([self.features[:, :1], values])

    def _compute_factors(
        self, coefficients: Floats, anonymity_features: Floats
    ) -> tuple[Floats, Floats]:
        """Each segment's rate multiplier and δ."""
        tilt, dependence = np.split(coefficients, [self.features.shape[1] - 1])
        odds = (self.log_odds + anonymity_features @ dependence).clip(-30, 30)
        return np.exp((self.features[:, 1:] @ tilt).clip(-30, 30)), special.expit(odds)

    def _compute_log_likelihood(
        self, coefficients: Floats, anonymity_features: Floats
    ) -> tuple[float, Floats]:
        """The total log likelihood given the conversions' times, and each conversion's gradient."""
        multiplier, anonymous = self._compute_factors(coefficients, anonymity_features)
        tilted, total, slopes = self.features * multiplier[:, None], 0.0, []
        share_gradient = anonymity_features * (multiplier * anonymous * (1 - anonymous))[:, None]
        kinds = (self.identified, 1 - anonymous, -1), (self.anonymous, anonymous, 1)
        for candidates, share, sign in kinds:
            total_rate = candidates.sum_rates(tilted).sum(axis=1)
            matching = np.hstack(
                [
                    candidates.sum_weighted_rates(tilted * share[:, None]),
                    sign * candidates.sum_weighted_rates(share_gradient),
                ]
            )
            is_possible = (matching[:, 0] > 0) & (total_rate[:, 0] > 0)
            matching, total_rate = matching[is_possible], total_rate[is_possible]
            total += np.log(matching[:, 0] / total_rate[:, 0]).sum()
            slope = matching[:, 1:] / matching[:, :1]
            slope[:, : total_rate.shape[1] - 1] -= total_rate[:, 1:] / total_rate[:, :1]
            slopes.append(slope)
        return total, np.vstack(slopes)
