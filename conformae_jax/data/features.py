"""Random-path features: an entity described by the relations on walks that start at it."""

import numpy as np

from conformae_jax.data.edges import build_edges
from conformae_jax.data.triples import encode_row_keys
from conformae_jax.errors import InputError

# The walks or counts in one chunk, which should fit in the CPU cache.
_CHUNK_ELEMENT_COUNT = 1 << 17


def path_features(
    seed: int,
    triples: np.ndarray,
    num_entities: int,
    num_relations: int,
    *,
    num_paths: int = 64,
    min_length: int = 2,
    max_length: int = 5,
    max_columns: int | None = None,
) -> np.ndarray:
    """Counts the relations traversed on random walks from each entity (the paper's appendix G.2).

    A step follows one of the current entity's triples, chosen uniformly, in either direction. The
    lengths of an entity's walks are spread evenly from `min_length` to `max_length`.

    Args:
      seed: Seeds the walks.
      triples: int `[n, 3]`, the training triples; their order does not matter.
      num_entities: The number of rows of the result. An entity in no triple gets zeros.
      num_relations: The number of relations.
      num_paths: The number of walks from each entity.
      min_length: The fewest steps of a walk.
      max_length: The most steps of a walk.
      max_columns: Bounds the width, and so the memory, on graphs with many relations. Where it is
        less than `2 * num_relations`, the most frequent directions get one column each in half of
        the columns, and the others share the rest.

    Returns:
      float32 `[num_entities, 2 * num_relations]`, or `max_columns` wide. Column
      `encode_direction(r, is_inverse)` counts the steps along relation `r` in that direction.
    """
    if num_paths < 1:
        raise InputError(f"`num_paths={num_paths}` must be at least 1.")
    if not 1 <= min_length <= max_length:
        raise InputError(
            f"Path lengths from {min_length} to {max_length} are invalid: the minimum must be "
            "at least 1 and at most the maximum."
        )
    if max_columns is not None and max_columns < 1:
        raise InputError(f"`max_columns={max_columns}` must be at least 1.")

    spans, edges = _build_adjacency(triples, num_entities, num_relations)
    width = 2 * num_relations
    if max_columns is not None and max_columns < width:
        counts = np.bincount(edges[:, 0], minlength=width)
        edges[:, 0] = _assign_shared_columns(counts, max_columns)[edges[:, 0]]
        width = max_columns
    quantiles = (np.arange(num_paths) + 0.5) / num_paths
    lengths = min_length + (quantiles * (max_length - min_length + 1)).astype(int)

    rng = np.random.default_rng(seed)
    features = np.zeros((num_entities, width), np.float32)
    connected = np.flatnonzero(spans[:, 1])
    chunk_size = max(1, _CHUNK_ELEMENT_COUNT // max(num_paths, width))
    for start in range(0, len(connected), chunk_size):
        origins = connected[start : start + chunk_size]
        features[origins] = _count_steps(rng, spans, edges, origins, lengths, width)
    return features


def _build_adjacency(
    triples: np.ndarray, num_entities: int, num_relations: int
) -> tuple[np.ndarray, np.ndarray]:
    """Lists each triple in both directions, sorted by the entity that it leaves.

    Returns:
      Each entity's `(first edge, degree)`, `[num_entities, 2]`, and each edge's
      `(column, destination)`, `[2 * n, 2]`. Each pair is contiguous, for cache locality.
    """
    shape = (num_entities, 2 * num_relations, num_entities)
    keys = encode_row_keys(build_edges(triples), shape)
    keys.sort()
    offsets = np.searchsorted(keys, np.arange(num_entities + 1) * shape[1] * shape[2])
    edges = np.empty((len(keys), 2), np.int32)
    edges[:, 1] = keys % num_entities
    keys //= num_entities
    edges[:, 0] = keys % shape[1]
    return np.stack([offsets[:-1], np.diff(offsets)], axis=1), edges


def _assign_shared_columns(counts: np.ndarray, width: int) -> np.ndarray:
    """Maps each directed relation to one of `width` columns, given how often each occurs."""
    ranks = np.argsort(np.argsort(-counts, kind="stable"))
    half = width // 2
    return np.where(ranks < half, ranks, half + (ranks - half) % (width - half))


def _count_steps(
    rng: np.random.Generator,
    spans: np.ndarray,
    edges: np.ndarray,
    origins: np.ndarray,
    lengths: np.ndarray,
    width: int,
) -> np.ndarray:
    """Walks once for each of `lengths` from each origin; returns counts `[origins, width]`."""
    counts = np.zeros(len(origins) * width, np.int64)
    row_starts = np.arange(len(origins)) * width
    positions = np.broadcast_to(origins, (len(lengths), len(origins)))
    for step in range(lengths.max()):
        span = spans.take(positions[: np.count_nonzero(lengths > step)], axis=0)
        choices = (rng.random(span.shape[:2]) * span[..., 1]).astype(np.int64)
        traversed = edges.take(span[..., 0] + choices, axis=0)
        counts += np.bincount((row_starts + traversed[..., 0]).ravel(), minlength=len(counts))
        positions = traversed[..., 1]
    return counts.reshape(-1, width)
