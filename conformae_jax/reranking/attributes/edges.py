"""Triples that are derived from attributes. Paths follow them, but they are never facts."""

from collections.abc import Mapping

import numpy as np
import scipy.sparse

from conformae_jax.data.edges import build_edges
from conformae_jax.data.graph import Graph
from conformae_jax.ops.index import Index, index_triples
from conformae_jax.reranking.attributes.mentions import LATER_MENTION, SAME_NAME, find_mentions
from conformae_jax.reranking.attributes.vectors import find_nearest_pairs

# The derived relations. The four kinds of `find_mentions` come first.
_OTHER_NAMESAKE, _NEAREST_TEXT, _NEAR_TEXT, _NEAR_FEATURES = range(
    LATER_MENTION + 1, LATER_MENTION + 5
)
NUM_DERIVED_RELATIONS = _NEAR_FEATURES + 1
NUM_DERIVED_DIRECTIONS = 2 * NUM_DERIVED_RELATIONS

_NEIGHBOR_COUNT, _MAX_NAMESAKES = 4, 3
_MIN_TESTED, _MAX_TESTED, _MAX_TESTED_DEGREE, _MIN_Z_SCORE = 1000, 20_000, 1000, 3


def derive_triples(
    graph: Graph, vectors: Mapping[str, np.ndarray], first_entity: int = 0
) -> np.ndarray:
    """Returns int32 `[n, 3]`: mentions, and the nearest neighbours of ids from `first_entity`.

    They depend on the attributes alone, and on no triple of any split.
    """
    parts = [np.zeros((0, 3), np.int32)]
    if graph.texts is not None:
        mentions = find_mentions(graph.readable_names, graph.texts)
        if "text" in vectors:
            mentions = _disambiguate_mentions(mentions, vectors["text"])
        parts.append(mentions[(mentions[:, [0, 2]] >= first_entity).any(axis=1), :3])
    for name, rows in vectors.items():
        pairs = find_nearest_pairs(rows, _NEIGHBOR_COUNT, first_entity)
        text_relations = np.where(pairs[:, 1] == 0, _NEAREST_TEXT, _NEAR_TEXT)
        pairs[:, 1] = text_relations if name == "text" else _NEAR_FEATURES
        parts.append(pairs)
    return np.concatenate(parts).astype(np.int32)


def drop_uninformative_relations(seed: int, triples: np.ndarray, graph: Graph) -> np.ndarray:
    """Drops each derived relation whose pairs are no closer in `graph.train` than shuffled ones.

    Its edges would only displace facts from the paths and the subgraphs.
    """
    rng, identity = np.random.default_rng(seed), np.arange(graph.num_entities)
    entities, _, answers = build_edges(graph.train).T
    ends = (np.concatenate([entities, identity]), np.concatenate([answers, identity]))
    neighbors = scipy.sparse.csr_array((np.ones(len(ends[0]), bool), ends))
    sizes = np.diff(neighbors.indptr)

    def compute_overlaps(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        shared_counts = (neighbors[first] * neighbors[second]).sum(axis=1)
        return shared_counts / np.sqrt(sizes[first] * sizes[second].astype(float))

    is_kept = np.ones(NUM_DERIVED_RELATIONS, bool)
    # The rows of hubs would make the sample's size quadratic.
    testable = triples[(sizes[triples[:, ::2]] <= _MAX_TESTED_DEGREE).all(axis=1)]
    for relation in range(NUM_DERIVED_RELATIONS):
        first, _, second = rng.permutation(testable[testable[:, 1] == relation])[:_MAX_TESTED].T
        if len(first) >= _MIN_TESTED:
            gains = compute_overlaps(first, second) - compute_overlaps(first, np.roll(second, 1))
            is_kept[relation] = gains.mean() > _MIN_Z_SCORE * gains.std() / len(gains) ** 0.5
    return triples[is_kept[triples[:, 1]]]


def index_with_derived_edges(
    triples: np.ndarray, derived_triples: np.ndarray, num_entities: int
) -> Index:
    """Indexes both. The facts' directions are shifted, so that added relations renumber none."""
    shifted = triples + np.array([0, NUM_DERIVED_RELATIONS, 0], np.int32)
    return index_triples(np.concatenate([shifted, derived_triples]), num_entities)


def _disambiguate_mentions(mentions: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Keeps the namesakes with the most similar texts; only the first retains the kind."""
    cosines = [
        np.einsum("nd,nd->n", vectors[chunk[:, 0]], vectors[chunk[:, 2]])
        for chunk in np.array_split(mentions, len(mentions) // 2**14 + 1)
    ]
    mentions = mentions[np.lexsort((-np.concatenate(cosines), mentions[:, 3]))]
    ranks = np.arange(len(mentions)) - np.searchsorted(mentions[:, 3], mentions[:, 3])
    mentions[(ranks > 0) & (mentions[:, 1] != SAME_NAME), 1] = _OTHER_NAMESAKE
    return mentions[ranks < _MAX_NAMESAKES]
