"""Validators of scalar arguments. Each returns the value, or raises `InputError`."""

from collections.abc import Collection
from math import inf, isfinite
from numbers import Integral, Real

from visitant.errors import InputError


def validate_integer(value: object, name: str, minimum: int = 1, maximum: float = inf) -> int:
    """Require an integer in [`minimum`, `maximum`]. A bool is not an integer."""
    if (
        isinstance(value, Integral)
        and not isinstance(value, bool)
        and minimum <= int(value) <= maximum
    ):
        return int(value)
    bounds = f"of at least {minimum:,}" if maximum == inf else f"from {minimum:,} to {maximum:,}"
    raise InputError(f"{name} must be an integer {bounds}, not {value!r}.")


def validate_number(
    value: object, name: str, minimum: float = 0, maximum: float = inf, *, exclusive: bool = False
) -> float:
    """Require a finite number in [`minimum`, `maximum`]; `exclusive` also rejects `minimum`."""
    number = float(value) if isinstance(value, Real) and not isinstance(value, bool) else inf
    if isfinite(number) and minimum <= number <= maximum and not (exclusive and number == minimum):
        return number
    if maximum == inf:
        bounds = f"finite number {'above' if exclusive else 'of at least'} {minimum:,g}"
    elif exclusive:
        bounds = f"number above {minimum:,g} and at most {maximum:,g}"
    else:
        bounds = f"number from {minimum:,g} to {maximum:,g}"
    raise InputError(f"{name} must be a {bounds}, not {value!r}.")


def validate_choice[Value](value: Value, name: str, choices: Collection[Value]) -> Value:
    """Require one of `choices`, matched exactly."""
    if value not in tuple(choices):  # A tuple also accepts an unhashable value.
        raise InputError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
    return value
