"""A shop whose visit model is known exactly, so that the join can be tested with no sampler."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
from scipy import special

import visitant as vt
from visitant.posterior.owner_table import Owners


def simulate_oracle_shop(customers=1500, activities=25, seed=0, **options):
    """Return the shop, and a stub fit that has every customer's true parameters."""
    visits = vt.simulate_visits(
        customers,
        visits_per_customer=1,
        weeks=6,
        activities=activities,
        activity_lift=None,
        activity_correlation=0,
        seed=seed,
    )
    shop = vt.simulate_shop(visits, seed=seed, **options)
    # Use the anonymity of the other visits, so that the channel dependence must be estimated.
    parameters = shop.visits.parameters.assign(logit_anonymous=visits.parameters["logit_anonymous"])
    return shop, build_oracle_fit(replace(shop.visits, parameters=parameters))


def build_oracle_fit(simulated, candidate_count=32):
    table, truth = simulated.visits, simulated.parameters
    anonymous = table["customer"].isna().to_numpy()
    intercepts = truth.filter(regex=r"^activity\[").to_numpy()
    activities = table.iloc[:, 3:].to_numpy()[anonymous]
    log_weight = (
        activities @ special.log_ndtr(intercepts).T
        + (1 - activities) @ special.log_ndtr(-intercepts).T
    )
    log_weight += (truth["log_rate"] + special.log_expit(truth["logit_anonymous"])).to_numpy()
    probability = special.softmax(log_weight, axis=1)
    candidates = np.argsort(-probability, axis=1)[:, :candidate_count]
    candidate_probability = np.take_along_axis(probability, candidates, axis=1)
    owners = Owners(
        table["visit"].to_numpy()[anonymous],
        candidates,
        np.pad(candidate_probability, ((0, 0), (0, 3))),
    )
    start = table["time"].min().tz_localize("UTC")
    record = SimpleNamespace(
        settings=vt.VisitModel(),
        layout=SimpleNamespace(excluded_digests=[], row_filter=None),
        customers=truth.index,
        start=start,
        end=table["time"].max().tz_localize("UTC"),
        visits=SimpleNamespace(
            id=table["visit"].to_numpy(),
            seconds=((table["time"] - table["time"].min()) // pd.Timedelta("1s")).to_numpy(),
            owner=truth.index.get_indexer(table["customer"]),
        ),
    )
    return SimpleNamespace(
        record=record,
        converged=True,
        customers=lambda: truth,
        assignments=lambda top: owners.build_table(truth.index, top),
    )
