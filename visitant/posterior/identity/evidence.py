"""A visit fit's evidence on the owners of an ad log's anonymous conversions and clicks."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import numpy as np
import pandas as pd
from scipy import sparse, special

from visitant.data.ads.log import AdLog, assign_users, sort_events
from visitant.errors import InputError
from visitant.io.names import format_names
from visitant.numerics.arrays import Floats, Integers
from visitant.numerics.rowwise import draw_columns
from visitant.posterior.identity.likelihood_ratios import BANDS, Ratios, compute_likelihood_ratios

if TYPE_CHECKING:
    from visitant.posterior.fit import VisitFit

CANDIDATE_COUNT = 32
MAX_TIME_DIFFERENCE = pd.Timedelta(days=1)
UNKNOWN_USER, VISITOR = BANDS, BANDS + 1


@dataclass(frozen=True, eq=False)
class AdEvidence:
    """Likelihood ratios from activities, features and devices, without the visit rates.

    Visits are those that the anonymous rows name, then a placeholder for rows with none.

    Attributes
    ----------
    log
        The ad log with more users: the customers that it lacks, and a placeholder user for each
        clicked visit, used when its owner is unidentified.
    kind, log_odds
        For each user: a customer's band, `UNKNOWN_USER` or `VISITOR`, and logit δ.
    flat, extra
        A visit's ratio for a user is ``flat[visit, kind] + extra[visit, user]``.
    visit_rate
        Each user's share of the visit model's anonymous visits.
    conversion_visit, click, click_visit
        The visit of each anonymous conversion; the anonymous clicks that name one, and its index.
    """

    log: AdLog
    kind: Integers
    log_odds: Floats
    flat: Floats
    extra: sparse.csr_array
    visit_rate: Floats
    unidentified_probability: Floats
    conversion_visit: Integers
    click: Integers
    click_visit: Integers

    @classmethod
    def from_fit(cls, ads: AdLog, fit: "VisitFit") -> Self:
        """Align the visits and customers of `fit` with the rows and users of `ads`."""
        conversions = ads.conversions[ads.conversions["user"].isna()]
        anonymous_touches = ads.anonymous_touches
        click = np.flatnonzero(anonymous_touches["click"] & anonymous_touches["visit"].notna())
        named = pd.concat([conversions, anonymous_touches.iloc[click]])[["visit", "time"]].dropna()
        visits, observed_owner = _find_named_visits(named, fit)
        customers = fit.customers()
        if not customers.index.isin(ads.users.index).any():
            raise InputError(
                "No user of the ad log is a customer in the visits. They need the same ids."
            )
        click_visit = visits.get_indexer(anonymous_touches["visit"].iloc[click])
        absent = customers.index.difference(ads.users.index)
        users = ads.users.index.append([absent, "visitor of " + visits[np.unique(click_visit)]])
        user_index = users.get_indexer(customers.index)
        kind = np.where(np.arange(len(users)) < len(ads.users) + len(absent), UNKNOWN_USER, VISITOR)

        logit_anonymous = customers.get(
            "logit_anonymous", pd.Series(0.0, customers.index)
        ).to_numpy()
        deviation = np.bincount(user_index, logit_anonymous - logit_anonymous.mean(), len(users))
        share = (len(conversions) + 0.5) / (len(ads.conversions) + 1)
        rate = np.exp(customers["log_rate"].to_numpy()) * special.expit(logit_anonymous)
        visit_rate = np.bincount(user_index, rate / rate.sum(), len(users))
        prior = pd.Series(visit_rate[user_index], customers.index)
        ratios = compute_likelihood_ratios(fit.assignments(top=CANDIDATE_COUNT), prior)
        kind[user_index] = ratios.band
        flat, extra, unidentified = _select_named_visits(
            ratios, visits, observed_owner, user_index, len(users)
        )
        conversion_visit = visits.get_indexer(conversions["visit"]) % (len(visits) + 1)
        return cls(
            _extend_users(ads, users.rename("user")),
            kind,
            special.logit(share) + deviation,
            flat,
            extra,
            visit_rate,
            unidentified,
            conversion_visit,
            click,
            click_visit,
        )

    def draw_click_owners(self, rng: np.random.Generator) -> Integers:
        """An owner for each clicked visit, else -1, by the visit model alone."""
        owner, clicked = np.full(len(self.flat), -1), np.unique(self.click_visit)
        top_rates = sparse.csr_array(self.extra[clicked] * self.visit_rate)
        band_rates = (
            self.flat[clicked, :BANDS] * np.bincount(self.kind, self.visit_rate, BANDS)[:BANDS]
        )
        component = draw_columns(
            sparse.csr_array(np.column_stack([band_rates, top_rates.sum(axis=1)])), rng
        )
        owner[clicked] = draw_columns(top_rates, rng)
        for band in np.unique(component[component < BANDS]):
            rate, rows = self.visit_rate * (self.kind == band), clicked[component == band]
            owner[rows] = rng.choice(len(rate), len(rows), p=rate / rate.sum())
        unknown = rng.random(len(clicked)) < self.unidentified_probability[clicked]
        owner[clicked[unknown]] = np.flatnonzero(self.kind == VISITOR)[unknown]
        return owner

    def complete_log(self, conversion_owner: Integers, visit_owner: Integers) -> AdLog:
        """The log with these owners for its anonymous conversions and clicked visits."""
        log, users = self.log, self.log.users.index
        codes = log.histories.conversion_user.copy()
        codes[: len(conversion_owner)] = conversion_owner
        log = replace(log, conversions=sort_events(assign_users(log.conversions, codes, users)))
        if not len(self.click):
            return log
        anonymous_touches = log.anonymous_touches
        clicks = assign_users(
            anonymous_touches.iloc[self.click], visit_owner[self.click_visit], users
        )
        touches = sort_events(pd.concat([log.touches, clicks[log.touches.columns]]))
        return replace(
            log,
            touches=touches,
            anonymous_touches=anonymous_touches.drop(anonymous_touches.index[self.click]),
        )


def validate_joinable(ads: AdLog) -> None:
    """Raise `InputError` if `ads` cannot be joined to any visit fit."""
    conversions, anonymous_touches = ads.conversions, ads.anonymous_touches
    if (ads.users["weight"] != 1).any() or (conversions["weight"] != 1).any():
        raise InputError(
            "This ad log has weights, so its users are a sample, and an anonymous conversion's "
            "owner is usually not among them. Use the whole log, or leave the visits out."
        )
    named = conversions["visit"][conversions["user"].isna()].count()
    if not named + anonymous_touches["visit"][anonymous_touches["click"]].count():
        raise InputError(
            "No anonymous conversion or click names a visit, so the visits cannot help. Give the "
            "ad log a visit column with the visit log's ids, or leave the visits out."
        )
    if conversions["user"].isna().all():
        raise InputError("No conversion has a user, so nothing shows how ads lead to them.")


def _find_named_visits(named: pd.DataFrame, fit: "VisitFit") -> tuple[pd.Index, Integers]:
    """Return the distinct visit ids in `named`, and each one's observed owner or -1."""
    record = fit.record
    if not record.settings.infers_owners:
        raise InputError(f"The {record.settings.anonymous!r} baseline infers no owners. Refit it.")
    row = pd.Index(record.visits.id, "str").get_indexer(named["visit"])
    times = record.start + pd.to_timedelta(record.visits.seconds[row], "s")
    is_mismatched = (row < 0) | ((named["time"] - times).abs() > MAX_TIME_DIFFERENCE).to_numpy()
    if is_mismatched.any():
        raise InputError(
            f"The visit model was fitted on other visits: {is_mismatched.sum():,} that the ad "
            "log names are absent or over a day apart "
            f"({format_names(named['visit'][is_mismatched], 3)}). Fit it to the "
            "visits of the same period."
        )
    row = np.unique(row)
    return pd.Index(record.visits.id[row], "str"), record.visits.owner[row]


