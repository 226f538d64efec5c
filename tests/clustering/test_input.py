"""Edge cases of input frames, and the errors for invalid input."""

import datetime
import subprocess
import sys
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

from visitant import InputError
from visitant.clustering import choose_k, gap_statistic, gower, hierarchical, pam, silhouette

FRAME = pd.DataFrame({"x": [1.0, 1.0, 2.0, 9.0], "flag": [0, 0, 0, 1]}, list("pqrs"))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pam(FRAME, 4), "4 clusters of 3 distinct rows"),
        (lambda: hierarchical(FRAME, 4), "4 clusters of 3 distinct rows"),
        (lambda: pam(FRAME, 0), "k must be an integer"),
        (lambda: pam(FRAME, 2.5), "k must be an integer"),
        (lambda: pam(FRAME, 2, seed=-1), "seed must be"),
        (lambda: gower(FRAME.replace(9, np.inf)), "'x', at index s.*: inf is not a finite"),
        (lambda: pam(FRAME.replace(2, -np.inf), 2), "'x', at index r.*: -inf is not a finite"),
        (lambda: gower(FRAME.assign(x=[1e308, -1e308, 0, 0])), "'x' overflows"),
        (lambda: gower(FRAME, ["x"]), "'x', at index r.*: 2.0 is not 0 or 1"),
        (lambda: gower(FRAME.assign(flag=list("nnny")), "flag"), "'n' is not 0 or 1"),
        (lambda: gower(FRAME, ["flags"]), "'flags', which the frame lacks"),
        (lambda: gower(FRAME, column_weights={"x": -1}), "weight of column 'x'"),
        (lambda: gower(FRAME, column_weights=[1, 2]), "maps column names"),
        (lambda: gower(FRAME * np.nan), "Every column is empty"),
        (lambda: gower(FRAME.iloc[:0]), "no rows"),
        (lambda: gower(FRAME[["x", "x"]]), "two columns named 'x'"),
        (lambda: gower(FRAME.assign(x=[[1], [2], [3], [4]])), "holds lists"),
        (lambda: gower("users.csv"), "not a str"),
        (lambda: gower(np.zeros((20_001, 1))), "the limit is 20,000"),
        (lambda: pam(FRAME.reindex(list("pqrst")), 2), "Row 't' has no values"),
        (lambda: pam(FRAME, 2, weights=[1, 1, 0, 1]), "at index r.*: 0 is not a positive"),
        (lambda: pam(FRAME, 2, weights=[1, 1]), "one value for each of the 4 rows"),
        (lambda: pam(FRAME, 2, weights=pd.Series([1] * 4)), "another index"),
        (lambda: pam(FRAME, 2, metric="cosine"), "metric must be one of"),
        (
            lambda: pam(FRAME.replace(2, np.nan), 2, metric="euclidean"),
            "at index r.*: nan is missing",
        ),
        (lambda: pam(FRAME.assign(x=list("abcd")), 2, metric="euclidean"), "two categories"),
        (lambda: pam(FRAME, 2).assign(FRAME[["x"]]), "'flag', which the frame lacks"),
        (lambda: pam(FRAME, 2).assign(FRAME.assign(x="many")), "'many' is not a finite"),
        (lambda: silhouette(FRAME, [0, 0, None, 1]), "at index r.*: None names no cluster"),
        (lambda: hierarchical(FRAME, 2, "ward"), "method must be one of"),
        (lambda: gap_statistic(FRAME, reference="normal"), "reference must be one of"),
    ],
)
def test_invalid_input_raises(call, message):
    with pytest.raises(InputError, match=message):
        call()


@pytest.mark.parametrize("empty", [np.nan, None, pd.NA, pd.NaT])
def test_an_empty_column_is_omitted_and_noted(empty):
    assert_allclose(gower(FRAME.assign(empty_column=empty)), gower(FRAME))
    assert "'empty_column' is empty" in pam(FRAME.assign(empty_column=empty), 2).notes[0]


def test_a_constant_column_only_rescales_the_distances():
    assert_allclose(gower(FRAME.assign(same=7)), gower(FRAME) * 2 / 3)
    clusters = pam(FRAME.assign(same=7), 2)
    assert clusters.labels.tolist() == [0, 0, 0, 1] and "'same' is constant" in clusters.notes[0]


@pytest.mark.parametrize("row_count", [1, 5])
def test_rows_that_are_all_equal(row_count):
    frame = pd.DataFrame({"x": [3] * row_count, "kind": "a"})
    clusters = pam(frame)
    assert (clusters.k, clusters.cost) == (1, 0) and "No cluster structure" in repr(clusters)
    assert clusters.gap.k == 1 and (clusters.silhouette() == 0).all()
    assert hierarchical(frame, 1).labels.tolist() == [0] * row_count


def test_as_many_clusters_as_distinct_rows():
    assert pam(FRAME, 3).cost == 0
    assert choose_k(FRAME).table.index.tolist() == [1, 2, 3]
    assert np.isfinite(gap_statistic(FRAME).table.to_numpy()).all()


def test_rows_with_no_comparable_column():
    flags = pd.DataFrame({"a": [0, 0, 0, 1], "b": [0, 0, 0, 1]})
    assert np.isnan(gower(flags, ["a", "b"])[0, 1])
    clusters = pam(flags, 2, asymmetric=["a", "b"])
    assert clusters.cost == 0 and clusters.assign(flags)["cluster"].tolist() == [0, 0, 0, 1]
    assert pam(pd.DataFrame({"a": [1, None], "b": [None, 1]}), 1).cost == 0.5


def test_no_cluster_is_empty_when_missing_values_tie_the_medoids():
    frame = pd.DataFrame({"a": [1, 1, 5], "b": [None, 2, 3]})
    assert sorted(pam(frame, 3).labels) == [0, 1, 2]


@pytest.mark.parametrize(
    "values",
    [
        pd.array([0, 1, 4, None], "Int64"),
        pd.array([0, 1, 4, None], "int64[pyarrow]"),
        np.array([0, 1.0, 4, None], object),
        [Decimal(0), Decimal(1), Decimal(4), None],
        pd.to_datetime(["2024-01-01", "2024-01-02", "2024-01-05", None], utc=True),
        [datetime.date(2024, 1, day) for day in (1, 2, 5)] + [None],
        pd.to_timedelta([0, 1, 4, None], "h"),
        pd.Categorical(["a", "b", "e", None], list("abcde"), ordered=True),
    ],
)
def test_every_ordered_type_is_an_interval(values):
    frame = pd.DataFrame({"x": values, "same": 1})
    assert_allclose(gower(frame)[0], [0, 0.125, 0.5, 0])
    assert pam(frame, 2).profiles().shape == (2, 2)


def test_arrow_strings_are_compared_as_text():
    assert gower(pa.table({"id": ["007", "7", "007"]}))[0].tolist() == [0, 1, 0]


def test_clustering_loads_on_first_use_and_without_a_sampler():
    code = (
        "import sys, visitant as vt; assert 'numpy' not in sys.modules; vt.clustering.pam; "
        "assert not {'jax', 'pymc', 'matplotlib'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
