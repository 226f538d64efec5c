"""Builders of small ad logs from literal rows."""

import pandas as pd

import visitant as vt

START = pd.Timestamp("2024-03-01")
COLUMNS = ["user", "day", "event", "channel", "size_ratio"]


def build_ad_table(*rows, **columns):
    """Rows of (user, day, event[, channel[, size ratio]])."""
    table = pd.DataFrame([dict(zip(COLUMNS, row, strict=False)) for row in rows]).assign(**columns)
    return table.assign(time=START + pd.to_timedelta(table.pop("day"), "D").dt.round("s"))


def build_ad_log(*rows, **columns):
    return vt.read_ads(build_ad_table(*rows, **columns))
