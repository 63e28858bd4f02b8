"""Each feature through Python. A function here does the untimed set-up and returns the call."""

import dataclasses
import functools
import importlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from conformae_jax.artifacts import outputs, storage
from conformae_jax.components import TrainingComponents
from conformae_jax.concepts.communities import find_communities
from conformae_jax.concepts.prior import PriorScores
from conformae_jax.concepts.prior.stages import StageOptions, fit_stages
from conformae_jax.concepts.roles import init_roles
from conformae_jax.config.defaults import resolve_config
from conformae_jax.config.settings import Config
from conformae_jax.data.features import path_features
from conformae_jax.datasets.loading import load_graph
from conformae_jax.io.tables import read_queries
from conformae_jax.io.writers import write_table
from conformae_jax.model import Model
from conformae_jax.ops.index import index_triples
from conformae_jax.reranking import paths
from experiments.benchmarks.timing import time_calls

Call = Callable[[], Any]

_NEW_ENTITIES = 100
_COLUMNS = ("subject", "relation", "object")


def start_jax() -> dict[str, Any]:
    """Does what any script does before its first `fit`."""
    importlib.import_module("conformae_jax.pipeline.fitting")
    return {"devices": jax.device_count()}


def write_inputs(run: str, directory: str, num_queries: int) -> dict[str, Any]:
    """Writes the files of queries and new facts that the command and Python are both given."""
    model = Model.load(run)
    graph, rng = model.graph, np.random.default_rng(0)
    facts, held_out = (
        [(graph.entities[s], graph.relations[r], graph.entities[o]) for s, r, o in triples.tolist()]
        for triples in (
            rng.choice(graph.train, max(num_queries, 3 * _NEW_ENTITIES)),
            graph.test[:num_queries],
        )
    )
    tables = {
        "held_out": held_out,
        "queries": [(s, r, "?") for s, r, _ in facts[:num_queries]],
        "additions": [
            (f"newcomer_{i // 3}", r, o) for i, (_, r, o) in enumerate(facts[: 3 * _NEW_ENTITIES])
        ],
    }
    files = {name: str(Path(directory) / f"{name}.tsv") for name in tables}
    for name, rows in tables.items():
        write_table(files[name], dict(zip(_COLUMNS, zip(*rows, strict=True), strict=True)))
    files["types"] = str(Path(directory) / "types.tsv")
    entities, types, _ = zip(*facts[:_NEW_ENTITIES], strict=True)
    write_table(files["types"], {"entity": entities, "type": types})
    prior = "with" if model.prior else "without"
    return {
        "inputs": {"run": run, **files, "subject": facts[0][0], "relation": facts[0][1]},
        "about": f"{graph}, a model of rank {model.config.rank} {prior} the prior",
    }


def read_and_index(source: str) -> dict[str, Any]:
    """Times reading and splitting a graph, and then indexing its facts."""
    graph, reading = time_calls(lambda: load_graph(source))
    _, indexing = time_calls(
        lambda: jax.block_until_ready(index_triples(graph.facts, graph.num_entities))
    )
    return {"reading": reading["first"], "indexing": indexing["first"]}


def time_feature(feature: str, repeats: int, **case: Any) -> dict[str, Any]:
    """Times one method of `_FeatureCalls`, and the part of it that XLA spends compiling."""
    call, compiling = getattr(_FeatureCalls(**case), f"prepare_{feature}")(), []

    def record_duration(event: str, duration_secs: float, **_: Any) -> None:
        if event.endswith("/backend_compile_duration"):
            compiling.append(duration_secs)

    jax.monitoring.register_event_duration_secs_listener(record_duration)
    _, seconds = time_calls(lambda: jax.block_until_ready(call()), repeats)
    return {**seconds, "compiling": float(sum(compiling))}


@dataclasses.dataclass
class _FeatureCalls:
    source: str
    run: str
    queries: str
    additions: str
    held_out: str
    types: str
    subject: str
    relation: str
    rank: int
    out: str
    scorer: str = "complex"

    @functools.cached_property
    def model(self) -> Model:
        return Model.load(self.run)

    def prepare_read(self) -> Call:
        return lambda: load_graph(self.source)

    def prepare_load(self) -> Call:
        return lambda: Model.load(self.run)

    def prepare_path_features(self) -> Call:
        graph = self.model.graph
        return lambda: path_features(0, graph.train, graph.num_entities, graph.num_relations)

    def prepare_roles(self) -> Call:
        graph, key = self.model.graph, jax.random.key(0)
        count: Any = self.model.config.num_concepts
        return lambda: init_roles(key, graph, count)

    def prepare_communities(self) -> Call:
        graph = self.model.graph
        return lambda: find_communities(0, graph.train, graph.num_entities)

    def prepare_epoch(self) -> Call:
        graph = self.model.graph
        config = Config(method="baseline", scorer=self.scorer, rank=self.rank)
        components = TrainingComponents(resolve_config(config, graph))
        epochs = components.epochs(graph, components.init_train_state(graph, 0), None)
        return lambda: next(epochs)

    def prepare_prior(self) -> Call:
        model = self.model
        scores = model.first_stage_scores

        def fit() -> Any:
            tables = model.tables.replace(rules=paths.mine_rules(0, model.known("train")))
            unfitted = PriorScores(model.scorer, scores.params, tables, {})
            return fit_stages(unfitted, None, model.graph, model.known(), StageOptions())

        return fit

    def prepare_evaluate(self) -> Call:
        return functools.partial(self.model.ranks, self.model.graph.test)

    def prepare_predict(self) -> Call:
        return functools.partial(self.model.predict, self.subject, self.relation)

    def prepare_predict_many(self) -> Call:
        return functools.partial(self.model.predict, queries=read_queries(self.queries))

    def prepare_explain(self) -> Call:
        return functools.partial(
            self.model.explain, self.model.predict(self.subject, self.relation)
        )

    def prepare_score(self) -> Call:
        return functools.partial(self.model.estimate_probabilities, self.held_out)

    def prepare_audit(self) -> Call:
        return self.model.audit

    def prepare_types(self) -> Call:
        return functools.partial(self.model.complete_types, self.types)

    def prepare_concepts(self) -> Call:
        return self.model.concepts

    def prepare_discover(self) -> Call:
        return functools.partial(self.model.discover, self.relation)

    def prepare_add(self) -> Call:
        model = self.model
        return lambda: model.add(self.additions).params

    def prepare_save(self) -> Call:
        return functools.partial(storage.write_model, Path(self.out), self.model)

    def prepare_report(self) -> Call:
        return functools.partial(outputs.write_outputs, Path(self.out), self.model)

    def prepare_export(self) -> Call:
        return functools.partial(self.model.export, self.out)
