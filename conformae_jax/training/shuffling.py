"""A keyed permutation that each step evaluates for its own batch, so no order is stored."""

import jax
import jax.numpy as jnp
import numpy as np

from conformae_jax.backend import is_accelerator

ROUND_COUNT = 5


def permute_indices(round_keys: jax.Array, positions: jax.Array, size: int) -> jax.Array:
    """Returns the entries at `positions` of a pseudorandom permutation of `range(size)`.

    It is a Feistel network on a nearly square grid (Black and Rogaway 2002). Each round adds an
    offset modulo `size`, rotates every row by a hash of its index, and transposes the grid. Indices
    past the last whole row skip the last two operations, so no `size` needs a rejection loop.

    Args:
      round_keys: `[ROUND_COUNT]` PRNG keys.
      positions: Integers of any shape, each in `[0, size)`.
      size: Below 2**31.
    """
    column_bits = size.bit_length() // 2
    row_count, column_mask = np.uint32(size >> column_bits), np.uint32(2**column_bits - 1)

    def apply_round(indices: jax.Array, words: jax.Array) -> tuple[jax.Array, None]:
        indices += words[0] % np.uint32(size)
        indices = jnp.minimum(indices, indices - np.uint32(size))  # The difference is unsigned.
        rows = indices >> column_bits
        columns = (indices + _hash_integers(rows + words[-1])) & column_mask
        return jnp.where(rows < row_count, columns * row_count + rows, indices), None

    # An accelerator runs the unrolled rounds as one kernel. A CPU would compile them repeatedly.
    words, indices = jax.random.key_data(round_keys), positions.astype(jnp.uint32)
    return jax.lax.scan(apply_round, indices, words, unroll=is_accelerator())[0].astype(jnp.int32)


def _hash_integers(values: jax.Array) -> jax.Array:
    """Returns 16 well-mixed bits of each uint32."""
    values *= np.uint32(0x9E3779B1)
    return (values ^ (values >> 15)) * np.uint32(0x85EBCA6B) >> 16
