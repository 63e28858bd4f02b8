"""Adds facts to a trained model: only the rows of new entities and relations are fitted."""

import contextlib
import dataclasses
import logging
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from conformae_jax.components import TrainingComponents
from conformae_jax.concepts.communities import assign_new_entity_communities
from conformae_jax.concepts.prior import Prior
from conformae_jax.concepts.prior.stages import StageOptions
from conformae_jax.concepts.prior.transfer import (
    MIN_TRANSFER_TRIPLES,
    Transfer,
    find_detached_entities,
    fit_transfer,
)
from conformae_jax.concepts.roles import assign_new_entity_roles, assign_roles_by_text
from conformae_jax.concepts.taxonomy.extension import extend_taxonomy
from conformae_jax.config.defaults import count_network_queries
from conformae_jax.data.graph import Graph
from conformae_jax.data.labels import Vocabulary
from conformae_jax.data.options import Dialect, TableSource, TripleSource
from conformae_jax.data.triples import is_in
from conformae_jax.datasets.attributes import attach_new_attributes
from conformae_jax.errors import InputError
from conformae_jax.inference.measurement import complete_metrics
from conformae_jax.inference.state import ModelState, State
from conformae_jax.io.annotations import read_names, read_texts_by_key
from conformae_jax.io.encoding import append_entities, extend_graph
from conformae_jax.scorers.base import Params
from conformae_jax.sharding import copy_to_host
from conformae_jax.training.optimizers import Adagrad
from conformae_jax.training.trainer import TrainState

logger = logging.getLogger(__name__)

_EPOCHS = 8
_MIN_STEPS = 60
_MIN_REPLAY = 2000
_MAX_NEAR_MATCHES = 10
# Without embeddings, the graph network is worth this many times its usual training.
_TRANSFER_REPEATS = 8


def add_triples(
    model: State,
    source: TripleSource | None,
    dialect: Dialect,
    *,
    names: TableSource | None = None,
    text: TableSource | None = None,
    features: TableSource | None = None,
) -> State:
    """Returns a new model. Facts between old entities reach it through the prior's counts."""
    old, graph = model.graph, _read_additions(model, source, dialect, names, text, features)
    triples = np.concatenate([model.trained_triples, graph.train[len(old.train) :]])
    # An entity that an earlier call added with only its text still counts as new.
    is_new = ~np.isin(np.arange(graph.num_entities), old.facts[:, ::2])
    params = _fit_new_rows(model, graph, is_new)
    roles, communities, families = model.roles, model.communities, model.families
    if roles is not None:
        is_trained = np.isin(np.arange(graph.num_entities), triples[:, ::2])
        pending = np.flatnonzero((is_new & is_trained)[: old.num_entities])
        roles = assign_new_entity_roles(params, roles, triples, pending)
        if graph.text_vectors is not None:
            entities = np.flatnonzero(is_new & ~is_trained)
            roles = assign_roles_by_text(roles, graph.text_vectors, entities, is_trained)
    if communities is not None:
        communities = assign_new_entity_communities(communities, triples, graph.num_entities)
    if families is not None:
        families = assign_new_entity_communities(
            families, triples, graph.num_entities, families=True
        )
    prior = model.prior and model.prior.extend(old, graph)
    if (taxonomy := model.taxonomy) is not None:
        taxonomy = extend_taxonomy(taxonomy, triples, graph.num_entities)
    valid_ranks, test_ranks = None, None
    if model.trained_splits:  # These ranks cannot be measured again.
        if model.valid_ranks is not None:
            valid_ranks = model.valid_ranks[is_in(old.valid, graph.valid)]
        if model.test_ranks is not None:
            test_ranks = model.test_ranks[is_in(old.test, graph.test)]
    return model.replace(
        graph=graph,
        params=params,
        roles=roles,
        communities=communities,
        families=families,
        taxonomy=taxonomy,
        prior=prior,
        transfer=_update_transfer(model, graph, triples, roles, prior),
        calibration=model.calibration
        and model.calibration.drop_links(triples[len(model.trained_triples) :]),
        valid_ranks=valid_ranks,
        test_ranks=test_ranks,
        metrics={"measured": "before facts were added", **complete_metrics(model)},
    )


def describe_near_matches(old: ModelState, new: ModelState) -> list[str]:
    """Returns a line for each of the first labels that `new` added and that resemble old ones."""
    lines = [
        f"Added {label!r} as a new {vocabulary.kind}. {sentence}"
        for vocabulary, labels in (
            (old.entity_vocabulary, new.entities),
            (old.relation_vocabulary, new.relations),
        )
        for label, sentence in vocabulary.find_near_matches(labels[len(vocabulary) :]).items()
    ]
    if len(lines) <= _MAX_NEAR_MATCHES + 1:
        return lines
    remainder = f"{len(lines) - _MAX_NEAR_MATCHES:,} more new labels resemble existing ones."
    return [*lines[:_MAX_NEAR_MATCHES], remainder]


