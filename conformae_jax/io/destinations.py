"""Validation of output paths, and error messages for failed writes."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from conformae_jax.errors import InputError

# `Path` collapses `gs://bucket` to `gs:/bucket`. A one-letter scheme is a Windows drive.
_URL_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+:/")


def parse_local_path(path: str | os.PathLike[str]) -> Path:
    """Returns `path` with `~` expanded, which a shell does not do in `--out=~/run`.

    Raises:
      InputError: If `path` is a URL, which would otherwise become a relative local path.
    """
    if _URL_SCHEME.match(text := os.fspath(path)):
        raise InputError(
            f"{text} is a URL, and only file system paths are supported. Mount the bucket "
            "(gcsfuse, s3fs) or Google Drive and give a path under the mount point, or use a "
            "local directory and copy it (gcloud storage cp --recursive)."
        )
    return Path(path).expanduser()


@contextlib.contextmanager
def report_write_errors(path: Path) -> Iterator[None]:
    """Adds `path` to an `OSError` of the block, as `write` and `close` report no file name."""
    try:
        yield
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else str(error)
        reported = type(error)(f"Cannot write {path}: {cause}")
        reported.errno = error.errno
        raise reported from error
