"""The `em` engine on the two real logs; benchmarks/real_logs.py runs the sampler on them."""

import pandas as pd
import pytest

import visitant as vt
from tests.support import real_data
from visitant.workflows.evaluation.evaluate import score_fit

pytestmark = pytest.mark.slow


def test_complete_journey_has_no_lift_no_outsiders_and_findable_owners():
    data = real_data.load_complete_journey(masked_share=0.2)
    log = data.read_log()
    fit = vt.VisitModel().fit(log, engine="em", seed=0)
    scores = score_fit(fit, log, data.truth).scores.loc["model"]
    assert 0.85 < fit.population().loc["lift[campaign]", "mean"] < 1.15
    assert fit.assignments(1).query("kind == 'outsider'")["probability"].mean() < 0.02
    assert scores["first"] >= 0.45
    assert scores["log_score"] > -2.7
    assert scores["claimed"] == pytest.approx(scores["first"], abs=0.03)


def test_online_retails_other_channel_goes_to_no_known_customer():
    data = real_data.load_online_retail()
    table = vt.VisitModel().fit(data.read_log(), engine="em", seed=0).assignments(1)
    unidentified = table.query("kind != 'known'").groupby("visit")["probability"].sum()
    postage_invoices = pd.read_parquet(data.visits).query("StockCode == 'DOT'")["InvoiceNo"]
    assert unidentified[unidentified.index.isin(postage_invoices)].mean() > 0.9
