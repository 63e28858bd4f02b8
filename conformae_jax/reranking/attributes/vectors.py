"""The entities' attributes as unit vectors, and their nearest neighbours."""

import numpy as np

from conformae_jax.data.graph import Graph

_MAX_KNOTS, _MIN_KNOTS, _KNOT_BUDGET = 12, 2, 384
# Above this many rows, neighbours are sought within the leaves of a tree of median splits.
_MAX_LEAF_SIZE, _CHUNK_SIZE = 48_000, 512


def find_knots(graph: Graph) -> np.ndarray:
    """Returns `[num_features, num_knots]`, evenly spaced quantiles of each numeric feature."""
    columns = list((graph.features or {}).values())
    count = np.clip(_KNOT_BUDGET // max(len(columns), 1), _MIN_KNOTS, _MAX_KNOTS)
    knots = np.zeros((len(columns), count), np.float32)
    for row, values in zip(knots, columns, strict=True):
        if len(distinct_values := np.unique(values[np.isfinite(values)])):
            row[:] = np.quantile(distinct_values.astype(np.float64), np.linspace(0, 1, count))
    return knots


def build_vectors(graph: Graph, knots: np.ndarray) -> dict[str, np.ndarray]:
    """Returns float32 `[num_entities, size]` for "text" and "features", where the graph has them.

    A number is spread over its nearest knots, so the dot product measures closeness in rank and is
    independent of units. A row is zero for an entity without the attribute.
    """
    vectors = {}
    if graph.text_vectors is not None:
        vectors["text"] = graph.text_vectors.astype(np.float32)
    if graph.features:
        indices, blocks = np.arange(knots.shape[1], dtype=np.float32), []
        for values, row in zip(graph.features.values(), knots, strict=True):
            distances = np.interp(values, row, indices).astype(np.float32)[:, None] - indices
            blocks.append(np.nan_to_num(np.exp(-(distances**2))))
        rows = np.hstack(blocks)
        vectors["features"] = rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-9)
    return vectors


def find_nearest_pairs(vectors: np.ndarray, count: int, first_row: int = 0) -> np.ndarray:
    """Returns int `[n, 3]`, rows `(row, rank, neighbour)` for the nonzero rows from `first_row`."""
    pairs, pending = [np.zeros((0, 3), int)], [np.flatnonzero(vectors.any(axis=1))]
    while pending:
        members = pending.pop()
        rows, sources = vectors[members], np.flatnonzero(members >= first_row)
        if len(sources) * len(members) > _MAX_LEAF_SIZE**2:
            sample = rows[:: len(rows) // 2048]
            axis = np.linalg.svd(sample - sample.mean(axis=0), False)[2][0]
            pending += np.array_split(members[np.argsort(rows @ axis, kind="stable")], 2)
            continue
        for start in range(0, len(sources), _CHUNK_SIZE):
            chunk = sources[start : start + _CHUNK_SIZE]
            cosines, nearest = rows[chunk] @ rows.T, chunk
            for rank in range(min(count, len(members) - 1)):
                cosines[np.arange(len(chunk)), nearest] = -np.inf
                nearest = cosines.argmax(axis=1)
                pairs.append(np.stack([members[chunk], 0 * chunk + rank, members[nearest]], 1))
    return np.concatenate(pairs)
