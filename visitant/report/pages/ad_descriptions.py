"""The sentences that the reports on ad logs share."""

from visitant.data.ads.log import AdLog
from visitant.emap.models.protocol import AttributionModel
from visitant.report.pages.page import describe_days


def describe_period(ads: AdLog) -> str:
    """A report's subtitle."""
    counts = ads.counts
    return (
        f"{counts.user_count:,} users, {counts.touch_count:,} touches "
        f"and {counts.conversion_count:,} conversions {describe_days(ads.start, ads.end)}."
    )


def describe_model(model: AttributionModel) -> list[str]:
    """A model's settings, as bullets."""
    return [line.strip()[0].upper() + line.strip()[1:] for line in repr(model).splitlines()[1:]]
