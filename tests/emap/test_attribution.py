import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import visitant as vt
from tests.support.ad_tables import build_ad_log, build_ad_table
from visitant.emap import EMap, Rule, Windows, attribute, from_hazard, load, preset, score_curves
from visitant.emap.models.rules import RULES

quick_settings = settings(derandomize=True, deadline=None, max_examples=20, database=None)
NAMES = ["paid search", "a > b", "télé", "organic"]
fractions = st.floats(0, 1)
models = st.builds(
    EMap,
    st.dictionaries(st.sampled_from(NAMES), st.floats(0, 9)),
    st.floats(0, 99),
    fractions,
    fractions,
    fractions,
)
rows = st.tuples(
    st.sampled_from(["a", "b", "c", None]),
    st.sampled_from([0, 0.5, 1, 5, 9, 40]),
    st.sampled_from(["impression", "click", "conversion"]),
    st.sampled_from(NAMES),
    st.sampled_from([0.25, 1, 3]),
)
JOURNEY = [
    ("a", 0, "impression", "display"),
    ("a", 2, "click", "search"),
    ("a", 4, "impression", "display"),
    ("a", 7, "impression", "video"),
    ("a", 7, "conversion"),
]


def test_table_2_2():
    creatives = ["flash", "flash", "display", "display", "text", "flash"]
    touches = [("a", day / 10, "impression", name) for day, name in enumerate(creatives)]
    ads = build_ad_log(*touches, ("a", 1, "click", "text"), ("a", 2, "conversion"))
    credit = attribute(ads, EMap({"Flash": 1.25, "Display": 1, "Text": 0.1}, click=25)).touches()
    assert (100 * credit["credit"]).round(1).tolist() == [4.1, 4.1, 3.2, 3.2, 0.3, 4.1, 81.0]
    assert credit["credit"].iloc[-1] == pytest.approx(25 / 30.85)


def test_table_4_2():
    coef = {"creative[text]": 0.530, "click": 4.253, "log_size": 0.327, "recency": -0.013}
    model = from_hazard(coef | {"previous_clicks": 0.351, "click:previous_clicks": 0.2})
    actual = (
        round(model.weights["text"], 2),
        round(model.click, 1),
        model.size,
        round(model.recency, 3),
    )
    assert actual == (1.70, 70.3, 0.327, 0.087)
    assert model.order == 0 and model.notes == (
        "The fit gives order -0.221, which is clipped to 0.",
    )


def test_size_recency_and_order_match_the_closed_form():
    touches = [("a", 0, "click", "x"), ("a", 1, "click", "x", 3), ("a", 3.5, "impression", "x", 3)]
    model = EMap(click=10, size=0.5, recency=0.75, order=0.2)
    credit = attribute(build_ad_log(*touches, ("a", 7, "conversion")), model).touches()["credit"]
    np.testing.assert_allclose(credit, np.array([10, 8, 2 * 0.5]) / 19)


@pytest.mark.parametrize(
    ("rule", "display_search_video"),
    [
        ("last-ad", [0, 1, 0]),
        ("first", [1, 0, 0]),
        ("linear", [2, 1, 1]),
        ("position", [0.5, 0.1, 0.4]),
        ("time-decay", [0.5 + 2 ** (-3 / 7), 2 ** (-5 / 7), 1]),
        ("shapley", [1, 1, 1]),
        ("markov", [1, 1 / 2, 1]),
    ],
)
def test_rules_match_the_closed_form(rule, display_search_video):
    credit = attribute(build_ad_log(*JOURNEY), rule).by("channel")["conversions"]
    np.testing.assert_allclose(
        credit, [*np.divide(display_search_video, sum(display_search_video)), 0]
    )


