"""Cluster validity indices, and the selection of the cluster count."""
