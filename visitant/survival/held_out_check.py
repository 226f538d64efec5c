"""Validation of a conversion hazard on held-out users.

A path that ends at its conversion leaks the outcome, so users are scored at a landmark time, from
their touches until then, and observed over a fixed horizon.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from visitant.data.ads.log import AdLog
from visitant.data.ads.sampling import sample_users
from visitant.errors import InputError
from visitant.numerics.arrays import Flags, Integers, mark_group_ends
from visitant.numerics.time_axis import SECONDS_PER_DAY
from visitant.plotting import Figure, get_backend
from visitant.survival.calibration import (
    GroupTest,
    hosmer_lemeshow,
    run_lift_test,
    run_martingale_test,
)
from visitant.survival.cox_regression.hazard import convert_to_probability
from visitant.survival.path_model import PathModel
from visitant.validation import validate_integer, validate_number

FOLD_COUNT = 3
MIN_CONVERTERS = 10


@dataclass(frozen=True, eq=False, repr=False)
class HeldOutCheck:
    """A model's performance on held-out users who had not converted by the landmark.

    Attributes
    ----------
    users
        ``probability`` of converting within the horizon with no more ads, ``expected``
        conversions along the path while at risk, ``converted``, the ``days`` observed, whether
        the log is ``complete`` over the horizon, ``weight`` and ``fold``.
    landmark, horizon, groups, seed
        As in `ConversionFit.check`.
    """

    users: pd.DataFrame
    landmark: float
    horizon: float
    groups: int
    seed: int
    _features: pd.DataFrame

    @cached_property
    def calibration(self) -> GroupTest:
        """Conversions by score group, against those expected given the later ads."""
        return run_martingale_test(self.users, self.groups)

    @cached_property
    def hosmer_lemeshow(self) -> GroupTest:
        """Eq. 4.38 on the landmark forecast, which assumes no later ads."""
        users = self.users[self.users["complete"]]
        return hosmer_lemeshow(users.probability, users.converted, users.weight, self.groups)

    @cached_property
    def lift(self) -> GroupTest:
        """Each group's conversion rate over the mean, and a permutation test of the ranking."""
        return run_lift_test(self.users[self.users["complete"]], self.groups, self.seed)

    def metrics(self) -> pd.DataFrame:
        """IPCW concordance, AUC and Brier score at the horizon, beside a survival forest's."""
        # Deferred: scikit-survival is slow to import.
        from visitant.survival.landmark_metrics import compute_landmark_metrics

        return compute_landmark_metrics(self.users, self._features, self.horizon, self.seed)

    def plot(self) -> Figure:
        """Plot calibration and lift."""
        return get_backend().plot_held_out_check(self)

    def __repr__(self) -> str:
        top_lift = self.lift.table["lift"].iloc[-1]
        return (
            f"Held-out check: {len(self.users):,} users scored on day {self.landmark:g}, of whom "
            f"{self.users['converted'].sum():,} convert within {self.horizon:g} days\n"
            f"Calibration: χ² {self.calibration.statistic:.1f} on {self.calibration.df} degrees "
            f"of freedom, p = {self.calibration.p:.2g}\nLift: the top group converts at "
            f"{top_lift:.1f} times the average, p = {self.lift.p:.2g}"
        )


def check_held_out(
    model: PathModel,
    ads: AdLog,
    cross_validate: bool,
    landmark: float | None,
    horizon: float | None,
    groups: int,
    seed: int,
) -> HeldOutCheck:
    """See `ConversionFit.check`. With `cross_validate`, `ads` is the training log."""
    ads, groups = sample_users(ads), validate_integer(groups, "groups", 2)
    days = ads.histories.end / SECONDS_PER_DAY
    landmark = min(3, days // 7) if landmark is None else landmark
    horizon = min(14, np.ceil(days / 3) or 1) if horizon is None else horizon
    landmark = validate_number(landmark, "landmark (in days)", 0, days)
    horizon = validate_number(horizon, "horizon (in days)", 0, days, exclusive=True)
    splits: Iterable[tuple[PathModel, AdLog]] = [(model, ads)]
    if cross_validate:
        fold = assign_stratified_folds(ads.histories.is_converter, seed)
        masks = (fold == index for index in range(FOLD_COUNT))
        fit_log = model.specification.fit_log
        splits = ((fit_log(ads.select_users(~mask))[0], ads.select_users(mask)) for mask in masks)
    tables = [_score_users(*split, landmark, horizon, index) for index, split in enumerate(splits)]
    users, features = (pd.concat(frames) for frames in zip(*tables, strict=True))
    if not cross_validate:
        users["fold"] = assign_stratified_folds(users["converted"].to_numpy(), seed)
    outcomes = users.loc[users["complete"], "converted"]
    if outcomes.sum() < MIN_CONVERTERS or outcomes.all():
        raise InputError(
            f"{outcomes.sum():,} of {len(outcomes):,} users convert between days {landmark:g} and "
            f"{landmark + horizon:g}. A check needs at least {MIN_CONVERTERS} converters and 1 "
            "non-converter. Change landmark or horizon."
        )
    return HeldOutCheck(users, landmark, horizon, groups, seed, features.fillna(0))


def _score_users(
    model: PathModel, ads: AdLog, landmark: float, horizon: float, fold: int
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The rows of `HeldOutCheck.users`, and their covariates at the landmark."""
    histories, covariates = ads.histories, model.specification.get_user_covariates(ads)
    start = histories.first_touch + round(landmark * SECONDS_PER_DAY)
    stop = start + round(horizon * SECONDS_PER_DAY)
    conversion = np.where(histories.is_converter, histories.first_conversion, np.inf)
    is_scored = histories.has_touch & (start < np.minimum(conversion, histories.end))
    exit_time = np.minimum(conversion, stop.clip(max=histories.end)).astype(np.int64)
    is_past = histories.seconds <= start[histories.user]
    forecast = model.integrate_hazard(histories, covariates, stop, start, touch_mask=is_past)
    users = {
        "probability": convert_to_probability(forecast)[:, 0],
        "expected": model.integrate_hazard(histories, covariates, exit_time, start)[:, 0],
        "converted": conversion == exit_time,
        "days": (exit_time - start) / SECONDS_PER_DAY,
        "complete": stop <= histories.end,
        "weight": histories.weight,
        "fold": fold,
    }
    is_latest = is_past & is_scored[histories.user]
    is_latest[is_latest] = mark_group_ends(histories.user[is_latest])
    rows = model.specification.terms.build_intervals(histories, covariates, start, is_latest)
    features = pd.DataFrame(rows.covariates, ads.users.index[is_scored])
    return pd.DataFrame(users, ads.users.index)[is_scored], features


def assign_stratified_folds(is_converter: Flags, seed: int) -> Integers:
    order = np.lexsort((np.random.default_rng(seed).random(len(is_converter)), is_converter))
    return order.argsort() % FOLD_COUNT
