"""Average-linkage clustering of many sparse rows, through spherical k-means.

K-means alone splits a large class into equal parts, while the sizes of real types are heavy-tailed.
So it only compresses the rows into about a thousand *leaves*, and average linkage merges those.
Time and memory are linear in the rows. The rows are sparse, so this uses SciPy and not JAX.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.cluster import hierarchy

from conformae_jax.clustering.matrices import build_membership_matrix, normalize_rows

_NUM_LEAVES, _MAX_LINKED_LEAVES = 1000, 4000
_SAMPLE_SIZE = 20_000
_NUM_ITERATIONS = 5
_CHUNK_ELEMENTS = 1 << 21
# A cosine distance below this is the rounding error of equal rows.
_ROUNDING_ERROR = 1e-5


class Dendrogram(NamedTuple):
    """A binary tree over groups of rows. The leaves come first, and a parent after its children.

    Attributes:
      leaves: int `[num_rows]`, each row's leaf.
      parents: int `[2 * num_leaves - 1]`; -1 for the root.
      heights: `[2 * num_leaves - 1]`, the mean cosine distance of a node's children; 0 for a leaf.
    """

    leaves: np.ndarray
    parents: np.ndarray
    heights: np.ndarray

    def cut_clusters(self, num_clusters: int) -> np.ndarray:
        """Returns each row's label after undoing the last `num_clusters - 1` merges."""
        num_nodes = len(self.parents) - num_clusters + 1
        tops = np.arange(len(self.parents))
        for node in reversed(range(len(tops))):
            if 0 <= self.parents[node] < num_nodes:
                tops[node] = tops[self.parents[node]]
        return np.unique(tops[self.leaves], return_inverse=True)[1]

    def build_leaf_mask(self) -> np.ndarray:
        """Returns bool `[num_nodes, num_leaves]`: the leaves under each node."""
        mask = np.eye(len(self.parents), (len(self.parents) + 1) // 2, dtype=bool)
        for node, parent in enumerate(self.parents[:-1]):
            mask[parent] |= mask[node]
        return mask


def cluster_rows(seed: int, rows: sparse.csr_array, num_clusters: int) -> np.ndarray:
    """Returns labels `[n]` for unit `rows`; fewer than `num_clusters` if too few rows differ."""
    if num_clusters >= _MAX_LINKED_LEAVES:
        return _fit_spherical_kmeans(seed, rows, num_clusters)
    num_leaves = min(max(_NUM_LEAVES, 2 * num_clusters), _MAX_LINKED_LEAVES)
    return build_dendrogram(seed, rows, num_leaves).cut_clusters(num_clusters)


def build_dendrogram(
    seed: int, rows: sparse.csr_array, num_leaves: int = _NUM_LEAVES
) -> Dendrogram:
    """Clusters at least one of the unit `rows`. Equal rows share a leaf.

    Each leaf counts once in the linkage whatever its size, so a dense class does not absorb others.
    """
    leaves = _fit_spherical_kmeans(seed, rows, num_leaves)
    centers = normalize_rows((build_membership_matrix(leaves) @ rows).toarray())
    count = len(centers)
    parents, heights = np.full(2 * count - 1, -1), np.zeros(2 * count - 1)
    if count > 1:
        distances = np.maximum(1 - (centers @ centers.T)[np.triu_indices(count, 1)], 0)
        merges = hierarchy.linkage(distances.astype(np.float64), "average")
        parents[merges[:, :2].astype(int)] = np.arange(count, 2 * count - 1)[:, None]
        heights[count:] = merges[:, 2]
    return Dendrogram(leaves, parents, heights)


def _fit_spherical_kmeans(seed: int, rows: sparse.csr_array, num_clusters: int) -> np.ndarray:
    """Returns labels `[n]` without gaps. The centres are fitted on a sample of the rows."""
    rng, sample = np.random.default_rng(seed), rows
    if rows.shape[0] > (size := max(_SAMPLE_SIZE, 2 * num_clusters)):
        sample = rows[np.sort(rng.choice(rows.shape[0], size, replace=False))]
    centers = _seed_centers(rng, sample, num_clusters)
    for _ in range(_NUM_ITERATIONS):
        members = build_membership_matrix(_find_nearest_centers(sample, centers))
        centers = normalize_rows((members @ sample).toarray())
    return _find_nearest_centers(rows, centers)


def _seed_centers(rng: np.random.Generator, rows: sparse.csr_array, count: int) -> np.ndarray:
    """K-means++. It stops before `count` centres when every row equals one of them."""
    distances = np.ones(rows.shape[0])
    centers: list[np.ndarray] = []
    while len(centers) < count and distances.any():
        cumulative = np.cumsum(distances)
        index = np.searchsorted(cumulative, rng.random() * cumulative[-1], side="right")
        span = slice(*rows.indptr[index : index + 2])
        centers.append(np.zeros(rows.shape[1], np.float32))
        centers[-1][rows.indices[span]] = rows.data[span]
        distances = np.minimum(distances, 1 - rows @ centers[-1])
        distances[distances < _ROUNDING_ERROR] = distances[index] = 0
    return np.stack(centers)


def _find_nearest_centers(rows: sparse.csr_array, centers: np.ndarray) -> np.ndarray:
    """Returns each row's nearest centre, renumbered without the centres that have no row."""
    columns, step = np.ascontiguousarray(centers.T), max(_CHUNK_ELEMENTS // len(centers), 1)
    starts = range(0, rows.shape[0], step)
    labels = np.concatenate([(rows[i : i + step] @ columns).argmax(axis=1) for i in starts])
    return np.unique(labels, return_inverse=True)[1]
