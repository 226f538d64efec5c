"""The `check` command."""

import re

import pytest

from visitant.io.files.load import read_column_names


def test_check_reports_memory_and_takes_a_decimal_mark(run_cli, tmp_path):
    (tmp_path / "visits.csv").write_text("Title\nTime;Customer;spend\n2024-01-01;a;1,250\n")
    status, _, message = run_cli("check visits.csv --amount spend")
    assert (status, "--decimal" in message) == (2, True)
    status, printed, _ = run_cli("check visits.csv --amount spend --decimal ,")
    assert status == 0
    assert re.search(r"memory to fit: about 0\.\d GB", printed)
    assert re.search(r"tables whole: about 0\.\d GB\n  in this machine: [\d.,]+ GB", printed)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("shift", range(3))
def test_the_header_is_found_at_any_buffer_boundary(tmp_path, encoding, shift):
    text = f"Title{' ' * shift}\ntime,user\n" + "2024-01-01,ああああ😀😀\n" * 10_000
    (tmp_path / "ads.csv").write_text(text, encoding)
    assert read_column_names(tmp_path / "ads.csv", ["time"]) == ["time", "user"]
