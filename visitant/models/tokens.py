"""A visit's hour, weekday, traits, items and activities, as columns of indicator tokens."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse

from visitant.data.visits.log import VisitLog

ITEMS, ACTIVITIES = "items", "activities"


class Tokens(NamedTuple):
    """One token column: which of its values each visit has."""

    values: pd.Index
    indicators: sparse.csr_array  # visits × values


def read_tokens(
    log: VisitLog, visits: NDArray[np.intp], *, with_absences: bool = True
) -> dict[str, Tokens]:
    """The token columns of the log's `visits`, by name; an absent activity can be a token too."""
    time = log.visits["time"].iloc[visits].dt
    traits = {"hour": time.hour, "weekday": time.day_of_week}
    traits |= {f"trait {name}": values.iloc[visits] for name, values in log.traits.items()}
    tokens = {name: encode_one_hot(values) for name, values in traits.items()}
    if log.items.nnz:
        tokens[ITEMS] = Tokens(log.item_names, sparse.csr_array(log.items[visits], dtype="f4"))
    if len(log.activities.columns):
        present = log.activities.gt(0).to_numpy()[visits]
        signs = "+-" if with_absences else "+"
        values = [f"{sign}{name}" for sign in signs for name in log.activities]
        flags = np.hstack([present, ~present]) if with_absences else present
        indicators = sparse.csr_array(flags, dtype=np.float32)
        tokens[ACTIVITIES] = Tokens(pd.Index(values), indicators)
    return tokens


def read_size_tokens(log: VisitLog, visits: NDArray[np.intp]) -> dict[str, Tokens]:
    """The sizes of counts, amounts and baskets, in powers of two."""
    sizes: dict[str, Any] = {"basket size": log.items[visits].sum(axis=1)}
    for name, kind in log.layout.activities.items():
        if kind != "binary":
            sizes[f"size of {name}"] = log.activities[name].to_numpy(float)[visits]
    exponents = {name: np.rint(np.arcsinh(size) / np.log(2)) for name, size in sizes.items()}
    return {name: encode_one_hot(pd.Series(x.astype(int))) for name, x in exponents.items()}


def encode_one_hot(values: pd.Series) -> Tokens:
    """One value for each visit, or none where it is missing."""
    codes, labels = pd.factorize(values)
    rows = np.flatnonzero(codes >= 0)
    entries = (np.ones(len(rows), np.float32), (rows, codes[rows]))
    indicators = sparse.csr_array(entries, (len(codes), len(labels)))
    return Tokens(pd.Index(labels).astype("str"), indicators)


def align_tokens(tokens: Tokens, values: pd.Index) -> sparse.csr_array:
    """The indicators as visits × `values`; other values are dropped."""
    column = values.get_indexer(tokens.values)
    seen = np.flatnonzero(column >= 0)
    entries = (np.ones(len(seen), np.float32), (seen, column[seen]))
    return tokens.indicators @ sparse.csr_array(entries, (len(tokens.values), len(values)))
