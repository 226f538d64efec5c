"""The `gibbs` engine: compiled JAX sweeps over several chains."""
