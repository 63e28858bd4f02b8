"""Safetensors files with a checksum, whose entity table is written and read in blocks of rows."""

import contextlib
import json
import math
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors

from conformae_jax.errors import InputError
from conformae_jax.io import files

TABLE_NAME = "entities"
_BLOCK_ELEMENTS = 2**20
_DTYPE_PREFIXES = {"f": "F", "i": "I", "u": "U", "c": "C"}
_DTYPE_NAMES = {"bool": "BOOL", "bfloat16": "BF16"}


class DamagedModelError(InputError):
    """A file of the model is missing, or is not as it was written."""


class RowBlocks(NamedTuple):
    """An array as consecutive blocks of its rows, which saves the copy that would join them."""

    dtype: np.dtype
    shape: tuple[int, ...]
    blocks: Iterable[np.ndarray]


Arrays = Mapping[str, np.ndarray | RowBlocks]


def compute_checksum(arrays: Arrays) -> str:
    """Returns the CRC-32 of the names, types, shapes and bytes of `arrays`."""
    checksum = 0
    for name, array in sorted(arrays.items()):
        checksum = zlib.crc32(f"{name} {array.dtype} {list(array.shape)}".encode(), checksum)
        for buffer in _iterate_buffers(array):
            checksum = zlib.crc32(buffer.data, checksum)
    return f"{checksum:08x}"


def write_tensors(path: Path, arrays: Arrays, metadata: dict[str, str]) -> None:
    """Replaces `path`, writing from the arrays' own memory.

    `safetensors.numpy.save` copies every array, and `save_file` takes no blocks and loses `errno`.
    """
    # The widest types come first, so that every array is aligned.
    names = sorted(arrays, key=lambda name: (-arrays[name].dtype.itemsize, name))
    header: dict[str, Any] = {"__metadata__": metadata}
    end = 0
    for name in names:
        dtype, shape = arrays[name].dtype, arrays[name].shape
        start, end = end, end + dtype.itemsize * math.prod(shape)
        code = _DTYPE_NAMES.get(dtype.name) or f"{_DTYPE_PREFIXES[dtype.kind]}{8 * dtype.itemsize}"
        header[name] = {"dtype": code, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with files.write_atomically(path) as partial, partial.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            file.writelines(buffer.data for buffer in _iterate_buffers(arrays[name]))


@contextlib.contextmanager
def open_tensors(path: Path) -> Iterator[Any]:
    """Yields the result of `safetensors.safe_open`, and names `path` in its errors."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            yield file
    except safetensors.SafetensorError as error:
        raise DamagedModelError(
            f"{path} is damaged ({error}). Copy it again, or run the same train command."
        ) from error


def read_verified_arrays(file: Any, checksum: str | None) -> dict[str, Any]:
    """Verifies all the arrays of an open file, and returns all but the entity table."""
    names = file.offset_keys()
    arrays = {name: file.get_tensor(name) for name in names if name != TABLE_NAME}
    table = {}
    if checksum and TABLE_NAME in names:
        view = file.get_slice(TABLE_NAME)
        shape = tuple(view.get_shape())
        table[TABLE_NAME] = RowBlocks(view[:1].dtype, shape, read_table_blocks(file, 0, shape[0]))
    if checksum != compute_checksum(arrays | table):
        raise safetensors.SafetensorError("its checksum does not match")
    return arrays


def read_table_blocks(file: Any, start: int, stop: int) -> Iterator[np.ndarray]:
    """Yields the rows from `start` to `stop` of an open file's entity table, in small blocks."""
    view = file.get_slice(TABLE_NAME)
    block_size = max(_BLOCK_ELEMENTS // view.get_shape()[1], 1)
    for first in range(start, stop, block_size):
        yield view[first : min(first + block_size, stop)]


def _iterate_buffers(array: np.ndarray | RowBlocks) -> Iterator[np.ndarray]:
    for block in array.blocks if isinstance(array, RowBlocks) else [array]:
        yield np.ascontiguousarray(block).reshape(-1).view(np.uint8)
