"""Attaches texts, their vectors and numeric features to the entities of a graph."""

import dataclasses
import logging
from collections.abc import Mapping

import numpy as np

from conformae_jax.data.graph import Graph
from conformae_jax.data.labels import Vocabulary
from conformae_jax.data.options import Dialect, TableSource
from conformae_jax.datasets.encoders import encode_texts, resolve_encoder_name
from conformae_jax.errors import InputError
from conformae_jax.io.annotations import join_texts, read_features, read_texts

logger = logging.getLogger(__name__)


def attach_attributes(
    graph: Graph,
    text: TableSource | None,
    text_encoder: str | None,
    features: TableSource | None,
    dialect: Dialect,
) -> Graph:
    """Returns `graph` with the given attributes, which replace any that it has."""
    if text is None and text_encoder is not None:
        raise InputError(f"`text_encoder={text_encoder}` has nothing to encode without `text`.")
    if features is not None:
        graph = dataclasses.replace(
            graph, features=read_features(features, graph.entities, dialect)
        )
    if text is None:
        return graph
    texts, encoder = read_texts(text, graph.entities, dialect), resolve_encoder_name(text_encoder)
    graph = dataclasses.replace(graph, texts=texts, text_encoder=encoder, text_vectors=None)
    return dataclasses.replace(graph, text_vectors=_encode_entities(graph, 0)) if encoder else graph


def attach_new_attributes(
    graph: Graph,
    first_entity: int,
    text: Mapping[str, str] | None,
    features: TableSource | None,
    dialect: Dialect,
) -> Graph:
    """Fills in the attributes of the entities from `first_entity` on. The others keep theirs.

    The keys of `text` are labels or names of the graph's entities.
    """
    for name, source, old in (("text", text, graph.texts), ("features", features, graph.features)):
        if source is not None and not old:
            raise InputError(f"The model was trained without `{name}`, so it cannot use any.")
    if features is not None and graph.features:
        columns = read_features(features, graph.entities, dialect)
        if columns.keys() != graph.features.keys():
            raise InputError(
                f"`features` has the columns {list(columns)}, and the model was trained with "
                f"{list(graph.features)}."
            )
        columns = {
            name: np.concatenate([old[:first_entity], columns[name][first_entity:]])
            for name, old in graph.features.items()
        }
        graph = dataclasses.replace(graph, features=columns)
    if text is not None and graph.texts:
        ids = Vocabulary(graph.entities, graph.names).ids(text).tolist()
        by_id = join_texts(zip(ids, text.values(), strict=True))
        texts = tuple(by_id.get(entity, "") for entity in range(graph.num_entities))
        pairs = zip(texts[:first_entity], graph.texts, strict=False)
        if count := sum(new not in ("", old) for new, old in pairs):
            logger.warning("%d existing entities keep their text; train again to change it.", count)
        graph = dataclasses.replace(graph, texts=graph.texts[:first_entity] + texts[first_entity:])
        if graph.text_vectors is not None and any(texts[first_entity:]):
            parts = [graph.text_vectors[:first_entity], _encode_entities(graph, first_entity)]
            graph = dataclasses.replace(graph, text_vectors=np.concatenate(parts))
    return graph


def _encode_entities(graph: Graph, first_entity: int) -> np.ndarray:
    """Encodes each text, after the entity's readable name if the text has none of its words."""
    assert graph.texts is not None and graph.text_encoder is not None
    texts = list(graph.texts[first_entity:])
    for row, name in enumerate((graph.names or ())[first_entity:]):
        first_word = "".join(x if x.isalnum() else " " for x in name.casefold()).split()[:1]
        is_label = name == graph.entities[first_entity + row]
        if (
            texts[row]
            and first_word
            and not is_label
            and first_word[0] not in texts[row].casefold()
        ):
            texts[row] = f"{name}, {texts[row]}"
    return encode_texts(texts, graph.text_encoder)
