"""The memory that a run may use, on each device and on the host."""

import contextlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import jax

from conformae_jax.config.estimates import estimate_memory
from conformae_jax.config.settings import ResolvedConfig
from conformae_jax.data.graph import Graph
from conformae_jax.errors import InputError

_PROCESS_CGROUPS = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")


def check_memory_limit(config: ResolvedConfig, graph: Graph) -> None:
    """Raises `InputError` if a run cannot fit in one device's memory, or in the host's."""
    accelerator_bytes = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    required = estimate_memory(
        config,
        graph,
        device_count=jax.device_count(),
        local_device_count=jax.local_device_count(),
        accelerator_bytes=accelerator_bytes,
    )
    for location, required_bytes, limit in (
        ("on each device", required.device_bytes, accelerator_bytes),
        ("of host memory", required.host_bytes, get_host_memory_limit()),
    ):
        if limit and required_bytes > limit:
            raise InputError(
                f"This run needs about {required_bytes / 1e9:,.1f} GB {location}, and the limit "
                f"is {limit / 1e9:,.1f} GB. Reduce `rank={config.rank}` or "
                f"`batch_size={config.batch_size}`"
                + ("." if config.num_negatives else ", or sample with `num_negatives=256`.")
            )


def get_host_memory_limit() -> int:
    """Returns the least of the physical memory, the cgroup limits and `ulimit -v`, in bytes."""
    import psutil

    limits = [psutil.virtual_memory().total, *_read_cgroup_limits()]
    if hasattr(psutil, "RLIMIT_AS"):
        limits.append(psutil.Process().rlimit(psutil.RLIMIT_AS)[0])
    return min(limit for limit in limits if limit > 0)


def _read_cgroup_limits() -> Iterator[int]:
    """Yields the memory limits of this process's cgroups, v1 and v2, and of their ancestors.

    Slurm sets the limit on the job's cgroup, above the task's. In a container, the mount's root
    can be the process's own cgroup, whose full path then does not exist.
    """
    for line in _PROCESS_CGROUPS.read_text().splitlines() if _PROCESS_CGROUPS.exists() else ():
        _, controllers, name = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        file_name = "memory.limit_in_bytes" if controllers else "memory.max"
        cgroup = PurePosixPath(name.lstrip("/"))
        for ancestor in (cgroup, *cgroup.parents):
            # A file can be absent or unreadable, and v2 writes "max" for no limit.
            with contextlib.suppress(OSError, ValueError):
                yield int((_CGROUP_ROOT / controllers / ancestor / file_name).read_text())
