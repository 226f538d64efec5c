"""Reading an ad log in partitions equals reading it in memory, errors included."""

import gc
import mmap
import os
import pickle
import subprocess
import sys
import weakref

import numpy as np
import pandas as pd
import pytest

import visitant as vt
from tests.support.ad_tables import build_ad_table
from visitant.data import read_ads as reader
from visitant.partitions import split
from visitant.partitions.spill import ScratchDirectory

FRAMES = ("touches", "conversions", "users", "anonymous_touches")


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(reader, "BATCH_CELLS", 6000)


@pytest.fixture(scope="module")
def irregular_events():
    """Variant ids and labels, anonymous rows, tied times, and a column with no role."""
    table, rng = (
        vt.simulate_ads(200, conversions_per_user=0.5, seed=0).events,
        np.random.default_rng(0),
    )
    number = table["user"].astype("str").str[1:].astype(int).astype("str")
    variant = rng.choice(6, len(table), p=[0.6, 0.1, 0.1, 0.1, 0.05, 0.05])
    variants = [number, number + ".0", " " + number, "0", "None", None]
    table["user"] = pd.Series(
        np.choose(variant, [np.array(s, object) for s in variants]), dtype="str"
    )
    channel = table["channel"].astype("str")
    # The most frequent variant among the first users differs from the whole log's.
    table["channel"] = channel.mask(number.str[0] == "2", channel.str.upper()).mask(variant == 2)
    table["time"] = table["time"].dt.floor("D")
    return table.assign(
        campaign=rng.choice(["spring", "fall", "test"], len(table)),
        tentative=rng.random(len(table)) < 0.02,
    )


def assert_logs_equal(ads, in_memory):
    assert ads.summary() == in_memory.summary()
    assert (ads.start, ads.end) == (in_memory.start, in_memory.end)
    for name in FRAMES:
        pd.testing.assert_frame_equal(getattr(ads, name), getattr(in_memory, name))


@pytest.mark.parametrize("partitions", [2, 7])
def test_rows_and_summary_do_not_depend_on_the_partitions(irregular_events, tmp_path, partitions):
    path = tmp_path / "ads.parquet"
    irregular_events.reindex(range(len(irregular_events) + 3)).to_parquet(path)
    options = {"where": "campaign != 'test'", "run_in_days": 3, "anonymous_ids": [0]}
    options["end"] = irregular_events["time"].max() - pd.Timedelta(days=2)
    in_memory, ads = (
        vt.read_ads(path, **options),
        vt.read_ads(path, partitions=partitions, **options),
    )
    assert (len(in_memory.partitions), len(ads.partitions)) == (1, partitions)
    assert_logs_equal(ads, in_memory)
    table_summary = ads.summary().tables[0]
    assert (
        table_summary.rows_read == len(irregular_events) + 3
        and len(table_summary.dropped_rows) == 5
    )
    anonymous_counts = list(ads.partitions.map(lambda partition: len(partition.anonymous_touches)))
    assert max(anonymous_counts) < 1.5 * np.mean(anonymous_counts)


@pytest.mark.parametrize(
    "convert_ids",
    [
        lambda ids: ids,
        lambda ids: ids.astype(float).mask(ids % 9 == 0),
        lambda ids: ids.astype("str").astype("category"),
        lambda ids: ids.map(lambda number: f"{number}".encode()),
        lambda ids: ids.map(lambda number: f"{'é' if number % 2 else 'GA1.2.'}{number}"),
    ],
)
def test_ids_of_any_type_keep_their_rows_together(tmp_path, convert_ids):
    table, path = vt.simulate_ads(120, seed=0).events, tmp_path / "ads.parquet"
    table.assign(user=convert_ids(table["user"].astype("str").str[1:].astype(int))).to_parquet(path)
    assert_logs_equal(vt.read_ads(path, partitions=3), vt.read_ads(path))


def test_a_large_file_is_partitioned_by_default(irregular_events, tmp_path, monkeypatch):
    for number, (_, rows) in enumerate(irregular_events.groupby(irregular_events["time"].dt.month)):
        rows.to_csv(tmp_path / f"{number}.csv", index=False)
    in_memory = vt.read_ads(tmp_path / "*.csv")
    monkeypatch.setattr(reader, "PARTITION_ROWS", len(irregular_events) / 2.5)
    ads = vt.read_ads(tmp_path / "*.csv")
    assert len(ads.partitions) == 3
    assert_logs_equal(ads, in_memory)


