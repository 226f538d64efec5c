"""The definition of a study: its cells, and the function that summarizes their replications."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from os import PathLike
from typing import Any, NamedTuple
from zlib import crc32

import numpy as np
import pandas as pd


@dataclass(frozen=True)
class Options:
    """The options of `visitant.study`. None selects the study's default."""

    quick: bool = False
    seed: int = 0
    engine: str | None = None
    chains: int | None = None
    warmup: int | None = None
    sweeps: int | None = None
    baseline_sweeps: int | None = None
    data: str | PathLike[str] | None = None
    customers: int | None = None


@dataclass(frozen=True, eq=False)
class Cell:
    """One setting of a study.

    Attributes
    ----------
    labels
        The labels that identify it within the study, such as its case and method.
    measure_replication
        Called as ``(replication, **settings)``. Returns a row for each ``quantity``: its ``value``
        and, where they apply, ``lower``, ``upper``, ``truth``, ``ess`` and ``r_hat``.
    settings
        All that the measurements depend on, as JSON-ready data.
    is_deterministic
        Whether replications would only repeat the first.
    """

    labels: dict[str, str]
    measure_replication: Callable[..., pd.DataFrame]
    settings: dict[str, Any]
    is_deterministic: bool = False

    @property
    def name(self) -> str:
        """The name that ``--cell`` patterns match."""
        return "-".join(self.labels.values())


class Table(NamedTuple):
    """A table of results. A column ``x_mce`` holds the Monte Carlo error of ``x``."""

    name: str
    title: str
    frame: pd.DataFrame


class Summary(NamedTuple):
    """What the replications show, in words and in tables."""

    findings: list[str]
    tables: list[Table]


@dataclass(frozen=True)
class Study:
    """A design from a dissertation.

    Attributes
    ----------
    design
        Paragraphs on what is run at full size, and on where that departs from the dissertation.
    summarize
        Takes every saved row, with its cell's labels and ``replication``. Any cell may be missing.
    supported_options
        The options that apply, besides ``quick`` and ``seed``.
    """

    title: str
    design: tuple[str, ...]
    build_cells: Callable[[Options], list[Cell]]
    summarize: Callable[[pd.DataFrame], Summary]
    replications: int = 10
    supported_options: frozenset[str] = field(default_factory=frozenset)


def derive_seed(seed: int, replication: int, purpose: str) -> int:
    """A seed that does not depend on which other work is run, or in what order."""
    entropy = [seed, replication, crc32(purpose.encode())]
    return int(np.random.SeedSequence(entropy).generate_state(1)[0])


def build_measurements(numbers: Mapping[str, Any] | pd.Series) -> pd.DataFrame:
    """Measurements that are one number each."""
    return pd.Series(numbers, dtype=float).to_frame("value")
