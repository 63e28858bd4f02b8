"""The relations that form trees, such as "is a" and "part of", found from the triples alone.

Where they are a large share of a graph, as in WordNet or an ontology, signatures say little, and an
entity's type is the subtree that it is in. A *forest* is an array of each entity's parent, or -1.
Every walk up a forest uses pointer doubling, so its depth does not matter.
"""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csgraph

from conformae_jax.clustering.matrices import build_indicator, select_top_per_group
from conformae_jax.data.edges import build_edges

# A direction that leads to parents has this many children for each parent, and this share of its
# edges end at an entity that has a parent too.
_MIN_BRANCHING, _MIN_CHAINED_SHARE = 1.5, 0.3
# The share of its edges that lead to an ancestor, after each entity keeps one parent.
_MIN_TREE_SHARE, _MAX_TESTED_DEPTH = 0.5, 16
_MIN_EDGE_SHARE, _MIN_EDGE_COUNT = 0.005, 8
# A direction with fewer parents is an attribute, even if its values have that attribute too.
_MIN_PARENT_COUNT = 4
_MIN_DOMINANT_SHARE = 1 / 3
# For a direction such as "instance of": the share of its edges that attach a new leaf to the
# hierarchy, and their share of all the edges of those leaves.
_MIN_LEAF_SHARE, _MIN_LEAF_DEGREE_SHARE = 0.6, 0.2


class Hierarchy(NamedTuple):
    """The directions that lead from an entity to its parent.

    Attributes:
      forests: The directions of each forest. The first has the most frequent direction that forms a
        tree, and those that only add leaves to it, such as "instance of". Each other has one.
      is_dominant: Whether their relations have at least a third of the triples.
    """

    forests: tuple[tuple[int, ...], ...]
    is_dominant: bool

    @property
    def directions(self) -> tuple[int, ...]:
        """Those of all the forests, in order of precedence."""
        return tuple(direction for forest in self.forests for direction in forest)


def find_hierarchy(triples: np.ndarray, num_entities: int) -> Hierarchy:
    """Finds the directions that form trees, also with several parents or transitive closure."""
    edges = _build_proper_edges(triples)
    counts = np.bincount(edges[:, 1])
    by_direction = np.split(np.argsort(edges[:, 1], kind="stable"), np.cumsum(counts))
    min_count = max(_MIN_EDGE_SHARE * len(triples), _MIN_EDGE_COUNT)
    frequent = np.argsort(-counts, kind="stable")[: np.sum(counts >= min_count)].tolist()
    trees = [x for x in frequent if _is_tree_like(edges[by_direction[x]])]
    if not trees:
        return Hierarchy((), False)

    main_forest, is_inside = trees[:1], np.zeros(num_entities, bool)
    is_inside[edges[by_direction[trees[0]], ::2]] = True
    degrees = np.bincount(edges[:, 0], minlength=num_entities)
    for direction in (x for x in frequent if x not in trees):
        children, _, parents = edges[by_direction[direction]].T
        leaves = np.unique(children[~is_inside[children] & is_inside[parents]])
        if (
            len(leaves) >= _MIN_LEAF_SHARE * len(children)
            and len(leaves) >= _MIN_LEAF_DEGREE_SHARE * degrees[leaves].sum()
        ):
            main_forest.append(direction)
    edge_count = counts[main_forest + trees[1:]].sum()
    forests = (tuple(main_forest), *((x,) for x in trees[1:]))
    return Hierarchy(forests, bool(edge_count > _MIN_DOMINANT_SHARE * len(triples)))


def build_forest(triples: np.ndarray, num_entities: int, directions: tuple[int, ...]) -> np.ndarray:
    """Returns each entity's parent by the first of `directions` that it has, without cycles."""
    edges = _build_proper_edges(triples)
    forest = np.full(num_entities, -1)
    for direction in directions:
        parents = _select_parents(edges[edges[:, 1] == direction, ::2], num_entities)
        forest = np.where(forest < 0, parents, forest)
    return _break_cycles(forest)


