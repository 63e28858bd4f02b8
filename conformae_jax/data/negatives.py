"""Adds triples that are known to be false to a graph."""

import dataclasses
import logging
from collections.abc import Sequence

import numpy as np

from conformae_jax.data.graph import Graph
from conformae_jax.data.labels import Vocabulary, format_label_sample
from conformae_jax.data.triples import drop_duplicates, is_in

logger = logging.getLogger(__name__)


def encode_negatives(
    graph: Graph, entities: Sequence[str], relations: Sequence[str], rows: np.ndarray
) -> np.ndarray:
    """Converts rows of indices into `entities` and `relations` to distinct int32 `[n, 3]` ids.

    Rows with a label that the graph lacks, and rows that are facts, are dropped with a warning.
    """
    entity_ids = Vocabulary(graph.entities, graph.names).find_ids(entities)
    relation_ids = Vocabulary(graph.relations, kind="relation").find_ids(relations)
    subjects, predicates, objects = rows.T
    triples = np.stack([entity_ids[subjects], relation_ids[predicates], entity_ids[objects]], 1)
    triples = triples[(triples >= 0).all(axis=1)]
    if len(triples) < len(rows):
        unknown = [entities[index][:80] for index in np.flatnonzero(entity_ids < 0).tolist()]
        unknown += [relations[index][:80] for index in np.flatnonzero(relation_ids < 0).tolist()]
        logger.warning(
            "Dropped %d of %d negatives, as no fact has the labels %s.",
            *(len(rows) - len(triples), len(rows), format_label_sample(unknown)),
        )
    if (is_fact := is_in(triples, graph.facts)).any():
        subject, relation, object_ = triples[is_fact][0]
        logger.warning(
            "Dropped %d negatives that are also given as facts, such as %s.",
            is_fact.sum(),
            (graph.entities[subject], graph.relations[relation], graph.entities[object_]),
        )
    return drop_duplicates(triples[~is_fact])


def add_negatives(
    graph: Graph, entities: Sequence[str], relations: Sequence[str], rows: np.ndarray
) -> Graph:
    """Returns the graph with the result of `encode_negatives` appended to its negatives."""
    negatives = encode_negatives(graph, entities, relations, rows)
    return dataclasses.replace(
        graph, negatives=drop_duplicates(np.concatenate([graph.negatives, negatives]))
    )
