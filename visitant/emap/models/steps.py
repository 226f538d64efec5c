"""Journeys as flat arrays of steps."""

from typing import NamedTuple

import numpy as np

from visitant.numerics.arrays import Flags, Floats, Integers


class Steps(NamedTuple):
    """Touches, sorted by journey and then by time."""

    journey: Integers
    label: Integers
    label_count: int
    click: Flags | None = None
    half_lives: Floats | None = None  # the age at the conversion, in half-lives

    def mark_ends(self) -> tuple[Flags, Flags]:
        """Masks of each journey's first step and last step."""
        edges = np.ones(len(self.journey) + 1, bool)
        np.not_equal(self.journey[1:], self.journey[:-1], out=edges[1:-1])
        return edges[:-1], edges[1:]


def normalize_scores(scores: Floats, journey: Integers, baseline: Floats | float = 0.0) -> Floats:
    """Each score over the sum of its journey's scores and `baseline`, or 0 if that sum is 0."""
    total = np.bincount(journey, scores)[journey] + baseline
    return np.divide(scores, total, out=np.zeros(len(scores)), where=total > 0)
