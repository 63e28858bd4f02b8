"""Coordination between the processes of `jax.distributed`.

Every process must call these functions, in the same order.
"""

import contextlib
import json
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import jax
import numpy as np

from conformae_jax import sharding

_MAX_VALUE_BYTES = 256
_REQUEST_SIZE = 1024
_END_OF_REQUESTS = -1


class RowReader(Protocol):
    """A table of which only some rows are read, such as a NumPy array."""

    def __getitem__(self, ids: np.ndarray, /) -> np.ndarray:
        """Returns `[n, size]` for `ids [n]`."""


def gather_values(value: Any) -> list[Any]:
    """Returns each process's `value`, which must be JSON of at most `_MAX_VALUE_BYTES`."""
    if jax.process_count() == 1:
        return [value]
    text = json.dumps(value).encode().ljust(_MAX_VALUE_BYTES)
    return [json.loads(row.tobytes()) for row in _gather_arrays(np.frombuffer(text, np.uint8))]


@contextlib.contextmanager
def share_errors(error_type: type[Exception], action: str) -> Iterator[None]:
    """Waits for every process to leave the block, and raises on all if it raised on any.

    Otherwise the rest would wait for the failed process in their next collective operation.
    """
    try:
        yield
    except Exception:
        gather_values(True)
        raise
    if any(has_failed := gather_values(False)):
        raise error_type(f"Process {has_failed.index(True)} failed {action}. See its message.")


def run_on_first_host(table: jax.Array | np.ndarray, function: Callable[[RowReader], None]) -> None:
    """Calls `function` on process 0, while the others send it the rows of `table` that it reads.

    If `table` does not span hosts, this is a local call.
    """
    if not sharding.spans_hosts(table):
        function(_TableReader(lambda ids: sharding.fetch_rows(table, ids)))
        return

    def serve_request(ids: np.ndarray | int) -> np.ndarray | None:
        ids = _gather_arrays(np.resize(ids, _REQUEST_SIZE).astype(np.int32))[0]
        return None if ids[0] == _END_OF_REQUESTS else sharding.fetch_rows(table, ids)

    def request_rows(ids: np.ndarray) -> np.ndarray:
        starts = range(0, max(len(ids), 1), _REQUEST_SIZE)
        blocks: list[Any] = [serve_request(ids[start : start + _REQUEST_SIZE]) for start in starts]
        return np.concatenate(blocks)[: len(ids)]

    if jax.process_index() > 0:
        while serve_request(0) is not None:
            pass
        return
    try:
        function(_TableReader(request_rows))
    finally:
        serve_request(_END_OF_REQUESTS)


class _TableReader:
    def __init__(self, read_rows: Callable[[np.ndarray], np.ndarray]) -> None:
        self._read_rows = read_rows

    def __getitem__(self, ids: np.ndarray, /) -> np.ndarray:
        return self._read_rows(ids)


def _gather_arrays(array: np.ndarray) -> np.ndarray:
    from jax.experimental import multihost_utils

    return multihost_utils.process_allgather(array)
