"""Owner probabilities beyond the fitted table: later visits, explanations and true owners."""
