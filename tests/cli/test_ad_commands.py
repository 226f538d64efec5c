import numpy as np
import pandas as pd
import pytest

import visitant as vt
from tests.support.ad_tables import build_ad_table


def test_simulate_survival_and_attribute_run_in_sequence(run_cli, tmp_path):
    assert run_cli("simulate ads --users 2000 --conversions-per-user 0.2 --out in")[0] == 0
    assert run_cli("check in/ads.csv")[1].startswith("Ad log")
    assert run_cli("survival in/ads.csv --out cox")[0] == 0
    coefficients = pd.read_csv("cox/coefficients.csv", index_col="term")
    assert vt.emap.load("cox/emap.toml").click == pytest.approx(
        np.exp(coefficients.loc["click", "coef"])
    )
    assert pd.read_parquet("cox/scores.parquet")["probability"].between(0, 1).sum() == 2000
    assert (tmp_path / "cox/report.html").read_text().count("data:image/png") == 4

    assert run_cli("attribute in/ads.csv --model cox/emap.toml --view-days 3 --out credit")[0] == 0
    channels, values = (
        pd.read_csv("credit/channels.csv"),
        pd.read_csv("in/ads.csv")["value"].dropna(),
    )
    assert list(channels)[:6] == ["model", "channel", "conversions", "lower", "upper", "value"]
    totals = channels.groupby("model")[["conversions", "value"]].sum()
    np.testing.assert_allclose(totals, [[len(values), values.sum()]] * 8)
    assert pd.read_parquet("credit/credit.parquet")["credit"].sum() == pytest.approx(len(values))
    assert "3 days for views" in (tmp_path / "credit/report.html").read_text()


def test_reports_escape_the_labels_of_a_tiny_log(run_cli, tmp_path):
    rows = [("a", 0, "click", "<b>$x$"), ("a", 0, "buy"), ("b", 1, "impression", "=1+1")]
    build_ad_table(*rows).rename(columns={"user": "cookie"}).to_csv("ads.csv", index=False)
    options = "ads.csv --column user=cookie --event buy=conversion"
    assert run_cli(f"check {options}")[1].startswith("Ad log")
    for command in ("survival", "attribute"):
        assert run_cli(f"{command} {options} --out {command}")[0] == 0
        page = (tmp_path / command / "report.html").read_text()
        assert "&lt;b&gt;$x$" in page and "<b>" not in page
    assert "'=1+1" in (tmp_path / "attribute/channels.csv").read_text()


def test_a_log_with_no_conversion_gets_credit_of_zero_but_no_hazard(run_cli, tmp_path):
    build_ad_table(("a", 0, "click", "x")).to_csv("ads.csv", index=False)
    assert run_cli("attribute ads.csv --out credit")[0] == 0
    assert not pd.read_csv("credit/channels.csv")["conversions"].any()
    assert "x" in set(pd.read_csv("credit/breakdown.csv")["label"])  # never stale
    for line, message in {
        "survival": "No user converts",
        "attribute --model linaer": "'linear'",
    }.items():
        status, _, stderr = run_cli(f"{line} ads.csv --out failed")
        assert status == 2 and message in stderr
    assert not (tmp_path / "failed").exists()


def test_check_detects_the_kind_of_log(run_cli):
    build_ad_table(("a", 0, "click", "x")).assign(customer="c", shoes=1).to_csv(
        "both.csv", index=False
    )
    assert run_cli("check both.csv")[1].startswith("Visit log")
    assert run_cli("check both.csv --column user=customer")[1].startswith("Ad log")


@pytest.mark.slow
def test_a_visits_table_gives_the_anonymous_conversions_owners(run_cli):
    shop = vt.simulate_shop(
        vt.simulate_visits(120, activities=8, weeks=6, activity_lift=None, seed=0), seed=0
    )
    shop.ads.events.to_csv("ads.csv", index=False)
    shop.visits.visits.to_csv("visits.csv", index=False)
    assert run_cli("attribute ads.csv --visits visits.csv --draws 3 --out credit")[0] == 0
    channels = pd.read_csv("credit/channels.csv")
    assert "anonymous" not in set(channels["channel"])
    totals = channels.groupby("model")[["conversions", "drop_and_scale"]].sum()
    np.testing.assert_allclose(totals, (shop.ads.events["event"] == "conversion").sum())
