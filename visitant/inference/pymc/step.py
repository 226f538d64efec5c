"""`AssignAnonymous`: the assignment kernel as a PyMC step method."""

from typing import Any, ClassVar, Self, cast

import numpy as np
import pymc as pm
from pymc.step_methods.arraystep import BlockedStep
from pymc.step_methods.compound import StepMethodState
from pymc.util import get_random_generator
from pytensor.graph.traversal import ancestors

from visitant.errors import InputError
from visitant.inference.assignment import (
    compute_basket_log_likelihood,
    draw_categorical,
    select_chosen,
)
from visitant.models.declaration import DeclaredModel

CANDIDATE_COUNT = 48


class AssignAnonymous(BlockedStep):  # type: ignore[misc]
    """Redraw the owner of every anonymous visit, in a model from `VisitModel.build`.

    Pass it to ``pm.sample(step=...)``, which gives the other variables to NUTS. The sampler
    statistic ``owners_moved`` is the share of visits that changed owner in a draw.

    Parameters
    ----------
    vars
        Ignored: the step always updates ``owner``.
    model
        The model. Default: that of the enclosing ``with`` block.
    rng
        A seed or a NumPy generator. ``pm.sample`` reseeds it for each chain.
    compile_kwargs
        Passed to ``model.compile_fn``.
    **kwargs
        Accepted for PyMC's step interface, and ignored.
    """

    name = "assign_anonymous"
    stats_dtypes_shapes: ClassVar[dict[str, Any]] = {"owners_moved": (float, [])}
    _state_class = StepMethodState  # PyMC's hook for `sampling_state`, which restores `rng`

    def __new__(cls, vars: Any = None, *, model: Any = None, **kwargs: Any) -> Self:
        model = pm.modelcontext(model)
        if not isinstance(model, DeclaredModel) or "owner" not in model:
            raise InputError(
                "AssignAnonymous needs a model from VisitModel.build that has owners to infer, "
                "and has not been copied or transformed."
            )
        return cast(Self, super().__new__(cls, [model["owner"]], model=model, blocked=True))

    def __reduce__(self) -> Any:
        # PyMC would rebuild the step from the model, whose `tensors` a worker process may lack.
        attributes = {name: value for name, value in vars(self).items() if "newargs" not in name}
        return object.__new__, (type(self),), attributes

    def __init__(
        self,
        vars: Any = None,
        *,
        model: Any = None,
        rng: Any = None,
        compile_kwargs: Any = None,
        **kwargs: Any,
    ):
        model = pm.modelcontext(model)
        tensors, design = model.tensors, model.tensors.design
        self.vars = [model.rvs_to_values[model["owner"]]]
        self.rng = get_random_generator(rng)
        _validate_owner_terms(model)

        self._candidate_cell = tensors.candidate_cell
        is_binary = np.arange(design.upper.shape[1]) < design.structure.binary_count
        self._sign = np.where(design.upper[design.latent] > 0, 1.0, -1.0) * is_binary
        outputs = [tensors.utility[design.latent], tensors.visit_term[design.latent]]
        outputs += [tensors.cell_utility, tensors.cell_log_anonymous_rate, tensors.whitener]
        outputs, options = model.replace_rvs_by_values(outputs), compile_kwargs or {}
        self._evaluate = model.compile_fn(
            outputs, inputs=model.value_vars, on_unused_input="ignore", **options
        )

    def step(self, point: dict[str, Any]) -> tuple[dict[str, Any], list[dict[str, float]]]:
        """Make one exact update among the current owner and randomly drawn others.

        Parameters
        ----------
        point
            The current value of each of the model's variables.
        """
        utility, term, means, log_rate, whitener = self._evaluate(point)
        owner, (visit_count, customer_count) = point["owner"], self._candidate_cell.shape
        count = min(CANDIDATE_COUNT, 3 * customer_count)
        others = self.rng.integers(customer_count, size=(count, visit_count))
        candidates = np.vstack([owner, others])
        cell = self._candidate_cell[np.arange(visit_count), candidates]
        residual = utility - term - means[cell[0]]
        basket = compute_basket_log_likelihood(residual, self._sign, cell, means, whitener, term)
        chosen = draw_categorical(self.rng.random(visit_count), basket + log_rate[cell])[0]
        drawn = select_chosen(candidates, chosen).astype(owner.dtype)
        return point | {"owner": drawn}, [{"owners_moved": np.mean(drawn != owner)}]


def _validate_owner_terms(model: DeclaredModel) -> None:
    """Raise `InputError` if a user's term depends on ``owner``, which the kernel would ignore."""
    declared = {"owner", "owner_is_present", "arrivals", "anonymity"}
    declared |= {"activities", "utilities_jacobian"}
    for variable in [*model.basic_RVs, *model.potentials]:
        if variable.name not in declared and model["owner"] in ancestors([variable]):
            raise InputError(
                f"{variable.name!r} depends on the owners, which the step cannot account for. "
                "Add it through build(visit_term=...) or build(customer_term=...)."
            )
