"""The nearest-neighbour rule of Novak (2015), §4.2."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from visitant.data.visits.schedule import is_present
from visitant.numerics.rowwise import split_rows

CHUNK_PAIRS = 4_000_000


class NearestCustomer:
    """Mean squared Mahalanobis distance from a visit to each customer's identified visits."""

    def __init__(self, activities: NDArray[Any], owners: NDArray[np.intp], customer_count: int):
        known = np.flatnonzero(owners >= 0)
        centred = activities[known] - activities[known].mean(axis=0)
        variances, axes = np.linalg.eigh(centred.T @ centred / len(known))
        varies = variances > 1e-10 * variances.max(initial=0)
        self._points = activities @ (axes[:, varies] / np.sqrt(variances[varies]))

        counts = np.bincount(owners[known], minlength=customer_count)
        entries = 1 / counts[owners[known]], (owners[known], known)
        average = sparse.csr_array(entries, (customer_count, len(owners)))
        self._centres = average @ self._points
        self._squared_norms = np.where(counts > 0, average @ (self._points**2).sum(axis=1), np.inf)

    def compute_distances(self, visits: NDArray[np.intp]) -> NDArray[np.float64]:
        """Visits × customers: the distance, up to a constant for each visit."""
        return np.asarray(self._squared_norms - 2 * self._points[visits] @ self._centres.T)

    def find_nearest(
        self, visits: NDArray[np.intp], seconds: NDArray[Any], windows: NDArray[Any]
    ) -> NDArray[np.intp]:
        """The nearest of the customers whose window holds each visit's time."""
        nearest = np.empty(len(visits), np.intp)
        for chunk in split_rows(len(visits), CHUNK_PAIRS // len(windows)):
            present = is_present(windows, seconds[visits[chunk], None])
            # A customer with no identified visit ranks last among those present.
            distances = self.compute_distances(visits[chunk]).clip(max=1e300)
            nearest[chunk] = np.where(present, distances, np.inf).argmin(axis=1)
        return nearest
