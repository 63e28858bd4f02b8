"""Features of each candidate that need only the training edges: counts and paths."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from conformae_jax.data.edges import invert_direction
from conformae_jax.ops.index import Index
from conformae_jax.ops.lookups import count_answers, find_answer_spans, fold_spans, take
from conformae_jax.ops.products import HIGHEST
from conformae_jax.reranking.associations import AssociationStatistics
from conformae_jax.reranking.evidence import (
    ClassFeatures,
    DenseFeatures,
    Evidence,
    expand_count_features,
)
from conformae_jax.reranking.paths import BUDGETS, Rules, follow_paths

CONTEXT_SIZE = 6
_NUM_NEIGHBORS = 16

Source = Callable[[Any, jax.Array], dict[str, Evidence]]
"""`(statistics, queries) -> evidence by name`."""


class EdgeStatistics(struct.PyTreeNode):
    """Counts from the training triples. The size of each is linear in their number.

    Attributes:
      graph: The training edges.
      relation_answers: The edges with all their query entities merged into one.
      rules: The confidences of relation paths.
      attributes: The `AttributeStatistics` of texts and numeric features, or None.
      associations: The estimates of frequent (direction, answer) pairs, or None.
      parts: Static, the feature groups in use, beside `attributes` and `associations`.
    """

    graph: Index
    relation_answers: Index
    rules: Rules
    attributes: Any
    associations: AssociationStatistics | None
    parts: tuple[str, ...] = struct.field(pytree_node=False)

    @property
    def num_entities(self) -> int:
        """The number of entities."""
        return len(self.graph.offsets) - 1

    def get_sources(self) -> dict[str, Source]:
        """Returns the function that computes each part. A subclass adds its own."""
        return {"counts": _compute_count_evidence, "paths": _compute_path_evidence}


@jax.jit
def gather_evidence(statistics: EdgeStatistics, queries: jax.Array) -> dict[str, Evidence]:
    """Returns the features of every candidate, by `"part/source"` in sorted order."""
    parts = {
        part: source(statistics, queries)
        for part, source in statistics.get_sources().items()
        if part in statistics.parts
    }
    if statistics.attributes is not None:
        parts["attributes"] = statistics.attributes.compute_evidence(statistics.graph, queries)
    if statistics.associations is not None:
        parts["associations"] = statistics.associations.compute_evidence(queries)
    return {f"{part}/{name}": x for part in parts for name, x in parts[part].items()}


def compute_query_context(statistics: EdgeStatistics, queries: jax.Array) -> jax.Array:
    """Returns `[batch, CONTEXT_SIZE]`, the query features that the weights depend on."""
    degree = find_entity_spans(statistics.graph, queries)[1]
    answer_count = find_answer_spans(statistics.graph, queries)[1]
    range_size = find_answer_spans(statistics.relation_answers, queries.at[:, 0].set(0))[1]
    columns = [
        jnp.ones(len(queries)),
        jnp.log1p(degree) / 2 - 1,
        degree == 0,
        (answer_count > 0) - 0.5,
        jnp.log1p(answer_count) / 2,
        jnp.log1p(range_size) / 3 - 2,
    ]
    return jnp.stack(columns, axis=1)


def find_entity_spans(graph: Index, queries: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the offset and the count of the edges of each query's entity."""
    start = take(graph.offsets, queries[:, 0])
    return start, take(graph.offsets, queries[:, 0] + 1) - start


def sample_answers(
    graph: Index, start: jax.Array, count: jax.Array, *, size: int
) -> tuple[jax.Array, jax.Array]:
    """Returns `[batch, size]`: evenly spaced answers of each span, and which slots are used."""
    indices = jnp.arange(size)
    edges = start[:, None] + indices * count[:, None] // jnp.clip(count, 1, size)[:, None]
    return take(graph.answers, edges), indices < count[:, None]


def average_answer_rows(
    table: jax.Array, graph: Index, start: jax.Array, count: jax.Array
) -> jax.Array:
    """Returns the mean row of a sample of the answers of each span."""
    answers, is_used = sample_answers(graph, start, count, size=_NUM_NEIGHBORS)
    weights, rows = is_used / jnp.clip(count, 1, _NUM_NEIGHBORS)[:, None], take(table, answers)
    return jnp.einsum("bn,bnd->bd", weights, rows, precision=HIGHEST)


