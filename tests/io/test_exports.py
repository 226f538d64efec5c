"""Warehouse, shop and spreadsheet exports, and frames of any dtype."""

import gzip
import json
import uuid
import zipfile
from datetime import date, datetime, time
from decimal import Decimal

import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import visitant as vt


def read_ids(values):
    table = pa.table({"time": ["2024-03-01"] * len(values), "customer": values})
    return vt.read_visits(table).visits["customer"].tolist()


def get_times(log):
    return log.visits["time"].dt.strftime("%F %T").tolist()


def save_workbook(path, sheets, merged=()):
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
        for cells in merged:
            sheet.merge_cells(cells)
    workbook.save(path)
    return path


UUID = uuid.UUID(int=2**100 + 5)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["1001.0000", "7.0000"], ["1001", "7"]),
        (["1001.000", "7.000"], ["1001", "7"]),
        (["1.000", "1.001", "1"], ["1.000", "1.001", "1"]),
        (
            pa.array([Decimal(1000), Decimal(10**25 + 1)], pa.decimal128(38, 4)),
            ["1000", str(10**25 + 1)],
        ),
        ([b"c-17", "é".encode()], ["c-17", "é"]),
        (pa.array([UUID.bytes], pa.uuid()), [str(UUID)]),
        (
            ["Ann@Example.com", "ann@example.com", "Ann"],
            ["ann@example.com", "ann@example.com", "Ann"],
        ),
    ],
)
def test_warehouse_ids(values, expected):
    assert read_ids(values) == expected


@pytest.mark.parametrize(
    "values",
    [
        [1234567890.1709283600],
        pa.array([2.0**24 + 2], pa.float32()),
        pa.array([2.0**53]).dictionary_encode(),
        [f"{10**14 + 7 * number}0000" for number in range(20)],
    ],
)
def test_ids_that_lost_digits_are_an_error(values):
    with pytest.raises(vt.InputError, match="lost digits"):
        read_ids(values)


def test_spark_timestamps_reach_the_year_9999(tmp_path):
    customers = pa.table({"customer": ["a"], "end": [datetime(9999, 12, 31)]})
    pyarrow.parquet.write_table(
        customers, tmp_path / "c.parquet", use_deprecated_int96_timestamps=True
    )
    visits = pd.DataFrame({"time": ["2024-03-01", "2024-03-09"], "customer": ["a", "b"]})
    log = vt.read_visits(visits, customers=tmp_path / "c.parquet")
    assert log.customers.loc["a", "end"] == log.end


EVENTS = pd.DataFrame(
    {
        "time": pd.to_datetime(["2024-03-01 09:00", "2024-03-01 10:00", "2024-03-01 11:00"]),
        "user": 2**60 + 1,
        "event": ["impression", "click", "conversion"],
        "channel": ["a/b c", "007", None],
    }
)


def describe_ads(ads):
    return [ads.touches[["time", "user", "click", "channel"]].to_csv(), ads.conversions.to_csv()]


@pytest.mark.parametrize("pattern", ["", "**/*.parquet"])
@pytest.mark.parametrize("partitions", [1, 2])
def test_a_hive_partitioned_dataset(tmp_path, pattern, partitions):
    EVENTS.to_parquet(root := tmp_path / "run=1", partition_cols=["event", "channel"])
    (root / "_SUCCESS").touch()
    ads = vt.read_ads(root / pattern, partitions=partitions)
    assert describe_ads(ads) == describe_ads(vt.read_ads(EVENTS)) and "run" not in ads.touches


