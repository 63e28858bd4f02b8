"""Log-linear scores: a weighted sum of a model's score and of features of the training triples."""

from typing import TYPE_CHECKING, Any, Self

import jax
import jax.numpy as jnp
from flax import struct

from conformae_jax.evaluation.ranking import Scores
from conformae_jax.ops.products import HIGHEST
from conformae_jax.ops.sums import gather_rows
from conformae_jax.reranking.evidence import Evidence
from conformae_jax.reranking.sources import (
    CONTEXT_SIZE,
    EdgeStatistics,
    compute_query_context,
    gather_evidence,
)

EMBEDDING = "embedding/query"
"""The source whose one feature is the model's own score."""

Weights = dict[str, jax.Array]
"""By source, `[CONTEXT_SIZE + 2 * num_relations, num_features]`. A query's weights are its
context times the first rows, plus the row of its direction."""


class LogLinearScores:
    """The methods of a pytree that has `base`, `num_relations`, `tables` and `weights`.

    A subclass that derives more features from the model than its score overrides both
    `score_model_features` and `gather_model_features`.
    """

    tables: EdgeStatistics
    weights: Weights

    if TYPE_CHECKING:  # A subclass defines each as a field or as a property.

        @property
        def base(self) -> Scores:
            """The score function that is reranked."""

        @property
        def num_relations(self) -> int:
            """The number of relations."""

        def replace(self, **changes: Any) -> Self:
            """Returns a copy with `changes`."""

    @property
    def num_entities(self) -> int:
        """The number of candidates."""
        return self.base.num_entities

    def __call__(
        self, queries: jax.Array, evidence: dict[str, Evidence] | None = None
    ) -> jax.Array:
        """Returns `[batch, num_entities]`, from the queries' `gather_evidence` if it is given."""
        queries = jnp.asarray(queries)
        weights = self.compute_weights(queries)
        scores = self.score_model_features(queries, weights)
        for name, source in (evidence or gather_evidence(self.tables, queries)).items():
            scores = source.add_scores(scores, weights[name])
        return scores

    def score_model_features(self, queries: jax.Array, weights: Weights) -> jax.Array:
        """Returns `[batch, num_entities]`, the weighted sum of `gather_model_features`."""
        return weights[EMBEDDING] * jax.lax.optimization_barrier(self.base(queries))

    def gather_model_features(
        self, queries: jax.Array, candidates: jax.Array
    ) -> dict[str, jax.Array]:
        """Returns the entries of `gather_features` that depend on the model."""
        scores = jax.lax.optimization_barrier(self.base(queries))
        return {EMBEDDING: jnp.take_along_axis(scores, candidates, axis=1)[..., None]}

    def gather_shortlist_features(
        self, queries: jax.Array, candidates: jax.Array
    ) -> list[jax.Array]:
        """Returns features `[batch, n, k]` that only the second stage can afford."""
        return []

    def compute_weights(self, queries: jax.Array) -> Weights:
        """Returns, by source, the weights `[batch, num_features]` of each query."""
        context = compute_query_context(self.tables, queries)
        return jax.tree.map(
            lambda table: compute_query_weights(table, context, queries[:, 1]), self.weights
        )

    def gather_features(
        self, queries: jax.Array, candidates: jax.Array, evidence: dict[str, Evidence] | None = None
    ) -> dict[str, jax.Array]:
        """Returns, by source, `[batch, n, num_features]` for int `candidates [batch, n]`.

        A score is the sum of its features times its query's weights.
        """
        features = self.gather_model_features(queries, candidates)
        for name, source in (evidence or gather_evidence(self.tables, queries)).items():
            features[name] = source.gather_features(candidates)
        return features

    def contributions(self, edges: jax.Array) -> dict[str, jax.Array]:
        """Returns, by part, `[batch]` terms that sum to the score of each edge's answer."""
        weights = self.compute_weights(edges[:, :2])
        parts: dict[str, jax.Array] = {}
        for name, features in self.gather_features(edges[:, :2], edges[:, 2:]).items():
            part = name.split("/")[0]
            parts[part] = parts.get(part, 0) + jnp.sum(features[:, 0] * weights[name], axis=-1)
        return parts

    def get_weight_shapes(self) -> dict[str, tuple[int, int]]:
        """Returns the shape that each source's weights must have."""
        queries = jax.ShapeDtypeStruct((1, 2), jnp.int32)
        features = jax.eval_shape(LogLinearScores.gather_features, self, queries, queries)
        row_count = CONTEXT_SIZE + 2 * self.num_relations
        return {name: (row_count, x.shape[-1]) for name, x in features.items()}


class WrappedScores(LogLinearScores, struct.PyTreeNode):
    """Log-linear scores over any score function, whose embeddings are not accessible."""

    base: Scores
    num_relations: int = struct.field(pytree_node=False)
    tables: EdgeStatistics
    weights: Weights


def compute_query_weights(
    weights: jax.Array, context: jax.Array, directions: jax.Array
) -> jax.Array:
    """Returns `[batch, num_features]` from one source's `Weights`."""
    shared = jnp.matmul(context, weights[:CONTEXT_SIZE], precision=HIGHEST)
    return shared + gather_rows(weights, CONTEXT_SIZE + directions)
