"""Our side of the comparisons of training and ranking."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from conformae_jax.backend import is_accelerator
from conformae_jax.components import TrainingComponents
from conformae_jax.concepts import e_steps
from conformae_jax.config.defaults import resolve_config
from conformae_jax.config.settings import Config
from conformae_jax.datasets.loading import load_graph
from conformae_jax.evaluation.ranking import rank_triples
from conformae_jax.ops.index import index_triples
from conformae_jax.pipeline.fitting import fit
from conformae_jax.scorers.base import EmbeddingScores, Params
from conformae_jax.scorers.factorizations import ComplEx, Reciprocal
from conformae_jax.training.trainer import Trainer
from experiments.benchmarks.jobs.graphs import make_integer_weights, select_triples
from experiments.benchmarks.timing import time_calls


def time_matmul(size: int, repeats: int) -> dict[str, Any]:
    """Times a square float32 product: exact, and at the device's default precision."""
    matrix = jnp.linspace(0, 1, size * size).reshape(size, size)

    def time_product(precision: str) -> float:
        product = jax.jit(functools.partial(jnp.matmul, precision=precision))
        return time_calls(lambda: product(matrix, matrix).block_until_ready(), repeats)[1]["again"]

    device = f"{jax.device_count()} x {jax.devices()[0].device_kind}"
    return {"exact": time_product("highest"), "default": time_product("default"), "device": device}


def train_model(source: str, rank: int) -> dict[str, Any]:
    """Returns the history of the default recipe without concepts."""
    config = Config(
        method="baseline", rank=rank, validate_every=1, train_on_all=False, progress=False
    )
    return {"history": fit(load_graph(source), config).history}


def time_step(source: str, rank: int, batch: int, steps: int, repeats: int) -> dict[str, Any]:
    """Times a full-softmax step of `batch` queries."""
    graph, key = load_graph(source), jax.random.key(0)
    trainer = Trainer(Reciprocal(ComplEx(rank)), regularization=0.1, batch_size=batch // 2)
    state = trainer.init(key, graph.num_entities, graph.num_relations)
    triples = jnp.asarray(graph.train[: steps * trainer.batch_size])

    def run_epoch() -> None:
        nonlocal state
        state, _ = jax.block_until_ready(trainer.epoch(key, state, triples))

    step_count = math.ceil(len(triples) / trainer.batch_size)
    # One product forwards and two backwards, of two operations a term.
    flops = 6 * batch * graph.num_entities * trainer.scorer.entity_size
    return {"seconds": time_calls(run_epoch, repeats)[1]["again"] / step_count, "flops": flops}


def time_ranking(source: str, rank: int, count: int, repeats: int) -> dict[str, Any]:
    """Times the filtered ranks of both sides of `count` triples."""
    graph = load_graph(source)
    entities, relations = make_integer_weights(graph, rank)
    relations = relations.reshape(len(relations), -1)
    params = Params(jnp.asarray(entities), jnp.asarray(relations), {}, graph.num_entities)
    scores = EmbeddingScores(Reciprocal(ComplEx(rank)), params)
    known, triples = index_triples(graph.facts, graph.num_entities), select_triples(graph, count)
    ranks, seconds = time_calls(lambda: rank_triples(scores, known, triples), repeats)
    return {
        "rate": ranks.size / seconds["again"],
        "ranks": ranks.tolist(),
        "flops": 2 * entities.size,
    }


def time_epochs(source: str, count: int, repeats: int, settings: dict[str, Any]) -> dict[str, Any]:
    """Times an epoch after the first, with its share of E-steps; and one E-step alone."""
    graph = load_graph(source)
    # An epoch's work does not depend on which concept an entity starts in.
    config = Config(first_concepts="random", warmup_epochs=0, **settings)
    config = resolve_config(config, graph, on_accelerator=is_accelerator())
    components = TrainingComponents(config)
    concepts = components.first_concepts(graph)
    state = components.init_train_state(
        graph, 0 if concepts is None else components.config.num_concepts
    )
    stream = components.epochs(graph, state, concepts)
    state, concepts, _ = jax.block_until_ready(next(stream))
    period, e_step_seconds = 1, math.nan
    if config.method == "conformae":
        period, triples = components.config.epochs_per_e_step, jnp.asarray(graph.train)
        e_step = e_steps.assign_concepts if config.e_step == "paper" else e_steps.reassign_concepts

        def run_e_step() -> float:
            after = e_step(components.trainer.scorer, state.params, triples, concepts)
            return float(jnp.mean(concepts != after))

        # This also compiles it before the epochs that are timed.
        e_step_seconds = time_calls(run_e_step, repeats)[1]["again"]
    count = period * math.ceil(count / period)
    seconds = sum(time_calls(lambda: float(next(stream)[2].loss))[1]["first"] for _ in range(count))
    return {"seconds": seconds / count, "e_step": e_step_seconds, "period": period}
