"""The device mesh, and the one rule for splitting arrays over it: by rows.

The entity table and its optimiser state are split by rows, which splits the full softmax by
candidates. The sampled softmax splits its queries instead. The triples and the columns of the
filter index are split too, and everything else is replicated. XLA's partitioner turns a gather from
a split array into a local gather and an all-reduce of the gathered rows, so no device ever holds
the whole array.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from conformae_jax.backend import is_accelerator

AXIS = "rows"
_ROW_ALIGNMENT = 16


def make_mesh(devices: Sequence[Any] | None = None) -> Mesh | None:
    """Returns a mesh over `devices` (default: all, of every host), or None for a single device."""
    # In this order, the rows of each process are consecutive.
    devices = sorted(jax.devices() if devices is None else devices, key=lambda x: x.process_index)
    return Mesh(np.array(devices), (AXIS,)) if len(devices) > 1 else None


def get_mesh(array: Any) -> Mesh | None:
    """Returns the mesh that the rows of `array` are split over, if they are."""
    if not isinstance(array, jax.Array) or array.is_fully_replicated:
        return None
    return array.sharding.mesh  # type: ignore[attr-defined]


def spans_hosts(array: Any) -> bool:
    """Returns whether other processes hold parts of `array`."""
    return isinstance(array, jax.Array) and not array.is_fully_addressable


def describe_devices() -> str:
    """Returns a description such as "8 x TPU v5 on 2 hosts"."""
    hosts = f" on {jax.process_count()} hosts" if jax.process_count() > 1 else ""
    return f"{jax.device_count()} x {jax.devices()[0].device_kind}{hosts}"


def pad_row_count(num_rows: int, mesh: Mesh | None) -> int:
    """Returns the least number of rows, from `num_rows` up, that divides evenly over `mesh`.

    On an accelerator, each device's share is also aligned for its matrix units.
    """
    multiple = (1 if mesh is None else mesh.size) * (_ROW_ALIGNMENT if is_accelerator() else 1)
    return -(-num_rows // multiple) * multiple


def split_rows(array: jax.Array, mesh: Mesh | None) -> jax.Array:
    """Splits the first axis of a traced array over `mesh`."""
    return _constrain(array, mesh, PartitionSpec(AXIS))


def replicate(tree: Any, mesh: Mesh | None) -> Any:
    """Gives every device of `mesh` a whole copy of each array in `tree`."""
    return _constrain(tree, mesh, PartitionSpec())


def _constrain(tree: Any, mesh: Mesh | None, spec: PartitionSpec) -> Any:
    if mesh is None:
        return tree
    return jax.lax.with_sharding_constraint(tree, NamedSharding(mesh, spec))


def sum_over_shards(function: Callable[..., Any], mesh: Mesh, rows: Any, *others: Any) -> Any:
    """Sums `function(shard, *others)` over each device's shard of the traced `rows`.

    Loops belong inside `function`. On a CPU, XLA can interleave the collective operations of a loop
    with those outside it, in another order in each process.
    """
    return jax.shard_map(
        lambda shard, others: jax.lax.psum(function(shard, *others), AXIS),
        mesh=mesh,
        in_specs=(PartitionSpec(AXIS), PartitionSpec()),
        out_specs=PartitionSpec(),
        check_vma=False,
    )(rows, others)


def build_sharded(
    read_rows: Callable[[int, int], np.ndarray], shape: tuple[int, ...], mesh: Mesh
) -> jax.Array:
    """Returns an array split over `mesh`, calling `read_rows(start, stop)` for local rows only."""
    return jax.make_array_from_callback(
        shape,
        NamedSharding(mesh, PartitionSpec(AXIS)),
        lambda index: read_rows(*index[0].indices(shape[0])[:2]),  # type: ignore[index]
    )


class LocalRows:
    """A host buffer for this process's rows of an array of zeros, which is filled in blocks.

    Attributes:
      start: The first row of the array that it holds.
      stop: One past the last.
    """

    def __init__(self, shape: tuple[int, ...], dtype: Any, mesh: Mesh | None) -> None:
        self._shape, self._mesh = shape, mesh
        self.start, self.stop = 0, shape[0]
        if mesh is not None:
            is_local = [x.process_index == jax.process_index() for x in mesh.devices.flat]
            starts = np.flatnonzero(is_local) * (shape[0] // mesh.size)
            self.start, self.stop = int(starts[0]), int(starts[-1]) + shape[0] // mesh.size
        self._rows = np.zeros((self.stop - self.start, *shape[1:]), dtype)

    def write(self, start: int, block: np.ndarray) -> None:
        """Sets the array's rows from `start` on, ignoring those of other processes."""
        block = block[max(self.start - start, 0) : max(self.stop - start, 0)]
        self._rows[max(start - self.start, 0) :][: len(block)] = block

    def build_array(self) -> Any:
        """Returns the array: split over the mesh, or on the host if there is none."""
        if self._mesh is None:
            return self._rows
        return build_sharded(
            lambda start, stop: self._rows[start - self.start : stop - self.start],
            self._shape,
            self._mesh,
        )


def list_local_shards(array: jax.Array | np.ndarray) -> list[tuple[int, np.ndarray]]:
    """Returns the first row and the values of each local part, in order. A CPU copies nothing."""
    if isinstance(array, np.ndarray) or array.is_fully_replicated:
        return [(0, np.asarray(array))]
    shards = {x.index[0].start or 0: np.asarray(x.data) for x in array.addressable_shards}
    return sorted(shards.items())


def fetch_rows(table: jax.Array | np.ndarray, ids: np.ndarray) -> np.ndarray:
    """Returns `table[ids]` on the host. If `table` spans several hosts, all must call this."""
    if (mesh := get_mesh(table)) is None:
        return np.asarray(table)[ids]
    # Padding to a power of two bounds the number of compiled programs.
    padded = np.resize(ids, 1 << max(len(ids) - 1, 0).bit_length()).astype(np.int32)
    return np.asarray(_gather_rows(table, padded, mesh))[: len(ids)]


@functools.partial(jax.jit, static_argnums=2)
def _gather_rows(table: jax.Array, ids: jax.Array, mesh: Mesh) -> jax.Array:
    return replicate(table[replicate(ids, mesh)], mesh)


def copy_to_host(array: jax.Array | np.ndarray) -> np.ndarray:
    """Copies an array to the host. If it spans several hosts, all of them must call this."""
    if isinstance(array, np.ndarray) or array.is_fully_addressable or array.is_fully_replicated:
        return np.asarray(array)
    from jax.experimental import multihost_utils

    return multihost_utils.process_allgather(array, tiled=True)
