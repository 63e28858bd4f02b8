"""Spectral clustering (Ng, Jordan and Weiss, 2001) through landmarks.

Each row spreads a unit of weight over the landmarks with a Gaussian kernel, whose bandwidth is the
row's distance to its nearest ones, so no scale needs choosing. With these weights as `Z`, the
affinity of the rows is `Z diag(column sums)^-1 Z^T`: the probability of walking from one to another
through a landmark. Its rows sum to one, so it is already normalised, and its eigenvectors follow
from a landmarks-by-landmarks matrix. As in Ng et al., the leading eigenvectors are scaled to unit
rows and clustered by k-means.

On a small graph every row is a landmark. On a large one the eigenvectors and centres are fitted on
a sample and all rows are then labelled in chunks, so time and memory are linear in the rows.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from conformae_jax.backend import jit_reproducibly
from conformae_jax.clustering import kmeans
from conformae_jax.clustering.kmeans import matmul
from conformae_jax.errors import InputError

_ROUNDING_ERROR = 1e-5


@jit_reproducibly(static_argnames=("num_clusters", "num_landmarks", "num_neighbors", "normalize"))
def spectral_clustering(
    key: jax.Array,
    features: ArrayLike,
    num_clusters: int,
    *,
    num_landmarks: int | None = None,
    num_neighbors: int | None = None,
    normalize: bool = True,
) -> jax.Array:
    """Groups rows that are joined by chains of near neighbours.

    Args:
      key: Seeds the sample, the landmarks and k-means.
      features: `[n, d]`. Equal rows share a cluster, so with fewer distinct rows than clusters
        some clusters stay empty.
      num_clusters: At most `n`.
      num_landmarks: At least `num_clusters`. By default 500, or 3 per cluster if more.
      num_neighbors: A row's bandwidth is its mean squared distance to this many nearest landmarks.
        By default 7, which follows thin shapes; with `normalize` 64, since counts are noisy.
      normalize: Whether to compare only the rows' directions, so that an entity's total count has
        no effect.

    Returns:
      int32 `[n]`, each in `[0, num_clusters)`.
    """
    rows = kmeans.validate_features(features, num_clusters)
    if num_landmarks is None:
        num_landmarks = max(500, 3 * num_clusters)
    if num_neighbors is None:
        num_neighbors = 64 if normalize else 7
    if num_landmarks < num_clusters or num_neighbors < 1:
        raise InputError(
            f"`num_landmarks={num_landmarks}` must be at least `num_clusters={num_clusters}`, and "
            f"`num_neighbors={num_neighbors}` at least 1."
        )
    rows = _normalize_rows(rows) if normalize else rows - rows.mean(axis=0)
    sample_key, landmark_key, kmeans_key = jax.random.split(key, 3)
    sample = kmeans.sample_rows(sample_key, rows, max(20_000, 20 * num_clusters))
    landmarks = sample
    if len(sample) > num_landmarks:
        landmarks = kmeans.seed_centers(landmark_key, sample, num_landmarks, num_trials=1)
    compute_weights = _build_landmark_kernel(landmarks, num_neighbors)

    weights = compute_weights(sample)
    projection = _compute_eigenvector_projection(weights, num_clusters)
    result = kmeans.fit_kmeans(
        kmeans_key, _normalize_rows(matmul(weights, projection)), num_clusters
    )
    if len(sample) == len(rows):
        return result.labels

    def label_chunk(chunk: jax.Array) -> jax.Array:
        return kmeans.find_nearest_centers(
            _normalize_rows(matmul(compute_weights(chunk), projection)), result.centers
        )

    return kmeans.map_chunks(label_chunk, rows, len(landmarks))


def _normalize_rows(rows: jax.Array) -> jax.Array:
    """Scales each row to length one; a row of zeros stays as it is."""
    lengths = jnp.linalg.norm(rows, axis=1, keepdims=True)
    return rows / jnp.where(lengths > 0, lengths, 1)


def _build_landmark_kernel(
    landmarks: jax.Array, num_neighbors: int
) -> Callable[[jax.Array], jax.Array]:
    """Returns a function from rows `[n, d]` to their weights `[n, m]` on `landmarks [m, d]`."""
    resolution = _ROUNDING_ERROR * jnp.mean(jnp.sum(landmarks**2, axis=1)) + 1e-30
    # Copies of a landmark would shrink the bandwidth there to zero and disconnect those rows.
    is_equal = kmeans.compute_squared_distances(landmarks, landmarks) <= resolution
    is_copy = jnp.tril(is_equal, -1).any(axis=1)

    def compute_weights(rows: jax.Array) -> jax.Array:
        similarity = jnp.where(
            is_copy, -jnp.inf, -kmeans.compute_squared_distances(rows, landmarks)
        )
        nearest, _ = jax.lax.top_k(similarity, min(num_neighbors, len(landmarks)))
        nearest = jax.lax.optimization_barrier(nearest)  # Or XLA sorts whole rows, to slice them.
        # A small cluster has few landmarks. Those of other clusters must not widen its bandwidth.
        third = nearest[:, :3].min(axis=1, keepdims=True)
        nearest = jnp.where(nearest > -jnp.inf, jnp.maximum(nearest, 10 * third), nearest)
        bandwidth = -jnp.mean(nearest, axis=1, keepdims=True, where=nearest > -jnp.inf)
        return jax.nn.softmax(similarity / (bandwidth + resolution), axis=1)

    return compute_weights


def _compute_eigenvector_projection(weights: jax.Array, num_vectors: int) -> jax.Array:
    """Returns the map `[m, num_vectors]` from `weights [n, m]` to the leading eigenvectors."""
    totals = weights.sum(axis=0)
    scale = jnp.where(totals > 0, jax.lax.rsqrt(totals), 0)[:, None]
    values, vectors = jnp.linalg.eigh(scale * matmul(weights.T, weights) * scale.T)
    values, vectors = values[-num_vectors:], vectors[:, -num_vectors:]
    # Past the number of distinct rows, an eigenvector is only rounding error.
    return scale * vectors * jnp.where(values > _ROUNDING_ERROR, jax.lax.rsqrt(values), 0)
