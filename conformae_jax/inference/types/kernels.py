"""The similarity of two entities: an exponential kernel over several kinds of features.

The kernel is `exp(sum(weight * (cosine - 1)))`, with a term for each kind. Which kinds predict
types differs between graphs, so the weights are chosen by leave-one-out error on the known types.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from conformae_jax.clustering.matrices import build_id_matrix, normalize_rows
from conformae_jax.concepts.hierarchy import build_forest, find_hierarchy
from conformae_jax.concepts.signatures import (
    build_answer_matrix,
    build_direction_matrix,
    compute_context,
    count_features,
)
from conformae_jax.inference.state import ModelState

RIDGE_PENALTY = 0.3
_CONTEXT_COMPONENTS = 128
_MAX_ANCESTORS = 12
_NUM_ROUNDS, _STEP_FACTORS = 2, (0.3, 3.0)
# A step must lower the error by this many standard errors, which few examples rarely do.
_MIN_STANDARD_ERRORS = 2


class Kernel(NamedTuple):
    """Unit or zero rows `[num_entities, size]` of each kind of feature, and each kind's weight."""

    features: list[np.ndarray | sparse.csr_array]
    weights: np.ndarray

    def select_entities(self, entities: np.ndarray) -> "Kernel":
        """Returns the kernel of these entities alone."""
        return self._replace(features=[rows[entities] for rows in self.features])

    def compute_cosines(self, other: "Kernel") -> np.ndarray:
        """Returns float32 `[num_kinds, n, m]`, between its entities and those of `other`."""
        products = (x @ y.T for x, y in zip(self.features, other.features, strict=True))
        return np.stack([x.toarray() if sparse.issparse(x) else x for x in products])

    def compute_logs(self, other: "Kernel") -> np.ndarray:
        """Returns the log of the kernel, float32 `[n, m]`."""
        return _combine_cosines(self.weights, self.compute_cosines(other))


def build_kernel(model: ModelState) -> Kernel:
    """Returns the kernel with its initial weights. It reads no concepts, so a baseline has one."""
    triples, count = model.trained_triples, model.graph.num_entities
    profiles = count_features(triples, count).build_profiles()
    weighted = [
        (normalize_rows(build_direction_matrix(triples, count).sign()), 0.2),
        (profiles, 0.4),
        (compute_context(model.config.seed, profiles, triples, _CONTEXT_COMPONENTS), 0.05),
        (normalize_rows(model.embeddings), 0.25),
        (_weigh_by_rarity(build_answer_matrix(triples, count)[0]), 0.05),
    ]
    if (hierarchy := find_hierarchy(triples, count)).directions:
        ancestors = _build_ancestor_features(build_forest(triples, count, hierarchy.directions))
        weighted.append((_weigh_by_rarity(ancestors), 1.0 if hierarchy.is_dominant else 0.1))
    if model.graph.text_vectors is not None:
        weighted.append((model.graph.text_vectors.astype(np.float32), 0.5))
    features, weights = zip(*weighted, strict=True)
    return Kernel(list(features), np.array(weights, np.float32))


def tune_weights(kernel: Kernel, targets: np.ndarray) -> np.ndarray:
    """Returns the weights after a coordinate search, for the entities' `targets [n, types]`."""
    cosines = kernel.compute_cosines(kernel)

    def compute_errors(weights: np.ndarray) -> np.ndarray:
        gram = np.exp(_combine_cosines(weights, cosines))
        precision = np.linalg.inv(gram + RIDGE_PENALTY * np.eye(len(gram), dtype=np.float32))
        return np.sum((precision @ targets / np.diag(precision)[:, None]) ** 2, axis=1)

    best, best_errors = kernel.weights, compute_errors(kernel.weights)
    for kind in list(range(len(best))) * _NUM_ROUNDS:
        for factor in _STEP_FACTORS:
            weights = best.copy()
            weights[kind] *= factor
            gains = best_errors - (errors := compute_errors(weights))
            if gains.mean() > _MIN_STANDARD_ERRORS * gains.std() / len(gains) ** 0.5:
                best, best_errors = weights, errors
                break
    return best


def _combine_cosines(weights: np.ndarray, cosines: np.ndarray) -> np.ndarray:
    return np.tensordot(weights, cosines, 1) - weights.sum()


def _weigh_by_rarity(has_feature: sparse.csr_array) -> sparse.csr_array:
    """Returns unit rows, weighted by inverse document frequency, of the shared features."""
    counts = has_feature.sum(axis=0)
    weights = np.log(has_feature.shape[0] / counts[counts > 1]).astype(np.float32)
    return normalize_rows(has_feature[:, counts > 1].multiply(weights).tocsr())


def _build_ancestor_features(forest: np.ndarray) -> sparse.csr_array:
    """Returns `[num_entities, num_entities]`, with a one at each entity and its near ancestors."""
    levels = [np.arange(len(forest))]
    for _ in range(_MAX_ANCESTORS):
        levels.append(np.where(levels[-1] < 0, -1, forest[levels[-1]]))
    return build_id_matrix(np.stack(levels, axis=1), len(forest))
