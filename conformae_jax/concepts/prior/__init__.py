"""The concept prior: a reranker with features of roles, communities and embeddings.

`sources` adds the concept features to those of `reranking`, and `scores` the embedding features.
`stages` fits the log-linear and the listwise stage, and `state` holds the result. `fitting` has the
`Reranker`, and `transfer` the prior of an added graph.
"""

from conformae_jax.concepts.prior.scores import PriorScores
from conformae_jax.concepts.prior.state import Prior

__all__ = ["Prior", "PriorScores"]
