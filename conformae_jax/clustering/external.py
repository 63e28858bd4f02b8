"""Adapts a clusterer from another library, such as scikit-learn."""

from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from conformae_jax.clustering import Clusterer
from conformae_jax.errors import InputError


class Estimator(Protocol):
    """An object with scikit-learn's clustering interface."""

    def fit_predict(self, features: np.ndarray, /) -> Any:
        """Returns an integer label for each row; a negative one marks noise."""


def from_estimator(estimator: Estimator) -> Clusterer:
    """Wraps `estimator` as a `Clusterer`, which runs on the host and so cannot be jitted.

    The estimator's own settings decide its randomness and its number of clusters: the key and
    `num_clusters` are ignored. Labels are renumbered from 0 with no gaps, and all noise makes one
    more cluster, the last, so there are `labels.max() + 1` of them.
    """
    if not callable(getattr(estimator, "fit_predict", None)):
        raise InputError(f"{estimator!r} has no fit_predict method; pass a clustering estimator.")

    def cluster(key: jax.Array, features: ArrayLike, num_clusters: int) -> jax.Array:
        rows = np.array(features)
        labels = np.asarray(estimator.fit_predict(rows))
        if labels.shape != (len(rows),):
            raise InputError(
                f"{estimator!r} returned shape {labels.shape} for {len(rows)} rows; "
                "its fit_predict must return one label per row."
            )
        labels = np.where(labels < 0, labels.max() + 1, labels)
        return jnp.asarray(np.unique(labels, return_inverse=True)[1], jnp.int32)

    return cluster
