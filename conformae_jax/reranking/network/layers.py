"""Message passing over a query's subgraph, in the manner of NBFNet (Zhu et al. 2021)."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct

from conformae_jax.backend import is_accelerator
from conformae_jax.ops.index import Index
from conformae_jax.ops.lookups import gather_by_row, take
from conformae_jax.ops.products import HIGHEST
from conformae_jax.ops.sums import gather_rows
from conformae_jax.reranking.attributes.edges import NUM_DERIVED_DIRECTIONS
from conformae_jax.reranking.network.subgraphs import Subgraphs, sample_subgraphs

_GATE_SIZE = 8


class NetworkInputs(struct.PyTreeNode):
    """What the network reads of a graph.

    Attributes:
      graph: From `index_with_derived_edges`.
      profiles: `[num_entities, size]`, from `compute_profiles`.
      vectors: `[num_entities, size]` for each kind of attribute, of unit norm or zero.
    """

    graph: Index
    profiles: jax.Array
    vectors: tuple[jax.Array, ...]


class GraphNetwork(nn.Module):
    """Returns a logit for each node of each query's subgraph.

    Attributes:
      num_relations: The number of relations, apart from the derived ones.
      core_size: The number of nodes that send messages.
      width: The size of a node's state.
      depth: The number of rounds of messages.
    """

    num_relations: int
    core_size: int
    width: int
    depth: int

    @nn.compact
    def __call__(
        self, inputs: NetworkInputs, queries: jax.Array, candidates: jax.Array
    ) -> tuple[jax.Array, Subgraphs]:
        """Returns `[batch, core_size + n]` for `candidates [batch, n]`, and the subgraphs."""
        queries = queries.at[:, 1].add(NUM_DERIVED_DIRECTIONS)
        subgraphs = sample_subgraphs(inputs.graph, queries, candidates, self.core_size)
        features = _build_node_features(inputs, subgraphs)
        subgraphs, features = jax.lax.optimization_barrier((subgraphs, features))
        node_count, width = features.shape[1], self.width

        query_rows = self._embed_directions("queries", queries[:, 1], 4 * width + _GATE_SIZE, 0.3)
        start, scale, bias, readout, gates = jnp.split(
            query_rows[:, None], [width, 2 * width, 3 * width, 4 * width], axis=-1
        )
        edge_rows = self._embed_directions("edges", subgraphs.directions, width + _GATE_SIZE, 0.7)
        gates = nn.sigmoid(jnp.sum(gates * edge_rows[..., width:], axis=-1, keepdims=True))
        edge_rows = edge_rows[..., :width] * gates

        hidden = nn.relu(self._project(features) * (1 + scale) + bias)
        is_origin = (jnp.arange(node_count) == 0)[:, None]
        state = 0.1 * self._project(hidden) + is_origin * (1 + 3 * start)
        for _ in range(self.depth):
            sums = _pass_messages(state[:, : self.core_size], edge_rows, subgraphs)
            update = self._project(jnp.concatenate([state, sums], axis=-1), use_bias=False)
            # The constant keeps the weak states of distant nodes weak.
            update *= jax.lax.rsqrt(jnp.mean(update**2, axis=-1, keepdims=True) + 0.3)
            state += nn.relu(update * (1 + scale))
        hidden = nn.relu(self._project(jnp.concatenate([state, hidden], axis=-1)) + bias)
        shared_readout = self.param("readout", nn.initializers.normal(0.1), (width,))
        return jnp.sum(hidden * (readout + shared_readout), axis=-1), subgraphs

    def _project(self, rows: jax.Array, **options: Any) -> jax.Array:
        flat_rows = rows.reshape(-1, rows.shape[-1])
        layer = nn.Dense(self.width, precision=HIGHEST, **options)
        return layer(flat_rows).reshape(*rows.shape[:-1], -1)

    def _embed_directions(
        self, name: str, directions: jax.Array, size: int, scale: float
    ) -> jax.Array:
        shape = (NUM_DERIVED_DIRECTIONS + 2 * self.num_relations, size)
        table = self.param(name, nn.initializers.normal(scale), shape)
        return gather_rows(table, directions.ravel()).reshape(*directions.shape, size)


def _build_node_features(inputs: NetworkInputs, subgraphs: Subgraphs) -> jax.Array:
    columns = [
        jnp.log1p(3000 * subgraphs.masses) / 3,
        subgraphs.masses > 0,
        *jnp.moveaxis(jnp.log1p(subgraphs.answer_counts), -1, 0),
        *jnp.moveaxis(subgraphs.answer_counts > 0, -1, 0),
    ]
    for vectors in inputs.vectors:
        rows = take(vectors, subgraphs.nodes)
        columns.append(4 * jnp.sum(rows * rows[:, :1], axis=-1) - 1)
    profiles = take(inputs.profiles, subgraphs.nodes)
    return jnp.concatenate([jnp.stack(columns, axis=-1), profiles], axis=-1)


def _pass_messages(states: jax.Array, edge_rows: jax.Array, subgraphs: Subgraphs) -> jax.Array:
    """Returns each node's sum, over its incoming edges, of the sender's state times the edge's."""
    batch_size, node_count = subgraphs.nodes.shape
    if is_accelerator():  # Its scatters add in any order, and products with indicators do not.
        senders = jax.nn.one_hot(subgraphs.senders, states.shape[1])
        receivers = jax.nn.one_hot(subgraphs.receivers, node_count)
        messages = jnp.matmul(senders, states, precision=HIGHEST) * edge_rows
        return jnp.matmul(receivers.mT, messages, precision=HIGHEST)
    messages = gather_by_row(states, subgraphs.senders) * edge_rows
    targets = jnp.arange(batch_size)[:, None] * (node_count + 1) + subgraphs.receivers
    sums = jnp.zeros((batch_size * (node_count + 1), states.shape[-1]))
    sums = sums.at[targets].add(messages, mode="promise_in_bounds", wrap_negative_indices=False)
    return sums.reshape(batch_size, node_count + 1, -1)[:, :-1]
