"""The candidates of a sampled softmax, shared by all the queries of a batch."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from conformae_jax.backend import is_accelerator
from conformae_jax.ops.triples import Triples, add_over_triples


class Candidates(NamedTuple):
    """The distinct rows that a step touches.

    Attributes:
      rows: int32 `[size]`, ascending, then padded with an id past the end of any table.
      positions: int32, the index in `rows` of each id of the batch.
      log_inclusion: `[size]`, each row's log inclusion probability; infinite on padding.
    """

    rows: jax.Array
    positions: jax.Array
    log_inclusion: jax.Array


def compute_log_inclusion(
    triples: Triples, num_rows: int, *, batch_size: int, num_negatives: int
) -> jax.Array:
    """Returns `[num_rows]`, each row's log probability of being among a step's candidates."""
    counts = add_over_triples(
        lambda counts, rows: counts.at[rows[:, ::2]].add(1.0, mode="drop"),
        jnp.zeros(num_rows),
        triples,
    )
    # Each triple that holds the row is in the batch with probability `batch_size / len(triples)`.
    batch_probability = min(batch_size / len(triples), 1 - 1e-6)
    draw_probability = min(num_negatives / num_rows, 1.0)
    miss_probability_minus_one = jnp.expm1(counts * np.log1p(-batch_probability))
    return jnp.log(draw_probability - (1 - draw_probability) * miss_probability_minus_one)


def sample_candidates(
    key: jax.Array, ids: jax.Array, log_inclusion: jax.Array, num_negatives: int
) -> Candidates:
    """Joins the batch's own `ids` with `num_negatives` uniform draws, without duplicates.

    The work does not depend on the number of rows.

    Args:
      key: A PRNG key.
      ids: int32 of any shape: the subjects and objects of the batch.
      log_inclusion: From `compute_log_inclusion`.
      num_negatives: With as many as there are rows, every row is drawn.
    """
    num_rows = len(log_inclusion)
    # One draw from each of equal strata, all shifted by one random offset: no row is drawn twice,
    # and all have the same probability.
    bounds = np.linspace(0, num_rows, min(num_negatives, num_rows) + 1).astype(np.int32)
    bits = jax.random.bits(key, (len(bounds),)) >> 1
    offset, stratum_offsets = bits[0].astype(jnp.int32) % num_rows, bits[1:].astype(jnp.int32)
    negatives = (bounds[:-1] + stratum_offsets % np.diff(bounds) + offset) % num_rows

    size = min(ids.size + len(negatives), num_rows)
    sampled_ids = jnp.sort(jnp.concatenate([ids.ravel(), negatives]), stable=False)
    padding = jnp.iinfo(jnp.int32).max
    is_duplicate = jnp.diff(sampled_ids, prepend=-1) == 0
    rows = jnp.sort(jnp.where(is_duplicate, padding, sampled_ids), stable=False)[:size]
    return Candidates(
        rows=rows,
        positions=jnp.searchsorted(
            rows, ids, method="scan_unrolled" if is_accelerator() else "scan"
        ),
        log_inclusion=log_inclusion.at[rows].get(mode="fill", fill_value=np.inf),
    )
