"""Stochastic imputation that alternates between anonymous rows' owners and an ad model's fit."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from visitant.data.ads.histories import NO_EVENT, Histories
from visitant.data.ads.log import AdLog
from visitant.data.ads.rate_segments import RateSegments
from visitant.errors import InputError
from visitant.numerics.arrays import Floats, Integers
from visitant.numerics.time_axis import SECONDS_PER_DAY
from visitant.posterior.identity.candidates import ConversionCandidates
from visitant.posterior.identity.channel_anonymity import (
    ConversionLikelihood,
    compute_channel_features,
)
from visitant.posterior.identity.evidence import UNKNOWN_USER, VISITOR, AdEvidence

WARMUP_ITERATIONS = 4


@dataclass(frozen=True, eq=False, repr=False)
class Identity:
    """A visit model's evidence on an ad log's anonymous rows; pass it as ``identity=``."""

    ads: AdLog
    evidence: AdEvidence
    draws: int
    seed: int
    audiences_alike: bool = False
    notes: tuple[str, ...] = ()

    def fit_completed_logs[Fit](
        self,
        ads: AdLog,
        fit: Callable[[AdLog], Fit],
        rate: Callable[[Fit, AdLog, np.random.Generator], RateSegments],
    ) -> tuple[list[Fit], tuple[str, ...]]:
        """Return fits to `draws` completed logs, and notes for the user.

        A conversion's owner is drawn ∝ the previous fit's `rate` × δ × the likelihood ratio. The
        visit model's probabilities ignore the ads, so they alone would shrink every effect.
        """
        if ads is not self.ads:
            raise InputError("This identity belongs to another ad log. Call identify on this one.")
        evidence, rng = self.evidence, np.random.default_rng(self.seed)
        is_latent = ~np.isin(evidence.conversion_visit, evidence.click_visit)
        owner, channels = np.full(len(is_latent), -1), ads.histories.top_channels
        fits, tilts, anonymity_notes, fitted = [], None, list[str](), None
        for iteration in range(WARMUP_ITERATIONS + self.draws):
            click_owner = evidence.draw_click_owners(rng)
            owner[~is_latent] = click_owner[evidence.conversion_visit[~is_latent]]
            if is_latent.any():
                log = evidence.complete_log(owner, click_owner)
                fitted = fit(log) if fitted is None else fitted
                segments = self._add_baseline_segments(rate(fitted, log, rng), log.histories)
                features = compute_channel_features(log.histories, segments, channels)
                candidates = (
                    self._build_identified_candidates(segments),
                    self._build_anonymous_candidates(segments, is_latent),
                )
                likelihood = ConversionLikelihood(
                    *candidates, features, evidence.log_odds[segments.user]
                )
                if tilts is None or iteration == WARMUP_ITERATIONS - 1:
                    names = ads.histories.channels[channels]
                    tilts, anonymity_notes = likelihood.select_hypothesis(
                        names, self.audiences_alike
                    )
                else:
                    tilts = likelihood.fit_hypothesis(tilts.hypothesis, tilts)
                owner[is_latent] = likelihood.draw_owners(tilts, rng)
            if is_latent.any() or iteration >= WARMUP_ITERATIONS:
                fits.append(fitted := fit(evidence.complete_log(owner, click_owner)))
        notes = (
            f"Owners are drawn {self.draws} times for {self._describe_counts()}.",
            *self.notes,
            *anonymity_notes,
        )
        return fits[-self.draws :], notes

    def _add_baseline_segments(self, segments: RateSegments, histories: Histories) -> RateSegments:
        """Add the rate before each user's first touch, which the ad models omit; sort by user."""
        end = histories.end + 1
        user = np.flatnonzero(self.evidence.kind != VISITOR)
        days = (
            np.where(histories.first_touch == NO_EVENT, end, histories.first_touch)[user]
            / SECONDS_PER_DAY
        )
        count = np.count_nonzero(~histories.is_attributable & (histories.conversion_user >= 0))
        zeros = np.zeros(len(user))
        untouched = RateSegments(
            user, zeros, days, zeros + (count + 0.5) / max(days.sum(), 1), zeros
        )
        joined = RateSegments.concatenate_segments(segments, untouched)
        joined = joined._replace(length=joined.length.clip(max=end / SECONDS_PER_DAY))
        return joined.select_rows(np.argsort(joined.user, kind="stable"))

    def _build_identified_candidates(self, segments: RateSegments) -> ConversionCandidates:
        histories, evidence = self.ads.histories, self.evidence
        rows = np.flatnonzero(histories.conversion_user >= 0)
        rows = rows[np.argsort(histories.conversion_seconds[rows], kind="stable")]
        entries = np.ones(len(rows)), (np.arange(len(rows)), histories.conversion_user[rows])
        indicators = sparse.csr_array(entries, (len(rows), len(evidence.kind)))
        return self._build_candidates(
            segments, rows, np.zeros((len(rows), UNKNOWN_USER + 1)), indicators
        )

    def _build_anonymous_candidates(
        self, segments: RateSegments, is_latent: np.ndarray
    ) -> ConversionCandidates:
        evidence, visit = self.evidence, self.evidence.conversion_visit[is_latent]
        rows = np.flatnonzero(is_latent)  # Anonymous conversions come first, in time order.
        return self._build_candidates(segments, rows, evidence.flat[visit], evidence.extra[visit])

    def _build_candidates(
        self, segments: RateSegments, rows: Integers, flat: Floats, extra: sparse.csr_array
    ) -> ConversionCandidates:
        # The 0.25 s offset keeps rounding from putting a conversion before a simultaneous touch.
        day = (self.ads.histories.conversion_seconds[rows] + 0.25) / SECONDS_PER_DAY
        kind = self.evidence.kind[segments.user].clip(max=UNKNOWN_USER)
        return ConversionCandidates.from_segments(segments, kind, day, flat, extra)

    def _describe_counts(self) -> str:
        conversions, clicks = len(self.evidence.conversion_visit), len(self.evidence.click)
        return f"{conversions:,} anonymous conversions" + f" and {clicks:,} clicks" * bool(clicks)

    def __repr__(self) -> str:
        return "\n".join([f"Evidence on the owners of {self._describe_counts()}", *self.notes])
