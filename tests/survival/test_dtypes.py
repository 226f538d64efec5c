"""Equal values give equal results, whatever their dtypes and column names."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal, assert_series_equal

import visitant as vt
from tests.support.dtype_variants import build_reference, draw_variant
from visitant.survival import cox, hosmer_lemeshow, kaplan_meier

ROW_COUNT = 120
FORMULAS = [
    ["income", "price", "member"],
    "income:spend + store + member",
    "I(spend**4) + C(tier) + center(price):member",
    "I(income - spend) + price:store + C(tier // 2)",
]


def draw_columns(rng):
    def draw_integers(low, high):
        return "integer", rng.integers(low, high, ROW_COUNT).tolist()

    return {
        "user": ("integer", list(range(ROW_COUNT))),
        "start": draw_integers(0, 3),
        "stop": ("float", (rng.integers(12, 80, ROW_COUNT) / 4).tolist()),
        "event": ("boolean", (rng.random(ROW_COUNT) < 0.8).tolist()),
        "income": draw_integers(20_000, 150_000),
        "spend": draw_integers(1_000, 90_000),
        "price": ("float", (rng.integers(-20, 20, ROW_COUNT) / 4).tolist()),
        "tier": draw_integers(8, 12),
        "member": ("boolean", (rng.random(ROW_COUNT) < 0.5).tolist()),
        "store": ("text", rng.choice(["350", "101", "202"], ROW_COUNT).tolist()),
        "region": ("text", rng.choice(["south", "north"], ROW_COUNT).tolist()),
        "weight": draw_integers(1, 4),
    }


@pytest.fixture
def frame():
    return build_reference(draw_columns(np.random.default_rng(0)))


@pytest.mark.parametrize("seed", range(24))
def test_results_are_equal_across_dtypes(seed):
    rng, formula = np.random.default_rng(seed), FORMULAS[seed % len(FORMULAS)]
    columns = draw_columns(rng)
    reference, fitted, predicted = (
        build_reference(columns),
        *(draw_variant(columns, rng) for _ in range(2)),
    )
    expected, actual = (
        cox(each, formula, weights="weight", strata="region", cluster="user")
        for each in (reference, fitted)
    )
    assert_frame_equal(actual.summary(), expected.summary(), rtol=1e-9, atol=0)
    assert_allclose(actual.predict(predicted, [5, 9]), expected.predict(reference, [5, 9]), 1e-9)
    assert_allclose(actual.curve(predicted[:1]), expected.curve(reference[:1]), 1e-9)
    assert_frame_equal(
        *(kaplan_meier(each, weights="weight").table for each in (fitted, reference))
    )
    probability = expected.predict(reference).to_numpy()
    assert hosmer_lemeshow(probability, fitted["event"], fitted["weight"]).p == pytest.approx(
        hosmer_lemeshow(probability, reference["event"], reference["weight"]).p
    )


@pytest.mark.parametrize("dtype", ["int32", "int64", "uint32"])
@pytest.mark.parametrize("term", ["income:spend", "I(income**5)", "I(spend - income)"])
def test_integer_terms_do_not_overflow(frame, dtype, term):
    income, spend = frame["income"].astype(float), frame["spend"].astype(float)
    values = {"income:spend": income * spend, "I(income**5)": income**5}.get(term, spend - income)
    actual = cox(frame.astype({"income": dtype, "spend": dtype}), term).coef
    assert_allclose(actual, cox(frame.assign(x=values), "x").coef, 1e-9)


def test_long_ids_stay_distinct_categories(frame):
    actual = cox(frame.assign(tier=frame["tier"] + 2**60), "C(tier)").coef
    assert actual.index[0] == f"C(tier)[T.{2**60 + 9}]"
    assert_allclose(actual, cox(frame, "C(tier)").coef)


@pytest.mark.parametrize("formula", ["store", "C(store)", "store:price"])
@pytest.mark.parametrize("predicted_dtype", ["int64", "float64", "str", "category"])
@pytest.mark.parametrize("fitted_as_text", [False, True])
def test_predict_encodes_a_category_as_the_fit_did(frame, formula, predicted_dtype, fitted_as_text):
    codes = frame.astype({"store": "int64"})
    fitted = frame if fitted_as_text else codes.astype({"store": "category"})
    fit = cox(fitted, formula)
    assert_series_equal(fit.predict(codes.astype({"store": predicted_dtype})), fit.predict(fitted))
    with pytest.raises(vt.InputError, match=r"'store', at index 0.*without this category"):
        fit.predict(codes.assign(store=999))


@pytest.mark.parametrize("formula", ["tier", "tier:price"])
def test_predict_reads_a_number_as_the_fit_did(frame, formula):
    fit = cox(frame, formula)
    assert_series_equal(fit.predict(frame.astype({"tier": "category"})), fit.predict(frame))
    with pytest.raises(vt.InputError, match="'tier' has dtype str"):
        fit.predict(frame.assign(tier="high"))


def test_a_categorical_sets_the_reference_and_its_unused_levels_are_ignored(frame):
    store = pd.Categorical(frame["store"], ["000", "350", "101", "202"])
    assert list(cox(frame.assign(store=store), "store").coef.index) == [
        "store[T.101]",
        "store[T.202]",
    ]
    enum = pl.from_pandas(frame).cast({"store": pl.Enum(store.categories)})
    assert_series_equal(cox(enum, "store").coef, cox(frame.assign(store=store), "store").coef)


@pytest.mark.parametrize("name", ["traffic.source", "a.b.c", "price.band", "scale", "my store"])
@pytest.mark.parametrize("template", [None, "`{}`", "C(`{}`)", "Q('{}')"])
def test_any_column_name_can_be_a_covariate(frame, name, template):
    renamed, expected = frame.rename(columns={"store": name}), cox(frame, "store")
    fit = cox(renamed, [name] if template is None else template.format(name))
    assert_allclose(fit.coef, expected.coef)
    assert_allclose(fit.predict(renamed), expected.predict(frame))
    with pytest.raises(vt.InputError, match="the value is missing"):
        fit.predict(renamed.assign(**{name: None}))


@pytest.mark.parametrize("formula", ["day", "day:price", "delay", "basket"])
def test_a_covariate_with_no_numeric_unit_is_an_error(frame, formula):
    delay = pd.to_timedelta(frame["tier"], "D")
    frame = frame.assign(delay=delay, day=pd.Timestamp("2024") + delay, basket=[[1]] * ROW_COUNT)
    with pytest.raises(vt.InputError, match=formula):
        cox(frame, formula)


def test_covariates_of_users_may_be_any_frame():
    ads = vt.simulate_ads(400, conversions_per_user=0.3, seed=0).read()
    table = pd.DataFrame({"user": ads.users.index, "age": np.arange(len(ads.users)) % 7})
    expected, *others = (
        vt.survival.fit_conversions(ads, model="clicks", covariates=each).coef
        for each in (table, table.astype(object), pa.table(table), pl.from_pandas(table))
    )
    for actual in others:
        assert_series_equal(actual, expected)


def test_hosmer_lemeshow_pairs_series_by_index():
    rng = np.random.default_rng(0)
    probability = pd.Series(rng.random(500), [f"u{number}" for number in range(500)])
    converted = (rng.random(500) < probability).astype(int)
    weight = pd.Series(rng.integers(1, 4, 500), probability.index)
    expected = hosmer_lemeshow(probability.to_numpy(), converted.to_numpy(), weight.to_numpy()).p
    assert hosmer_lemeshow(probability, converted.sort_index(), weight[::-1]).p == expected
    for arguments in [
        (probability, converted.reset_index(drop=True)),
        (probability, converted, weight.rename(lambda _: "u0")),
        (probability, converted.sort_index(), weight.to_numpy()),
    ]:
        with pytest.raises(vt.InputError, match="another index"):
            hosmer_lemeshow(*arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([0.1, 0.2], [1]), "must have equal lengths"),
        (([0.1, 0.2], [1, 0], [1, 2, 3]), "must have equal lengths"),
        (([0.1, 1.2], [1, 0]), "from 0 to 1"),
        (([0.1, 0.2], pd.array([True, None])), "missing"),
        (([0.1, 0.2], [1, 2]), "0 or 1"),
        (([0.1, 0.2], [1, 0], np.inf), "infinite"),
    ],
)
def test_hosmer_lemeshow_rejects_invalid_input(arguments, message):
    with pytest.raises(vt.InputError, match=message):
        hosmer_lemeshow(*arguments)


def test_unused_columns_of_any_dtype_are_ignored(frame):
    objects = frame.assign(long_id=10**400, mixed=[1, "a"] * (ROW_COUNT // 2), empty=None)
    nested = pl.from_pandas(frame).with_columns(tags=pl.lit(["a"]), record=pl.struct("store"))
    for table in (objects, nested):
        assert_series_equal(cox(table, "price + store").coef, cox(frame, "price + store").coef)
