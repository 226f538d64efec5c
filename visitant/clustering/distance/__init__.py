"""Frames as weighted points, and the distances between them."""
