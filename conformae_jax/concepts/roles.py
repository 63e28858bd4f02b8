"""Roles: concepts that group entities by the relations that they take part in.

`init_roles` initialises EM, `e_steps.reassign_concepts` improves the roles, and
`assign_new_entity_roles` extends them to added entities.
"""

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from conformae_jax.clustering.agglomerative import cluster_rows
from conformae_jax.concepts.e_steps import reassign_concepts
from conformae_jax.concepts.hierarchy import build_forest, cut_subtrees, find_hierarchy
from conformae_jax.concepts.signatures import count_features
from conformae_jax.data.graph import Graph
from conformae_jax.errors import InputError
from conformae_jax.scorers.base import Params
from conformae_jax.sharding import copy_to_host

# The other roles are for the entities outside the large subtrees.
_MAX_SUBTREE_SHARE = 0.8
_TEXT_VOTE_COUNT, _MAX_TEXT_VOTERS = 5, 50_000


def init_roles(key: jax.Array, graph: Graph, num_concepts: int) -> jax.Array:
    """Clusters the entities by their signatures, with average linkage.

    Where hierarchical relations dominate the graph, most roles are its large subtrees instead.
    Entities in no training triple share the last role, and no other entity has it unless it is the
    only one.

    Args:
      key: Seeds k-means.
      graph: Only its training triples are used.
      num_concepts: From 1 to the number of entities. Roles stay empty if too few entities differ.

    Returns:
      int32 `[num_entities]`, each in `[0, num_concepts)`.
    """
    if not 1 <= num_concepts <= graph.num_entities:
        raise InputError(
            f"`num_concepts={num_concepts}` must be from 1 to {graph.num_entities}, the number of "
            "entities."
        )
    is_linked = graph.degrees > 0
    num_linked = int(is_linked.sum())
    num_clusters = min(num_concepts - (num_linked < graph.num_entities), num_linked)
    roles = np.full(graph.num_entities, num_concepts - 1, np.int32)
    if num_clusters:
        # NumPy draws the seed, since each JAX operation outside a program compiles on its own.
        seed = int(np.random.default_rng(np.asarray(jax.random.key_data(key))).integers(2**63))
        roles[is_linked] = _cluster_linked_entities(seed, graph, is_linked, num_clusters)
    return jax.device_put(roles)


def assign_new_entity_roles(
    params: Params, roles: ArrayLike, triples: np.ndarray, pending: ArrayLike = ()
) -> np.ndarray:
    """Assigns roles to new entities with one E-step.

    A new entity in no triple joins the old entities that are in none, or else the largest role.

    Args:
      params: With a row for each new entity, counted in `num_entities`. Concept rows are not
        needed. An entity whose row is zero is assigned by its triples alone.
      roles: int `[num_old]`. New entities have the ids from `num_old` on.
      triples: int32 `[n, 3]`, the old training triples, which define the roles, and the new ones.
      pending: The ids of old entities that count as new.

    Returns:
      int32 `[params.num_entities]`, which starts with `roles`, apart from `pending`.
    """
    roles, triples, num_entities = np.asarray(roles), np.asarray(triples), params.num_entities
    if roles.ndim != 1 or not 1 <= len(roles) <= num_entities or roles.min() < 0:
        raise InputError(
            f"`roles` has shape {roles.shape}; expected a non-negative role for each old entity, "
            f"of at most {num_entities}."
        )
    if np.any((triples < 0) | (triples >= [num_entities, params.num_relations, num_entities])):
        raise InputError(
            f"The triples have ids outside the model's {num_entities} entities and "
            f"{params.num_relations} relations; add rows for the new entities to `params` first."
        )
    all_roles = np.pad(roles.astype(np.int32), (0, num_entities - len(roles)), constant_values=-1)
    all_roles[np.asarray(pending, int)] = -1
    params = params.replace(num_concepts=int(roles.max()) + 1)
    new_roles = copy_to_host(reassign_concepts(None, params, jnp.asarray(triples), all_roles))

    unlinked = roles[~np.isin(np.arange(len(roles)), triples[:, ::2])]
    fallback = np.bincount(unlinked if len(unlinked) else roles).argmax()
    new_roles = np.where(new_roles < 0, fallback, new_roles)
    return np.where(all_roles < 0, new_roles, all_roles).astype(np.int32)


def assign_roles_by_text(
    roles: np.ndarray, vectors: np.ndarray, entities: np.ndarray, is_trained: np.ndarray
) -> np.ndarray:
    """Gives each of `entities` that has a text the commonest role of its nearest trained ones."""
    roles, sources = roles.copy(), np.flatnonzero(is_trained & vectors.any(axis=1))
    sources = sources[:: len(sources) // _MAX_TEXT_VOTERS + 1]
    table, count = vectors[sources].astype(np.float32), min(_TEXT_VOTE_COUNT, len(sources))
    entities = entities[vectors[entities].any(axis=1)] if count else entities[:0]
    for start in range(0, len(entities), 256):
        chunk = entities[start : start + 256]
        nearest = np.argpartition(-vectors[chunk].astype(np.float32) @ table.T, count - 1)
        roles[chunk] = [np.bincount(x).argmax() for x in roles[sources[nearest[:, :count]]]]
    return roles


def _cluster_linked_entities(
    seed: int, graph: Graph, is_linked: np.ndarray, num_clusters: int
) -> np.ndarray:
    """Returns a label below `num_clusters` for each entity of `is_linked`."""
    labels = np.full(graph.num_entities, -1)
    hierarchy = find_hierarchy(graph.train, graph.num_entities)
    if hierarchy.is_dominant and (max_count := int(_MAX_SUBTREE_SHARE * num_clusters)):
        forest = build_forest(graph.train, graph.num_entities, hierarchy.directions)
        labels = cut_subtrees(forest, max_count)
    if (is_pending := is_linked & (labels < 0)).any():
        signatures, first = count_features(graph.train, graph.num_entities), labels.max() + 1
        rows = signatures.build_profiles()[is_pending]
        labels[is_pending] = first + cluster_rows(seed, rows, num_clusters - first)
    return labels[is_linked]
