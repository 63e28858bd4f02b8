"""Ranking and discovery on a saved run."""

import dataclasses
from typing import Any

import numpy as np

from conformae_jax.data.triples import is_in
from conformae_jax.evaluation.ranking import rank_triples
from conformae_jax.model import Model
from experiments.benchmarks.timing import time_calls


def time_hub(run: str, count: int) -> dict[str, Any]:
    """Times the ranks of `count` test triples, before and after a hub is linked to every entity.

    The hub's triples are split as the others are, and the weights stay the same.
    """
    model, rng = Model.load(run), np.random.default_rng(0)
    graph = model.graph
    hub_triples = rng.permutation(graph.num_entities)[:, None] * [1, 0, 0]
    hub_triples = hub_triples[~is_in(hub_triples, graph.facts)].astype(np.int32)
    test, train = np.split(hub_triples, [len(hub_triples) * len(graph.test) // len(graph.facts)])
    linked = dataclasses.replace(
        graph,
        train=np.concatenate([graph.train, train]),
        test=rng.permutation(np.concatenate([graph.test, test])),
    )

    def time_ranking(model: Model) -> float:
        arguments = (model.scores, model.known(), model.graph.test[:count])
        return time_calls(lambda: rank_triples(*arguments), 1)[1]["again"]

    return {"before": time_ranking(model), "after": time_ranking(model.replace(graph=linked))}


def time_discovery(run: str, relation: str | None) -> dict[str, Any]:
    """Times `discover`, and measures the fraction of the exact search's links that it finds."""
    model = Model.load(run)
    links, seconds = time_calls(lambda: model.discover(relation), 1)
    expected, exact_seconds = time_calls(lambda: model.discover(relation, exact=True))
    found = {link[:3] for link in links} & {link[:3] for link in expected}
    return {**seconds, "exact": exact_seconds["first"], "recall": len(found) / len(expected)}
