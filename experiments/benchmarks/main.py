"""Measures the machine's peak, then us and the peers side by side, and prints Markdown.

python -m experiments.benchmarks.main --profile=smoke|cpu|gpu [--only=step,ranking] [--out=DIR]
"""

import dataclasses
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from absl import app, flags

from conformae_jax.io.files import parse_directory_path, write_json, write_text
from experiments.benchmarks.harness import Runner
from experiments.benchmarks.profiles import PROFILES, Profile
from experiments.benchmarks.sections import (
    clustering,
    commands,
    features,
    hosts,
    machine,
    ranking,
    scale,
    shapes,
    training,
)
from experiments.benchmarks.tables import Table, serialize_results

SECTIONS: dict[str, Callable[[Runner], Iterator[Table]]] = {
    "machine": machine.measure_machine,
    "quality": training.measure_quality,
    "step": training.measure_step,
    "ranking": ranking.measure_ranking,
    "concepts": training.measure_concepts,
    "clustering": clustering.measure_clustering,
    "startup": commands.measure_startup,
    "commands": commands.measure_commands,
    "calls": features.measure_calls,
    "shapes": shapes.measure_shapes,
    "scale": scale.measure_scale,
    "hosts": hosts.measure_hosts,
    "paper": training.measure_paper,
}

_PROFILE = flags.DEFINE_enum("profile", "cpu", list(PROFILES), "The sizes, and the device.")
_ONLY = flags.DEFINE_list(
    "only", [], f"Some of {', '.join(SECTIONS)}, with no deadline. The first always runs."
)
_GRAPHS = flags.DEFINE_list("graphs", [], "Skip the profile's other graphs.")
_OUT = flags.DEFINE_string(
    "out", None, "The output directory; by default a new one in runs/benchmarks."
)
_RUNS = flags.DEFINE_string(
    "runs", None, "A directory of finished runs, such as DIR/wn18rr, that need no training."
)
_REFERENCE = flags.DEFINE_string(
    "reference", None, "A checkout of another version, whose commands are timed beside these."
)
_EPOCHS = flags.DEFINE_integer(
    "epochs", 1, "The epochs of the runs at scale; 0 leaves them to the recipe.", lower_bound=0
)


def run_benchmarks(profile: Profile, out: Path) -> bool:
    """Prints each section and saves all so far. Returns whether nothing failed."""
    results: dict[str, Any] = {"profile": dataclasses.asdict(profile), "sections": {}}
    page = ""
    with tempfile.TemporaryDirectory(prefix="conformae-benchmarks-") as temporary_directory:
        runner = Runner(profile, Path(temporary_directory))
        for name in dict.fromkeys(["machine", *profile.sections]):
            started = time.perf_counter()
            runner.notes, runner.measurements = [], []
            tables = list(SECTIONS[name](runner))
            notes = [f"- {note}\n" for note in runner.notes]
            text = "\n".join([*(table.format_markdown() for table in tables), *notes]) + "\n"
            print(text, end="", flush=True)
            page += text
            results["sections"][name] = {
                "seconds": time.perf_counter() - started,
                "tables": tables,
                "notes": runner.notes,
                "measurements": runner.measurements,
            }
            write_json(out / "results.json", serialize_results(results))
            write_text(out / "results.md", page)
    return not runner.has_failed


def main(argv: Sequence[str]) -> int:
    """Checks the flags before anything slow starts."""
    if len(argv) > 1:
        raise app.UsageError(f"Unexpected {argv[1]!r}. Write --flag=value.")
    if unknown := [name for name in _ONLY.value if name not in SECTIONS]:
        raise app.UsageError(f"--only={unknown[0]} is not one of {', '.join(SECTIONS)}.")
    profile = PROFILES[_PROFILE.value]
    graphs = profile.graph_names
    if unknown := [name for name in _GRAPHS.value if name not in graphs]:
        raise app.UsageError(f"--graphs={unknown[0]} is not one of {', '.join(graphs)}.")
    if _RUNS.value and not Path(_RUNS.value).is_dir():
        raise app.UsageError(f"--runs={_RUNS.value} is not a directory of runs.")
    if _REFERENCE.value and not Path(_REFERENCE.value, "conformae_jax").is_dir():
        raise app.UsageError(f"--reference={_REFERENCE.value} has no directory conformae_jax.")
    out = parse_directory_path(
        _OUT.value or f"runs/benchmarks/{_PROFILE.value}-{time.strftime('%Y%m%d-%H%M%S')}"
    )
    if (out / "results.json").exists():
        raise app.UsageError(
            f"{out} holds results, and nothing is overwritten. Give another --out."
        )
    out.mkdir(parents=True, exist_ok=True)
    profile = dataclasses.replace(
        profile,
        graphs=tuple(_GRAPHS.value),
        runs=_RUNS.value,
        reference=_REFERENCE.value,
        scale_epochs=_EPOCHS.value,
    )
    if _ONLY.value:
        profile = dataclasses.replace(profile, sections=tuple(_ONLY.value), deadline=float("inf"))
    has_succeeded = run_benchmarks(profile, out)
    print(f"The results are in {out}.", file=sys.stderr)
    return 0 if has_succeeded else 1


if __name__ == "__main__":
    app.run(main)
