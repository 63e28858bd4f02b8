"""The hardware, the versions, and NumPy's matrix product."""

import contextlib
import os
import platform
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from experiments.benchmarks.timing import time_calls

_PACKAGES = ("conformae-jax", "jax", "jaxlib", "numpy", "torch", "pykeen", "scikit-learn")
_SPEED_VARIABLES = ("OPENBLAS_", "OMP_", "MKL_", "XLA_")


def describe_machine() -> dict[str, Any]:
    """Returns what a reader needs to repeat the metrics."""
    processor, info = platform.processor(), Path("/proc/cpuinfo")
    for line in info.read_text().splitlines() if info.exists() else ():
        if line.startswith("model name"):
            processor = line.partition(":")[2].strip()
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    versions = [f"Python {platform.python_version()}"]
    for package in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions.append(f"{package} {metadata.version(package)}")
    variables = [f"{k}={v}" for k, v in os.environ.items() if k.startswith(_SPEED_VARIABLES)]
    return {
        "facts": {
            "Processor": f"{processor or platform.machine()}, {cores} cores",
            "Memory": f"{psutil.virtual_memory().total / 1e9:.0f} GB",
            "System": f"{platform.system()} {platform.machine()}",
            "Load at the start": f"{os.getloadavg()[0]:.2f}",
            "Versions": ", ".join(versions),
            "Variables that change speed": ", ".join(sorted(variables)) or "none",
        }
    }


def time_matmul(size: int, repeats: int) -> dict[str, Any]:
    """Times a square float32 product."""
    matrix = np.random.default_rng(0).random((size, size), np.float32)
    other, out = matrix.copy(), np.empty_like(matrix)
    seconds = time_calls(lambda: np.matmul(matrix, other, out=out), repeats)[1]["again"]
    return {"exact": seconds, "default": seconds}
