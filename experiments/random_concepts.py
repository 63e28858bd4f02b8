"""Not in the paper: the default model against one with size-matched random concepts throughout."""

import numpy as np

import conformae_jax as cj
from conformae_jax.cli.common import GraphSource
from conformae_jax.config.settings import Config
from conformae_jax.data.options import Dialect, SplitOptions
from conformae_jax.errors import InputError
from experiments import tables
from experiments.options import Seeds
from experiments.study import run_program


def run_command(
    source: GraphSource, seeds: Seeds, config: Config, dialect: Dialect, split: SplitOptions
) -> None:
    """Trains both models for each seed, and prints their test MRR and the learned roles' scores."""
    if config.method == "baseline" or config.preset == "paper":
        raise InputError("This experiment needs roles and communities: use the default preset.")
    graph = source.load_graph(dialect, split)
    config = config.replace(concept_prior=False, train_on_all=False, progress=False)
    rows = [
        _compare_models(graph, config.replace(seed=config.seed + i)) for i in range(seeds.seeds)
    ]
    print(tables.format_ranges("", {"Test MRR and roles": rows}))


def _compare_models(graph: cj.Graph, config: Config) -> dict[str, float]:
    learned = cj.fit(graph, config)
    views = np.stack(list(learned.views.values()))
    # One permutation of the linked entities keeps every size and the nesting of the levels.
    linked, shuffled = np.flatnonzero(learned.graph.degrees), views.copy()
    shuffled[:, linked] = views[:, np.random.default_rng(config.seed).permutation(linked)]
    control = cj.fit(
        graph,
        config.replace(method="conforma"),
        features=lambda *_: np.zeros((graph.num_entities, 1), np.float32),
        cluster=lambda *_: shuffled[0],
    )
    ours, random = _measure_with_prior(learned, views), _measure_with_prior(control, shuffled)
    scores = learned.concept_scores().get("role", {})
    return {"Learned": ours, "Random": random, "Gain": ours - random, **scores}


def _measure_with_prior(model: cj.Model, views: np.ndarray) -> float:
    reranker = cj.PriorReranker(roles=views[0], communities=views[1:], seed=model.config.seed)
    scores = reranker.fit(model.scores, model.graph).scores
    return cj.rank_metrics(cj.rank_triples(scores, model.known(), model.graph.test))["mrr"]


if __name__ == "__main__":
    raise SystemExit(run_program("random_concepts", run_command, __doc__, None))
