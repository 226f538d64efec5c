"""Every table gives the same log in any combination of file format, dialect and dtype."""

import csv
import gzip
import io
from datetime import datetime

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import visitant as vt

ZONE = "Europe/Berlin"
# Daylight saving time starts between the second and the third.
TIMES = pd.to_datetime(
    ["2024-03-02 09:15", "2024-03-30 23:30", "2024-03-31 03:00", "2024-04-05 12:00"]
)
IDS, FLAGS = ["007", "c-8", None, "12345678901234567890"], [True, False, False, True]
AMOUNTS, LABELS = [12.5, 1234.75, 0.125, 8.0], ["Köln", "a;b, c", "Köln", 'the "€" shop']
TABLES = {
    "wide": {"time": TIMES, "customer": IDS, "store": LABELS, "shoes": FLAGS, "spend": AMOUNTS},
    "lines": {"visit": list("vwxy"), "time": TIMES, "customer": IDS, "activity": LABELS},
    "customers": {
        "customer": [*IDS[:2], "9", IDS[3]],
        "start": TIMES,
        "income": AMOUNTS,
        "member": FLAGS,
        "region": LABELS,
    },
    "marketing": {
        "time": TIMES,
        "customer": IDS,
        "action": LABELS,
        "end": TIMES + pd.Timedelta(days=13),
    },
    "ads": {"time": TIMES, "user": IDS, "channel": LABELS, "conversion": FLAGS, "cost": AMOUNTS},
}
TIME_FORMATTERS = {
    "iso": lambda time: f"{time:%Y-%m-%dT%X}",
    "day first": lambda time: f"{time:%d.%m.%Y %H:%M}",
    "month first": lambda time: f"{time.month}/{time.day}/{time:%Y %I:%M %p}",
    "named": lambda time: f"{time:%d %b %Y %H:%M}",
    "offsets": lambda time: time.tz_localize(ZONE).isoformat(),
    "seconds": lambda time: str(time.tz_localize(ZONE).value // 10**9),
    "microseconds": lambda time: str(time.tz_localize(ZONE).value // 10**3),
}


def read_as_csv_text(name, source):
    if name == "ads":
        ads = vt.read_ads(source, timezone=ZONE)
        frames = (ads.touches, ads.conversions, ads.users)
    else:
        tables = {"visits": source}
        if name in ("customers", "marketing"):
            tables = {"visits": pd.DataFrame(TABLES["wide"]), name: source}
        options = {"amounts": ["spend"], "traits": ["store"]} if name == "wide" else {}
        log = vt.read_visits(**tables, **options, timezone=ZONE)
        frames = (
            log.visits,
            log.activities,
            log.traits,
            log.customers,
            log.demographics,
            log.sends,
        )
    return [frame.rename(columns=str.lower).sort_index(axis=1).to_csv() for frame in frames]


@pytest.fixture(scope="module")
def expected_results():
    return {name: read_as_csv_text(name, pd.DataFrame(table)) for name, table in TABLES.items()}


@st.composite
def draw_text_table(draw, name):
    """Draw a table's header and rows as text, with its columns in random order."""
    time = TIME_FORMATTERS[draw(st.sampled_from(list(TIME_FORMATTERS)))]
    flag = draw(st.sampled_from([("0", "1"), ("no", "Yes"), ("FALSE", "TRUE")]))
    marks = str.maketrans(draw(st.sampled_from([{",": ""}, {}, {",": ".", ".": ","}, {",": " "}])))
    blank, case = draw(st.sampled_from(["", "NULL"])), draw(st.sampled_from([str.upper, str.title]))

    def format_cell(cell):
        if isinstance(cell, datetime):
            return time(cell)
        if isinstance(cell, float):
            return f"{cell:,}".translate(marks)
        return flag[cell] if isinstance(cell, bool) else cell or blank

    columns = draw(st.permutations(list(TABLES[name])))
    rows = zip(*(map(format_cell, TABLES[name][column]) for column in columns), strict=True)
    return list(map(case, columns)), list(map(list, rows))


def write_random_format(draw, directory, header, rows):
    """Write one workbook, or one or two text files, with titles and empty rows."""
    margin = [""] * (len(header) - 1)
    titles = draw(st.sampled_from([[], [["Export"], []], [["Time report", *margin]]]))
    rows.insert(draw(st.integers(0, len(rows))), draw(st.sampled_from([[], ["", *margin]])))
    suffix = draw(st.sampled_from(["csv", "csv.gz", "xlsx"]))
    if suffix == "xlsx":
        grid = [[*row, "", *margin][: len(header)] for row in [*titles, header, *rows]]
        pd.DataFrame(grid).to_excel(directory / "1.xlsx", header=False, index=False)
        return directory / "1.xlsx"
    dialect = {
        "delimiter": draw(st.sampled_from(",;\t|")),
        "lineterminator": draw(st.sampled_from(["\n", "\r\n"])),
        "quoting": draw(st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])),
    }
    encoding = draw(st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]))
    for index, chunk in enumerate(draw(st.sampled_from([[rows], [rows[:2], rows[2:]]]))):
        csv.writer(text := io.StringIO(), **dialect).writerows([*titles, header, *chunk])
        data = text.getvalue().encode(encoding)
        (directory / f"{index}.{suffix}").write_bytes(
            gzip.compress(data) if "gz" in suffix else data
        )
    return directory / f"*.{suffix}"


@pytest.mark.parametrize("name", TABLES)
@settings(derandomize=True, database=None, deadline=None, max_examples=12)
@given(data=st.data())
def test_every_file_format_gives_the_same_log(expected_results, tmp_path_factory, name, data):
    path = write_random_format(
        data.draw, tmp_path_factory.mktemp(name), *data.draw(draw_text_table(name))
    )
    assert read_as_csv_text(name, path) == expected_results[name]


@pytest.mark.parametrize("name", TABLES)
def test_every_frame_library_gives_the_same_log(expected_results, tmp_path, name):
    frame = pd.DataFrame(TABLES[name])
    frame.to_parquet(tmp_path / "table.parquet")
    coded = pl.from_pandas(frame).with_columns(
        pl.col(pl.String).cast(pl.Categorical),
        pl.col(pl.Float64).cast(pl.Decimal(10, 3)),
        pl.col(pl.Datetime).dt.replace_time_zone(ZONE).dt.convert_time_zone("UTC"),
    )
    for source in (tmp_path / "table.parquet", pa.table(frame), pl.from_pandas(frame), coded):
        assert read_as_csv_text(name, source) == expected_results[name]


def test_where_compares_the_amounts_of_an_ad_log_in_text_as_numbers(tmp_path):
    pd.DataFrame(TABLES["ads"]).to_csv(tmp_path / "ads.csv", index=False)
    ads = vt.read_ads(tmp_path / "ads.csv", where="cost > 9")
    assert ads.touches["cost"].tolist() == [12.5, 1234.75]
