"""The entity table of a saved model: in the main file, or in one file for each process."""

import contextlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from conformae_jax import hosts, sharding
from conformae_jax.artifacts import tensors
from conformae_jax.artifacts.tensors import TABLE_NAME, DamagedModelError, RowBlocks


class Shard(NamedTuple):
    """A file with the rows of the entities from `start` to `stop`."""

    start: int
    stop: int
    crc32: str

    @property
    def file_name(self) -> str:
        """It depends on the contents, so a new set of files never overwrites the current one."""
        return f"{TABLE_NAME}-{self.start:d}-{int(self.crc32, 16):08x}.safetensors"


def select_local_rows(table: jax.Array | np.ndarray, num_entities: int) -> tuple[int, RowBlocks]:
    """Returns the first entity whose row this process holds, and the rows of all that it holds."""
    shards = sharding.list_local_shards(table)
    blocks = [rows[: max(num_entities - start, 0)] for start, rows in shards]
    return shards[0][0], RowBlocks(table.dtype, (sum(map(len, blocks)), table.shape[1]), blocks)


def write_shards(run: Path, start: int, rows: RowBlocks) -> list[Shard]:
    """Writes this process's rows, and returns the files of all. Every process must call this."""
    arrays = {TABLE_NAME: rows}
    shard = Shard(start, start + rows.shape[0], tensors.compute_checksum(arrays))
    with hosts.share_errors(OSError, f"writing its entity rows to {run}"):
        if rows.shape[0]:  # The last processes can hold only concepts and padding.
            tensors.write_tensors(run / shard.file_name, arrays, {"crc32": shard.crc32})
    return [Shard(*x) for x in hosts.gather_values(shard) if x[0] < x[1]]


def remove_stale_shards(run: Path, shards: Iterable[Shard]) -> None:
    """Deletes the files of earlier and of interrupted saves."""
    current_names = {shard.file_name for shard in shards}
    pattern = f"{TABLE_NAME}-[0-9]*-{'[0-9a-f]' * 8}.safetensors"
    for path in [*run.glob(pattern), *run.glob(f".{pattern}.partial")]:
        if path.name not in current_names:
            path.unlink(missing_ok=True)


def read_table(
    run: Path, main_file: Any, shards: Sequence[Shard], concepts: np.ndarray, mesh: Mesh | None
) -> Any:
    """Returns the entities' rows followed by `concepts`: on the host, or split over `mesh`.

    Args:
      run: The directory of `shards`. Only those with rows for this process are opened.
      main_file: Open and verified. It has the table if there are no `shards`.
      shards: As the main file lists them.
      concepts: `[num_concepts, size]`.
      mesh: The devices of all processes, or None.
    """
    num_entities = shards[-1].stop if shards else main_file.get_slice(TABLE_NAME).get_shape()[0]
    row_count = num_entities + len(concepts)
    row_count = sharding.pad_row_count(row_count, mesh) if mesh else row_count
    window = sharding.LocalRows((row_count, concepts.shape[1]), concepts.dtype, mesh)
    window.write(num_entities, concepts)
    for shard in shards or [Shard(0, num_entities, "")]:
        start, stop = max(shard.start, window.start), min(shard.stop, window.stop)
        if start >= stop:
            continue
        with contextlib.ExitStack() as stack:
            file = _open_shard(stack, run, shard) if shards else main_file
            for block in tensors.read_table_blocks(file, start - shard.start, stop - shard.start):
                window.write(start, block)
                start += len(block)
    return window.build_array()


def _open_shard(stack: contextlib.ExitStack, run: Path, shard: Shard) -> Any:
    path = run / shard.file_name
    if not path.is_file():
        raise DamagedModelError(
            f"{path} is missing. It holds the rows of entities {shard.start} to {shard.stop - 1}. "
            "Copy the whole directory again, or run the same train command."
        )
    file = stack.enter_context(tensors.open_tensors(path))
    tensors.read_verified_arrays(file, shard.crc32)
    return file
