"""The conversion-rate likelihood behind the direct fit, and its maximization."""