def _read_additions(
    model: ModelState,
    source: TripleSource | None,
    dialect: Dialect,
    names: TableSource | None,
    text: TableSource | None,
    features: TableSource | None,
) -> Graph:
    """Returns the model's graph with the new facts, and the new entities of `source` and `text`."""
    if source is None and text is None:
        raise InputError("There is nothing to add: give `triples`, `text` or both.")
    graph = model.graph
    if source is not None:
        graph = extend_graph(graph, source, dialect, model.trained_splits)

    def apply_names(graph: Graph) -> Graph:
        if names is None:
            return graph
        entity_names = read_names(names, graph.entities, dialect, defaults=graph.names)
        return dataclasses.replace(graph, names=entity_names)

    texts = None
    if text is not None:
        # A row of `text` that uses a new entity's name must not add a second entity.
        with contextlib.suppress(InputError):  # `names` may cover only entities of `text`.
            graph = apply_names(graph)
        known = Vocabulary(graph.entities, graph.names)
        if not (texts := read_texts_by_key(text, dialect, set(graph.entities))):
            raise InputError("`text` has no row with both an entity and a text.")
        graph = append_entities(graph, [key for key in texts if key not in known])
    graph = attach_new_attributes(apply_names(graph), len(model.entities), texts, features, dialect)
    if not (model.prior and model.prior.attributes):
        if not graph.degrees[len(model.entities) :].all():
            raise InputError(
                "`text` has new entities with no fact, and this model cannot predict from text: "
                "text did not improve its validation ranks. Give their facts in `triples`."
            )
        if text is not None or features is not None:
            logger.warning("This model's predictions use neither `text` nor `features`.")
    return graph


def _update_transfer(
    model: ModelState,
    graph: Graph,
    triples: np.ndarray,
    roles: np.ndarray | None,
    prior: Prior | None,
) -> Transfer | None:
    """Fits a prior for the added entities that no path joins to the trained ones, if enough do."""
    config, transfer, facts = model.config, model.transfer, graph.train[len(model.graph.train) :]
    was_member = transfer.is_member if transfer else np.zeros(len(model.entities), bool)
    is_member = find_detached_entities(facts, graph.num_entities, was_member)
    fact_count = is_member[facts[:, ::2]].all(axis=1).sum()
    if roles is None or not config.concept_prior or fact_count < MIN_TRANSFER_TRIPLES:
        return transfer and Transfer(transfer.prior.extend(model.graph, graph), is_member)
    logger.info("%d facts share no entity with the trained graph: fitting their prior.", fact_count)
    is_best = config.preset == "best"
    query_count = count_network_queries(_TRANSFER_REPEATS * len(triples), is_best=is_best)
    options = StageOptions(config.seed, True, query_count, is_best, config.progress)
    attributes = prior.attributes if prior else None
    return fit_transfer(graph, triples, is_member, roles, attributes, options)


def _fit_new_rows(model: ModelState, graph: Graph, is_new: np.ndarray) -> Params:
    old, config = model.graph, model.config
    rng = np.random.default_rng(config.seed)

    def extend_params(fill: Any, old_rows: Any = None) -> Params:
        """Returns the tables with rows from `fill(shape)` before the concepts and before ISA."""

        def insert_rows(rows: np.ndarray, index: int, count: int) -> np.ndarray:
            return np.concatenate(
                [rows[:index], fill((count, rows.shape[1])), rows[index:]], dtype="f"
            )

        params = jax.tree.map(old_rows or copy_to_host, model.params)
        return params.replace(
            entities=insert_rows(
                params.entities, old.num_entities, graph.num_entities - old.num_entities
            ),
            relations=insert_rows(
                params.relations, old.num_relations, graph.num_relations - old.num_relations
            ),
            num_entities=graph.num_entities,
        )

    params = extend_params(lambda shape: rng.normal(0, 1e-3, shape))
    facts = graph.train[len(old.train) :]
    replay = model.trained_triples
    untrained_relations = np.setdiff1d(facts[:, 1], replay[:, 1])
    has_new_entity = is_new[facts[:, ::2]].any(axis=1)
    facts = facts[has_new_entity | np.isin(facts[:, 1], untrained_relations)]
    if not len(facts):
        return params

    # Adagrad divides by the root of a row's sum, so an infinite sum freezes the row.
    sums = extend_params(np.zeros, lambda rows: np.full(rows.shape, np.inf, np.float32))
    # A new entity with no fact would be trained only as a negative.
    is_free = is_new & np.isin(np.arange(len(is_new)), facts[:, ::2])
    sums.entities[: len(is_new)] = np.where(is_free, 0, np.inf)[:, None]  # type: ignore[index]
    sums.relations[untrained_relations] = 0  # type: ignore[index]
    trainer = TrainingComponents(config, model.own_scorer, Adagrad(0.1), mesh=None).trainer
    state = jax.tree.map(jnp.asarray, TrainState(params, sums, jnp.int32(0)))
    # Replayed facts give the new entities their negatives. The sample must have the weight of all
    # the old facts, or the new entities would rank high for unrelated queries.
    size = min(max(len(facts), _MIN_REPLAY), len(replay))
    weights = np.repeat(np.array([1, len(replay) / size], np.float32), [len(facts), size])
    steps_per_epoch = -(-(len(facts) + size) // trainer.batch_size)
    for epoch in range(max(_EPOCHS, _MIN_STEPS // steps_per_epoch)):
        triples = np.concatenate([facts, rng.choice(replay, size, replace=False)])
        state, _ = trainer.epoch(jax.random.key(epoch), state, triples, weights)
    return jax.device_get(state.params).replace(shared=params.shared)