@quick_settings
@given(st.lists(rows, max_size=25), models, st.sampled_from(RULES), st.randoms())
def test_credit_is_non_negative_conserved_and_invariant_to_row_order(events, model, rule, random):
    table = build_ad_table(("a", 0, "impression", "télé", 1), *events)
    table["value"] = np.arange(len(table)) * (table["event"] == "conversion")
    table["weight"] = table["user"].map({"a": 2.5}).fillna(1)
    ads, shuffled = (
        vt.read_ads(table),
        vt.read_ads(table.sample(frac=1, random_state=random.getrandbits(20))),
    )
    totals = [table["weight"] @ (table["event"] == "conversion"), table["weight"] @ table["value"]]
    for each in (model, rule):
        credit = attribute(ads, each)
        result = credit.by("channel")
        assert (result[["conversions", "lower", "value"]] >= 0).all(axis=None)
        np.testing.assert_allclose(result[["conversions", "value"]].sum(), totals)
        np.testing.assert_allclose(credit.touches()[["credit", "value"]].sum(), totals)
        pd.testing.assert_frame_equal(attribute(shuffled, each).by("channel"), result)


@quick_settings
@given(models, st.sampled_from(["impression", "click"]), st.sampled_from(NAMES))
def test_credit_is_non_increasing_in_age(model, event, name):
    ages = [0, 0.5, 3, 7, 7.1, 30, 31]
    journeys = [
        [(age, 40 - age, event, name), (age, 39, "impression", "other"), (age, 40, "conversion")]
        for age in ages
    ]
    ads = build_ad_log(*(row for journey in journeys for row in journey))
    credit = attribute(ads, model).touches().query("creative == @name")
    by_age = (
        credit["credit"].groupby(credit["user"].astype(float)).sum().reindex(ages, fill_value=0)
    )
    assert (by_age.diff().dropna() <= 1e-15).all() and by_age[31] == 0


def test_reserved_labels_instant_and_repeat_conversions():
    ads = build_ad_log(
        ("a", 0, "click", "a > b"),
        ("a", 0, "conversion"),
        ("a", 1, "conversion"),
        ("b", 0, "impression", "télé Paris"),
        ("b", 2, "click", "organic"),
        ("b", 3, "conversion"),
        ("c", 3, "conversion"),
        (None, 3, "conversion"),
    )
    expected = {
        "a > b": 2,
        "organic (in the log)": 0.5,
        "télé Paris": 0.5,
        "organic": 1,
        "anonymous": 1,
    }
    assert attribute(ads, "linear").by()["conversions"].to_dict() == expected
    totals = attribute(ads).compare().groupby("model")["conversions"].sum()
    assert set(totals.index) == {"balanced", *RULES} and np.allclose(totals, 5)


def test_logs_with_no_conversion_or_only_converters_are_noted():
    empty_credit = attribute(build_ad_log(*JOURNEY[:-1]))
    assert (empty_credit.compare()["conversions"] == 0).all() and empty_credit.touches().empty
    assert "no conversions" in repr(empty_credit)
    converters = attribute(build_ad_log(*JOURNEY))
    assert converters.model.name == "balanced" and "no non-converters" in repr(converters)
    with pytest.raises(vt.InputError, match="no non-converters"):
        vt.emap.fit(build_ad_log(*JOURNEY))


def test_any_column_splits_credit_with_revenue_and_spend():
    rows = [*JOURNEY, (None, 1, "impression", "video")]
    ads = build_ad_log(
        *rows,
        campaign=[7, 7, None, 8, None, 8],
        cost=[1, 2, 3, 4, 0, 6],
        value=[0] * 4 + [80, 0],
        weight=[2] * 5 + [1],
    )
    table = attribute(ads, "linear").by("Campaign")
    assert table["conversions"].to_dict() == {"(none)": 0.5, "7": 1, "8": 0.5, "organic": 0}
    assert table["spend"].iloc[:3].tolist() == [6, 6, 14]
    assert table.loc["7", "return_on_spend"] == 80 / 6
    with pytest.raises(vt.InputError, match="no column 'site'"):
        attribute(ads, "linear").by("site")


def test_the_bootstrap_resamples_users_not_conversions():
    rows = [(user, day, "conversion") for user in range(100) for day in range(1, 5)]
    ads = build_ad_log(*((user, 0, "click", "x") for user in range(100)), *rows)
    row = attribute(ads, "first").by().loc["x"]
    # Four conversions times a Poisson count of 100 users; 400 replicates give the width to 5%.
    assert row["upper"] - row["lower"] == pytest.approx(2 * 1.96 * 4 * 10, rel=0.2)


