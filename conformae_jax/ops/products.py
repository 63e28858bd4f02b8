"""The matrix product behind every ranking, accurate to float32 on every device.

A GPU's tensor cores have no float32 mode, and its other units are about 15 times slower. So there
each operand is split into two float16 terms, which together have 22 significant bits, and one
product with float32 accumulation sums the three cross terms that are not negligible (Ootomo and
Yokota 2022). A TPU does the same with bfloat16 terms at `Precision.HIGHEST`.
"""

import jax
import jax.numpy as jnp

from conformae_jax.backend import is_gpu

HIGHEST = jax.lax.Precision.HIGHEST

_ALIGNMENT = 8
# Each row is scaled so that its largest magnitude is below 2**15; float16 overflows at 2**16.
_TOP_EXPONENT = 15


def multiply_rows(left: jax.Array, right: jax.Array) -> jax.Array:
    """Returns `left @ right.T` for float32 `[m, size]` and `[n, size]`."""
    if not is_gpu():
        return jnp.einsum("md,nd->mn", left, right, precision=HIGHEST)
    left_high, left_low, left_scale = _split_rows(left)
    right_high, right_low, right_scale = _split_rows(right)
    # The small terms come first, so that the accumulator does not round them away.
    products = jnp.einsum(
        "md,nd->mn",
        jnp.concatenate([left_low, left_high, left_high], axis=1),
        jnp.concatenate([right_high, right_low, right_high], axis=1),
        precision=HIGHEST,
        preferred_element_type=jnp.float32,
    )
    return products * left_scale * right_scale.T


def _split_rows(rows: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns float16 `high` and `low`, and powers of two `scale [n, 1]` for `high + low`."""
    rows = jnp.pad(rows, ((0, 0), (0, -rows.shape[1] % _ALIGNMENT)))
    peaks = jax.lax.stop_gradient(jnp.abs(rows).max(axis=1, keepdims=True))
    biased_exponents = jnp.maximum((peaks.view(jnp.int32) >> 23) - (_TOP_EXPONENT - 1), 1)
    scaled = rows * ((254 - biased_exponents) << 23).view(jnp.float32)
    # XLA may remove a conversion to float16 and back, but not `reduce_precision`.
    high = jax.lax.reduce_precision(scaled, exponent_bits=5, mantissa_bits=10)
    scale = (biased_exponents << 23).view(jnp.float32)
    return high.astype(jnp.float16), (scaled - high).astype(jnp.float16), scale
