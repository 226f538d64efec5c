"""The studies by name. Listing them loads no heavy library."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from visitant.errors import InputError
from visitant.studies import chandler, novak

if TYPE_CHECKING:
    from visitant.studies.plan import Study

# Each study's loader, and what it reproduces.
STUDIES: dict[str, tuple[Callable[[], "Study"], str]] = {
    "novak-recovery": (lambda: novak.RECOVERY, "Novak, tables 6.1 to 6.6"),
    "novak-count": (lambda: novak.COUNT, "Novak, figure 6.1"),
    "novak-journey": (lambda: novak.JOURNEY, "Novak, tables 7.1 to 7.3 on Complete Journey"),
    "novak-retail": (lambda: novak.RETAIL, "Novak, tables 7.1 to 7.4 on Online Retail"),
    "novak-parameters": (lambda: novak.PARAMETERS, "Novak, table B.1"),
    "novak-candidates": (lambda: novak.CANDIDATES, "Novak, tables B.2 and B.3"),
    "chandler-hazard": (lambda: chandler.HAZARD, "Chandler-Pepelnjak, chapter 4"),
    "chandler-scores": (lambda: chandler.SCORES, "Chandler-Pepelnjak, chapters 2 and 5"),
    "chandler-clusters": (lambda: chandler.CLUSTERS, "Chandler-Pepelnjak, chapter 6"),
}


def format_catalog() -> str:
    """A line for each study."""
    return "\n".join(f"{name:<19}{source}" for name, (_, source) in STUDIES.items())


def find_study(name: str) -> "Study":
    """Import and return the study called `name`."""
    if name not in STUDIES:
        raise InputError(f"There is no study {name!r}. Choose from: {', '.join(STUDIES)}.")
    return STUDIES[name][0]()
