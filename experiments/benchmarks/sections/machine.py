"""The hardware and its peak FLOP/s."""

import math
from collections.abc import Iterator

from experiments.benchmarks.harness import Runner
from experiments.benchmarks.tables import Table


def measure_machine(runner: Runner) -> Iterator[Table]:
    """Describes the machine, and sets `runner.peaks` from the fastest library."""
    profile = runner.profile
    facts = runner.run_job("machine.describe_machine").get("facts", {})
    sizes = {"size": profile.matmul_size, "repeats": 2 * profile.repeats + 1}
    results = {
        "JAX": runner.run_job("ours.time_matmul", **sizes),
        "PyTorch": runner.run_job("pytorch.time_matmul", **sizes, device=profile.device),
    }
    if profile.device == "cpu":
        results["NumPy"] = runner.run_job("machine.time_matmul", **sizes)
    facts["JAX's devices"] = results["JAX"]["device"]
    yield Table(
        "The machine",
        "Each measurement is a process of its own, with an empty compilation cache unless it says "
        '"second run". GB is that process\'s peak resident memory. A dash was not measured.',
        [{"what": name, "value": value} for name, value in facts.items()],
    )

    flops = 2 * profile.matmul_size**3
    for precision in ("exact", "default"):
        speeds = [flops / result[precision] for result in results.values() if result]
        runner.peaks[precision] = max(speeds, default=math.nan)
    if profile.device == "cpu":  # There the two are the same product.
        runner.peaks |= dict.fromkeys(runner.peaks, max(runner.peaks.values()))
    yield Table(
        "The matmul peak",
        f"Square float32 matrices of side {profile.matmul_size:,}; the fastest is the peak. "
        "Ranking is exact. Training has the default precision, which on a GPU is TF32.",
        [
            {"library": name, **{f"{x} GFLOP/s": flops / result[x] / 1e9 for x in runner.peaks}}
            for name, result in results.items()
        ],
    )
