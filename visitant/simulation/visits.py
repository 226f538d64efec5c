"""Simulation of visit logs with known owners and parameters."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import optimize, special

from visitant.data.read_visits import read_visits
from visitant.data.visits.log import VisitLog
from visitant.errors import InputError
from visitant.io.names import require_name
from visitant.numerics.arrays import Floats
from visitant.numerics.time_axis import SECONDS_PER_DAY
from visitant.validation import validate_integer, validate_number

START = pd.Timestamp("2024-01-01")
ACTION = "email"
WEEKDAY_RATES = np.array([0.9, 0.85, 0.9, 0.95, 1.1, 1.3, 1.0])
RATE_SD = 0.6
RATE_PER_AGE_SD = 0.2
DAYS_PER_RADIAN = 58.1  # of the annual seasonality


@dataclass(frozen=True, eq=False, repr=False)
class SimulatedVisits:
    """Simulated input tables and their ground truth: the result of `simulate_visits`.

    Attributes
    ----------
    visits, customers, marketing
        The input tables of `read_visits`.
    owners
        The true customer of each visit, indexed by visit.
    parameters, population
        Each customer's θ, and the population's means and ``sd[...]``, named as in
        `VisitFit.population`.
    """

    visits: pd.DataFrame
    customers: pd.DataFrame
    marketing: pd.DataFrame
    owners: pd.Series
    parameters: pd.DataFrame
    population: pd.Series

    def read(self, **options: Any) -> VisitLog:
        """Read the tables into a log.

        Parameters
        ----------
        **options
            Keyword arguments of `read_visits`, such as ``customers=None``.
        """
        marketing = self.marketing if len(self.marketing) else None
        options = {"customers": self.customers, "marketing": marketing} | options
        return read_visits(self.visits, **options)

    def __repr__(self) -> str:
        anonymous = self.visits["customer"].isna().mean()
        return (
            f"Simulated log: {len(self.visits):,} visits by {len(self.customers):,} customers, "
            f"{anonymous:.0%} anonymous"
        )


def simulate_visits(
    customers: int = 400,
    *,
    visits_per_customer: float = 15,
    activities: int = 25,
    weeks: int = 26,
    anonymous_share: float = 0.45,
    anonymity_sd: float = 1.0,
    anonymity_correlation: float = 0.0,
    correlated_with: str = "activity[a01]",
    activity_range: tuple[float, float] = (0.1, 0.6),
    activity_correlation: float = 0.2,
    taste_sd: float = 0.7,
    response_sd: float = 0.5,
    log_lift: float = 0.4,
    activity_lift: float | None = 0.3,
    means: Mapping[str, float] | None = None,
    emailed_share: float = 0.3,
    targeting: float = 0.0,
    season: float = 0.2,
    seed: int | None = None,
) -> SimulatedVisits:
    """Simulate a shop that emails its customers. The defaults are the size of Novak's studies.

    Parameters
    ----------
    customers, visits_per_customer, activities, weeks
        The size of the log.
    anonymous_share, anonymity_sd
        The expected share of anonymous visits, and the between-customer sd of logit δ.
    anonymity_correlation, correlated_with
        The correlation of logit δ with one other parameter, such as ``"log_lift[email]"``.
    activity_range, activity_correlation
        The shares of visits with the least and the most frequent activity, and the correlation of
        any two activities' utilities within a visit.
    taste_sd, response_sd
        The between-customer sd of the activity intercepts, and of the effects of email.
    log_lift, activity_lift
        Email's mean effect on the log visit rate, and on every second activity's utility. With
        ``activity_lift=None``, email affects no activity.
    means
        Overrides of the mean activity intercepts or lifts, such as ``{"activity[a01]": -0.5}``.
    emailed_share, targeting
        The median customer's share of weeks with an email, and the increase in its log odds per
        standard deviation of the log visit rate.
    season
        The amplitude of the annual seasonality in the log visit rate.
    seed
        The random seed. With None, each call gives a different log.

    Examples
    --------
    >>> list(simulate_visits(20, activities=2, seed=0).read().activities)
    ['a01', 'a02']
    """
    validate_integer(customers, "customers")
    validate_integer(weeks, "weeks")
    validate_integer(activities, "activities", 0)
    validate_number(visits_per_customer, "visits_per_customer", exclusive=True)
    validate_number(anonymity_correlation, "anonymity_correlation", -1, 1)
    validate_share(anonymous_share, "anonymous_share")
    validate_share(emailed_share, "emailed_share")
    validate_share(activity_correlation, "activity_correlation")
    rng = np.random.default_rng(seed)
    names = [f"a{number:02}" for number in range(1, activities + 1)]
    intercepts = [f"activity[{name}]" for name in names]
    lifts = [] if activity_lift is None else [f"activity_lift[{ACTION},{name}]" for name in names]
    lift = f"log_lift[{ACTION}]"

    shares = np.geomspace(*activity_range[::-1], activities)
    mean = pd.Series(0.0, [*intercepts, *lifts, lift, "logit_anonymous", "log_rate"])
    mean[intercepts] = special.ndtri(shares) * np.hypot(1, taste_sd)
    mean[lifts[::2]] = activity_lift or 0.0
    mean[lift] = log_lift
    for name, value in (means or {}).items():
        mean[require_name(name, [*intercepts, *lifts], "The simulator", "mean")] = value
    sd = pd.Series(response_sd, mean.index, float)
    sd[intercepts], sd["logit_anonymous"], sd["log_rate"] = taste_sd, anonymity_sd, RATE_SD

    ids = pd.Index([f"c{number:06}" for number in range(1, customers + 1)], name="customer")
    standard = pd.DataFrame(rng.standard_normal((customers, len(mean))), ids, mean.index)
    if anonymity_correlation:
        if correlated_with not in standard:
            raise InputError(f"correlated_with={correlated_with!r} is not a simulated parameter.")
        residual = np.sqrt(1 - anonymity_correlation**2) * standard["logit_anonymous"]
        standard["logit_anonymous"] = residual + anonymity_correlation * standard[correlated_with]
    age = rng.standard_normal(customers)
    age -= age.mean()
    deviation = standard * sd
    deviation["log_rate"] += RATE_PER_AGE_SD * age

    log_odds = special.logit(emailed_share) + targeting * standard["log_rate"].to_numpy()
    emailed = rng.random((customers, weeks)) < special.expit(log_odds)[:, None]
    seasonal = np.cos(np.arange(7 * weeks) / DAYS_PER_RADIAN)
    calendar = np.tile(WEEKDAY_RATES, weeks) * np.exp(season * seasonal)
    calendar = (calendar / calendar.mean()).reshape(weeks, 7)
    response = np.exp(log_lift + deviation[[lift]].to_numpy())
    expected = np.exp(deviation[["log_rate"]].to_numpy()) * np.where(emailed, response, 1)
    expected *= calendar.mean(axis=1)
    mean["log_rate"] = np.log(visits_per_customer * customers / expected.sum())
    logits, visit_counts = deviation["logit_anonymous"].to_numpy(), expected.sum(axis=1)
    mean["logit_anonymous"] = solve_anonymity_intercept(logits, visit_counts, anonymous_share)
    theta = deviation + mean

    counts = rng.poisson(expected * np.exp(mean["log_rate"]))
    owner, week = np.divmod(np.repeat(np.arange(counts.size), counts.ravel()), weeks)
    days = 7 * week + rng.choice(7, len(week), p=WEEKDAY_RATES / 7) + rng.random(len(week))
    order = np.argsort(days)
    owner, week, days = owner[order], week[order], days[order]

    utility = theta[intercepts].to_numpy()[owner]
    if lifts:
        utility += emailed[owner, week, None] * theta[lifts].to_numpy()[owner]
    utility += np.sqrt(activity_correlation) * rng.standard_normal((len(owner), 1))
    utility += np.sqrt(1 - activity_correlation) * rng.standard_normal(utility.shape)
    probability = special.expit(theta["logit_anonymous"].to_numpy())
    is_anonymous = rng.random(len(owner)) < probability[owner]

    visit_ids = pd.Index([f"v{number:07}" for number in range(1, len(owner) + 1)], name="visit")
    time = START + pd.to_timedelta((days * SECONDS_PER_DAY).astype(int), "s")
    columns = {"visit": visit_ids, "time": time, "customer": ids[owner].where(~is_anonymous)}
    columns |= dict(zip(names, (utility > 0).astype(np.int8).T, strict=True))
    recipient, send_week = np.nonzero(emailed)
    send_time = START + pd.to_timedelta(7 * send_week, "D")
    return SimulatedVisits(
        visits=pd.DataFrame(columns),
        customers=pd.DataFrame({"customer": ids, "age": (45 + 10 * age).round(1)}),
        marketing=pd.DataFrame({"time": send_time, "customer": ids[recipient], "action": ACTION}),
        owners=pd.Series(ids[owner], visit_ids, name="customer"),
        parameters=theta,
        population=pd.concat([mean, sd.rename("sd[{}]".format)]).rename_axis("parameter"),
    )


def validate_share(value: float, name: str) -> None:
    """Require a number in [0, 1)."""
    if validate_number(value, name, 0, 1) == 1:
        raise InputError(f"{name} must be below 1.")


def solve_anonymity_intercept(deviation: Floats, visits: Floats, share: float) -> float:
    """Return the mean of logit δ at which the expected share of anonymous visits is `share`."""

    def compute_error(intercept: float) -> float:
        return float(np.average(special.expit(intercept + deviation), weights=visits)) - share

    return float(optimize.brentq(compute_error, -99, 99)) if share else -np.inf
