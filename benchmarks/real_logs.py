"""The visit model on two real logs; see tests/support/real_data.py for where they come from.

python -m benchmarks.real_logs journey [--products] [--engine em] [--sweeps 300]
python -m benchmarks.real_logs retail
"""

import argparse
import time
from typing import Any

import pandas as pd

import visitant as vt
from benchmarks.processes import get_peak_memory
from tests.support import real_data
from visitant.workflows.evaluation.evaluate import score_fit


def fit_journey(products: bool, options: dict[str, Any]) -> None:
    """Complete Journey with a fifth of its ids masked, by category or with products as items."""
    data = real_data.load_complete_journey(masked_share=0.2)
    log = data.read_log(
        columns=data.options["columns"] | ({"item": "product_id"} if products else {})
    )
    fit = vt.VisitModel().fit(log, seed=0, **options)
    print(fit, score_fit(fit, log, data.truth), sep="\n\n")


def fit_retail(options: dict[str, Any]) -> None:
    """Online Retail, whose anonymous invoices with the postage code DOT are another channel's."""
    data = real_data.load_online_retail()
    fit = vt.VisitModel().fit(data.read_log(), seed=0, **options)
    lines = pd.read_parquet(data.visits)
    unidentified = fit.assignments(top=1).query("kind != 'known'")
    has_postage = (
        unidentified["visit"]
        .isin(lines.loc[lines["StockCode"] == "DOT", "InvoiceNo"])
        .rename("DOT")
    )
    print(
        fit,
        unidentified.groupby([has_postage, "kind"])["probability"].agg(["mean", "size"]),
        sep="\n\n",
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", choices=["journey", "retail"])
    parser.add_argument("--products", action="store_true")
    parser.add_argument("--engine", default="gibbs")
    for name in ("chains", "warmup", "sweeps"):
        parser.add_argument(f"--{name}", type=int)
    arguments = parser.parse_args()
    options = {
        name: x for name, x in vars(arguments).items() if x and name not in ("log", "products")
    }
    if arguments.log == "journey":
        fit_journey(arguments.products, options)
    else:
        fit_retail(options)
    peak = get_peak_memory() / 1e9
    print(f"{time.process_time():.0f} CPU s, {peak:.1f} GB")
