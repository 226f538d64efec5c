"""The stages of a fit, from a log and settings to ArviZ's groups and the record."""

import json
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray
from scipy import ndimage

from visitant.arrivals.design import build_arrival_design
from visitant.arrivals.estimates import merge_arrivals
from visitant.arrivals.labelling import label_arrival_draws
from visitant.arrivals.outlook import Outlook, build_outlook
from visitant.arrivals.population import Population, describe_population, fit_population
from visitant.arrivals.uplift import check_uplift
from visitant.data.read_visits import read_new_covariates
from visitant.data.selection.exclusions import match_digests
from visitant.data.visits.combination import append_log, remove_customers
from visitant.data.visits.log import VisitLog
from visitant.errors import InputError
from visitant.imputation.cut_model import impute_owners
from visitant.inference.convergence import ConvergenceStatus
from visitant.inference.engine import Engine, FitOptions
from visitant.inference.labelling import label_draws
from visitant.inference.progress import open_progress_bar
from visitant.inference.pymc.engine import check_trace
from visitant.inference.registry import get_engine
from visitant.io.names import format_names
from visitant.models.design import Design, build_design, drop_arrival_effects, drop_latent_visits
from visitant.models.estimates import Estimates
from visitant.posterior.likelihood import compute_pointwise_log_likelihood
from visitant.posterior.prediction.revenue import label_amounts
from visitant.posterior.predictive_checks import compute_predictive_checks
from visitant.posterior.prior_groups import build_prior_groups
from visitant.posterior.record import Record, build_record, require_log
from visitant.posterior.spend import estimate_spend

IMPUTED_LOG_COUNT = 6  # draws of the owners, over which customers' states and spend are averaged
LEVEL_PRIOR_VISITS = 30  # the weight of the fitted calendar against a week of all visits


class Hierarchy(NamedTuple):
    """The first stage's result. `arrivals` is None where the engine fitted constant rates."""

    estimates: Estimates
    convergence: ConvergenceStatus
    arrivals: Population | None = None


def run_fit(
    design: Design, engine: str, options: FitOptions, previous: Record | None = None
) -> tuple[xr.DataTree, Record]:
    """Fit `design`, starting from the `previous` fit of an earlier part of its log, if any."""
    settings, algorithm, rng = (
        design.settings,
        get_engine(engine),
        np.random.default_rng(options.seed),
    )
    if settings.priors.distributions and "rate_term" not in algorithm.supported_options:
        raise InputError(f"Engine {engine!r} takes no PyMC distribution as a prior. Use 'numpyro'.")
    if settings.anonymous != "model":
        if design.log.covariate_names:
            raise InputError(f"Rate covariates need anonymous='model', not {settings.anonymous!r}.")
        return assemble_fit(design, Hierarchy(*algorithm.fit(design, options)), engine, options)
    observed = drop_latent_visits(design)
    if _has_sampled_arrivals(design, algorithm, options):
        return assemble_fit(design, Hierarchy(*algorithm.fit(observed, options)), engine, options)
    estimates, convergence = algorithm.fit(drop_arrival_effects(observed), options)
    with open_progress_bar(options.progress) as bar:
        bar.start_stage("Fitting arrivals")
        start = None if previous is None else previous.warm_start
        draw_count = int(np.prod(estimates.draws.mean.shape[:2]))
        arrivals = fit_population(rng, build_arrival_design(observed), draw_count, start)
    estimates = merge_arrivals(rng, arrivals, estimates, design.structure.activity_parameter_count)
    convergence = replace(
        convergence,
        converged=convergence.converged and arrivals.is_converged,
        message=f"{convergence} {describe_population(arrivals)}",
    )
    return assemble_fit(
        design, Hierarchy(estimates, convergence, arrivals), engine, options, previous
    )


def _has_sampled_arrivals(design: Design, algorithm: Engine, options: FitOptions) -> bool:
    """Whether the engine fits constant rates and their lifts itself."""
    settings, has_covariates = design.settings, bool(design.log.covariate_names)
    if (
        options.rate_term
        or options.customer_term
        or {"log_lift"} & settings.priors.distributions.keys()
    ):
        if settings.dynamics or has_covariates:
            raise InputError(
                "rate_term, customer_term and a PyMC prior on log_lift need constant rates, and so "
                "neither dynamics=True nor a log with covariates."
            )
        return True
    return (
        settings.dynamics is False
        and not has_covariates
        and "sweeps" in algorithm.supported_options
    )


def update_fit(
    record: Record,
    posterior: xr.Dataset,
    later: VisitLog,
    covariates: Any,
    seed: int | None,
    progress: bool | None,
) -> tuple[xr.DataTree, Record]:
    """See `VisitFit.update`."""
    log = require_log(record)
    if covariates is not None:
        table = read_new_covariates(covariates, record.layout, log.covariate_names)
        later = replace(later, covariates=table)
    if "custom_variables" in posterior.attrs:
        raise InputError("update cannot keep custom PyMC terms. Fit the whole log again.")
    ids = later.customers.index.union(pd.Index(later.covariates["customer"].dropna().unique()))
    erased = match_digests(ids, record.layout.excluded_digests)
    devices = pd.Index(later.visits["device"].dropna().unique(), "str")
    is_erased = later.visits["device"].isin(
        match_digests(devices, record.layout.excluded_digests, "device")
    )
    later = remove_customers(
        later, erased, ~(is_erased | later.visits["customer"].isin(erased)).to_numpy()
    )
    design = build_design(append_log(log, later), record.settings)
    return run_fit(design, "em", FitOptions(seed=seed, progress=progress), record)


