"""Candidate concepts of each origin. Each function yields them in order of preference."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import sparse

from conformae_jax.clustering.agglomerative import Dendrogram
from conformae_jax.clustering.matrices import build_membership_matrix
from conformae_jax.concepts.hierarchy import (
    build_forest,
    count_descendants,
    find_marked_ancestors,
)
from conformae_jax.concepts.signatures import Signatures
from conformae_jax.concepts.taxonomy.structure import Origin
from conformae_jax.data.edges import build_edges

MIN_SIZE = 3
# The limit on the candidates of one origin or forest, whatever the graph's size.
_MAX_COUNT = 400
# A cluster's persistence times the square root of its size, per fourth root of the entity count.
_MIN_PERSISTENCE = 0.05
# Clusters that are this far apart are different classes of entities.
_CLASS_DISTANCE = 0.85
_MAX_DIRECTION_FEATURES, _MAX_HUB_FEATURES = 512, 512
_MIN_FEATURE_SHARE = 0.02
# The ridge penalty for each entity, and the prediction from which an entity has a feature.
_RIDGE_PENALTY, _MIN_PREDICTION = 0.07, 0.3
# The other relations must explain this much of a feature's variance within the classes, over the
# entity count and within these bounds. So a larger graph supports subtler concepts.
_MIN_EVIDENCE, _EXPLAINED_VARIANCE_BOUNDS = 500, (0.03, 0.5)
# Below this mean number of answers, a direction allows only one.
_MAX_ANSWERS = 1.2
_MAX_FAMILY_LEVELS = 2


class Candidate(NamedTuple):
    """A group of entities, as bool `[num_entities]`, with its origin and anchor in `Taxonomy`."""

    is_member: np.ndarray
    origin: Origin
    anchor: tuple[int, int] = (-1, -1)


def propose_clusters(dendrogram: Dendrogram, has_profile: np.ndarray) -> Iterator[Candidate]:
    """Yields the nodes that are large and that persist: far from the node that they merge with.

    Args:
      dendrogram: Of the entities that have a profile.
      has_profile: bool `[num_entities]`.
    """
    leaves, parents, heights = dendrogram
    leaf_mask = dendrogram.build_leaf_mask()
    sizes = leaf_mask @ np.bincount(leaves)
    scores = (np.where(parents < 0, 1, heights[parents]) - heights) * np.sqrt(sizes)
    is_kept = (scores >= _MIN_PERSISTENCE * len(leaves) ** 0.25) & (sizes >= MIN_SIZE)
    is_kept &= heights <= _CLASS_DISTANCE
    for node in _select_best(scores, is_kept):
        is_member = has_profile.copy()
        is_member[has_profile] = leaf_mask[node, leaves]
        yield Candidate(is_member, Origin.CLUSTER)


def propose_features(signatures: Signatures, dendrogram: Dendrogram) -> Iterator[Candidate]:
    """Yields the entities that have a feature, with those that are predicted to have it.

    A graph is incomplete, so a ridge regression on all the other features completes each one. A
    feature is a concept only if an entity's other relations predict it better than its class does.

    Args:
      signatures: Of all the entities.
      dendrogram: Of the entities that have any feature.
    """
    has_feature, is_direction = signatures.counts.sign(), signatures.answers < 0
    has_profile = np.diff(has_feature.indptr) > 0
    directions = np.flatnonzero(is_direction)[:_MAX_DIRECTION_FEATURES]
    columns = np.concatenate([directions, np.flatnonzero(~is_direction)[:_MAX_HUB_FEATURES]])
    has_feature = has_feature[:, columns]
    gram = (has_feature.T @ has_feature).toarray().astype(np.float64)
    count = int(has_profile.sum())
    precision = np.linalg.inv(gram + _RIDGE_PENALTY * count * np.eye(len(gram)))
    # Each column regresses one feature on the others (Steck 2019).
    weights = (np.eye(len(gram)) - precision / np.diag(precision)).astype(np.float32)

    num_classes = 1 + int(np.sum(dendrogram.heights > _CLASS_DISTANCE))
    classes = build_membership_matrix(dendrogram.cut_clusters(num_classes))
    sums = (classes @ has_feature[has_profile]).toarray().astype(np.float64)
    covariance = gram - sums.T @ (sums / classes.sum(axis=1)[:, None])
    own_inputs = signatures.directions[directions, None] == signatures.directions[columns]
    scores = _compute_explained_variance(covariance, own_inputs, count)
    is_kept = scores >= np.clip(_MIN_EVIDENCE / count, *_EXPLAINED_VARIANCE_BOUNDS)
    is_kept &= np.diag(gram) >= max(_MIN_FEATURE_SHARE * count, MIN_SIZE)
    # An observed feature outweighs any prediction, and so does another answer in a direction that
    # allows only one: an entity with "gender: female" is never completed to "gender: male".
    answer_counts = signatures.counts[:, directions].sum(axis=0) / np.diag(gram)[: len(directions)]
    weights[: len(directions)][own_inputs & (answer_counts[:, None] < _MAX_ANSWERS)] = -len(gram)
    np.fill_diagonal(weights, 2 * len(gram))
    for index in _select_best(scores, is_kept)[: 2 * math.isqrt(count)]:
        anchor = signatures.directions[columns[index]], signatures.answers[columns[index]]
        yield Candidate(has_feature @ weights[:, index] > _MIN_PREDICTION, Origin.FEATURE, anchor)


def propose_subtrees(
    triples: np.ndarray, num_entities: int, directions: tuple[int, ...], min_size: float
) -> Iterator[Candidate]:
    """Yields the subtrees of the forest of `directions` that have at least `min_size` entities."""
    forest = build_forest(triples, num_entities, directions)
    sizes = count_descendants(forest)
    # In a chain, only the lowest of the nearly equal subtrees describes its members.
    largest_child = np.zeros(num_entities + 1, int)
    np.maximum.at(largest_child, forest, sizes)
    roots = _select_best(sizes, (sizes >= min_size) & (largest_child[:-1] < 0.9 * sizes))
    indices = np.full(num_entities + 1, len(roots))  # The last entry is that of ancestor -1.
    indices[roots] = np.arange(len(roots))
    nearest = indices[find_marked_ancestors(forest, indices[:-1] < len(roots))]
    contains = np.eye(len(roots) + 1, dtype=bool)
    for index, root in reversed(list(enumerate(roots))):
        if forest[root] >= 0:
            contains[nearest[forest[root]]] |= contains[index]

    edges = build_edges(triples)
    edges = edges[np.isin(edges[:, 1], directions) & (forest[edges[:, 0]] == edges[:, 2])]
    entries = np.ones(len(edges)), (indices[edges[:, 2]], edges[:, 1])
    votes = sparse.csr_array(entries, (len(roots) + 1, max(directions) + 1)).toarray()
    for index, root in enumerate(roots):
        yield Candidate(contains[index, nearest], Origin.SUBTREE, (votes[index].argmax(), root))


def propose_families(families: np.ndarray, min_size: float) -> Iterator[Candidate]:
    """Yields the families of the coarse levels that have at least `min_size` members."""
    for level in families[:_MAX_FAMILY_LEVELS]:
        sizes = np.bincount(level + 1)[1:]
        for family in _select_best(sizes, sizes >= min_size):
            yield Candidate(level == family, Origin.FAMILY)


def _compute_explained_variance(
    covariance: np.ndarray, own_inputs: np.ndarray, count: int
) -> np.ndarray:
    """Returns each feature's R² in a ridge regression, corrected by generalised cross-validation.

    Args:
      covariance: `[num_features, num_features]`, summed over `count` entities.
      own_inputs: bool `[num_inputs, num_features]`. The inputs are the first features, and each
        regression leaves out the one input that is marked.
    """
    variances, num_inputs = np.diag(covariance), len(own_inputs)
    inputs = covariance[:num_inputs]
    ridge = np.diag(0.1 * variances[:num_inputs] + 1)
    precision = np.linalg.inv(inputs[:, :num_inputs] + ridge)
    weights = precision @ inputs
    explained = np.sum(weights * inputs, axis=0)
    explained -= np.sum(own_inputs * weights**2 / np.diag(precision)[:, None], axis=0)
    degrees_of_freedom = np.sum(precision * inputs[:, :num_inputs])
    return 1 - (1 - explained / np.maximum(variances, 1)) / (1 - degrees_of_freedom / count) ** 2


def _select_best(scores: np.ndarray, is_kept: np.ndarray) -> np.ndarray:
    kept = np.flatnonzero(is_kept)
    return kept[np.argsort(-scores[kept], kind="stable")[:_MAX_COUNT]]
