"""Users' E-Map scores over time, beside their Cox curves (§5.2)."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from visitant.data.ads.log import AdLog, require_ad_log
from visitant.emap.models.engagement import EMap
from visitant.emap.models.selection import ModelLike, parse_model
from visitant.errors import InputError
from visitant.numerics.time_axis import SECONDS_PER_DAY
from visitant.plotting import Figure, get_backend
from visitant.survival.conversion_fit import MAX_DAYS, ConversionFit
from visitant.validation import validate_number

GRID_SIZE = 241


@dataclass(frozen=True, eq=False, repr=False)
class ScoreCurves:
    """The result of `score_curves`.

    Attributes
    ----------
    instant, cumulative, probability
        Users × days since the first touch: the summed score, its integral, and any Cox curve.
    ads
        The log of these users.
    """

    instant: pd.DataFrame
    cumulative: pd.DataFrame
    probability: pd.DataFrame | None
    ads: AdLog

    def correlation(self) -> pd.Series:
        """For each user, the correlation of `cumulative` with `probability`."""
        if self.probability is None:
            raise InputError("correlation() needs a Cox curve. Pass hazard= to score_curves.")
        with np.errstate(invalid="ignore"):  # A constant curve gives NaN.
            return self.cumulative.corrwith(self.probability, axis=1).rename("correlation")

    def plot(self) -> Figure:
        """Plot a row of panels for each of the first few users."""
        return get_backend().plot_scores(self)

    def __repr__(self) -> str:
        text = f"Score curves of {len(self.instant):,} users over {self.instant.columns[-1]:g} days"
        if self.probability is None:
            return text
        return f"{text}; median correlation with the Cox curve {self.correlation().median():.2f}"


def score_curves(
    ads: AdLog,
    users: str | Sequence[str],
    model: ModelLike = "balanced",
    *,
    hazard: ConversionFit | None = None,
    days: float = 30,
) -> ScoreCurves:
    """Compute the sum of each user's touch scores over time, and its integral.

    Parameters
    ----------
    ads, users, days
        The log, one or more of its user ids, and the duration from the first touch.
    model, hazard
        An `EMap`, direct fit, preset name or TOML file; and a Cox fit whose curves to add.
    """
    if not isinstance(scoring := parse_model(model).score_model, EMap):
        raise InputError(f"model must be an EMap, a direct fit or a preset, not {model!r}.")
    validate_number(days, "days", 0, MAX_DAYS, exclusive=True)
    ads = require_ad_log(ads).select_touched_users(users)
    histories, grid = ads.histories, pd.Index(np.linspace(0, days, GRID_SIZE), name="day")
    segments = scoring._build_segments(histories)
    start = (histories.seconds - histories.first_touch[segments.user]) / SECONDS_PER_DAY
    instant, cumulative = curves = np.empty((2, histories.user_count, GRID_SIZE))
    for column, day in enumerate(grid):
        age = (day - start).clip(0, segments.length)
        score = np.where(age == day - start, segments.level * np.exp(-segments.decay * age), 0)
        integral = segments._replace(length=age).compute_expected_counts()
        instant[:, column] = np.bincount(segments.user, score)
        cumulative[:, column] = np.bincount(segments.user, integral)
    instant, cumulative = (pd.DataFrame(values, ads.users.index, grid) for values in curves)
    return ScoreCurves(instant, cumulative, hazard.predict(ads, grid) if hazard else None, ads)
