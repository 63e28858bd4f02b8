"""Reading and writing files, without JAX."""
