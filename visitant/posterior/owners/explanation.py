"""The decomposition of a visit's owner log odds into the contribution of each feature."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from visitant.data.visits.schedule import find_cells, is_present
from visitant.errors import InputError
from visitant.imputation.assignment import compute_contributions
from visitant.models.structure import LOG_RATE
from visitant.numerics.orthant import compute_orthant_log_probability
from visitant.numerics.rowwise import compute_log_sum_exp
from visitant.posterior.record import Record
from visitant.posterior.scoring import Predictor
from visitant.posterior.visit_evidence import Evidence

REFERENCE_CUSTOMER_COUNT = 2000


def explain_visit(record: Record, visit: str, top: int) -> pd.DataFrame:
    """See `VisitFit.explain`."""
    owners, row = record.owners, np.flatnonzero(record.owners.visit == visit)
    if not len(row):
        raise InputError(f"This fit has no anonymous visit with the id {visit!r}.")
    candidates = owners.candidates[row[0], :top]
    candidates = candidates[candidates >= 0]

    # The average customer is taken over a systematic sample of those present.
    log_row = np.flatnonzero(record.visits.id == visit)
    seconds, predictor = record.visits.seconds[log_row], Predictor.from_record(record)
    present = np.flatnonzero(is_present(record.windows, seconds))
    customers: Any = np.append(candidates, present[:: -(-len(present) // REFERENCE_CUSTOMER_COUNT)])
    if record.owner_model is not None:
        contributions = compute_contributions(
            record.owner_model, predictor.exposure, log_row, customers[None]
        )
        terms = {name: values[0] for name, values in contributions.items()}
    else:
        assert record.evidence is not None
        terms = _explain_joint_model(predictor, record.evidence, row, seconds, customers)
    values = np.array(list(terms.values()))
    average = compute_log_sum_exp(values[:, len(candidates) :]) - np.log(
        len(customers) - len(candidates)
    )
    table = pd.DataFrame(
        values[:, : len(candidates)].T - average, record.customers[candidates], list(terms)
    )
    table.insert(0, "probability", owners.probability[row[0], : len(candidates)].astype(float))
    return table


def _explain_joint_model(
    predictor: Predictor, evidence: Evidence, row: Any, seconds: Any, customers: NDArray[np.intp]
) -> dict[str, NDArray[Any]]:
    structure = predictor.record.structure
    schedule = predictor.schedule
    profiles = predictor.profiles
    cells = find_cells(schedule, customers, seconds, schedule.search_depth)
    arrival = predictor.record.moments.mean[customers, structure.arrival_columns]
    marketing = (
        structure.compute_log_rate(arrival, schedule.cell_state[cells]) - arrival[:, LOG_RATE]
    )
    bounds = (evidence.lower[row], evidence.upper[row], structure.binary_count)
    terms = {
        "rate": profiles.log_rate[cells] - marketing,
        "marketing": marketing,
        "basket": compute_orthant_log_probability(
            *bounds, *profiles[1:], predictor.correlations.known, cells[None]
        )[0],
    }
    if (feature_scorer := predictor.build_feature_scorer(evidence)) is not None:
        for name, ratio in feature_scorer.compute_feature_ratios(row).items():
            name = "basket" if name == "activities" else name
            terms[name] = terms.get(name, 0) + ratio[0, customers]
    return terms
