"""Keys, groups and conversions of edges on the host. `edges` defines an edge and its query."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from conformae_jax.data.edges import decode_direction


class QueryRows(NamedTuple):
    """Edges that are packed by query, so that one pass over the entities serves several answers.

    Attributes:
      rows: int32 `[row_count, 2 + width]`, a query and its answers; unused slots are 0.
      row_indices: `[n]`, the row of each edge.
      columns: `[n]`, the index of each edge among the answers of its row.
    """

    rows: np.ndarray
    row_indices: np.ndarray
    columns: np.ndarray


def pack_by_query(edges: np.ndarray, width: int) -> QueryRows:
    """Gives each distinct query of `edges [n, 3]` as many rows of `width` answers as it needs."""
    keys = encode_query_keys(edges)
    order = np.argsort(keys, kind="stable")
    slots = (np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])) % width
    row_indices, columns = np.empty((2, len(edges)), np.int64)
    row_indices[order], columns[order] = np.cumsum(slots == 0) - 1, slots
    rows = np.zeros((np.sum(slots == 0), 2 + width), np.int32)
    rows[row_indices, :2], rows[row_indices, 2 + columns] = edges[:, :2], edges[:, 2]
    return QueryRows(rows, row_indices, columns)


def encode_query_keys(queries: np.ndarray) -> np.ndarray:
    """Returns int64 `[n]`, ordered by direction and then by entity, for any size of graph."""
    return queries[:, 1].astype(np.int64) << 32 | queries[:, 0]


def reverse_edges(edges: np.ndarray) -> np.ndarray:
    """Returns the edges of the same triples that seek their other side."""
    return edges[:, ::-1] ^ np.array([0, 1, 0], edges.dtype)


def convert_to_triples(edges: np.ndarray) -> np.ndarray:
    """Returns the triple `(subject, relation, object)` that each edge is read from."""
    relations, is_inverse = decode_direction(edges[:, 1])
    triples = np.where(is_inverse[:, None], edges[:, ::-1], edges)
    triples[:, 1] = relations
    return triples


def group_rows(labels: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yields each distinct label, in ascending order, with the indices of its rows."""
    order = np.argsort(labels, kind="stable")
    distinct, starts = np.unique(labels[order], return_index=True)
    return zip(distinct.tolist(), np.split(order, starts[1:]), strict=False)
