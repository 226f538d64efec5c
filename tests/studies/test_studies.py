"""The dissertations' designs at their quick size, with `em` in place of the sampler."""

import numpy as np
import pandas as pd
import pytest

import visitant as vt
from visitant.cli.commands.study import build_study_files
from visitant.studies.catalog import find_study
from visitant.studies.novak import design, real_logs
from visitant.studies.novak.published import get_published_estimates
from visitant.studies.plan import Options
from visitant.studies.result import CPU, StudyResult

QUICK_EM = {"quick": True, "engine": "em", "replications": 1}


def get_cells(name, **options):
    return {cell.name: cell for cell in find_study(name).build_cells(Options(**options))}


def test_tables_share_their_fits_and_baselines_differ_only_in_method_and_sweeps():
    cells = get_cells("novak-recovery", sweeps=600)
    assert len(cells) == (3 * 3 + 1) * 3
    model, drop = (cells[f"taste-case3-{method}"].settings for method in ("model", "drop"))
    assert drop == model | {
        "model": model["model"] | {"anonymous": "drop"},
        "fitting": model["fitting"] | {"sweeps": 200, "warmup": 200},
    }
    steps = get_cells("novak-candidates", sweeps=600)
    assert steps["lift-case2-drop"].settings == cells["lift-case2-drop"].settings
    assert steps["lift-case2-tenth"].settings["fitting"]["candidates"] == 40
    small = get_cells("novak-candidates", customers=80)["lift-case2-tenth"].settings
    assert (small["simulation"]["customers"], small["fitting"]["candidates"]) == (80, 8)


@pytest.mark.parametrize("kind", design.KINDS)
def test_the_logs_follow_the_printed_design(kind):
    """Each tolerance is over four standard errors."""
    settings = get_cells("novak-recovery")[f"{kind}-case3-model"].settings
    shop = design.simulate_replication(1, 0, settings["logs"], settings["simulation"])
    truth, delta = shop.population, shop.parameters["logit_anonymous"]
    assert truth[[design.INTERCEPT, design.RESPONSE]].tolist() == [-0.5, 0.7]
    assert truth["log_rate"] + truth[design.LIFT] == pytest.approx(np.log(3.83), abs=0.25)
    assert shop.visits["customer"].isna().mean() == pytest.approx(0.45, abs=0.03)
    assert delta.corr(shop.parameters[design.KINDS[kind]]) == pytest.approx(0.9, abs=0.04)


def test_one_fit_fills_three_tables_of_an_unfinished_study():
    result = vt.study("novak-recovery", cells=["none-case1-model", "none-case1-drop"], **QUICK_EM)
    tables = {name: table.set_index("method") for name, table in result.tables.items()}
    assert [tables[f"table-6.{n}"].at["model", "truth"] for n in (3, 5)] == [0.7, -0.5]
    assert tables["table-6.6"]["printed"].to_dict() == {"model": 59, "drop": 20}
    weekly = tables["table-6.1b"]["estimate"]
    assert weekly["drop"] < 0.8 * weekly["model"]
    assert "| 3.86 (3.55, 4.12) |" in build_study_files(result)["tables.md"]


def test_published_intervals_that_miss_the_truth_are_flagged():
    covers = get_published_estimates("6.1")["printed_covers"].xs("model", level="method")
    assert covers.tolist() == ["yes", "yes", "no", "yes"]
    assert get_published_estimates("6.1").at[("case3", "model"), "printed_error_percent"] == -11


def build_stub_result(name, build_rows):
    """A result of two replications a cell, whose measurements are given and not fitted."""
    rows = [
        pd.DataFrame(build_rows(cell.labels), ["value", "lower", "upper", "truth", "ess"])
        .T.reindex([*build_rows(cell.labels), CPU], fill_value=np.nan)
        .fillna({"value": 1.0})
        .reset_index(names="quantity")
        .assign(cell=cell.name, replication=replication, **cell.labels)
        for replication in (1, 2)
        for cell in get_cells(name).values()
    ]
    return StudyResult(name, find_study(name), Options(), pd.concat(rows), len(rows), 0, 0)


def test_coverage_is_pooled_over_the_three_kinds():
    def build_rows(labels):
        missed = (labels["kind"], labels["case"], labels["method"]) == ("taste", "case3", "model")
        quantities = ("lift[email]", design.RESPONSE, design.INTERCEPT)
        return dict.fromkeys(quantities, (2, 1.5, 2.5, 1 if missed else 2, 20))

    result = build_stub_result("novak-recovery", build_rows)
    assert "100% in case2, 67% in case3" in result.findings[0]
    assert "least in 2 of 3 cases with a correlation, not in case3" in result.findings[-1]
    assert "In 30 of 30 cells the median parameter has an ESS below 100" in str(result)
    assert len(result.figures()["bias"].axes) == 6


