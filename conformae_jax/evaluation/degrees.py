"""The degree-only baseline, which shows how much of a metric the hubs alone would earn."""

import numpy as np

from conformae_jax.data.edges import build_edges
from conformae_jax.data.graph import Graph
from conformae_jax.data.queries import group_rows
from conformae_jax.data.triples import sort_unique_triples


def rank_by_degree(
    graph: Graph, triples: np.ndarray, allowed: np.ndarray | None = None, within_range: bool = False
) -> np.ndarray:
    """Returns `[n, 2]`, filtered ranks as from `rank_triples`, that ignore the query's entity.

    A candidate's score is the number of training triples in which it is on the sought side of the
    relation. Its total degree breaks ties.

    Args:
      graph: Its facts and `triples` are filtered.
      triples: int32 `[n, 3]`.
      allowed: bool `[num_entities]`, the only rivals; by default all.
      within_range: Whether a rival must have a score above zero.
    """
    edges, train = build_edges(triples), build_edges(graph.train)
    known = build_edges(sort_unique_triples(np.concatenate([graph.facts, triples])))
    train_rows, known_rows = dict(group_rows(train[:, 1])), dict(group_rows(known[:, 1]))
    degrees, ranks = graph.degrees, np.empty(len(edges))
    allowed = np.ones(graph.num_entities, bool) if allowed is None else allowed
    for direction, rows in group_rows(edges[:, 1]):
        counts = np.bincount(train[train_rows.get(direction, []), 2], minlength=len(degrees))
        is_rival = allowed & (counts > 0) if within_range else allowed
        scores = counts * (degrees.max() + 1) + degrees
        rival_scores = np.sort(scores[is_rival])
        filtered = known[known_rows[direction]]
        filtered = filtered[is_rival[filtered[:, 2]]].astype(np.int64)
        # These counts are ordered as the scores are, and are small enough to be part of a key.
        levels, filtered_levels = (
            _count_below(rival_scores, scores[x[:, 2]]) for x in (edges[rows], filtered)
        )
        keys, entities = (
            np.sort(filtered[:, 0] << 32 | filtered_levels),
            edges[rows, 0].astype(np.int64),
        )
        filtered_above = _count_below(keys, ((entities + 1) << 32) - 1)
        filtered_above -= _count_below(keys, entities << 32 | levels)
        ranks[rows] = 1 + (2 * len(rival_scores) - levels - filtered_above) / 2
    return ranks.reshape(2, -1).T


def _count_below(ordered: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Counts 2 for each element of `ordered` below each value, and 1 for each equal one."""
    return np.searchsorted(ordered, values, "left") + np.searchsorted(ordered, values, "right")
