"""The concept prior over an embedding model, with the features that need its embeddings."""

import jax
import jax.numpy as jnp
from flax import struct

from conformae_jax.concepts.prior.sources import GraphStatistics
from conformae_jax.data.edges import invert_direction
from conformae_jax.ops.lookups import find_answer_spans, gather_by_row, take
from conformae_jax.ops.products import HIGHEST
from conformae_jax.reranking.scores import EMBEDDING, LogLinearScores, Weights
from conformae_jax.reranking.sources import average_answer_rows, find_entity_spans, sample_answers
from conformae_jax.scorers.base import (
    EmbeddingScores,
    Params,
    Scorer,
    compute_query_vectors,
    encode_queries,
    score_entities,
)

_NUM_PEERS, _NUM_ANSWERS = 64, 32
# A matrix product covers this many rows of the table in the time that it takes to gather one.
_PRODUCTS_PER_GATHER = 64


class PriorScores(LogLinearScores, struct.PyTreeNode):
    """The score function of a link predictor with the concept prior, as a pytree.

    A probe is a vector whose dot product with a candidate's row is a feature. The weighted sum of
    a query's probes is one vector, so they all take one matrix product. If `scorer.is_linear`, the
    embedding score is a probe too.
    """

    scorer: Scorer = struct.field(pytree_node=False)
    params: Params
    tables: GraphStatistics
    weights: Weights

    @property
    def base(self) -> EmbeddingScores:
        """The score function without the prior."""
        return EmbeddingScores(self.scorer, self.params)

    @property
    def num_relations(self) -> int:
        """The number of relations."""
        return self.params.num_relations

    def score_model_features(self, queries: jax.Array, weights: Weights) -> jax.Array:
        """Returns `[batch, num_entities]`, the weighted sum of `gather_model_features`."""
        probes = self._build_probes(queries)
        if not probes:
            return super().score_model_features(queries, weights)
        vectors = sum(jnp.sum(weights[name][:, :, None] * x, axis=1) for name, x in probes.items())
        # Fused with adjacent operations, XLA's CPU product is several times slower.
        barrier = jax.lax.optimization_barrier
        scores = barrier(score_entities(self.params, barrier(vectors)))
        if EMBEDDING in probes:
            return scores
        return scores + super().score_model_features(queries, weights)

    def gather_model_features(
        self, queries: jax.Array, candidates: jax.Array
    ) -> dict[str, jax.Array]:
        """Returns, by source, `[batch, n, num_features]`: the embedding score and the probes'."""
        rows = take(self.params.entities, candidates)
        features = {
            name: jnp.einsum("bnd,bpd->bnp", rows, probes, precision=HIGHEST)
            for name, probes in self._build_probes(queries).items()
        }
        if EMBEDDING in features:
            return features
        return super().gather_model_features(queries, candidates) | features

    def gather_shortlist_features(
        self, queries: jax.Array, candidates: jax.Array
    ) -> list[jax.Array]:
        """Returns the cosines to precedents: the nearest facts that share an end with the link."""
        if "neighbours" not in self.tables.parts:
            return []
        graph, table = self.tables.graph, self.params.entities
        query_rows, candidate_rows = (
            _gather_unit_rows(table, x) for x in (queries[:, 0], candidates)
        )
        directions = jnp.repeat(invert_direction(queries[:, 1]), candidates.shape[1])
        spans = find_answer_spans(graph, jnp.stack([candidates.ravel(), directions], axis=1))
        peers, has_peer = sample_answers(graph, *spans, size=_NUM_PEERS)
        peer_cosines = self._gather_cosines(query_rows, peers.reshape(len(queries), -1))
        answers, has_answer = sample_answers(
            graph, *find_answer_spans(graph, queries), size=_NUM_ANSWERS
        )
        rows = candidate_rows, _gather_unit_rows(table, answers)
        answer_cosines = jnp.einsum("bnd,bad->bna", *rows, precision=HIGHEST)
        shape = (*candidates.shape, -1)
        return [
            _summarize_cosines(peer_cosines.reshape(shape), has_peer.reshape(shape)),
            _summarize_cosines(answer_cosines, has_answer[:, None]),
            jnp.sum(candidate_rows * query_rows[:, None], axis=-1, keepdims=True),
        ]

    def _gather_cosines(self, unit_rows: jax.Array, entities: jax.Array) -> jax.Array:
        """Returns `[batch, n]`, the cosines of `unit_rows [batch, size]` to their `entities`."""
        table, barrier = self.params.entities, jax.lax.optimization_barrier
        if self.num_entities > _PRODUCTS_PER_GATHER * entities.shape[1]:
            return jnp.sum(_gather_unit_rows(table, entities) * unit_rows[:, None], axis=-1)
        products = barrier(score_entities(self.params, barrier(unit_rows)))
        return gather_by_row(products, entities) / take(_compute_norms(table), entities)

    def _build_probes(self, queries: jax.Array) -> dict[str, jax.Array]:
        """Returns, by source, `[batch, num_probes, entity_size]`."""
        scorer, params, graph = self.scorer, self.params, self.tables.graph
        probes = {}
        if scorer.is_linear:
            probes[EMBEDDING] = compute_query_vectors(scorer, params, queries)[:, None]
        if "neighbours" not in self.tables.parts:
            return probes
        rows, directions = take(params.entities, queries[:, 0]), queries[:, 1]
        answers = average_answer_rows(params.entities, graph, *find_answer_spans(graph, queries))
        neighbors = average_answer_rows(params.entities, graph, *find_entity_spans(graph, queries))
        vectors = [rows, answers, neighbors]
        if scorer.is_linear:
            # The score of the same triple in the inverse direction, as a function of the candidate.
            inverse = invert_direction(directions)
            _, transpose = jax.vjp(lambda x: encode_queries(scorer, params, x, inverse), rows)
            neighbor_queries = encode_queries(scorer, params, neighbors, directions)
            vectors = [*transpose(rows), *vectors, neighbor_queries]
        return {**probes, "neighbours/vectors": jnp.stack(vectors, axis=1)}


def _compute_norms(rows: jax.Array) -> jax.Array:
    return jnp.sqrt(jnp.sum(rows**2, axis=-1) + 1e-9)


def _gather_unit_rows(table: jax.Array, entities: jax.Array) -> jax.Array:
    rows = take(table, entities)
    return rows / _compute_norms(rows)[..., None]


def _summarize_cosines(cosines: jax.Array, is_used: jax.Array) -> jax.Array:
    """Replaces the last axis with its maximum, its mean and a soft count of high values."""
    columns = [
        jnp.where(is_used, cosines, 0).max(axis=-1),
        jnp.sum(cosines * is_used, axis=-1) / jnp.maximum(is_used.sum(axis=-1), 1),
        jnp.log1p(jnp.sum(jnp.exp(10 * cosines) * is_used, axis=-1)),
    ]
    return jnp.stack(columns, axis=-1)