@pytest.mark.parametrize("partitions", [1, 2])
def test_files_whose_schemas_differ(tmp_path, partitions):
    first, second, third = (EVENTS.iloc[[row]] for row in range(3))
    first.assign(site=2**60 + 1).to_parquet(tmp_path / "1.parquet")
    second = second.astype({"user": "str"}).assign(
        time=second["time"].dt.tz_localize("UTC"), cost=2
    )
    second.rename(columns=str.upper).to_parquet(tmp_path / "2.parquet")
    third.drop(columns="channel").iloc[:, ::-1].to_parquet(tmp_path / "3.parquet")
    ads = vt.read_ads(tmp_path, partitions=partitions)
    assert describe_ads(ads) == describe_ads(vt.read_ads(EVENTS))
    assert ads.touches["cost"].fillna(-1).tolist() == [-1, 2]
    assert ads.touches["site"].iloc[0] == 2**60 + 1
    third.drop(columns="event").to_parquet(tmp_path / "3.parquet")
    with pytest.raises(vt.InputError, match=r"3\.parquet .* Every file needs event"):
        vt.read_ads(tmp_path, partitions=partitions)


RECORDS = json.loads(EVENTS.to_json(orient="records", date_format="iso"))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", "\n\n".join(map(json.dumps, RECORDS))),
        ("a.json", "\ufeff" + json.dumps(RECORDS, indent=2)),
        ("a.json", json.dumps({"count": 3, "data": RECORDS})),
        ("a.ndjson.gz", "\r\n".join(map(json.dumps, RECORDS))),
    ],
    ids=["lines", "array", "wrapped", "compressed"],
)
def test_json(tmp_path, name, text):
    (tmp_path / name).write_bytes(gzip.compress(text.encode()) if "gz" in name else text.encode())
    assert describe_ads(vt.read_ads(tmp_path / name)) == describe_ads(vt.read_ads(EVENTS))


def test_nested_json_keeps_every_digit_and_syntax_errors_are_located(tmp_path):
    line = '{"time": 1709283600, "client": {"id": 1234567890.1709283600}, "tags": [1]}\n'
    (path := tmp_path / "a.jsonl").write_text(line)
    assert vt.read_ads(path, columns={"user": "client.id"}).users.index.tolist() == [
        "1234567890.1709283600"
    ]
    path.write_text(line + line[:20])
    with pytest.raises(vt.InputError, match=r"not valid JSON: .* line 2"):
        vt.read_ads(path)


def test_total_rows_anywhere_in_a_report_are_dropped(tmp_path):
    (path := tmp_path / "report.csv").write_text(
        "channel,time,user,cost\nTotal: Account, --, --,1.75\nTotal Care,2024-03-01, --,0.25\n"
        "search,2024-03-01,a,1.5\nsearch Total,,,1.5\nsocial,2024-03-02,b, --\n,Grand total,,1.75\n"
    )
    for source in (path, pd.read_csv(path)):
        ads = vt.read_ads(source)
        assert ads.summary().tables[0].dropped_rows == (("a total", 3),)
        assert (ads.users.index.tolist(), len(ads.anonymous_touches)) == (["a", "b"], 1)


@pytest.mark.parametrize(
    ("columns", "mapping"),
    [
        ({"Date": "2024-03-14", "Time": "20:15:22"}, {}),
        ({"Order Date": "14/03/2024", "Time": "8:15:22 PM"}, {}),
        ({"Date": date(2024, 3, 14), "Time": time(20, 15, 22)}, {"time": "Date"}),
        ({"Date": datetime(2024, 3, 14), "Time": pd.Timedelta("20:15:22")}, {}),
        ({"on": 20240314, "at": "20:15:22"}, {"date": "on", "time": "at"}),
    ],
)
def test_separate_date_and_time_columns(columns, mapping):
    table = pd.DataFrame({"customer": ["a"], "user": "a", **columns})
    assert get_times(vt.read_visits(table, columns=mapping)) == ["2024-03-14 20:15:22"]
    assert vt.read_ads(table, columns=mapping).start == pd.Timestamp("2024-03-14 20:15:22Z")


def test_a_time_of_day_alone_is_not_a_date():
    with pytest.raises(vt.InputError, match="time of day with no date"):
        vt.read_visits(pd.DataFrame({"time": ["08:15:22"], "customer": "a"}))


