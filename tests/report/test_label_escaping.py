"""Labels that look like formulas, markup, mathematics or SQL stay text wherever they go."""

import csv
from html import unescape
from io import BytesIO
from xml.etree import ElementTree

import matplotlib as mpl
import pandas as pd
import pytest

import visitant as vt
from visitant.cli.output import write_outputs
from visitant.report.pages.page import Callout, CaptionedPlot, render_page, render_read_summary
from visitant.report.plots.style import apply_style, create_panels, draw_intervals

FORMULAS = ["=1+1", "+SUM(A1)", "-2+3", "@cmd", '=HYPERLINK("x","y")']
OTHER_LABELS = ["<b>bold</b> &amp;", r"$5 to $\oops{", "O'Brien'; --", 'say "hi", twice', "-1e-05"]
LABELS = FORMULAS + OTHER_LABELS
LINES = pd.DataFrame({"time": "2024-01-01", "customer": LABELS, "activity": LABELS})


@apply_style
def plot_intervals():
    plot, (axis,) = create_panels()
    draw_intervals(axis, pd.DataFrame({"mean": 1, "lower": 0, "upper": 2}, LABELS))
    return plot


@pytest.mark.parametrize("kind", ["str", "category", "object"])
def test_csv_formulas_are_escaped(tmp_path, kind):
    frame = pd.DataFrame({"=name": pd.Series([*LABELS, None], dtype=kind), "self": "x", 3: -1.5})
    write_outputs(tmp_path, {"table.csv": frame})
    with (tmp_path / "table.csv").open(newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["'=name", "self", "3"]
    assert rows == [
        [label, "x", "-1.5"] for label in [*("'" + f for f in FORMULAS), *OTHER_LABELS, ""]
    ]
    assert frame["=name"].iloc[0] == "=1+1"


@pytest.mark.parametrize("label", OTHER_LABELS[:4:3])
def test_html_markup_is_escaped(label):
    summary = vt.read_visits(LINES.assign(**{label: "unused"})).summary()
    blocks = [label, [label], pd.DataFrame({label: [label]}), Callout(label)]
    sections = {
        label: [*blocks, CaptionedPlot(plot_intervals(), label)],
        "Read": render_read_summary(summary),
    }
    for page in (render_page(label, label, sections), summary._repr_html_()):
        assert label not in page
        assert label in unescape(page)


def test_plots_ignore_the_global_text_settings():
    with mpl.rc_context({"svg.fonttype": "none", "text.usetex": True}):
        plot_intervals().savefig(image := BytesIO(), format="svg")
    assert set(LABELS) <= set(ElementTree.fromstring(image.getvalue()).itertext())


@pytest.mark.parametrize("label", LABELS)
def test_sql_accepts_any_quoted_label(tmp_path, label):
    LINES.assign(**{label: LABELS}).to_csv(tmp_path / "lines.csv", index=False)
    name, value = label.replace('"', '""'), label.replace("'", "''")
    where = f"\"{name}\" = '{value}' AND activity = '{value}'"
    log = vt.read_visits(tmp_path / "lines.csv", where=where)
    assert log.customers.index.tolist() == list(log.activities) == [label]
