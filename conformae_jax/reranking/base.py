"""The reranker protocol, and its result."""

from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from conformae_jax.data.edges import SIDES, build_edges
from conformae_jax.data.graph import Graph
from conformae_jax.errors import InputError
from conformae_jax.evaluation.ranking import Scores
from conformae_jax.ops.batching import map_batches, plan_batches


class RerankedScores(Scores, Protocol):
    """A score function that is a sum of named terms."""

    @property
    def num_relations(self) -> int:
        """The number of relations."""

    def contributions(self, edges: jax.Array) -> dict[str, jax.Array]:
        """Returns `[batch]` terms that sum to the score of each `(entity, direction, answer)`."""


def compute_terms(scores: Any, edges: jax.Array) -> dict[str, jax.Array]:
    """Returns the `contributions` of `RerankedScores`, or any other score as "embedding"."""
    if hasattr(scores, "contributions"):
        return scores.contributions(edges)
    return {"embedding": jnp.take_along_axis(scores(edges[:, :2]), edges[:, 2:], axis=1)[:, 0]}


class Reranking(NamedTuple):
    """A fitted reranker.

    Attributes:
      scores: The reranked score function, for `rank_triples`.
      valid_ranks: `[num_valid, 2]`, filtered ranks from weights that were fitted without that
        triple. Those of `scores` on the validation triples are optimistic.
    """

    scores: RerankedScores
    valid_ranks: np.ndarray

    def compute_contributions(
        self, triples: ArrayLike, side: str = "object"
    ) -> dict[str, np.ndarray]:
        """Returns, by feature group, `[n]` terms that sum to each triple's score for `side`.

        Only the differences between the candidates of one query affect the ranking.
        """
        ids, scores = np.asarray(triples), self.scores
        limits = [scores.num_entities, scores.num_relations, scores.num_entities]
        if side not in SIDES:
            raise InputError(f"`side={side}` is not one of {', '.join(SIDES)}.")
        is_id_table = ids.shape[1:] == (3,) and ids.size and ids.dtype.kind in "iu"
        if not is_id_table or np.any((ids < 0) | (ids >= limits)):
            raise InputError(
                f"`triples` is {ids.dtype} of shape {ids.shape}; expected one or more rows of "
                f"non-negative integer ids below {limits}."
            )
        edges = build_edges(ids).reshape(len(SIDES), -1, 3)[SIDES.index(side)]
        plan = plan_batches(len(edges), scores.num_entities)
        return map_batches(compute_terms, edges, scores, plan=plan)


class Reranker(Protocol):
    """Fits a correction of any model's scores."""

    def fit(self, scores: Scores, graph: Graph) -> Reranking:
        """Fits on `graph.valid`, with features of `graph.train`.

        Args:
          scores: From a model that was not trained on `graph.valid`. It is not modified.
          graph: Its test triples only filter the validation ranks.
        """
