"""Each file variant gives the clean file's log, or an error that names the cause."""

import csv
import gzip
import io
import unicodedata
from decimal import Decimal

import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from visitant.data.read_visits import read_visits
from visitant.errors import InputError

CLEAN = """time,customer,store,shoes,spend
2024-03-01 09:15:00,007,Köln,1,12.5
2024-03-02 17:30:00,,Café €,0,1234.75
2024-03-14 12:00:00,12345678901234567890,Köln,1,-8
"""
OPTIONS = {"amounts": ["spend"], "traits": ["store"]}
TYPED = pd.read_csv(io.StringIO(CLEAN), dtype={"customer": "str"}, parse_dates=["time"])


def assert_equals_clean_log(source, **options):
    log = read_visits(source, **OPTIONS | options)
    assert log.visits.index.tolist() == ["1", "2", "3"]
    assert log.visits["time"].dt.tz_localize(None).tolist() == TYPED["time"].tolist()
    assert log.visits["customer"].fillna("").tolist() == ["007", "", "12345678901234567890"]
    assert log.activities.to_numpy().tolist() == [[1, 12.5], [0, 1234.75], [1, -8]]
    assert log.traits.iloc[:, 0].tolist() == ["Köln", "Café €", "Köln"]
    return log


@pytest.fixture
def write_file(tmp_path):
    def write_content(content, name="visits.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write_content


FORMS = {
    "clean": CLEAN,
    "decimal commas": CLEAN.replace(",", ";").replace(".", ",").replace("1234,", "1.234,"),
    "tabs": CLEAN.replace(",", "\t"),
    "windows": CLEAN.replace("\n", "\r\n").encode("cp1252"),
    "old mac": CLEAN.replace("\n", "\r"),
    "utf-16": CLEAN.encode("utf-16"),
    "bom": CLEAN.encode("utf-8-sig"),
    "title": 'Visits, by "time\n,,,,\n' + CLEAN,
    "padded title": "Customer,,,,\n" + CLEAN,
    "spaces": CLEAN.replace(",", " , ").replace("time", "TIME"),
    "margins": CLEAN.replace("\n", ",\n"),
    "money": CLEAN.replace("1234.75", '"$1,234.75"').replace("-8", "(8.00)"),
    "full-width digits": CLEAN.replace("12.5", "１２．５"),
    "separate accents": unicodedata.normalize("NFD", CLEAN),
    "no-break spaces": CLEAN.replace(" €", "\xa0€"),
    "wrapped header": CLEAN.replace("store", '"sto\nre"'),
    "no last newline": CLEAN.rstrip(),
}


@pytest.mark.parametrize("form", FORMS)
def test_text_forms(write_file, form):
    assert_equals_clean_log(write_file(FORMS[form]))


def test_rows_that_are_not_records_are_counted(write_file):
    header, *rows = CLEAN.splitlines()
    lines = [header, rows[0], "", " ", ",,,,", header, *rows[1:], "Total,,,2,1239.25"]
    table_summary = assert_equals_clean_log(write_file("\n".join(lines))).summary().tables[0]
    assert dict(table_summary.dropped_rows) == {"empty": 3, "the header again": 1, "a total": 1}


def test_other_containers(write_file, tmp_path):
    assert_equals_clean_log(write_file(gzip.compress(CLEAN.encode()), "VISITS.CSV.GZ"))
    TYPED.to_parquet(tmp_path / "visits.parquet")
    assert_equals_clean_log(tmp_path / "visits.parquet")
    with pd.ExcelWriter(tmp_path / "visits.xlsx") as workbook:
        pd.DataFrame({"About": ["notes"]}).to_excel(workbook, sheet_name="Notes")
        TYPED.to_excel(workbook, sheet_name="Data", index=False, startrow=2, startcol=1)
    assert "only 'Data' is read" in str(assert_equals_clean_log(tmp_path / "visits.xlsx"))
    assert_equals_clean_log(TYPED.set_index("time"))
    assert_equals_clean_log(TYPED.astype({"customer": "category", "shoes": bool}))
    assert_equals_clean_log(TYPED.convert_dtypes(dtype_backend="pyarrow"))
    assert_equals_clean_log(pa.table(TYPED).append_column("tags", pa.array([[1], [], [2, 3]])))


def test_long_integer_ids_beside_blanks_stay_exact():
    table = pa.table({"time": ["2024-01-01"] * 2, "customer": [2**62 + 1, None]})
    assert read_visits(table).customers.index.tolist() == [str(2**62 + 1)]


def test_binary_ids_become_hex():
    table = pa.table({"time": ["2024-01-01"] * 2, "customer": [b"\xff\x01", None]})
    assert read_visits(table).customers.index.tolist() == ["ff01"]


def test_an_error_in_a_glob_names_the_invalid_file(write_file, tmp_path):
    header, *rows = CLEAN.splitlines(keepends=True)
    write_file(header + rows[0], "1.csv")
    write_file(header.upper() + "".join(rows[1:]), "2.csv")
    assert_equals_clean_log(tmp_path / "*.csv")
    write_file(header + "never" + rows[0], "3.csv")
    with pytest.raises(InputError, match=r"3\.csv\), row 2"):
        read_visits(tmp_path / "*.csv")
    write_file("time,customer\n", "3.csv")
    with pytest.raises(InputError, match="differ in the columns shoes, spend, store"):
        read_visits(tmp_path / "*.csv")


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ("spend > 99", ["2"]),
        ("customer LIKE '12%'", ["3"]),
        ("customer IS NULL", ["2"]),
        ("\"TIME\" >= '2024-03-02' AND store = 'Köln'", ["3"]),
    ],
)
def test_where_means_the_same_for_text_and_typed_columns(write_file, where, expected):
    text = TYPED.to_csv(index=False, date_format="%d/%m/%Y %H:%M", na_rep="NA")
    for source in (TYPED, write_file(text)):
        log = read_visits(source, where=f"({where}) OR spend = 12.5", date_format="%d/%m/%Y")
        assert log.visits.index.tolist() == sorted({"1", *expected})


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        (CLEAN.replace("007", "#REF!"), "v.csv", "row 2, .* a spreadsheet's error"),
        (CLEAN.replace("12.5", '"12.5'), "v.csv", "line 2: a quote is never closed"),
        ("Title\n" + CLEAN.replace("-8", "x").replace("5\n", "5\n \n"), "v.csv", "row 7, .*'x'"),
        (CLEAN.replace("store", "shoes"), "v.csv", "several columns named shoes"),
        (CLEAN.replace("12.5", '"1,250"').replace(".75", ""), "v.csv", "decimal mark or a thou"),
        ("\n", "v.csv", "is empty"),
        (b"\xd0\xcf\x11\xe0\0\0\0\0\1", "v.xls", "is not text"),
        (CLEAN, "v.parquet", "cannot be read"),
        (CLEAN, "v.xlsx", "cannot be read"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-20], "v.csv.gz", "cannot be read"),
    ],
    ids=range(10),
)
def test_corrupt_files_raise_with_the_cause(write_file, content, name, message):
    with pytest.raises(InputError, match=message):
        read_visits(write_file(content, name), **OPTIONS)


