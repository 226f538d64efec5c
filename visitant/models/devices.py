"""Constraints from device ids: they determine owners, limit candidates, or group visits."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse

from visitant.data.visits.schedule import is_present

# A device with more logins is a public terminal, and is ignored.
MAX_LOGINS = 32
# The mean and sd of log α, for customers and for outsider profiles, which pool many owners.
LOG_CONCENTRATION_PRIORS = ((0.0, 1.5), (3.0, 3.0))


def compute_log_device_weight(
    log_gamma: Callable[[Any], Any], alpha: Any, other_count: Any, visit_count: Any
) -> Any:
    """The log probability of `visit_count` visits on a new device, after `other_count` others."""
    log_alpha = other_count.__array_namespace__().log(alpha)
    return log_alpha + log_gamma(alpha + other_count) - log_gamma(alpha + other_count + visit_count)


class Logins(NamedTuple):
    """The customers who were seen on each device."""

    devices: pd.Index
    customers: sparse.csr_array  # devices × customers

    @classmethod
    def from_visits(
        cls, device: pd.Series, owners: NDArray[np.intp], customer_count: int
    ) -> "Logins":
        """Collect the logins of a log's identified visits."""
        logged_in = device.notna().to_numpy() & (owners >= 0)
        codes, devices = pd.factorize(device[logged_in])
        pairs = (np.ones(len(codes), bool), (codes, owners[logged_in]))
        return cls(pd.Index(devices), sparse.csr_array(pairs, (len(devices), customer_count)))

    def add_visits(self, device: pd.Series, owners: NDArray[np.intp]) -> "Logins":
        """A copy that includes the logins of further visits."""
        code, customer = self.customers.nonzero()
        devices = pd.concat([self.devices[code].to_series(), device], ignore_index=True)
        return self.from_visits(devices, np.append(customer, owners), self.customers.shape[1])

    def mask_public_devices(self, device: pd.Series) -> pd.Series:
        """`device`, with missing values for public terminals."""
        return device.mask(device.isin(self.devices[np.diff(self.customers.indptr) > MAX_LOGINS]))

    def find_candidates(
        self, device: pd.Series, seconds: NDArray[np.int64], windows: NDArray[np.int64]
    ) -> sparse.csr_array:
        """Visits × customers: the device's logins who are present at the visit's time."""
        code = self.devices.get_indexer(device)
        visits = np.flatnonzero(code >= 0)
        row, customer = self.customers[code[visits]].nonzero()
        present = is_present(windows[customer], seconds[visits[row]])
        pairs = (np.ones(present.sum(), bool), (visits[row][present], customer[present]))
        return sparse.csr_array(pairs, (len(device), len(windows)))


@dataclass(frozen=True, eq=False)
class VisitGroups:
    """Latent-owner visits, in groups that share an owner.

    The first `single_count` groups are single visits; the rest are devices without a login.
    """

    group_index: NDArray[np.int32]  # of each visit; non-decreasing
    single_count: int
    allowed: sparse.csr_array  # groups × customers; an empty row allows all
    is_out_of_distribution: NDArray[np.bool_]  # whether an outsider may own the group

    @classmethod
    def from_single_visits(cls, visit_count: int, customer_count: int) -> "VisitGroups":
        """One unrestricted group per visit."""
        unrestricted = sparse.csr_array((visit_count, customer_count), dtype=bool)
        index = np.arange(visit_count, dtype=np.int32)
        return cls(index, visit_count, unrestricted, np.ones(visit_count, bool))

    @property
    def count(self) -> int:
        """The number of groups."""
        return int(self.allowed.shape[0])

    @property
    def device_count(self) -> int:
        """The number of groups that are devices."""
        return self.count - self.single_count

    @property
    def size(self) -> NDArray[np.intp]:
        """Each group's number of visits."""
        return np.bincount(self.group_index)

    @property
    def first_visit(self) -> NDArray[np.intp]:
        """The index of each group's first visit, then the total visit count."""
        return np.searchsorted(self.group_index, np.arange(self.count + 1))

    @property
    def is_limited(self) -> NDArray[np.bool_]:
        """Whether each group's owner is restricted to its device's logins."""
        return np.asarray(np.diff(self.allowed.indptr) > 0)


def group_visits(
    device: pd.Series,
    candidates: sparse.csr_array,
    seconds: NDArray[np.int64],
    windows: NDArray[np.int64],
    is_out_of_distribution: NDArray[np.bool_],
) -> tuple[NDArray[np.intp], VisitGroups]:
    """Group visits by device; returns the visit order to which `VisitGroups` refers."""
    is_grouped = device.notna().to_numpy() & (np.diff(candidates.indptr) == 0)
    # A device is not grouped if no customer's window spans its first visit to its last.
    times = pd.Series(seconds[is_grouped]).groupby(device.to_numpy()[is_grouped])
    start_order = np.argsort(windows[:, 0])
    latest_end = np.append(0, np.maximum.accumulate(windows[start_order, 1]))
    started_count = np.searchsorted(windows[start_order, 0], times.transform("min"), side="right")
    is_grouped[is_grouped] = latest_end[started_count] > times.transform("max").to_numpy()

    single_count = int((~is_grouped).sum())
    group = np.empty(len(device), np.int32)
    group[~is_grouped] = np.arange(single_count)
    group[is_grouped] = single_count + pd.factorize(device[is_grouped])[0]
    order = np.argsort(group, kind="stable")
    first_visits = order[np.unique(group[order], return_index=True)[1]]
    allowed = candidates[first_visits]
    is_majority = 2 * np.bincount(group, is_out_of_distribution) >= np.bincount(group)
    is_majority &= np.diff(allowed.indptr) == 0
    return order, VisitGroups(group[order], single_count, allowed, is_majority)
