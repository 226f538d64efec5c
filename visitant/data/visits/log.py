"""The validated visit log, which is the input of every visit model."""

from dataclasses import dataclass, field
from functools import cached_property
from hashlib import sha256
from typing import Literal

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse

from visitant.data.visits.covariates import build_empty_covariates
from visitant.io.summary import ReadSummary
from visitant.numerics.arrays import find_indices

type ActivityKind = Literal["binary", "count", "amount"]


@dataclass(frozen=True)
class VisitLayout:
    """The JSON-compatible settings with which a log was read, for reading later visits.

    `row_filter` is the part of ``where`` that references no time, visit or person.
    `excluded_digests` are the digests of the excluded customer and device ids. `vendors` are the
    names that ``layout=`` gave.
    """

    columns: dict[str, str]
    activities: dict[str, ActivityKind]
    traits: list[str]
    timezone: str
    source_timezone: str | None
    date_format: str | None
    anonymous_ids: list[str]
    window_days: dict[str, float]
    line_items: bool = False
    encoding: str | None = None
    row_filter: str | None = None
    excluded_digests: list[str] = field(default_factory=list)
    vendors: list[str] = field(default_factory=list)


@dataclass(frozen=True, repr=False, eq=False)
class VisitLog:
    """Visits, their possible owners and the marketing sent to them: the result of `read_visits`.

    Ids are text. Times are integer seconds in the log's time zone; intervals are ``[start, end)``.

    Attributes
    ----------
    visits
        Indexed by ``visit``, in time order: ``time``, ``customer`` (missing where anonymous) and
        ``device`` (missing where unknown).
    activities, traits
        One row for each visit, with a numeric column per activity, a categorical one per trait.
    items, item_names
        The visits × items incidence matrix, and the names of its columns.
    customers, demographics
        Indexed by ``customer``: the ``start`` and ``end`` of the window in which each can visit;
        and float or categorical columns, which may have missing values.
    sends
        ``action``, ``customer`` (missing for all customers), ``start`` and ``end``. May overlap.
    start, end
        The local midnights that enclose the visits.
    layout, read_summary
        The settings with which the log was read, and the result of `summary`.
    covariates
        In time order: ``time``, ``customer`` (missing for all customers) and a float column for
        each covariate. A value holds until the next one for that ``customer``; NaN changes nothing.
    """

    visits: pd.DataFrame
    activities: pd.DataFrame
    traits: pd.DataFrame
    items: sparse.csr_array
    item_names: pd.Index
    customers: pd.DataFrame
    demographics: pd.DataFrame
    sends: pd.DataFrame
    start: pd.Timestamp
    end: pd.Timestamp
    layout: VisitLayout
    read_summary: ReadSummary
    covariates: pd.DataFrame = field(default_factory=build_empty_covariates)

    @property
    def actions(self) -> list[str]:
        """The sorted names of the marketing actions."""
        return sorted(self.sends["action"].unique())

    @property
    def covariate_names(self) -> list[str]:
        """The names of the covariates, in the order of their table."""
        return list(self.covariates.columns[2:])

    @property
    def owners(self) -> NDArray[np.intp]:
        """Each visit's index in `customers`, or -1 where it is anonymous."""
        return self._owners.copy()

    @cached_property
    def _owners(self) -> NDArray[np.intp]:
        return find_indices(self.customers.index, self.visits["customer"])

    @cached_property
    def fingerprint(self) -> str:
        """The SHA-256 digest of the visits and their activities."""
        frames = (self.visits[["time", "customer"]], self.activities)
        hashes = (pd.util.hash_pandas_object(f).to_numpy().tobytes() for f in frames if f.shape[1])
        return sha256(b"".join(hashes)).hexdigest()

    def summary(self) -> ReadSummary:
        """Return the counts of kept and dropped rows, the unused columns and the assumptions."""
        return self.read_summary

    def __repr__(self) -> str:
        return str(self.read_summary)
