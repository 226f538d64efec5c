"""Sample the PyMC model, and convert its draws to the Gibbs kernels' states to summarise them."""

import importlib
from typing import Any

import jax
import numpy as np
import pymc as pm
from numpy.typing import NDArray
from scipy import special

from visitant.candidates.scoring import TOP_K
from visitant.data.visits.schedule import ABSENT
from visitant.inference.engine import FitOptions
from visitant.inference.gibbs.problem import Problem, build_problem
from visitant.inference.gibbs.recording import (
    ThinningBuffer,
    compute_moment_sums,
    compute_snapshot_capacity,
    pool_moments,
    record_state,
    stack_trees,
)
from visitant.inference.gibbs.state import (
    CalendarState,
    NoiseState,
    OutsiderState,
    PopulationState,
    State,
)
from visitant.inference.progress import should_show_progress
from visitant.inference.pymc.step import AssignAnonymous
from visitant.models.declaration import DeclaredModel, declare_model
from visitant.models.design import Design
from visitant.models.estimates import Estimates
from visitant.models.settings import MIN_DAY_VARIANCE
from visitant.numerics.precision import enable_full_precision
from visitant.numerics.rowwise import pop_top_scores


def sample_model(
    design: Design, options: FitOptions, draws: int, nuts_sampler: Any, sum_owners: bool
) -> Estimates:
    """Declare the model, run `pm.sample`, and summarise the trace."""
    rng = np.random.default_rng(options.seed)
    progress = should_show_progress(options.progress)
    with declare_model(design, sum_owners, options.terms) as model:
        trace = pm.sample(
            draws,
            tune=options.warmup,
            chains=options.chains,
            random_seed=int(rng.integers(2**31)),
            step=[AssignAnonymous()] if "owner" in model else None,
            nuts_sampler=nuts_sampler,
            progressbar=progress,
            quiet=not progress,
            compute_convergence_checks=False,
            **(_choose_chain_method(options.chains) if nuts_sampler == "numpyro" else {}),
        )
    return read_trace(model, trace, rng)


def _choose_chain_method(chain_count: int) -> dict[str, Any]:
    """Importing PyMC's JAX module adds CPU devices, but only if JAX has not run yet."""
    importlib.import_module("pymc.sampling.jax")
    is_parallel = jax.local_device_count() >= chain_count
    return {"nuts": {"chain_method": "parallel" if is_parallel else "sequential"}}


def read_trace(model: DeclaredModel, trace: Any, rng: np.random.Generator) -> Estimates:
    """Summarise the draws as `gibbs` does, with owner probabilities given each draw's utilities."""
    design, candidate_cell = model.tensors.design, model.tensors.candidate_cell
    values = {rv.name: trace["posterior"][rv.name].to_numpy() for rv in model.free_RVs}
    names = ("cell_log_weight", "coefficients", "customer_term", "rate_term")
    tensors = [getattr(model.tensors, name) for name in names]
    evaluate_tensors = pm.compile(model.free_RVs, tensors, on_unused_input="ignore")
    chain_count, draw_count = values["scale"].shape[:2]
    probability = np.zeros(candidate_cell.shape, np.float32)
    draws, snapshots, moments = [], [], []
    with enable_full_precision():
        problem = jax.device_put(build_problem(design))
        for chain in range(chain_count):
            buffer = ThinningBuffer(compute_snapshot_capacity(chain_count))
            moment_sums: Any = None
            chain_draws = []
            for index in range(draw_count):
                point = {name: value[chain, index] for name, value in values.items()}
                point |= dict(zip(names, evaluate_tensors(*point.values()), strict=True))
                log_weight = np.take_along_axis(point["cell_log_weight"], candidate_cell, 1)
                log_weight[candidate_cell == ABSENT] = -np.inf
                probability += special.softmax(log_weight, axis=1)
                owner = (log_weight + rng.gumbel(size=log_weight.shape)).argmax(axis=1)
                cell = np.append(design.observed_cell, candidate_cell[np.arange(len(owner)), owner])
                draw, snapshot, moment = _summarise_state(problem, build_state(design, point, cell))
                chain_draws.append(draw)
                buffer.add_item(snapshot)
                moment_sums = (
                    moment if moment_sums is None else jax.tree.map(np.add, moment_sums, moment)
                )
            draws.append(stack_trees(chain_draws))
            snapshots.append(buffer.stack_items())
            moments.append(moment_sums)

    probability /= chain_count * draw_count
    top_customers, best = pop_top_scores(probability, min(TOP_K, len(design.customers)))
    others = probability.clip(min=0).sum(axis=1)
    customers, unidentified = pool_moments(moments, len(design.customers))
    stats = {name: x.to_numpy() for name, x in trace["sample_stats"].items() if x.ndim == 2}
    divergences = int(stats["diverging"].sum())
    custom_names = [
        x for x in model.named_vars if x in trace["posterior"] and x not in model.tensors.own_names
    ]
    is_absent = np.take_along_axis(candidate_cell, top_customers, 1) == ABSENT
    return Estimates(
        draws=stack_trees(draws),
        snapshots=jax.tree.map(lambda *chains: np.concatenate(chains), *snapshots),
        customers=customers,
        unidentified=unidentified,
        candidates=np.where(is_absent, -1, top_customers),
        probability=np.column_stack([best, others, 0 * others, 0 * others]),
        sample_stats=stats,
        run_statistics={"chains": chain_count, "draws": draw_count, "divergences": divergences},
        custom=trace["posterior"].to_dataset()[custom_names],
    )


def build_state(design: Design, point: dict[str, NDArray[Any]], cell: NDArray[Any]) -> State:
    """The kernels' state for values of the declared variables, without residuals or exposures."""
    size, activity_count = len(design.structure.names), len(design.outcomes)
    links = np.zeros((size, size))
    links[np.tril_indices(size, -1)] = design.priors.link_scale * point.get("links", 0)
    correlation_factor = point.get("correlation_root", np.eye(activity_count))
    day_sd = point.get("day_spread", np.ones(()))
    day_noise = point.get("day_noise", np.zeros(len(design.calendar.dates)))
    empty, standard = np.zeros(0), np.linalg.solve(np.eye(size) - links, point["innovations"].T).T
    standard = standard + point.get("customer_term", 0) / point["scale"]
    return State(
        population=PopulationState(point["coefficients"], point["scale"], links),
        standard=standard.astype(np.float32),
        covariates=design.covariates.to_numpy(np.float32),
        is_included=np.ones(len(design.customers), bool),
        donor=empty,
        inclusion_logits=empty,
        outsiders=OutsiderState(empty, empty),
        noise=NoiseState(
            correlation_factor / np.diagonal(correlation_factor)[:, None],
            np.log(point.get("noise_sd", empty)),
        ),
        residual=empty,
        cell=cell.astype(np.int32),
        days=CalendarState(
            point.get("calendar_effects", empty),
            np.exp(np.sqrt(day_sd**2 + MIN_DAY_VARIANCE) * day_noise + point.get("rate_term", 0)),
            np.log(day_sd),
            empty,
        ),
        log_concentration=np.zeros(2),
    )


@jax.jit
def _summarise_state(problem: Problem, state: State) -> tuple[Any, Any, Any]:
    return *record_state(problem, state), compute_moment_sums(problem, state)
