"""Simulation of ad logs with known effects."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from visitant.data.ads.events import KINDS
from visitant.data.ads.log import AdLog
from visitant.data.ads.rate_segments import RateSegments
from visitant.data.read_ads import read_ads
from visitant.io.names import require_name
from visitant.numerics.arrays import Floats, Integers
from visitant.numerics.time_axis import SECONDS_PER_DAY
from visitant.simulation.ad_processes import PROCESSES
from visitant.simulation.visits import START
from visitant.validation import validate_integer, validate_number

CHANNELS = ("display", "search", "social", "video")
CREATIVES = ("display", "flash", "text", "video")
DISPLAY, SEARCH, SOCIAL, VIDEO = range(4)
# By channel: the shares of the creative types, and the price per touch.
CREATIVE_SHARES = np.array([[0.5, 0.4, 0.1, 0], [0, 0, 1, 0], [0.4, 0, 0.6, 0], [0, 0, 0, 1]])
PRICES = np.array([0.004, 0.6, 0.006, 0.02])
SIZES = np.array([0.25, 0.5, 1.0, 1.0, 1.3, 2.0])
MAX_TOUCHES = 50_000_000


@dataclass(frozen=True, eq=False, repr=False)
class SimulatedAds:
    """A simulated ad log and its ground truth: the result of `simulate_ads`.

    Attributes
    ----------
    events
        The input table of `read_ads`, in time order.
    effects
        The process's parameters, and its ``scale``: conversions per day at a relative rate of 1.
    incremental
        By channel, the expected conversions that would be lost without its touches.
    segments
        By user: ``display only``, ``search only`` or ``both``.
    """

    events: pd.DataFrame
    effects: pd.Series
    incremental: pd.Series
    segments: pd.Series

    def read(self, **options: Any) -> AdLog:
        """Read `events` into a log.

        Parameters
        ----------
        **options
            Keyword arguments of `read_ads`.
        """
        return read_ads(self.events, **options)

    def __repr__(self) -> str:
        counts = self.events["event"].value_counts()
        events = ", ".join(f"{counts[kind]:,} {kind}s" for kind in KINDS)
        return f"Simulated ad log: {len(self.segments):,} users, {events}"


def simulate_ads(
    users: int = 20_000,
    *,
    process: str = "cox",
    effects: Mapping[str, float] | None = None,
    days: int = 42,
    touches_per_user: float = 12,
    touch_shape: float = 0.6,
    conversions_per_user: float = 0.05,
    click_rate: float = 0.003,
    search_only: float = 0.02,
    search_and_display: float = 0.02,
    targeting: float = 0.0,
    keep_one_in: int = 1,
    seed: int | None = None,
) -> SimulatedAds:
    """Simulate an advertiser with display, social and video ads, and paid search.

    Parameters
    ----------
    users, days, touches_per_user, conversions_per_user
        The size of the log. Touches are heavy-tailed, and users may convert more than once.
    process, effects
        The conversion process, ``"cox"``, ``"emap"`` or ``"saturating"``, and overrides of its
        parameters, which the result's ``effects`` lists.
    touch_shape
        The gamma shape of users' expected touch counts. Smaller values give a heavier tail.
    click_rate
        The share of non-search touches that are clicks. Every search touch is a click.
    search_only, search_and_display
        The shares of users who only search, and who both search and see ads.
    targeting
        The standard deviation of users' log frailty. Social touches are proportional to frailty.
    keep_one_in
        Keep one in this many non-converters, and weight them. An equal `seed` samples the same log.
    seed
        The random seed. With None, each call gives a different log.

    Examples
    --------
    >>> list(simulate_ads(200, seed=0).incremental.index)
    ['display', 'search', 'social', 'video']
    """
    validate_integer(users, "users", 1, MAX_TOUCHES)
    for name, value, minimum, maximum in (
        ("days", days, 1, 1000),
        ("touches_per_user", touches_per_user, 1, MAX_TOUCHES / users),
        ("touch_shape", touch_shape, 0.01, 1000),
        ("conversions_per_user", conversions_per_user, 0, 100),
        ("click_rate", click_rate, 0, 1),
        ("search_only", search_only, 0, 1),
        ("search_and_display", search_and_display, 0, 1),
        ("search_only + search_and_display", search_only + search_and_display, 0, 1),
        ("targeting", targeting, 0, 3),
        ("keep_one_in", keep_one_in, 1, np.inf),
    ):
        validate_number(value, name, minimum, maximum)
    process = require_name(process, PROCESSES, "The simulator", "process")
    (compute_rates, defaults), effects = PROCESSES[process], effects or {}
    overrides = {require_name(k, defaults, process, "effect"): v for k, v in effects.items()}
    truth = pd.Series(defaults | overrides, name="value").rename_axis("parameter")

    rng = np.random.default_rng(seed)
    display_only = 1 - search_only - search_and_display
    segment = rng.choice(3, users, p=[max(display_only, 0), search_only, search_and_display])
    frailty = np.exp(targeting * rng.standard_normal(users) - targeting**2 / 2)
    touches = _draw_touches(rng, segment, frailty, days, touches_per_user, touch_shape, click_rate)

    def compute_ad_rates(exposures: pd.DataFrame) -> RateSegments:
        segments = compute_rates(exposures, days, truth)
        # Frailty multiplies the baseline if there is one, and otherwise (Cox) the whole rate.
        factor = 1 if "baseline" in truth else frailty[segments.user]
        return segments._replace(level=segments.level * factor)

    caused, zeros = compute_ad_rates(touches), np.zeros(users)
    level = frailty * truth.get("baseline", 0)
    baseline = RateSegments(np.arange(users), zeros, zeros + days, level, zeros)
    total, organic = (item.compute_expected_counts().sum() for item in (caused, baseline))
    scale = truth["scale"] = conversions_per_user * users / (total + organic)
    incremental = pd.Series(total, pd.Index(CHANNELS, name="channel"), name="conversions")
    for channel in CHANNELS:
        rates = compute_ad_rates(touches[touches["channel"] != channel])
        incremental[channel] -= rates.compute_expected_counts().sum()
    owner, day = caused.draw_events(rng, scale)
    organic_owner, organic_day = baseline.draw_events(rng, scale)
    owner, day = np.append(owner, organic_owner), np.append(day, organic_day)

    ids = pd.Index("u" + pd.Series(np.arange(1, users + 1)).astype("str").str.zfill(7), name="user")
    events = _build_event_table(touches, owner, day, rng.lognormal(4, 0.6, len(day)).round(2), ids)
    if keep_one_in > 1:
        weight = np.where(rng.random(users) < 1 / keep_one_in, keep_one_in, 0)
        weight[owner] = 1
        events["weight"] = weight[events["user"].array.codes]
        events = events[events["weight"] > 0].reset_index(drop=True)
    names = pd.Categorical.from_codes(segment, ["display only", "search only", "both"])
    return SimulatedAds(events, truth, scale * incremental, pd.Series(names, ids, name="segment"))


def _draw_touches(
    rng: np.random.Generator,
    segment: Integers,
    frailty: Floats,
    days: int,
    touches_per_user: float,
    touch_shape: float,
    click_rate: float,
) -> pd.DataFrame:
    """Draw touches, sorted by user and day. Each user has a primary channel and an active span."""
    user_count, sees_ads = len(segment), segment != 1
    primary_channel = rng.choice([DISPLAY, SOCIAL, VIDEO], user_count, p=[0.55, 0.3, 0.15])
    mix = np.array([0.55, 0, 0.3, 0.15]) * 0.3 + 0.7 * np.eye(4)[primary_channel]
    intensity = rng.gamma(touch_shape, 1 / touch_shape, (user_count, 1))
    expected = (touches_per_user - 1) * intensity * mix
    expected[:, SOCIAL] *= frailty
    counts = rng.poisson(expected)
    counts[np.arange(user_count), primary_channel] += 1
    counts *= sees_ads[:, None]
    counts[:, SEARCH] = (segment > 0) * rng.geometric(0.6, user_count)
    user, channel = np.divmod(np.repeat(np.arange(counts.size), counts.ravel()), 4)

    arrival = days * rng.beta(1, 2, user_count)
    span = (days - arrival) * rng.uniform(0.3, 1, user_count)
    day = arrival[user] + span[user] * rng.random(len(user))
    day = np.floor(day * SECONDS_PER_DAY) / SECONDS_PER_DAY
    click = (channel == SEARCH) | (rng.random(len(user)) < click_rate)
    order = np.argsort(user * (days + 1.0) + day + click / (2 * SECONDS_PER_DAY))
    user, channel, day, click = user[order], channel[order], day[order], click[order]
    creative = np.zeros(len(user), np.int8)
    uniform = rng.random(len(user))
    for bound in CREATIVE_SHARES.cumsum(axis=1).T[:-1]:
        creative += uniform >= bound[channel]
    return pd.DataFrame({"user": user, "day": day, "click": click}).assign(
        channel=pd.Categorical.from_codes(channel, CHANNELS),
        creative=pd.Categorical.from_codes(creative, CREATIVES),
        size_ratio=np.where(channel == SEARCH, 1.0, rng.choice(SIZES, len(user))),
    )


def _build_event_table(
    touches: pd.DataFrame, owner: Integers, day: Floats, value: Floats, ids: pd.Index
) -> pd.DataFrame:
    exposures = touches.assign(
        day=(touches["day"] * SECONDS_PER_DAY).round(),
        event=touches["click"].astype(np.int8),
        cost=PRICES[touches["channel"].array.codes],
    )
    seconds = np.floor(day * SECONDS_PER_DAY)
    conversions = pd.DataFrame({"user": owner, "day": seconds, "event": np.int8(2), "value": value})
    rows = pd.concat([exposures.drop(columns="click"), conversions], ignore_index=True)
    rows = rows.take(np.argsort(rows["day"].to_numpy() * 4 + rows["event"].to_numpy()))
    rows = rows.assign(
        time=START.as_unit("s") + rows["day"].to_numpy(np.int64).astype("m8[s]"),
        user=pd.Categorical.from_codes(rows["user"], ids),
        event=pd.Categorical.from_codes(rows["event"], KINDS),
    )
    order = ["time", "user", "event", "channel", "creative", "size_ratio", "cost", "value"]
    return rows[order].reset_index(drop=True)
