"""Signatures: each entity described by its directions, and by the hubs that it links to.

A *feature* is a direction ("subject of treats"), or a direction with one frequent answer
("profession: actor"). Roles, the taxonomy and type completion all compare entities by them.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from conformae_jax.clustering.matrices import build_indicator, normalize_rows
from conformae_jax.data.edges import build_edges

# These bound the width of dense cluster centres on a graph of any size.
_MAX_DIRECTIONS, _MAX_HUBS = 4096, 2048
_MIN_HUB_COUNT = 3
_MAX_HUB_WEIGHT = 0.65


class Signatures(NamedTuple):
    """How often each entity has each feature. The features that are directions come first.

    Attributes:
      counts: float32 `[num_entities, num_features]`.
      directions: int `[num_features]`.
      answers: int `[num_features]`, the hub; -1 for a direction alone.
    """

    counts: sparse.csr_array
    directions: np.ndarray
    answers: np.ndarray

    def build_profiles(self, hub_weight: float | None = None) -> sparse.csr_array:
        """Returns a float32 unit row for each entity, or zeros for one that has no feature.

        Args:
          hub_weight: The length of the hub features, relative to that of the directions. By
            default it grows with the share of the edges that end at a hub.
        """
        split, values = np.count_nonzero(self.answers < 0), self.counts.log1p()
        if hub_weight is None:
            totals = self.counts.sum(axis=0)
            hub_share = float(totals[split:].sum() / max(totals[:split].sum(), 1))
            hub_weight = _MAX_HUB_WEIGHT * hub_share**0.5
        parts = [normalize_rows(values[:, :split]), hub_weight * normalize_rows(values[:, split:])]
        return normalize_rows(sparse.hstack(parts, "csr", np.float32))


def count_features(triples: np.ndarray, num_entities: int) -> Signatures:
    """Returns the signatures of the entities in `triples`, int `[n, 3]`."""
    by_direction = build_direction_matrix(triples, num_entities)
    by_answer, pairs = build_answer_matrix(triples, num_entities)

    def select_frequent(counts: sparse.csr_array, limit: int, min_count: int) -> np.ndarray:
        totals = counts.sum(axis=0)
        return np.argsort(-totals, kind="stable")[: min(limit, np.sum(totals >= min_count))]

    directions = select_frequent(by_direction, _MAX_DIRECTIONS, 1)
    hubs = select_frequent(by_answer, _MAX_HUBS, _MIN_HUB_COUNT)
    return Signatures(
        sparse.hstack([by_direction[:, directions], by_answer[:, hubs]], "csr"),
        np.concatenate([directions, pairs[hubs, 0]]),
        np.concatenate([np.full(len(directions), -1), pairs[hubs, 1]]),
    )


def build_direction_matrix(triples: np.ndarray, num_entities: int) -> sparse.csr_array:
    """Returns float32 `[num_entities, num_directions]`: each entity's edges in each direction."""
    entities, directions, _ = build_edges(np.asarray(triples)).T
    entries = np.ones(len(entities), np.float32), (entities, directions)
    return sparse.csr_array(entries, (num_entities, directions.max(initial=0) + 1))


def build_answer_matrix(
    triples: np.ndarray, num_entities: int
) -> tuple[sparse.csr_array, np.ndarray]:
    """Returns the indicator `[num_entities, n]` of each (direction, answer), and those `[n, 2]`."""
    entities, directions, answers = build_edges(np.asarray(triples)).T
    keys = directions.astype(np.int64) * num_entities + answers
    keys, columns = np.unique(keys, return_inverse=True)
    matrix = build_indicator(entities, columns.astype(np.int32), (num_entities, len(keys)))
    return matrix, np.stack(np.divmod(keys, num_entities), axis=1)


def build_link_matrix(triples: np.ndarray, num_entities: int) -> sparse.csr_array:
    """Returns the symmetric float32 matrix of the number of triples between two entities."""
    entities, _, answers = build_edges(np.asarray(triples)).T
    entries = np.ones(len(entities), np.float32), (entities, answers)
    return sparse.csr_array(entries, (num_entities, num_entities))


def compute_context(
    seed: int, profiles: sparse.csr_array, triples: np.ndarray, size: int
) -> np.ndarray:
    """Returns unit rows `[num_entities, size]`: a random projection of the neighbours' profiles.

    It separates entities that have the same relations with different kinds of entities, such as
    the professions of musicians and those of actors.
    """
    links, rng = build_link_matrix(triples, profiles.shape[0]), np.random.default_rng(seed)
    projected = profiles @ rng.standard_normal((profiles.shape[1], size), np.float32)
    projected -= links.sum(axis=0) @ projected / links.sum()
    return normalize_rows(links @ projected)
