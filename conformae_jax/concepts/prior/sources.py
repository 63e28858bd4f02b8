"""Features of each candidate from its role and its communities."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from conformae_jax.data.edges import build_edges
from conformae_jax.ops.index import Index, index_edges, join_indexes, pad_index
from conformae_jax.ops.lookups import count_answers, take
from conformae_jax.reranking.evidence import (
    ClassFeatures,
    DenseFeatures,
    Evidence,
    SparseCountFeatures,
)
from conformae_jax.reranking.paths import make_empty_rules
from conformae_jax.reranking.sources import EdgeStatistics, Source

# Above this many edges over all levels, `peer_answers` counts a strided sample of them.
_MAX_PEER_EDGES = 2**24
_MAX_PADDED_BLOCKS = 2**22


class GraphStatistics(EdgeStatistics):
    """`EdgeStatistics`, and the counts by role and by community.

    Attributes:
      roles: int32 `[num_entities]`.
      role_sizes: `[num_roles]`, the number of edges whose answer has each role.
      role_blocks: The edges between roles; one more row merges all the roles.
      communities: int32 `[num_levels, num_entities]`, with ids unique over all levels; -1 for none.
      peer_answers: The edges with each query entity replaced by each of its communities.
    """

    roles: jax.Array
    role_sizes: jax.Array
    role_blocks: Index
    communities: jax.Array
    peer_answers: Index

    def get_sources(self) -> dict[str, Source]:
        """Adds the parts "roles" and "communities"."""
        return super().get_sources() | {
            "roles": _compute_role_evidence,
            "communities": _compute_community_evidence,
        }


def build_graph_statistics(
    graph: Index,
    triples: np.ndarray,
    roles: np.ndarray,
    communities: np.ndarray,
    parts: tuple[str, ...],
) -> GraphStatistics:
    """Counts `triples`, the training split, of which `graph` is the index. The rules are empty.

    `parts` holds any of "counts", "roles", "communities", "paths" and "neighbours".
    """
    entities, directions, answers = np.ascontiguousarray(build_edges(triples).T)
    sizes = communities.max(axis=1, keepdims=True) + 1
    global_ids = np.where(communities < 0, -1, communities + np.cumsum(sizes)[:, None] - sizes)
    stride = -(-len(communities) * len(entities) // _MAX_PEER_EDGES)

    def index_level(level: np.ndarray) -> Index:
        peers = level[entities[::stride]]
        # An added component that contains no old entity has community -1, and is not counted.
        rows = np.flatnonzero(peers >= 0) * stride
        return index_edges(peers[peers >= 0], directions[rows], answers[rows], level.max() + 1)

    peer_indexes = [index_level(level) for level in communities if "communities" in parts]
    relation_answers = index_edges(np.zeros_like(entities), directions, answers, 1)
    return GraphStatistics(
        graph=graph,
        relation_answers=relation_answers,
        communities=jax.device_put(global_ids.astype(np.int32)),
        peer_answers=join_indexes(peer_indexes) if peer_indexes else relation_answers,
        rules=make_empty_rules(),
        attributes=None,
        associations=None,
        parts=parts,
        **count_roles(triples, roles),
    )


def count_roles(triples: np.ndarray, roles: np.ndarray) -> dict[str, Any]:
    """Returns the fields of `GraphStatistics` that depend on the roles.

    Up to `_MAX_PADDED_BLOCKS`, their shapes depend on the number of roles and not on the
    memberships, so a program that was compiled before the last E-step stays valid.
    """
    entities, directions, answers = np.ascontiguousarray(build_edges(triples).T)
    num_roles = int(roles.max()) + 1
    sources = np.concatenate([roles[entities], np.full(len(entities), num_roles, np.int32)])
    blocks = index_edges(sources, np.tile(directions, 2), np.tile(roles[answers], 2), num_roles + 1)
    capacity = min(len(sources), (num_roles + 1) * (int(directions.max()) + 1) * num_roles)
    return jax.device_put(
        {
            "roles": roles,
            "role_sizes": np.bincount(roles[answers], minlength=num_roles).astype(np.float32),
            "role_blocks": pad_index(blocks, min(capacity, _MAX_PADDED_BLOCKS) + 1),
        }
    )


def _compute_role_evidence(statistics: GraphStatistics, queries: jax.Array) -> dict[str, Evidence]:
    """A smoothed block model: the log-likelihood ratio of the candidate's role, given the query."""
    num_roles, roles = len(statistics.role_sizes), statistics.roles
    expected = (statistics.role_sizes + 1) / (statistics.role_sizes + 1).sum()
    features = []
    rows = [queries.at[:, 0].set(role) for role in (num_roles, take(roles, queries[:, 0]))]
    for counts in jnp.split(count_answers(statistics.role_blocks, jnp.vstack(rows), num_roles), 2):
        counts = counts + 10.0 * expected
        conditional = counts / counts.sum(axis=1, keepdims=True)
        features.append(jnp.log(conditional / expected))
        expected = conditional
    features.append(jnp.arange(num_roles) == take(roles, queries[:, :1]))
    return {"blocks": ClassFeatures(roles[None], jnp.stack(features, axis=-1))}


def _compute_community_evidence(
    statistics: GraphStatistics, queries: jax.Array
) -> dict[str, Evidence]:
    """Whether the candidate is in each community of the query's entity, and answers its members."""
    query_ids = statistics.communities[:, queries[:, 0]]
    is_shared = tuple(
        (level == ids[:, None]) & (level >= 0)
        for level, ids in zip(statistics.communities, query_ids, strict=True)
    )
    groups = jnp.where(query_ids < 0, len(statistics.peer_answers.offsets), query_ids).T
    group_queries = jnp.stack(jnp.broadcast_arrays(groups, queries[:, 1:]), axis=-1)
    return {
        "shared": DenseFeatures(is_shared),
        "peers": SparseCountFeatures(statistics.peer_answers, group_queries),
    }
