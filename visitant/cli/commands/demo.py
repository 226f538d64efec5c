"""The demo: the whole pipeline on simulated data, compared with the ground truth."""

from pathlib import Path
from typing import TYPE_CHECKING

import visitant as vt
from visitant.cli.commands import ads, visits
from visitant.cli.options import OutputDirectory, Seed
from visitant.cli.output import validate_outputs, validate_simulation_outputs, write_outputs
from visitant.cli.process import enable_compilation_cache

if TYPE_CHECKING:
    from visitant.simulation.shop import SimulatedShop

CUSTOMER_COUNT, MAX_SWEEPS = 200, 3500
PARAMETERS = ["log_rate", "log_lift[email]", "logit_anonymous"]
PARAMETERS += ["sd[log_rate]", "sd[log_lift[email]]"]
DRAW_COUNT = 8


def run_demo(output_directory: OutputDirectory = Path("visitant-demo"), seed: Seed = 0) -> None:
    """Simulate a shop, fit its visits and its ads, and compare the answers with the truth."""
    enable_compilation_cache()
    simulated = vt.simulate_visits(
        CUSTOMER_COUNT,
        activities=20,
        activity_range=(0.15, 0.5),
        activity_lift=None,
        taste_sd=1.0,
        anonymous_share=0.3,
        seed=seed,
    )
    # Users who see mostly display ads tend to stay anonymous.
    shop = vt.simulate_shop(
        simulated,
        conversions_per_user=2,
        touches_per_user=20,
        search_and_display=0.2,
        channel_dependence=4,
        seed=seed,
    )
    simulated = shop.visits
    visit_files = visits.build_simulated_visit_files(simulated)
    ad_files = ads.build_simulated_ad_files(shop.ads)
    inputs = [f"input/{name}" for name in visit_files]
    validate_simulation_outputs(output_directory, [*inputs, "customers.csv", "fit.nc"])
    validate_simulation_outputs(output_directory / "input", ad_files)
    validate_outputs(output_directory, visits.FIT_FILE_NAMES)
    validate_outputs(output_directory / "input", visit_files | ad_files)
    validate_outputs(output_directory / "attribution", ads.CREDIT_FILE_NAMES)
    validate_outputs(output_directory / "survival", ads.SURVIVAL_FILE_NAMES)
    print(simulated, flush=True)
    log = simulated.read()
    fitted = vt.VisitModel(roster=True).fit(log, seed=seed, max_sweeps=MAX_SWEEPS)
    print(fitted)

    top_choices = fitted.assignments(top=1).set_index("visit")
    top_choices = top_choices[top_choices["kind"] == "known"]
    hit_rate = (top_choices["customer"] == simulated.owners[top_choices.index]).mean()
    accuracy_text = (
        f"The first choice is the true owner for {hit_rate:.0%} of anonymous visits. The model "
        f"expected {top_choices['probability'].mean():.0%}, and chance is {1 / CUSTOMER_COUNT:.1%}."
    )
    estimates = fitted.population().loc[PARAMETERS, ["mean", "lower", "upper"]]
    estimates.insert(0, "truth", simulated.population[PARAMETERS])
    print(f"\nAgainst the truth\n{accuracy_text}\n{estimates.rename_axis(None).round(2)}")
    extra = {"Against the truth": [accuracy_text, estimates.reset_index()]}
    write_outputs(output_directory / "input", visit_files)
    write_outputs(output_directory, visits.build_fit_files(fitted, log, extra=extra))
    _attribute_ads(shop, fitted, output_directory, seed)


def _attribute_ads(
    shop: "SimulatedShop", fitted: "vt.VisitFit", output_directory: Path, seed: int
) -> None:
    """Write the credit and the conversion hazard, with imputed owners of anonymous conversions."""
    log = shop.ads.read()
    identity = vt.identify(log, fitted, draws=DRAW_COUNT, seed=seed)
    credit = vt.emap.attribute(log, identity=identity, seed=seed)
    print(f"\n{shop.ads}\n{credit}")

    table = credit.by("channel")[["conversions", "lower", "upper", "drop_and_scale"]]
    complete_credit = vt.emap.attribute(shop.complete_ads.read()).by("channel")["conversions"]
    truth = shop.ads.incremental.to_frame("caused").assign(all_identified=complete_credit)
    table = truth.join(table)
    caption = (
        "The conversions that each channel truly caused, its credit had every conversion been "
        "identified, its credit here, and what dropping the anonymous ones and scaling up gives."
    )
    print(f"\nAgainst the truth\n{caption}\n{table.rename_axis(None).round(1)}")
    extra = {"Against the truth": [caption, table.reset_index()]}
    hazard = vt.survival.fit_conversions(log, identity=identity)
    write_outputs(output_directory / "input", ads.build_simulated_ad_files(shop.ads))
    write_outputs(output_directory / "attribution", ads.build_credit_files(credit, [], extra=extra))
    survival_files = ads.build_survival_files(hazard, seed=seed, forest=False)
    write_outputs(output_directory / "survival", survival_files)
