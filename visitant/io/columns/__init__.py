"""Converting a table's columns to ids, labels, flags, numbers and times."""
