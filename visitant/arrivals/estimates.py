"""Put the arrival model's posterior into an engine's estimates of the other parameters."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from visitant.arrivals.filter import LIFTS, RATE
from visitant.arrivals.parameters import Parameters
from visitant.arrivals.population import Population
from visitant.models.estimates import Estimates, PosteriorMoments
from visitant.models.structure import LOG_RATE
from visitant.numerics.arrays import Floats
from visitant.numerics.rowwise import sample_systematic, split_rows

CHUNK_ELEMENTS = 4_000_000
SAMPLED_CUSTOMERS = 512  # over whom marketing's part in the mean rate is averaged
MAX_AVERAGED_CUSTOMERS = 50_000  # likewise, for the total lift
MIN_VARIANCE_SHARE = 0.1  # of the spread of rates that marketing leaves unexplained


def merge_arrivals(
    rng: np.random.Generator, population: Population, estimates: Estimates, first_lift: int
) -> Estimates:
    """Insert the log lifts at θ's column `first_lift`, and replace the calendar.

    `estimates` has no log lifts and as many draws as `population`. Its log rate, a customer's mean
    over their window, becomes that without marketing.
    """
    likelihood, shape = population.mode.likelihood, estimates.draws.mean.shape[:2]
    design, views = likelihood.design, likelihood.layout.split_vector(population.draws)
    coefficients, sd = views.coefficients[..., 1:], views.lift_sd
    coefficients = coefficients.copy()
    coefficients[:, 0] += population.burst_lifts
    calendar = np.exp(likelihood.compute_log_calendar(population.draws)) * design.calendar.is_open
    calendar /= np.average(calendar, axis=1, weights=design.calendar.weeks)[:, None]
    shares = design.compute_exposed_shares(calendar.mean(axis=0))
    effect, variance = _regress_marketing_part(
        rng, design.customer_covariates, shares, coefficients, views
    )
    centre = design.customer_covariates.mean(axis=0)

    def insert_lifts(
        theta: NDArray[Any], lifts: Any = 0.0, change: Any = 0.0, axis: int = -1
    ) -> Any:
        """`theta` with `lifts` inserted, and `change` added to its log rate."""
        theta = np.moveaxis(theta, axis, -1)
        lifts = np.broadcast_to(lifts, (*theta.shape[:-1], design.action_count))
        merged = np.concatenate(
            [theta[..., :first_lift], lifts, theta[..., first_lift:]], axis=-1, dtype=theta.dtype
        )
        merged[..., LOG_RATE] += change
        return np.moveaxis(merged, -1, axis)

    def split_chains(values: NDArray[Any]) -> NDArray[Any]:
        return values.reshape(*shape, *values.shape[1:])

    draws, snapshots = estimates.draws, estimates.snapshots
    rate_sd, correlation = draws.sd[..., LOG_RATE], draws.anonymity_correlation
    reduced_sd = np.sqrt(
        np.maximum(rate_sd**2 - split_chains(variance), MIN_VARIANCE_SHARE * rate_sd**2)
    )
    draws = draws._replace(
        mean=insert_lifts(
            draws.mean, split_chains(centre @ coefficients), split_chains(-effect @ centre)
        ),
        sd=insert_lifts(draws.sd, split_chains(sd), reduced_sd - rate_sd),
        covariate_effect=insert_lifts(
            draws.covariate_effect, split_chains(coefficients[:, 1:]), split_chains(-effect[:, 1:])
        ),
        anonymity_correlation=insert_lifts(correlation) if correlation.size else correlation,
        calendar=split_chains(calendar),
        day_spread=split_chains(population.day_spread),
        total_lift=split_chains(_compute_total_lifts(population)),
    )

    chosen = np.linspace(0, len(sd) - 1, len(snapshots.arrival)).round().astype(int)
    lifts = _draw_lifts(rng, population, views.coefficients[chosen, :, 1:], sd[chosen])
    lifts += population.burst_lifts[chosen, None]
    parts = np.array([_compute_marketing_part(shares, x) for x in lifts], np.float32)
    arrival = np.concatenate([lifts, snapshots.arrival], axis=-1)
    arrival[..., LOG_RATE] -= parts
    covariance = insert_lifts(insert_lifts(snapshots.covariance), axis=-2)
    columns = first_lift + np.arange(design.action_count)
    # A lift depends on the other parameters through the log rate.
    loading = np.tile(np.eye(covariance.shape[1], dtype=np.float32), (len(chosen), 1, 1))
    loading[:, columns, LOG_RATE] = views.links[chosen] / np.sqrt(
        covariance[:, LOG_RATE, LOG_RATE, None]
    )
    covariance = loading @ covariance @ loading.mT
    covariance[:, columns, columns] = sd[chosen] ** 2
    snapshots = snapshots._replace(
        arrival=arrival,
        covariance=covariance,
        coefficients=insert_lifts(snapshots.coefficients, coefficients[chosen], -effect[chosen]),
        calendar=calendar[chosen].astype(np.float32),
    )
    known, others = estimates.customers, estimates.unidentified.moments
    known = PosteriorMoments(
        insert_lifts(known.mean, lifts.mean(axis=0), -parts.mean(axis=0)),
        insert_lifts(known.variance, lifts.var(axis=0), parts.var(axis=0)),
        known.noise_sd,
    )
    others = PosteriorMoments(
        insert_lifts(others.mean, centre @ coefficients.mean(axis=0)),
        insert_lifts(others.variance, (sd**2).mean(axis=0)),
        others.noise_sd,
    )
    unidentified = estimates.unidentified._replace(moments=others)
    return replace(
        estimates, draws=draws, snapshots=snapshots, customers=known, unidentified=unidentified
    )


def _compute_marketing_part(shares: Floats, log_lifts: NDArray[Any]) -> Floats:
    """The log of each customer's mean rate over their rate without marketing."""
    return np.asarray(np.log1p(shares.clip(max=1) * np.expm1(log_lifts)).sum(axis=-1))


