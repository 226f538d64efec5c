"""The layout of the customer parameter vector θ."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from visitant.io.names import require_name
from visitant.models.settings import Priors, VisitSettings

# Columns counted from the end, so they index both θ and its arrival block. LOGIT_ANONYMOUS exists
# only if `Structure.has_anonymity`.
LOGIT_ANONYMOUS, LOG_RATE = -2, -1


class Block(NamedTuple):
    """A slice of θ that adds to some activities' utilities: always, or while `action` is on."""

    action: int | None
    activities: tuple[int, ...]
    columns: slice


class PriorArrays(NamedTuple):
    """The priors, laid out along θ and the covariates."""

    mean: NDArray[np.float64]  # (covariates, parameters)
    parameter_sd: NDArray[np.float64]
    covariate_sd: NDArray[np.float64]
    heterogeneity: NDArray[np.float64]
    link_scale: float

    @property
    def coefficient_sd(self) -> NDArray[np.float64]:
        """Covariates × parameters: the sd of each element of the mean."""
        return self.covariate_sd[:, None] * self.parameter_sd[None, :]


@dataclass(frozen=True)
class Structure:
    """The layout of θ: activity intercepts, activity lifts, log lifts, logit δ, then the log rate.

    Activities are ordered with the `binary_count` 0/1 ones first.
    """

    activities: tuple[str, ...]
    binary_count: int
    actions: tuple[str, ...]
    activity_effects: tuple[tuple[int, tuple[int, ...]], ...]
    arrival_effects: tuple[int, ...]
    has_anonymity: bool

    @cached_property
    def blocks(self) -> tuple[Block, ...]:
        """The intercepts, then one block for each action that affects activities."""
        blocks, start = [], 0
        for action, activities in ((None, range(len(self.activities))), *self.activity_effects):
            blocks.append(Block(action, tuple(activities), slice(start, start + len(activities))))
            start += len(activities)
        return tuple(blocks)

    @property
    def activity_parameter_count(self) -> int:
        """The number of activity intercepts and activity lifts."""
        return int(self.blocks[-1].columns.stop)

    @property
    def arrival_parameter_count(self) -> int:
        """The length of θ's arrival block."""
        return len(self.parameters[self.arrival_columns])

    @property
    def intercept_columns(self) -> slice:
        """The activity intercepts in θ."""
        return self.blocks[0].columns

    @property
    def activity_columns(self) -> slice:
        """The activity intercepts and activity lifts in θ."""
        return slice(self.activity_parameter_count)

    @property
    def arrival_columns(self) -> slice:
        """The arrival block of θ: log lifts, logit δ and the log rate."""
        return slice(self.activity_parameter_count, None)

    @property
    def log_lift_columns(self) -> slice:
        """The log lifts in θ."""
        first = self.activity_parameter_count
        return slice(first, first + len(self.arrival_effects))

    @cached_property
    def parameters(self) -> tuple[tuple[str, str], ...]:
        """Each element of θ as its kind and, where the kind has several, its label."""
        return (
            *(("activity", name) for name in self.activities),
            *(
                ("activity_lift", f"{self.actions[action]},{self.activities[activity]}")
                for action, activities in self.activity_effects
                for activity in activities
            ),
            *(("log_lift", self.actions[action]) for action in self.arrival_effects),
            *([("logit_anonymous", "")] if self.has_anonymity else []),
            ("log_rate", ""),
        )

    @property
    def names(self) -> list[str]:
        """The elements of θ as users see them, such as ``log_lift[email]``."""
        return [f"{kind}[{label}]" if label else kind for kind, label in self.parameters]

    def format_pair_names(self, first: NDArray[np.intp], second: NDArray[np.intp]) -> list[str]:
        """The labels of pairs of activities."""
        names = self.activities
        return [f"{names[a]},{names[b]}" for a, b in zip(first, second, strict=True)]

    def build_block_matrix(self, block: Block) -> NDArray[np.float32]:
        """The 0/1 matrix that takes a block's parameters to their activities."""
        return np.eye(len(self.activities), dtype=np.float32)[list(block.activities)]

    def compute_utility(self, activity_parameters: Any, state: Any) -> Any:
        """Each activity's mean utility, from rows of θ and marketing state; any array library."""
        total = activity_parameters[:, self.intercept_columns]
        for block in self.blocks[1:]:
            lift = activity_parameters[:, block.columns] @ self.build_block_matrix(block)
            total = total + state[:, block.action][:, None] * lift
        return total

    def compute_log_rate(self, arrival: Any, state: Any) -> Any:
        """Log visits per week, from θ's arrival block and marketing state; any array library."""
        total = arrival[..., LOG_RATE]
        for column, action in enumerate(self.arrival_effects):
            total = total + arrival[..., column] * state[..., action]
        return total

    def build_prior_arrays(self, priors: Priors, covariate_count: int) -> PriorArrays:
        """Broadcast the priors over θ; the first covariate is the intercept."""
        column_priors = [getattr(priors, kind) for kind, _ in self.parameters]
        is_intercept = np.arange(covariate_count) == 0
        return PriorArrays(
            mean=np.outer(is_intercept, [float(prior.mean) for prior in column_priors]),
            parameter_sd=np.array([prior.sd for prior in column_priors], float),
            covariate_sd=np.where(is_intercept, 1.0, priors.covariate),
            heterogeneity=np.array([prior.heterogeneity for prior in column_priors], float),
            link_scale=priors.links / len(column_priors),
        )


def build_structure(
    settings: VisitSettings, kinds: Mapping[str, str], actions: Sequence[str], has_anonymity: bool
) -> Structure:
    """Lay out θ for a log's activities (name to kind) and actions."""
    activities = sorted(kinds, key=lambda name: kinds[name] != "binary")
    effects = settings.activity_effects
    if not isinstance(effects, Mapping):
        effects = dict.fromkeys(effects, activities)
    arrivals = actions if settings.arrival_effects is None else settings.arrival_effects
    affected = {
        find_name_indices([action], actions)[0]: find_name_indices(names, activities, "activity")
        for action, names in effects.items()
    }
    return Structure(
        activities=tuple(activities),
        binary_count=sum(kind == "binary" for kind in kinds.values()),
        actions=tuple(actions),
        activity_effects=tuple(
            (action, columns) for action, columns in affected.items() if columns
        ),
        arrival_effects=find_name_indices(arrivals, actions),
        has_anonymity=has_anonymity,
    )


def find_name_indices(
    names: Sequence[str], known: Sequence[str], noun: str = "marketing action"
) -> tuple[int, ...]:
    """The indices of `names` in `known`, deduplicated and matched case-insensitively."""
    matched = (require_name(str(name), known, "The log", noun) for name in names)
    return tuple(map(known.index, dict.fromkeys(matched)))
