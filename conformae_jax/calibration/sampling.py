"""Samples of false triples, and importance samples of the queries that may lack an answer."""

import numpy as np

from conformae_jax.calibration.counts import QueryCounts
from conformae_jax.data.edges import build_edges
from conformae_jax.data.graph import Graph
from conformae_jax.data.queries import encode_query_keys
from conformae_jax.data.triples import find_mirror_pairs, generate_mirrors, is_in

# Without these, a triple of the wrong types would be unlike every false example.
_UNIFORM_FRACTION = 0.05
_MAX_DRAWS = 4
# The share of a sample of queries that goes to those with an absent mirror, at most.
_MIRROR_FRACTION = 0.3
_MIN_RECIPROCITY = 0.5


def corrupt_triples(
    rng: np.random.Generator,
    triples: np.ndarray,
    graph: Graph,
    uniform_fraction: float = _UNIFORM_FRACTION,
) -> tuple[np.ndarray, np.ndarray]:
    """Replaces one end of each triple by an entity that is on that side of the relation in train.

    A `uniform_fraction` of the replacements are any entity, as are those of the last attempt. A
    result is neither a fact nor a new self loop; a triple that gave none is left out.

    Returns:
      The corruptions; and which end of each is unchanged, 0 for the subject and 1 for the object.
    """
    keys = np.unique(encode_query_keys(build_edges(graph.train)))
    facts, results, kept_ends = graph.facts, [], []
    for fraction in (*[uniform_fraction] * (_MAX_DRAWS - 1), 1):
        ends = rng.integers(2, size=len(triples))
        directions = 2 * triples[:, 1].astype(np.int64) + ends
        low, high = np.searchsorted(keys, [directions << 32, (directions + 1) << 32])
        members = keys.take(rng.integers(low, np.maximum(high, low + 1)), mode="clip") & 2**32 - 1
        is_uniform = (rng.random(len(triples)) < fraction) | (low == high)
        corrupted = triples.copy()
        corrupted[np.arange(len(triples)), 2 * ends] = np.where(
            is_uniform, rng.integers(graph.num_entities, size=len(triples)), members
        )
        is_false = ~is_in(corrupted, facts) & (corrupted[:, 0] != corrupted[:, 2])
        results.append(corrupted[is_false])
        kept_ends.append(1 - ends[is_false])
        triples = triples[~is_false]
    return np.concatenate(results), np.concatenate(kept_ends)


def sample_queries(
    rng: np.random.Generator, graph: Graph, counts: QueryCounts, size: int
) -> tuple[np.ndarray, np.ndarray]:
    """Samples about `size` queries, in proportion to the answers that each is expected to lack.

    Queries with an absent mirror are few and hold many of the best links, so they get more.

    Returns:
      int32 `[n, 2]`, in the order of `encode_query_keys`; and the inclusion probability of each.
    """
    pairs, fractions = find_mirror_pairs(graph.train)
    mirrors = generate_mirrors(graph.train, pairs[fractions >= _MIN_RECIPROCITY])[1]
    mirrors = build_edges(mirrors[~is_in(mirrors, graph.facts)])
    mirror_inclusion = _MIRROR_FRACTION * size / max(len(mirrors), 1)
    remaining_size = size - min(_MIRROR_FRACTION * size, len(mirrors))
    queries, inclusions = [], []
    for direction in range(2 * graph.num_relations):
        if share := counts.get_entities(direction)[1].sum() / (2 * len(graph.train)):
            estimates = counts.estimate_all_missing(direction)
            inclusion = remaining_size * share * estimates / estimates.sum()
            inclusion[mirrors[mirrors[:, 1] == direction, 0]] += mirror_inclusion
            entities = np.flatnonzero(rng.random(len(inclusion)) < inclusion)
            queries.append(np.column_stack([entities, np.full_like(entities, direction)]))
            inclusions.append(np.minimum(inclusion[entities], 1))
    return np.concatenate(queries, dtype=np.int32), np.concatenate(inclusions)


def sample_rows(
    rng: np.random.Generator, weights: np.ndarray, size: int
) -> tuple[np.ndarray, np.ndarray]:
    """Priority sampling (Duffield et al. 2007) of `size` rows, in proportion to positive `weights`.

    Returns:
      The rows, and the inclusion probability of each.
    """
    priorities = weights / (1 - rng.random(len(weights)))
    rows, others = np.split(np.argsort(-priorities), [size])
    if not len(others):
        return rows, np.ones(len(rows))
    return rows, np.minimum(weights[rows] / priorities[others[0]], 1)
