"""Set operations on arrays of integer triples, by sorting one int64 key for each."""

import numpy as np

# Two relations count as inverses when each contains the mirrors of this fraction of the other.
_INVERSE_FRACTION = 0.8
# Two relations are partial inverses from these mirrored fractions of the smaller and of the larger.
_PARTIAL_INVERSE_FRACTIONS = (0.4, 0.2)


def _compute_bounds(*arrays: np.ndarray) -> tuple[int, ...]:
    """Returns the exclusive upper bound of each column over all `arrays`."""
    return tuple(
        max(int(triples[:, column].max(initial=0)) for triples in arrays) + 1 for column in range(3)
    )


def encode_row_keys(triples: np.ndarray, shape: tuple[int, ...] | None = None) -> np.ndarray:
    """Returns int64 `[n]` keys that are equal and ordered as the rows of `triples` are."""
    return np.ravel_multi_index(tuple(triples.T), shape or _compute_bounds(triples))


def drop_duplicates(triples: np.ndarray) -> np.ndarray:
    """Returns the first occurrence of each triple, in the given order."""
    keys = encode_row_keys(triples)
    ordered = np.sort(keys)
    if (ordered[1:] != ordered[:-1]).all():
        return triples
    return triples[np.sort(np.unique(keys, return_index=True)[1])]


def sort_unique_triples(triples: np.ndarray) -> np.ndarray:
    """Returns the distinct triples in sorted order, independent of the input's order."""
    shape = _compute_bounds(triples)
    keys = np.sort(encode_row_keys(triples, shape))
    keys = keys[np.diff(keys, prepend=-1) != 0]
    return np.stack(np.unravel_index(keys, shape), axis=1, dtype=np.int32)


def is_in(triples: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Returns bool `[len(triples)]`: whether each triple is among `others`."""
    if not len(others):
        return np.zeros(len(triples), bool)
    shape = _compute_bounds(triples, others)
    keys, sorted_keys = encode_row_keys(triples, shape), np.sort(encode_row_keys(others, shape))
    return sorted_keys.take(np.searchsorted(sorted_keys, keys), mode="clip") == keys


def find_rows(triples: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Returns int `[len(triples)]`: the first row of `others` equal to each triple, or -1."""
    if not len(others):
        return np.full(len(triples), -1)
    shape = _compute_bounds(triples, others)
    keys, other_keys = encode_row_keys(triples, shape), encode_row_keys(others, shape)
    order = np.argsort(other_keys, kind="stable")
    rows = order.take(np.searchsorted(other_keys[order], keys), mode="clip")
    return np.where(other_keys[rows] == keys, rows, -1)


def find_inverse_relations(triples: np.ndarray) -> list[tuple[int, int]]:
    """Finds the pairs of relations whose triples are mostly each other's mirrors.

    Args:
      triples: Distinct triples, `[n, 3]`.

    Returns:
      Sorted pairs `(first, second)` with `first <= second`. A symmetric relation is paired with
      itself.
    """
    pairs, mirror_counts, sizes = count_mirrors(triples)
    is_inverse = mirror_counts >= _INVERSE_FRACTION * sizes.max(axis=1)
    return sorted((first, second) for first, second in pairs[is_inverse].tolist())


def find_mirror_pairs(triples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Finds the relation pairs for which `(a, source, b)` is evidence of `(b, target, a)`.

    These are each relation that has a reciprocal triple, paired with itself, and full or partial
    inverses, such as `father_of` and `child_of`, in both orders.

    Returns:
      int `[n, 2]`, rows `(source, target)`; and float `[n]`, the fraction of the source's triples
      whose mirror the target has.
    """
    pairs, mirror_counts, sizes = count_mirrors(triples)
    minimum_counts = (np.sort(sizes, axis=1) * _PARTIAL_INVERSE_FRACTIONS).max(axis=1)
    is_reflexive = pairs[:, 0] == pairs[:, 1]
    is_inverse = ~is_reflexive & (mirror_counts >= minimum_counts)
    fractions, is_selected = mirror_counts[:, None] / sizes, is_reflexive | is_inverse
    return (
        np.concatenate([pairs[is_selected], pairs[is_inverse, ::-1]]),
        np.concatenate([fractions[is_selected, 0], fractions[is_inverse, 1]]),
    )


def generate_mirrors(triples: np.ndarray, pairs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Maps each `(a, source, b)` with `a != b` to `(b, target, a)`, for each of `pairs [n, 2]`.

    Returns:
      The row in `triples` of each mirror's origin, and the mirrors, int32 `[m, 3]`.
    """
    rows = np.flatnonzero(np.isin(triples[:, 1], pairs[:, 0]) & (triples[:, 0] != triples[:, 2]))
    rows = rows[np.argsort(triples[rows, 1], kind="stable")]
    starts, ends = np.searchsorted(triples[rows, 1], [pairs[:, 0], pairs[:, 0] + 1])
    rows = np.concatenate([rows[:0], *(rows[i:j] for i, j in zip(starts, ends, strict=True))])
    mirrors = triples[rows, ::-1]
    mirrors[:, 1] = np.repeat(pairs[:, 1], ends - starts)
    return rows, mirrors


def count_mirrors(triples: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Counts the triples `(a, first, b)` that have a mirror `(b, second, a)`, without self loops.

    Returns:
      The pairs with `first <= second` and a nonzero count, `[n, 2]`; their counts, `[n]`; and the
      triple counts of both relations, `[n, 2]`.
    """
    from scipy import sparse

    subjects, relations, objects = triples[triples[:, 0] != triples[:, 2]].T
    if not len(relations):
        return np.zeros((0, 2), int), np.zeros(0), np.zeros((0, 2), int)
    low, high = np.minimum(subjects, objects), np.maximum(subjects, objects)
    keys, counts = low.astype(np.int64) << 32 | high, np.bincount(relations)
    # Only an entity pair with several triples can have a mirror, and in a large graph few do.
    ordered = np.sort(keys)
    repeated = ordered[1:][ordered[1:] == ordered[:-1]]
    is_involved = np.zeros(int(high.max()) + 1, bool)
    is_involved[repeated >> 32] = True
    rows = np.flatnonzero(is_involved[low])
    subjects, relations, objects = subjects[rows], relations[rows], objects[rows]
    pairs = np.unique(keys[rows], return_inverse=True)[1]

    def build_incidence(mask: np.ndarray) -> sparse.csr_array:
        coordinates = (pairs[mask], relations[mask])
        return sparse.csr_array(
            (np.ones(mask.sum()), coordinates), (pairs.max(initial=0) + 1, len(counts))
        )

    one_way = build_incidence(subjects < objects).T @ build_incidence(subjects > objects)
    shared = sparse.triu(one_way + one_way.T).tocoo()
    relation_pairs = np.stack([shared.row, shared.col], axis=1)
    return relation_pairs, shared.data, counts[relation_pairs]
