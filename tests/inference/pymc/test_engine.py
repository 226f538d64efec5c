"""The PyMC declaration, its step method, and the engines that sample it."""

import itertools
import pickle

import cloudpickle
import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytest
from scipy import special

import visitant as vt
from tests.support.joint_density import compute_joint_log_density
from tests.support.joint_simulation import build_tiny_design
from visitant.inference.gibbs.kernels.calendar import update_exposure
from visitant.inference.gibbs.problem import build_problem
from visitant.inference.pymc.sampling import build_state
from visitant.models.declaration import declare_model
from visitant.models.terms import CustomTerms
from visitant.numerics.precision import enable_full_precision

# Unoptimised Python: these graphs are tiny, and compiling them would take longer than the tests.
PYTHON_MODE = pytensor.compile.Mode(linker="py", optimizer="fast_compile")


def draw_point(rng, model):
    point = {name: x + rng.normal(0, 0.4, x.shape) for name, x in model.initial_point().items()}
    if "owner" in point:
        cells = model.tensors.candidate_cell
        point["owner"] = ((cells >= 0) * rng.random(cells.shape)).argmax(axis=1)
    return point


def compile_tensors(model, tensors):
    return model.compile_fn(
        model.replace_rvs_by_values(tensors),
        inputs=model.value_vars,
        on_unused_input="ignore",
        mode=PYTHON_MODE,
    )


@pytest.fixture(scope="module")
def design():
    return build_tiny_design(open_population=False)


def test_the_jax_log_density_equals_pymcs(design):
    model, rng = declare_model(design, sum_owners=False), np.random.default_rng(0)
    terms = model.free_RVs + [x for x in model.potentials if x.name != "utilities_jacobian"]
    declared = model.compile_fn(model.logp(terms, jacobian=False), mode=PYTHON_MODE)
    values = compile_tensors(model, [*model.free_RVs, model.tensors.utility])
    actual, expected = [], []
    for _ in range(6):
        point = draw_point(rng, model)
        *drawn, utility = values(point)
        named = {
            variable.name: value for variable, value in zip(model.free_RVs, drawn, strict=True)
        }
        latent_cell = model.tensors.candidate_cell[np.arange(design.groups.count), point["owner"]]
        state = build_state(design, named, np.append(design.observed_cell, latent_cell))
        with enable_full_precision():
            problem = build_problem(design)
            residual = (utility - problem.compute_cell_utility(state)[state.cell]).T
            state = state._replace(residual=residual, days=update_exposure(problem, state.days))
            actual.append(float(compute_joint_log_density(problem, state)))

        # The two densities parameterise the correlation, the spreads and the days differently.
        diagonal, day_sd = (
            np.diagonal(named["correlation_root"]),
            np.sqrt(named["day_spread"] ** 2 + 1e-6),
        )
        jacobian = (
            np.arange(2, len(diagonal) + 2) @ np.log(diagonal) + np.log(named["noise_sd"]).sum()
        )
        jacobian += np.log(named["day_spread"]) - len(named["day_noise"]) * np.log(day_sd)
        expected.append(declared(point) + jacobian)

    assert np.ptp(expected) > 10
    assert np.diff(actual) == pytest.approx(np.diff(expected), abs=1e-3)


def test_the_step_draws_owners_from_the_exact_conditional(design):
    """With a user's `visit_term`; the expected probabilities come from PyMC's log density."""

    def declare_afternoon_effect(visits):
        return (visits["time"].dt.hour >= 12).to_numpy()[:, None] * pm.Normal(
            "afternoon", 1, shape=4
        )

    with declare_model(
        design, sum_owners=False, terms=CustomTerms(declare_afternoon_effect)
    ) as model:
        step = pickle.loads(
            cloudpickle.dumps(vt.AssignAnonymous(rng=0, compile_kwargs={"mode": PYTHON_MODE}))
        )
    point, logp = (
        draw_point(np.random.default_rng(1), model),
        model.compile_logp(mode=PYTHON_MODE),
    )
    exact = np.array(
        [
            [
                logp(point | {"owner": np.where(np.arange(7) == visit, owner, point["owner"])})
                for owner in range(3)
            ]
            for visit in range(7)
        ]
    )
    exact = np.exp(exact - exact.max(axis=1, keepdims=True))
    owners, moved = [], []
    for _ in range(2500):
        point, (statistics,) = step.step(point)
        owners.append(point["owner"])
        moved.append(statistics["owners_moved"])

    actual = (np.array(owners)[:, :, None] == np.arange(3)).mean(axis=0)
    assert actual == pytest.approx(
        exact / exact.sum(axis=1, keepdims=True), abs=0.045
    )  # four standard errors
    assert np.mean(moved[1:]) == pytest.approx((np.diff(owners, axis=0) != 0).mean())


