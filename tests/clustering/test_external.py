import jax
import numpy as np
import pytest
from sklearn.cluster import DBSCAN, AffinityPropagation
from sklearn.datasets import make_blobs
from sklearn.metrics import adjusted_rand_score

from conformae_jax.clustering.external import from_estimator
from conformae_jax.errors import InputError

KEY = jax.random.key(0)
ROWS, TRUTH = make_blobs(60, centers=[[0, 0], [9, 0], [0, 9]], cluster_std=0.4, random_state=0)


def test_affinity_propagation_chooses_its_own_number_of_clusters():
    labels = from_estimator(AffinityPropagation(damping=0.9, random_state=0))(
        KEY, jax.numpy.asarray(ROWS), 10
    )
    assert labels.dtype == np.int32
    assert set(labels.tolist()) == {0, 1, 2}
    assert adjusted_rand_score(TRUTH, labels) == 1


def test_dbscan_noise_is_the_last_cluster():
    labels = from_estimator(DBSCAN(eps=1.5))(KEY, np.vstack([[50, 50], [-50, 50], ROWS]), 3)
    assert labels[:2].tolist() == [3, 3]
    assert set(labels[2:].tolist()) == {0, 1, 2}
    assert adjusted_rand_score(TRUTH, labels[2:]) == 1


def test_all_noise_is_one_cluster():
    assert set(from_estimator(DBSCAN(eps=1e-9))(KEY, ROWS, 3).tolist()) == {0}


def test_an_object_without_fit_predict_raises():
    with pytest.raises(InputError, match="fit_predict"):
        from_estimator("dbscan")