def test_zone_abbreviations():
    table = pd.DataFrame(
        {"time": ["Mar 1, 2024 10:00 AM PST", "2024-03-12 10:00 PDT"], "customer": "a"}
    )
    assert get_times(vt.read_visits(table)) == ["2024-03-01 18:00:00", "2024-03-12 17:00:00"]
    table["time"] = "2024-03-01 10:00 IST"
    assert get_times(vt.read_visits(table, timezone="Asia/Kolkata"))[0] == "2024-03-01 10:00:00"
    with pytest.raises(vt.InputError, match="abbreviation with timezone="):
        vt.read_visits(table)


HEADER = ["visit", "time", "customer", "activity", "total"]
LINES = [
    [1, datetime(2024, 3, 1, 9), 1001, "tea", 30],
    [None, None, None, "mug", None],
    [2, datetime(2024, 3, 2), None, "tea", 5],
]


def test_merged_and_blank_cells_on_an_orders_later_rows(tmp_path):
    merged = save_workbook(
        tmp_path / "a.xlsx", {"Orders": [HEADER, *LINES]}, ["A2:A3", "B2:B3", "C2:C3", "E2:E3"]
    )
    for source in (merged, pd.DataFrame(LINES, columns=HEADER)):
        log = vt.read_visits(source, amounts=["total"])
        assert log.activities.to_dict("list") == {"tea": [1, 1], "mug": [1, 0], "total": [30, 5]}
        assert log.visits["customer"].fillna("").to_dict() == {"1": "1001", "2": ""}


def test_a_merged_customer_owns_each_of_its_visits(tmp_path):
    rows = [["time", "customer"], ["2024-03-01", "a"], ["2024-03-02", None], ["2024-03-03", None]]
    log = vt.read_visits(save_workbook(tmp_path / "a.xlsx", {"Sheet": rows}, ["B2:B3"]))
    assert log.owners.tolist() == [0, 0, -1]


def test_sheets_with_the_same_columns_are_one_table(tmp_path):
    sheets = {
        "March": [HEADER, LINES[0]],
        "Emails": [["time", "customer", "action"], ["2024-03-01", 1, "x"]],
    }
    sheets |= {"April": [["Title"], HEADER[::-1], LINES[2][::-1]], "Copy": sheets["March"]}
    log = vt.read_visits(save_workbook(tmp_path / "a.xlsx", sheets), amounts=["total"])
    assert log.activities["total"].tolist() == [30, 5]


def test_dates_that_a_spreadsheet_transposed_are_an_error(tmp_path):
    def read_dates(convert):
        times = [convert(day) if day <= 12 else f"{day}/03/2024" for day in range(1, 32)]
        rows = [["time", "customer"], *([each, "a"] for each in times)]
        return vt.read_visits(save_workbook(tmp_path / "a.xlsx", {"Sheet": rows}))

    assert read_dates(lambda day: date(2024, 3, day)).visits["time"].dt.month.eq(3).all()
    with pytest.raises(vt.InputError, match=r"row 2, .* transposed.*\(11 such rows\)"):
        read_dates(lambda day: date(2024, day, 3))


def test_a_workbooks_styles_are_ignored(tmp_path):
    path = save_workbook(tmp_path / "a.xlsx", {"Sheet": [HEADER, *LINES]})
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(tmp_path / "b.xlsx", "w") as copy:
        for name in source.namelist():
            copy.writestr(name, source.read(name).replace(b"</fills>", b"<fill/></fills>"))
    assert len(vt.read_visits(tmp_path / "b.xlsx").visits) == 2


@pytest.mark.parametrize(("encoding", "label"), [("cp932", "緑茶"), ("cp1251", "Чай")])
def test_encoding_names_a_legacy_code_page(tmp_path, encoding, label):
    (path := tmp_path / "a.csv").write_text(
        f"time,customer,activity\n2024-03-01,a,{label}\n", encoding
    )
    assert list(vt.read_visits(path, encoding=encoding).activities) == [label]
    with pytest.raises(vt.InputError, match="cannot be read with encoding='ascii'"):
        vt.read_visits(path, encoding="ascii")


