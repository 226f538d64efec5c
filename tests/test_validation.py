import numpy as np
import pytest

from visitant.errors import InputError
from visitant.validation import validate_choice, validate_integer, validate_number


def test_bounds_are_inclusive_and_numpy_scalars_are_accepted():
    assert validate_integer(np.int8(2), "draws", 2, 2) == 2
    assert validate_number(np.float32(0), "size", 0, 0) == 0
    assert validate_choice(None, "recency", ("last", None)) is None


@pytest.mark.parametrize("value", [0, 7, 2.0, True, "2", None])
def test_invalid_integers_raise(value):
    with pytest.raises(InputError, match=f"order must be an integer from 1 to 6, not {value!r}"):
        validate_integer(value, "order", maximum=6)


@pytest.mark.parametrize("value", [0, -1, np.inf, np.nan, True, "2", None])
def test_invalid_numbers_raise(value):
    with pytest.raises(InputError, match=f"days must be a finite number above 0, not {value!r}"):
        validate_number(value, "days", exclusive=True)


@pytest.mark.parametrize("value", ["exact", ["efron"]])
def test_invalid_choices_raise(value):
    with pytest.raises(InputError, match="ties must be one of 'efron', 'breslow', not"):
        validate_choice(value, "ties", {"efron": 1, "breslow": 0})
