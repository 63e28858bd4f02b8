"""Finds a taxonomy: proposes concepts, drops the near-duplicates, and nests the others."""

import functools
from collections.abc import Iterable, Iterator

import numpy as np
from scipy import sparse

from conformae_jax.clustering.agglomerative import build_dendrogram
from conformae_jax.clustering.matrices import build_cover_matrix, normalize_rows
from conformae_jax.concepts.hierarchy import Hierarchy, find_hierarchy
from conformae_jax.concepts.signatures import compute_context, count_features
from conformae_jax.concepts.taxonomy import candidates
from conformae_jax.concepts.taxonomy.candidates import MIN_SIZE, Candidate
from conformae_jax.concepts.taxonomy.extension import extend_taxonomy
from conformae_jax.concepts.taxonomy.structure import Origin, Taxonomy
from conformae_jax.data.edges import decode_direction
from conformae_jax.data.graph import Graph

# Two concepts with this Jaccard index are duplicates.
_MAX_JACCARD = 0.86
# A concept that has this share of its members in another is clipped to it. A cluster's boundary is
# uncertain, while the exceptions to a feature, such as women among directors, are real.
_MIN_SHARE_IN_CLUSTER, _MIN_SHARE_IN_OTHER = 0.93, 0.99
# A nested cluster needs a feature that has this correlation with it, within its parent.
_MIN_CORRELATION = 0.4
# Where a hierarchy dominates, other concepts have less than this share in its subtrees.
_MAX_DESCRIBED = 0.5
# The size of the smallest subtree or family, per square root of the entity count.
_MIN_SIZE_RATIO = 0.25
# Above that of the roles, since hubs distinguish the finer concepts.
_HUB_WEIGHT = 0.7
_CONTEXT_WEIGHT, _CONTEXT_COMPONENTS = 0.4, 32
# With fewer directions than this, signatures cannot tell types apart.
_MIN_DIRECTION_COUNT = 8


def find_taxonomy(seed: int, graph: Graph, families: np.ndarray | None = None) -> Taxonomy:
    """Finds nested and overlapping concepts, as many as the data supports.

    Args:
      seed: The same seed and graph give the same taxonomy in any process.
      graph: Only its training triples are used, and never its known types.
      families: `[num_levels, num_entities]`, from `find_communities`. They describe the entities
        that neither their signatures nor a hierarchy describe.

    """
    hierarchy = find_hierarchy(graph.train, graph.num_entities)
    bitsets, distinct = _drop_duplicates(_propose_concepts(seed, graph, hierarchy, families))
    has_feature = count_features(graph.train, graph.num_entities).counts.sign()
    order, parents = _nest_concepts(bitsets, [x.origin for x in distinct], has_feature)
    members = [_list_bits(bitsets[i]) for i in order]
    taxonomy = Taxonomy(
        memberships=build_cover_matrix(members, graph.num_entities),
        parents=parents,
        origins=np.array([distinct[i].origin for i in order], np.int32),
        anchors=np.array([distinct[i].anchor for i in order], np.int32).reshape(-1, 2),
        hierarchy=np.array(hierarchy.directions, np.int32),
    )
    return extend_taxonomy(taxonomy, graph.train, graph.num_entities)


def _propose_concepts(
    seed: int, graph: Graph, hierarchy: Hierarchy, families: np.ndarray | None
) -> Iterator[Candidate]:
    """Yields the candidates. Of two near-duplicates, the earlier is kept."""
    triples, num_entities, directions = graph.train, graph.num_entities, hierarchy.directions
    min_size = max(_MIN_SIZE_RATIO * num_entities**0.5, MIN_SIZE)
    is_in_subtree = np.zeros(num_entities, bool)
    for forest in hierarchy.forests:
        for candidate in candidates.propose_subtrees(triples, num_entities, forest, min_size):
            is_in_subtree |= candidate.is_member
            yield candidate

    def select_undescribed(proposed: Iterator[Candidate]) -> Iterator[Candidate]:
        """Where a hierarchy dominates, keeps the large candidates that it mostly leaves out."""
        for x in proposed:
            if not hierarchy.is_dominant or (
                x.is_member.sum() >= min_size and is_in_subtree[x.is_member].mean() < _MAX_DESCRIBED
            ):
                yield x

    if hierarchy.is_dominant:  # Its relations would only tell leaves from inner nodes.
        triples = triples[~np.isin(triples[:, 1], decode_direction(np.array(directions))[0])]
    signatures = count_features(triples, num_entities)
    if (has_profile := np.diff(signatures.counts.indptr) > 0).any():
        profiles = signatures.build_profiles(_HUB_WEIGHT)
        context = _CONTEXT_WEIGHT * compute_context(seed, profiles, triples, _CONTEXT_COMPONENTS)
        profiles = normalize_rows(sparse.hstack([profiles, sparse.csr_array(context)], "csr"))
        dendrogram = build_dendrogram(seed, profiles[has_profile])
        yield from select_undescribed(candidates.propose_clusters(dendrogram, has_profile))
        yield from candidates.propose_features(signatures, dendrogram)

    has_few_directions = np.sum(signatures.answers < 0) < _MIN_DIRECTION_COUNT
    if families is not None and (hierarchy.is_dominant or has_few_directions):
        yield from select_undescribed(candidates.propose_families(families, min_size))