def _regress_marketing_part(
    rng: np.random.Generator,
    covariates: Floats,
    shares: Floats,
    coefficients: Floats,
    views: Parameters,
) -> tuple[Floats, Floats]:
    """By draw, that part's coefficients on the covariates, and the variance that it adds."""
    rows = np.resize(rng.permutation(len(shares)), max(SAMPLED_CUSTOMERS, 10 * covariates.shape[1]))
    noise = rng.standard_normal((len(rows), 1 + shares.shape[1]))
    covariates, shares = (np.tile(x[rows], (2, 1)) for x in (covariates, shares))
    rate_noise, noise = np.split(np.vstack([noise, -noise]) / noise.std(axis=0), [1], axis=1)
    sds = np.exp(views.log_sd)
    parts = np.array(
        [
            _compute_marketing_part(shares, covariates @ x + noise * sd[LIFTS] + rate_noise * links)
            for x, sd, links in zip(coefficients, sds, views.links, strict=True)
        ]
    )
    effect, rate = parts @ np.linalg.pinv(covariates).T, sds[:, RATE, None] * rate_noise.T
    return effect, (parts - effect @ covariates.T + rate).var(axis=1) - rate.var(axis=1)


def _compute_total_lifts(population: Population) -> Floats:
    """Draws × actions. Among visits under an action, customers with a high lift weigh more."""
    likelihood = population.mode.likelihood
    design, views = likelihood.design, likelihood.layout.split_vector(population.draws)
    covariates, owner = design.customer_covariates, design.visit_owner
    log_lifts = views.log_mean_lift + population.burst_lifts
    for action, is_exposed in enumerate(design.visit_actions):
        weight = np.bincount(owner, is_exposed, len(covariates))
        weight = weight + 1e-9 * (not weight.any())
        rows, coefficients = np.flatnonzero(weight), views.coefficients[:, :, 1 + action]
        if len(rows) > MAX_AVERAGED_CUSTOMERS:
            rows = sample_systematic(weight.cumsum(), MAX_AVERAGED_CUSTOMERS, 0.5)
            weight = np.ones(len(weight))
        without = sum(
            np.exp(-coefficients @ covariates[rows[chunk]].T) @ weight[rows[chunk]]
            for chunk in split_rows(len(rows), CHUNK_ELEMENTS // len(coefficients))
        )
        log_lifts[:, action] += np.log(weight[rows].sum() / without)
    return np.asarray(np.exp(log_lifts))


def _draw_lifts(
    rng: np.random.Generator, population: Population, coefficients: Floats, sd: Floats
) -> NDArray[np.float32]:
    """Draws × customers × actions: log lifts, given each draw of the population."""
    likelihood, vector = population.mode.likelihood, population.mode.vector
    covariates, at_mode = likelihood.covariates, likelihood.layout.split_vector(vector)
    outputs, prior_variance = likelihood.filter_customers(vector), at_mode.lift_sd**2
    # Each customer's own evidence about their lifts, as a normal likelihood.
    precision = (1 / outputs.lift_variance.clip(min=1e-12) - 1 / prior_variance).clip(min=0)
    deviation = outputs.mean[:, LIFTS] - covariates @ at_mode.coefficients[:, 1:]
    evidence = precision * outputs.mean[:, LIFTS] + deviation / prior_variance
    draws = np.zeros((len(sd), *evidence.shape), np.float32)
    for draw, gamma, spread in zip(draws, coefficients, sd, strict=True):
        total = precision + spread**-2
        draw[:] = rng.normal((evidence + covariates @ gamma / spread**2) / total, total**-0.5)
    return draws
