"""Simulation of a visit log and an ad log of the same customers, whose conversions are visits."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from visitant.data.ads.log import assign_users
from visitant.errors import InputError
from visitant.numerics.arrays import Floats, Integers
from visitant.simulation.ads import SimulatedAds, simulate_ads
from visitant.simulation.visits import (
    ACTION,
    START,
    SimulatedVisits,
    solve_anonymity_intercept,
    validate_share,
)


@dataclass(frozen=True, eq=False, repr=False)
class SimulatedShop:
    """The result of `simulate_shop`.

    Attributes
    ----------
    visits, ads, complete_ads
        The observed visits and ads, and the ads with every conversion's user identified.
    """

    visits: SimulatedVisits
    ads: SimulatedAds
    complete_ads: SimulatedAds

    def __repr__(self) -> str:
        return f"{self.visits}\n{self.ads}"


def simulate_shop(
    visits: SimulatedVisits,
    *,
    anonymous_share: float = 0.45,
    channel_dependence: float = 0.0,
    process: str = "emap",
    conversions_per_user: float = 1.0,
    seed: int | None = None,
    **ad_options: Any,
) -> SimulatedShop:
    """Simulate ads for a simulated shop's customers, and add their conversions to its visits.

    The true rates, rate lifts and anonymity are updated to cover all visits. Conversions are
    independent of email, so the true activity lifts remain those of the original visits.

    Parameters
    ----------
    visits
        The result of `simulate_visits`.
    anonymous_share, channel_dependence
        The share of conversions that are anonymous, and the increase in its log odds from a user
        with no display touches to one with only display touches.
    process, conversions_per_user, seed, **ad_options
        As in `simulate_ads`, except ``users``, ``days`` and ``keep_one_in``.

    Examples
    --------
    >>> from visitant import simulate_visits
    >>> len(simulate_shop(simulate_visits(30, seed=0), seed=0).ads.segments)
    30
    """
    validate_share(anonymous_share, "anonymous_share")
    if "keep_one_in" in ad_options:
        raise InputError("simulate_shop does not take keep_one_in: every user must be kept.")
    truth, rng = visits.parameters, np.random.default_rng(seed)
    days = (visits.visits["time"].max() - START).days + 1
    ad_options |= {"process": process, "conversions_per_user": conversions_per_user}
    ads = simulate_ads(len(truth), days=days, seed=int(rng.integers(2**32)), **ad_options)
    user = ads.events["user"].array.codes
    is_conversion = (ads.events["event"] == "conversion").to_numpy()
    owner, touches = user[is_conversion], np.bincount(user[~is_conversion])
    display = np.bincount(user, ads.events["channel"] == "display") / touches
    customer_logits = np.nan_to_num(truth["logit_anonymous"].to_numpy(), neginf=0)
    log_odds = (customer_logits + channel_dependence * display)[owner]
    intercept = solve_anonymity_intercept(log_odds, np.ones(len(owner)), anonymous_share)
    anonymous_probability = special.expit(intercept + log_odds)
    is_anonymous = rng.random(len(owner)) < anonymous_probability

    intercepts = truth.filter(regex=r"^activity\[")
    intercepts = intercepts.rename(columns=lambda name: name[len("activity[") : -1])
    activities = intercepts.iloc[owner] + rng.standard_normal((len(owner), intercepts.shape[1])) > 0
    ids = pd.Index([f"p{number:07}" for number in range(1, len(owner) + 1)], name="visit")
    time, customer = ads.events["time"].array[is_conversion], truth.index[owner]
    observed = customer.where(~is_anonymous)
    purchases = pd.DataFrame({"visit": ids, "time": time, "customer": observed})
    purchases = purchases.join(activities.astype(np.int8).reset_index(drop=True))

    parameters = _add_purchase_rates(visits, owner, anonymous_probability, days / 7)
    table = pd.concat([visits.visits, purchases])
    all_visits = replace(
        visits,
        visits=table.sort_values("time", kind="stable", ignore_index=True),
        owners=pd.concat([visits.owners, pd.Series(customer, ids, name="customer")]),
        parameters=parameters,
        population=_shift_moments(visits.population, truth, parameters),
    )
    events = ads.events.assign(visit=pd.Series(ids, np.flatnonzero(is_conversion)))
    segments = ads.segments.set_axis(truth.index)
    complete_ads = replace(ads, events=assign_users(events, user, truth.index), segments=segments)
    observed_user = user.copy()
    observed_user[np.flatnonzero(is_conversion)[is_anonymous]] = -1
    observed_ads = replace(complete_ads, events=assign_users(events, observed_user, truth.index))
    return SimulatedShop(all_visits, observed_ads, complete_ads)


def _add_purchase_rates(
    visits: SimulatedVisits, owner: Integers, anonymous_probability: Floats, weeks: float
) -> pd.DataFrame:
    """Return each customer's θ after adding a constant purchase rate with its own anonymity."""
    truth, lift = visits.parameters, f"log_lift[{ACTION}]"
    purchase_rate = np.bincount(owner, minlength=len(truth)) / weeks
    anonymous_rate = np.bincount(owner, anonymous_probability, len(truth)) / weeks
    emailed = visits.marketing["customer"].value_counts().reindex(truth.index, fill_value=0) / weeks
    base_rate, lifted_rate = np.exp(truth["log_rate"]), np.exp(truth["log_rate"] + truth[lift])
    average = base_rate + emailed.clip(upper=1) * (lifted_rate - base_rate)
    anonymous = average * special.expit(truth["logit_anonymous"]) + anonymous_rate
    return truth.assign(
        log_rate=np.log(base_rate + purchase_rate),
        logit_anonymous=special.logit(anonymous / (average + purchase_rate)),
        **{lift: np.log((lifted_rate + purchase_rate) / (base_rate + purchase_rate))},
    )


def _shift_moments(population: pd.Series, before: pd.DataFrame, after: pd.DataFrame) -> pd.Series:
    """Shift and scale the population moments as the customers' parameters changed."""
    population = population.copy()
    for name in before.columns[(before != after).any() & np.isfinite(before).all()]:
        population[name] += (after[name] - before[name]).mean()
        sd = population[f"sd[{name}]"]
        population[f"sd[{name}]"] = after[name].std() * (sd / before[name].std() if sd else 1)
    return population