def _select_named_visits(
    ratios: Ratios,
    visits: pd.Index,
    observed_owner: Integers,
    user_index: Integers,
    user_count: int,
) -> tuple[Floats, sparse.csr_array, Floats]:
    """`AdEvidence.flat`, `extra` and `unidentified_probability` for `visits`."""
    # Stack the fit's anonymous visits, the observed-owner visits, and the placeholder.
    observed = np.flatnonzero(observed_owner >= 0)
    observed_rows, width = len(ratios.visits) + np.arange(len(observed)), ratios.flat.shape[1]
    flat = np.vstack([ratios.flat, np.zeros((len(observed), width)), np.ones(width)])
    entries = (
        np.append(ratios.extra.row, observed_rows),
        user_index[np.append(ratios.extra.col, observed_owner[observed])],
    )
    values = np.append(ratios.extra.data, np.ones(len(observed)))
    extra = sparse.csr_array((values, entries), (len(flat), user_count))
    chosen = np.append(ratios.visits.get_indexer(visits), -1) % len(flat)
    chosen[observed] = observed_rows
    return (
        flat[chosen],
        extra[chosen],
        np.pad(ratios.unidentified_probability, (0, len(observed) + 1))[chosen],
    )


def _extend_users(ads: AdLog, users: pd.Index) -> AdLog:
    tables = {
        name: assign_users(getattr(ads, name), getattr(ads, name)["user"].array.codes, users)
        for name in ("touches", "conversions", "anonymous_touches")
    }
    return replace(ads, users=pd.DataFrame({"weight": 1.0}, users), **tables)
