"""The arrival model's population parameters as one vector, and their priors."""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from visitant.arrivals import filter as filtering
from visitant.arrivals.design import ArrivalDesign
from visitant.arrivals.filter import DRIFTS, FIRST_LIFT, LIFTS, RATE
from visitant.arrivals.steps import STRATUM_COUNT
from visitant.numerics.arrays import Flags, Floats
from visitant.numerics.rowwise import build_sum_matrix

# (mean, sd) of the normal priors on the filter's `lifecycle`, in its order.
LIFECYCLE_PRIOR = np.array([(1, 2), (-3, 1.5), (-2.5, 1.5), (3, 1.5), (0, 1), (0, 1)], float)
# The log entry hazard is a level and some cosines over the log, with these priors.
ENTRY_PRIOR = np.array([(-1, 1.5), (0, 1), (0, 0.5), (0, 0.33)])
DRIFT_SCALE = 0.5  # of the half-normal prior on each drift's sd
RATE_COVARIATE_SD = 0.5  # per sd of the covariate
STRATUM_SD = 0.5
WEEKDAY_CONTRASTS = 6
# The scale of a spread of lifts that cannot be measured: it would be a spread of rates where
# customers are always or never under an action, and one of habits where their visits trigger it.
CONFOUNDED_SCALE = 0.02
LINK_SHARE = 0.5  # a link's prior sd, over the scale of its lift's spread
MAX_DAY_FACTORS = 1100  # longer logs share one among adjacent days
DISABLED = -2 * filtering.MAX_LOG_RATE  # a logarithm that turns its term off


class Parameters(NamedTuple):
    """Views of the vector, with any leading axes."""

    coefficients: Any  # customer covariates × (log rate, log lifts)
    log_sd: Any  # along the filter's latent vector; a lift's is given the log rate
    links: Any  # the change in each log lift for one sd of the log rate
    lifecycle: Any
    entry: Any
    strata: Any  # of recency, then of the matched periods
    state_effects: Any
    day_effects: Any  # of the shared rate covariates, then of the calendar's basis
    day_noise: Any

    @property
    def lift_sd(self) -> Any:
        """The spread of each log lift between customers."""
        return np.hypot(np.exp(self.log_sd[..., LIFTS]), self.links)

    @property
    def log_mean_lift(self) -> Any:
        """The log of the lift of all customers' visits together, less the mean log lift."""
        return self.lift_sd**2 / 2 + self.links * np.exp(self.log_sd[..., RATE, None])


