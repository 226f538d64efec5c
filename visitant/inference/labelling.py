"""An engine's draws of the population, as named variables with the user's labels."""

from typing import Any

import numpy as np
import xarray as xr

from visitant.models.design import Design
from visitant.models.estimates import Draw
from visitant.models.structure import LOG_RATE

LABEL_DIMENSIONS = {"activity": "activity_name", "activity_lift": "effect", "log_lift": "action"}


def label_draws(draws: Draw, design: Design) -> xr.Dataset:
    """The ``posterior`` group. It holds only the variables that this model has."""
    structure, demographics = design.structure, design.demographics
    variables: dict[str, tuple[tuple[str, ...], Any]] = {}
    chain, draw = map(np.arange, draws.mean.shape[:2])
    coords: dict[str, Any] = {"chain": chain, "draw": draw, "parameter": structure.names}

    def add_variable(name: str, values: Any, **labels: Any) -> None:
        if np.size(values):
            variables[name] = (("chain", "draw", *labels), values)
            coords.update(labels)

    kinds, labels = np.array(structure.parameters).T
    for kind in dict.fromkeys(kinds[::-1].tolist()):
        values = draws.mean[..., kinds == kind]
        if kind in LABEL_DIMENSIONS:
            add_variable(kind, values, **{LABEL_DIMENSIONS[kind]: labels[kinds == kind].tolist()})
        else:
            add_variable(kind, values[..., 0])
    add_variable("visits_per_week", np.exp(draws.mean[..., LOG_RATE]))
    add_variable("lift", np.exp(draws.mean[..., kinds == "log_lift"]), action=coords.get("action"))
    add_variable("total_lift", draws.total_lift, action=coords.get("action"))
    add_variable("anonymity_shift", draws.anonymity_shift, action=coords.get("action"))
    add_variable("n_customers", draws.visitor_count + draws.new_count.astype(int))
    add_variable("sd", draws.sd, parameter=structure.names)
    covariates = design.covariates.columns[1:].tolist()
    effect = draws.covariate_effect
    add_variable("covariate_effect", effect, covariate=covariates, parameter=structure.names)
    if structure.has_anonymity and draws.anonymity_correlation.size:
        others = np.flatnonzero(kinds != "logit_anonymous")
        names = [structure.names[column] for column in others]
        correlation = draws.anonymity_correlation[..., others]
        add_variable("anonymity_correlation", correlation, correlate=names)
    first, second = np.triu_indices(len(structure.activities), 1)
    pairs = structure.format_pair_names(first, second)
    correlation = draws.activity_correlation[..., first, second]
    add_variable("activity_correlation", correlation, activity_pair=pairs)
    measured = list(structure.activities[structure.binary_count :])
    noise_sd = draws.noise_sd[..., structure.binary_count :]
    add_variable("noise_sd", noise_sd, measured_activity=measured)
    if design.settings.calendar:
        is_open = design.calendar.is_open
        open_days = design.calendar.dates[is_open].to_numpy()
        add_variable("calendar", draws.calendar[..., is_open], day=open_days)
        add_variable("day_spread", draws.day_spread)
    if design.augmentation.size:
        add_variable("n_new", draws.new_count.astype(int))
        add_variable("n_visitless", draws.visitless_count.astype(int))
        add_variable("new_visits", draws.new_visits.astype(int))
        if draws.mean.shape[:2] != (1, 1):  # a point estimate has no information on demographics
            imputed = draws.new_covariates[..., 1 : 1 + len(demographics.unit)]
            unscaled = demographics.centre.to_numpy() + demographics.unit.to_numpy() * imputed
            add_variable("new_demographics", unscaled, demographic=demographics.unit.index.tolist())
    if design.groups.is_out_of_distribution.any():
        add_variable("outsider_visits", draws.outsider_visits.astype(int))
    if design.groups.device_count and design.settings.anonymous == "joint":
        add_variable("device_concentration", draws.device_concentration)
    return xr.Dataset(variables, coords)
