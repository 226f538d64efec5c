"""The second stage of the default fit, from the hierarchy's estimates to those of all visits."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from visitant.imputation import training
from visitant.imputation.anonymity import AnonymityDraws, draw_anonymity
from visitant.imputation.assignment import assign_owners
from visitant.imputation.owner_model import OwnerModel
from visitant.imputation.pooling import pool_draws, pool_estimates
from visitant.imputation.scorer.exposure import Exposure
from visitant.models.design import Design
from visitant.models.devices import MAX_LOGINS
from visitant.models.estimates import Estimates

MIN_DRAWS = 1000


class Imputation(NamedTuple):
    """The second stage's result."""

    estimates: Estimates
    owner_model: OwnerModel


def impute_owners(
    rng: np.random.Generator,
    design: Design,
    observed: Estimates,
    candidate_count: int | None,
    previous: OwnerModel | None = None,
) -> Imputation:
    """Add the latent-owner visits of `design` to the `observed` fit of its other visits.

    The scorer takes the weights of the `previous` fit of an earlier part of the log, if it can.
    """
    model, groups = training.build_owner_model(design, observed.draws), design.groups
    model = replace(model, weights=training.get_reusable_weights(previous, design, model))
    if not groups.count:
        return Imputation(observed, model)
    exposure = Exposure(design.schedule, model.windows, design.structure.arrival_effects)
    scorer = model.build_scorer(exposure, groups.count)
    if candidate_count:
        scorer = replace(scorer, top_count=max(candidate_count, MAX_LOGINS))
    model, anonymity, cache = training.train_owner_model(rng, design, model, scorer)

    queries = training.build_latent_queries(design, model)
    snapshot_count = len(observed.snapshots.arrival)
    scorer = scorer.with_weights(model.weights)
    constraints = groups.allowed, groups.is_out_of_distribution
    assignment = assign_owners(rng, model, scorer, queries, *constraints, snapshot_count, cache)

    shape = observed.draws.mean.shape[:2]
    count = max(shape[0] * shape[1], snapshot_count)
    flat = draw_anonymity(rng, design, model, anonymity, assignment, max(count, MIN_DRAWS))

    def select_draws(*shape: int) -> AnonymityDraws:
        return AnonymityDraws._make(x[: np.prod(shape)].reshape(*shape, *x.shape[1:]) for x in flat)

    draws = pool_draws(design, observed.draws, select_draws(*shape))
    snapshot_draws = select_draws(snapshot_count)
    return Imputation(
        pool_estimates(rng, design, observed, draws, snapshot_draws, assignment), model
    )
