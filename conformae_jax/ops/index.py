"""An index from queries to their answers, of a size linear in the edges. `lookups` reads it."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import jax
import numpy as np
from flax import struct
from jax.sharding import Mesh

from conformae_jax import sharding
from conformae_jax.data.edges import encode_direction

# `index_triples` sorts one range of entities at a time, and scans the triples once for each.
_MIN_RANGE_EDGES, _MAX_RANGE_COUNT, _SAMPLES_PER_RANGE = 2**19, 64, 1024


class Index(struct.PyTreeNode):
    """Distinct edges `(entity, direction, answer)` in ascending order, as compressed rows.

    Attributes:
      offsets: int32 `[num_entities + 1]`, where each entity's edges start.
      directions: int32 `[num_edges + 1]`. The last entry is padding, as in the next two.
      answers: int32 `[num_edges + 1]`.
      counts: uint16 `[num_edges + 1]`, how often each edge was given, up to 65,535.
      mesh: The devices that those three columns are split over, with more padding; or None.
    """

    offsets: jax.Array
    directions: jax.Array
    answers: jax.Array
    counts: jax.Array
    mesh: Mesh | None = struct.field(pytree_node=False, default=None)


def index_triples(
    triples: np.ndarray, num_entities: int, *, mesh: Mesh | None = None, min_size: int = 0
) -> Index:
    """Indexes both sides of `triples`: the filter of known facts for ranks and predictions.

    Args:
      triples: int `[n, 3]`.
      num_entities: Over all splits.
      mesh: Devices to split the edge columns over. A host stores only its own positions.
      min_size: With `mesh`, pads the columns, so that indexes share compiled programs.
    """
    triples = np.asarray(triples)
    size = sharding.pad_row_count(max(2 * len(triples) + 1, min_size), mesh)
    return _build_index(_generate_edge_ranges(triples, num_entities), num_entities, size, mesh)


def index_edges(
    entities: np.ndarray, directions: np.ndarray, answers: np.ndarray, num_entities: int
) -> Index:
    """Indexes edges given as three columns of ids."""
    edge_range = (0, num_entities, entities, directions, answers)
    return _build_index([edge_range], num_entities, len(entities) + 1, None)


def _generate_edge_ranges(triples: np.ndarray, num_entities: int) -> Iterator[tuple]:
    """Yields `(start, stop, entities, directions, answers)` for consecutive ranges of entities."""
    range_count = min(2 * len(triples) // _MIN_RANGE_EDGES + 1, _MAX_RANGE_COUNT)
    sample = np.sort(triples[:: len(triples) // (_SAMPLES_PER_RANGE * range_count) + 1, ::2], None)
    quantiles = sample[np.arange(1, range_count) * len(sample) // range_count]
    bounds = np.unique([0, *quantiles, num_entities])
    entity_ranges = np.repeat(np.arange(len(bounds) - 1, dtype=np.uint8), np.diff(bounds))
    side_ranges = [entity_ranges[triples[:, column]] for column in (0, 2)]
    for number, (start, stop) in enumerate(itertools.pairwise(bounds)):
        forward, inverse = (triples.compress(x == number, axis=0) for x in side_ranges)
        entities, relations, answers = np.concatenate([forward, inverse[:, ::-1]]).T
        is_inverse = np.repeat([False, True], [len(forward), len(inverse)])
        yield start, stop, entities, encode_direction(relations, is_inverse), answers


def _build_index(ranges: Iterable[tuple], num_entities: int, size: int, mesh: Mesh | None) -> Index:
    """Sorts each range into columns of `size`. Without `mesh`, one entry of padding remains."""
    offsets, edge_count = np.zeros(num_entities + 1, np.int32), 0
    columns = [sharding.LocalRows((size,), x, mesh) for x in (np.int32, np.int32, np.uint16)]
    for start, stop, entities, directions, answers in ranges:
        num_directions, num_answers = (int(ids.max(initial=0)) + 1 for ids in (directions, answers))
        shape = (num_entities, num_directions, num_answers)
        keys, counts = np.unique(
            np.ravel_multi_index((entities, directions, answers), shape), return_counts=True
        )
        first_keys = np.arange(start, stop + 1) * num_directions * num_answers
        offsets[start : stop + 1] = edge_count + np.searchsorted(keys, first_keys)
        columns[0].write(edge_count, keys // num_answers % num_directions)
        columns[1].write(edge_count, keys % num_answers)
        columns[2].write(edge_count, np.minimum(counts, 2**16 - 1))
        edge_count += len(keys)
    arrays = []
    while columns:  # Each buffer is freed before the next is copied.
        array = columns.pop(0).build_array()
        arrays.append(array if mesh else jax.device_put(array[: edge_count + 1]))
    return Index(jax.device_put(offsets), *arrays).replace(mesh=mesh)


def join_indexes(indexes: Sequence[Index]) -> Index:
    """Returns one index, in which the entities of each follow those of the one before.

    A small one is padded to a round size, so that runs with other seeds share compiled programs.
    """

    def concatenate_parts(parts: Sequence[np.ndarray], end: int = 0) -> jax.Array:
        size = sum(len(part) - 1 for part in parts)
        padding = np.full(2 ** size.bit_length() - size if size < 2**22 else 1, end, parts[0].dtype)
        return jax.device_put(np.concatenate([*(part[:-1] for part in parts), padding]))

    offsets, *columns = zip(*(jax.tree.leaves(jax.device_get(x)) for x in indexes), strict=True)
    starts = np.cumsum([0, *(part[-1] for part in offsets)]).tolist()
    shifted = [part + start for part, start in zip(offsets, starts, strict=False)]
    return Index(concatenate_parts(shifted, starts[-1]), *map(concatenate_parts, columns))  # type: ignore[arg-type]


def pad_index(index: Index, size: int) -> Index:
    """Pads the edge columns to at least `size`, so that indexes share compiled programs."""
    if index.mesh:  # It has the `min_size` of `index_triples`.
        return index
    offsets, *columns = jax.tree.leaves(jax.device_get(index))
    padding = (0, max(size - len(index.answers), 0))
    return Index(*jax.device_put([offsets, *(np.pad(column, padding) for column in columns)]))
