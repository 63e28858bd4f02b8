"""The scorer protocol, the parameters that it reads, and scores from both."""

from collections.abc import Callable
from typing import Any, Protocol

import chex
import jax
import jax.numpy as jnp
from flax import struct

from conformae_jax.data.edges import decode_direction, encode_direction
from conformae_jax.ops.products import multiply_rows

Shared = dict[str, Any]

Multiply = Callable[[jax.Array, jax.Array], jax.Array]
"""`(left, right) -> left @ right.T`, at the precision that the caller requires."""


class Scorer(Protocol):
    """Maps gathered rows to query vectors, and scores those against candidates.

    A scorer never sees ids, so one loss, update, ranking and E-step serve them all. To write one,
    subclass this as a frozen dataclass (equal scorers share compiled programs) with a `rank`, and
    define `query`. Everything else has a default; the default score is `query @ candidate_row`.
    """

    @property
    def entity_size(self) -> int:
        """The width of an entity's row."""
        return self.rank  # type: ignore[attr-defined]

    @property
    def relation_size(self) -> int:
        """The width of a relation's row."""
        return self.entity_size

    @property
    def is_linear(self) -> bool:
        """Whether the score is `query @ candidate_row`, and linear in the relation's row.

        By default, true unless `encode_candidates` or `score_candidates` is overridden.
        """
        hooks = ("encode_candidates", "score_candidates")
        return all(getattr(type(self), hook) is getattr(Scorer, hook) for hook in hooks)

    def query(
        self, shared: Shared, entities: jax.Array, relations: jax.Array, inverse: jax.Array
    ) -> jax.Array:
        """Returns the query vectors, `[batch, entity_size]`.

        Args:
          shared: The result of `init_shared`.
          entities: `[batch, entity_size]`, the rows of the entities that the queries specify.
          relations: `[batch, relation_size]`.
          inverse: bool `[batch, 1]`. Where true, the query has the object and predicts the subject.
        """

    def encode_candidates(self, shared: Shared, rows: jax.Array) -> jax.Array:
        """Maps each of the entity rows `[n, entity_size]`, independently, to a candidate vector."""
        return rows

    def score_candidates(
        self, queries: jax.Array, candidates: jax.Array, multiply: Multiply
    ) -> jax.Array:
        """Returns `[batch, n]`, the score of each query for each candidate.

        Args:
          queries: `[batch, size]`, from `query`.
          candidates: `[n, size]`, from `encode_candidates`.
          multiply: The matrix product to use: fast in training, accurate to float32 in ranking.
        """
        return multiply(queries, candidates)

    def init_entities(self, key: jax.Array, row_count: int, scale: float) -> jax.Array:
        """Returns the initial `[row_count, entity_size]`, with standard deviation `scale`."""
        return _sample_uniform(key, (row_count, self.entity_size), scale)

    def init_relations(self, key: jax.Array, row_count: int, scale: float) -> jax.Array:
        """Returns the initial `[row_count, relation_size]`, with standard deviation `scale`."""
        return _sample_uniform(key, (row_count, self.relation_size), scale)

    def init_shared(self, key: jax.Array) -> Shared:
        """Returns the weights and statistics that all entities and relations share."""
        return {}

    def training_query(
        self,
        key: jax.Array,
        shared: Shared,
        entities: jax.Array,
        relations: jax.Array,
        inverse: jax.Array,
        mask: jax.Array,
    ) -> tuple[jax.Array, Shared]:
        """`query` as used in training; override it for dropout or batch statistics.

        `mask` is bool `[batch]`, false on rows that only pad the batch. Returns the queries, and
        the entries of `shared` to overwrite after the step.
        """
        return self.query(shared, entities, relations, inverse), {}

    def squared_factors(
        self, entities: jax.Array, relations: jax.Array, answers: jax.Array, inverse: jax.Array
    ) -> tuple[jax.Array, ...]:
        """Returns the squared moduli of the factors in each score, for the regulariser."""
        return entities**2, relations**2, answers**2


def _sample_uniform(key: jax.Array, shape: tuple[int, int], scale: float) -> jax.Array:
    limit = 3**0.5 * scale
    return jax.random.uniform(key, shape, minval=-limit, maxval=limit)