def test_markov_on_a_log_is_markov_on_its_paths():
    paths = pd.DataFrame(
        {"path": ["x>y", "y", "x>x>z", "z>y"], "conversions": [2, 1, 0, 1], "nulls": [1, 3, 2, 0]}
    )
    rows = []
    for path, conversion_count, null_count in paths.itertuples(index=False):
        for copy in range(conversion_count + null_count):
            rows += [
                (f"{path}{copy}", day, "impression", name)
                for day, name in enumerate(path.split(">"))
            ]
            rows += [(f"{path}{copy}", 4, "conversion")] * (copy < conversion_count)
    for rule in (Rule("markov"), Rule("markov", order=2)):
        expected = vt.emap.attribute_paths(paths, rule)["conversions"]
        np.testing.assert_allclose(
            attribute(build_ad_log(*rows), rule).by()["conversions"], expected
        )


def test_a_model_round_trips_through_toml_and_pickle(tmp_path):
    model = EMap(
        {'télé "x"\\': 2.5},
        9,
        0.1,
        0.2,
        0.3,
        {"a.b": 4},
        windows=Windows(3, 9, True),
        name="custom",
    )
    model.save(tmp_path / "model.toml")
    assert load(tmp_path / "model.toml") == model == pickle.loads(pickle.dumps(model))
    with pytest.raises(vt.InputError, match="overwrite"):
        model.save(tmp_path / "model.toml")
    assert (preset("direct-response").click, preset("direct-response").recency) == (50, 0.2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("recency = 1.5", "recency must be a number from 0 to 1"),
        ("recensy = 0.5", "Did you mean 'recency'"),
        ("[weights]\ntext = -1", "weight of 'text'"),
        ("weights = 3", "must map"),
        ("[windows]\nview_days = 'week'", "view_days must be a number above 0"),
        ("click = ", "cannot be read"),
    ],
)
def test_an_invalid_model_file_raises(tmp_path, text, message):
    (tmp_path / "model.toml").write_text(text)
    with pytest.raises(vt.InputError, match=f"model.toml.*{message}"):
        attribute(build_ad_log(*JOURNEY), tmp_path / "model.toml")


def test_score_curves_match_the_closed_form():
    ads = build_ad_log(("a", 1, "impression", "x"), ("a", 3, "click", "x"))
    curves = score_curves(ads, "a", EMap(click=5, recency=0.5), days=40)
    np.testing.assert_allclose(curves.instant.loc["a", [0, 7, 8, 33]], [1, 5.5, 5, 0])
    assert curves.cumulative.loc["a", 40] == pytest.approx(5 * 30 + 7 * 0.5 / np.log(2))


def test_intervals_narrow_as_the_log_grows():
    rng, user_count = np.random.default_rng(0), 40_000
    sessions = pd.DataFrame(
        {"user": np.arange(user_count), "time": pd.Timestamp("2024-01-01"), "conversion": 1}
    )
    ads = vt.read_ads(sessions.assign(channel=rng.choice(["a", "b"], user_count)))
    table = attribute(ads, "last-ad").by().loc[["a", "b"]]
    # Each count is Poisson. From 1,000 blocks and 400 resamples a width has an error of 5%.
    width = (table["upper"] - table["lower"]) / np.sqrt(table["conversions"])
    np.testing.assert_allclose(width, 2 * 1.96, rtol=4 * 0.055)


def test_control_characters_in_labels_and_notes_round_trip(tmp_path):
    model = EMap({"a\x7f\x01😀": 2}, notes=("No weight for b\x7f\x01.",))
    model.save(tmp_path / "emap.toml")
    assert load(tmp_path / "emap.toml") == model


def test_a_file_from_version_0_1_loads_and_is_rewritten_unchanged():
    path = Path(__file__).parent / "emap-0.1.toml"
    expected = EMap(
        {"télé": 2.5}, 9, 0.1, 0.2, 0.3, {"a.b": 4}, 0.5, Windows(3, 9, True), "channel", "saved"
    )
    assert load(path) == expected
    assert expected.to_toml() == path.read_text("utf-8")


def test_a_model_without_the_required_capability_raises():
    ads = build_ad_log(*JOURNEY)
    with pytest.raises(vt.InputError, match="not the name 'fitted'"):
        attribute(ads, "linear").compare(baselines=["fitted"])
    with pytest.raises(vt.InputError, match="model must be an EMap"):
        score_curves(ads, "a", "linear")
