"""Indicator matrices and row operations, for NumPy and SciPy arrays on the host."""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np
from scipy import sparse

Rows = TypeVar("Rows", np.ndarray, sparse.csr_array)


def build_indicator(
    rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]
) -> sparse.csr_array:
    """Returns a float32 matrix with a one at each `(row, column)`, also if it is repeated."""
    return sparse.csr_array((np.ones(len(rows), bool), (rows, columns)), shape).astype(np.float32)


def build_membership_matrix(labels: np.ndarray) -> sparse.csr_array:
    """Returns `[labels.max() + 1, len(labels)]`, with a one for each label that is not -1."""
    members = np.flatnonzero(labels >= 0)
    return build_indicator(labels[members], members, (labels.max() + 1, len(labels)))


def build_id_matrix(ids: np.ndarray, num_columns: int) -> sparse.csr_array:
    """Returns `[len(ids), num_columns]`, with a one at each of a row's `ids` that is not -1."""
    return build_indicator(np.nonzero(ids >= 0)[0], ids[ids >= 0], (len(ids), num_columns))


def build_cover_matrix(cover: Sequence[np.ndarray], num_entities: int) -> sparse.csr_array:
    """Returns `[len(cover), num_entities]` for groups of entity ids, which may overlap."""
    groups = np.repeat(np.arange(len(cover), dtype=np.int32), [len(members) for members in cover])
    members = np.concatenate([np.zeros(0, np.int32), *cover]).astype(np.int32)
    return build_indicator(groups, members, (len(cover), num_entities))


def normalize_rows(rows: Rows) -> Rows:
    """Scales each row to length one; a row of zeros stays as it is."""
    lengths = np.sqrt((rows * rows).sum(axis=1))
    return sparse.diags_array(1 / np.where(lengths > 0, lengths, 1)) @ rows


def select_top_per_group(groups: np.ndarray, scores: np.ndarray, count: int) -> np.ndarray:
    """Returns the indices of each group's `count` highest scores, by group and the best first."""
    order = np.lexsort((-scores, groups))
    sizes = np.bincount(groups)
    return order[np.arange(len(order)) - np.repeat(np.cumsum(sizes) - sizes, sizes) < count]
