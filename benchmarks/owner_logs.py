"""Logs with a known owner for every visit, and ways to mask ids and lay marketing over them.

Each log is a table of line items with `visit`, `customer` and `time`, and optionally `activity`,
`item` and `store`. Settings are chosen on `TUNING_LOGS`, and figures reported on `REPORT_LOGS`.
"""

from collections.abc import Callable
from functools import cache

import duckdb
import numpy as np
import pandas as pd

from tests.support.bursty_shop import simulate_bursty_shop
from tests.support.real_data import ONLINE_RETAIL
from visitant.studies import real_logs

BASE_COLUMNS = ["visit", "customer", "time"]


@cache
def load_journey() -> pd.DataFrame:
    """Complete Journey by category, with the store and the product."""
    lines = real_logs.load_complete_journey().visits
    names = {"basket_id": "visit", "household_id": "customer", "transaction_timestamp": "time"}
    names |= {"product_category": "activity", "store_id": "store", "product_id": "item"}
    lines = lines.rename(columns=names)[list(names.values())]
    local = lines["time"].dt.tz_localize("UTC").dt.tz_convert("America/New_York")
    return lines.assign(time=local.dt.tz_localize(None))


@cache
def load_retail() -> pd.DataFrame:
    """Online Retail's real sales to identified customers."""
    query = (
        "SELECT InvoiceNo AS visit, CustomerID::BIGINT AS customer, StockCode AS activity, "
        "min(InvoiceDate) OVER (PARTITION BY InvoiceNo) AS time FROM read_parquet(?) "
        f"WHERE CustomerID IS NOT NULL AND {real_logs.REAL_SALES} ORDER BY ALL"
    )
    return duckdb.execute(query, [str(ONLINE_RETAIL)]).df()


def load_categories() -> pd.DataFrame:
    """Complete Journey without its products."""
    return load_journey().drop(columns="item").drop_duplicates(["visit", "activity"])


def sample_customers(lines: pd.DataFrame, customer_count: int, seed: int) -> pd.DataFrame:
    """All lines of `count` random customers."""
    chosen = np.random.default_rng(seed).permutation(np.unique(lines["customer"]))[:customer_count]
    return lines[lines["customer"].isin(chosen)]


def thin_visits(lines: pd.DataFrame, single_share: float, seed: int) -> pd.DataFrame:
    """Drop random visits until `single_share` of the customers are seen once."""
    visits = lines.drop_duplicates("visit").sample(frac=1, random_state=seed)
    visit_count = len(visits)
    while (visits["customer"].head(visit_count).value_counts() == 1).mean() < single_share:
        visit_count = int(0.98 * visit_count)
    return lines[lines["visit"].isin(visits["visit"].head(visit_count))]


def drop_times(lines: pd.DataFrame) -> pd.DataFrame:
    """The lines with dates only."""
    return lines.assign(time=lines["time"].dt.floor("D"))


def drop_activities(lines: pd.DataFrame) -> pd.DataFrame:
    """One row a visit, with its customer and time."""
    return lines.drop_duplicates("visit")[BASE_COLUMNS]


def select_middle_categories(lines: pd.DataFrame) -> pd.DataFrame:
    """The categories ranked 31 to 60, without the store."""
    kept = lines["activity"].value_counts().index[30:60]
    return lines.loc[lines["activity"].isin(kept), [*BASE_COLUMNS, "activity"]]


type Logs = dict[str, Callable[[], pd.DataFrame]]

TUNING_LOGS: Logs = {
    "journey-300": lambda: sample_customers(load_categories(), 300, 1),
    "retail-1000": lambda: sample_customers(load_retail(), 1000, 1),
    "retail-dates": lambda: drop_times(sample_customers(load_retail(), 2000, 2)),
    "journey-bare-dates": lambda: drop_times(
        drop_activities(sample_customers(load_categories(), 300, 2))
    ),
    "journey-60%-once": lambda: thin_visits(load_categories(), 0.6, 1),
    "retail-90%-once": lambda: thin_visits(load_retail(), 0.9, 1),
    "bursty-kiosk": lambda: simulate_bursty_shop(1300, seed=1),
}
REPORT_LOGS: Logs = {
    "journey": load_categories,
    "retail": load_retail,
    "retail-300": lambda: sample_customers(load_retail(), 300, 3),
    "journey-dates": lambda: drop_times(sample_customers(load_categories(), 400, 3)),
    "retail-bare": lambda: drop_activities(sample_customers(load_retail(), 2000, 4)),
    "journey-middle": lambda: select_middle_categories(sample_customers(load_categories(), 500, 4)),
    "retail-60%-once": lambda: thin_visits(load_retail(), 0.6, 2),
    "journey-90%-once": lambda: thin_visits(load_categories(), 0.9, 2),
    "bursty-shop": lambda: simulate_bursty_shop(
        2000, log_rate_sd=1.0, items=200, items_per_visit=3, burst_share=0.15, seed=2
    ),
}
LOGS = TUNING_LOGS | REPORT_LOGS | {"journey-products": load_journey}


def mask_lines(lines: pd.DataFrame, masked_visits: pd.Series) -> pd.DataFrame:
    """The lines without the ids of `masked_visits`."""
    customer = lines["customer"].astype("str").mask(lines["visit"].isin(masked_visits))
    return lines.assign(customer=customer)


def overlay_emails(
    lines: pd.DataFrame,
    lift: float,
    anonymous_shares: tuple[float, float],
    mailed: tuple[float, float],
    seed: int,
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Masked lines and weekly e-mails that multiply visits by `lift`.

    Each week mails a random share of the customers, in the `mailed` range. Unmailed visits
    are thinned by `lift`, and `anonymous_shares` are the masking rates without and with an e-mail.
    """
    rng, visits = np.random.default_rng(seed), lines.drop_duplicates("visit")
    codes, names = pd.factorize(visits["customer"], sort=True)
    start = visits["time"].min().floor("D")
    week = ((visits["time"] - start).dt.days // 7).to_numpy()
    is_sent = rng.random((len(names), week.max() + 1)) < rng.uniform(*mailed, week.max() + 1)
    is_exposed = is_sent[codes, week]
    is_kept = is_exposed | (rng.random(len(visits)) < 1 / lift)
    is_masked = rng.random(len(visits)) < np.take(anonymous_shares, is_exposed)
    recipient, sent = np.nonzero(is_sent)
    sends = {"customer": names[recipient], "time": start + pd.to_timedelta(7 * sent, "D")}
    kept = lines[lines["visit"].isin(visits["visit"][is_kept])]
    return mask_lines(kept, visits["visit"][is_masked]), pd.DataFrame(sends).assign(action="email")
