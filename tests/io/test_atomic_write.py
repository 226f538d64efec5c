"""SIGINT, a kill or a full disk during a write leaves the previous files intact."""

import errno
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from visitant.cli.output import MANIFEST_NAME, write_outputs
from visitant.errors import InputError
from visitant.io.atomic_write import write_file

PREVIOUS_FILES = {"a.csv": "previous", "fit.nc": "previous", "report.html": "previous"}
WRITES = {
    "directory": (
        "from visitant.cli.output import write_outputs",
        "write_outputs(Path(), {'a.csv': 'later', 'b.csv': 'new', 'report.html': 'x' * 10**6})",
    ),
    "fit": (
        f"fit = visitant.load({str(Path(__file__).parents[1] / 'posterior/format1.nc')!r})",
        "fit.save('fit.nc', overwrite=True)",
    ),
}
WRITE_CASES = ["directory", pytest.param("fit", marks=pytest.mark.slow)]
# A write beyond this size fails, as on a full disk, and raises SIGXFSZ.
LIMIT_FILE_SIZE = "resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))"
FAULTS = {
    "ctrl-c": "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
    "os.fsync = lambda file: signal.raise_signal(signal.SIGINT)",
    "kill": f"{LIMIT_FILE_SIZE}\nsignal.signal(signal.SIGXFSZ, signal.SIG_DFL)",
    "full disk": LIMIT_FILE_SIZE,
}


@pytest.fixture
def output_directory(tmp_path):
    write_outputs(tmp_path, PREVIOUS_FILES)
    return tmp_path


def read_directory(output_directory):
    paths = (path for path in output_directory.iterdir() if path.name != MANIFEST_NAME)
    return {path.name: path.is_file() and path.read_text() for path in paths}


def write_with_fault(fault, write, output_directory):
    prepare, run = WRITES[write]
    imports = "import os, resource, signal, visitant\nfrom pathlib import Path"
    no_core = "resource.setrlimit(resource.RLIMIT_CORE, (0, 0))"
    code = "\n".join([imports, no_core, prepare, FAULTS[fault], run])
    return subprocess.run(
        [sys.executable, "-Bc", code], cwd=output_directory, capture_output=True, text=True
    )


@pytest.mark.parametrize("write", WRITE_CASES)
def test_sigint_keeps_the_previous_files(output_directory, write):
    assert write_with_fault("ctrl-c", write, output_directory).returncode == -signal.SIGINT
    assert read_directory(output_directory) == PREVIOUS_FILES


@pytest.mark.parametrize("write", WRITE_CASES)
def test_a_kill_leaves_a_staging_directory_that_a_later_write_removes(output_directory, write):
    assert write_with_fault("kill", write, output_directory).returncode == -signal.SIGXFSZ
    (staging_directory,) = output_directory.glob(".*/")
    assert read_directory(output_directory) == PREVIOUS_FILES | {staging_directory.name: False}
    write_outputs(output_directory, PREVIOUS_FILES)
    assert staging_directory.exists(), "its process may still be running"
    os.utime(staging_directory, (0, 0))
    write_outputs(output_directory, PREVIOUS_FILES)
    assert read_directory(output_directory) == PREVIOUS_FILES


@pytest.mark.parametrize("write", WRITES)
def test_a_full_disk_keeps_the_previous_files(output_directory, write):
    error = write_with_fault("full disk", write, output_directory).stderr.splitlines()[-1]
    assert error.endswith("InputError: Cannot write to .: File too large.")
    assert read_directory(output_directory) == PREVIOUS_FILES


@pytest.mark.parametrize("error", [KeyboardInterrupt(), PermissionError(errno.EACCES, "In use")])
def test_a_failed_move_rolls_back_the_earlier_moves(output_directory, monkeypatch, error):
    replace = Path.replace

    def replace_except_report(source, target):
        if target.name == "report.html":
            raise error
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", replace_except_report)
    with pytest.raises(InputError if isinstance(error, OSError) else KeyboardInterrupt):
        write_outputs(output_directory, dict.fromkeys([*PREVIOUS_FILES, "b.csv"], "later"))
    assert read_directory(output_directory) == PREVIOUS_FILES
    monkeypatch.undo()
    write_outputs(output_directory, {"a.csv": "later"})
    assert read_directory(output_directory) == PREVIOUS_FILES | {"a.csv": "later"}


def test_the_error_names_the_conflicting_path(output_directory):
    (output_directory / "z.csv").mkdir()
    with pytest.raises(InputError, match=r"would replace your file .*z\.csv"):
        write_outputs(output_directory, {"a.csv": "later", "z.csv": "later"})
    with pytest.raises(InputError, match=r"Cannot write to .*z\.csv: Is a directory"):
        write_file(output_directory / "z.csv", b"later", overwrite=True)
    assert read_directory(output_directory) == PREVIOUS_FILES | {"z.csv": False}
