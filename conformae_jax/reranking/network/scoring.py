"""A trained graph network, bound to the graph that it reads."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from conformae_jax.reranking.attributes.edges import index_with_derived_edges
from conformae_jax.reranking.network.layers import GraphNetwork, NetworkInputs
from conformae_jax.reranking.network.profiles import compute_profiles

NetworkState = dict[str, Any]
"""The stored arrays: `params`, the role `axes`, and `sizes`, the core size, width and depth."""

NUM_NETWORK_FEATURES = 4


class NetworkFeatures(struct.PyTreeNode):
    """Computes the listwise stage's features from the graph network."""

    network: GraphNetwork = struct.field(pytree_node=False)
    params: Any
    inputs: NetworkInputs

    def __call__(self, queries: jax.Array, candidates: jax.Array) -> jax.Array:
        """Returns `[batch, n, NUM_NETWORK_FEATURES]` for `candidates [batch, n]`."""
        outputs: Any = self.network.apply(self.params, self.inputs, queries, candidates)
        logits, subgraphs = outputs
        logits, masses = (
            jnp.take_along_axis(x, subgraphs.candidate_nodes, axis=1)
            for x in (logits, subgraphs.masses)
        )
        columns = [jax.nn.log_softmax(logits), logits, jnp.log1p(3000 * masses), masses > 0]
        return jnp.stack(columns, axis=-1)


def build_network(state: NetworkState) -> GraphNetwork:
    """Returns the module whose parameters are in `state`."""
    return GraphNetwork(len(state["axes"]) // 2, *np.asarray(state["sizes"]).tolist())


def build_network_inputs(
    state: NetworkState,
    triples: np.ndarray,
    num_entities: int,
    derived_triples: np.ndarray,
    vectors: Sequence[jax.Array],
) -> NetworkInputs:
    """Indexes `triples` and the `derived_triples` of the attributes, whose `vectors` are given."""
    return NetworkInputs(
        index_with_derived_edges(triples, derived_triples, num_entities),
        jax.device_put(compute_profiles(triples, num_entities, state["axes"])),
        tuple(vectors),
    )
