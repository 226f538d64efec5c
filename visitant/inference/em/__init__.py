"""The `em` engine: a point estimate of the population by expectation-maximisation."""
