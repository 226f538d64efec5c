"""Markov revenue follows the removal effects on revenue."""

import pandas as pd
import pytest
from numpy.testing import assert_allclose

import visitant as vt
from visitant.emap import Rule
from visitant.emap.models import markov


def build_events(journeys):
    """A user for each (path, value), who converts unless the value is None."""
    rows = []
    for user, (path, value) in enumerate(journeys):
        for hour, channel in enumerate(path.split(">")):
            rows.append((f"2024-03-01 0{hour}:00", f"u{user}", "click", channel, None))
        if value is not None:
            rows.append(("2024-03-01 10:00", f"u{user}", "conversion", None, value))
    return pd.DataFrame(rows, columns=["time", "user", "event", "channel", "value"])


@pytest.mark.parametrize("dense_limit", [0, markov.MAX_DENSE_STATES])
@pytest.mark.parametrize(
    ("journeys", "order", "expected"),
    [
        ([("a", 1)] * 9 + [("b", 991)], 1, [9, 991]),
        # Without a, the chain loses 10 + 100/2 of 110; without b, 100.
        ([("a", 10), ("a>b", 70), ("b", 30), ("a", None)], 1, [110 * 60 / 160, 110 * 100 / 160]),
        # At order 2 the states distinguish the paths: the losses are 80 and 100.
        ([("a", 10), ("a>b", 70), ("b", 30), ("a", None)], 2, [110 * 80 / 180, 110 * 100 / 180]),
        ([("a", 0), ("b", 0)], 1, [0, 0]),
    ],
)
def test_revenue_matches_the_closed_form(monkeypatch, dense_limit, journeys, order, expected):
    monkeypatch.setattr(markov, "MAX_DENSE_STATES", dense_limit)
    rule, paths = Rule("markov", order=order), pd.DataFrame(journeys, columns=["path", "value"])
    paths = paths.assign(conversions=paths["value"].notna() * 1, nulls=paths["value"].isna() * 1)
    assert_allclose(vt.emap.attribute_paths(paths, rule)["value"][:2], expected)
    for partitions in (1, 3):
        ads = vt.read_ads(build_events(journeys), partitions=partitions)
        assert_allclose(vt.emap.attribute(ads, rule).by()["value"][:2], expected)
