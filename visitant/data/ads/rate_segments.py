"""Piecewise-exponential conversion rates: the representation that all ad models share."""

from typing import NamedTuple

import numpy as np

from visitant.numerics.arrays import Floats, Integers


class RateSegments(NamedTuple):
    """Segments in which a user's conversion rate per day is ``level · exp(−decay · age)``.

    Overlapping segments add. `start` and `length` are in days, from the start of the log.
    """

    user: Integers
    start: Floats
    length: Floats
    level: Floats
    decay: Floats

    @classmethod
    def concatenate_segments(cls, *segments: "RateSegments") -> "RateSegments":
        return cls._make(np.concatenate(columns) for columns in zip(*segments, strict=True))

    def select_rows(self, rows: np.ndarray) -> "RateSegments":
        return RateSegments._make(column[rows] for column in self)

    def compute_expected_counts(self) -> Floats:
        """Integrate the rate over each segment."""
        return self.level * -np.expm1(-self._decay * self.length) / self._decay

    def draw_events(self, rng: np.random.Generator, scale: float) -> tuple[Integers, Floats]:
        """Draw the users and days of conversions, at `scale` times these rates."""
        counts = rng.poisson(scale * self.compute_expected_counts())
        segment = np.repeat(np.arange(len(self.user)), counts)
        decay = self._decay[segment]
        age = -np.log1p(rng.random(len(segment)) * np.expm1(-decay * self.length[segment])) / decay
        return self.user[segment], self.start[segment] + age

    @property
    def _decay(self) -> Floats:
        return np.where(self.decay == 0, 1e-12, self.decay)
