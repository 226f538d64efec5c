"""A weighted sample of a large log's users, for checks that refit a model many times."""

from dataclasses import replace
from functools import partial

import numpy as np

from visitant.data.ads.log import AdLog, concatenate_logs, filter_users

SAMPLE_TOUCHES = 2_000_000
_SEED = (0, 1)  # Independent of the streams of scalar seeds, which assign users to folds.


def sample_users(ads: AdLog) -> AdLog:
    """Return the log in memory, or about `SAMPLE_TOUCHES` touches, half from converting users."""
    touch_count, converting_count = ads.counts.touch_count, ads.counts.converting_touch_count
    if touch_count <= SAMPLE_TOUCHES:
        return ads.load_in_memory()
    rate = min(1, max(SAMPLE_TOUCHES / 2 / max(converting_count, 1), SAMPLE_TOUCHES / touch_count))
    other_rate = (SAMPLE_TOUCHES - rate * converting_count) / max(touch_count - converting_count, 1)
    sample = partial(_sample_partition, converter_rate=rate, other_rate=other_rate)
    return concatenate_logs(ads.partitions.map(sample))


def describe_sample(ads: AdLog) -> list[str]:
    """Return a note for a report if `sample_users` would subsample `ads`."""
    note = "The log is large, so this uses a weighted sample of users with about"
    return [f"{note} {SAMPLE_TOUCHES:,} touches."] * (ads.counts.touch_count > SAMPLE_TOUCHES)


def _sample_partition(partition: AdLog, converter_rate: float, other_rate: float) -> AdLog:
    probability = np.where(partition.histories.has_conversion, converter_rate, other_rate)
    is_sampled = partition.histories.draw_uniforms(_SEED) < probability
    sample = filter_users(partition, is_sampled)
    return replace(
        sample,
        users=sample.users.assign(weight=sample.users["weight"] / probability[is_sampled]),
        conversions=sample.conversions.assign(weight=sample.conversions["weight"] / converter_rate),
    )
