"""Not in the paper: a run that sees no validation triple, or one on a random split of all facts."""

import dataclasses

import numpy as np

import conformae_jax as cj
from conformae_jax.cli.common import GraphSource
from conformae_jax.config.settings import Config
from conformae_jax.data.graph import make_empty_triples
from conformae_jax.data.options import Dialect, SplitOptions, define_option
from conformae_jax.data.splits import merge_splits, split_graph
from conformae_jax.scorers.base import EmbeddingScores
from experiments import tables
from experiments.options import Seeds
from experiments.study import run_program


@dataclasses.dataclass(frozen=True)
class Options:
    """Which control to run."""

    control: str = define_option(
        "train_only",
        "Hold the validation triples out from train; or split all facts anew, at the same sizes.",
        choices=("train_only", "random_split"),
    )


def run_command(
    source: GraphSource,
    options: Options,
    seeds: Seeds,
    config: Config,
    dialect: Dialect,
    split: SplitOptions,
) -> None:
    """Prints the test MRR of the embeddings alone, and with the prior."""
    graph = source.load_graph(dialect, split)
    rows = [
        _measure_control(graph, options.control, config.replace(seed=config.seed + i))
        for i in range(seeds.seeds)
    ]
    print(tables.format_ranges("", {"Test MRR": rows}))


def _measure_control(graph: cj.Graph, control: str, config: Config) -> dict[str, float]:
    known = cj.index_triples(graph.facts, graph.num_entities)
    if control == "random_split":
        facts = np.random.default_rng(config.seed).permutation(merge_splits(graph).train)
        valid, test, train = np.split(facts, np.cumsum([len(graph.valid), len(graph.test)]))
        graph = dataclasses.replace(graph, train=train, valid=valid, test=test, generated_splits=())
    else:  # The run holds out its own validation split, and finally trains on it.
        options = SplitOptions(
            valid_fraction=len(graph.valid) / len(graph.train), split_seed=config.seed
        )
        graph = dataclasses.replace(graph, valid=make_empty_triples(), generated_splits=())
        graph = split_graph(graph, options)
    model = cj.fit(graph, config.replace(progress=False))
    scores = {"Embeddings": EmbeddingScores(model.scorer, model.params), "Model": model.scores}
    return {
        name: cj.rank_metrics(cj.rank_triples(function, known, graph.test))["mrr"]
        for name, function in scores.items()
    }


if __name__ == "__main__":
    raise SystemExit(run_program("controls", run_command, __doc__, None))
