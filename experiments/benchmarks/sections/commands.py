"""Every command as a whole process, beside that of a reference version."""

from collections.abc import Iterator
from typing import Any

from experiments.benchmarks.harness import Result, Runner, make_nan_result
from experiments.benchmarks.tables import Table

_CAPTION = "Whole processes, with an empty compilation cache unless they run a second time."


def measure_startup(runner: Runner) -> Iterator[Table]:
    """Times the help, the demo, a short comparison and the import of JAX."""
    flags, rows = runner.profile.demo_flags, []
    for name in ("--help", "train --help"):
        results = (runner.run_command(*name.split(), is_reference=x) for x in (False, True))
        rows.append(_build_row(name, *results))
    caches = {is_reference: runner.make_directory() for is_reference in (False, True)}
    for name in ("train, the demo", "the same, second run"):
        results = (
            runner.run_training("demo", *flags, cache=cache, is_reference=is_reference)
            for is_reference, cache in caches.items()
        )
        rows.append(_build_row(name, *results))
    flags = ("--data=demo", "--seeds=2", "--epochs=2")
    results = (
        runner.run_command("compare", *flags, f"--out={runner.make_directory()}", is_reference=x)
        for x in (False, True)
    )
    rows.append(_build_row(" ".join(["compare", *flags]), *results))
    importing = runner.run_job("features.start_jax")
    rows.append(
        _build_row("Python: importing `fit` and starting JAX", importing, make_nan_result())
    )
    yield Table("Start-up", _CAPTION, rows)


def measure_commands(runner: Runner) -> Iterator[Table]:
    """A table for each graph. Each version works on its own run."""
    for name, flags in runner.profile.feature_graphs.items():
        if not (trained := runner.prepare_run(name, flags)):
            continue
        if not (prepared := write_inputs(runner, trained["run"])):
            continue
        inputs = prepared["inputs"] | {"source": runner.prepare_graph(name)["source"]}
        reference = runner.prepare_run(name, flags, is_reference=True)
        ours = _time_commands(runner, inputs, is_reference=False)
        theirs = {}
        if reference:
            theirs = _time_commands(runner, inputs | {"run": reference["run"]}, is_reference=True)
        rows = [_build_row(" ".join(["train", *flags]), trained, reference)]
        rows += [_build_row(x, ours[x], theirs.get(x, make_nan_result())) for x in ours]
        caption = f"{prepared['about']}. {_CAPTION} The relation is `{inputs['relation']}`."
        yield Table(f"Commands on {name}", caption, rows)


def write_inputs(runner: Runner, run: str) -> Result:
    """Returns the `inputs` that the commands and the Python calls share, and text `about` them."""
    options = {"directory": str(runner.make_directory()), "num_queries": runner.profile.num_queries}
    return runner.run_job("features.write_inputs", run=run, **options)


def _time_commands(runner: Runner, inputs: dict[str, str], is_reference: bool) -> dict[str, Result]:
    """The reference runs only the commands that version 0.1 has."""
    flags = {name: f"--{name}={value}" for name, value in inputs.items()}
    run, relation, count = flags["run"], flags["relation"], f"{runner.profile.num_queries:,}"
    query, held_out = (run, flags["subject"], relation), f"--triples={inputs['held_out']}"
    additions = f"--triples={inputs['additions']}"
    commands = {
        "inspect": ("inspect", f"--data={inputs['source']}"),
        "evaluate": ("evaluate", run),
        f"evaluate, {count} given triples": ("evaluate", run, held_out),
        "predict": ("predict", *query),
        "predict, second run": ("predict", *query),
        "predict --explain": ("predict", *query, "--explain"),
        f"predict, {count} queries": ("predict", run, flags["queries"]),
        "neighbours": ("neighbours", run, f"--entity={inputs['subject']}"),
        "concepts": ("concepts", run),
        "discover, one relation": ("discover", run, relation),
        "add": ("add", run, additions, f"--out={runner.make_directory()}"),
        "export": ("export", run, f"--out={runner.make_directory()}"),
    }
    if not is_reference:
        commands[f"score, {count} triples"] = ("score", run, held_out)
        commands["audit"] = ("audit", run)
        commands["types"] = ("types", run, flags["types"])
    caches = dict.fromkeys(("predict", "predict, second run"), runner.make_directory())
    return {
        name: runner.run_command(*argv, cache=caches.get(name), is_reference=is_reference)
        for name, argv in commands.items()
    }


def _build_row(name: str, ours: Result, reference: Result) -> dict[str, Any]:
    return {
        "command": name,
        "s": ours["wall"],
        "reference s": reference["wall"],
        "speed-up": reference["wall"] / ours["wall"],
        "GB": ours["memory_gb"],
    }
