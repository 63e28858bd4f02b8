"""Nested communities: groups of entities that link to each other, from coarse to fine.

Roles describe an entity's type, and communities its neighbourhood. Communities come from the
triples alone, read as an undirected graph, and are found from the top down:

1. Leiden (Traag, Waltman and van Eck, 2019) splits the graph, at a resolution that is adjusted
   until the median entity's community has the level's size.
2. Past the level's count, the smallest communities join the neighbours that they link to most.
3. The edges between communities are cut, so the next level nests in this one.

A link stated in both directions counts once, and links at hubs count less. *Families* are the
communities of the relations that form trees, such as "is a" and "part of". More Leiden iterations
make held-out links likelier, most of all at the coarsest level, so that level gets the most.
"""

import math
from typing import NamedTuple

import graspologic_native
import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from conformae_jax.clustering.matrices import build_membership_matrix
from conformae_jax.errors import InputError

_FINEST_SIZE = 9
_MAX_LEVELS = 6
_SPLITS_PER_LEVEL = 3
_HUB_DAMPING = 0.25
_FAMILY_POWER = 4
_MAX_TRIALS = 4
_COARSE_ITERATIONS, _FINE_ITERATIONS = 16, 3
# The edges that a level may visit in its trials, and again in its iterations, beyond one pass.
_EDGE_BUDGET = 3_000_000


class _Scale(NamedTuple):
    """A resolution, and the size of the median node's community there."""

    resolution: float
    size: float

    def estimate_resolution(self, size: float) -> float:
        """Estimates the resolution that gives communities of `size`."""
        return self.resolution * min(max((self.size / size) ** 1.3, 0.25), 20)


def find_communities(
    seed: int,
    triples: np.ndarray,
    num_entities: int,
    *,
    max_coarse: int = 100,
    families: bool = False,
) -> np.ndarray:
    """Groups the entities into communities at several scales.

    Args:
      seed: The same seed and triples give the same communities in any process.
      triples: `[n, 3]` ids.
      num_entities: More than any entity id in `triples`.
      max_coarse: The limit on communities at the coarsest level, which has about the square root of
        the number of entities if that is fewer. Components too small for one of their own are
        pooled there by their most frequent relation, and separate at the next level.
      families: Weighs each relation by how nearly it gives an entity just one partner, on either
        side. Otherwise all relations weigh the same.

    Returns:
      int32 `[num_levels, num_entities]`, with one to six levels from coarse to fine. Entities that
      share a community share every coarser one. Each level is numbered from 0 by decreasing size.
      The finest has about nine entities per community. An entity in no triple is -1 throughout.
    """
    if max_coarse < 1:
        raise InputError(f"`max_coarse={max_coarse}` must be at least 1.")
    triples = _validate_triples(triples, num_entities)
    is_linked = np.bincount(triples[:, ::2].ravel(), minlength=num_entities) > 0
    if not is_linked.any():
        return np.full((1, num_entities), -1, np.int32)
    graph = _build_adjacency(triples, num_entities, families)[is_linked][:, is_linked]
    num_nodes = graph.shape[0]
    coarse_count, *fine_counts = _plan_level_counts(num_nodes, max_coarse)
    rng = np.random.default_rng(seed)

    initial_scale = _Scale(resolution=max(coarse_count / 20, 1), size=num_nodes / coarse_count)
    labels, scale = _partition_graph(
        rng, graph, initial_scale.size, initial_scale, _COARSE_ITERATIONS
    )
    levels = [
        _limit_community_count(
            graph, labels, coarse_count, _count_subject_relations(triples, num_entities)[is_linked]
        )
    ]
    for count in fine_counts:
        graph = _remove_cut_edges(graph, levels[-1])
        labels, scale = _partition_graph(rng, graph, num_nodes / count, scale, _FINE_ITERATIONS)
        labels = _merge_smallest(graph, labels, count)
        if labels.max() > levels[-1].max():
            levels.append(labels)

    communities = np.full((len(levels), num_entities), -1, np.int32)
    communities[:, is_linked] = levels
    return communities


