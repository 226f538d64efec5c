"""Clusters of an ad log's converters."""