def count_descendants(forest: np.ndarray) -> np.ndarray:
    """Returns the size of each entity's subtree, which includes the entity."""
    sizes, ancestors = np.ones(len(forest), np.int64), forest
    while (has_ancestor := ancestors >= 0).any():
        sizes += np.bincount(ancestors[has_ancestor], sizes[has_ancestor], len(forest)).astype(int)
        ancestors = np.where(has_ancestor, ancestors[ancestors], -1)
    return sizes


def find_marked_ancestors(forest: np.ndarray, is_marked: np.ndarray) -> np.ndarray:
    """Returns each entity's nearest marked ancestor, which may be the entity; -1 if it has none."""
    ancestors = np.where(is_marked | (forest < 0), np.arange(len(forest)), forest)
    while (ancestors[ancestors] != ancestors).any():
        ancestors = ancestors[ancestors]
    return np.where(is_marked[ancestors], ancestors, -1)


def cut_subtrees(forest: np.ndarray, max_count: int) -> np.ndarray:
    """Labels the entities by at most `max_count` large subtrees; -1 outside all of them.

    A subtree is split at its root if it has more than `1 / sqrt(max_count)` of the entities, which
    leaves the sizes as unequal as the tree has them. The limit is halved until the count is met.
    """
    sizes, total = count_descendants(forest), len(forest)
    min_size, max_size = max(total / (20 * max_count), 2), total / max_count**0.5
    while True:
        is_root = (sizes >= min_size) & ((forest < 0) | (sizes[forest] > max_size))
        counts = np.bincount(find_marked_ancestors(forest, is_root) + 1, minlength=total + 1)[1:]
        count = np.sum(counts >= min_size)
        if count >= max_count or max_size <= 2 * total / max_count:
            break
        max_size /= 2
    roots = np.argsort(-counts, kind="stable")[: min(count, max_count)]
    labels = np.full(total + 1, -1)  # The last entry is that of ancestor -1.
    labels[roots] = np.arange(len(roots))
    return labels[find_marked_ancestors(forest, labels[:-1] >= 0)]


def _build_proper_edges(triples: np.ndarray) -> np.ndarray:
    return build_edges(triples[triples[:, 0] != triples[:, 2]])


def _is_tree_like(edges: np.ndarray) -> bool:
    """Returns whether the edges `[n, 3]` of one direction lead from children to parents."""
    entities, pairs = np.unique(edges[:, ::2], return_inverse=True)
    pairs = pairs.reshape(-1, 2)
    children, answers = pairs.T
    is_child = np.bincount(children, minlength=len(entities)) > 0
    parent_count = np.count_nonzero(np.bincount(answers))
    if (
        not _MIN_PARENT_COUNT <= parent_count <= is_child.sum() / _MIN_BRANCHING
        or is_child[answers].mean() < _MIN_CHAINED_SHARE
    ):
        return False
    forest = _break_cycles(_select_parents(pairs, len(entities)))
    ancestors, is_ancestor = children, np.zeros(len(pairs), bool)
    for _ in range(_MAX_TESTED_DEPTH):
        ancestors = np.where(ancestors < 0, -1, forest[ancestors])
        is_ancestor |= ancestors == answers
    return bool(is_ancestor.mean() >= _MIN_TREE_SHARE)


def _select_parents(pairs: np.ndarray, num_entities: int) -> np.ndarray:
    """Gives each child of `pairs [n, 2]` its most specific parent: that with fewest children."""
    children, answers = pairs.T
    best = select_top_per_group(children, -np.bincount(answers)[answers], 1)
    parents = np.full(num_entities, -1)
    parents[children[best]] = answers[best]
    return parents


def _break_cycles(parents: np.ndarray) -> np.ndarray:
    """Makes the first entity of each cycle a root."""
    children = np.flatnonzero(parents >= 0)
    links = build_indicator(children, parents[children], (len(parents), len(parents)))
    components = csgraph.connected_components(links, connection="strong")[1]
    _, first, sizes = np.unique(components, return_index=True, return_counts=True)
    forest = parents.copy()
    forest[first[sizes > 1]] = -1
    return forest
