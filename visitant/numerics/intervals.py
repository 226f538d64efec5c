"""The quantiles of every reported interval."""

from scipy import special

INTERVAL = (0.025, 0.975)
Z_95 = float(special.ndtri(INTERVAL[1]))
