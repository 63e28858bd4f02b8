"""Starts each measurement in a process of its own, with nothing compiled beforehand.

This process loads neither arrays nor JAX: Linux counts a parent's peak memory into its child's,
and JAX would keep most of a GPU to itself.
"""

import dataclasses
import json
import math
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from experiments.benchmarks.profiles import Profile

Result = dict[str, Any]
"""A job's metrics, with `wall` seconds and `memory_gb`. Without any, every key gives NaN."""

_ROOT = Path(__file__).resolve().parents[2]
_RSS_BYTES = 1 if sys.platform == "darwin" else 1024


def make_nan_result() -> Result:
    """Returns the result of a measurement that was skipped or failed."""
    return _NanResult()


class _NanResult(dict):
    def __missing__(self, name: str) -> float:
        return math.nan


@dataclasses.dataclass
class Runner:
    """One run of the benchmarks.

    Attributes:
      profile: The sizes.
      work_directory: A directory for graphs, runs and caches.
      notes: What was skipped or failed, and why.
      has_failed: Whether anything crashed or gave a wrong answer.
      measurements: Every process's arguments and metrics.
      peaks: FLOP/s of a float32 product, `exact` and at the device's `default` precision.
    """

    profile: Profile
    work_directory: Path
    notes: list[str] = dataclasses.field(default_factory=list)
    has_failed: bool = False
    measurements: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    peaks: Result = dataclasses.field(default_factory=make_nan_result)
    _graphs: dict[str, Result] = dataclasses.field(default_factory=dict)
    _started: float = dataclasses.field(default_factory=time.monotonic)

    def run_job(self, name: str, cache: Path | None = None, /, **arguments: Any) -> Result:
        """Runs `jobs.<name>(**arguments)`, with no compilation cache unless given a command's."""
        path = self.make_directory() / "result.json"
        argv = ["-m", "experiments.benchmarks.worker", name, json.dumps(arguments), str(path)]
        process = self._run_python(name, argv, cache)
        if not process:
            return process
        result = json.loads(path.read_text())
        if "skipped" in result:
            self.add_note(f"Skipped {name}: {result['skipped']}")
            return make_nan_result()
        # Ranks are for comparing, and too many to keep.
        kept = {key: value for key, value in result.items() if key != "ranks"}
        self.measurements.append({"job": name, "arguments": arguments, **kept, **process})
        return result | process

    def run_command(
        self, *arguments: str, cache: Path | None = None, is_reference: bool = False
    ) -> Result:
        """Runs `conformae`. Its compilation cache is empty, unless an earlier call had `cache`.

        With `is_reference` it runs that of `profile.reference`, if there is one.
        """
        if is_reference and not self.profile.reference:
            return make_nan_result()
        name = f"conformae {arguments[0]}" + (", reference" if is_reference else "")
        root = Path(self.profile.reference or "") if is_reference else _ROOT
        argv = ["-m", "conformae_jax", *arguments]
        result = self._run_python(name, argv, cache or self.make_directory(), root)
        if result:
            self.measurements.append({"job": name, "arguments": arguments, **result})
        return result

    def run_training(self, source: str, *flags: str, **options: Any) -> Result:
        """Runs `conformae train`, and adds its `run` directory, epochs' times and test MRR."""
        run = self.make_directory() / "run"
        result = self.run_command("train", f"--data={source}", f"--out={run}", *flags, **options)
        if not result:
            return result
        lines = (run / "history.jsonl").read_text().splitlines()
        seconds = [json.loads(line)["train_seconds"] for line in lines]
        count = len(seconds) - 1
        return result | {
            "run": str(run),
            "epochs": len(seconds),
            "train_seconds": seconds[-1],
            "first_epoch": seconds[0],
            "later_epoch": (seconds[-1] - seconds[0]) / count if count else math.nan,
            "test_mrr": json.loads((run / "metrics.json").read_text())["test"]["mrr"],
        }

    def prepare_run(self, name: str, flags: Sequence[str], *, is_reference: bool = False) -> Result:
        """Returns a `run` on a graph: from `profile.runs` if it is there, or else trained now."""
        if not (sources := self.prepare_sources([name])):
            return make_nan_result()
        run = Path(self.profile.runs or "", "reference" if is_reference else "", name)
        if not (self.profile.runs and run.is_dir()):
            return self.run_training(sources[name], *flags, is_reference=is_reference)
        self.add_note(f"The run on {name} came from --runs, so its training is not timed.")
        return _NanResult(run=str(run.resolve()))

    def prepare_graph(self, name: str) -> Result:
        """Returns the `source` of a data set that is on this machine, or of a generated graph."""
        if name not in self._graphs:
            self._graphs[name] = self.run_job(
                "graphs.prepare_graph", graph=name, directory=str(self.work_directory)
            )
        return self._graphs[name]

    def prepare_sources(self, names: Sequence[str]) -> dict[str, str]:
        """Returns the sources of the graphs in `names` that are selected and available."""
        names = [name for name in names if name in (self.profile.graphs or names)]
        return {name: graph["source"] for name in names if (graph := self.prepare_graph(name))}

    def make_directory(self) -> Path:
        """Returns a new, empty directory."""
        return Path(tempfile.mkdtemp(dir=self.work_directory))

    def get_memory_columns(self, label: str, result: Result) -> dict[str, float]:
        """Returns the columns for a job's peak memory, on the host and on any accelerator."""
        columns = {f"{label} GB": result["memory_gb"]}
        if self.profile.device != "cpu":
            columns[f"{label} device GB"] = result["device_gb"]
        return columns

    def add_note(self, text: str, *, is_failure: bool = False) -> None:
        """Records why a metric is missing or wrong."""
        self.has_failed |= is_failure
        if text not in self.notes:
            self.notes.append(text)

    def _run_python(
        self, name: str, argv: list[str], cache: Path | None, root: Path = _ROOT
    ) -> Result:
        seconds_left = self.profile.deadline - (time.monotonic() - self._started)
        if seconds_left <= 0:
            self.add_note(f"Skipped {name}: the profile's deadline passed.")
            return make_nan_result()
        directory = self.make_directory()
        with (directory / "log").open("wb") as log:
            started = time.perf_counter()
            process = subprocess.Popen(
                [sys.executable, *argv],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=log,
                cwd=root,  # `python -m` imports from there first.
                env=self._build_environment(directory, cache),
            )
            timer = threading.Timer(min(seconds_left, threading.TIMEOUT_MAX), process.kill)
            timer.start()
            try:
                # Unlike `getrusage`, this gives the peak of this one child.
                _, status, usage = os.wait4(process.pid, 0)
                process.returncode = os.waitstatus_to_exitcode(status)
            finally:
                timer.cancel()
                process.kill()
            wall = time.perf_counter() - started
        print(f"{wall:7.1f} s  {name}", file=sys.stderr)
        if not process.returncode:
            return {"wall": wall, "memory_gb": usage.ru_maxrss * _RSS_BYTES / 1e9}
        if wall >= seconds_left:
            self.add_note(f"Stopped {name}: the profile's deadline passed.")
        else:
            lines = (directory / "log").read_text(errors="replace").strip().splitlines() or [""]
            print(*lines[-30:], sep="\n", file=sys.stderr)
            self.add_note(
                f"{name} failed (status {process.returncode}): {lines[-1]}", is_failure=True
            )
        return make_nan_result()

    def _build_environment(self, directory: Path, cache: Path | None) -> dict[str, str]:
        # An installed package has its bytecode, so a checkout may write its own.
        dropped = ("JAX_COMPILATION_CACHE_DIR", "PYTHONDONTWRITEBYTECODE")
        return {name: value for name, value in os.environ.items() if name not in dropped} | {
            "JAX_PLATFORMS": "cpu" if self.profile.device == "cpu" else "cuda,cpu",
            "TORCHINDUCTOR_CACHE_DIR": str(directory / "inductor"),
            "PYSTOW_HOME": str(self.work_directory / "pykeen"),
            **({"JAX_COMPILATION_CACHE_DIR": str(cache)} if cache else {}),
        }
