"""A type check for `VisitFit` that does not import its dependencies."""

from typing import TYPE_CHECKING, Any, cast

from visitant.errors import InputError

if TYPE_CHECKING:
    from visitant.posterior.fit import VisitFit


def require_visit_fit(fit: Any, remedy: str) -> "VisitFit":
    """Return `fit`, or raise an `InputError` that ends with `remedy`."""
    if not hasattr(fit, "record"):
        raise InputError(f"Pass a fitted visit model, not a {type(fit).__name__}. {remedy}")
    return cast("VisitFit", fit)
