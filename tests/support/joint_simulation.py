"""Exact joint draws of parameters and a tiny log, implemented independently of the sampler.

The sampler is compiled for one size of log, so draws are conditioned, by rejection, on the
numbers of identified visits, anonymous visits and devices.
"""

from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
from scipy import special, stats

import visitant as vt
from tests.support.outcomes import convert_utility_to_outcome
from visitant.data.visits.schedule import find_cells
from visitant.inference.gibbs.state import (
    CalendarState,
    NoiseState,
    OutsiderState,
    PopulationState,
    State,
)
from visitant.models.design import build_design
from visitant.models.devices import LOG_CONCENTRATION_PRIORS
from visitant.models.settings import MIN_DAY_VARIANCE

IDENTIFIED_COUNT, ANONYMOUS_COUNT, DEVICE_VISIT_COUNT = 5, 7, 4
START = pd.Timestamp("2024-03-04")
PRIORS = vt.Priors(
    activity=vt.Prior(0.2, 0.6, 0.8),
    activity_lift=vt.Prior(0.1, 0.5, 0.6),
    log_rate=vt.Prior(-0.9, 0.5, 0.7),
    log_lift=vt.Prior(0.2, 0.5, 0.6),
    logit_anonymous=vt.Prior(0.3, 0.7, 1.2),
    covariate=0.7,
    links=0.6,
    day_noise=0.6,
    outsider_rate=0.7,
)


def build_tiny_design(open_population):
    """Three customers, one of them late to join; every kind of activity, and two actions."""
    visit_count = IDENTIFIED_COUNT + ANONYMOUS_COUNT
    devices = ["x", "x", "y", "z"] if open_population else [None] * DEVICE_VISIT_COUNT
    visits = pd.DataFrame(
        {
            "time": START + pd.to_timedelta(np.linspace(0.5, 13.5, visit_count).round(2), "D"),
            "customer": ["a", "b", "a", "b", "a"] + [None] * ANONYMOUS_COUNT,
            "device": [None] * (visit_count - DEVICE_VISIT_COUNT) + devices,
            "tea": np.arange(visit_count) % 2,
            "cake": np.arange(visit_count) % 3 // 2,
            "pages": np.arange(visit_count) % 4,
            "spend": np.arange(visit_count) % 3 * 0.7,
        }
    )
    customers = pd.DataFrame(
        {"customer": ["a", "b", "c"], "age": [20, 35, 60], "start": [None, None, "2024-03-08"]}
    )
    marketing = pd.DataFrame(
        {
            "time": START + pd.to_timedelta([1.3, 8.1, 4.5, 6.2], "D"),
            "customer": ["a", "a", "b", None],
            "action": ["email", "email", "email", "sale"],
        }
    )
    log = vt.read_visits(
        visits,
        customers=customers,
        marketing=marketing,
        counts=["pages"],
        amounts=["spend"],
        window_days=4,
    )
    model = vt.VisitModel(
        activity_effects={"email": ["spend", "tea"]},
        roster=not open_population,
        outsiders=open_population,
        max_new_customers=4,
        anonymous="joint",
        priors=PRIORS,
    )
    design = build_design(log, model)
    if not open_population:
        return design
    # Which customers identify varies from draw to draw, so all three are donors.
    return replace(design, augmentation=design.augmentation._replace(donors=np.arange(3)))


def draw_joint_samples(rng, design, problem, count):
    """Pairs of a problem, whose data are simulated, and the state that made them."""
    drawn = []
    while len(drawn) < count:
        batch = _draw_prior(rng, design, problem.shape, 20_000)
        for index in np.flatnonzero(
            rng.random(20_000) < _compute_size_probability(batch, design, problem.shape)
        ):
            pair = _simulate_log(
                rng, design, problem, {k: x[index].copy() for k, x in batch.items()}
            )
            drawn += [pair] if pair else []
    return drawn[:count]


