"""The `pymc` and `numpyro` engines: NUTS on the PyMC declaration."""