class Params(struct.PyTreeNode):
    """The weights of a link predictor.

    Attributes:
      entities: `[rows, entity_size]`: the entities, then the concepts, then any rows that pad
        the table to a multiple of the device count.
      relations: `[num_relations + 1, relation_size]`. The last row is ISA, which has no name and
        so cannot collide with a relation of the graph.
      shared: The scorer's own weights and statistics.
      num_entities: Static.
      num_concepts: Static.
    """

    entities: jax.Array
    relations: jax.Array
    shared: Shared
    num_entities: int = struct.field(pytree_node=False)
    num_concepts: int = struct.field(pytree_node=False, default=0)

    @property
    def num_relations(self) -> int:
        """The number of the graph's own relations."""
        return self.relations.shape[0] - 1

    @property
    def isa(self) -> int:
        """The id of the membership relation."""
        return self.num_relations

    @property
    def concepts(self) -> jax.Array:
        """The concepts' rows, `[num_concepts, entity_size]`."""
        return self.entities[self.num_entities : self.num_entities + self.num_concepts]


def compute_query_vectors(scorer: Scorer, params: Params, queries: jax.Array) -> jax.Array:
    """Returns `[batch, entity_size]` for queries `(entity, direction)`."""
    chex.assert_rank(queries, 2)
    return encode_queries(scorer, params, params.entities[queries[:, 0]], queries[:, 1])


def encode_queries(
    scorer: Scorer, params: Params, rows: jax.Array, directions: jax.Array
) -> jax.Array:
    """As `compute_query_vectors`, for any entity rows `[batch, entity_size]`."""
    relations, is_inverse = decode_direction(directions)
    with jax.default_matmul_precision("highest"):
        return scorer.query(params.shared, rows, params.relations[relations], is_inverse[:, None])


def score_rows(
    scorer: Scorer,
    shared: Shared,
    queries: jax.Array,
    rows: jax.Array,
    multiply: Multiply = multiply_rows,
) -> jax.Array:
    """Returns `[batch, n]`, the scores of query vectors for entity rows `[n, entity_size]`.

    The scores are accurate to float32 on every device.
    """
    with jax.default_matmul_precision("highest"):
        return scorer.score_candidates(queries, scorer.encode_candidates(shared, rows), multiply)


def score_entities(params: Params, vectors: jax.Array) -> jax.Array:
    """Returns `[batch, num_entities]`, the scores of query vectors under a linear scorer."""
    return multiply_rows(vectors, params.entities)[:, : params.num_entities]


def score_triples(scorer: Scorer, params: Params, triples: jax.Array) -> jax.Array:
    """Returns `[n]`, the embedding score of each `(subject, relation, object)` as an object."""
    chex.assert_shape(triples, (None, 3))
    subjects, relations, objects = triples.T
    directions = encode_direction(relations, False)
    vectors = encode_queries(scorer, params, params.entities[subjects], directions)

    def score_pair(vector: jax.Array, row: jax.Array) -> jax.Array:
        return score_rows(scorer, params.shared, vector[None], row[None], jnp.inner)[0, 0]

    return jax.vmap(score_pair)(vectors, params.entities[objects])


class EmbeddingScores(struct.PyTreeNode):
    """The score function of a plain link predictor, as a pytree that `jax.jit` accepts."""

    scorer: Scorer = struct.field(pytree_node=False)
    params: Params

    @property
    def num_entities(self) -> int:
        """The number of candidates."""
        return self.params.num_entities

    def __call__(self, queries: jax.Array) -> jax.Array:
        """Returns `[batch, num_entities]` for queries `(entity, direction)`."""
        vectors = compute_query_vectors(self.scorer, self.params, queries)
        scores = score_rows(self.scorer, self.params.shared, vectors, self.params.entities)
        scores = scores[:, : self.num_entities]
        # XLA could recompute the arithmetic after the product for one consumer and round it
        # differently, which would break ties in ranking.
        return scores if self.scorer.is_linear else jax.lax.optimization_barrier(scores)