def _draw_prior(rng, design, shape, count):
    priors, size = design.priors, len(design.structure.names)
    activity_count, day_count = len(design.outcomes), len(design.calendar.dates)
    values = {
        "mean": rng.normal(
            priors.mean,
            np.outer(priors.covariate_sd, priors.parameter_sd),
            (count, *priors.mean.shape),
        ),
        "scale": rng.normal(0, priors.heterogeneity, (count, size)),
        "links": np.tril(priors.link_scale * rng.standard_cauchy((count, size, size)), -1),
        "effects": rng.normal(size=(count, design.calendar_basis.shape[1])),
        "spread": np.abs(rng.normal(0, PRIORS.day_noise, count)),
        "inclusion": rng.beta(
            1 + shape.known_count, 1, count
        ),  # given that the known customers are included
        "roster_share": rng.random(count),
        "outsider_utility": rng.normal(
            PRIORS.activity.mean, PRIORS.activity.sd, (count, shape.outsider_count, activity_count)
        ),
        "outsider_rate": rng.gamma(
            PRIORS.outsider_rate,
            1 / PRIORS.outsider_rate / design.open_weeks.sum(),
            (count, shape.outsider_count),
        ),
    }
    standard = rng.normal(size=(count, shape.member_count, size))
    for column in range(size):
        standard[..., column] += np.einsum("nrl,nl->nr", standard, values["links"][:, column])
    covariates = np.tile(design.covariates.to_numpy(), (count, 1, 1))
    values["donor"] = np.zeros((count, 0), int)
    if shape.augmented_count:
        weights = rng.dirichlet(np.ones(len(design.augmentation.donors)), count)
        values["donor"] = (
            rng.random((count, shape.augmented_count, 1)) > weights.cumsum(1)[:, None, :-1]
        ).sum(2)
        covariates[:, shape.known_count :, 1] = covariates[
            0, design.augmentation.donors[values["donor"]], 1
        ]
    is_included = rng.random((count, shape.member_count)) < values["inclusion"][:, None]
    is_included[:, : shape.known_count] = True

    theta = np.zeros((count, shape.row_count, size))
    theta[:, : shape.member_count] = (
        covariates @ values["mean"] + values["scale"][:, None] * standard
    )
    theta[:, shape.member_count :, :activity_count] = values["outsider_utility"]
    theta[:, shape.member_count :, -2] = np.inf
    theta[:, shape.member_count :, -1] = np.log(values["outsider_rate"])
    gamma_shape = 1 / (values["spread"][:, None] ** 2 + MIN_DAY_VARIANCE)
    factor = rng.gamma(gamma_shape, 1 / gamma_shape, (count, day_count))
    calendar = factor * np.exp(values["effects"] @ design.calendar_basis.T)

    schedule = design.schedule
    by_cell = theta[:, schedule.cell_customer]
    log_rate = by_cell[..., -1] + (by_cell[..., -4:-2] * schedule.cell_state).sum(-1)
    is_row_included = np.pad(is_included, ((0, 0), (0, shape.outsider_count)), constant_values=True)
    exposure = calendar @ _compute_cell_weeks(design).T
    expected = np.exp(log_rate.clip(max=20)) * exposure * is_row_included[:, schedule.cell_customer]
    share = special.expit(by_cell[..., -2])
    return values | {
        "standard": standard, "covariates": covariates, "is_included": is_included, "theta": theta,
        "factor": factor, "calendar": calendar, "exposure": exposure,
        "identified": expected * (1 - share), "anonymous": expected * share,
    }  # fmt: skip


@cache
def _list_intervals(design):
    """Intervals of time within one cell and one day, as (cell, day, start, end)."""
    schedule, day_edges = design.schedule, design.calendar.edges
    sends = np.append(design.sends.start, design.sends.end)
    edges = np.unique([*day_edges, *design.windows.ravel(), *sends.clip(0, day_edges[-1])])
    rows = np.arange(len(design.windows))[:, None]
    cell = find_cells(schedule, rows, edges[None, :-1], schedule.search_depth)
    index = np.nonzero(cell >= 0)[1]
    return cell[cell >= 0], design.calendar.find_days(edges[index]), edges[index], edges[index + 1]


def _compute_cell_weeks(design):
    cell, day, start, end = _list_intervals(design)
    weeks = np.zeros((cell.max() + 1, day.max() + 1))
    np.add.at(weeks, (cell, day), (end - start) / (7 * 86_400))
    return weeks


def _compute_size_probability(values, design, shape):
    known = design.schedule.cell_customer < shape.known_count
    probability = np.exp(-values["identified"][:, ~known].sum(1))
    for observed_count, expected in (
        (IDENTIFIED_COUNT, values["identified"][:, known]),
        (ANONYMOUS_COUNT, values["anonymous"]),
    ):
        probability *= stats.poisson.pmf(observed_count, expected.sum(1)) / stats.poisson.pmf(
            observed_count, observed_count
        )
    if shape.augmented_count:
        probability *= (1 - values["roster_share"]) ** values["is_included"][
            :, shape.known_count :
        ].sum(1)
    return probability


