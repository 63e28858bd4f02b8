"""The subgraph of a query: the entities that a short random walk visits most, and the candidates.

Every array has a fixed size, so the cost of a query does not depend on the size of the graph.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from conformae_jax.data.edges import invert_direction
from conformae_jax.ops.index import Index
from conformae_jax.ops.lookups import gather_by_row, take
from conformae_jax.ops.selection import select_largest
from conformae_jax.reranking.paths import follow_paths, list_edges

# Entities are found by their id modulo this. Of two that collide, the less visited loses its edges.
_TABLE_SIZE = 2**15
_WALK_DECAY = 0.5
_MASS_UNIT = 2.0**-28
# The budgets, for each node of the core: the paths of each length, the edges that are examined,
# and the edges that are kept.
_PATHS_PER_NODE, _LISTED_PER_NODE, _EDGES_PER_NODE = (1, 2, 2, 2), 12, 2


class Subgraphs(NamedTuple):
    """The first `core_size` nodes are the core, from the query's entity on; candidates follow.

    Only the core sends messages, so a candidate does not affect the others.

    Attributes:
      nodes: int32 `[batch, node_count]`, entity ids; `num_entities` for an unused node.
      masses: `[batch, node_count]`, the discounted number of visits of the walk.
      candidate_nodes: int32 `[batch, candidate_count]`, which can be in the core.
      answer_counts: `[batch, node_count, 2]`, estimates of how often each node answers the query's
        direction, and how often it is queried in it.
      senders: int32 `[batch, edge_count]`.
      receivers: The same; `node_count` for an unused edge.
      directions: The same, the direction from the sender to the receiver.
    """

    nodes: jax.Array
    masses: jax.Array
    candidate_nodes: jax.Array
    answer_counts: jax.Array
    senders: jax.Array
    receivers: jax.Array
    directions: jax.Array


def sample_subgraphs(
    graph: Index, queries: jax.Array, candidates: jax.Array, core_size: int
) -> Subgraphs:
    """Returns the subgraph of each query `[batch, 2]` with its `candidates [batch, n]`."""
    sentinel = len(graph.offsets) - 1
    core, masses = _select_core(graph, queries, core_size)
    nodes = jnp.concatenate([core, candidates], axis=1)
    node_count = nodes.shape[1]
    table = _build_lookup_table(nodes, sentinel)
    first_nodes, is_found = _look_up(table, nodes, nodes)
    candidate_nodes = jnp.where(is_found, first_nodes, jnp.arange(node_count))
    nodes = jnp.where(candidate_nodes == jnp.arange(node_count), nodes, sentinel)
    masses = jnp.pad(masses, ((0, 0), (0, candidates.shape[1])))

    owners, positions, is_listed, degrees = list_edges(graph, nodes, _LISTED_PER_NODE * core_size)
    directions, sources = take(graph.directions, positions), owners % node_count
    targets, is_inside = _look_up(table, nodes, take(graph.answers, positions))
    source_degrees, target_degrees = (gather_by_row(degrees, x) for x in (sources, targets))
    # An edge is taken from its end of lower degree, whose list is the more complete.
    is_lower = (source_degrees < target_degrees) | (
        (source_degrees == target_degrees) & (sources < targets)
    )
    flows = masses / jnp.maximum(degrees, 1)
    priorities = gather_by_row(flows, sources) + gather_by_row(flows, targets)
    priorities = jnp.where(is_listed & is_inside & is_lower, priorities, 0)
    priorities, columns = select_largest(priorities, _EDGES_PER_NODE * core_size)

    def count_listed(is_counted: jax.Array) -> jax.Array:
        counts = jnp.zeros(nodes.size, jnp.int32).at[owners].add(is_listed & is_counted)
        return counts.reshape(nodes.shape)

    scales = degrees / jnp.maximum(count_listed(is_listed), 1)
    sides = (invert_direction(queries[:, 1:]), queries[:, 1:])
    answer_counts = jnp.stack([count_listed(directions == x) * scales for x in sides], axis=-1)

    sources, targets, directions = (
        gather_by_row(x, columns) for x in (sources, targets, directions)
    )
    senders = jnp.concatenate([sources, targets], axis=1)
    receivers = jnp.concatenate([targets, sources], axis=1)
    is_used = jnp.tile(priorities > 0, 2) & (senders < core_size)
    return Subgraphs(
        nodes=nodes,
        masses=masses,
        candidate_nodes=candidate_nodes[:, core_size:],
        answer_counts=answer_counts,
        senders=jnp.minimum(senders, core_size - 1),
        receivers=jnp.where(is_used, receivers, node_count),
        directions=jnp.concatenate([directions, invert_direction(directions)], axis=1),
    )


def _select_core(graph: Index, queries: jax.Array, size: int) -> tuple[jax.Array, jax.Array]:
    """Returns the query's entity and the `size - 1` most visited others, with their masses."""
    sentinel, budgets = len(graph.offsets) - 1, tuple(size * x for x in _PATHS_PER_NODE)
    paths = follow_paths(graph, queries, budgets)
    discounts = np.repeat(_WALK_DECAY ** np.arange(1, len(budgets) + 1), budgets).astype("f")
    first_paths, is_found = _look_up(_build_lookup_table(paths.ends, sentinel), *[paths.ends] * 2)
    # In fixed point, where the order of a sum has no effect.
    units = jnp.where(is_found, (paths.chances * discounts / _MASS_UNIT).astype(jnp.int32) + 1, 0)
    totals = jnp.zeros_like(units).at[jnp.arange(len(units))[:, None], first_paths].add(units)
    masses, columns = select_largest(totals * _MASS_UNIT, size - 1)
    nodes = jnp.where(masses > 0, gather_by_row(paths.ends, columns), sentinel)
    return (
        jnp.concatenate([queries[:, :1], nodes], axis=1),
        jnp.pad(masses, ((0, 0), (1, 0)), constant_values=1),
    )


def _build_lookup_table(entities: jax.Array, sentinel: int) -> jax.Array:
    """Returns a hash table from each row's entities to the first column that holds them."""
    size, columns = min(_TABLE_SIZE, sentinel), jnp.arange(entities.shape[1], dtype=jnp.int16)
    keys = jnp.where(entities < sentinel, entities % size, size)
    table = jnp.full((len(entities), size), entities.shape[1], jnp.int16)
    return table.at[jnp.arange(len(entities))[:, None], keys].min(columns, mode="drop")


def _look_up(table: jax.Array, entities: jax.Array, keys: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the column of each key in `entities`, and whether it is there."""
    columns = gather_by_row(table, keys % table.shape[1]).astype(jnp.int32)
    is_present = columns < entities.shape[1]
    columns = jnp.where(is_present, columns, 0)
    return columns, is_present & (gather_by_row(entities, columns) == keys)