def read_spend(source, **options):
    return read_visits(source, amounts=["spend"], **options).activities["spend"].tolist()


@pytest.mark.parametrize(
    "text",
    [
        "time;customer;spend\n2024-01-01;a;1{}250\n",
        "time\tcustomer\tspend\ttax\n2024-01-01\ta\t1{}250\t0,5\n",
    ],
)
@pytest.mark.parametrize("mark", ".,")
def test_decimal_resolves_an_ambiguous_mark(write_file, text, mark):
    path = write_file(text.format(mark))
    with pytest.raises(InputError, match=r"row 2, column 'spend'.*decimal="):
        read_spend(path)
    assert read_spend(path, decimal=mark) == [1.25]
    assert read_spend(path, decimal=".,".replace(mark, "")) == [1250]


def test_decimal_does_not_affect_unambiguous_or_typed_numbers(write_file, tmp_path):
    assert read_spend(write_file("time,customer,spend\n2024-01-01,a,1.250\n")) == [1.25]
    assert_equals_clean_log(write_file(CLEAN), decimal=",")
    typed = pd.DataFrame({"time": "2024-01-01", "customer": "a", "spend": [1.234, 2.345]})
    typed.to_excel(tmp_path / "typed.xlsx", index=False)
    exact = pa.table(typed.assign(spend=[Decimal("1.234"), Decimal("2.345")]))
    for source in (typed, exact, tmp_path / "typed.xlsx"):
        assert read_spend(source, decimal=",") == [1.234, 2.345]
    with pytest.raises(InputError, match=r"decimal must be one of .*, not 'comma'"):
        read_spend(typed, decimal="comma")