def _simulate_log(rng, design, problem, values):
    shape, rows = problem.shape, design.schedule.cell_customer
    weights = (values["identified"] * (rows < shape.known_count), values["anonymous"])
    cell = np.concatenate(
        [
            rng.choice(len(rows), count, p=w / w.sum())
            for count, w in zip((IDENTIFIED_COUNT, ANONYMOUS_COUNT), weights, strict=True)
        ]
    )
    identified_count = len(set(rows[cell[:IDENTIFIED_COUNT]]))
    if shape.augmented_count and rng.random() > values["roster_share"] ** (
        shape.known_count - identified_count
    ):
        return None

    log_concentration = rng.normal(*np.transpose(LOG_CONCENTRATION_PRIORS))
    group = np.arange(ANONYMOUS_COUNT)
    if shape.device_count:
        device = _draw_devices(
            rng, rows[cell[-DEVICE_VISIT_COUNT:]], np.exp(log_concentration), shape.member_count
        )
        if device.max() + 1 != shape.device_count:
            return None
        cell[-DEVICE_VISIT_COUNT:] = cell[-DEVICE_VISIT_COUNT:][np.argsort(device)]
        group[-DEVICE_VISIT_COUNT:] = shape.single_count + np.sort(device)

    interval_cell, day, start, end = _list_intervals(design)
    probability = (interval_cell == cell[:, None]) * (end - start) * values["calendar"][day]
    interval = (
        probability.cumsum(1) < rng.random((len(cell), 1)) * probability.sum(1, keepdims=True)
    ).sum(1)

    activity_count = len(design.outcomes)
    # A row of the LKJ Cholesky factor, over its diagonal element, is multivariate t.
    freedom = activity_count + 2 * PRIORS.correlation - 1 - np.arange(activity_count)
    below = np.tril(
        rng.normal(size=(activity_count,) * 2) / np.sqrt(rng.chisquare(freedom))[:, None], -1
    )
    root = below + np.eye(activity_count)
    sd = np.append([1, 1], np.abs(rng.normal(size=2)))
    root *= (sd / np.linalg.norm(root, axis=1))[:, None]
    residual = rng.normal(size=(len(cell), activity_count)) @ root.T
    theta = values["theta"][rows[cell]]
    utility = theta[:, :activity_count] + residual
    utility[:, [3, 0]] += design.schedule.cell_state[cell, :1] * theta[:, 4:6]
    if utility[:, 2].max() > np.log(5000):  # a condition on the data alone: no huge counts
        return None
    lower, upper = np.transpose(
        [
            outcome.compute_bounds(convert_utility_to_outcome(outcome, y))
            for outcome, y in zip(design.outcomes.values(), utility.T, strict=True)
        ],
        (1, 0, 2),
    ).astype(np.float32)

    data = replace(
        problem,
        seconds=rng.integers(start[interval], end[interval]).astype(np.int32),
        group_index=group.astype(np.int32),
        positive=upper[:2] > 0,
        lower=lower[2:],
        upper=upper[2:],
        daily_visits=np.bincount(day[interval], minlength=len(values["calendar"])).astype(float),
        donor_counts=np.array([identified_count, shape.known_count - identified_count], float),
    )
    return data, State(
        population=PopulationState(values["mean"], values["scale"], values["links"]),
        standard=values["standard"].astype(np.float32),
        covariates=values["covariates"].astype(np.float32),
        is_included=values["is_included"],
        donor=values["donor"].astype(np.int32),
        inclusion_logits=special.logit(
            [values["inclusion"], values["roster_share"]] if shape.augmented_count else []
        ),
        outsiders=OutsiderState(values["outsider_utility"], np.log(values["outsider_rate"])),
        noise=NoiseState(below, np.log(sd[2:])),
        residual=residual.T.astype(np.float32),
        cell=cell.astype(np.int32),
        days=CalendarState(
            values["effects"],
            values["factor"],
            np.log(values["spread"]),
            values["exposure"].astype(np.float32),
        ),
        log_concentration=log_concentration,
    )


def _draw_devices(rng, owners, concentration, member_count):
    """Each visit's device, by a Chinese restaurant process for each owner."""
    device = []
    for visit, owner in enumerate(owners):
        earlier = [device[other] for other in range(visit) if owners[other] == owner]
        alpha = concentration[int(owner >= member_count)]
        is_new_device = rng.random() < alpha / (alpha + len(earlier))
        device.append(max(device, default=-1) + 1 if is_new_device else rng.choice(earlier))
    return np.array(device)
