"""The join of an ad log to a visit fit."""

import numpy as np

from visitant.data.ads.log import AdLog, require_ad_log
from visitant.data.join import drop_excluded_users
from visitant.data.visits.log import VisitLog
from visitant.posterior.fit import VisitFit
from visitant.posterior.fit_validation import require_visit_fit
from visitant.posterior.identity.evidence import AdEvidence, validate_joinable
from visitant.posterior.identity.sampler import Identity
from visitant.validation import validate_integer


def identify(
    ads: AdLog,
    visits: VisitLog | VisitFit,
    *,
    draws: int = 20,
    audiences_alike: bool = False,
    seed: int = 0,
) -> Identity:
    """Compute the visits' evidence on the owners of an ad log's anonymous conversions and clicks.

    Pass the result as ``identity=`` to `survival.fit_conversions` or `emap.attribute`.

    Parameters
    ----------
    ads
        Its anonymous rows name their ``visit``, and its users have the customers' ids.
    visits
        A fitted visit model, or a visit log to fit one to: by ``em``, with no outsiders.
    draws
        The number of imputations over which results are pooled.
    audiences_alike
        Assume that the channels' users would convert alike given the same ads. Too few identified
        conversions among one channel's users then imply higher anonymity, even where the visits
        have no basket or device to confirm it. Targeting violates this assumption.
    seed
        The seed of the fit and of the owner draws.
    """
    validate_integer(draws, "draws", 2, 200)
    ads = require_ad_log(ads).load_in_memory()  # Any user could own any anonymous row.
    validate_joinable(ads)
    if isinstance(visits, VisitLog):
        from visitant.workflows.visit_model import VisitModel  # JAX takes seconds to import

        visits = VisitModel(outsiders=False).fit(visits, engine="em", seed=seed)
    visits = require_visit_fit(visits, "visits= also accepts a VisitLog.")
    if len(excluded := ads.excluded_users.intersection(visits.record.customers)):
        visits = visits.drop_customers(excluded)
    ads = drop_excluded_users(ads, visits.record.layout, visits.record.visits.id)
    evidence, notes = AdEvidence.from_fit(ads, visits), []
    if missing_visit_count := np.count_nonzero(evidence.conversion_visit == len(evidence.flat) - 1):
        notes.append(
            f"{missing_visit_count:,} of them name no visit, so only the ads point to their owners."
        )
    if not visits.converged:
        notes.append("The visit model has not converged, so its evidence may be biased.")
    return Identity(ads, evidence, draws, seed, audiences_alike, tuple(notes))
