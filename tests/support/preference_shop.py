"""A shop whose customers prefer one store and a few items, so that features are informative."""

import numpy as np
import pandas as pd

import visitant as vt

PREFERRED_ITEM_COUNT, ITEMS_PER_VISIT, PREFERRED_STORE_SHARE, PREFERRED_ITEM_SHARE = 4, 3, 0.8, 0.6


def simulate_preference_shop(customer_count, *, stores=200, items=20_000, seed=0, **options):
    """Return the tables by name, the options of `read_visits`, and the true owners."""
    defaults = {"visits_per_customer": 3.5, "activities": 21, "anonymous_share": 0.1}
    shop = vt.simulate_visits(customer_count, seed=seed, **(defaults | options))
    visits, rng = shop.visits, np.random.default_rng([seed, 1])
    owner = shop.parameters.index.get_indexer(shop.owners)
    preferred_store = rng.integers(stores, size=customer_count)[owner]
    store = np.where(
        rng.random(len(preferred_store)) < PREFERRED_STORE_SHARE,
        preferred_store,
        rng.integers(stores, size=len(preferred_store)),
    )

    popularity = 1 / (np.arange(items) + 10)
    preferred_items, random_items = (
        rng.choice(items, size, p=popularity / popularity.sum())
        for size in ((customer_count, PREFERRED_ITEM_COUNT), (len(owner), ITEMS_PER_VISIT))
    )
    preferred_draws = preferred_items[
        owner[:, None], rng.integers(PREFERRED_ITEM_COUNT, size=random_items.shape)
    ]
    purchased_items = np.where(
        rng.random(random_items.shape) < PREFERRED_ITEM_SHARE, preferred_draws, random_items
    )

    activities = list(visits.columns[3:])
    activity_codes = np.where(visits[activities], np.arange(len(activities), dtype=np.int16), -1)
    codes = np.hstack([activity_codes, len(activities) + purchased_items], dtype=np.int32)
    names = [*activities, *(f"item {index}" for index in range(items))]
    lines = visits[["visit", "time", "customer"]].assign(store=store.astype(np.int16))
    lines = lines.take(np.nonzero(codes >= 0)[0]).reset_index(drop=True)
    lines["activity"] = pd.Categorical.from_codes(codes[codes >= 0], names)
    tables = {"visits": lines, "customers": shop.customers, "marketing": shop.marketing}
    true_owners = shop.owners[visits["customer"].isna().to_numpy()]
    return tables, {"activities": activities, "traits": ["store"]}, true_owners
