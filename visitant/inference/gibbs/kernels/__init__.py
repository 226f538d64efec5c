"""The Markov kernels of one sweep, as pure functions of a key and a state."""
