"""E-steps: functions that give each entity a concept, from the current weights."""

import functools
from collections.abc import Callable

import chex
import jax
import jax.numpy as jnp

from conformae_jax.backend import jit_reproducibly
from conformae_jax.data.edges import build_edges, encode_direction
from conformae_jax.ops.products import HIGHEST
from conformae_jax.ops.sums import add_rows, add_table_rows
from conformae_jax.ops.triples import Triples, add_over_triples
from conformae_jax.scorers.base import Params, Scorer, compute_query_vectors, score_rows

EStep = Callable[[Scorer, Params, jax.Array, jax.Array], jax.Array]
"""`(scorer, params, triples, concepts) -> concepts`; `triples` holds no memberships.

A soft E-step returns probabilities `[num_entities, num_concepts]` instead.
"""

# Both were chosen by `held_out_likelihood`. The weight is in nats an edge for a cosine of 1.
_COSINE_WEIGHT = 10.0
_PSEUDO_COUNT = 30.0
# The prior of `refine_concepts`: the weight of a concept's log size in nats an edge, and the bonus
# of the current concept in nats.
_SIZE_WEIGHT, _INERTIA = 0.5, 10.0
_MAX_ELEMENTS = 2**25
_ENTITIES_PER_CHUNK = 1024


@jit_reproducibly(static_argnums=0)
def assign_concepts(
    scorer: Scorer,
    params: Params,
    triples: jax.Array | None = None,
    concepts: jax.Array | None = None,
) -> jax.Array:
    """The paper's hard E-step: gives each entity the concept that scores highest under ISA.

    Returns:
      int32 `[num_entities]`, each in `[0, num_concepts)`.
    """
    return _map_isa_scores(jnp.argmax, scorer, params)


@jit_reproducibly(static_argnums=0)
def soft_assign_concepts(
    scorer: Scorer,
    params: Params,
    triples: jax.Array | None = None,
    concepts: jax.Array | None = None,
) -> jax.Array:
    """The soft form of `assign_concepts`: the softmax of each entity's scores under ISA.

    Returns:
      float32 `[num_entities, num_concepts]`, with rows that sum to one.
    """
    return _map_isa_scores(jax.nn.softmax, scorer, params)


@jit_reproducibly(static_argnums=0, static_argnames="max_elements")
def reassign_concepts(
    scorer: Scorer | None,
    params: Params,
    triples: Triples,
    concepts: jax.Array,
    *,
    size_weight: float = 0.0,
    inertia: float = 0.0,
    max_elements: int = _MAX_ELEMENTS,
) -> jax.Array:
    """An E-step that does not collapse: assigns each entity to the most similar concept.

    An entity's score for a concept is the sum of two terms:

    - the mean, over its edges, of the log probability that a member's edge has the same direction
      and ends in the same concept, which is a degree-corrected block model;
    - a multiple of the cosine between its row and the mean of the other members' rows. Counting
      its own row would bias it towards its current concept, so only a sole member's is counted.

    `assign_concepts` collapses because a concept's own row learns how popular the concept is, and
    so gains more members. Neither term here grows with a concept's size, and the concepts' rows
    are not read. An entity in no triple keeps its concept and is excluded from its statistics,
    and no entity is assigned to an empty concept.

    Args:
      scorer: Not used, since similar rows have similar scores under any scorer.
      params: The current weights.
      triples: int32 `[n, 3]`, without memberships.
      concepts: int `[num_entities]`, each under `params.num_concepts`; -1 for none yet.
      size_weight: Adds this multiple of the log of a concept's size to its scores.
      inertia: Adds this, over its number of edges, to each entity's score for its current concept.
      max_elements: The maximum size of an array of scores or counts. Above it, the concepts are
        processed in groups, with the same result.

    Returns:
      int32 `[num_entities]`.
    """
    concepts = concepts.astype(jnp.int32)
    if not len(triples):
        return concepts
    score_group, firsts = _build_group_scorer(
        params, triples, concepts, size_weight, inertia, max_elements
    )

    def scan_group(best: tuple, first: jax.Array) -> tuple[tuple, None]:
        scores = score_group(first)
        max_scores, width = scores.max(axis=1), scores.shape[1]
        # On a CPU, a minimum over floats vectorises and `argmax` does not.
        is_max = scores == max_scores[:, None]
        best_columns = jnp.where(is_max, jnp.arange(width, dtype=float), width).min(1)
        group_best = (max_scores, first + best_columns.astype(jnp.int32))
        is_better = max_scores > best[0]
        return jax.tree.map(functools.partial(jnp.where, is_better), group_best, best), None

    return jax.lax.scan(scan_group, (jnp.full(len(concepts), -jnp.inf), concepts), firsts)[0][1]


