"""Generative processes for visit logs and ad logs with known parameters."""
