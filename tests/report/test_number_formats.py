"""Number formats of tables and axes."""

import numpy as np
import pandas as pd
import pytest

from visitant.report.pages.table import format_columns
from visitant.report.plots.style import create_panels, format_percent_axes


@pytest.mark.parametrize(
    ("values", "cells", "is_number"),
    [
        ([45.61, 107.2, np.nan], ["45.6", "107.2", ""], True),
        ([0.4, -0.0001, 2458.6], ["0.400", "0.000", "2,459"], True),
        ([1200, 3], ["1,200", "3"], True),
        (pd.array([1200, None], "Int64"), ["1,200", ""], True),
        (["12.5%", "3 ± 0.4", None], ["12.5%", "3 ± 0.4", ""], True),
        (pd.Categorical(["007", "search", None]), ["007", "search", ""], False),
        ([True, False], ["yes", "no"], False),
        (np.array([]), [], True),
    ],
)
def test_column_format(values, cells, is_number):
    assert format_columns(pd.DataFrame({"x": values})) == [("x", cells, is_number)]


def test_percentages_have_no_trailing_zeros():
    _, (axis,) = create_panels()
    format_percent_axes(axis.xaxis)
    labels = axis.xaxis.get_major_formatter().format_ticks([-1e-17, 0.0025, 0.07, 1])
    assert labels == ["0%", "0.25%", "7%", "100%"]
