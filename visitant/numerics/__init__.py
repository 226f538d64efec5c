"""Numerical algorithms that do not depend on any model."""
