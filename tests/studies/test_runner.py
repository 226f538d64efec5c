"""Resuming, extending and sharing a study, with a stub study that fits no model."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

import visitant as vt
from visitant.studies import runner
from visitant.studies.plan import Cell, Study, Summary, Table, build_measurements, derive_seed
from visitant.studies.summaries import (
    compute_averages,
    compute_joint_coverage,
    compute_recovery,
    select_quantity,
)
from visitant.studies.table_text import format_table


def draw_measurement(replication, seed, side):
    return build_measurements(
        {"x": np.random.default_rng(derive_seed(seed, replication, side)).random()}
    )


@pytest.fixture
def install_stub_study(monkeypatch):
    """Install a study of two cells; `hook(side, replication)` runs before each replication."""

    def patch_study(hook=None):
        def draw_with_hook(replication, seed, side):
            hook(side, replication)
            return draw_measurement(replication, seed, side)

        def build_cells(options):
            measure = draw_with_hook if hook else draw_measurement
            return [Cell({"side": s}, measure, {"seed": options.seed, "side": s}) for s in "ab"]

        def summarize_rows(rows):
            means = compute_averages(select_quantity(rows, "x"), ["side"], "x").reset_index()
            return Summary([], [Table("means", "Means", means)])

        monkeypatch.setattr(
            runner, "find_study", lambda _: Study("Stub", (), build_cells, summarize_rows, 3)
        )

    return patch_study


def list_draws(result):
    return select_quantity(result.replications, "x")["value"].tolist()


def test_a_stopped_run_is_balanced_and_resumes_to_the_same_results(install_stub_study, tmp_path):
    def raise_interrupt(side, replication):
        if replication == 3:
            raise KeyboardInterrupt

    install_stub_study(raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        vt.study("stub", tmp_path)
    stopped = vt.study("stub", tmp_path, minutes=0)
    assert stopped.tables["means"]["runs"].tolist() == [2, 2]
    assert "not finished" in str(stopped)

    calls = []
    install_stub_study(lambda *task: calls.append(task))
    resumed = vt.study("stub", tmp_path)
    assert calls == [("a", 3), ("b", 3)]
    assert not resumed.cautions
    assert list_draws(resumed) == list_draws(vt.study("stub"))
    assert len(set(list_draws(resumed))) == 6


def test_more_replications_extend_a_run_and_fewer_take_its_first(install_stub_study, tmp_path):
    install_stub_study()
    three = vt.study("stub", tmp_path)
    five, one = (vt.study("stub", tmp_path, replications=count) for count in (5, 1))
    assert (five.ran, one.ran) == (4, 0)
    assert (list_draws(five)[:6], list_draws(one)) == (list_draws(three), list_draws(three)[:2])


def test_other_settings_are_run_again_and_the_old_ones_kept(install_stub_study, tmp_path):
    install_stub_study()
    first = vt.study("stub", tmp_path)
    with pytest.raises(vt.InputError, match="6 are saved with other settings"):
        vt.study("stub", tmp_path, seed=1, minutes=0)
    second = vt.study("stub", tmp_path, seed=1)
    assert second.ran == 6
    assert not set(list_draws(first)) & set(list_draws(second))
    assert "6 saved replications have other settings" in str(second)
    assert vt.study("stub", tmp_path).ran == 0


def test_cells_can_be_selected_by_name(install_stub_study, tmp_path):
    install_stub_study()
    assert vt.study("stub", tmp_path, cells="b").tables["means"]["side"].tolist() == ["b"]
    both = vt.study("stub", tmp_path, cells=["a*"])
    assert (both.ran, both.tables["means"]["runs"].tolist()) == (3, [3, 3])
    with pytest.raises(vt.InputError, match="The cells are: a, b"):
        vt.study("stub", tmp_path, cells="c")


def test_two_runners_do_each_replication_once_and_both_see_all(install_stub_study, tmp_path):
    calls, barrier = [], threading.Barrier(2, timeout=60)

    def wait_at_barrier(side, replication):
        calls.append((side, replication))
        if replication == 1:
            barrier.wait()

    install_stub_study(wait_at_barrier)
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda _: vt.study("stub", tmp_path), range(2)))
    assert len(calls) == len(set(calls)) == sum(result.ran for result in results) == 6
    assert [len(list_draws(result)) for result in results] == [6, 6]


def test_a_corrupt_replication_is_named(install_stub_study, tmp_path):
    install_stub_study()
    vt.study("stub", tmp_path)
    path = next(tmp_path.glob("replications/a.*/0002.parquet"))
    path.write_bytes(path.read_bytes()[:50])
    with pytest.raises(vt.InputError, match=r"0002\.parquet cannot be read"):
        vt.study("stub", tmp_path)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("novak", {}, "Choose from: novak-recovery"),
        ("chandler-hazard", {"sweeps": 5}, "does not take the option sweeps"),
        ("novak-count", {"engine": "em", "sweeps": 5}, "does not take the option sweeps"),
        ("novak-count", {"chains": 0}, "chains must be an integer of at least 1"),
        ("novak-count", {"replications": 0}, "replications must be an integer from 1"),
        ("novak-retail", {}, "Give the file of Online Retail"),
        ("novak-journey", {"data": "no such directory"}, "must hold Complete Journey's"),
    ],
)
def test_bad_options_raise_input_errors(name, options, message):
    with pytest.raises(vt.InputError, match=message):
        vt.study(name, **options)


ROWS = pd.DataFrame(
    {
        "cell": "a",
        "replication": [1, 2, 3, 4],
        "value": [-1.0, -3, -2, 2],
        "lower": [-3.0, -4, -3, 0],
        "upper": [1.0, -2, -1, 4],
        "truth": -2.0,
        "ess": 50.0,
    }
)


def test_bias_coverage_and_width_equal_manual_values():
    row = compute_recovery(ROWS, ["cell"]).loc["a"]
    expected = {
        "bias": 1,
        "bias_mce": np.sqrt(14 / 3) / 2,
        "coverage": 0.75,
        "coverage_mce": np.sqrt(5 / 8 * 3 / 8 / 8),
        "width": 3,
        "width_mce": np.sqrt(4 / 3) / 2,
    }
    assert row[list(expected)].to_dict() == pytest.approx(expected)
    assert compute_recovery(ROWS, ["cell"], relative=True).loc["a", "bias_percent"] == 50
    assert (
        compute_recovery(ROWS.assign(lower=np.nan), ["cell"])
        .filter(like="cover")
        .isna()
        .all(axis=None)
    )


def test_the_parameters_of_one_fit_count_as_one_run():
    row = compute_joint_coverage(ROWS.assign(replication=[1, 1, 2, 2]), ["cell"]).loc["a"]
    assert row.tolist() == pytest.approx([2, 0.75, 0.25])


def test_figures_are_joined_with_their_errors():
    table = pd.DataFrame(
        {"x": [70.854, 0.0271, None], "x_mce": [0.19, None, None], "printed": [1.3e6, 0.61, None]}
    )
    assert format_table(table.assign(empty=np.nan)).to_dict("list") == {
        "x": ["70.9 ± 0.2", "0.027", ""],
        "printed": ["1,300,000", "0.61", ""],
    }
