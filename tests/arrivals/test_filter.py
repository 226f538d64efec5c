"""The filter against closed forms and finite differences."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import integrate, stats

import visitant as vt
from tests.support.changing_shop import DAY, START
from visitant.arrivals.density import ArrivalLikelihood
from visitant.arrivals.design import build_arrival_design
from visitant.arrivals.hessian import estimate_information
from visitant.models.design import build_design


def build_likelihood(log, **settings):
    return ArrivalLikelihood(build_arrival_design(build_design(log, vt.VisitModel(**settings))))


def read_days(days, length):
    """One customer's visits on `days`; another's span the log."""
    times = START + pd.to_timedelta([0, length - 0.5, *days], "D")
    return vt.read_visits(pd.DataFrame({"time": times, "customer": ["b"] * 2 + ["a"] * len(days)}))


@pytest.fixture(scope="module")
def likelihood():
    shop = vt.simulate_visits(
        40, visits_per_customer=4, activities=0, weeks=6, anonymous_share=0, seed=1
    )
    prices = shop.customers[["customer"]].assign(time=START + 9 * DAY, price=np.arange(40) % 3)
    rain = pd.DataFrame({"time": pd.date_range(START, periods=42), "rain": np.arange(42) % 4})
    return build_likelihood(shop.read(covariates=pd.concat([prices, rain])))


def test_the_gradient_matches_finite_differences(likelihood):
    vector = likelihood.layout.build_initial_vector()
    vector += np.random.default_rng(0).normal(0, 0.2, len(vector))
    steps = 1e-5 * np.eye(len(vector))
    values = np.array(
        [[likelihood.evaluate(vector + x * step).value for x in (1, -1)] for step in steps]
    )
    expected = (values[:, 0] - values[:, 1]) / 2e-5
    assert all(np.abs(x).max() > 0.01 for x in likelihood.layout.split_vector(expected))
    np.testing.assert_allclose(likelihood.evaluate(vector).gradient, expected, atol=1e-5)


def test_the_information_is_exact_outside_the_calendar(likelihood):
    vector, layout = likelihood.layout.build_initial_vector(), likelihood.layout
    centre, core = likelihood.evaluate(vector), slice(layout.indices.day_effects[0])
    steps = 1e-6 * np.eye(len(vector))[core]
    expected = [
        (centre.gradient - likelihood.evaluate(vector + x).gradient)[core] / 1e-6 for x in steps
    ]
    actual = estimate_information(likelihood, vector, centre, np.ones(len(vector), bool))
    np.testing.assert_allclose(actual[core, core], expected, atol=0.05)


def test_constant_rates_give_the_gamma_poisson_likelihood():
    likelihood = build_likelihood(
        read_days([3, 11.2, 40], 70), dynamics=False, calendar=False, roster=True
    )
    vector = likelihood.layout.build_initial_vector()
    views = likelihood.layout.split_vector(vector)
    views.coefficients[:], views.log_sd[0] = -1, np.log(0.8)
    shape, mean, weeks = 0.8**-2, np.exp(-1 + 0.8**2 / 2), 10
    count_probability = stats.nbinom.pmf(3, shape, shape / (shape + mean * weeks))
    actual = likelihood.filter_customers(vector).log_likelihood[0]
    assert actual == pytest.approx(np.log(count_probability * 6 / weeks**3), abs=1e-6)


def test_the_next_visit_has_a_density_that_sums_to_1():
    """Large drifts would expose a visit that is scored at another rate than its interval."""

    design = build_likelihood(read_days([2], 20), calendar=False).design
    vector = ArrivalLikelihood(design).layout.build_initial_vector()
    ArrivalLikelihood(design).layout.split_vector(vector).log_sd[:] = 0.3

    def compute_likelihood(days, end):
        seconds = (np.array(days) * 86400).astype(int)
        log = design.replace_visits(0 * seconds, seconds).truncate_at(int(end * 86400) + 1)
        return np.exp(ArrivalLikelihood(log).filter_customers(vector).log_likelihood[0])

    days = 2 + np.geomspace(0.0417, 17.999, 600)
    densities = [compute_likelihood([2, day], day) / 7 for day in days]
    assert integrate.trapezoid(densities, days) + compute_likelihood([2], 20) == pytest.approx(
        1, abs=0.02
    )


def test_broadcasts_equal_the_same_sends_to_each_customer():
    shop = vt.simulate_visits(30, activities=0, weeks=6, anonymous_share=0, seed=2)
    start = START + pd.to_timedelta(np.arange(0.3, 41, 0.7), "D")
    spots = pd.DataFrame({"time": start, "end": start + 0.2 * DAY, "action": "tv"})
    copies = spots.merge(shop.customers[["customer"]], how="cross")
    shared, copied = (
        build_likelihood(
            replace(shop, marketing=pd.concat([shop.marketing, x])).read(), roster=True
        )
        for x in (spots, copies)
    )
    assert (
        len(shared.design.timelines.segment_start) < len(copied.design.timelines.segment_start) / 10
    )
    vector = shared.layout.build_initial_vector()
    views = shared.layout.split_vector(vector)
    views.coefficients[0, 1:], views.day_noise[:] = (0.4, 0.7), np.sin(np.arange(42))
    # Without spreads of lifts, the order of a period's steps has no effect.
    views.log_sd[4:] = -20
    expected, actual = (x.evaluate(vector) for x in (copied, shared))
    assert actual.value == pytest.approx(expected.value, abs=1e-4)
    np.testing.assert_allclose(actual.day_slopes, expected.day_slopes, atol=1e-4)