@jit_reproducibly(static_argnums=0)
def refine_concepts(
    scorer: Scorer | None, params: Params, triples: Triples, concepts: jax.Array
) -> jax.Array:
    """`reassign_concepts` for concepts that are already meaningful, as those of `init_roles` are.

    Its prior favours an entity's current concept and the large concepts. Without one, small
    concepts take members from large ones until the sizes are equal, which those of types are not.
    """
    return reassign_concepts(
        scorer, params, triples, concepts, size_weight=_SIZE_WEIGHT, inertia=_INERTIA
    )


@jit_reproducibly(static_argnums=0)
def soft_refine_concepts(
    scorer: Scorer | None, params: Params, triples: Triples, concepts: jax.Array
) -> jax.Array:
    """The soft form of `refine_concepts`: the softmax of each entity's scores.

    Returns:
      float32 `[num_entities, num_concepts]`. An entity in no triple has all of its probability on
      its current concept, and an empty concept has none.
    """
    current = jax.nn.one_hot(concepts, params.num_concepts)
    if not len(triples):
        return current
    score_group, firsts = _build_group_scorer(
        params, triples, concepts.astype(jnp.int32), _SIZE_WEIGHT, _INERTIA, _MAX_ELEMENTS
    )
    groups = jax.lax.map(score_group, firsts).swapaxes(0, 1)
    scores = groups.reshape(len(concepts), -1)[:, : params.num_concepts]
    return jnp.where(scores.max(axis=1, keepdims=True) > -jnp.inf, jax.nn.softmax(scores), current)


BUILT_IN_E_STEPS = (
    *(assign_concepts, soft_assign_concepts),
    *(reassign_concepts, refine_concepts, soft_refine_concepts),
)
"""These also accept the result of `shard_triples`."""


@jax.jit
def sample_concepts(key: jax.Array, probabilities: jax.Array) -> jax.Array:
    """Draws each entity's concept from its row of `probabilities`: int32 `[num_entities]`.

    Training on the draws is an unbiased estimate of the soft M-step, at the cost of the hard one.
    """
    return jax.random.categorical(key, jnp.log(probabilities)).astype(jnp.int32)


