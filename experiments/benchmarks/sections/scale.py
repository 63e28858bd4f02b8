"""A default run on a large graph, beside one on a graph a tenth its size."""

from collections.abc import Iterator
from typing import Any

from experiments.benchmarks.harness import Runner
from experiments.benchmarks.profiles import GENERATED
from experiments.benchmarks.tables import Table


def measure_scale(runner: Runner) -> Iterator[Table]:
    """Runs the command from a TSV to the report, and then reads and indexes the TSV alone."""
    profile = runner.profile
    flags = [f"--rank={profile.scale_rank}"]
    if profile.scale_epochs:
        flags.append(f"--epochs={profile.scale_epochs}")
    rows: list[dict[str, Any]] = []
    for name, source in runner.prepare_sources(profile.scale_graphs).items():
        run = runner.run_training(source, *flags)
        loading = runner.run_job("features.read_and_index", source=source)
        rows.append(
            {
                "graph": name,
                **dict(zip(("entities", "triples"), GENERATED[name], strict=False)),
                "first epoch s": run["first_epoch"],
                "later epoch s": run["later_epoch"],
                "whole run s": run["wall"],
                "run GB": run["memory_gb"],
                "reading s": loading["reading"],
                "indexing s": loading["indexing"],
                "those two GB": loading["memory_gb"],
            }
        )
    if len(rows) == 2:
        small, large = rows
        rows.append({x: "ratio" if x == "graph" else large[x] / small[x] for x in small})
    yield Table(
        "Scale",
        f"`conformae train {' '.join(flags)}` on a generated TSV, from reading to the report. The "
        "first epoch includes finding the first concepts and compiling. Reading, which includes "
        "splitting, and indexing are timed in another process.",
        rows,
    )
