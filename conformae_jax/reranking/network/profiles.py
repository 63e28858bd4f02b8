"""The concept features of a node: where its relations put it among the roles.

They are computed from the edges that the network sees. An entity's assigned role would reveal the
training triples that are withheld from it.
"""

import numpy as np
import scipy.sparse

from conformae_jax.clustering.matrices import build_membership_matrix, normalize_rows
from conformae_jax.data.edges import build_edges

PROFILE_SIZE = 26


def find_role_axes(triples: np.ndarray, roles: np.ndarray, num_relations: int) -> np.ndarray:
    """Returns `[2 * num_relations, PROFILE_SIZE - 2]`, the principal axes of the roles' means."""
    signatures = _build_signatures(triples, len(roles), num_relations)
    members = build_membership_matrix(roles)
    weights = 1 / np.sqrt(np.maximum(np.bincount(roles), 1))
    axes = np.linalg.svd(weights[:, None] * (members @ signatures).toarray(), False)[2].T
    return np.pad(axes, ((0, 0), (0, PROFILE_SIZE)))[:, : PROFILE_SIZE - 2].astype(np.float32)


def compute_profiles(triples: np.ndarray, num_entities: int, axes: np.ndarray) -> np.ndarray:
    """Returns `[num_entities, PROFILE_SIZE]`: coordinates along `axes`, and degree features.

    An entity in no triple gets the mean profile of those in one. It is a candidate only because a
    held-out triple contains it, which no feature may reveal.
    """
    degrees = np.bincount(triples[:, ::2].ravel(), minlength=num_entities)[:, None]
    coordinates = 2 * _build_signatures(triples, num_entities, len(axes) // 2) @ axes
    profiles = np.hstack([coordinates, np.log1p(degrees) - 2, 1 / np.maximum(degrees, 1)])
    profiles[degrees[:, 0] == 0] = profiles[degrees[:, 0] == degrees[degrees > 0].min()].mean(0)
    return profiles.astype(np.float32)


def _build_signatures(
    triples: np.ndarray, num_entities: int, num_relations: int
) -> scipy.sparse.csr_array:
    """Returns unit rows that grow with the log of each entity's count in each direction."""
    entities, directions, _ = build_edges(triples).T
    shape = (num_entities, 2 * num_relations)
    counts = scipy.sparse.csr_array((np.ones(len(entities), "f"), (entities, directions)), shape)
    return normalize_rows(counts.log1p())
