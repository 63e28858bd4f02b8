"""The peer PyKEEN: its ComplEx and its evaluator, on the weights that the others rank with."""

from typing import Any

import numpy as np
import torch
from pykeen.evaluation import RankBasedEvaluator
from pykeen.models import ComplEx
from pykeen.triples import CoreTriplesFactory

from conformae_jax.datasets.loading import load_graph
from experiments.benchmarks.jobs.graphs import make_integer_weights, select_triples
from experiments.benchmarks.jobs.pytorch import use_device
from experiments.benchmarks.timing import time_calls


def time_ranking(
    source: str, rank: int, count: int, repeats: int, batch: int, device: str
) -> dict[str, Any]:
    """Times the filtered ranks of both sides of `count` triples."""
    use_device(device)
    graph = load_graph(source)
    facts, triples = (
        torch.from_numpy(x).long() for x in (graph.facts, select_triples(graph, count))
    )
    # Without inverse relations, PyKEEN ranks subjects ten times slower than objects.
    factory = CoreTriplesFactory.create(
        facts, graph.num_entities, graph.num_relations, create_inverse_triples=True
    )
    model = ComplEx(triples_factory=factory, embedding_dim=rank, random_seed=0)
    entities, relations = make_integer_weights(graph, rank)
    tables = (*model.entity_representations, *model.relation_representations)
    for table, rows in zip(tables, (entities, relations.reshape(-1, 2 * rank)), strict=True):
        (weight,) = table.parameters()
        # PyKEEN keeps each imaginary part next to its real one.
        weight.data.copy_(torch.from_numpy(rows).view(-1, 2, rank).mT.reshape(weight.shape))
    model.to(device)

    def compute_ranks() -> np.ndarray:
        evaluator = RankBasedEvaluator(metrics=["mrr"], add_defaults=False, clear_on_finalize=False)
        evaluator.evaluate(
            model,
            triples,
            batch_size=batch,
            additional_filter_triples=[facts],
            use_tqdm=False,
            do_time_consuming_checks=False,
        )
        sides = (evaluator.ranks[side, "realistic"] for side in ("tail", "head"))
        return np.stack([np.concatenate(batches) for batches in sides], axis=1)

    ranks, seconds = time_calls(compute_ranks, repeats)
    return {"rate": ranks.size / seconds["again"], "ranks": ranks.tolist()}