def test_the_steps_are_compared_log_by_log():
    def build_rows(labels):
        mean = 0.5 if labels["method"] == "tenth" else 0.4
        hits = {f"top_{top}[lift alone]": (7, *[np.nan] * 4) for top in design.TOP_SHARES}
        return {"log_rate": (mean, mean - 1.96, mean + 1.96, 0, 200), **hits}

    result = build_stub_result("novak-candidates", build_rows)
    noise = 0.1 * np.sqrt(2 / np.pi)
    assert result.tables["table-B.2"]["ours"].tolist() == pytest.approx([1, 0.1, 0.1, noise], 1e-3)
    assert result.tables["table-B.3"]["printed_100"].tolist() == [44, 40, 55, 51]
    assert "data:image/png" in build_study_files(result)["report.html"]


def test_the_baselines_count_only_the_identified():
    result = vt.study("novak-count", cells="*high", **QUICK_EM)
    settings = get_cells("novak-count", quick=True)["count-high"].settings
    shop = design.simulate_replication(1, 0, settings["logs"], settings["simulation"])
    (row,) = result.tables["figure-6.1"].itertuples()
    assert row.truth == shop.owners.nunique()
    assert row.truth + row.baseline_bias == shop.visits["customer"].nunique()
    assert "data:image/png" in build_study_files(result)["report.html"]


def test_every_parameter_is_tabulated_with_its_truth():
    result = vt.study("novak-parameters", **QUICK_EM)
    truth = result.tables["table-B.1b"].set_index("quantity")["truth"]
    assert (len(truth), truth["activity[a01]"], truth["sd[activity[a01]]"]) == (22, -0.84, 0.7)
    assert 0.5 < result.tables["table-B.1"]["coverage"].item() <= 1
    assert list(result.figures()) == ["parameters"]


def test_masking_follows_the_case_parameters():
    """Each tolerance is over four standard errors."""
    shop = vt.simulate_visits(activities=0, anonymous_share=0, seed=0)
    log = real_logs.sample_customers(shop.read(), 300, seed=0)
    lifts = shop.parameters.loc[log.customers.index, design.LIFT]
    assert len(log.visits) == shop.owners.isin(log.customers.index).sum()
    for name, (low, high) in {"case1": (-0.25, 0.25), "case3": (0.65, 0.95)}.items():
        is_masked = real_logs.mask_by_case(log, lifts, design.CASES[name], seed=1).owners < 0
        assert is_masked.mean() == pytest.approx(0.45, abs=0.035)
        assert (
            low
            < pd.Series(is_masked).groupby(log.visits["customer"].array).mean().corr(lifts)
            < high
        )


def test_a_file_like_online_retail_is_scored_against_its_complete_fit(tmp_path):
    visits = vt.simulate_visits(50, activities=4, weeks=52, anonymous_share=0.1, seed=0).visits
    lines = visits.melt(["visit", "time", "customer"]).query("value == 1")
    pd.DataFrame(
        {
            "InvoiceNo": lines["visit"],
            "InvoiceDate": lines["time"].dt.normalize() - pd.Timedelta(weeks=678, hours=12),
            "CustomerID": lines["customer"],
            "StockCode": lines["variable"].str.replace("a", "100"),
            "Quantity": 1,
            "UnitPrice": 2.5,
        }
    ).to_parquet(path := tmp_path / "retail.parquet")
    result = vt.study("novak-retail", data=path, cells=["*complete*", "*case1-drop"], **QUICK_EM)
    rows = result.replications.set_index(["case", "quantity"])["value"]
    (rate,) = result.tables["table-7.2"].itertuples()
    assert rate.truth == rows["complete", "visits_per_week"]
    assert rate.bias_percent < -20
    tops = [set(rows[case].filter(like="top[").index) for case in ("complete", "case1")]
    assert result.tables["table-7.3"]["percent"].item() == 10 * len(tops[0] & tops[1])


def test_the_hazard_study_recovers_the_click_effect():
    result = vt.study("chandler-hazard", quick=True, replications=1)
    table = result.tables["table-4.2"].set_index(["recency", "term"])
    assert list(table.loc["last"].index) == [
        "text",
        "click",
        "previous_clicks",
        "log_size",
        "recency",
    ]
    assert abs(table.at[("last", "click"), "bias"]) < table.at[("last", "click"), "width"]  # 4 sds
    assert len(result.figures()) == 6


def test_table_2_2_equals_the_published_values():
    result = vt.study("chandler-scores", quick=True, replications=1)
    credit = result.tables["table-2.2"]
    assert credit["base weights"].round(1).tolist() == credit["printed"].tolist()
    assert len(result.figures()) == 4


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")  # Dask warns about ports and shutdown.
def test_dask_gives_the_in_process_results():
    distributed = pytest.importorskip("distributed")
    options = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}
    with distributed.Client(host="127.0.0.1", **options) as client:
        distributed_result = vt.study("chandler-scores", quick=True, scheduler=client)
    pd.testing.assert_frame_equal(
        distributed_result.tables["correlations"],
        vt.study("chandler-scores", quick=True).tables["correlations"],
    )
