"""`conformae inspect`."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from conformae_jax.cli.common import FormatOptions, GraphSource
from conformae_jax.cli.printing import print_json, print_table
from conformae_jax.config.settings import Config
from conformae_jax.data.options import Dialect, SplitOptions


def run_command(
    source: GraphSource, display: FormatOptions, dialect: Dialect, split: SplitOptions
) -> None:
    """Prints how a graph was read, its statistics, and the estimated cost of a default run."""
    from conformae_jax.config.defaults import resolve_config
    from conformae_jax.config.estimates import estimate_cost
    from conformae_jax.data.statistics import graph_statistics

    graph = source.load_graph(dialect, split, allow_unsplit=True)
    config = resolve_config(Config(), graph)
    seconds, memory_bytes = estimate_cost(config, graph)
    statistics = graph_statistics(graph)
    statistics["default_run"] = {
        "rank": config.rank,
        "epochs": config.epochs,
        "estimated_seconds": round(seconds),
        "estimated_megabytes": round(memory_bytes / 1e6),
    }
    if display.json:
        interpretations = [dataclasses.asdict(x) for x in graph.interpretations]
        print_json(statistics | {"interpretation": interpretations})
        return
    for x in graph.interpretations:
        print_table([x.split or "file", x.file], list(x.format_details().items()))
    relations = sorted(statistics.pop("relations").items(), key=lambda item: -item[1]["train"])
    print_table(["relation", "train", "valid", "test"], [[r, *x.values()] for r, x in relations])
    print_table([source.data, ""], list(_flatten_statistics(statistics)))


def _flatten_statistics(statistics: dict[str, Any], prefix: str = "") -> Iterator[list[str]]:
    from conformae_jax.data.labels import format_label_sample

    for key, value in statistics.items():
        name = prefix + key.replace("num_", "").replace("_", " ")
        if isinstance(value, dict):
            yield from _flatten_statistics(value, f"{name}: ")
        elif isinstance(value, list):
            yield [name, format_label_sample(value) or "none"]
        else:
            yield [name, f"{round(value, 1):,}"]
