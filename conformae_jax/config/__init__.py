"""The settings of a run, their defaults and the estimates of its cost. Nothing here imports JAX."""
