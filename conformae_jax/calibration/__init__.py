"""Maps from scores to probabilities, in NumPy. `docs/probabilities.md` has the definitions.

`logistic` is the regression, `counts` has its inputs from the graph, and `maps` has the features
of each probability. `inference.calibrating` fits them to a model.
"""
