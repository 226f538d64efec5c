"""Attribution models: Engagement Mapping, its direct fit and the baseline rules."""
