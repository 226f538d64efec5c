"""Equal values give equal distances and clusters, whatever their dtypes."""

from datetime import date

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from tests.support.dtype_variants import build_reference, draw_variant
from visitant.clustering import gower, pam, silhouette

OPTIONS = {"asymmetric": ["clicked"], "nominal": ["store"]}


@pytest.mark.parametrize("seed", range(24))
def test_results_are_equal_across_dtypes(seed):
    rng = np.random.default_rng(seed)

    def draw_values(kind, choices):
        choices = [*choices, None] if seed % 2 else choices
        return kind, [choices[index] for index in rng.integers(len(choices), size=40)]

    columns = {
        "ads": ("integer", rng.integers(10**6, size=40).tolist()),
        "spend": draw_values("float", [-0.25, 1.5, 7.0, 90.75]),
        "store": draw_values("integer", [1, 10, 2, 101]),
        "clicked": draw_values("boolean", [False, True]),
        "member": draw_values("boolean", [False, True]),
        "region": draw_values("text", ["7", "007", "north"]),
        "joined": draw_values("date", [date(2024, month, 1) for month in (1, 2, 9)]),
    }
    reference = build_reference(columns)
    fitted, assigned = (draw_variant(columns, rng) for _ in range(2))
    assert_allclose(gower(fitted, **OPTIONS), gower(reference, **OPTIONS), 1e-12)
    expected, actual = (pam(each, 3, **OPTIONS) for each in (reference, fitted))
    assert_allclose(actual.members(), expected.members(), 1e-12)
    assert_allclose(actual.assign(assigned), expected.members(), 1e-12)
    assert_allclose(silhouette(fitted, actual.labels.tolist(), **OPTIONS), expected.silhouette())


@pytest.mark.parametrize("dtype", ["int64", "float64", "category"])
def test_assign_matches_text_codes_that_were_read_back_as_numbers(dtype):
    frame = pd.DataFrame({"store": ["101", "101", "202"]})
    read_back = frame.astype("int64").astype(dtype)
    assert pam(frame, 2).assign(read_back).to_numpy().tolist() == [[0, 0], [0, 0], [1, 0]]


@pytest.mark.parametrize("dtype", [object, "Int64", "int64[pyarrow]"])
def test_long_ids_with_blanks_stay_distinct(dtype):
    frame = pd.DataFrame({"store": pd.Series([2**60, 2**60 + 1, None], dtype=dtype)})
    assert gower(frame, nominal=["store"])[0, 1] == 1
