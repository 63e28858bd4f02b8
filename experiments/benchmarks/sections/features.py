"""Every feature as a call in Python."""

from collections.abc import Iterator
from typing import Any

from experiments.benchmarks.harness import Runner
from experiments.benchmarks.sections.commands import write_inputs
from experiments.benchmarks.tables import Table

_SCORERS = ("complex", "distmult", "cp", "tucker")


def measure_calls(runner: Runner) -> Iterator[Table]:
    """A table for each graph, with the inputs of the commands."""
    for name, flags in runner.profile.feature_graphs.items():
        trained = runner.prepare_run(name, flags)
        if trained and (prepared := write_inputs(runner, trained["run"])):
            source = runner.prepare_graph(name)["source"]
            yield Table(
                f"Python on {name}",
                f"{prepared['about']}. Only the call is timed, and not opening the run.",
                list(_time_python_calls(runner, source, prepared["inputs"])),
            )


def _time_python_calls(
    runner: Runner, source: str, inputs: dict[str, str]
) -> Iterator[dict[str, Any]]:
    rank, count = runner.profile.feature_rank, runner.profile.num_queries

    def time_call(
        label: str, feature: str, repeats: int = 0, queries: int = 0, **extra: str
    ) -> dict:
        case = {"source": source, "rank": rank, "out": str(runner.make_directory()), **inputs}
        case |= {"feature": feature, "repeats": repeats, **extra}
        result = runner.run_job("features.time_feature", **case)
        return {
            "call": label,
            "first call s": result["first"],
            "of which compiling": result["compiling"],
            "again s": result["again"],
            "queries/s": queries / result["again"] if queries else "",
            **runner.get_memory_columns("peak", result),
        }

    yield time_call("reading", "read")
    yield time_call("path features", "path_features")
    yield time_call("clustering into roles", "roles")
    yield time_call("communities", "communities")
    for scorer in _SCORERS:
        yield time_call(f"an epoch of {scorer}, rank {rank}", "epoch", repeats=1, scorer=scorer)
    yield time_call("fitting the prior", "prior")
    yield time_call("ranking the test triples", "evaluate", repeats=1)
    yield time_call("predict", "predict", repeats=9, queries=1)
    yield time_call(f"predict, {count:,} queries", "predict_many", repeats=1, queries=count)
    yield time_call("describing the concepts", "concepts")
    yield time_call("explain", "explain", repeats=1)
    yield time_call("discover", "discover", repeats=1)
    yield time_call(f"the probabilities of {count:,} triples", "score", repeats=1)
    yield time_call("audit", "audit")
    yield time_call("completing types", "types")
    yield time_call("add", "add")
    yield time_call("saving the model", "save")
    yield time_call("opening the model", "load")
    yield time_call("the report, metrics and concepts.tsv", "report")
    yield time_call("export", "export")
