"""The two real logs give their published counts."""

from dataclasses import replace

import pandas as pd
import pytest

from tests.support.real_data import load_complete_journey, load_online_retail

pytestmark = pytest.mark.slow


def test_online_retail_from_parquet_and_from_csv(tmp_path):
    data = load_online_retail()
    log = data.read_log()
    assert (len(log.visits), (log.owners < 0).sum()) == (19_773, 1_371)
    path = tmp_path / "retail.csv"
    pd.read_parquet(data.visits).to_csv(path, index=False, date_format="%m/%d/%Y %H:%M")
    from_csv = replace(data, visits=path).read_log()
    pd.testing.assert_frame_equal(from_csv.visits, log.visits)
    pd.testing.assert_frame_equal(from_csv.activities, log.activities)


def test_complete_journey():
    data = load_complete_journey(masked_share=0.2)
    log = data.read_log()
    assert (log.activities.shape, len(log.sends)) == ((155_848, 30), 6_589)
    assert set(log.visits.index[log.owners < 0]) == set(data.truth.index)
    assert len(set(log.customers.index) | set(data.truth)) == 2_469
    assert log.demographics["age"].count() == 801