def _drop_duplicates(proposed: Iterable[Candidate]) -> tuple[np.ndarray, list[Candidate]]:
    """Returns the distinct candidates without members, and those as uint64 `[n, num_words]`."""
    bitsets: list[np.ndarray] = []
    sizes: list[int] = []
    distinct = []
    for candidate in proposed:
        padded = np.pad(candidate.is_member, (0, -len(candidate.is_member) % 64))
        bitset, size = np.packbits(padded).view(np.uint64), int(padded.sum())
        shared = (
            (_count_bits(bitset & other), other_size)
            for other, other_size in zip(bitsets, sizes, strict=True)
            if _MAX_JACCARD * size <= other_size <= size / _MAX_JACCARD
        )
        if all(count < _MAX_JACCARD * (size + other - count) for count, other in shared):
            bitsets.append(bitset)
            sizes.append(size)
            distinct.append(candidate._replace(is_member=np.zeros(0, bool)))
    return np.array(bitsets, np.uint64, ndmin=2)[: len(bitsets)], distinct


def _nest_concepts(
    bitsets: np.ndarray, origins: list[Origin], has_feature: sparse.csr_array
) -> tuple[np.ndarray, np.ndarray]:
    """Gives each concept the smallest parent that contains it, and clips `bitsets` in place.

    A concept is dropped if it is nearly all of its parent, or is a cluster that no column of
    `has_feature [num_entities, num_features]` distinguishes within it.

    Returns:
      The indices of the kept concepts by decreasing size, and their parents' positions among them.
    """
    sizes = _count_bits(bitsets)
    parents = np.full(len(sizes), -1)
    is_cluster = np.equal(origins, Origin.CLUSTER)
    min_shares = np.where(is_cluster, _MIN_SHARE_IN_CLUSTER, _MIN_SHARE_IN_OTHER)
    kept = np.zeros(0, int)

    @functools.cache
    def compute_shares(index: int) -> np.ndarray:
        return has_feature[_list_bits(bitsets[index])].sum(axis=0) / sizes[index]

    def compute_correlation(index: int, parent: int) -> float:
        outer, odds = compute_shares(parent), sizes[index] / (sizes[parent] - sizes[index])
        scales = np.sqrt(odds / np.maximum(outer * (1 - outer), 1e-9))
        return np.max((compute_shares(index) - outer) * scales)

    for index in np.argsort(-sizes, kind="stable"):
        min_share = 1 if origins[index] == Origin.SUBTREE else min_shares[kept]
        words = np.flatnonzero(bitsets[index])
        shared = _count_bits(bitsets[np.ix_(kept, words)] & bitsets[index, words])
        if len(containers := kept[shared >= min_share * sizes[index]]):
            parent = parents[index] = containers[sizes[containers].argmin()]
            bitsets[index] &= bitsets[parent]
            sizes[index] = _count_bits(bitsets[index])
            if not MIN_SIZE <= sizes[index] < _MAX_JACCARD * sizes[parent]:
                continue
            if is_cluster[index] and compute_correlation(index, parent) < _MIN_CORRELATION:
                continue
        kept = np.append(kept, index)
    order = kept[np.argsort(-sizes[kept], kind="stable")]
    positions = np.full(len(sizes) + 1, -1, np.int32)  # The last entry is that of parent -1.
    positions[order] = np.arange(len(order))
    return order, positions[parents[order]]


def _list_bits(bitset: np.ndarray) -> np.ndarray:
    return np.flatnonzero(np.unpackbits(bitset.view(np.uint8)))


def _count_bits(bitsets: np.ndarray) -> np.ndarray:
    return np.bitwise_count(bitsets).sum(axis=-1, dtype=np.int64)
