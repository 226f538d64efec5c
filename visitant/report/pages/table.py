"""Text formatting of a frame for a report."""

from typing import NamedTuple

import numpy as np
import pandas as pd

# Preformatted numbers: 12.5%, 1,200 ± 30, 3.8 (3.5, 4.1).
NUMBER_PATTERN = r"[-+−\d.,%±()e\s]*"


class Column(NamedTuple):
    """A column as text; numbers are right-aligned."""

    name: str
    cells: list[str]
    is_number: bool


def format_columns(frame: pd.DataFrame) -> list[Column]:
    """Round numbers by their magnitude, and leave missing values blank."""
    columns = []
    for name, values in frame.items():
        cells = _format_values(values).where(values.notna(), "")
        is_number = all(pd.Series(cells, dtype="str").str.fullmatch(NUMBER_PATTERN))
        columns.append(Column(str(name), cells.tolist(), is_number))
    return columns


def _format_values(values: pd.Series) -> pd.Series:
    if pd.api.types.is_bool_dtype(values):
        return values.map({True: "yes", False: "no"})
    if pd.api.types.is_integer_dtype(values):
        return values.map("{:,}".format, na_action="ignore").astype("str")
    if pd.api.types.is_float_dtype(values):
        # A column shares its decimal count so that points align; values from 200 have none.
        sizes = values.abs().dropna()
        decimals = 3 - np.searchsorted([2, 20, 200], sizes.median() if len(sizes) else 0, "right")
        return values.map(lambda x: f"{x:z,.{decimals * (abs(x) < 200)}f}").astype("str")
    return values.astype("str")
