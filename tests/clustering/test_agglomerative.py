import numpy as np
import pytest
from scipy import sparse
from sklearn.cluster import AgglomerativeClustering

from conformae_jax.clustering import agglomerative
from conformae_jax.clustering.matrices import normalize_rows
from conformae_jax.evaluation.cluster_metrics import compute_nmi


def convert_rows(rows):
    return sparse.csr_array(normalize_rows(np.asarray(rows, np.float32)))


@pytest.mark.parametrize("num_clusters", [2, 7, 60])
def test_few_rows_get_exact_average_linkage(num_clusters):
    rows = np.random.default_rng(0).random((60, 9)) ** 3
    oracle = AgglomerativeClustering(num_clusters, metric="cosine", linkage="average")
    labels = agglomerative.cluster_rows(0, convert_rows(rows), num_clusters)
    assert compute_nmi(labels, oracle.fit_predict(rows)) == pytest.approx(1)


def test_a_large_class_stays_whole_when_the_centres_come_from_a_sample(monkeypatch):
    monkeypatch.setattr(agglomerative, "_SAMPLE_SIZE", 1000)
    monkeypatch.setattr(agglomerative, "_NUM_LEAVES", 100)
    classes = np.repeat([0, 1, 2], [2800, 150, 50])
    rows = np.eye(3, 12)[classes] + 0.3 * np.random.default_rng(0).random((3000, 12))
    labels = agglomerative.cluster_rows(0, convert_rows(rows), 3)
    assert compute_nmi(labels, classes) == pytest.approx(1)


def test_equal_rows_share_a_cluster_whatever_the_count():
    rows = convert_rows([[1, 0], [0, 1], [1, 0], [0, 1]])
    for count in (3, 5000):
        assert compute_nmi(agglomerative.cluster_rows(0, rows, count), [0, 1, 0, 1]) == 1