def test_errors_name_every_missing_column_and_count_rows(tmp_path):
    table = pd.DataFrame(
        {"store_id": [1], "household_id": 2, "transaction_timestamp": "2024-03-01"}
    )
    with pytest.raises(
        vt.InputError, match="--column time=transaction_timestamp --column customer=household_id"
    ):
        vt.read_visits(table)
    with pytest.raises(vt.InputError, match="no column 'x' and no column 'y'"):
        vt.read_visits(pd.DataFrame(LINES, columns=HEADER), counts=["x"], amounts=["y"])
    (tmp_path / "a.csv").write_text("time,customer\n" + "2024-03-01,a\n2024-03-01,a,b\n\n" * 3)
    with pytest.raises(vt.InputError, match=r"line 3: .*\(3 such lines\)"):
        vt.read_visits(tmp_path / "a.csv")


TEXT_DTYPES = [
    "str",
    "string",
    object,
    "category",
    *map(pd.ArrowDtype, (pa.string(), pa.large_string())),
]
INTEGER_DTYPES = ["Int16", "UInt64", "float32", "Float64", "int32[pyarrow]", object, "category"]
INTEGER_DTYPES += [pd.SparseDtype(float), pd.ArrowDtype(pa.decimal128(30, 4))]
TIMES = pd.Series(pd.to_datetime(["2024-03-01 09:00", "2024-03-02 00:00", "2024-03-14 23:30"] * 2))
COLUMNS = {
    "time": (
        TIMES.dt.tz_localize("Asia/Tokyo"),
        [
            object,
            "category",
            "datetime64[s, Asia/Tokyo]",
            pd.ArrowDtype(pa.timestamp("ns", "Asia/Tokyo")),
        ],
    ),
    "person": (pd.Series([1001, 7, None, 7, 20, 20], dtype="Int64"), INTEGER_DTYPES),
    "channel": (pd.Series(["b", "a", None, "a", "b", "b"]), TEXT_DTYPES),
    "conversion": (
        pd.Series([True, False, None, True, False, True], dtype="boolean"),
        [object, "bool[pyarrow]", "category", "Int8", "Float32"],
    ),
    "cost": (
        pd.Series([0.5, 200, None, 1.25, 3, 4]),
        [
            "float32",
            "Float64",
            object,
            "category",
            "double[pyarrow]",
            pd.ArrowDtype(pa.decimal128(9, 3)),
        ],
    ),
    "units": (pd.Series([200, 200, 1, None, 0, 200], dtype="Int64"), ["UInt8", *INTEGER_DTYPES]),
}


def describe_both_logs(table):
    where = "person <> 20 OR units * units > 300 AND cost > 3 AND channel LIKE 'b' AND conversion"
    log = vt.read_visits(
        table,
        marketing=table,
        where=where,
        columns={"customer": "person"},
        counts=["units"],
        amounts=["cost"],
        traits=["channel"],
    )
    ads = vt.read_ads(table, where=where, columns={"user": "person"})
    frames = (
        log.visits,
        log.activities,
        log.traits,
        log.sends,
        ads.conversions,
        ads.touches.drop(columns="units"),
    )
    return [frame.to_csv() for frame in (*frames, vt.emap.attribute(ads, "linear").by("units"))]


@pytest.fixture(scope="module")
def expected_logs():
    return describe_both_logs(pd.DataFrame({name: values for name, (values, _) in COLUMNS.items()}))


@settings(derandomize=True, database=None, deadline=None, max_examples=30)
@given(
    dtypes=st.fixed_dictionaries(
        {name: st.sampled_from(each) for name, (_, each) in COLUMNS.items()}
    ),
    library=st.sampled_from([pd.DataFrame, pa.table, pl.from_pandas]),
)
def test_every_dtype_gives_the_same_logs(expected_logs, dtypes, library):
    table = pd.DataFrame(
        {name: values.astype(dtypes[name]) for name, (values, _) in COLUMNS.items()}
    )
    is_sparse = any(isinstance(dtype, pd.SparseDtype) for dtype in dtypes.values())
    assert describe_both_logs(table if is_sparse else library(table)) == expected_logs
