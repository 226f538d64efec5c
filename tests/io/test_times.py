"""Time formats, time zones and daylight saving transitions."""

from datetime import date, datetime

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from visitant.data.read_visits import read_visits
from visitant.errors import InputError


def read_log(times, **options):
    return read_visits(pd.DataFrame({"time": times, "customer": "a"}), **options)


def read_iso_times(times, **options):
    return [time.isoformat() for time in read_log(times, **options).visits["time"]]


@pytest.mark.parametrize(
    "time",
    [
        "2024-03-14T15:09:00.999Z",
        "2024-03-14 20:39:00+05:30",
        "2024-03-14 10:09:00 -0500",
        "2024-03-14 15:09:00 UTC",
        "2024/3/14 15:09",
        "14.03.2024 15:09",
        "3/14/24 3:09\u202fPM",
        "14-MAR-24 15:09",
        "Thursday, March 14th, 2024 at 3:09 p.m.",
        "20240314T150900Z",
        20240314150900,
        202403141509,
        "202403141509",
        1710428940,
        "1710428940000",
        1710428940000000,
        45365.63125,
        datetime(2024, 3, 14, 15, 9, 0, 700_000),
    ],
)
def test_each_time_format_is_parsed(time):
    assert read_iso_times([time]) == ["2024-03-14T15:09:00+00:00"]


@pytest.mark.parametrize("day", [date(2024, 3, 14), 20240314, "14 March 2024"])
def test_a_date_without_a_time_is_a_local_day(day):
    zones = {"timezone": "America/New_York", "source_timezone": "UTC"}
    assert read_iso_times([day], **zones) == ["2024-03-14T00:00:00-04:00"]


@pytest.mark.parametrize(
    "time",
    [
        "2024-02-30",
        "2024-03-14 25:00",
        "9999-12-31",
        "March 2024",
        17,
        "",
        np.datetime64("300000", "s"),
    ],
)
def test_an_invalid_time_raises(time):
    with pytest.raises(InputError, match="is not a time"):
        read_log([time])


def test_compact_timestamps_are_local_times_and_not_unix_times():
    assert read_iso_times([2024030109, 2024042023], timezone="Europe/Paris") == [
        "2024-03-01T09:00:00+01:00",
        "2024-04-20T23:00:00+02:00",
    ]
    with pytest.raises(InputError, match=r"row 3.*is not a time"):
        read_log([202402280900, 202402290900, 202402300900])
    assert read_iso_times([2024030109, 2024116509, 2024202909])[0].startswith("2034-02-20")


def test_date_order_is_determined_by_the_column_or_date_format():
    assert read_iso_times(["01/02/24", "13/02/24"])[0].startswith("2024-02-01")
    assert read_iso_times(["01/02/24", "01/13/24"])[0].startswith("2024-01-02")
    assert read_iso_times(["01/02/24 10:30"], date_format="%d/%m/%y")[0].startswith(
        "2024-02-01T10:30"
    )
    assert read_iso_times(["2024.045"], date_format="%Y.%j")[0].startswith("2024-02-14")
    for ambiguous in (["01/02/2024"], ["24/02/13", "24/03/20"], ["13/01/2024", "01/13/2024"]):
        with pytest.raises(InputError, match="date_format="):
            read_log(ambiguous)


def test_zones():
    new_york = {"timezone": "America/New_York"}
    assert read_iso_times(["2024-07-01 02:00"], source_timezone="UTC", **new_york) == [
        "2024-06-30T22:00:00-04:00"
    ]
    assert read_iso_times(["2024-07-01 02:00", "2024-07-01 07:00Z"], **new_york) == [
        "2024-07-01T02:00:00-04:00",
        "2024-07-01T03:00:00-04:00",
    ]
    assert read_log([pd.Timestamp("2024-07-01", tz="Asia/Tokyo")]).layout.timezone == "Asia/Tokyo"


def test_clock_changes_are_resolved_and_counted():
    log = read_log(["2024-03-10 02:30", "2024-11-03 01:30"], timezone="America/New_York")
    assert log.visits["time"].dt.strftime("%H:%M%z").tolist() == ["03:00-0400", "01:30-0400"]
    assert "(moved to the change): 2" in str(log)
    skipped_midnight = read_log(["2018-11-04 12:00"], timezone="America/Sao_Paulo")
    assert skipped_midnight.end - skipped_midnight.start == pd.Timedelta(hours=23)


@settings(derandomize=True, database=None, deadline=None, max_examples=50)
@given(
    times=st.lists(
        st.datetimes(datetime(2001, 1, 1), datetime(2029, 1, 1)), min_size=1, max_size=4
    ),
    time_format=st.sampled_from(
        ["%d/%m/%Y %X", "%m-%d-%y %I:%M:%S %p", "%d %b %Y %X", "%Y%m%d %X"]
    ),
)
def test_times_are_read_exactly_or_raise_as_ambiguous(times, time_format):
    text = [time.strftime(time_format) for time in times]
    expected = sorted(f"{time:%Y-%m-%dT%X}+00:00" for time in times)
    assert read_iso_times(text, date_format=time_format) == expected
    try:
        assert read_iso_times(text) == expected
    except InputError as error:
        assert "more than one date" in str(error)
