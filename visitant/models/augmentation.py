"""Data augmentation: `max_new_customers` latent customers, each with an inclusion indicator."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from visitant.data.visits.schedule import ALL_CUSTOMERS, Sends
from visitant.numerics.arrays import expand_ranges

MIN_AUGMENTED = 100
SIZE_MULTIPLE = 64  # so that similar logs share one compiled sweep


class Augmentation(NamedTuple):
    """The number of augmented customers, and the known customers (donors) who resemble them.

    With a flat prior on the inclusion probability, the number of new customers has a flat prior up
    to `size` (Royle, Dorazio and Link).
    """

    size: int
    donors: NDArray[np.intp]
    identified_count: int  # among the donors
    imputes_sends: bool

    @property
    def roster_only_count(self) -> int:
        """The number of donors who are known only from the customers table."""
        return len(self.donors) - self.identified_count


NO_AUGMENTATION = Augmentation(0, np.zeros(0, np.intp), 0, False)


def plan_augmentation(
    identified_visits: NDArray[np.int64], sends: Sends, size: int | None
) -> Augmentation:
    """Select the donors; the default `size` is estimated from `identified_visits` per customer."""
    is_recipient = np.zeros(len(identified_visits), bool)
    is_recipient[sends.customer[sends.customer != ALL_CUSTOMERS]] = True
    # A marketing table with only identified customers was filtered to them. Any other table has all
    # its recipients, and so has no information on the number of non-recipients.
    is_filtered = bool(is_recipient.any() and identified_visits[is_recipient].all())
    donors = np.flatnonzero(is_filtered | ~is_recipient)
    counts = identified_visits[donors]
    identified_count = int(np.count_nonzero(counts))
    if size is None:
        singleton_count, doubleton_count = np.sum(counts == 1), np.sum(counts == 2)
        unseen_count = singleton_count**2 / (2 * (doubleton_count + 1))  # Chao's lower bound
        size = MIN_AUGMENTED + int(min(4 * unseen_count, 5 * identified_count))
        size += -size % SIZE_MULTIPLE
    return Augmentation(size, donors, identified_count, is_filtered)


def impute_sends(sends: Sends, augmentation: Augmentation, known_count: int) -> Sends:
    """Give each augmented customer one donor's personal sends, if `imputes_sends`."""
    if not augmentation.imputes_sends:
        return sends
    chosen = np.resize(np.random.default_rng(0).permutation(augmentation.donors), augmentation.size)
    order = np.argsort(sends.customer, kind="stable")
    first, last = (np.searchsorted(sends.customer[order], chosen + step) for step in (0, 1))
    augmented, rows = expand_ranges(first, last - first)
    imputed = sends.select_rows(order[rows])
    return sends.append_rows(imputed._replace(customer=known_count + augmented.astype(np.int64)))
