"""The command's use of JAX's persistent compilation cache.

JAX's own size limit takes a lock for each lookup, scans the directory for each write, and fails on
entries written without a limit. So it is turned off, and the size is enforced once, at exit.
"""

import atexit
import contextlib
import os
import re
import warnings
from pathlib import Path
from typing import Any

_DEFAULT_MAX_BYTES = 2**30
_ENTRY_ERROR = r"Error (reading|writing) persistent compilation cache entry for '(.*?)'"


def enable_compilation_cache() -> None:
    """Configures the cache through the environment, so call it before JAX is imported."""
    import platformdirs

    max_bytes = int(os.environ.get("JAX_COMPILATION_CACHE_MAX_SIZE", _DEFAULT_MAX_BYTES))
    os.environ["JAX_COMPILATION_CACHE_MAX_SIZE"] = "-1"
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")

    shared_directory = os.environ.get("JAX_COMPILATION_CACHE_DIR")
    if shared_directory is None:
        directory = platformdirs.user_cache_path("conformae") / "programs"
    elif not shared_directory or "://" in shared_directory:  # Disabled, or in an object store.
        return
    else:  # Other programs can use the parent, and only this subdirectory is ever modified.
        directory = Path(shared_directory).expanduser() / "conformae"
    try:
        # Entries are executable code, so other users get no access.
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        modification_time = directory.stat().st_mtime_ns
    except OSError:  # A read-only home directory: run without a cache.
        os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)
        return
    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(directory)
    _replace_unreadable_entries(directory)

    @atexit.register
    def evict_if_modified() -> None:
        with contextlib.suppress(OSError):
            if max_bytes >= 0 and directory.stat().st_mtime_ns != modification_time:
                evict_entries(directory, max_bytes)


def evict_entries(directory: Path, max_bytes: int) -> None:
    """Deletes the least recently used files under `directory` until `max_bytes` remain."""
    entries = []
    for path in directory.rglob("*"):  # On a GPU, a subdirectory holds autotuning results.
        with contextlib.suppress(FileNotFoundError):  # Another process evicted it.
            if path.is_file():
                status = path.stat()
                entries.append((max(status.st_atime, status.st_mtime), status.st_size, path))
    total_bytes = 0
    for _, size, path in sorted(entries, reverse=True):
        total_bytes += size
        if total_bytes > max_bytes:
            path.unlink(missing_ok=True)


def _replace_unreadable_entries(directory: Path) -> None:
    """Deletes an entry that JAX warns it cannot read, so that the compilation rewrites it.

    JAX's writes are not atomic, and it never overwrites an entry. Its warning names the program but
    not the key, so the program's other entries are deleted too. A failed write needs no action.
    """
    show_warning = warnings.showwarning

    def handle_warning(message: Warning | str, *arguments: Any, **options: Any) -> None:
        if not (match := re.match(_ENTRY_ERROR, str(message))):
            show_warning(message, *arguments, **options)
        elif match[1] == "reading":
            with contextlib.suppress(OSError):
                for path in directory.iterdir():
                    if path.name.startswith(f"{match[2]}-"):
                        path.unlink(missing_ok=True)

    warnings.filterwarnings("always", _ENTRY_ERROR)
    warnings.showwarning = handle_warning