def test_restoring_the_sampling_state_repeats_the_draws(design):
    """PyMC builds `sampling_state` from the step's private `_state_class`."""
    with declare_model(design, sum_owners=False) as model:
        step = vt.AssignAnonymous(rng=0, compile_kwargs={"mode": PYTHON_MODE})
    point, state = draw_point(np.random.default_rng(0), model), step.sampling_state

    def draw_owners():
        return [step.step(point)[0]["owner"].tolist() for _ in range(5)]

    expected = draw_owners()
    assert draw_owners() != expected
    step.sampling_state = state
    assert draw_owners() == expected


def test_summing_out_owners_equals_enumerating_them():
    """So `numpyro`, which samples the summed model, has the same posterior as `pymc`."""
    visits = pd.DataFrame({"customer": [*"aabc", None, None], "spend": [1, 2, 9, 4, 3, 8.5]})
    visits["time"] = pd.date_range("2024-01-01", periods=len(visits))
    log, model = vt.read_visits(visits, amounts=["spend"]), vt.VisitModel(calendar=False)
    marginal_model = model.build(log, sum_owners=True)
    summed_logp, logp = (
        x.compile_logp(mode=PYTHON_MODE) for x in (marginal_model, model.build(log))
    )
    for seed in range(3):
        point = draw_point(np.random.default_rng(seed), marginal_model)
        terms = [
            logp(point | {"owner": np.array(x)}) for x in itertools.product(range(3), repeat=2)
        ]
        # The discrete model also has a uniform prior of 1/9 on the owners.
        assert summed_logp(point) == pytest.approx(special.logsumexp(terms) + np.log(9))


def test_the_step_rejects_a_user_term_that_depends_on_owners(design):
    with declare_model(design, sum_owners=False) as model:
        pm.Potential("owner_penalty", (model["owner"] < 1).sum())
        with pytest.raises(vt.InputError, match="'owner_penalty' depends on the owners"):
            vt.AssignAnonymous()


def test_build_names_the_dimensions(shop_model, shop_log):
    model = shop_model.build(shop_log)
    assert model.named_vars_to_dims["innovations"] == ("customer", "parameter")
    assert list(model.coords["customer"]) == list(shop_log.customers.index)
    assert "activity_lift[email,a03]" in model.coords["parameter"]
    assert "owner" not in shop_model.build(shop_log, sum_owners=True)


@pytest.mark.parametrize(
    ("settings", "named"),
    [({"outsiders": True}, "outsiders"), ({"roster": False}, "new customers")],
)
def test_closed_population_engines_reject_open_population_settings(shop_log, settings, named):
    with pytest.raises(vt.InputError, match=f"'numpyro' does not support {named}"):
        vt.VisitModel(**settings).fit(shop_log, engine="numpyro")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("anonymous", ["model", "joint"])
def test_the_engines_agree(anonymous):
    simulated = vt.simulate_visits(
        15, visits_per_customer=14, activities=3, weeks=6, taste_sd=1.0, activity_range=(0.3, 0.5),
        anonymous_share=0.25, activity_lift=None, seed=0,
    )  # fmt: skip
    log, model = simulated.read(), vt.VisitModel(roster=True, outsiders=False, anonymous=anonymous)
    runs = {
        "gibbs": {"sweeps": 6000},
        # The joint model mixes slowly under NUTS, and the owners' bound is absolute.
        "pymc": {"sweeps": 3000 if anonymous == "joint" else 1000},
        "numpyro": {"sweeps": 3000 if anonymous == "joint" else 1000},
        "em": {},
    }
    # A term that is pinned near 0 leaves the posterior alone.
    runs["custom"] = runs["numpyro"] | {
        "engine": "numpyro",
        "visit_term": lambda _: 1e-3 * pm.Normal("extra"),
    }
    fits = {
        name: model.fit(log, seed=0, chains=2, progress=False, **{"engine": name} | options)
        for name, options in runs.items()
    }
    tables = {engine: fit.population().drop(["n_customers"]) for engine, fit in fits.items()}
    posterior_sd = (tables["gibbs"]["upper"] - tables["gibbs"]["lower"]) / 3.92
    owners = pd.DataFrame(
        {
            engine: fit.assignments(15).set_index(["visit", "kind", "customer"])["probability"]
            for engine, fit in fits.items()
        }
    )
    for engine in ("pymc", "numpyro", "custom"):
        error = posterior_sd * np.sqrt(1 / tables["gibbs"]["ess"] + 1 / tables[engine]["ess"])
        scores = (tables[engine]["mean"] - tables["gibbs"]["mean"]) / error
        assert scores.abs().max() < 3.9  # the false-alarm rate is 1 in 200
        assert (owners[engine] - owners["gibbs"]).abs().max() < 0.05
    means = ~posterior_sd.index.str.startswith("sd[")
    assert ((tables["em"]["mean"] - tables["gibbs"]["mean"]).abs() < posterior_sd)[means].all()
    assert owners["em"].corr(owners["gibbs"]) > 0.9
