"""A log and a model's settings, turned into the arrays that every engine works on."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from visitant.data.visits.calendar import (
    ActiveSegments,
    Calendar,
    build_active_segments,
    build_calendar,
)
from visitant.data.visits.customers import Demographics, encode_demographics
from visitant.data.visits.log import VisitLog
from visitant.data.visits.schedule import Schedule, Sends, build_schedule, find_cells
from visitant.models import marketing
from visitant.models.augmentation import (
    NO_AUGMENTATION,
    Augmentation,
    impute_sends,
    plan_augmentation,
)
from visitant.models.baselines import NearestCustomer
from visitant.models.density_ratio import DensityRatioClassifier, find_out_of_distribution
from visitant.models.devices import Logins, VisitGroups, group_visits
from visitant.models.outcomes import Baskets, Outcome, compute_utility_bounds
from visitant.models.settings import VisitSettings
from visitant.models.structure import PriorArrays, Structure, build_structure, find_name_indices
from visitant.numerics.time_axis import count_seconds_since

OUTSIDER_PROFILES = 3


@dataclass(frozen=True, eq=False, repr=False)
class Design:
    """The design arrays of a log.

    Possible owners are *rows*: the known customers, the augmented customers, then the outsider
    profiles. Visits are reordered: observed-owner visits first, then latent-owner visits.
    """

    log: VisitLog
    settings: VisitSettings
    structure: Structure
    outcomes: dict[str, Outcome]
    customers: pd.Index
    augmentation: Augmentation
    outsider_count: int
    density_ratio: DensityRatioClassifier | None
    covariates: pd.DataFrame  # members × (intercept, demographics, exposed shares)
    demographics: Demographics
    calendar: Calendar
    schedule: Schedule
    segments: ActiveSegments
    sends: Sends
    triggered: tuple[int, ...]  # the actions whose sends depend on the recipient's visits
    between_customers: tuple[int, ...]  # the actions whose lifts compare different customers
    windows: NDArray[np.int64]  # rows × (start, end)
    logins: Logins
    visits: NDArray[np.intp]  # indices into the log
    seconds: NDArray[np.int64]
    anonymous: NDArray[np.bool_]
    observed_owner: NDArray[np.intp]
    groups: VisitGroups
    notes: tuple[str, ...]

    @property
    def observed_count(self) -> int:
        """The number of observed-owner visits."""
        return len(self.observed_owner)

    @property
    def out_of_distribution_visits(self) -> NDArray[np.intp]:
        """The log's visits that an outsider may own."""
        return self.visits[self.latent][self.groups.is_out_of_distribution[self.groups.group_index]]

    @property
    def latent(self) -> slice:
        """The latent-owner visits."""
        return slice(self.observed_count, None)

    def compute_bounds(self, visits: Any) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """The limits of y* for some of the design's `visits`, each × activities."""
        return compute_utility_bounds(self.outcomes, self.log.activities.iloc[self.visits[visits]])

    @cached_property
    def _bounds(self) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        return self.compute_bounds(slice(None))

    @property
    def lower(self) -> NDArray[np.float32]:
        """Visits × activities: the lower limit of y*. It is large, so only engines read it."""
        return self._bounds[0]

    @property
    def upper(self) -> NDArray[np.float32]:
        """The upper limit."""
        return self._bounds[1]

    @cached_property
    def observed_cell(self) -> NDArray[np.int32]:
        """The cell of each observed-owner visit."""
        seconds = self.seconds[: self.observed_count]
        depth = self.schedule.search_depth
        return np.asarray(find_cells(self.schedule, self.observed_owner, seconds, depth))

    @cached_property
    def priors(self) -> PriorArrays:
        """The priors along θ and the covariates."""
        return self.structure.build_prior_arrays(self.settings.priors, self.covariates.shape[1])

    @cached_property
    def calendar_basis(self) -> NDArray[np.float64]:
        """Days × terms of the log calendar, scaled so that each coefficient is standard normal."""
        if not self.settings.calendar:
            return np.zeros((len(self.calendar.dates), 0))
        priors, calendar = self.settings.priors, self.calendar
        weekday, season = calendar.build_weekday_basis(), calendar.build_season_basis()
        return np.hstack([priors.weekday * weekday, priors.season * season])

    @property
    def open_weeks(self) -> NDArray[np.float64]:
        """Each day's length in weeks, or 0 where it is closed."""
        return self.calendar.weeks * self.calendar.is_open

    @property
    def open_exposure(self) -> NDArray[np.float64]:
        """Each cell's weeks on open days."""
        return self.segments.compute_exposure(self.open_weeks)

    @cached_property
    def daily_visits(self) -> NDArray[np.int64]:
        """The number of visits on each day."""
        return np.histogram(self.seconds, self.calendar.edges)[0]

    @cached_property
    def private_devices(self) -> tuple[NDArray[np.int64], int]:
        """Each known customer's visits on single-login devices, and the count of such devices."""
        device = self.log.visits["device"].iloc[self.visits[: self.observed_count]]
        private = self.logins.devices[np.diff(self.logins.customers.indptr) == 1]
        owners = self.observed_owner[device.isin(private).to_numpy()]
        return np.bincount(owners, minlength=len(self.customers)), len(private)

    @property
    def baskets(self) -> Baskets:
        """The times and activities of the latent-owner visits."""
        lower, upper = self.compute_bounds(self.latent)
        return Baskets(self.seconds[self.latent], lower, upper, self.structure.binary_count)


