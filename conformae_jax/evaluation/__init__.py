"""Filtered ranks, top-k, significance, and the metrics of ranks and of concepts."""
