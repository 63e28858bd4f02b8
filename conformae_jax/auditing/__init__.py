"""Finds the facts that the rest of a graph does not support, in NumPy and SciPy.

A trained embedding has memorised each fact, so none is used. `neighborhoods` has the features that
leave one fact out, and `projections` those that are cross-fitted. `plausibility` uses them to
tell facts from corruptions, with the classifier in `network`. `reasons` words the evidence.
"""
