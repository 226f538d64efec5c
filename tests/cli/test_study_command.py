import subprocess
import sys

import pandas as pd
import pytest

from visitant.studies.catalog import STUDIES


def test_listing_the_studies_does_not_import_pandas():
    code = (
        "import sys; from visitant.cli import app; app(['study'], standalone_mode=False); "
        "assert 'pandas' not in sys.modules"
    )
    process = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert [line.split()[0] for line in process.stdout.splitlines()] == list(STUDIES)


def test_a_study_writes_its_tables_and_is_extended(run_cli, tmp_path):
    assert run_cli("study chandler-clusters --quick --replications 1 --out x")[0] == 0
    status, output, _ = run_cli("study chandler-clusters --quick --out x")
    assert status == 0
    assert "2 of 2 replications are finished; 1 found saved" in output
    shares = pd.read_csv("x/table-6.2.csv")
    assert shares[["single", "pam"]].sum().tolist() == pytest.approx([100, 100])
    filled = pd.read_csv("x/table-6.3.csv", index_col="k")
    kinds = filled[["display_only", "search_only", "search_and_display"]]
    assert kinds.sum(axis=1).tolist() == pytest.approx(list(range(2, 16)))
    assert (tmp_path / "x/figure-6.9.png").read_bytes().startswith(b"\x89PNG")
    assert (tmp_path / "x/report.html").read_text().count("data:image/png") == 2


def test_an_unknown_study_writes_nothing(run_cli, tmp_path):
    status, _, error = run_cli("study table-9")
    assert (status, list(tmp_path.iterdir())) == (2, [])
    assert "There is no study 'table-9'" in error
