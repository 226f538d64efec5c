"""Settings, priors and design arrays of the visit model, and its PyMC declaration."""
