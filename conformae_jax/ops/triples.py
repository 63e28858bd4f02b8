"""Triples that are split by rows over a mesh, and operations that also accept a plain array."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.sharding import Mesh

from conformae_jax import sharding

# Past the end of any table, also after `encode_direction`, so that scatters drop it.
_PADDING_ID = 2**30 - 1


class ShardedTriples(struct.PyTreeNode):
    """The concatenation of `blocks`, which is never computed: it would move rows between devices.

    Attributes:
      blocks: Each is int32 `[rows, 3]`, split over `mesh` and padded with ids out of range.
      counts: The number of triples in each block.
      mesh: The devices.
    """

    blocks: tuple[jax.Array, ...]
    counts: tuple[int, ...] = struct.field(pytree_node=False)
    mesh: Mesh = struct.field(pytree_node=False)

    def __len__(self) -> int:
        return sum(self.counts)

    @property
    def shape(self) -> tuple[int, int]:
        """That of the array that it represents."""
        return len(self), 3


Triples: TypeAlias = jax.Array | ShardedTriples


def shard_triples(triples: jax.Array | np.ndarray, mesh: Mesh | None) -> Triples:
    """Copies to each device its own rows of `triples [n, 3]`, which every host has."""
    if mesh is None or not len(triples):
        return jnp.asarray(triples)
    source = sharding.copy_to_host(triples)

    def read_rows(start: int, stop: int) -> np.ndarray:
        rows = source[start:stop].astype(np.int32, copy=False)
        return np.pad(rows, ((0, stop - start - len(rows)), (0, 0)), constant_values=_PADDING_ID)

    shape = (sharding.pad_row_count(len(source), mesh), *source.shape[1:])
    return ShardedTriples((sharding.build_sharded(read_rows, shape, mesh),), (len(source),), mesh)


def append_triples(triples: Triples, others: jax.Array) -> Triples:
    """Returns `triples` followed by the traced `others [m, 3]`."""
    if not isinstance(triples, ShardedTriples):
        return jnp.concatenate([triples, others.astype(triples.dtype)])
    if not len(others):
        return triples
    padding = ((0, -len(others) % triples.mesh.size), (0, 0))
    block = jnp.pad(others.astype(jnp.int32), padding, constant_values=_PADDING_ID)
    blocks = tuple(sharding.split_rows(x, triples.mesh) for x in (*triples.blocks, block))
    return triples.replace(blocks=blocks, counts=(*triples.counts, len(others)))


def take_triples(triples: Triples, indices: jax.Array) -> jax.Array:
    """Returns `triples[indices]` on every device, for `indices [batch]` that are in range."""
    if not isinstance(triples, ShardedTriples):
        return triples.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)
    rows = jnp.zeros((len(indices), 3), jnp.int32)
    indices = sharding.replicate(indices, triples.mesh)
    for block, count in zip(triples.blocks, triples.counts, strict=True):
        block_rows = block.at[indices].get(mode="clip", wrap_negative_indices=False)
        rows = jnp.where(indices[:, None] >= 0, sharding.replicate(block_rows, triples.mesh), rows)
        indices -= count
    return sharding.replicate(rows, triples.mesh)


def add_over_triples(
    function: Callable[..., Any], totals: Any, triples: Triples, *others: jax.Array
) -> Any:
    """Returns `function(totals, triples, *others)`, computed by each device on its own rows.

    Args:
      function: Adds a term for each row to `totals`, and none for a row whose ids are out of range.
      totals: A pytree of replicated arrays.
      triples: All the rows.
      others: Replicated arrays. `jax.shard_map` cannot index one that `function` closes over.
    """
    if not isinstance(triples, ShardedTriples):
        return function(totals, triples, *others)

    def sum_terms(rows: jax.Array, *others: jax.Array) -> Any:
        return function(jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), totals), rows, *others)

    for block in triples.blocks:
        sums = sharding.sum_over_shards(sum_terms, triples.mesh, block, *others)
        totals = jax.tree.map(jnp.add, totals, sums)
    return totals
