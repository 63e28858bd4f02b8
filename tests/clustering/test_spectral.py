import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra import numpy as hnp
from hypothesis.strategies import integers
from sklearn.cluster import SpectralClustering
from sklearn.datasets import make_circles
from sklearn.metrics import adjusted_rand_score

from conformae_jax.clustering.spectral import spectral_clustering
from conformae_jax.errors import InputError

KEY = jax.random.key(0)


def test_rings_are_separated_as_scikit_learn_separates_them():
    rows, _ = make_circles(400, factor=0.4, noise=0.04, random_state=0)
    expected = SpectralClustering(2, gamma=60, random_state=0).fit_predict(rows)
    assert adjusted_rand_score(expected, spectral_clustering(KEY, rows, 2, normalize=False)) == 1


def test_landmarks_find_count_profiles_regardless_of_their_totals():
    rng = np.random.default_rng(0)
    truth = np.sort(rng.choice(6, 30_000, p=[0.5, 0.3, 0.1, 0.05, 0.04, 0.01]))
    profiles = np.eye(6).repeat(2, axis=1) + 0.05
    rows = rng.poisson(profiles[truth] * rng.uniform(20, 2000, (len(truth), 1)))
    labels = spectral_clustering(KEY, rows, 6, num_landmarks=250)
    assert adjusted_rand_score(truth, labels) > 0.99


@given(hnp.arrays(np.float32, (14, 3), elements=integers(0, 1)))
def test_equal_and_zero_rows_share_a_cluster_and_no_cluster_is_needlessly_empty(rows):
    labels = np.asarray(spectral_clustering(KEY, rows, 5))
    num_distinct = len(np.unique(rows, axis=0))
    assert len(np.unique(np.column_stack([rows, labels]), axis=0)) == num_distinct
    assert len(set(labels)) == min(num_distinct, 5)
    assert set(labels) <= set(range(5))


def test_too_few_landmarks_raise():
    with pytest.raises(InputError, match="`num_landmarks=2`"):
        spectral_clustering(KEY, np.eye(5), 3, num_landmarks=2)
