"""Converters and customers: features, clusters, rates, the report and the command."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import visitant as vt
from visitant.clustering import cluster_converters, cluster_customers, history_features
from visitant.clustering.converters.features import FLAG_COLUMNS, find_search_channels
from visitant.models.structure import Structure
from visitant.report.pages.clusters import render_cluster_report

EVENTS = [
    ("007", 1, "impression", "banner", "flash", 5),
    ("007", 2, "click", "Paid Search", "text", 5),
    ("007", 2, "conversion", None, None, 5),
    ("007", 3, "click", "banner", "flash", 5),
    ("b", 1, "click", "Paid Search", "text", 5),
    ("b", 4, "conversion", None, None, 5),
    ("c", 1, "click", "Paid Search", "text", 5),
    ("c", 2, "conversion", None, None, 5),
    ("d", 1, "click", "Paid Search", "text", 90),
    ("e", 1, "click", "banner", "<b>$gif$", 15),
    ("e", 2, "click", "Paid Search", "text", 15),
    ("organic", 2, "conversion", None, None, 5),
    (None, 3, "conversion", None, None, 5),
]


def build_events(rows=EVENTS):
    frame = pd.DataFrame(rows, columns=["user", "time", "event", "channel", "creative", "weight"])
    return frame.assign(time=pd.Timestamp("2024-03-01") + pd.to_timedelta(frame["time"], "D"))


def simulate_hotel_log(users=4_000, **changes):
    """Converters of whom about 72% saw only display, 17% only searched, and 11% did both."""
    options = {"search_only": 0.21, "search_and_display": 0.11, "effects": {"click": 0}}
    options |= {"touches_per_user": 30, "conversions_per_user": 0.5, "seed": 0}
    return vt.simulate_ads(users, **options | changes)


def test_features_match_a_worked_example():
    features = history_features(vt.read_ads(build_events()))
    assert features.index.tolist() == ["007", "b", "c", "d", "e"]
    assert features.loc["007"].to_dict() == {
        "touches": 2,
        "creative[<b>$gif$]": 0,
        "creative[flash]": 1,
        "creative[text]": 1,
        "search_events": 1,
        "clicks": 1,
        "display_clicks": 0,
        "display_only": 0,
        "search_only": 0,
        "search_and_display": 1,
    }
    assert features["display_clicks"].tolist() == [0, 0, 0, 0, 1]
    assert features["search_only"].tolist() == [0, 1, 1, 1, 0]


def test_a_log_without_creatives_is_counted_by_channel():
    features = history_features(
        vt.read_ads(build_events().drop(columns="creative")), search="banner"
    )
    assert features["channel[banner]"].tolist() == features["search_events"].tolist()
    assert features["display_only"].tolist() == [0, 1, 1, 1, 0]


def test_search_channels_are_matched_by_whole_words():
    names = ["PaidSearch", "google / cpc", "SEM_brand", "research", "seminar", "social"]
    ads = vt.read_ads(build_events([("a", 1, "click", name, None, 1) for name in names]))
    assert set(find_search_channels(ads, None)) == set(names[:3])
    assert find_search_channels(ads, "Social") == ["social"]
    with pytest.raises(vt.InputError, match="no channel 'serch'"):
        find_search_channels(ads, ["serch"])


def test_rates_histories_and_notes_match_a_worked_example():
    clusters = cluster_converters(vt.read_ads(build_events()), 2)
    assert clusters.labels.to_dict() == {"007": 1, "b": 0, "c": 0}
    assert clusters.non_converters()["cluster"].to_dict() == {"d": 0, "e": 1}
    predicted = pd.Series({"e": 0.2, "d": 0.1, "c": 0.3, "b": 0.5, "007": 0.6})
    rates = clusters.conversion_rates(predicted)
    assert_allclose(rates["conversion_rate"], [10 / 100, 5 / 20])
    assert_allclose(rates["predicted_rate"], [13 / 100, 6 / 20])
    assert_allclose(rates.at[1, "upper"], 1 / (1 + 3 * np.exp(-1.96 * 2**0.5)), rtol=1e-4)
    history = clusters.medoid_histories().query("cluster == 1")
    assert history[["user", "days_before"]].to_numpy().tolist() == [["007", 1], ["007", 0]]
    assert clusters.describe()[0] == "Search only: typically 1 search."
    assert "anonymous conversions (1); users who converted only before any touch (1)" in repr(
        clusters
    )
    with pytest.raises(vt.InputError, match="user 'e'"):
        clusters.conversion_rates(predicted.drop("e"))


def test_user_weights_move_the_medoid():
    rows = [
        (user, 1, "click", "ad", None, weight)
        for user, weight in zip("abbccc", [9] + [1] * 5, strict=True)
    ]
    rows += [
        (user, 2, "conversion", None, None, weight)
        for user, weight in zip("abc", [9, 1, 1], strict=True)
    ]
    for frame, medoid in (
        (build_events(rows), "a"),
        (build_events(rows).drop(columns="weight"), "b"),
    ):
        clusters = cluster_converters(vt.read_ads(frame), 1)
        assert clusters.medoid_rows().index.tolist() == [medoid]
    with pytest.raises(vt.InputError, match="need non-converters"):
        clusters.conversion_rates()


def test_a_hotel_log_clusters_into_display_search_and_both():
    clusters = cluster_converters(simulate_hotel_log().read())
    assert clusters.k == 3
    assert_allclose(clusters.profiles()[list(FLAG_COLUMNS)], np.eye(3))
    assert_allclose(clusters.sizes()["share"], [0.72, 0.17, 0.11], atol=0.05)
    names = [description.split(":")[0] for description in clusters.describe()]
    assert names == ["Display only", "Search only", "Search and display"]


def test_the_report_warns_of_no_structure():
    ads = simulate_hotel_log(1_000, search_only=0, search_and_display=0, click_rate=0).read()
    clusters = cluster_converters(ads, max_k=6)
    assert clusters.k == 1
    assert 'warning">No cluster structure was found' in render_cluster_report(clusters)


def test_the_cluster_command_writes_its_files(run_cli, tmp_path):
    build_events().to_csv(tmp_path / "ads.csv", index=False)
    assert run_cli("cluster ads.csv --k 2 --no-predict --out .")[0] == 0
    members = pd.read_parquet(tmp_path / "members.parquet")
    assert members.set_index("user")["cluster"].to_dict() == {"007": 1, "b": 0, "c": 0}
    assert pd.read_parquet(tmp_path / "non_converters.parquet")["user"].tolist() == ["d", "e"]
    assert pd.read_csv(tmp_path / "clusters.csv")["members"].tolist() == [2, 1]
    page = (tmp_path / "report.html").read_text()
    assert "Search only: typically 1 search." in page and "the touches of user 007" in page
    assert "&lt;b&gt;$gif$" in page and "<b>" not in page

    status, _, message = run_cli("cluster ads.csv --k 3 --out .")
    assert status == 2 and "3 clusters of 2 distinct rows" in message
    assert (tmp_path / "report.html").read_text() == page


def test_predicted_rates_match_the_observed_rates_of_a_cox_log():
    ads = vt.simulate_ads(8_000, conversions_per_user=0.1, seed=0).read()
    table = cluster_converters(ads, 3).conversion_rates(vt.survival.fit_conversions(ads).predict())
    # Truncation moves a rate by up to a tenth. The interval's width is about 4 standard errors,
    # which gives a false-alarm rate below 2e-4.
    tolerance = 0.1 * table["conversion_rate"] + table["upper"] - table["lower"]
    assert ((table["predicted_rate"] - table["conversion_rate"]).abs() < tolerance).all()


@pytest.mark.slow
def test_the_command_predicts_the_rates_of_a_cox_log(run_cli, tmp_path):
    vt.simulate_ads(40_000, conversions_per_user=0.1, seed=0).events.to_parquet(tmp_path / "a.pq")
    assert run_cli("cluster a.pq --k 3 --out .")[0] == 0
    table = pd.read_csv(tmp_path / "clusters.csv")
    # Rates span 4% to 80%. Truncating histories at the conversion moves each by up to a tenth.
    assert_allclose(table["predicted_rate"], table["conversion_rate"], rtol=0.2)


def test_a_log_without_converters_or_a_frame_raises():
    with pytest.raises(vt.InputError, match="No user converted after a touch"):
        cluster_converters(vt.read_ads(build_events(EVENTS[8:])))
    with pytest.raises(vt.InputError, match="read_ads"):
        cluster_converters(build_events())
    with pytest.raises(vt.InputError, match="fitted visit model"):
        cluster_customers(build_events())


def test_customers_cluster_by_their_parameters_only():
    rng = np.random.default_rng(0)
    structure = Structure(("shoes", "hats"), 2, ("email",), (), (0,), has_anonymity=True)
    true_labels = rng.random(200) < 0.3
    summaries = pd.DataFrame(rng.normal(size=(200, 5)), columns=structure.names).rename(str)
    summaries[["activity[shoes]", "log_lift[email]", "log_rate"]] += 8 * true_labels[:, None]
    summaries["identified_visits"] = rng.poisson(9, 200)
    fit = SimpleNamespace(customers=summaries.copy, record=SimpleNamespace(structure=structure))
    clusters = cluster_customers(fit, max_k=5)
    assert clusters.labels.to_dict() == dict(zip(summaries.index, true_labels, strict=True))
    assert not {"identified_visits", "logit_anonymous"} & set(clusters.profiles())
    assert "high log_lift[email]" in clusters.describe()[1]
    assert list(cluster_customers(fit, 2, columns=["log_rate"]).profiles()) == ["log_rate"]
