"""The largest entries of wide rows, without sorting them."""

import math

import jax
import jax.numpy as jnp

from conformae_jax.backend import is_accelerator

_MIN_GROUP_SIZE = 4


def select_largest(values: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
    """Returns `jax.lax.top_k(values, k)` for `values [batch, n]` that are not NaN.

    For a large `k`, an accelerator sorts whole rows. But the `k` largest entries lie in the `k`
    groups of columns with the largest maxima, so two short sorts are enough.
    """
    group_size = math.isqrt(values.shape[1] // k)
    if group_size < _MIN_GROUP_SIZE or not is_accelerator():
        return _select_directly(values, k)
    padding = ((0, 0), (0, -values.shape[1] % group_size))
    groups = jnp.pad(values, padding, constant_values=-jnp.inf).reshape(len(values), -1, group_size)
    # In ascending order, so that equal values come in the order of their columns.
    group_ids = jnp.sort(_select_directly(groups.max(axis=2), k)[1], axis=1)
    columns = (group_ids[:, :, None] * group_size + jnp.arange(group_size)).reshape(len(values), -1)
    shortlist = jnp.take_along_axis(values, columns, axis=1, mode="fill", fill_value=-jnp.inf)
    largest, positions = _select_directly(shortlist, k)
    return largest, jnp.take_along_axis(columns, positions, axis=1)


def _select_directly(values: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
    # Without barriers XLA turns a sliced top-k into a full sort; with one for both, it crashes.
    largest, columns = map(jax.lax.optimization_barrier, jax.lax.top_k(values, k))
    return largest, columns
