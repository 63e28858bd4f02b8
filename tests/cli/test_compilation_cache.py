import os
import subprocess
import sys

import pytest

from conformae_jax.cli.compilation_cache import evict_entries

COMPILE_IN_THREADS = """
from concurrent.futures import ThreadPoolExecutor
from conformae_jax.cli.compilation_cache import enable_compilation_cache

enable_compilation_cache()
import jax, numpy

events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
with ThreadPoolExecutor() as pool:
    list(pool.map(lambda f: jax.jit(f)(numpy.ones(3)), [jax.lax.sin, jax.lax.cos, jax.lax.exp]))
print(events.count("/jax/compilation_cache/cache_hits"))
"""


def count_cache_hits(directory, max_bytes=2**30):
    environment = {
        **os.environ,
        "JAX_PLATFORMS": "cpu",
        "JAX_COMPILATION_CACHE_DIR": str(directory),
        "JAX_COMPILATION_CACHE_MAX_SIZE": str(max_bytes),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    result = subprocess.run(
        [sys.executable, "-c", COMPILE_IN_THREADS], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0 and "Warning" not in result.stderr, result.stderr
    return int(result.stdout)


@pytest.mark.slow
def test_damaged_entries_are_replaced_and_other_programs_entries_are_kept(tmp_path):
    other_entry = tmp_path / "jit_sin-0123-cache"  # It has no `-atime` file.
    other_entry.write_bytes(b"other program")
    assert count_cache_hits(tmp_path) == 0
    truncated, empty, _ = (tmp_path / "conformae").iterdir()
    truncated.write_bytes(truncated.read_bytes()[:100])
    empty.write_bytes(b"")
    assert count_cache_hits(tmp_path) == 1

    empty.write_bytes(b"")
    assert count_cache_hits(tmp_path, max_bytes=1) == 2
    assert set(tmp_path.rglob("*")) == {other_entry, tmp_path / "conformae"}


def test_the_least_recently_used_entries_are_evicted(tmp_path):
    for name, access_and_modification_times in {"a": (9, 1), "b": (2, 2), "c": (3, 3)}.items():
        (tmp_path / name).write_bytes(bytes(10))
        os.utime(tmp_path / name, access_and_modification_times)
    evict_entries(tmp_path, 25)
    assert {path.name for path in tmp_path.iterdir()} == {"a", "c"}