@dataclass(frozen=True, eq=False)
class Layout:
    """The parameters of a design."""

    design: ArrivalDesign

    @cached_property
    def shapes(self) -> Parameters:
        """The shape of each view."""
        design = self.design
        return Parameters(
            (design.customer_covariates.shape[1], 1 + design.action_count),
            (FIRST_LIFT + design.action_count,),
            (design.action_count,),
            (len(LIFECYCLE_PRIOR),),
            (len(ENTRY_PRIOR),),
            (STRATUM_COUNT + design.state_controls.shape[1],),
            (design.state_covariates.shape[1],),
            (self.day_basis.shape[1],),
            (int(self.day_group[-1]) + 1,),
        )

    @cached_property
    def indices(self) -> Parameters:
        """The index of each element of each view."""
        return self.split_vector(np.arange(sum(map(math.prod, self.shapes))))

    @cached_property
    def day_basis(self) -> Floats:
        """Days × `day_effects`."""
        return np.hstack([self.design.day_covariates, self.design.calendar_basis])

    @property
    def season_indices(self) -> Any:
        """The indices of the seasonal waves, which follow the weekday contrasts."""
        return self.indices.day_effects[self.design.day_covariates.shape[1] + WEEKDAY_CONTRASTS :]

    @property
    def warm_indices(self) -> Any:
        """The indices of the parameters that a saved fit keeps for `update`."""
        return np.delete(np.arange(self.size - self.day_matrix.shape[1]), self.indices.links)

    @cached_property
    def day_group(self) -> Any:
        """Each day's index in `day_noise`."""
        day_count = len(self.design.calendar.dates)
        return np.arange(day_count) // -(-day_count // MAX_DAY_FACTORS)

    @cached_property
    def day_matrix(self) -> sparse.csr_array:
        """Days × (`day_effects`, `day_noise`), which end the vector."""
        groups = build_sum_matrix(self.day_group, self.day_group[-1] + 1, float)
        return sparse.csr_array(sparse.hstack([sparse.csr_array(self.day_basis), groups.T]))

    @cached_property
    def entry_basis(self) -> Floats:
        """Days × `entry`."""
        phase = np.pi * (np.arange(len(self.day_group)) + 0.5) / len(self.day_group)
        return np.cos(np.outer(phase, np.arange(len(ENTRY_PRIOR))))

    @cached_property
    def prior(self) -> tuple[Floats, Floats]:
        """The normal priors' means and sds. For `log_sd`, the log of the half-normal's scale."""
        priors, design = self.design.priors, self.design
        mean, sd = np.zeros(self.size), np.ones(self.size)
        means, sds = self.split_vector(mean), self.split_vector(sd)
        columns = [priors.log_rate] + [priors.log_lift] * design.action_count
        means.coefficients[0] = [prior.mean for prior in columns]
        sds.coefficients[:] = [prior.sd for prior in columns]
        sds.coefficients[1:] *= priors.covariate
        means.log_sd[RATE], means.log_sd[DRIFTS] = np.log([columns[0].heterogeneity, DRIFT_SCALE])
        means.log_sd[LIFTS] = np.log(
            np.where(
                design.is_between_customers | design.is_triggered,
                CONFOUNDED_SCALE,
                priors.log_lift.heterogeneity,
            )
        )
        sds.links[:] = LINK_SHARE * np.exp(means.log_sd[LIFTS])
        means.lifecycle[:], sds.lifecycle[:] = LIFECYCLE_PRIOR.T
        means.entry[:], sds.entry[:] = ENTRY_PRIOR.T
        sds.strata[:] = STRATUM_SD
        sds.state_effects[:] = sds.day_effects[: design.day_covariates.shape[1]] = RATE_COVARIATE_SD
        return mean, sd

    @property
    def size(self) -> int:
        """The vector's length."""
        return int(self.indices.day_noise[-1]) + 1

    def split_vector(self, vector: Any) -> Parameters:
        """Views of the last axis of `vector`."""
        ends = list(accumulate(map(math.prod, self.shapes)))
        return Parameters._make(
            vector[..., first:end].reshape((*vector.shape[:-1], *shape))
            for first, end, shape in zip([0, *ends[:-1]], ends, self.shapes, strict=True)
        )

    def select_free(self, with_strata: bool) -> Flags:
        """The parameters that the settings leave to be estimated."""
        is_free = np.ones(self.size, bool)
        views = self.split_vector(is_free)
        views.log_sd[DRIFTS] = views.lifecycle[:] = views.entry[:] = self.design.has_dynamics
        views.strata[:], views.day_noise[:] = with_strata, self.design.has_calendar
        return is_free

    def build_initial_vector(self) -> Floats:
        """The log's mean rate, with the other parameters near their priors' centres."""
        vector, design = self.prior[0].copy(), self.design
        views, weeks = self.split_vector(vector), design.calendar.weeks.sum()
        visit_count = len(design.timelines.visit_seconds) + 0.5
        views.coefficients[0, 0] = np.log(visit_count / design.customer_count / weeks) - 0.5
        views.log_sd[:] -= 0.5
        if not design.has_dynamics:
            views.log_sd[DRIFTS] = views.lifecycle[filtering.LOG_DROPOUT_SHAPE] = DISABLED
            views.lifecycle[filtering.LOGIT_ONE_TIME] = views.entry[0] = DISABLED
            views.lifecycle[filtering.LOGIT_INCUMBENT] = 1e4
        return vector
