"""Runs one job: `python -m experiments.benchmarks.worker MODULE.FUNCTION ARGUMENTS RESULT`."""

import importlib
import json
import math
import sys
from pathlib import Path

PEERS = ("torch", "pykeen", "sklearn")


class UnavailableError(Exception):
    """The job needs something that this machine lacks. That is a note, and no failure."""


def run_job(job: str, arguments: dict) -> dict:
    """Returns the job's metrics, or under `skipped` why there are none."""
    module, function = job.split(".")
    try:
        jobs = importlib.import_module(f"experiments.benchmarks.jobs.{module}")
        return {**getattr(jobs, function)(**arguments), "device_gb": _get_peak_device_bytes() / 1e9}
    except ModuleNotFoundError as error:
        if error.name not in PEERS:
            raise
        return {"skipped": f"{error.name} is not installed: pip install '.[benchmark]'."}
    except UnavailableError as error:
        return {"skipped": str(error)}


def _get_peak_device_bytes() -> float:
    """The most accelerator memory in use at one time; NaN on a CPU."""
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated()
    if jax := sys.modules.get("jax"):
        return (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use", math.nan)
    return math.nan


if __name__ == "__main__":
    # The jobs import this module by name, and must raise the very class that `run_job` catches.
    from experiments.benchmarks import worker

    Path(sys.argv[3]).write_text(json.dumps(worker.run_job(sys.argv[1], json.loads(sys.argv[2]))))
