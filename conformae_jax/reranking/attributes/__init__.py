"""Evidence from the entities' texts and numeric features.

`vectors` turns them into unit vectors, and `mentions` finds names in texts. `edges` derives edges
from both, which paths and the graph network follow like facts. `matcher` learns to match the
vectors of a query and of its answer, and `statistics` holds all that for the prior.
"""
