import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra import numpy as hnp
from hypothesis.strategies import integers
from scipy.spatial.distance import cdist
from sklearn.cluster import KMeans
from sklearn.datasets import make_blobs
from sklearn.metrics import adjusted_rand_score

from conformae_jax.clustering import kmeans
from conformae_jax.errors import InputError

KEY = jax.random.key(0)


@pytest.mark.parametrize("sample_size", [None, 700])
def test_inertia_matches_scikit_learn(sample_size):
    rows, _ = make_blobs(3001, 8, centers=40, cluster_std=3, random_state=0)
    result = kmeans.fit_kmeans(KEY, rows, 20, sample_size=sample_size)
    distances = cdist(rows, result.centers, "sqeuclidean")

    assert result.converged
    assert result.inertia < 1.02 * KMeans(20, n_init=3, random_state=0).fit(rows).inertia_
    assert result.inertia == pytest.approx(distances.min(axis=1).sum(), rel=1e-4)
    np.testing.assert_array_equal(result.labels, distances.argmin(axis=1))


@given(hnp.arrays(np.float32, (14, 2), elements=integers(0, 2)))
def test_equal_rows_share_a_cluster_and_no_cluster_is_needlessly_empty(rows):
    labels = np.asarray(kmeans.kmeans(KEY, rows, 5))
    num_distinct = len(np.unique(rows, axis=0))
    assert len(np.unique(np.column_stack([rows, labels]), axis=0)) == num_distinct
    assert len(set(labels)) == min(num_distinct, 5)
    assert set(labels) <= set(range(5))


def test_clusters_far_from_the_origin_are_found_under_jit():
    truth = np.arange(14) % 5
    rows = 1e5 + np.column_stack([truth, truth**2])
    labels = jax.jit(kmeans.kmeans, static_argnums=2)(KEY, rows, 5)
    assert labels.dtype == np.int32
    assert adjusted_rand_score(truth, labels) == 1


def test_empty_clusters_are_reseeded_at_rows_outside_the_sample():
    rows = np.zeros((500, 3))
    rows[[7, 250, 499]] = np.eye(3)
    result = kmeans.fit_kmeans(KEY, rows, 4, sample_size=5)
    assert sorted(np.bincount(result.labels)) == [1, 1, 1, 497]


def test_reaching_max_iterations_is_reported():
    rows = np.random.default_rng(0).normal(size=(200, 2))
    assert not kmeans.fit_kmeans(KEY, rows, 5, max_iterations=1, num_restarts=1).converged


def test_chunks_cover_every_row():
    rng = np.random.default_rng(0)
    rows, centers = rng.integers(99, size=(1300, 4)), rng.integers(99, size=(2000, 4))
    labels = kmeans.find_nearest_centers(rows.astype(np.float32), centers.astype(np.float32))
    np.testing.assert_array_equal(labels, cdist(rows, centers, "sqeuclidean").argmin(axis=1))


@pytest.mark.parametrize(("shape", "num_clusters"), [((3, 2), 4), ((3, 2), 0), ((3,), 2)])
def test_invalid_shapes_and_cluster_counts_raise(shape, num_clusters):
    with pytest.raises(InputError):
        kmeans.kmeans(KEY, np.ones(shape), num_clusters)
