"""Application of a visit log's exclusions to an ad log."""

from dataclasses import replace

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from visitant.data.ads.log import AdLog, assign_users
from visitant.data.selection.exclusions import match_digests
from visitant.data.visits.log import VisitLayout
from visitant.numerics.arrays import is_in


def drop_excluded_users(ads: AdLog, layout: VisitLayout, visit_ids: ArrayLike) -> AdLog:
    """Drop the users whom `layout` excludes, and the anonymous rows of dropped visits.

    `visit_ids` are the visits that were kept. Anonymous rows that reference other visits stay if
    there were no exclusions, or if none references a kept visit: the logs are then mismatched.
    """
    is_kept = ~is_in(ads.users.index, match_digests(ads.users.index, layout.excluded_digests))
    users, new_index = ads.users[is_kept], np.append(is_kept.cumsum() - 1, -1)
    tables = {name: getattr(ads, name) for name in ("touches", "conversions", "anonymous_touches")}
    referenced = pd.concat([t["visit"][t["user"].isna()] for t in tables.values() if "visit" in t])
    referenced = pd.Index(referenced.dropna().unique(), "str")
    absent = referenced.difference(pd.Index(visit_ids, "str"))
    has_exclusions = layout.excluded_digests or layout.row_filter or len(ads.excluded_users)
    if not has_exclusions or len(absent) == len(referenced):
        absent = absent[:0]
    if is_kept.all() and absent.empty:
        return ads
    anonymous_count = 0
    for name, rows in tables.items():
        codes = rows["user"].array.codes
        dropped = (codes < 0) & (is_in(rows["visit"], absent) if "visit" in rows else False)
        anonymous_count += int(dropped.sum())
        kept = np.append(is_kept, True)[codes] & ~dropped
        tables[name] = assign_users(rows[kept], new_index[codes[kept]], users.index)
    note = (
        f"Left out with the visit log's excluded people: {np.count_nonzero(~is_kept):,} users, and "
        f"{anonymous_count:,} anonymous rows that name a visit which it lacks"
    )
    summary = ads.read_summary.add_assumption(note)
    return replace(ads, users=users, read_summary=summary, parent=ads, **tables)