def _map_isa_scores(
    function: Callable[[jax.Array], jax.Array], scorer: Scorer, params: Params
) -> jax.Array:
    """Applies `function` to each entity's scores `[num_concepts]` under ISA."""
    direction = encode_direction(params.isa, False)

    def score_entity(entity: jax.Array) -> jax.Array:
        vectors = compute_query_vectors(scorer, params, jnp.array([[entity, direction]]))
        return function(score_rows(scorer, params.shared, vectors, params.concepts)[0])

    # Chunks bound the memory. They are equal, as XLA could interleave the collective operations of
    # a remainder with those of the loop.
    count = params.num_entities
    chunk_count = -(-count // _ENTITIES_PER_CHUNK)
    entities = jnp.arange(chunk_count * -(-count // chunk_count)).clip(max=count - 1)
    results = jax.lax.map(jax.vmap(score_entity), entities.reshape(chunk_count, -1))
    return results.reshape(-1, *results.shape[2:])[:count]


def _build_group_scorer(
    params: Params,
    triples: Triples,
    concepts: jax.Array,
    size_weight: float,
    inertia: float,
    max_elements: int,
) -> tuple[Callable[[jax.Array], jax.Array], jax.Array]:
    """Returns a function that scores a group of concepts, and each group's first concept.

    The function maps a first concept to `[num_entities, width]` in nats an edge. The scores of an
    empty concept, and those of an entity in no triple, are minus infinity.
    """
    num_entities, num_concepts = params.num_entities, params.num_concepts
    chex.assert_shape([triples, concepts], [(None, 3), (num_entities,)])  # type: ignore[list-item]
    shape = (2 * params.num_relations, num_concepts + 1)

    def count_edges(counts: list[jax.Array], rows: jax.Array) -> list[jax.Array]:
        columns = build_edges(rows).T[:2]
        return [x.at[ids].add(1, mode="drop") for x, ids in zip(counts, columns, strict=True)]

    # Counts in float32 would stop at 2**24.
    zeros = [jnp.zeros(size, jnp.int32) for size in (num_entities, shape[0])]
    degrees, totals = (x.astype(float) for x in add_over_triples(count_edges, zeros, triples))
    # One more concept represents "none", so that no index is negative.
    labels = jnp.where((concepts < 0) | (degrees == 0), num_concepts, concepts)

    def classify_edges(rows: jax.Array, labels: jax.Array) -> tuple[jax.Array, jax.Array]:
        sources, directions, answers = build_edges(rows).T
        return sources, directions * (num_concepts + 1) + labels[answers]

    def count_types(
        counts: jax.Array, rows: jax.Array, labels: jax.Array, columns: jax.Array
    ) -> jax.Array:
        sources, edge_types = classify_edges(rows, labels)
        source_columns = columns.at[sources].get(mode="fill", fill_value=width)
        return counts.at[edge_types, source_columns].add(1, mode="drop")

    def add_type_rows(
        scores: jax.Array, rows: jax.Array, labels: jax.Array, type_rows: jax.Array
    ) -> jax.Array:
        sources, edge_types = classify_edges(rows, labels)
        return add_table_rows(scores, sources, type_rows, edge_types)

    num_groups = -(-num_concepts // max(max_elements // max(num_entities, shape[0] * shape[1]), 1))
    width = -(-num_concepts // num_groups)
    sums = _sum_rows(params.entities, labels, num_groups * width)
    sizes = jnp.bincount(labels, length=num_groups * width + 1)
    has_other_members = sizes[labels] > 1
    norms = _compute_norms(params.entities)[:num_entities]
    # The block term is a sum over edges, so the cosine is multiplied by their number.
    scales = _COSINE_WEIGHT * degrees / norms

    def score_group(first: jax.Array) -> jax.Array:
        is_in_group = (labels >= first) & (labels < jnp.minimum(first + width, num_concepts))
        columns = jnp.where(is_in_group, labels - first, width)
        group = jax.lax.dynamic_slice_in_dim(sums, first, width)
        member_indices = jnp.where(has_other_members, columns, width)
        products = _compute_projections(params.entities, norms, group, member_indices)
        counts = jnp.zeros((shape[0] * shape[1], width), jnp.int32)
        counts = add_over_triples(count_types, counts, triples, labels, columns).astype(float)
        log_likelihoods = _compute_log_likelihoods(counts.reshape(*shape, width), totals)
        is_empty = ~counts.any(axis=0)
        scores = scales[:, None] * products
        scores = add_over_triples(add_type_rows, scores, triples, labels, log_likelihoods)
        priors = size_weight * jnp.log(jax.lax.dynamic_slice_in_dim(sizes, first, width).clip(1))
        scores += inertia * (columns[:, None] == jnp.arange(width))
        is_excluded = is_empty | (degrees == 0)[:, None]
        return jnp.where(is_excluded, -jnp.inf, scores / degrees.clip(1)[:, None] + priors)

    return score_group, width * jnp.arange(num_groups, dtype=jnp.int32)


def _compute_norms(rows: jax.Array) -> jax.Array:
    """Returns each row's L2 norm, with a positive lower bound for use as a divisor."""
    return jnp.maximum(jnp.linalg.norm(rows, axis=1), 1e-12)


def _sum_rows(table: jax.Array, labels: jax.Array, num_labels: int) -> jax.Array:
    """Returns the sum of each label's rows. Rows after the labelled ones are excluded."""
    # Padding the labels avoids a copy of the table, and preserves its sharding.
    labels = jnp.pad(labels, (0, len(table) - len(labels)), constant_values=num_labels)
    return add_rows(jnp.zeros((num_labels, table.shape[1]), table.dtype), labels, table)


def _compute_projections(
    table: jax.Array, norms: jax.Array, sums: jax.Array, member_indices: jax.Array
) -> jax.Array:
    """Returns `[n, len(sums)]`: the scalar projection of each of the first `n` rows on each sum.

    Args:
      table: `[rows, size]`.
      norms: `[n]`, the norms of its first rows.
      sums: `[count, size]`.
      member_indices: int `[n]`, the sum that each row is first subtracted from; `count` for none.
    """
    sum_norms = _compute_norms(sums)
    products = jnp.matmul(table, sums.T, precision=HIGHEST)[: len(member_indices)]
    columns = member_indices[:, None]
    member_products = jnp.take_along_axis(products, columns, axis=1, mode="clip")[:, 0]
    member_sum_norms = sum_norms.at[member_indices].get(mode="clip")
    squared_remainders = jnp.maximum(member_sum_norms**2 - 2 * member_products + norms**2, 1e-24)
    leave_one_out = (member_products - norms**2) * jax.lax.rsqrt(squared_remainders)
    # Rounding could break the bound where the row is nearly all of its sum.
    leave_one_out = jnp.clip(leave_one_out, -norms, norms)
    is_member = columns == jnp.arange(len(sums))
    return jnp.where(is_member, leave_one_out[:, None], products / sum_norms)


def _compute_log_likelihoods(counts: jax.Array, totals: jax.Array) -> jax.Array:
    """Returns log P(edge type | concept), up to a term that is the same for all concepts.

    By Bayes's rule that is log P(concept | type) - log P(concept). The first term backs off to
    P(concept | direction), and that to P(concept).

    Args:
      counts: `[directions, answer concepts, concepts]`, the edges of each concept's members.
      totals: `[directions]`, the edges of all entities.

    Returns:
      `[directions * answer concepts, concepts]`; zero for a concept with no edges.
    """
    by_direction = counts.sum(axis=1, keepdims=True)
    priors = by_direction.sum(axis=0) / totals.sum()
    backoff = (by_direction + _PSEUDO_COUNT * priors) / (totals[:, None, None] + _PSEUDO_COUNT)
    likelihood_ratios = jnp.where(priors > 0, (counts + _PSEUDO_COUNT * backoff) / priors, 1)
    return jnp.log(likelihood_ratios).reshape(-1, counts.shape[-1])
