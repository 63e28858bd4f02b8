"""Graphs, triples, labels and splits as host arrays, without JAX."""
