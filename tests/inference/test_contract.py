"""What the fit of every engine must offer, with or without a user's own terms."""

import numpy as np
import pytest

import visitant as vt


def add_weekend(visits):
    import pymc as pm

    effect = pm.Normal("weekend", 0, 0.3, dims="activity_name")
    return (visits["time"].dt.day_of_week >= 5).to_numpy()[:, None] * effect


def add_trend(days):
    import pymc as pm

    return pm.Normal("trend", 0, 0.3) * np.linspace(-1, 1, len(days))


SHORT_RUN = {"chains": 2, "warmup": 150, "sweeps": 200}
RUNS = {
    "em": {},
    "gibbs": SHORT_RUN,
    "pymc": SHORT_RUN | {"engine": "pymc"},
    "numpyro": SHORT_RUN | {"engine": "numpyro"},
    "custom": SHORT_RUN | {"visit_term": add_weekend, "rate_term": add_trend},
}


@pytest.fixture(scope="module")
def logs():
    shop = vt.simulate_visits(30, activities=2, weeks=6, anonymous_share=0.2, seed=0)
    return vt.hold_out(shop.read(), seed=0)


@pytest.fixture(scope="module")
def default_fit(logs):
    return vt.VisitModel(roster=True).fit(logs[0], seed=0)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name == "em" else pytest.mark.slow) for name in RUNS]
)
def test_a_fit_answers_every_question(logs, default_fit, name, tmp_path):
    training, test = logs
    fit = vt.VisitModel(roster=True).fit(training, seed=1, **RUNS[name])
    assert fit.record.engine == ("numpyro" if name == "custom" else name)

    table, expected = fit.population(), default_fit.population()
    means = expected.filter(regex=r"^(log_rate|log_lift|total_lift|activity)(\[|$)", axis=0)
    assert len(means) == 5
    assert table.loc[means.index, "mean"].between(means["lower"], means["upper"]).all()
    assert (table.loc[means.index, "lower"] < table.loc[means.index, "upper"]).all()
    assert {"posterior", "prior", "log_prior", "posterior_predictive"} <= set(fit.idata.children)

    totals = fit.assignments(30).groupby("visit")["probability"].sum()
    assert len(totals) == (training.owners < 0).sum()
    np.testing.assert_allclose(totals, 1, atol=1e-3)
    assert fit.customers().index.equals(training.customers.index)
    assert np.isfinite(fit.targets("email")["extra_visits"]).all()
    weekly_visits = len(training.visits) / 6
    assert weekly_visits / 2 < fit.forecast(7)["visits"].sum() < 2 * weekly_visits
    scores = vt.compare({"fit": fit, "default": default_fit}, test)["score"]
    assert abs(scores["fit"] - scores["default"]) < 0.2 * len(test.visits)

    fit.save(tmp_path / "fit.nc")
    loaded = vt.load(tmp_path / "fit.nc")
    assert loaded.population().equals(table)
    assert loaded.assignments().equals(fit.assignments())
    loaded.save_report(tmp_path / "report.html")
    assert "email" in (tmp_path / "report.html").read_text()
