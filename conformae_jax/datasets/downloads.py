"""Pinned files, kept in the data directory and checked against their checksums."""

import dataclasses
import errno
import gzip
import hashlib
import logging
import os
import tempfile
import time
import zlib
from pathlib import Path

from conformae_jax.errors import InputError
from conformae_jax.io.destinations import parse_local_path

logger = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 15
_RETRY_DELAYS_SECONDS = (0.5, 1, 2)
_TRANSIENT_STATUSES = {408, 429, 500, 502, 503, 504}


@dataclasses.dataclass(frozen=True)
class Remote:
    """A file to download.

    Attributes:
      name: Its path within the data directory.
      url: Where it is served, pinned to one version.
      sha256: The checksum of its contents.
    """

    name: str
    url: str
    sha256: str


def get_data_directory() -> Path:
    """Returns `$CONFORMAE_DATA`, or else `conformae` in the user's cache directory."""
    if directory := os.environ.get("CONFORMAE_DATA"):
        return parse_local_path(directory)
    import pooch

    return Path(pooch.os_cache("conformae"))


def find_local_copy(remote: Remote) -> Path | None:
    """Returns the path of the file, or of a gzipped copy of it, if the data directory has one."""
    paths = (get_data_directory() / (remote.name + suffix) for suffix in ("", ".gz"))
    return next((path for path in paths if path.is_file()), None)


def fetch_file(remote: Remote, *, download: bool = True) -> bytes:
    """Returns the file's contents, downloading it first if it is missing and `download` allows.

    Raises:
      InputError: If it is unavailable. The message names the URL and the expected path.
    """
    target = get_data_directory() / remote.name
    remedy = f"Save {remote.url} as {target}, or set CONFORMAE_DATA to a directory that has it."
    try:
        path = find_local_copy(remote)
        if path is None and not download:
            raise InputError(f"{remote.name} is missing. {remedy}")
        path = path or _download_file(remote, target)
        contents = path.read_bytes() if path == target else gzip.decompress(path.read_bytes())
    except InputError:
        raise
    except (OSError, ValueError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or type(error).__name__
        raise InputError(f"Could not get {remote.name} ({cause}). {remedy}") from error
    if hashlib.sha256(contents).hexdigest() != remote.sha256:
        # It may be the user's own file under the same name, so it is not replaced.
        raise InputError(
            f"{path} does not have the checksum of {remote.url}. Move or delete it to download "
            "it again."
        )
    return contents


def _download_file(remote: Remote, target: Path) -> Path:
    """`pooch.retrieve` has no retries, and leaves its temporary file's mode of 0600."""
    logger.info("Downloading %s to %s.", remote.url, target)
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(".partial", ".", target.parent) as staging_directory:
        path = Path(staging_directory) / target.name
        _download_with_retries(remote.url, path)
        if hashlib.sha256(path.read_bytes()).hexdigest() != remote.sha256:
            raise OSError(errno.EIO, "the download has another SHA-256 checksum")
        path.replace(target)
    return target


def _download_with_retries(url: str, path: Path) -> None:
    import pooch
    import requests

    download = pooch.HTTPDownloader(timeout=_TIMEOUT_SECONDS)
    for delay in _RETRY_DELAYS_SECONDS:
        try:
            download(url, str(path), None)
            return
        except requests.RequestException as error:
            if error.response is not None and error.response.status_code not in _TRANSIENT_STATUSES:
                raise
            logger.info("The download failed (%s). Retrying in %g s.", type(error).__name__, delay)
            time.sleep(delay)
    download(url, str(path), None)