def _compute_count_evidence(statistics: EdgeStatistics, queries: jax.Array) -> dict[str, Evidence]:
    """The candidate's frequency on each side of the query's relation, and its degree."""
    index, num_entities = statistics.relation_answers, statistics.num_entities
    merged = queries.at[:, 0].set(0)
    inverted = merged.at[:, 1].set(invert_direction(queries[:, 1]))
    # An entity in no training triple counts as one in a single triple. It is a candidate only
    # because a held-out triple contains it, which no feature may leak.
    degrees = jnp.maximum(jnp.diff(statistics.graph.offsets), 1)[None]
    is_query_entity = jnp.arange(num_entities) == queries[:, :1]
    sides = jnp.split(count_answers(index, jnp.concatenate([merged, inverted]), num_entities), 2)
    counts = (
        *expand_count_features(sides[0]),
        *expand_count_features(sides[1]),
        *expand_count_features(degrees)[1:],
    )
    return {"counts": DenseFeatures((*counts, is_query_entity))}


def _compute_path_evidence(statistics: EdgeStatistics, queries: jax.Array) -> dict[str, Evidence]:
    """The probability and confidence of the paths to the candidate, and any other edge to it."""
    graph = statistics.graph

    def mark_links(is_linked: jax.Array, rows: jax.Array, positions: jax.Array) -> jax.Array:
        is_other = take(graph.directions, positions) != take(queries[:, 1], rows)
        return is_linked.at[rows, take(graph.answers, positions)].max(is_other, mode="drop")

    is_linked = jnp.zeros((len(queries), statistics.num_entities), bool)
    is_linked = fold_spans(mark_links, is_linked, *find_entity_spans(graph, queries))
    return {
        "rules": compute_rule_evidence(graph, statistics.rules, queries),
        "linked": DenseFeatures((is_linked,)),
    }


def compute_rule_evidence(graph: Index, rules: Rules, queries: jax.Array) -> ClassFeatures:
    """Returns features of the probability and confidence of the paths to each candidate."""
    paths = follow_paths(graph, queries)
    batch_size, path_count = paths.ends.shape
    rows = jnp.arange(batch_size)[:, None]
    # The paths to one entity share a slot, the number of the last of them. Slot 0 stays empty.
    entity_slots = jnp.zeros((batch_size, len(graph.offsets) - 1), jnp.int16)
    path_numbers = jnp.arange(1, path_count + 1, dtype=jnp.int16)
    entity_slots = entity_slots.at[rows, paths.ends].max(path_numbers, mode="drop")
    slots = entity_slots.at[rows, paths.ends].get(mode="fill", fill_value=path_count + 1)

    confidence = rules.confidence(paths.rules)
    length = np.repeat(np.arange(len(BUDGETS)), BUDGETS)
    zeros = jnp.zeros((batch_size, path_count + 1, len(BUDGETS)), jnp.uint32)

    def sum_paths(values: jax.Array, limit: int) -> jax.Array:
        """Sums in fixed point, where the order has no effect. No sum exceeds `limit`."""
        unit = limit / 2**31
        units = jnp.where(values > 0, jnp.maximum(jnp.round(values / unit), 1), 0)
        return zeros.at[rows, slots, length].add(units.astype(jnp.uint32), mode="drop") * unit

    probability = sum_paths(paths.chances, 1)
    confidence_by_length = sum_paths(confidence, max(BUDGETS))
    total_confidence = confidence_by_length.sum(axis=-1, keepdims=True)
    max_confidence = jnp.zeros((batch_size, path_count + 1, 1))
    max_confidence = max_confidence.at[rows, slots, 0].max(confidence, mode="drop")
    features = [
        probability > 0,
        jnp.log1p(300 * probability),
        jnp.log1p(30 * confidence_by_length),
        jnp.log1p(30 * total_confidence),
        jnp.log1p(300 * total_confidence),
        jnp.log1p(100 * max_confidence),
        max_confidence,
    ]
    return ClassFeatures(entity_slots, jnp.concatenate(features, -1))
