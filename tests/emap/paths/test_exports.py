"""Path tables as other tools write them."""

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

from tests.support.dtype_variants import build_reference, draw_variant
from visitant import InputError
from visitant.emap import attribute_paths


def compute_credit(rows, rule="linear", names=("path", "conversions"), **options):
    table = attribute_paths(pd.DataFrame(rows, columns=list(names)), rule, **options)
    return table.set_index("channel")["conversions"].loc[lambda credit: credit > 0].to_dict()


@pytest.mark.parametrize("nulls", ["nulls", "total_null", "Non-conversions"])
@pytest.mark.parametrize("conversions", ["Conversions", "total_conversions", "Key events"])
def test_other_tools_column_names(conversions, nulls):
    # 2 of 53 journeys convert, and the removal effects are 2/3 for a and 1 for b.
    rows = [("a > b", 1, 1), ("b", 1, 0), ("a", 0, 50)]
    actual = compute_credit(rows, "markov", ("MCF Channel Grouping Path", conversions, nulls))
    assert actual == pytest.approx({"a": 0.8, "b": 1.2})


def test_an_unknown_column_of_non_converters_is_not_ignored():
    rows, names = [("a > b", 1, 1), ("b", 1, 0), ("a", 0, 50)], ("path", "conv", "n_not_converted")
    with pytest.raises(InputError, match="'n_not_converted' may count"):
        compute_credit(rows, "markov", names)
    assert compute_credit(rows, "markov", names, columns={"nulls": names[2]})["a"] == pytest.approx(
        0.8
    )
    assert compute_credit(rows, "markov", names, columns={"nulls": ""})["a"] == pytest.approx(2 / 3)


@pytest.mark.parametrize(
    "path",
    [
        "Email x 3 > Direct",
        "Email × 3 > Direct",
        "Email×3>Direct",
        "Email (x3) > Direct",
        "Email x2 > email > Direct x 1",
        "Email -> Email -> Email -> Direct",
        "Email × 3 → Direct",
        '["Email", "Email", "Email", "Direct"]',
        "(start) > Email x 3 > Direct > (conversion)",
    ],
)
def test_equivalent_notations_of_a_path(path):
    assert compute_credit([(path, 4)]) == {"Direct": 1, "Email": 3}


@pytest.mark.parametrize(
    "name", ["Banner 300 x 250", "mpu_300×250", "Pixel 1 x 1", "Inbox 3", "Promo (2)", "Start"]
)
def test_names_that_only_resemble_other_notation(name):
    assert compute_credit([(f"{name} > b", 2), ("b", 1)]) == {name: 1, "b": 2}


def test_lists_are_literal():
    rows = [(["a x 2"], 4), (["b"], 1), ([], 5)]
    assert compute_credit(rows) == {"a x 2": 4, "b": 1, "organic": 5}


def test_an_unknown_separator_is_not_one_channel():
    with pytest.raises(InputError, match="separator="):
        compute_credit([("a,b", 2)])
    assert compute_credit([("a,b", 2)], separator=",") == {"a": 1, "b": 1}
    assert compute_credit([("a,b", 2)], separator=">") == {"a,b": 2}


@pytest.mark.parametrize("name", [None, "", "Total", "Grand total"])
@pytest.mark.parametrize("index", [0, 2])
def test_a_total_row_is_dropped_and_counted(name, index):
    rows = [("Email > Direct", 4, 10.33, "x"), ("Direct", 1, 0.33, "x")]
    rows.insert(index, (name, 5, 10.67, "x"))
    table = attribute_paths(pd.DataFrame(rows, columns=["path", "conv", "revenue", "id"]), "linear")
    assert table["conversions"].tolist() == [3, 2, 0]
    for line in ("conversions: 5 in 'conv'", "kept 2 of 3 rows", "1: a total", "(no role): id"):
        assert line in table.attrs["summary"]


def test_rows_that_only_resemble_a_total():
    assert compute_credit([("a", 4), ("b", 1), ("", 4)]) == {"a": 4, "b": 1, "organic": 4}
    assert compute_credit([("Total > b", 2), ("Total", 2)]) == {"Total": 3, "b": 1}
    with pytest.raises(InputError, match="may be the other row's total"):
        compute_credit([("a", 4), ("", 4)])


def test_value_with_no_journey_is_an_error():
    with pytest.raises(InputError, match=r"row 2.*no journeys"):
        compute_credit([("a", 1, 5), ("b", 0, 5)], "markov", names=("path", "conversions", "value"))


@pytest.mark.parametrize("seed", range(12))
def test_credit_is_equal_across_dtypes(seed):
    rng = np.random.default_rng(seed)
    columns = {
        "path": (
            "text",
            [">".join(rng.choice(list("abc"), size)) for size in rng.integers(1, 4, 20)],
        ),
        "conversions": ("integer", rng.integers(1, 10**6, 20).tolist()),
        "nulls": ("integer", rng.integers(0, 10**6, 20).tolist()),
        "value": ("float", [None, *(rng.integers(4000, size=19) / 4).tolist()]),
    }
    assert_frame_equal(
        *map(attribute_paths, (draw_variant(columns, rng), build_reference(columns)))
    )


def test_a_blank_value_is_counted(tmp_path):
    paths = pd.DataFrame({"path": ["a", "b"], "conversions": 1, "value": [None, 5]})
    attribute_paths(paths).to_parquet(tmp_path / "credit.parquet")
    assert "'value', taken as 0: 1" in pd.read_parquet(tmp_path / "credit.parquet").attrs["summary"]


def test_a_file_in_a_named_encoding(tmp_path):
    (tmp_path / "paths.csv").write_text("path,conversions\n検索 × 2 → 広告,3\n", "cp932")
    table = attribute_paths(tmp_path / "paths.csv", "linear", encoding="cp932")
    assert table.set_index("channel")["conversions"].to_dict() == {
        "広告": 1,
        "検索": 2,
        "organic": 0,
    }