@pytest.mark.parametrize(
    ("column", "cell"), [("event", "hover"), ("size_ratio", -1), ("time", None), ("user", "1E+15")]
)
def test_an_error_names_the_first_invalid_row_and_counts_all(
    irregular_events, tmp_path, column, cell
):
    table = irregular_events.astype({"event": "str"})
    rows = table.index[(table["event"] == "impression") & ~table["tentative"]][1500::40]
    table.loc[rows, column] = cell
    table.loc[5, "cost"] = -1  # An earlier row, but a later check.
    table.iloc[:1000].to_parquet(tmp_path / "a.parquet")
    table.iloc[1000:].to_parquet(tmp_path / "b.parquet")
    expected = rf"b.parquet\), row {rows[0] - 999}, column '{column}'.*\({len(rows)} such rows\)\."
    for partitions in (1, 5):
        with pytest.raises(vt.InputError, match=expected):
            vt.read_ads(tmp_path / "*.parquet", partitions=partitions)


def test_partitions_with_no_touch_are_merged():
    table = build_ad_table(
        ("a", 0, "conversion"),
        ("b", 1, "click", "x"),
        ("c", 9, "click", "x"),
        (None, 2, "conversion"),
        ("d", 2, "click", "y"),
        ("e", 3, "conversion"),
    )
    ads = vt.read_ads(table, partitions=50, end="2024-03-06")
    assert len(ads.partitions) == 2
    assert_logs_equal(ads, vt.read_ads(table, end="2024-03-06"))
    with pytest.raises(vt.InputError, match="6 not where false"):
        vt.read_ads(table, partitions=3, where="false")


def test_temporary_files_are_removed_with_the_log_or_on_error(irregular_events, tmp_path):
    ads = vt.read_ads(irregular_events, partitions=3, scratch=tmp_path)
    assert len(list(tmp_path.glob("*/tmp*"))) == 3
    saved = pickle.dumps(ads)
    del ads
    assert not list(tmp_path.iterdir())
    assert_logs_equal(pickle.loads(saved), vt.read_ads(irregular_events))
    with pytest.raises(vt.InputError, match="negative cost"):
        vt.read_ads(irregular_events.assign(cost=-1), partitions=3, scratch=tmp_path)
    gc.collect()
    assert not list(tmp_path.iterdir())


def test_invalid_options_and_missing_files_raise(irregular_events, tmp_path):
    with pytest.raises(vt.InputError, match="partitions must be an integer from 1"):
        vt.read_ads(irregular_events, partitions=0)
    with pytest.raises(vt.InputError, match=r"Cannot write temporary files in .*absent"):
        vt.read_ads(irregular_events, partitions=2, scratch=tmp_path / "absent")
    ads = vt.read_ads(irregular_events, partitions=2, scratch=tmp_path)
    next(tmp_path.glob("*/tmp*")).unlink()
    with pytest.raises(vt.InputError, match="every worker sees"):
        vt.emap.attribute(ads)


def test_a_stale_scratch_directory_is_removed_but_not_a_locked_one(tmp_path):
    script = (
        "import os, sys, visitant.partitions.spill as s; f = "
        "s.ScratchDirectory(sys.argv[1]); os._exit(9)"
    )
    active = ScratchDirectory(tmp_path)
    subprocess.run([sys.executable, "-c", script, tmp_path])
    for directory in (before := list(tmp_path.iterdir())):
        os.utime(directory, (0, 0))
    new = ScratchDirectory(tmp_path)
    assert len(before) == 2 and set(tmp_path.iterdir()) == {active.path, new.path}


def test_an_id_with_too_many_rows_for_one_partition_is_named(irregular_events, monkeypatch):
    monkeypatch.setattr(split, "MAX_USER_ROWS", 200)
    with pytest.raises(vt.InputError, match=r"User '0' has about \d+ rows.*--anonymous-id"):
        vt.read_ads(irregular_events, partitions=2)
    assert len(vt.read_ads(irregular_events, partitions=2, anonymous_ids=[0]).partitions) == 2


@pytest.mark.parametrize("label_dtype", ["category", "str"])
def test_only_a_file_or_two_is_mapped_at_a_time(
    irregular_events, tmp_path, monkeypatch, label_dtype
):
    mapped, counts, original_mmap = weakref.WeakSet(), [], mmap.mmap

    def record_mmap(*arguments, **options):
        counts.append(len(mapped))
        mapped.add(data := original_mmap(*arguments, **options))
        return data

    labels = dict.fromkeys(irregular_events.select_dtypes("category"), label_dtype)
    irregular_events.astype(labels).to_parquet(tmp_path / "ads.parquet")
    monkeypatch.setattr(reader, "BATCH_CELLS", 3000)
    monkeypatch.setattr(mmap, "mmap", record_mmap)
    vt.emap.attribute(vt.read_ads(tmp_path / "ads.parquet", partitions=4), "linear").touches()
    assert len(counts) > 40 and max(counts) <= 1
