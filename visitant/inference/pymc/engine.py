"""The `pymc` and `numpyro` engines. Importing this module does not import PyMC."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from visitant.errors import InputError
from visitant.inference.convergence import ConvergenceStatus, check_convergence
from visitant.inference.engine import MCMC_OPTIONS, FitOptions
from visitant.inference.labelling import label_draws
from visitant.models.design import Design
from visitant.models.estimates import Estimates
from visitant.models.terms import CustomTerms

DEFAULT_WARMUP, MAX_TRACE_GIB = 500, 6
DRAW_RANGE = (500, 2000)  # of the default for a chain: as many as the trace's limit allows


@dataclass(frozen=True)
class NutsEngine:
    """NUTS on the PyMC model, with the owners marginalised or drawn by `AssignAnonymous`."""

    nuts_sampler: Literal["pymc", "numpyro"]
    sum_owners: bool

    supported_options = MCMC_OPTIONS | set(CustomTerms._fields)
    supports_open_population = False

    def fit(self, design: Design, options: FitOptions) -> tuple[Estimates, ConvergenceStatus]:
        """See `Engine.fit`."""
        from visitant.inference.pymc.sampling import sample_model  # PyMC takes seconds to import

        size = design.lower.size + len(design.customers) * len(design.structure.names)
        draw_gib = 8 * size * options.chains / 2**30
        draws = (
            options.sweeps
            or options.max_sweeps
            or int(np.clip(MAX_TRACE_GIB / draw_gib, *DRAW_RANGE))
        )
        if (trace_gib := draw_gib * draws) > MAX_TRACE_GIB:
            raise InputError(
                f"Engine {self.nuts_sampler!r} would store {trace_gib:.0f} GB of draws; the limit "
                f"is {MAX_TRACE_GIB} GB. Lower sweeps=, or use engine 'gibbs'."
            )
        options = replace(options, warmup=options.warmup or DEFAULT_WARMUP)
        estimates = sample_model(design, options, draws, self.nuts_sampler, self.sum_owners)
        return estimates, check_trace(design, estimates)


def check_trace(design: Design, estimates: Estimates) -> ConvergenceStatus:
    """The convergence of a NUTS run, the user's own variables included."""
    posterior = label_draws(estimates.draws, design).merge(estimates.custom or {})
    remedy = "Raise sweeps=, or use engine 'gibbs'."
    status = check_convergence(posterior, remedy, tuple(map(str, estimates.custom or ())))
    if divergences := estimates.run_statistics["divergences"]:
        status = replace(status, message=f"{status} NUTS diverged in {divergences} draws.")
    return status
