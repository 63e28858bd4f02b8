"""K-means and spectral clustering."""

from collections.abc import Callable

import jax
from jax.typing import ArrayLike

Clusterer = Callable[[jax.Array, ArrayLike, int], ArrayLike]
"""`(key, features [n, d], num_clusters) -> labels`, int `[n]`."""
