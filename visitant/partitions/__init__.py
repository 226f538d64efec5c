"""A table as partitions of whole users: in memory, on disk or on a Dask cluster."""