def build_design(log: VisitLog, settings: VisitSettings) -> Design:
    """Prepare a log for fitting."""
    seconds = count_seconds_since(log.start, log.visits["time"])
    calendar = build_calendar(log.start, log.end, seconds)
    if not settings.calendar:
        calendar = calendar._replace(is_open=np.ones_like(calendar.is_open))
    length = int(calendar.edges[-1])
    customers, demographics = log.customers.index, log.demographics
    windows = compute_customer_windows(log.customers, log.start)

    owner, anonymous = log.owners, log.owners < 0
    logins = Logins.from_visits(log.visits["device"], owner, len(customers))
    device = logins.mask_public_devices(log.visits["device"])
    candidates = logins.find_candidates(device, seconds, windows)
    anonymous_rows = np.flatnonzero(anonymous)
    infers_owners = settings.infers_owners
    if infers_owners:
        one_login = anonymous_rows[np.diff(candidates.indptr)[anonymous_rows] == 1]
        owner[one_login] = candidates.indices[candidates.indptr[one_login]]
    elif settings.anonymous == "nearest":
        rule = NearestCustomer(log.activities.to_numpy(float), owner, len(customers))
        owner[anonymous_rows] = rule.find_nearest(anonymous_rows, seconds, windows)
    elif settings.anonymous == "separate":
        owner[anonymous_rows] = len(customers) + np.arange(len(anonymous_rows))
        customers = customers.append("visit " + log.visits.index[anonymous_rows]).rename("customer")
        demographics = demographics.reset_index(drop=True).reindex(range(len(customers)))
        windows = np.vstack([windows, np.tile([0, length], (len(anonymous_rows), 1))])

    observed, latent = np.flatnonzero(owner >= 0), np.flatnonzero((owner < 0) & infers_owners)
    density_ratio, is_atypical = None, np.full(len(latent), bool(settings.outsiders))
    if settings.outsiders is None:
        density_ratio, is_atypical = find_out_of_distribution(log, latent)
    order, groups = group_visits(
        device.iloc[latent], candidates[latent], seconds[latent], windows, is_atypical
    )
    visits = np.append(observed, latent[order])

    # With one customer per anonymous visit, δ is not identified.
    has_anonymity = bool(anonymous[visits].any()) and settings.anonymous != "separate"
    structure = build_structure(settings, log.layout.activities, log.actions, has_anonymity)
    outcomes = {
        name: Outcome.from_values(log.layout.activities[name], log.activities[name].to_numpy(float))
        for name in structure.activities
    }

    sends = marketing.encode_sends(log.sends, log.customers.index, log.actions, log.start)
    randomized = find_name_indices(settings.randomized, log.actions)
    triggered = marketing.find_triggered_actions(log, sends)
    # A triggered send follows the visit with which it shares a time stamp.
    sends = sends._replace(start=sends.start + np.isin(sends.action, triggered))
    augmentation = NO_AUGMENTATION
    if infers_owners and not settings.roster:
        identified_visits = np.bincount(owner[~anonymous], minlength=len(customers))
        augmentation = plan_augmentation(identified_visits, sends, settings.max_new_customers)
    has_outsiders = settings.anonymous == "joint" and groups.is_out_of_distribution.any()
    outsider_count = OUTSIDER_PROFILES if has_outsiders else 0
    windows = np.vstack([windows, np.tile([0, length], (augmentation.size + outsider_count, 1))])
    all_sends = impute_sends(sends, augmentation, len(customers))
    schedule = build_schedule(all_sends, windows, len(log.actions), length)
    segments = build_active_segments(schedule, calendar)

    exposure = segments.compute_exposure(calendar.weeks * calendar.is_open)
    shares = marketing.compute_exposed_shares(schedule, exposure)
    between = marketing.find_between_customer_actions(shares[: len(customers)])
    if settings.targeting is None:
        modelled = {*structure.arrival_effects, *dict(structure.activity_effects)}
        targeted = sorted(modelled - {*triggered, *between, *randomized})
    else:
        targeted = list(find_name_indices(settings.targeting, log.actions))
    observational = [x for x in between if x not in (*randomized, *targeted)]
    shares = pd.DataFrame(shares[: len(customers) + augmentation.size], columns=log.actions)
    encoded = encode_demographics(demographics.reset_index(drop=True))

    daily_shares = marketing.compute_daily_shares(schedule, segments)
    confounded = (
        marketing.find_confounded_actions(daily_shares, calendar) if settings.calendar else []
    )
    return Design(
        log=log,
        settings=settings,
        structure=structure,
        outcomes=outcomes,
        customers=customers,
        augmentation=augmentation,
        outsider_count=outsider_count,
        density_ratio=density_ratio,
        covariates=_build_covariates(encoded.values, shares.iloc[:, targeted]),
        demographics=encoded,
        calendar=calendar,
        schedule=schedule,
        segments=segments,
        sends=sends,
        triggered=tuple(triggered),
        between_customers=tuple(between),
        windows=windows,
        logins=logins,
        visits=visits,
        seconds=seconds[visits],
        anonymous=anonymous[visits] & has_anonymity,
        observed_owner=owner[observed],
        groups=groups,
        notes=tuple(_build_notes(structure, augmentation, triggered, confounded, observational)),
    )


