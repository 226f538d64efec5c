"""A study's table as text, with each figure beside its Monte Carlo error."""

from functools import partial

import numpy as np
import pandas as pd

MAX_DECIMALS = {"ess": 0, "percent": 1, "coverage": 2}


def format_table(table: pd.DataFrame) -> pd.DataFrame:
    """Join figures with their errors, and leave out empty columns."""
    text = {}
    for name, column in table.dropna(axis=1, how="all").items():
        if name.endswith("_mce"):
            continue
        if pd.api.types.is_float_dtype(column):
            errors = table.get(f"{name}_mce", column * np.nan)
            column = pd.Series(
                map(partial(_format_value, name), column, errors, strict=True), table.index
            )
        text[name.replace("_", " ")] = column.astype("str").fillna("")
    return pd.DataFrame(text)


def _format_value(column: str, value: float, error: float) -> str:
    """Three significant digits, limited by `MAX_DECIMALS`."""
    if np.isnan(value):
        return ""
    if column.startswith("printed"):
        return f"{round(value, 3):,.10g}"
    max_decimals = next((n for word, n in MAX_DECIMALS.items() if column.endswith(word)), 3)
    decimals = min(max_decimals, 3 - np.searchsorted([1, 10, 100], abs(value), "right"))
    return " ± ".join(f"{x:z,.{decimals}f}" for x in (value, error) if not np.isnan(x))
