"""Drops the links that repeat a better one: duplicates, mirrors and those of a frequent entity."""

import collections

import numpy as np

from conformae_jax.data.triples import find_inverse_relations, find_rows, generate_mirrors


class LinkSelector:
    """Selects among links of `relations`, whose inverses it finds in the `facts`."""

    def __init__(
        self, facts: np.ndarray, relations: np.ndarray, max_per_entity: int | None
    ) -> None:
        self.max_per_entity = max_per_entity
        inverses = find_inverse_relations(facts[np.isin(facts[:, 1], relations)])
        self._inverses = np.array(inverses, int).reshape(-1, 2)

    def select_rows(self, triples: np.ndarray) -> np.ndarray:
        """Returns the ascending rows to list of `triples [n, 3]`, which are ordered best first."""
        rows = np.flatnonzero(find_rows(triples, triples) == np.arange(len(triples)))
        rows = rows[~mark_mirror_duplicates(triples[rows], self._inverses)]
        if self.max_per_entity is None:
            return rows
        return rows[mark_within_limit(triples[rows], self.max_per_entity)]


def mark_mirror_duplicates(triples: np.ndarray, inverses: np.ndarray) -> np.ndarray:
    """Returns bool `[n]`: whether each triple has a mirror in an earlier row.

    Args:
      triples: `[n, 3]`.
      inverses: `[m, 2]`, pairs of relations from `find_inverse_relations`.
    """
    rows, mirrors = generate_mirrors(triples, np.concatenate([inverses, inverses[:, ::-1]]))
    mirror_rows = find_rows(mirrors, triples)
    return np.isin(np.arange(len(triples)), rows[(mirror_rows >= 0) & (mirror_rows < rows)])


def mark_within_limit(triples: np.ndarray, max_per_entity: int) -> np.ndarray:
    """Marks each triple whose entities are in fewer than `max_per_entity` earlier marked ones."""
    counts: collections.Counter[int] = collections.Counter()
    is_marked = np.zeros(len(triples), bool)
    for row, (subject, _, object_) in enumerate(triples.tolist()):
        if max(counts[subject], counts[object_]) < max_per_entity:
            is_marked[row] = True
            counts.update({subject, object_})
    return is_marked
