"""The generative processes that map touches to conversion rates."""

from collections.abc import Callable

import numpy as np
import pandas as pd

from visitant.data.ads.rate_segments import RateSegments
from visitant.numerics.arrays import Floats, Integers, mark_group_ends

# The dissertation's table 4.2, under the names that `fit_conversions` gives its coefficients.
COX_EFFECTS = {
    "creative[flash]": 0.2,
    "creative[text]": 0.53,
    "creative[video]": 0.7,
    "click": 4.25,
    "previous_clicks": 0.351,
    "click:previous_clicks": -0.4,
    "log_size": 0.327,
    "log_touches": 0.1,
    "recency": -0.013,
}
_CREATIVE_WEIGHTS = {"display": 1.0, "flash": 1.25, "text": 0.5, "video": 3.0}
_WEIGHTS = {f"weight[{name}]": weight for name, weight in _CREATIVE_WEIGHTS.items()}
# ``baseline`` is in display impressions of age 0.
EMAP_EFFECTS = dict(_WEIGHTS, click=6.0, size=0.4, recency=0.7, order=0.3, baseline=0.5)
SATURATING_EFFECTS = dict(_WEIGHTS, click=25.0, half_life_days=2.0, power=0.6, baseline=0.3)
VIEW_DAYS, CLICK_DAYS = 7.0, 30.0


def compute_cox_rates(touches: pd.DataFrame, days: float, effects: pd.Series) -> RateSegments:
    """The rate depends on the last touch and the cumulative counts (eq. 4.37)."""
    click, previous_clicks = touches["click"].to_numpy(), _count_previous_clicks(touches)
    log_rate = (
        _get_creative_effects(touches, effects, "creative")
        + click * (effects["click"] + effects["click:previous_clicks"] * previous_clicks)
        + effects["previous_clicks"] * previous_clicks
        + effects["log_size"] * np.log(touches["size_ratio"].to_numpy())
        + effects["log_touches"] * np.log1p(touches.groupby("user").cumcount().to_numpy())
    )
    return _build_segments(touches, days, np.exp(log_rate), -effects["recency"])


def compute_emap_rates(touches: pd.DataFrame, days: float, effects: pd.Series) -> RateSegments:
    """Each touch adds its Engagement Mapping score to the rate."""
    click, day = touches["click"].to_numpy(), touches["day"].to_numpy()
    size = 1 + effects["size"] * (touches["size_ratio"].to_numpy() - 1)
    level = np.where(
        click,
        effects["click"] * (1 - effects["order"]) ** _count_previous_clicks(touches),
        _get_creative_effects(touches, effects, "weight") * size,
    )
    length = np.minimum(np.where(click, CLICK_DAYS, VIEW_DAYS), days - day)
    decay = np.where(click, 0, -np.log1p(-effects["recency"]) / VIEW_DAYS)
    return RateSegments(touches["user"].to_numpy(), day, length, level, decay)


def compute_adstock_rates(touches: pd.DataFrame, days: float, effects: pd.Series) -> RateSegments:
    """The rate is a concave power of an adstock that decays exponentially, clicks included."""
    decay, day = np.log(2) / effects["half_life_days"], touches["day"].to_numpy()
    weight = _get_creative_effects(touches, effects, "weight")
    added = np.where(touches["click"], effects["click"], weight)
    age = day - touches.groupby("user")["day"].transform("first").to_numpy()
    cumulative = pd.Series(added * np.exp(decay * age)).groupby(touches["user"].to_numpy()).cumsum()
    stock = cumulative.to_numpy() * np.exp(-decay * age)
    return _build_segments(touches, days, stock ** effects["power"], decay * effects["power"])


type Process = Callable[[pd.DataFrame, float, pd.Series], RateSegments]

PROCESSES: dict[str, tuple[Process, dict[str, float]]] = {
    "cox": (compute_cox_rates, COX_EFFECTS),
    "emap": (compute_emap_rates, EMAP_EFFECTS),
    "saturating": (compute_adstock_rates, SATURATING_EFFECTS),
}


def _count_previous_clicks(touches: pd.DataFrame) -> Integers:
    return np.asarray(touches.groupby("user")["click"].cumsum() - touches["click"])


def _get_creative_effects(touches: pd.DataFrame, effects: pd.Series, kind: str) -> Floats:
    creative = touches["creative"].array
    values = [effects.get(f"{kind}[{name}]", 0.0) for name in creative.categories]
    return np.asarray(np.array(values)[creative.codes])


def _build_segments(
    touches: pd.DataFrame, days: float, level: Floats, decay: float
) -> RateSegments:
    user, day = touches["user"].to_numpy(), touches["day"].to_numpy()
    stop = np.where(mark_group_ends(user), days, np.roll(day, -1))
    return RateSegments(user, day, stop - day, level, np.full(len(day), decay))
