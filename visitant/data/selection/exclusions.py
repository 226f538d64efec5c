"""Exclusion lists: reading their ids, matching them, and storing them as digests."""

import os
from collections.abc import Collection, Iterable, Mapping
from hashlib import sha256
from pathlib import Path

import numpy as np
import pandas as pd

from visitant.data.ids import fold_ids
from visitant.errors import InputError
from visitant.io.columns.cells import read_ids
from visitant.io.files.load import Source, load_table
from visitant.io.files.paths import PARQUET, find_paths, get_format
from visitant.io.names import Roles, format_names, normalize_name
from visitant.numerics.arrays import Flags, is_in

type IdList = Source | Iterable[str | int]

EXCLUDED = "listed in exclude="
_ID_ROLES = ("customer", "user")
_ID_NAMES = ("customer_id", "user_id")
_DIGEST_LENGTH = 16


def read_exclusions(
    source: IdList | None, mapping: Mapping[str, str], encoding: str | None = None
) -> pd.Index:
    """Return the unique ids in a collection, or in a table's customer, user or only column."""
    if source is None:
        return pd.Index([], "str")
    if not isinstance(source, str | os.PathLike) and not hasattr(source, "columns"):
        if not isinstance(source, Iterable):
            raise InputError("exclude= takes the path of a file, a frame, or a list of ids.")
        values = [getattr(item, "as_py", lambda item=item: item)() for item in source]
        source = pd.DataFrame({"customer": pd.Series(values, dtype=object)})
    mapped = [name for key, name in mapping.items() if key.rpartition(".")[2] in _ID_ROLES and name]
    roles = Roles("exclude", (), (*mapped, *_ID_ROLES, *_ID_NAMES))
    # Read each file separately, since the first line of a file with no header is an id.
    sources = find_paths(source) if isinstance(source, str | os.PathLike) else [source]
    ids = pd.Index([], "str")
    for item in sources:
        table = load_table(item, roles, {}, encoding=encoding)
        columns = list(table.roles.values()) or list(table.frame.columns)
        if not table.roles and len(columns) > 1:
            raise InputError(
                f"{table.location} has {len(columns)} columns, and none is named "
                f"{format_names(roles.all_roles)}. Give the id column one of these names."
            )
        for column in columns:
            ids = ids.union(read_ids(table, column).categories)
        is_text = isinstance(item, Path) and get_format(item) not in PARQUET
        if is_text and not table.roles and normalize_name(columns[0]) not in ("id", "ids", "email"):
            header = load_table(pd.DataFrame({"id": columns}), roles, {})
            ids = ids.union(read_ids(header, "id").categories)
    return ids


def describe_exclusions(listed_count: int, found_count: int | np.integer) -> str:
    return f"Ids in exclude=: {listed_count:,}, of which {found_count:,} are in the tables"


def find_similar_ids(excluded: pd.Index, ids: pd.Index) -> pd.Index:
    """Return the `ids` that equal an `excluded` id after `fold_ids`."""
    return ids[is_in(fold_ids(ids), fold_ids(excluded))] if len(excluded) else ids[:0]


def add_id_variants(excluded: pd.Index, ids: pd.Index) -> pd.Index:
    """For each `excluded` id that is not in `ids`, add its variants, as ``007`` for ``7``."""
    if excluded.empty:
        return excluded
    return excluded.union(find_similar_ids(excluded[~is_in(excluded, ids)], ids))


def mark_rows(ids: pd.Categorical, selected_ids: Collection[str]) -> Flags:
    """Mark the rows of `ids` whose value is in `selected_ids`."""
    return np.asarray(np.append(is_in(ids.categories, selected_ids), False)[ids.codes])


def compute_digests(ids: Iterable[str], role: str = "customer") -> list[str]:
    """Return truncated SHA-256 digests, which match an id without storing it."""
    return [sha256(f"{role}:{item}".encode()).hexdigest()[:_DIGEST_LENGTH] for item in ids]


def match_digests(ids: pd.Index, digests: Collection[str], role: str = "customer") -> pd.Index:
    """Return the `ids` whose digest is in `digests`."""
    return ids[is_in(pd.Index(compute_digests(ids, role), "str"), digests)] if digests else ids[:0]
