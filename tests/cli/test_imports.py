"""The libraries that a command imports, which dominate its time on a small log."""

import subprocess
import sys

import pytest

import visitant as vt


@pytest.mark.parametrize(
    ("command", "unused"),
    [
        ("check ads.csv", {"scipy.linalg", "numba", "matplotlib"}),
        ("attribute ads.csv", {"numba", "matplotlib.pyplot"}),
    ],
)
def test_a_command_imports_no_unused_library(tmp_path, command, unused):
    vt.simulate_ads(300, seed=0).events.to_csv(tmp_path / "ads.csv", index=False)
    code = (
        f"import sys; from visitant.cli import app; app({command.split()}, standalone_mode=False); "
        "print(*sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    loaded = set(printed.splitlines()[-1].split())
    assert "pandas" in loaded
    assert not loaded & (unused | {"jax", "xarray", "scipy.stats", "sklearn"})