def assign_new_entity_communities(
    communities: np.ndarray, triples: np.ndarray, num_entities: int, *, families: bool = False
) -> np.ndarray:
    """Assigns new entities to communities by a weighted majority vote of their neighbours.

    The vote runs from coarse to fine, each time among the previous level's majority, so the
    levels stay nested. An entity linked only to new entities copies the nearest entity that has
    communities, and stays at -1 if no path leads to one.

    Args:
      communities: `[num_levels, num_old]`, from `find_communities`.
      triples: `[n, 3]` ids; must include the new entities' triples, and may include the old ones.
      num_entities: At least `num_old`. New entities have ids from `num_old` on, or community -1.
      families: As it was for `find_communities`.

    Returns:
      int32 `[num_levels, num_entities]`, unchanged for every entity that had communities.
    """
    num_levels, num_old = communities.shape
    if num_entities < num_old:
        raise InputError(
            f"`num_entities={num_entities}` must be at least {num_old}, the old count."
        )
    extended = np.full((num_levels, num_entities), -1, np.int32)
    extended[:, :num_old] = communities
    return _propagate_labels(
        _build_adjacency(_validate_triples(triples, num_entities), num_entities, families), extended
    )


def _validate_triples(triples: np.ndarray, num_entities: int) -> np.ndarray:
    """Returns `triples` as int32 `[n, 3]`, if their ids are in range."""
    triples = np.asarray(triples, np.int32)
    if triples.ndim != 2 or triples.shape[1] != 3:
        raise InputError(f"`triples` has shape {triples.shape}; expected [n, 3].")
    if len(triples) and (triples.min() < 0 or triples[:, ::2].max() >= num_entities):
        raise InputError(f"Ids must be non-negative, and entity ids below {num_entities}.")
    return triples


def _build_adjacency(triples: np.ndarray, num_entities: int, families: bool) -> sparse.csr_array:
    """Returns the symmetric weighted adjacency matrix, without loops."""
    subjects, relations, objects = triples[triples[:, 0] != triples[:, 2]].T
    weights = np.ones(len(subjects), np.float32)
    if families and len(weights):
        ends = (sparse.csr_array((weights, (relations, end))) for end in (subjects, objects))
        num_distinct = np.maximum(*(np.diff(end.indptr) for end in ends))
        fractions = num_distinct[relations] / np.bincount(relations)[relations]
        weights = np.maximum(fractions**_FAMILY_POWER, 1e-6).astype(np.float32)
    graph = sparse.csr_array((weights, (subjects, objects)), shape=(num_entities, num_entities))
    graph = graph.maximum(graph.T)
    degrees = graph.sum(axis=1)
    damping = sparse.diags_array(np.where(degrees > 0, degrees, 1) ** -_HUB_DAMPING)
    return (damping @ graph @ damping).tocsr()


def _plan_level_counts(num_nodes: int, max_coarse: int) -> list[int]:
    """Returns the number of communities to aim for at each level."""
    coarsest = min(math.isqrt(num_nodes), max_coarse)
    finest = max(num_nodes / _FINEST_SIZE, coarsest)
    num_levels = 1 + math.ceil(math.log(finest / coarsest, _SPLITS_PER_LEVEL))
    return [round(count) for count in np.geomspace(coarsest, finest, min(num_levels, _MAX_LEVELS))]


