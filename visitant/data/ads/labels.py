"""Channel and creative labels, counted in each partition and normalized over the whole log."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from visitant.io.columns.cells import factorize_text, read_labels
from visitant.io.table import Table
from visitant.numerics.arrays import Flags

UNLABELLED = "(none)"
ROLES = ("channel", "creative")


class RawLabels(NamedTuple):
    """A partition's unmerged labels, and the ``rows`` and ``touches`` of each."""

    cells: pd.Categorical
    counts: pd.DataFrame


@dataclass(frozen=True)
class LabelMapping:
    """The canonical label of each raw label, blank included, and the notes on that mapping."""

    by_raw_label: pd.Series
    notes: list[str]

    @classmethod
    def from_counts(cls, counts: Sequence[pd.DataFrame]) -> "LabelMapping":
        """Build the mapping from every partition's `RawLabels.counts`."""
        total = pd.concat(counts).groupby(level=0).sum()
        # Each variant occurs once here, so `read_labels` picks the first: the most frequent.
        total = total.sort_values("rows", ascending=False, kind="stable")
        table = Table.from_column(total.index, column := total.index.name)
        labels = pd.Series(read_labels(table, column), total.index).astype("str").fillna(UNLABELLED)
        return cls(labels[total["touches"] > 0].astype("category"), table.notes)

    @property
    def names(self) -> pd.Index:
        """The sorted canonical labels."""
        return self.by_raw_label.cat.categories

    def map_labels(self, cells: pd.Categorical) -> pd.Categorical:
        return self.by_raw_label.reindex(cells.categories).array.take(cells.codes)


def read_raw_labels(table: Table, touch: Flags) -> dict[str, RawLabels]:
    """Read each of `ROLES`. A missing column is replaced by the other, or else by blanks."""
    role_labels = {}
    for role in filter(table.roles.get, ROLES):
        column = table.roles[role]
        role_labels[role] = _count_raw_labels(column, *factorize_text(table.frame[column]), touch)
        blank_count = role_labels[role].counts["touches"].get("", 0)
        table.add_note(f"Touches with a blank {column!r}, labelled {UNLABELLED!r}", blank_count)
    if not role_labels:
        table.add_note(f"With no channel or creative column, every touch is in {UNLABELLED!r}")
        blank = _count_raw_labels("channel", np.zeros(len(touch), np.intp), pd.Series([""]), touch)
        return dict.fromkeys(ROLES, blank)
    fallback = next(iter(role_labels))
    for role in set(ROLES).difference(role_labels):
        table.add_note(f"With no {role} column, the {fallback} stands for it")
    return {role: role_labels.get(role, role_labels[fallback]) for role in ROLES}


def _count_raw_labels(column: str, codes: np.ndarray, text: pd.Series, touch: Flags) -> RawLabels:
    merged, raw_labels = pd.factorize(text.fillna(""))
    cells = pd.Categorical.from_codes(merged[codes], raw_labels, validate=False)
    rows = {"rows": cells.codes, "touches": cells.codes[touch]}
    counts = {name: np.bincount(item, minlength=len(raw_labels)) for name, item in rows.items()}
    return RawLabels(cells, pd.DataFrame(counts, raw_labels.rename(column)))
