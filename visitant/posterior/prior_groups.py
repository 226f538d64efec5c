"""The ArviZ groups that compare the population's posterior with its prior."""

from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray
from scipy import special

from visitant.models.settings import Priors
from visitant.models.structure import Structure
from visitant.numerics.correlation_draws import draw_lkj_roots

PRIOR_DRAWS = 500
SAMPLE_DIMENSIONS = ("chain", "draw")
HALF_NORMAL_VARIABLES = ("sd", "noise_sd", "day_spread")
EXPONENTIALS = {"visits_per_week": "log_rate", "lift": "log_lift"}
LIKELIHOOD_DESCRIPTION = (
    "For power-scaling only: a skewed approximation to each variable's log posterior, less its log "
    "prior. For az.loo, fit with log_likelihood=True."
)


def build_prior_groups(
    rng: np.random.Generator, posterior: xr.Dataset, structure: Structure, priors: Priors
) -> dict[str, xr.Dataset]:
    """The ``prior``, ``log_prior`` and ``log_likelihood`` groups; none for a point estimate.

    A spread's prior is that of its scale, without the links. Densities omit constants.
    """
    if posterior.sizes["draw"] == 1:
        return {}
    prior, log_prior = {}, {}
    for name, (mean, sd) in _collect_normal_priors(posterior, structure, priors).items():
        variable = posterior[name]
        draws = rng.normal(mean, sd, (1, PRIOR_DRAWS, *variable.shape[2:])).astype(np.float32)
        prior[name] = variable.dims, np.abs(draws) if name in HALF_NORMAL_VARIABLES else draws
        log_prior[name] = _sum_elements(-(((variable.to_numpy() - mean) / sd) ** 2) / 2)
    for name, source in EXPONENTIALS.items():
        if name in posterior and source in prior:
            prior[name] = posterior[name].dims, np.exp(prior[source][1])
    if "activity_correlation" in posterior:
        variable, size = posterior["activity_correlation"], len(structure.activities)
        pairs = np.triu_indices(size, 1)
        roots = draw_lkj_roots(rng, size, priors.correlation, PRIOR_DRAWS).astype(np.float32)
        prior["activity_correlation"] = variable.dims, (roots @ roots.mT)[None, :, *pairs]
        upper = np.zeros((*variable.shape[:2], size, size), np.float32)
        upper[..., *pairs] = variable.to_numpy()
        log_determinant = np.linalg.slogdet(upper + upper.mT + np.eye(size, dtype=np.float32))[1]
        log_prior["activity_correlation"] = (priors.correlation - 1) * log_determinant

    log_likelihood = {
        name: _sum_elements(_estimate_log_density(posterior[name].to_numpy())) - density
        for name, density in log_prior.items()
    }

    def label_densities(densities: dict[str, NDArray[Any]]) -> xr.Dataset:
        variables = {name: (SAMPLE_DIMENSIONS, x) for name, x in densities.items()}
        return xr.Dataset(variables, {name: posterior[name] for name in SAMPLE_DIMENSIONS})

    coords: dict[Any, Any] = {x: posterior[x] for dims, _ in prior.values() for x in dims[2:]}
    return {
        "prior": xr.Dataset(prior, coords | {"chain": [0], "draw": np.arange(PRIOR_DRAWS)}),
        "log_prior": label_densities(log_prior),
        "log_likelihood": label_densities(log_likelihood).assign_attrs(
            description=LIKELIHOOD_DESCRIPTION
        ),
    }


def _collect_normal_priors(
    posterior: xr.Dataset, structure: Structure, priors: Priors
) -> dict[str, tuple[Any, Any]]:
    """The mean and sd of each variable whose prior is normal or half-normal."""
    kinds = {kind: getattr(priors, kind) for kind, _ in structure.parameters}
    arrays = structure.build_prior_arrays(priors, 1)
    moments = {kind: (prior.mean, prior.sd) for kind, prior in kinds.items()} | {
        "sd": (0, arrays.heterogeneity),
        "covariate_effect": (0, priors.covariate * arrays.parameter_sd),
        "anonymity_shift": (0, priors.anonymity_shift),
        "noise_sd": (0, 1),
        "day_spread": (0, priors.day_noise),
    }
    return {name: x for name, x in moments.items() if name in posterior}


def _estimate_log_density(draws: NDArray[Any]) -> NDArray[Any]:
    """Each element's log density at its chains × draws, taken as a shifted log-normal.

    A normal density would be far too low in a long tail, and its importance weights unreliable.
    """
    values = draws.reshape(draws.shape[0] * draws.shape[1], -1)
    quantiles = special.ndtri((np.arange(len(values)) + 0.5) / len(values)).astype(np.float32)
    scores = np.empty(values.shape, np.float32)
    np.put_along_axis(scores, values.argsort(axis=0), quantiles[:, None], axis=0)
    deviation = values - values.mean(axis=0)
    # The slope of the log Jacobian in the normal score, from the first two Hermite coefficients.
    linear = (deviation * scores).sum(axis=0)
    skew = (deviation * (scores**2 - 1)).sum(axis=0) / (linear + 1e-30)
    log_density = np.where(np.ptp(values, axis=0) > 0, -(scores**2) / 2 - skew * scores, 0)
    return log_density.reshape(draws.shape)


def _sum_elements(values: NDArray[Any]) -> NDArray[np.float64]:
    return np.asarray(values.reshape(*values.shape[:2], -1).sum(axis=2, dtype=float))
