"""A simulated shop's true parameters describe its log, conversions included."""

import numpy as np
import pandas as pd
import pytest
from scipy import special

import visitant as vt
from visitant.simulation.visits import START

WEEKS = 10


@pytest.fixture(scope="module")
def simulated():
    options = {"visits_per_customer": 4, "anonymous_share": 0.1, "log_lift": 1.0, "season": 0}
    visits = vt.simulate_visits(3000, activities=1, weeks=WEEKS, seed=0, **options)
    return vt.simulate_shop(visits, conversions_per_user=4, anonymous_share=0.6, seed=0).visits


def test_the_true_parameters_predict_the_log(simulated):
    """The tolerance is 4 Poisson standard errors: a false-alarm rate below 2e-4."""
    truth, visits, sends = simulated.parameters, simulated.visits, simulated.marketing
    emailed = sends["customer"].value_counts().reindex(truth.index, fill_value=0)
    rate = np.exp(truth["log_rate"])
    under_email = rate * np.exp(truth["log_lift[email]"]) * emailed
    anonymous = (under_email + rate * (WEEKS - emailed)) * special.expit(truth["logit_anonymous"])

    def index_by_week(customers, times):
        return pd.MultiIndex.from_arrays([customers, (times - START).dt.days // 7])

    owners = simulated.owners[visits["visit"]].to_numpy()
    emailed_count = (
        index_by_week(owners, visits["time"])
        .isin(index_by_week(sends["customer"], sends["time"]))
        .sum()
    )
    for count, expected in (
        (emailed_count, under_email),
        (visits["customer"].isna().sum(), anonymous),
    ):
        assert abs(count - expected.sum()) < 4 * np.sqrt(expected.sum())


@pytest.mark.parametrize("name", ["log_rate", "log_lift[email]", "logit_anonymous"])
def test_the_population_is_that_of_the_customers(simulated, name):
    values = simulated.parameters[name]
    assert abs(values.mean() - simulated.population[name]) < 4 * values.sem()
    # The sd of the log rate excludes age, which explains a tenth of its variance.
    assert simulated.population[f"sd[{name}]"] == pytest.approx(values.std(), rel=0.1)


def test_a_shop_whose_other_visits_are_all_identified():
    visits = vt.simulate_visits(30, activities=1, anonymous_share=0, response_sd=0, seed=0)
    population = vt.simulate_shop(visits, seed=0).visits.population
    assert population["logit_anonymous"] == -np.inf and population.notna().all()


@pytest.mark.parametrize(
    ("simulate", "options", "message"),
    [
        (vt.simulate_visits, {"customers": 0}, "customers must be an integer of at least 1"),
        (vt.simulate_visits, {"anonymous_share": 1}, "anonymous_share must be below 1"),
        (vt.simulate_ads, {"search_only": 0.6, "search_and_display": 0.6}, r"search_only \+"),
        (vt.simulate_ads, {"users": 10**7}, "touches_per_user must be a number from 1 to 5,"),
    ],
)
def test_an_invalid_argument_is_named(simulate, options, message):
    with pytest.raises(vt.InputError, match=message):
        simulate(**options)