def _partition_graph(
    rng: np.random.Generator,
    graph: sparse.csr_array,
    size: float,
    reference: _Scale,
    iterations: int,
) -> tuple[np.ndarray, _Scale]:
    """Runs Leiden at a resolution where the median node's community has about `size` nodes.

    Returns:
      The labels, and the scale at which they were found: the `reference` of the next level.
    """
    # On a symmetric graph the strong components are the components, and need no transpose.
    _, components = csgraph.connected_components(graph, connection="strong")
    can_reach_size = np.bincount(components)[components] >= size
    if not can_reach_size.any() or not graph.nnz:
        return components, reference
    passes = max(_EDGE_BUDGET // graph.nnz, 1)

    trials = []
    resolution, too_low, too_high = reference.estimate_resolution(size), 0.0, math.inf
    for _ in range(min(passes, _MAX_TRIALS)):
        labels = _run_leiden(rng, graph, resolution, iterations=1)
        scale = _Scale(resolution, float(np.median(np.bincount(labels)[labels[can_reach_size]])))
        trials.append((labels, scale))
        if 0.85 < scale.size / size < 1.15:
            break
        too_low, too_high = (resolution, too_high) if scale.size > size else (too_low, resolution)
        resolution = scale.estimate_resolution(size)
        if not too_low < resolution < too_high:
            resolution = math.sqrt(too_low * too_high)

    labels, scale = min(trials, key=lambda attempt: abs(math.log(attempt[1].size / size)))
    if passes > 1:
        labels = _run_leiden(rng, graph, scale.resolution, min(passes, iterations))
    return labels, scale


def _run_leiden(
    rng: np.random.Generator, graph: sparse.csr_array, resolution: float, iterations: int
) -> np.ndarray:
    """Returns the labels of a partition with a high modularity at `resolution`."""
    num_nodes = graph.shape[0]
    _, found = graspologic_native.leiden_csr(
        graph.indptr.astype(np.int64),
        graph.indices.astype(np.int32, copy=False),
        graph.data.astype(np.float64),
        num_nodes,
        resolution=resolution,
        iterations=iterations,
        seed=int(rng.integers(2**63)),
    )
    return np.fromiter((found[node] for node in range(num_nodes)), np.int32, num_nodes)


def _merge_smallest(graph: sparse.csr_array, labels: np.ndarray, count: int) -> np.ndarray:
    """Merges each community past the `count` largest into one of those, if a path leads there."""
    labels = _relabel_by_size(labels)
    sizes = np.bincount(labels)
    ids = np.arange(len(sizes))
    members = build_membership_matrix(labels).T.tocsr()
    is_merged = labels >= count
    links = members[is_merged].T.tocsr() @ graph[is_merged] @ members
    # Discounting by size stops the largest community from absorbing all of them.
    links = links @ sparse.diags_array(sizes**-0.5)
    (propagated,) = _propagate_labels(links, np.where(ids < count, ids, -1)[None])
    return _relabel_by_size(np.where(propagated >= 0, propagated, ids)[labels])


def _limit_community_count(
    graph: sparse.csr_array, labels: np.ndarray, count: int, relations: sparse.csr_array
) -> np.ndarray:
    """Leaves at most `count` communities, pooling by relation those that cannot merge."""
    merged = _merge_smallest(graph, labels, count)
    if merged.max() < count:
        return merged
    num_pools = min(math.ceil(np.mean(merged >= count) * count), max(count // 10, 1))
    num_kept = count - num_pools
    merged = _merge_smallest(graph, labels, num_kept)
    is_pooled = merged >= num_kept
    top_relations = _find_row_argmax(build_membership_matrix(merged) @ relations)[merged[is_pooled]]
    merged[is_pooled] = num_kept + np.minimum(_relabel_by_size(top_relations), num_pools - 1)
    return _relabel_by_size(merged)


def _count_subject_relations(triples: np.ndarray, num_entities: int) -> sparse.csr_array:
    """Returns how often each entity is the subject of each relation."""
    subjects, relations, _ = triples.T
    return sparse.csr_array(
        (np.ones(len(triples), np.float32), (subjects, relations)),
        shape=(num_entities, relations.max() + 1),
    )


def _propagate_labels(links: sparse.csr_array, levels: np.ndarray) -> np.ndarray:
    """Fills the columns of -1 in `levels [num_levels, n]` from the nodes that they link to."""
    levels = levels.copy()
    is_new = levels[0] < 0
    new_nodes = np.flatnonzero(is_new)
    new_links = links[new_nodes].tocoo()
    is_labelled = ~is_new[new_links.col]
    targets, sources, weights = (
        new_nodes[new_links.row[is_labelled]],
        new_links.col[is_labelled],
        new_links.data[is_labelled],
    )
    if not len(targets):
        return levels
    for level in levels:
        totals = sparse.csr_array((weights, (targets, level[sources])))
        level[targets] = _find_row_argmax(totals)[targets]
        is_majority = level[sources] == level[targets]
        targets, sources, weights = targets[is_majority], sources[is_majority], weights[is_majority]

    lengths = links[new_nodes][:, new_nodes].power(-1)
    *_, nearest = csgraph.dijkstra(
        lengths,
        directed=False,
        indices=np.flatnonzero(levels[0, new_nodes] >= 0),
        return_predecessors=True,
        min_only=True,
    )
    levels[:, new_nodes[nearest >= 0]] = levels[:, new_nodes[nearest[nearest >= 0]]]
    return levels


def _remove_cut_edges(graph: sparse.csr_array, labels: np.ndarray) -> sparse.csr_array:
    """Returns `graph` without the edges that join different communities."""
    inside = graph.copy()
    inside.data *= np.repeat(labels, np.diff(graph.indptr)) == labels[graph.indices]
    inside.eliminate_zeros()
    return inside


def _find_row_argmax(matrix: sparse.csr_array) -> np.ndarray:
    """Returns the column of each row's largest entry; SciPy's loops over the rows in Python."""
    entries = matrix.tocoo()
    is_largest = entries.data == matrix.max(axis=1).toarray().ravel()[entries.row]
    columns = np.zeros(matrix.shape[0], np.int32)
    columns[entries.row[is_largest]] = entries.col[is_largest]
    return columns


def _relabel_by_size(labels: np.ndarray) -> np.ndarray:
    """Renumbers labels from 0 with no gaps, the most frequent first."""
    order = np.argsort(-np.bincount(labels), kind="stable")
    return np.argsort(order).astype(np.int32)[labels]
