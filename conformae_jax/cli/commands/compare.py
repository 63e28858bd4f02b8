"""`conformae compare`."""

import dataclasses
from typing import Any

from conformae_jax.cli.common import FormatOptions, GraphSource, OutputOptions
from conformae_jax.cli.printing import print_json, print_table
from conformae_jax.config.settings import Config
from conformae_jax.data.options import Dialect, SplitOptions, define_option
from conformae_jax.io.files import parse_directory_path
from conformae_jax.sweeps.comparison import ARM_NAMES, MIN_SEEDS, compare
from conformae_jax.sweeps.sweep import Shard


@dataclasses.dataclass(frozen=True)
class SeedOptions:
    """The number of seeds per arm."""

    seeds: int = define_option(MIN_SEEDS, "Runs of each arm, with seeds from --seed on.")


def run_command(
    source: GraphSource,
    output: OutputOptions,
    seeds: SeedOptions,
    shard: Shard,
    display: FormatOptions,
    config: Config,
    dialect: Dialect,
    split: SplitOptions,
) -> None:
    """Trains the arms, and prints their test metrics, paired gains and conclusion."""
    graph, directory = source.load_graph(dialect, split), parse_directory_path(output.out)
    summary = compare(graph, config, directory, seeds.seeds, shard)
    if display.json:
        print_json(summary)
        return
    arms = [
        [ARM_NAMES[arm], x["seeds"], x["mrr"], _format_interval(x), x["hits@1"], x["hits@10"]]
        for arm, x in summary["arms"].items()
    ]
    print_table(["arm", "seeds", "mrr", "95% interval", "hits@1", "hits@10"], arms)
    gains = [
        [ARM_NAMES[x["arm"]], ARM_NAMES[x["over"]], x["gain"], _format_interval(x), x["p"]]
        for x in summary["gains"]
    ]
    print_table(["arm", "over", "gain in mrr", "95% interval", "p"], gains)
    print(
        f"On {summary['num_test_triples']:,} test triples. Intervals are over seeds, on one split. "
        "p is the one-sided Wilcoxon\ntest's, not corrected for the number of tests. "
        f"The metrics are in {output.out}.\n"
    )
    print("Do concepts help on this graph?", *summary["answer"], sep="\n")


def _format_interval(metrics: dict[str, Any]) -> str:
    return "-" if metrics["interval"] is None else f"± {metrics['interval']:.4f}"
