"""Descriptive statistics of a visit log (Novak 2015, chapter 2)."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import stats

from visitant.data.visits.log import VisitLog
from visitant.models.design import build_design
from visitant.models.marketing import compute_exposed_shares
from visitant.models.settings import VisitSettings
from visitant.plotting import Figure, get_backend

VISIT_BANDS = {
    "1": 1,
    "2": 2,
    "3": 3,
    "4-5": 5,
    "6-10": 10,
    "11-20": 20,
    "21-30": 30,
    "31-100": 100,
    "over 100": np.inf,
}
MIN_VISITS_PER_STATE = 2


@dataclass(frozen=True, eq=False, repr=False)
class Exploration:
    """The result of `explore`.

    Attributes
    ----------
    visit_counts
        The customer count in each band of identified visit counts.
    activity_shares
        The share of ``identified`` and of ``anonymous`` visits with each activity.
    rate_ratios
        For each ``action`` and ``customer`` with two visits under it and two outside it, the
        ``ratio`` of those visit rates.
    tests
        For each action: of those ``customers``, how many visit ``faster`` under it, how many are
        ``expected`` to with no effect, and the binomial test's ``p_value``. It ignores seasons.
    """

    visit_counts: pd.Series
    activity_shares: pd.DataFrame
    rate_ratios: pd.DataFrame
    tests: pd.DataFrame

    def plot(self) -> Figure:
        """Visits per customer, activity shares and rate ratios."""
        return get_backend().plot_exploration(self)

    def __repr__(self) -> str:
        tables = (
            self.visit_counts.to_frame().T,
            self.activity_shares.head(10).round(3),
            self.tests,
        )
        return "\n\n".join(table.to_string() for table in tables if len(table))


def explore(log: VisitLog) -> Exploration:
    """Count visits and activities, and compare each customer with and without each action.

    Parameters
    ----------
    log
        The log to describe.

    Examples
    --------
    >>> import visitant as vt
    >>> vt.explore(vt.simulate_visits(20, activities=3, seed=1).read()).tests.index.tolist()
    ['email']
    """
    design = build_design(log, VisitSettings(anonymous="drop"))
    visits = np.bincount(design.observed_owner, minlength=len(design.customers))
    bands = pd.cut(visits, [0, *VISIT_BANDS.values()], labels=list(VISIT_BANDS))
    kind = np.where(log.owners < 0, "anonymous", "identified")
    shares = (
        (log.activities > 0).groupby(kind).mean().T.reindex(columns=["identified", "anonymous"])
    )

    exposed = compute_exposed_shares(design.schedule, design.open_exposure)
    ratios = [pd.DataFrame(columns=["action", "customer", "ratio"]).astype({"ratio": float})]
    tests = {}
    for action, name in enumerate(log.actions):
        exposed_visits = np.bincount(
            design.observed_owner,
            design.schedule.cell_state[design.observed_cell, action],
            len(visits),
        )
        is_eligible = (
            np.minimum(exposed_visits, visits - exposed_visits) >= MIN_VISITS_PER_STATE
        ) & (exposed[:, action] % 1 > 0)
        if is_eligible.any():
            exposed_visits = exposed_visits[is_eligible]
            visit_counts = visits[is_eligible]
            share = exposed[is_eligible, action]
            ratio = (exposed_visits / share) / ((visit_counts - exposed_visits) / (1 - share))
            ratios.append(
                pd.DataFrame(
                    {"action": name, "customer": design.customers[is_eligible], "ratio": ratio}
                )
            )
            tests[name] = _run_binomial_test(exposed_visits, visit_counts, share)
    columns = ["customers", "faster", "expected", "p_value"]
    return Exploration(
        visit_counts=bands.value_counts().rename("customers").rename_axis("identified visits"),
        activity_shares=shares.sort_values("identified", ascending=False).rename_axis("activity"),
        rate_ratios=pd.concat(ratios, ignore_index=True),
        tests=pd.DataFrame.from_dict(tests, "index", columns=columns).rename_axis("action"),
    )


def _run_binomial_test(
    exposed_visits: NDArray[Any], visits: NDArray[Any], share: NDArray[Any]
) -> tuple[Any, ...]:
    """The null probability of a higher rate is conditional on `MIN_VISITS_PER_STATE`, not 0.5."""
    cdf = stats.binom(visits, share).cdf
    low, high = MIN_VISITS_PER_STATE - 1, visits - MIN_VISITS_PER_STATE
    expected_visits = np.floor(visits * share + 1e-9)
    probability = (cdf(high) - cdf(expected_visits.clip(low, high))) / (cdf(high) - cdf(low)).clip(
        min=1e-300
    )
    faster = int((exposed_visits > expected_visits).sum())
    p_value = stats.binomtest(faster, len(exposed_visits), probability.mean()).pvalue
    return len(exposed_visits), faster, probability.sum(), p_value
