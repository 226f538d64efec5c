"""The whole sweep leaves the joint distribution of parameters and data invariant.

Each replicate draws parameters and a log from the model, so the parameters are an exact posterior
draw, and then sweeps. No statistic may then change on average (Geweke 2004; Gandy and Scott 2020).
"""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from tests.support.joint_simulation import build_tiny_design, draw_joint_samples
from visitant.inference.gibbs.kernels import unidentified
from visitant.inference.gibbs.kernels.proposal import build_proposal
from visitant.inference.gibbs.padding import Padding
from visitant.inference.gibbs.problem import build_problem
from visitant.inference.gibbs.random_keys import wrap_key
from visitant.inference.gibbs.recording import stack_trees
from visitant.inference.gibbs.sweep import Tuning, run_sweep
from visitant.numerics.precision import enable_full_precision

FALSE_ALARM_RATE = 0.001


def compute_statistics(problem, state):
    theta, rows = problem.compute_parameters(state), problem.schedule.cell_customer[state.cell]
    population, latent = state.population, slice(problem.shape.observed_count, None)
    innovations = state.standard @ population.innovation_matrix.T
    named = {
        "mean": population.mean,
        "scale": population.scale,
        "links": population.links / problem.priors.link_scale / 2,
        "innovations": innovations,
        "theta": theta,
        "owners' theta": theta[rows[latent]].mean(axis=0),
        "owned": (rows[latent, None] == jnp.arange(problem.shape.row_count)).mean(axis=0),
        "same owner": (rows[latent, None] == rows[None, latent]).mean(),
        "residual": state.residual.mean(axis=1),
        "scatter": state.residual @ state.residual.T / len(rows),
        "correlation": state.noise.below_diagonal,
        "noise sd": state.noise.log_sd,
        "calendar": state.days.effects,
        "day factors": jnp.log(state.days.factor),
        "day spread": state.days.log_day_sd,
        "exposure": jnp.log(state.days.exposure.sum()) - 2,
        "inclusion": state.is_included.mean(),
        "demographics": (state.covariates[:, 1] * state.is_included).mean(),
        "inclusion logits": state.inclusion_logits,
        "outsiders": state.outsiders.log_rate,
        "concentration": state.log_concentration / 3,
    }
    bounded = {name: jnp.tanh(jnp.ravel(values).astype(float)) for name, values in named.items()}
    # Squares detect a wrong variance, and their sum a small error that many elements share.
    squares = {f"{name} squared": x**2 for name, x in bounded.items()}
    pooled = {f"{name}, pooled": x.sum(keepdims=True) for name, x in squares.items()}
    return bounded | squares | pooled


@jax.jit
def run_sweeps(key_words, problem, proposal, state, sweeps):
    tuning = Tuning.from_state(problem, state)
    tuning = tuning._replace(
        arrivals=tuning.arrivals._replace(step=jnp.array(0.25)), noise_step=0.4
    )

    def run_step(number, state):
        key = jax.random.fold_in(wrap_key(key_words), number)
        return run_sweep(key, problem, proposal, state, tuning, jnp.zeros(()))[0]

    return jax.lax.fori_loop(0, sweeps, run_step, state)


def strip_padding(state, padded, template):
    is_data = state.covariates[:, 0] > 0
    return state._replace(
        **{
            name: getattr(state, name)[is_data]
            for name in ("standard", "covariates", "is_included")
        },
        residual=state.residual[:, padded.is_data],
        cell=state.cell[padded.is_data],
        days=state.days._replace(exposure=state.days.exposure[: len(template.days.exposure)]),
    )


@pytest.fixture(autouse=True)
def limit_birth_proposals(monkeypatch):
    monkeypatch.setattr(unidentified, "MAX_PROPOSED", 3)


@cache
def draw_exact_samples(open_population, replicates):
    design = build_tiny_design(open_population)
    problem = build_problem(design, candidate_count=3)
    return problem, draw_joint_samples(np.random.default_rng(0), design, problem, replicates)


def find_biased_statistics(
    open_population, replicates, sweeps, modify_proposal=lambda proposal: proposal
):
    """The statistics whose mean change is significant, at a family-wise `FALSE_ALARM_RATE`."""
    problem, draws = draw_exact_samples(open_population, replicates)
    group_count, rng = problem.shape.group_count, np.random.default_rng(1)
    top_customers = np.tile(np.int32([1]), (group_count, 1))
    is_possible = np.tile([True, True, open_population, open_population], (group_count, 1))
    proposal = build_proposal(top_customers, np.array([0.15, 0.25, 0.5, 0.1]), is_possible, 3)
    padding, changes = Padding(problem), []
    proposal, summarise = (
        padding.pad_proposal(modify_proposal(proposal)),
        jax.jit(compute_statistics),
    )
    with enable_full_precision():
        for data, before in draws:
            padded, key_words = (
                padding.pad_problem(data),
                rng.integers(2**32, size=2, dtype=np.uint32),
            )
            after = run_sweeps(key_words, padded, proposal, padding.pad_state(before, rng), sweeps)
            after = strip_padding(jax.device_get(after), padded, before)
            changes.append(
                jax.tree.map(np.subtract, summarise(data, after), summarise(data, before))
            )
    changes = stack_trees(changes)
    assert all(np.isfinite(x).all() for x in changes.values())
    assert changes["scale"].std(axis=0).min() > 0.2, "a constant chain would pass trivially"
    scores = {
        f"{name}[{index}]": column.mean() / stats.sem(column)
        for name, values in changes.items()
        for index, column in enumerate(values.T)
        if column.std() > 1e-6
    }
    limit = stats.norm.isf(FALSE_ALARM_RATE / 2 / len(scores))
    return {name: round(z, 1) for name, z in scores.items() if abs(z) > limit}


def test_the_sweep_is_exact_with_new_customers_outsiders_and_devices():
    assert not find_biased_statistics(True, replicates=1500, sweeps=8)


def test_the_check_detects_weights_not_divided_by_the_proposal():
    def drop_log_weights(proposal):
        return proposal._replace(log_weight=np.zeros_like(proposal.log_weight))

    assert find_biased_statistics(True, replicates=1500, sweeps=8, modify_proposal=drop_log_weights)


@pytest.mark.slow
@pytest.mark.parametrize("open_population", [False, True])
def test_the_sweep_is_exact_with_more_replicates(open_population):
    assert not find_biased_statistics(open_population, replicates=8000, sweeps=15)
