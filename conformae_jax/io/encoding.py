"""Encodes further triples with the ids of a loaded graph, to evaluate on or to add to it."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from conformae_jax.data.graph import Graph
from conformae_jax.data.labels import ExistingLabels, Vocabulary, warn_on_confusable_labels
from conformae_jax.data.negatives import add_negatives, encode_negatives
from conformae_jax.data.options import DEFAULT_DIALECT, Dialect, TripleSource
from conformae_jax.data.triples import drop_duplicates, is_in
from conformae_jax.errors import InputError

# Distinct entities and relations, and int32 `[n, 3]` indices into them.
_EncodedRows = tuple[tuple[str, ...], tuple[str, ...], np.ndarray]


def collect_existing_labels(graph: Graph) -> ExistingLabels:
    """Returns every label and name of a graph, which the readers use to infer a schema."""
    return ExistingLabels([*graph.entities, *(graph.names or ())], graph.relations)


def encode_triples(
    graph: Graph, source: TripleSource, dialect: Dialect = DEFAULT_DIALECT
) -> np.ndarray:
    """Reads triples of the graph's labels or names as int32 `[n, 3]`, in the input's order.

    Rows that are labelled false are omitted.

    Raises:
      InputError: For a label that the graph does not have, with near matches.
    """
    facts, negatives = _read_encoded_triples(graph, source, dialect)
    if not len(facts[2]):
        raise InputError(f"All {len(negatives[2]):,} rows of the triples are labelled as negative.")
    return _map_to_graph_ids(graph, *facts)


def read_negatives(
    graph: Graph, source: TripleSource, dialect: Dialect = DEFAULT_DIALECT
) -> np.ndarray:
    """Reads distinct triples that are known to be false as int32 `[n, 3]`, in the input's order.

    Of a table with a truth label column, only the false rows are read. Rows with a label that the
    graph lacks, and rows that are facts of the graph, are dropped and counted in a warning.
    """
    return encode_negatives(graph, *_read_encoded_triples(graph, source, dialect, False)[1])


def extend_graph(
    graph: Graph,
    source: TripleSource,
    dialect: Dialect = DEFAULT_DIALECT,
    trained_splits: Sequence[str] = (),
) -> Graph:
    """Adds triples to a graph, with their new entities and relations.

    Existing ids are unchanged, and new ones follow them. Triples that `train` lacks are appended
    to it, once each, and removed from the other splits and from the negatives. Rows that are
    labelled false are appended to the negatives.

    Args:
      graph: The graph to extend.
      source: Triples, as for `load_graph`. An existing entity may be given by label or by name.
      dialect: Overrides for the detected format.
      trained_splits: Held-out splits that a model has trained on. Their triples are not new.
    """
    (entities, relations, rows), negatives = _read_encoded_triples(graph, source, dialect)
    old_entities, old_relations = (
        Vocabulary(graph.entities, graph.names),
        Vocabulary(graph.relations),
    )
    new_entities = tuple(label for label in entities if label not in old_entities)
    graph = dataclasses.replace(
        append_entities(graph, new_entities),
        relations=graph.relations + tuple(r for r in relations if r not in old_relations),
    )
    warn_on_confusable_labels(graph.entities, "entities")
    warn_on_confusable_labels(graph.relations, "relations", keywords=True)
    triples = drop_duplicates(_map_to_graph_ids(graph, entities, relations, rows))
    for split in trained_splits:
        triples = triples[~is_in(triples, getattr(graph, split))]
    graph = dataclasses.replace(
        graph,
        train=np.concatenate([graph.train, triples[~is_in(triples, graph.train)]]),
        valid=graph.valid[~is_in(graph.valid, triples)],
        test=graph.test[~is_in(graph.test, triples)],
        withheld=graph.withheld[~is_in(graph.withheld, triples)],
        negatives=graph.negatives[~is_in(graph.negatives, triples)],
    )
    return add_negatives(graph, *negatives) if len(negatives[2]) else graph


def append_entities(graph: Graph, labels: Sequence[str]) -> Graph:
    """Appends new entities, named by their labels, with no text and with missing features."""
    count, vectors = len(labels), graph.text_vectors
    features = graph.features and {
        name: np.pad(values, (0, count), constant_values=np.nan)
        for name, values in graph.features.items()
    }
    return dataclasses.replace(
        graph,
        entities=(*graph.entities, *labels),
        names=graph.names and (*graph.names, *labels),
        texts=graph.texts and graph.texts + ("",) * count,
        text_vectors=None if vectors is None else np.pad(vectors, ((0, count), (0, 0))),
        features=features,
    )


def _read_encoded_triples(
    graph: Graph, source: TripleSource, dialect: Dialect, is_true_by_default: bool = True
) -> tuple[_EncodedRows, _EncodedRows]:
    """Returns the true rows and the false rows."""
    from conformae_jax.io.indexing import encode_tables
    from conformae_jax.io.tables import read_labelled_rows

    rows = read_labelled_rows(source, dialect, collect_existing_labels(graph))
    facts, negatives = (encode_tables([rows.select_triples(x)]) for x in (True, False))
    is_labelled = rows.schema.truth_column is not None
    return (facts, negatives) if is_labelled or is_true_by_default else (negatives, facts)


def _map_to_graph_ids(
    graph: Graph, entities: tuple[str, ...], relations: tuple[str, ...], rows: np.ndarray
) -> np.ndarray:
    """Converts rows of indices into `entities` and `relations` to rows of the graph's ids."""
    entity_ids = Vocabulary(graph.entities, graph.names).ids(entities)
    relation_ids = Vocabulary(graph.relations, kind="relation").ids(relations)
    subjects, predicates, objects = rows.T
    return np.stack([entity_ids[subjects], relation_ids[predicates], entity_ids[objects]], axis=1)
