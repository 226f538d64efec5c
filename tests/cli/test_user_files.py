"""Commands destroy neither inputs nor edited files, and leave no scratch data."""

import signal
import stat
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import visitant as vt
from tests.support.ad_tables import build_ad_table
from visitant.cli.commands import ads, visits
from visitant.cli.output import MANIFEST_NAME, validate_outputs, write_outputs
from visitant.cli.visit_options import VisitOptions

ROWS = [("a", 0, "click", "x"), ("a", 1, "conversion"), ("b", 1, "impression", "y")]
OUTPUT_NAMES = {
    "attribute": ads.CREDIT_FILE_NAMES,
    "survival": ads.SURVIVAL_FILE_NAMES,
    "cluster": ads.CLUSTER_FILE_NAMES,
    "fit": visits.FIT_FILE_NAMES,
    "evaluate": ("scores.csv", "calibration.csv", "report.html"),
}


def read_files(directory):
    return {path.name: path.read_bytes() for path in Path(directory).iterdir()}


@pytest.mark.parametrize(
    ("command", "name"), [(each, name) for each, names in OUTPUT_NAMES.items() for name in names]
)
def test_a_users_file_stops_a_command_before_it_reads(run_cli, tmp_path, command, name):
    (tmp_path / name).write_text("mine")
    status, _, message = run_cli(f"{command} absent.csv --out .")
    assert (status, f"would replace your file {name}" in message) == (2, True)
    assert read_files(tmp_path) == {name: b"mine"}


@pytest.mark.parametrize("command", ["attribute", "survival", "cluster"])
def test_a_rerun_replaces_unchanged_outputs_but_no_edited_one(run_cli, command):
    build_ad_table(*ROWS).to_csv("ads.csv", index=False)
    assert [run_cli(f"{command} ads.csv --out out")[0] for _ in range(2)] == [0, 0]
    assert set(read_files("out")) == {*OUTPUT_NAMES[command], MANIFEST_NAME}
    with Path("out", OUTPUT_NAMES[command][2]).open("ab") as file:
        file.write(b"# edited\n")
    expected = read_files("out")
    assert run_cli(f"{command} ads.csv --out out")[0] == 2
    assert read_files("out") == expected


@pytest.mark.parametrize(
    "source", ["out/channels.csv", "out/../out/channels.csv", "out/*.csv", "**/c*.csv", "link.csv"]
)
def test_an_input_is_kept_even_if_an_earlier_run_wrote_it(run_cli, source):
    write_outputs(Path("out"), {"channels.csv": build_ad_table(*ROWS)})
    Path("link.csv").symlink_to("out/channels.csv")
    expected = read_files("out")
    status, _, message = run_cli(f"attribute {source} --out out")
    assert (status, "which this command reads" in message) == (2, True)
    assert read_files("out") == expected


def test_an_input_named_by_an_option_is_kept(tmp_path):
    write_outputs(tmp_path, {"customers.csv": pd.DataFrame({"customer": ["+44 12"]})})
    for name in ("customers.csv", "customers.parquet"):
        with pytest.raises(vt.InputError, match=f"your table .*{name}"):
            validate_outputs(
                tmp_path, ["customers.csv"], VisitOptions(marketing=str(tmp_path / name))
            )


def test_a_file_edited_during_a_run_is_kept(tmp_path):
    write_outputs(tmp_path, {"emap.toml": "earlier", "report.html": "earlier"})
    validate_outputs(tmp_path, ["emap.toml", "report.html"])
    (tmp_path / "emap.toml").write_text("edited")
    expected = read_files(tmp_path)
    with pytest.raises(vt.InputError, match=r"emap\.toml"):
        write_outputs(tmp_path, {"emap.toml": "later", "report.html": "later"})
    assert read_files(tmp_path) == expected


def test_a_failed_command_leaves_no_directory(run_cli, tmp_path):
    assert run_cli("attribute absent.csv --out a/b/c")[0] == 2
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o444])
def test_a_replaced_file_keeps_its_permissions(tmp_path, mode):
    path = tmp_path / "emap.toml"
    write_outputs(tmp_path, {path.name: "earlier"})
    path.chmod(mode)
    write_outputs(tmp_path, {path.name: "later"})
    assert (path.read_text(), stat.S_IMODE(path.stat().st_mode)) == ("later", mode)
    vt.emap.preset("brand").save(path, overwrite=True)
    assert stat.S_IMODE(path.stat().st_mode) == mode


