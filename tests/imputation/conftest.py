"""A shop for which the visit model is misspecified, and fits of its masked log."""

import numpy as np
import pandas as pd
import pytest

import visitant as vt
from tests.support.bursty_shop import simulate_bursty_shop
from visitant.workflows.evaluation.stress_tests import draw_mask


@pytest.fixture(scope="session")
def bursty_lines():
    lines = simulate_bursty_shop(
        1000, log_rate_sd=1.0, items=60, items_per_visit=2, burst_share=0.2, seed=5
    )
    return lines.astype({"visit": "str", "customer": "str"})


@pytest.fixture(scope="session")
def bursty_owners(bursty_lines):
    return bursty_lines.groupby("visit")["customer"].first()


@pytest.fixture(scope="session")
def fit_masked(bursty_lines, bursty_owners):
    """Fit the shop with 30% of its ids masked; returns the fit, the log and the masked owners."""
    fits = {}

    def fit(sd):
        if sd not in fits:
            mask = draw_mask(np.random.default_rng(0), pd.factorize(bursty_owners)[0], 0.3, sd)
            is_masked = bursty_lines["visit"].isin(bursty_owners.index[mask])
            log = vt.read_visits(
                bursty_lines.assign(customer=bursty_lines["customer"].mask(is_masked))
            )
            fits[sd] = vt.VisitModel().fit(log, engine="em", seed=0), log, bursty_owners[mask]
        return fits[sd]

    return fit
