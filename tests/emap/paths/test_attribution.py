import json
from itertools import permutations
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from visitant import InputError
from visitant.emap import Rule, attribute_paths
from visitant.emap.models import markov

REFERENCE_DIRECTORY = Path(__file__).parent / "reference"
EXPECTED = json.loads((REFERENCE_DIRECTORY / "expected.json").read_text())


def compute_credit(rule, paths=REFERENCE_DIRECTORY / "input.csv", **options):
    return attribute_paths(paths, rule, **options).set_index("channel")


def assert_close(actual, expected):
    np.testing.assert_allclose(actual[list(expected)], list(expected.values()), rtol=1e-9)


@pytest.mark.parametrize(
    ("rule", "name"), [("first", "first"), ("last-ad", "last"), ("linear", "linear")]
)
def test_rules_agree_with_channel_attribution(rule, name):
    for column in ("conversions", "value"):
        assert_close(compute_credit(rule)[column], EXPECTED["heuristic"][f"{name}_touch_{column}"])


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("max_dense_states", [0, markov.MAX_DENSE_STATES])
def test_markov_is_exact_by_either_method(order, max_dense_states, monkeypatch):
    monkeypatch.setattr(markov, "MAX_DENSE_STATES", max_dense_states)
    actual, exact = (
        compute_credit(Rule("markov", order=order)),
        EXPECTED["markov"][f"order_{order}"]["exact"],
    )
    assert_close(actual["removal_effect"], exact["removal_effect"])
    assert_close(actual["conversions"], exact["attributed_conversions"])


def test_shapley_is_the_mean_marginal_contribution():
    paths = pd.read_csv(REFERENCE_DIRECTORY / "input.csv")
    used = paths["path"].str.split(" > ").map(set)
    values = dict.fromkeys(set.union(*used), 0.0)
    for order in permutations(values):
        coalition_values = [
            paths["conversions"] @ used.map(set(order[:size]).issuperset) for size in range(5)
        ]
        for channel, gain in zip(order, np.diff(coalition_values), strict=True):
            values[channel] += gain / 24
    assert_close(compute_credit("shapley")["conversions"], values)


@pytest.mark.parametrize("rule", ["linear", "markov"])
@pytest.mark.parametrize("path", [["a > b|télé 1", " ", None], [["a > b", "télé 1"], [], None]])
def test_empty_paths_are_organic_and_counts_may_be_fractions(rule, path):
    table = compute_credit(
        rule, pd.DataFrame({"path": path, "conversions": [0.5, 1.25, 1]}), separator="|"
    )
    assert table["conversions"].to_dict() == {"a > b": 0.25, "télé 1": 0.25, "organic": 2.25}


@pytest.mark.parametrize(
    ("path", "conversions", "message"),
    [
        ("a > > b", 1, "empty step"),
        ("a", -1, "non-negative number"),
        ("a", None, "non-negative number"),
    ],
)
def test_invalid_rows_raise_with_their_row_number(path, conversions, message):
    with pytest.raises(InputError, match=f"row 1.*{message}"):
        attribute_paths(pd.DataFrame({"path": [path], "conversions": [conversions]}))


def test_a_count_with_a_thousands_separator():
    table = pd.DataFrame({"path": ["email"], "conversions": ["1,234"]})
    with pytest.raises(InputError, match="decimal="):
        attribute_paths(table, "linear")
    assert attribute_paths(table, "linear", decimal=".")["conversions"].sum() == 1234