def test_a_symbolic_link_is_never_replaced(tmp_path):
    write_outputs(tmp_path, {"emap.toml": "earlier"})
    link, target = tmp_path / "emap.toml", tmp_path / "shared.toml"
    link.rename(target)
    link.symlink_to(target)
    with pytest.raises(vt.InputError, match="your file"):
        write_outputs(tmp_path, {"emap.toml": "later"})
    vt.emap.preset("brand").save(link, overwrite=True)
    assert link.is_symlink() and vt.emap.load(target).name == "brand"


def test_a_tilde_is_the_home_directory(run_cli, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(home := tmp_path / "home"))
    vt.emap.preset("brand").save("~/model")
    assert vt.emap.load("~/model").name == "brand"
    with pytest.raises(vt.InputError, match="exists already"):
        vt.emap.preset("brand").save("~/model")
    build_ad_table(*ROWS).to_csv(home / "ads.csv", index=False)
    assert run_cli("attribute ~/ads.csv --model=~/model --out=~/credit")[0] == 0
    assert (home / "credit/channels.csv").exists()
    assert [path.name for path in tmp_path.iterdir()] == ["home"]


@pytest.mark.parametrize("customer", ["+4412", "+44 12", "-Nx3_a", "@ann", "=1"])
def test_ids_that_look_like_formulas_get_an_exact_copy(tmp_path, customer):
    table = pd.DataFrame({"customer": [customer, "007", None], "probability": [0.5, -0.25, 1]})
    write_outputs(tmp_path, {"assignments.csv": table})
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "assignments.parquet"), table)
    write_outputs(tmp_path, {"assignments.csv": table[1:]})
    assert set(read_files(tmp_path)) == {"assignments.csv", MANIFEST_NAME}


def test_a_users_parquet_file_is_not_taken_for_a_copy(tmp_path):
    (tmp_path / "customers.parquet").write_text("mine")
    write_outputs(tmp_path, {"customers.csv": pd.DataFrame({"customer": ["a"]})})
    with pytest.raises(vt.InputError, match=r"your file .*customers\.parquet"):
        write_outputs(tmp_path, {"customers.csv": pd.DataFrame({"customer": ["@a"]})})
    assert (tmp_path / "customers.parquet").read_text() == "mine"


def test_control_characters_do_not_reach_the_terminal(run_cli):
    label = "\x1b]0;title\x07\x9b2J\x08\u202ex"
    table = build_ad_table(("a", 0, "click", label), ("a", 1, "conversion")).assign(
        **{label: "unused"}
    )
    table.to_parquet("ads.parquet")
    texts = [
        run_cli("check ads.parquet")[1],
        run_cli("attribute ads.parquet")[1],
        run_cli("attribute ads.parquet --by absent")[2],
        repr(vt.read_ads(table).summary()),
        repr(vt.emap.attribute(vt.read_ads(table))),
    ]
    for text in texts:
        assert r"\x1b]0;title\x07\x9b2J\x08\u202ex" in text
        assert text.replace("\n", "").isprintable()


TERMINATED_COMMAND = """
import os, signal, sys
from pathlib import Path
from visitant.cli import main

def send_termination_signal(descriptor):
    assert list(Path("scratch").iterdir()) and list(Path("out").glob(".visitant-*/*"))
    try:
        signal.raise_signal({signal_number})
    finally:
        signal.raise_signal({signal_number})

signal.signal({signal_number}, signal.SIG_DFL)
os.fsync = send_termination_signal
sys.argv[1:] = "attribute ads.csv --partitions 2 --scratch scratch --out out".split()
main()
"""


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGHUP])
def test_termination_leaves_no_scratch_data(tmp_path, signal_number):
    build_ad_table(*ROWS).to_csv(tmp_path / "ads.csv", index=False)
    (tmp_path / "scratch").mkdir()
    code = TERMINATED_COMMAND.format(signal_number=int(signal_number))
    process = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True)
    assert (process.returncode, process.stderr) == (128 + signal_number, b"")
    assert {path.name for path in tmp_path.glob("*/*")} <= {MANIFEST_NAME}
