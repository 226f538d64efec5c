"""Strict settings for the whole run, and one small fit that many tests share."""

import os
import sys

import pytest

# Test workers share the cores, and no test may write to the user's cache.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("JAX_ENABLE_COMPILATION_CACHE", "false")
os.environ.setdefault("MPLBACKEND", "agg")
os.environ.setdefault("PYTENSOR_FLAGS", "cxx=")  # a machine need not have a C compiler

import visitant as vt
from visitant.cli import main


@pytest.fixture(scope="session")
def shop():
    return vt.simulate_visits(
        60,
        activities=8,
        activity_range=(0.3, 0.6),
        taste_sd=1.3,
        anonymous_share=0.3,
        log_lift=0.8,
        seed=0,
    )


@pytest.fixture(scope="session")
def shop_log(shop):
    return shop.read()


@pytest.fixture(scope="session")
def shop_model():
    return vt.VisitModel(activity_effects={"email": ["a01", "a03"]})


@pytest.fixture(scope="session")
def shop_fit(shop_model, shop_log):
    return shop_model.fit(shop_log, seed=1, chains=2, warmup=200, sweeps=500, log_likelihood=True)


@pytest.fixture(scope="session")
def shop_em(shop_model, shop_log):
    return shop_model.fit(shop_log, engine="em", seed=1)


@pytest.fixture
def run_cli(monkeypatch, capsys, tmp_path):
    """Run a command line in an empty directory; return its exit status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)

    def run_command(line):
        monkeypatch.setattr(sys, "argv", ["visitant", *line.split()])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code, *capsys.readouterr()

    return run_command
