"""Prefix sums that compile quickly, and sums by index that give the same bits in every run.

A GPU adds the updates of a scatter in any order, and floating-point addition is not associative.
So on an accelerator, updates with equal indices are first summed by a matrix product, and each
row of the result then receives one update. A CPU's scatter is sequential.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import PrecisionLike

from conformae_jax.backend import is_accelerator

_CHUNK_SIZE = 4096
_PREFIX_BLOCK_SIZE, _MAX_SINGLE_PREFIX_BLOCK = 32, 128


def accumulate_counts(counts: jax.Array) -> jax.Array:
    """Returns the cumulative sums of int32 `counts` along the last axis.

    On a CPU, XLA compiles about eight kernels for each `cumsum`, and none for a matrix product.
    """
    if is_accelerator():
        return jnp.cumsum(counts, axis=-1)
    *batch_shape, size = counts.shape
    if size <= _MAX_SINGLE_PREFIX_BLOCK:
        return counts @ np.tri(size, dtype=np.int32).T.copy()
    padded = jnp.pad(counts, [*[(0, 0)] * len(batch_shape), (0, -size % _PREFIX_BLOCK_SIZE)])
    blocks = accumulate_counts(padded.reshape(-1, _PREFIX_BLOCK_SIZE))
    blocks = blocks.reshape(*batch_shape, -1, _PREFIX_BLOCK_SIZE)
    starts = accumulate_counts(blocks[..., -1]) - blocks[..., -1]
    return (blocks + starts[..., None]).reshape(*batch_shape, -1)[..., :size]


def add_rows(
    table: jax.Array, indices: jax.Array, rows: jax.Array, precision: PrecisionLike = "highest"
) -> jax.Array:
    """Returns `table.at[indices].add(rows)`, where an index past the end adds nothing.

    Args:
      table: `[num_rows, width]`.
      indices: int `[n]`, not negative.
      rows: `[n, width]`, all finite.
      precision: Of the matrix product on an accelerator.
    """
    if not is_accelerator():
        return table.at[indices].add(rows, mode="drop")
    if len(table) <= min(len(indices), _CHUNK_SIZE):
        membership = (jnp.arange(len(table))[:, None] == indices).astype(rows.dtype)
        if membership.size <= 16 * _CHUNK_SIZE**2:
            return table + jnp.matmul(membership, rows, precision=precision)
    if len(indices) > _CHUNK_SIZE:
        return add_table_rows(table, indices, rows, jnp.arange(len(indices)), precision)
    is_equal = indices[:, None] == indices
    is_repeat = jnp.tril(is_equal, -1).any(axis=1)
    sums = jnp.matmul(is_equal.astype(rows.dtype), rows, precision=precision)
    return table.at[jnp.where(is_repeat, len(table), indices)].add(sums, mode="drop")


def add_table_rows(
    table: jax.Array,
    indices: jax.Array,
    source: jax.Array,
    source_indices: jax.Array,
    precision: PrecisionLike = "highest",
) -> jax.Array:
    """Returns `add_rows(table, indices, source[source_indices])`, gathering one chunk at a time."""
    size = min(_CHUNK_SIZE, len(indices))

    def split_chunks(ids: jax.Array) -> jax.Array:
        return jnp.pad(ids, (0, -len(ids) % size), constant_values=len(table)).reshape(-1, size)

    def add_chunk(table: jax.Array, chunk: tuple) -> tuple[jax.Array, None]:
        return add_rows(table, chunk[0], source.at[chunk[1]].get(mode="clip"), precision), None

    return jax.lax.scan(add_chunk, table, (split_chunks(indices), split_chunks(source_indices)))[0]


@jax.custom_vjp
def gather_rows(table: jax.Array, indices: jax.Array) -> jax.Array:
    """Returns `table[indices]` for indices in range, with a gradient that uses `add_rows`."""
    return table.at[indices].get(mode="promise_in_bounds")


def _gather_forward(table: jax.Array, indices: jax.Array) -> tuple[jax.Array, tuple]:
    return gather_rows(table, indices), (table, indices)


def _gather_backward(residuals: tuple, cotangent: jax.Array) -> tuple[jax.Array, None]:
    table, indices = residuals
    return add_rows(jnp.zeros_like(table), indices, cotangent, precision=None), None


gather_rows.defvjp(_gather_forward, _gather_backward)
