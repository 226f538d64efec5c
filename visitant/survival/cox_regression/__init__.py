"""Cox regression and the Kaplan-Meier estimator on any frame of (start, stop] rows."""
