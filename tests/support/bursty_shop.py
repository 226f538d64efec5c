"""A shop that violates the visit model, with bursts, drifting preferences, entry and dropout."""

import numpy as np
import pandas as pd

DAYS = 365


def simulate_bursty_shop(
    customer_count, *, log_rate_sd=1.5, items=30, items_per_visit=1, burst_share=0.3, seed=0
):
    """Line items with `visit`, `customer`, `time` and `activity`; every visit has its owner."""
    rng = np.random.default_rng(seed)
    burst_counts = 1 + rng.poisson(
        np.exp(rng.normal(-1.2 + (1.5 - log_rate_sd) * 3, log_rate_sd, customer_count))
    )
    entry, lifetime = rng.uniform(-60, DAYS, customer_count), rng.exponential(120, customer_count)
    first, last = entry.clip(0), (entry.clip(0) + lifetime).clip(max=DAYS)
    owner = np.repeat(np.arange(customer_count), burst_counts)
    hour = rng.normal(rng.uniform(8, 20, customer_count)[owner], 2.5).clip(0, 23.5)
    day = np.floor(rng.uniform(first[owner], last[owner])) + hour / 24

    # The visits of a burst are a few minutes apart.
    burst_sizes = rng.geometric(1 - burst_share, len(owner))
    owner, day = owner.repeat(burst_sizes), day.repeat(burst_sizes)
    day = day + rng.exponential(1.5 / 1440, len(day))

    # Each customer's preferred items are replaced one at a time, every 45 days.
    popularity = 1 / (np.arange(items) + 3)
    popularity /= popularity.sum()
    preferred_items = rng.choice(
        items, (customer_count, DAYS // 45 + 2 * items_per_visit + 1), p=popularity
    )
    shape = (len(owner), items_per_visit)
    column = (day // 45).astype(int)[:, None] + rng.integers(2 * items_per_visit, size=shape)
    purchased_items = np.where(
        rng.random(shape) < 0.6,
        preferred_items[owner[:, None], column],
        rng.choice(items, shape, p=popularity),
    )
    visit = np.arange(len(owner)).repeat(items_per_visit)
    time = pd.Timestamp("2024-01-01") + pd.to_timedelta(day[visit], "D").floor("min")
    columns = {"visit": visit, "customer": owner[visit] + 1, "time": time}
    return pd.DataFrame(
        columns | {"activity": [f"item {index}" for index in purchased_items.ravel()]}
    )