def drop_latent_visits(design: Design) -> Design:
    """The design of the observed-owner visits alone, whose rate leaves anonymity out."""
    if not design.groups.count:
        return design
    observed = slice(design.observed_count)
    return replace(
        design,
        structure=replace(design.structure, has_anonymity=False),
        visits=design.visits[observed],
        seconds=design.seconds[observed],
        anonymous=np.zeros(design.observed_count, bool),
        groups=VisitGroups.from_single_visits(0, len(design.customers)),
    )


def drop_arrival_effects(design: Design) -> Design:
    """The design without lifts of the rate or a calendar, which the arrival model fits."""
    structure = replace(design.structure, arrival_effects=())
    return replace(design, structure=structure, settings=replace(design.settings, calendar=False))


def compute_customer_windows(customers: pd.DataFrame, start: pd.Timestamp) -> NDArray[np.int64]:
    """Customers × (start, end), in seconds from `start`."""
    return np.column_stack([count_seconds_since(start, customers[x]) for x in ("start", "end")])


def _build_covariates(demographics: pd.DataFrame, shares: pd.DataFrame) -> pd.DataFrame:
    known = shares.iloc[: len(demographics)]
    # Clip to the known customers' range, so that new customers are not extrapolated.
    shares = shares.clip(known.min(), known.max(), axis=1)
    # Drop nearly constant shares, whose noise standardising would amplify.
    varies = (known.std(ddof=0) > 0.005).to_numpy()
    shares = ((shares - known.mean()) / known.std(ddof=0)).loc[:, varies]
    columns = [
        pd.Series(1.0, shares.index, name="intercept"),
        demographics.reindex(shares.index, fill_value=0.0),
        shares.rename(columns="share of time under {}".format),
    ]
    return pd.concat(columns, axis=1)


def _build_notes(
    structure: Structure,
    augmentation: Augmentation,
    triggered: list[int],
    confounded: list[int],
    between_customers: list[int],
) -> list[str]:
    notes = [
        f"Sends of {structure.actions[action]!r} closely follow visits or their absence, as "
        "receipts and win-back mail do. Its lift needs customers with a like history who got none, "
        "and its effect on anonymity is taken as 0."
        for action in triggered
    ]
    notes += [
        f"Most customers are always or never under {structure.actions[action]!r}, so its lift "
        "compares recipients with the others, and holds only if they were chosen at random. If "
        "they were, say so with randomized= (--randomized)."
        for action in between_customers
    ]
    notes += [
        f"{structure.actions[action]!r} cannot be told from the calendar: it reaches most "
        "customers at the same times, so its lift rests on the priors."
        for action in confounded
        if action in structure.arrival_effects
    ]
    if augmentation.roster_only_count > 0.1 * len(augmentation.donors):
        notes.append(
            f"The tables list {augmentation.roster_only_count:,} customers who never identified. "
            "If they list every customer, say so with roster=True (--roster)."
        )
    if augmentation.imputes_sends:
        notes.append(
            "Everyone in the marketing table identified at least once, so it is taken as cut to "
            "them, and new customers are taken to get similar sends."
        )
    return notes
