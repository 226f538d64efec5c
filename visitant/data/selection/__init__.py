"""Row selection for both kinds of log: filters, exclusions, duplicates and outliers."""
