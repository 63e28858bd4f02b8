"""Atomic writes, and locks on output directories."""

import contextlib
import errno
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from conformae_jax.errors import InputError
from conformae_jax.io.destinations import parse_local_path, report_write_errors

LOCK_NAME = ".lock"
_SOFT_LOCK_NAME = ".lock.owner"
_PARTIAL_SUFFIX = ".partial"
# What `flock` returns on Lustre, NFS and FUSE mounts without it. 524 is the kernel's ENOTSUPP.
_FLOCK_UNSUPPORTED = {errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP, 524}


def parse_directory_path(path: str | os.PathLike[str]) -> Path:
    """Returns the path of a run or output directory. A URL raises `InputError`."""
    return parse_local_path(path)


@contextlib.contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yields a path to write, which replaces `path` if the block succeeds."""
    partial = path.with_name(f".{path.name}{_PARTIAL_SUFFIX}")
    try:
        with report_write_errors(path):
            yield partial
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Replaces `path` with UTF-8 text."""
    with write_atomically(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    """Replaces `path` with JSON."""
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def read_json(path: Path, *, lines: bool = False) -> Any:
    """Reads a JSON file, or with `lines` a list from one value per line."""
    try:
        text = path.read_bytes()
        return [json.loads(line) for line in text.splitlines()] if lines else json.loads(text)
    except ValueError as error:
        raise InputError(f"{path} is damaged: {error}") from error


def require_unused(path: Path, marker: str | None = None) -> None:
    """Raises unless `path` is absent, empty, or a directory that contains the file `marker`."""
    parse_local_path(path)
    if not path.exists() or (marker and (path / marker).exists()):
        return
    if not path.is_dir():
        raise InputError(f"{path} is a file. Set `out` to a new or empty directory.")
    for entry in path.iterdir():
        is_lock = entry.name == LOCK_NAME or entry.name.startswith(_SOFT_LOCK_NAME)
        if not is_lock and not entry.name.endswith(_PARTIAL_SUFFIX):
            raise InputError(
                f"{path} already contains other files, such as {entry.name!r}, and nothing is "
                "overwritten. Set `out` to a new or empty directory."
            )


@contextlib.contextmanager
def lock_directory(path: Path, timeout: float = 0) -> Iterator[None]:
    """Holds an exclusive lock on the directory `path`, waiting up to `timeout` seconds for it.

    `flock` is released when its process dies. On a file system without it, the lock is a file that
    records the host and the PID, which a later process on that host removes if it is stale.
    """
    import filelock

    lock: filelock.BaseFileLock = filelock.FileLock(path / LOCK_NAME, fallback_to_soft=False)
    remedy = ""
    try:
        try:
            lock.acquire(timeout)
        except OSError as error:
            if error.errno not in _FLOCK_UNSUPPORTED:
                raise
            lock = filelock.SoftFileLock(path / _SOFT_LOCK_NAME)
            remedy = f" If that process was killed, delete {lock.lock_file}."
            lock.acquire(max(timeout, 0.5))  # The first attempt only removes a stale lock.
    except filelock.Timeout:
        raise InputError(
            f"Another process is writing to {path}. Wait for it, or change `out`.{remedy}"
        ) from None
    try:
        yield
    finally:
        lock.release()


@contextlib.contextmanager
def claim_directory(path: Path, marker: str | None = None) -> Iterator[None]:
    """Creates the directory `path` if it is unused, and locks it against other processes."""
    require_unused(path, marker)
    path.mkdir(parents=True, exist_ok=True)
    with lock_directory(path):
        require_unused(path, marker)
        yield


@contextlib.contextmanager
def stage_directory(path: Path) -> Iterator[Path]:
    """Claims `path`, and yields a staging directory whose files move there on success."""
    with (
        report_write_errors(path),
        claim_directory(path),
        tempfile.TemporaryDirectory(_PARTIAL_SUFFIX, ".", path) as staging,
    ):
        yield Path(staging)
        for entry in list(Path(staging).iterdir()):
            entry.rename(path / entry.name)