def read_pymc_fit(model: Any, trace: xr.DataTree, seed: int | None) -> tuple[xr.DataTree, Record]:
    """See `VisitFit.from_idata`."""
    from visitant.inference.pymc.sampling import read_trace  # PyMC takes seconds to import

    posterior: Any = trace["posterior"] if "posterior" in trace else {}
    if absent := [rv.name for rv in model.free_RVs if rv.name not in posterior]:
        raise InputError(
            f"idata lacks draws of these variables of the model: {format_names(absent)}."
        )
    design, estimates = model.tensors.design, read_trace(model, trace, np.random.default_rng(seed))
    options = FitOptions(seed=seed, **model.tensors.terms._asdict())
    return assemble_fit(
        design, Hierarchy(estimates, check_trace(design, estimates)), "pymc", options
    )


def assemble_fit(
    design: Design,
    hierarchy: Hierarchy,
    engine: str,
    options: FitOptions,
    previous: Record | None = None,
) -> tuple[xr.DataTree, Record]:
    """Add the owners, the forecast's state and the checks to a fitted hierarchy."""
    (estimates, convergence, arrivals), owner_model = hierarchy, None
    rng, uplift = np.random.default_rng(options.seed), None
    if arrivals is not None:
        uplift = check_uplift(arrivals)
        arrivals.mode.likelihood.release_steps()
    if design.settings.anonymous == "model":
        with open_progress_bar(options.progress) as bar:
            bar.start_stage("Scoring owners")
            count = len(design.customers) if options.candidates == "all" else options.candidates
            earlier = None if previous is None else previous.owner_model
            imputation = impute_owners(rng, design, estimates, count or options.top, earlier)
            estimates, owner_model = imputation.estimates, imputation.owner_model

    record = build_record(design, estimates, owner_model, engine, convergence)
    posterior = label_draws(estimates.draws, design)
    if estimates.custom:
        if taken := [name for name in map(str, estimates.custom) if name in posterior]:
            raise InputError(f"The fit has variables named {format_names(taken)}. Rename yours.")
        custom = estimates.custom.rename(
            {"day": "calendar_day"} if "day" in estimates.custom.dims else {}
        )
        posterior = posterior.merge(custom).assign_attrs(custom_variables=json.dumps(list(custom)))
    drawn = estimates.snapshots.owner[estimates.snapshots.select_evenly_spaced(IMPUTED_LOG_COUNT)]
    owners = np.hstack([np.tile(design.observed_owner, (len(drawn), 1)), drawn])
    amounts = {
        name: design.log.activities[name].to_numpy(float)[design.visits]
        for name, outcome in design.outcomes.items()
        if outcome.kind == "amount"
    }
    spend = {name: estimate_spend(x, owners, len(design.customers)) for name, x in amounts.items()}
    record = replace(record, spend=spend)
    if arrivals is not None:
        posterior = posterior.merge(label_arrival_draws(arrivals, posterior.sizes["chain"]))
        corrections = np.log(estimates.draws.total_lift / hierarchy.estimates.draws.total_lift)
        outlook = _build_outlook(design, arrivals, owners, corrections.mean(axis=(0, 1)))
        record = replace(record, outlook=outlook, uplift=uplift, warm_start=arrivals.warm_start)
    if options.visit_term:
        posterior.attrs["has_visit_term"] = 1
    groups = {
        "posterior": posterior.merge(label_amounts(rng, design, posterior, amounts, owners[0]))
    }
    if estimates.sample_stats:
        stats = {name: (("chain", "draw"), x) for name, x in estimates.sample_stats.items()}
        groups["sample_stats"] = xr.Dataset(stats, {x: posterior[x] for x in ("chain", "draw")})
    groups |= build_prior_groups(rng, groups["posterior"], design.structure, design.settings.priors)
    groups |= compute_predictive_checks(rng, design, record)
    if options.log_likelihood:
        groups["log_likelihood"] = compute_pointwise_log_likelihood(
            record, design.log, estimates.snapshots, options.chains
        )
    return xr.DataTree.from_dict(groups), record


def _build_outlook(
    design: Design, arrivals: Population, owners: NDArray[Any], corrections: Any
) -> Outlook:
    """Filter all visits, so that anonymous ones count as evidence that their owner is active.

    `corrections` are the log lifts of all visits less those of the observed-owner ones.
    """
    observed = arrivals.mode.likelihood.design
    if not design.groups.count:
        return build_outlook(arrivals, [observed], np.append(0, corrections))
    calendar, mode = observed.calendar, arrivals.mode
    known_share = np.mean(owners < len(design.customers), axis=0)
    lift = np.exp(corrections @ observed.visit_actions)
    log_factors = np.append(np.log(known_share.sum() / lift.sum()), corrections)

    # The fitted calendar also follows the share of visits with a login, so it is set to all visits.
    totals = np.histogram(design.seconds, calendar.edges, weights=known_share)[0]
    counts, lifted = (
        np.histogram(observed.timelines.visit_seconds, calendar.edges, weights=x)[0]
        for x in (None, lift)
    )
    expected = (
        (counts - mode.evaluation.day_slopes) * (lifted + 1) / (counts + 1) * np.exp(log_factors[0])
    )
    weekly = ndimage.uniform_filter1d(np.array([totals, expected]), 7) * 7 + LEVEL_PRIOR_VISITS
    logs = (observed.replace_visits(owner, design.seconds) for owner in owners)
    return build_outlook(
        arrivals, logs, log_factors, np.log(weekly[0] / weekly[1]) * observed.has_calendar
    )
