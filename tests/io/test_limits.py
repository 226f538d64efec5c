"""Input that exceeds a limit raises before its rows are read."""

import gzip
import os
import sys
from itertools import chain
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import visitant as vt
from visitant.io.files import load, sizes
from visitant.io.files.sizes import estimate_file_size
from visitant.io.limits import get_total_memory

VISITS = pd.DataFrame({"time": "2024-01-01", "customer": [f"c{n:04}" for n in range(1000)]})


@pytest.fixture
def forbid_file_reads(monkeypatch):
    monkeypatch.setattr(load, "_read_file", lambda *_: pytest.fail("A file was read."))


def test_a_file_above_the_size_limit_raises(forbid_file_reads, tmp_path):
    VISITS.to_csv(tmp_path / "visits.csv", index=False)
    with (tmp_path / "marketing.csv").open("wb") as file:
        file.truncate(sizes.MAX_TEXT_BYTES + 1)  # A sparse file uses no disk space.
    with pytest.raises(vt.InputError, match=r"marketing\.csv, and the limit is 2,000,000,000"):
        vt.read_visits(tmp_path / "visits.csv", marketing=tmp_path / "marketing.csv")


@pytest.mark.parametrize("name", ["visits.csv.gz", "visits.xlsx"])
def test_the_size_limit_applies_to_decompressed_text(monkeypatch, tmp_path, name):
    (VISITS.to_csv if "csv" in name else VISITS.to_excel)(tmp_path / name, index=False)
    monkeypatch.setattr(sizes, "MAX_TEXT_BYTES", (tmp_path / name).stat().st_size)
    with pytest.raises(vt.InputError, match="bytes of text"):
        vt.read_visits(tmp_path / name)


def test_rows_are_summed_over_a_glob(forbid_file_reads, monkeypatch, tmp_path):
    monkeypatch.setattr(sizes, "MAX_ROWS", 1500)
    for name in "ab":
        VISITS.to_parquet(tmp_path / f"{name}.parquet")
    with pytest.raises(vt.InputError, match=r"2,000 rows .* GB of memory\), and the limit is 1,5"):
        vt.read_visits(tmp_path / "*.parquet")


def test_tables_that_do_not_fit_in_memory_together(forbid_file_reads, monkeypatch, tmp_path):
    VISITS.to_csv(path := tmp_path / "visits.csv", index=False)
    monkeypatch.setattr(sizes, "get_total_memory", lambda: estimate_file_size(path).peak_bytes)
    with pytest.raises(vt.InputError, match=r"about 0\.2 GB of memory, and this machine has"):
        vt.read_visits(path, customers=path)


def test_too_many_named_activities(forbid_file_reads):
    with pytest.raises(vt.InputError, match=r"201 activities.*limit is 200"):
        vt.read_visits("visits.csv", activities=range(200), amounts=["spend"])


@pytest.mark.parametrize("name", ["visits.csv", "visits.csv.gz"])
def test_rows_are_estimated_from_the_start_of_a_file(tmp_path, name):
    ids = np.random.default_rng(0).integers(10**17, 10**18, 300_000)
    data = "".join(f"2024-01-01;{each}\n" for each in ids).encode()
    (tmp_path / name).write_bytes(gzip.compress(data, 1) if "gz" in name else data)
    size = estimate_file_size(tmp_path / name)
    expected = (len(ids), 2 * len(ids), len(data))
    assert (size.row_count, size.cell_count, size.text_bytes) == pytest.approx(expected, rel=0.05)


@pytest.mark.skipif(sys.platform != "linux", reason="The true figure is read from Linux.")
def test_the_machines_memory_is_its_total_or_its_containers_limit():
    files = map(Path("/sys/fs/cgroup").rglob, ("memory.max", "memory.limit_in_bytes"))
    limits = [file.read_text().strip() for file in chain(*files)]
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    expected_sizes = [total, *(int(limit) for limit in limits if limit.isdigit())]
    # DuckDB states its limit to a tenth of a GiB.
    assert get_total_memory() in [pytest.approx(size, abs=0.15e9) for size in expected_sizes]
