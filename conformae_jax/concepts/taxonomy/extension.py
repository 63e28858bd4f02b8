"""Assigns the entities that have no concept yet, such as added ones, to a taxonomy."""

import dataclasses

import numpy as np
from scipy import sparse

from conformae_jax.clustering.matrices import build_id_matrix, build_indicator
from conformae_jax.concepts.hierarchy import build_forest, find_marked_ancestors
from conformae_jax.concepts.signatures import build_link_matrix, count_features
from conformae_jax.concepts.taxonomy.structure import Origin, Taxonomy

_NUM_NEIGHBORS = 5
# Each pending entity is compared with this many others at most, so the time is linear.
_MAX_EXEMPLARS = 4096
_CHUNK_SIZE = 512


def extend_taxonomy(taxonomy: Taxonomy, triples: np.ndarray, num_entities: int) -> Taxonomy:
    """Returns the taxonomy with concepts for each entity that is in `triples` and has none.

    An entity joins the subtrees of its nearest ancestor, the families of most of its neighbours,
    and the other concepts of most of the entities with the nearest signatures. If those disagree,
    the nearest one decides. The concepts and all other memberships are unchanged.

    Args:
      taxonomy: Of the old entities.
      triples: int `[n, 3]`, the old training triples and the new ones.
      num_entities: At least the old count. New entities have the ids from that on.
    """
    concepts = taxonomy.memberships.T.tocsr()
    concepts.resize(num_entities, len(taxonomy))
    is_assigned = np.diff(concepts.indptr) > 0
    is_linked = np.bincount(triples[:, ::2].ravel(), minlength=num_entities) > 0
    pending = np.flatnonzero(is_linked & ~is_assigned)
    if len(pending) and is_assigned.any():

        def collect_votes(voters: sparse.csr_array, *origins: Origin) -> sparse.csr_array:
            """Returns the concepts of `origins` that most of the voters with any of those have."""
            options = concepts @ sparse.diags_array(np.isin(taxonomy.origins, origins).astype("f"))
            totals = voters @ (options.sum(axis=1) > 0)
            return (sparse.diags_array(1 / totals.clip(1)) @ voters @ options > 0.5).astype("f")

        ancestors = _link_ancestors(taxonomy, triples, pending, is_assigned)
        links = build_link_matrix(triples, num_entities)[pending]
        similar, nearest = _link_similar_entities(triples, pending, is_assigned)
        found = (
            collect_votes(ancestors, Origin.SUBTREE)
            + collect_votes(links, Origin.FAMILY)
            + collect_votes(similar, Origin.CLUSTER, Origin.FEATURE)
        )
        undecided = sparse.diags_array((found.sum(axis=1) == 0).astype("f"))
        found += collect_votes(undecided @ nearest, Origin.CLUSTER, Origin.FEATURE)
        rows = build_indicator(pending, np.arange(len(pending)), (num_entities, len(pending)))
        concepts += rows @ (found @ _build_ancestor_matrix(taxonomy.parents)).sign()
    return dataclasses.replace(taxonomy, memberships=concepts.T.tocsr().astype(np.float32))


def _link_ancestors(
    taxonomy: Taxonomy, triples: np.ndarray, pending: np.ndarray, is_assigned: np.ndarray
) -> sparse.csr_array:
    """Returns `[len(pending), num_entities]`, with a one at each nearest assigned ancestor."""
    forest = build_forest(triples, len(is_assigned), tuple(taxonomy.hierarchy.tolist()))
    return build_id_matrix(find_marked_ancestors(forest, is_assigned)[pending, None], len(forest))


def _link_similar_entities(
    triples: np.ndarray, pending: np.ndarray, is_assigned: np.ndarray
) -> tuple[sparse.csr_array, sparse.csr_array]:
    """Returns two of `[len(pending), num_entities]`: the few nearest profiles, and the nearest."""
    profiles = count_features(triples, len(is_assigned)).build_profiles()
    exemplars = np.random.default_rng(0).permutation(np.flatnonzero(is_assigned))[:_MAX_EXEMPLARS]
    columns, count = profiles[exemplars].T.toarray(order="C"), min(_NUM_NEIGHBORS, len(exemplars))
    similar = np.empty((len(pending), count), int)
    for start in range(0, len(pending), _CHUNK_SIZE):
        cosines = profiles[pending[start : start + _CHUNK_SIZE]] @ columns
        rows = np.arange(len(cosines))
        for rank in range(count):
            best = cosines.argmax(axis=1)
            similar[start + rows, rank] = np.where(cosines[rows, best] > 0, exemplars[best], -1)
            cosines[rows, best] = 0
    return build_id_matrix(similar, len(is_assigned)), build_id_matrix(
        similar[:, :1], len(is_assigned)
    )


def _build_ancestor_matrix(parents: np.ndarray) -> sparse.csr_array:
    """Returns `[num_concepts, num_concepts]`, with a one at each concept and its ancestors."""
    is_ancestor = np.eye(len(parents), dtype=bool)
    for concept in np.flatnonzero(parents >= 0):
        is_ancestor[concept] |= is_ancestor[parents[concept]]
    return sparse.csr_array(is_ancestor, dtype=np.float32)
