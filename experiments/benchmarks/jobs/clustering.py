"""K-means and spectral clustering, ours and scikit-learn's, on the same rows."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from conformae_jax.data.features import path_features
from conformae_jax.datasets.loading import load_graph
from conformae_jax.evaluation.cluster_metrics import compute_nmi
from experiments.benchmarks.timing import time_calls

_DIMENSIONS = 32
# Wide enough for the clusters to overlap, so that no method is perfect.
_SPREAD = 1.2


def time_clustering(
    method: str, data: str | int, num_clusters: int, repeats: int
) -> dict[str, Any]:
    """Times `method` on a graph's path features, or on a number of rows with planted clusters."""
    true_labels = None
    if isinstance(data, str):
        graph = load_graph(data)
        rows = path_features(0, graph.train, graph.num_entities, graph.num_relations)
    else:
        rng = np.random.default_rng(0)
        true_labels = rng.integers(num_clusters, size=data)
        centers = rng.standard_normal((num_clusters, _DIMENSIONS), np.float32)
        rows = centers[true_labels] + _SPREAD * rng.standard_normal((data, _DIMENSIONS), np.float32)
    rows /= np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)
    make_clusterer = _make_jax_clusterer if method.startswith("our") else _make_sklearn_clusterer
    clusterer = make_clusterer(method, num_clusters)
    labels, seconds = time_calls(lambda: np.asarray(clusterer(rows)), repeats)
    inertia = sum(np.var(rows[labels == x], axis=0).sum() * np.mean(labels == x) for x in {*labels})
    return {
        **seconds,
        "shape": f"{len(rows):,} x {rows.shape[1]}",
        "inertia": float(inertia),
        "nmi": float("nan") if true_labels is None else compute_nmi(labels, true_labels),
    }


def _make_jax_clusterer(method: str, num_clusters: int) -> Callable[[np.ndarray], Any]:
    import jax

    from conformae_jax.clustering.kmeans import kmeans
    from conformae_jax.clustering.spectral import spectral_clustering

    clusterer: Any = {"our_kmeans": kmeans, "our_spectral": spectral_clustering}[method]
    return functools.partial(clusterer, jax.random.key(0), num_clusters=num_clusters)


def _make_sklearn_clusterer(method: str, num_clusters: int) -> Callable[[np.ndarray], Any]:
    from sklearn.cluster import KMeans, SpectralClustering

    estimator = {
        "kmeans": KMeans,
        "spectral": SpectralClustering,
        "sparse_spectral": functools.partial(
            SpectralClustering, affinity="nearest_neighbors", eigen_solver="lobpcg", n_jobs=-1
        ),
    }[method]
    return estimator(num_clusters, random_state=0).fit_predict