def test_one_file_of_a_glob_does_not_determine_the_mark_of_another(write_file, tmp_path):
    write_file("time,customer,spend\n2024-01-01,a,12.5\n", "1.csv")
    write_file("time;customer;spend\n2024-01-02;a;1,250\n", "2.csv")
    with pytest.raises(InputError, match=r"2\.csv\), row 2.*decimal="):
        read_spend(tmp_path / "*.csv")
    assert read_spend(tmp_path / "*.csv", decimal=".") == [12.5, 1250]


def test_workbook_rows_may_be_short_or_absent(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.save(tmp_path / "visits.xlsx")
    with pytest.raises(InputError, match="is empty"):
        read_visits(tmp_path / "visits.xlsx")
    for row in (["time", "customer", "spend"], ["2024-01-01", "a"], [], ["2024-01-02", "b", 2.5]):
        workbook.active.append(row)
    workbook.save(tmp_path / "visits.xlsx")
    assert read_spend(tmp_path / "visits.xlsx") == [0, 2.5]


@pytest.mark.parametrize("store", ["Пали", "Café €", "™", "µm ℃ №"])
def test_valid_utf_8_is_never_taken_for_windows_1252(write_file, store):
    path = write_file(f"time,customer,store\n2024-01-01,c0,{store}\n2024-01-02,c1,x\n")
    assert read_visits(path, traits=["store"]).traits["store"].iloc[0] == store


def test_one_late_windows_1252_character_is_detected_and_noted(write_file):
    text = "time,customer\n" + "2024-01-01,a\n" * 5000 + "2024-01-02,Zoë\n"
    log = read_visits(write_file(text.encode("cp1252")))
    assert log.customers.index.tolist() == ["Zoë", "a"]
    assert "read as Windows-1252" in str(log)


@pytest.mark.parametrize("table", ["customers", "marketing"])
@pytest.mark.parametrize(
    ("ids", "variants"),
    [
        (["007", "042"], [7, 42]),
        (["1001", "1002"], ["1,001", "1,002"]),
        (["a1", "b2"], ["A1", "B2"]),
    ],
)
def test_ids_that_another_table_reformats_raise(table, ids, variants):
    def build_table(customers):
        return pd.DataFrame({"time": "2024-01-01", "customer": customers})

    with pytest.raises(InputError, match=f"The {table} table.* 2 ids differ"):
        read_visits(build_table(ids), **{table: build_table(variants)})
    # A table that has both variants shows that they are different customers.
    log = read_visits(build_table([*ids, "x", "X"]), **{table: build_table(variants)})
    assert len(log.customers) == 6
    assert "look like a visitor's and are kept apart" in str(log)


def test_missing_file(tmp_path):
    with pytest.raises(InputError, match="There is no file"):
        read_visits(tmp_path / "absent.csv")


@settings(derandomize=True, database=None, deadline=None, max_examples=30)
@given(
    ids=st.lists(st.text("0a,;\t\"'=é\n ", max_size=6).map("c{}c".format), min_size=1, max_size=5),
    separator=st.sampled_from(",;\t|"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
)
def test_any_id_round_trips_through_a_file(tmp_path_factory, ids, separator, encoding):
    path = tmp_path_factory.getbasetemp() / "ids.csv"
    with path.open("w", encoding=encoding, newline="") as file:
        rows = [("time", "customer"), *(("2024-01-01", each) for each in ids)]
        csv.writer(file, delimiter=separator).writerows(rows)
    assert read_visits(path).visits["customer"].tolist() == ids


@settings(derandomize=True, database=None, deadline=None, max_examples=100)
@given(
    offset=st.integers(0, len(CLEAN)),
    deleted_count=st.integers(0, 9),
    inserted=st.text(',;"\n-:/9 é', max_size=3),
)
def test_corruption_raises_or_loses_no_record(tmp_path_factory, offset, deleted_count, inserted):
    path = tmp_path_factory.getbasetemp() / "damaged.csv"
    path.write_bytes((CLEAN[:offset] + inserted + CLEAN[offset + deleted_count :]).encode())
    try:
        log = read_visits(path, **OPTIONS)
    except InputError:
        return
    with path.open(encoding="utf-8", newline="") as file:
        record_count = sum(row[0].startswith("2024-03-") for row in csv.reader(file) if row)
    table_summary = log.summary().tables[0]
    assert (
        record_count
        <= table_summary.rows_kept
        <= table_summary.rows_read
        < path.read_bytes().count(b"\n") + 1
    )
