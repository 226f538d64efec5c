"""Invariance of a run to interruption and to how its chains are scheduled."""

from dataclasses import replace

import jax
import numpy as np
import pandas as pd
import pytest

import visitant as vt
from tests.support.monte_carlo_error import compute_z_scores
from visitant.inference import checkpoints
from visitant.inference.gibbs import sampler
from visitant.inference.gibbs.padding import Padding
from visitant.inference.gibbs.problem import build_problem
from visitant.inference.progress import ProgressBar
from visitant.models.design import build_design

FIT_OPTIONS = {"seed": 3, "chains": 2, "warmup": 40, "sweeps": 120}


@pytest.fixture(scope="module")
def reference_fit(shop_model, shop_log):
    return shop_model.fit(shop_log, **FIT_OPTIONS)


@pytest.fixture
def sweep_counter(monkeypatch):
    """Counts all chains' sweeps, and interrupts the run once they pass its `limit`."""
    count = {"completed": 0, "limit": np.inf}

    def count_sweeps(bar, sweeps):
        count["completed"] += sweeps
        if count["completed"] > count["limit"]:
            raise KeyboardInterrupt

    monkeypatch.setattr(ProgressBar, "advance_stage", count_sweeps)
    monkeypatch.setattr(checkpoints, "SAVE_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(checkpoints, "MAX_TIME_SHARE", np.inf)
    return count


@pytest.fixture
def interrupt_fit(shop_model, shop_log, sweep_counter, tmp_path):
    def interrupt_after(sweeps):
        sweep_counter["limit"] = sweeps
        with pytest.raises(KeyboardInterrupt):
            shop_model.fit(shop_log, checkpoints=tmp_path, **FIT_OPTIONS)
        sweep_counter.update(completed=0, limit=np.inf)

    return interrupt_after


@pytest.mark.parametrize("sweeps", [40, 290], ids=["in warm-up", "in sampling"])
def test_an_interrupted_fit_resumes_to_the_same_draws(
    sweeps, interrupt_fit, reference_fit, shop_model, shop_log, sweep_counter, tmp_path
):
    interrupt_fit(sweeps)
    resumed = shop_model.fit(shop_log, checkpoints=tmp_path, **FIT_OPTIONS)
    assert sweep_counter["completed"] <= 2 * 160 - 0.7 * sweeps
    assert resumed.idata["posterior"].identical(reference_fit.idata["posterior"])
    pd.testing.assert_frame_equal(
        resumed.assignments(), reference_fit.assignments(), check_exact=True
    )
    pd.testing.assert_frame_equal(resumed.customers(), reference_fit.customers(), check_exact=True)


def test_a_higher_budget_resumes_from_the_final_checkpoint(
    shop_model, shop_log, sweep_counter, tmp_path
):
    options = FIT_OPTIONS | {"sweeps": None, "checkpoints": tmp_path}
    shop_model.fit(shop_log, max_sweeps=40, **options)
    assert shop_model.fit(shop_log, max_sweeps=60, **options).idata["posterior"].sizes["draw"] == 30
    assert sweep_counter["completed"] == 2 * (40 + 60)


def test_another_seed_or_log_ignores_the_checkpoint(
    interrupt_fit, shop, shop_model, shop_log, sweep_counter, tmp_path
):
    interrupt_fit(40)
    other_ages = replace(shop, customers=shop.customers.assign(age=range(60))).read()
    shop_model.fit(shop_log, checkpoints=tmp_path, **FIT_OPTIONS | {"seed": 4})
    shop_model.fit(other_ages, checkpoints=tmp_path, **FIT_OPTIONS)
    assert sweep_counter["completed"] == 2 * 2 * 160


def test_a_damaged_checkpoint_raises_an_input_error(interrupt_fit, shop_model, shop_log, tmp_path):
    interrupt_fit(40)
    [path] = tmp_path.iterdir()
    path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(vt.InputError, match="is damaged"):
        shop_model.fit(shop_log, checkpoints=tmp_path, **FIT_OPTIONS)


def test_sampling_stops_when_the_until_variables_converge(shop_model, shop_log):
    fit = shop_model.fit(shop_log, seed=0, chains=2, warmup=100, until="n_customers")
    assert fit.idata["posterior"].sizes["draw"] <= 500
    assert not fit.verdict.converged and "stopped as asked" in str(fit.verdict)
    with pytest.raises(vt.InputError, match=r"until must be one of .*, not 'activity_lift'"):
        vt.VisitModel().fit(shop_log, until="activity_lift")


def test_similar_logs_share_one_compiled_sweep():
    def compute_signature(seed):
        log = vt.simulate_visits(activities=3, seed=seed).read()
        problem = build_problem(build_design(log, vt.VisitModel(roster=True, outsiders=False)))
        padded = Padding(problem).pad_problem(problem)
        return problem.shape, (padded.shape, *map(np.shape, jax.tree.leaves(padded)))

    unpadded, padded = zip(*map(compute_signature, range(8)), strict=True)
    assert len(set(unpadded)) == 8 and len(set(padded)) <= 4


def test_vectorized_chains_agree_on_a_log_without_activities(monkeypatch):
    visits = vt.simulate_visits(20, seed=0).visits[["time", "customer"]].dropna()
    log, model = vt.read_visits(visits), vt.VisitModel(calendar=False, roster=True)
    options = {"seed": 0, "chains": 2, "warmup": 100, "sweeps": 600}
    threaded = model.fit(log, **options)
    monkeypatch.setattr(sampler, "should_vectorize_chains", lambda: True)
    vectorized = model.fit(log, **options | {"seed": 1})
    # For the mean and sd of the log rate, the false-alarm rate is 0.001.
    assert compute_z_scores(threaded, vectorized).max() < 3.5


@pytest.mark.slow
def test_vectorized_chains_agree_with_threaded_chains(shop_model, shop_log, monkeypatch):
    """A GPU uses the vectorised path. Its rounding differs, so the draws do too."""
    options = {"seed": 0, "chains": 4, "warmup": 200, "sweeps": 600}
    threaded = shop_model.fit(shop_log, **options)
    monkeypatch.setattr(sampler, "should_vectorize_chains", lambda: True)
    vectorized = shop_model.fit(shop_log, **options)
    # For some 25 parameters, the false-alarm rate is 0.001.
    assert compute_z_scores(threaded, vectorized).max() < 4.1
