"""Names, types, texts and numeric features, aligned with a graph's entity ids."""

import collections
import logging
from collections.abc import Container, Iterable, Sequence
from typing import TypeVar

import numpy as np

from conformae_jax.data.labels import merge_equivalent_labels, warn_on_confusable_labels
from conformae_jax.data.options import DEFAULT_DIALECT, Dialect, TableSource
from conformae_jax.errors import InputError
from conformae_jax.io.features import read_numeric_columns
from conformae_jax.io.formats.inputs import get_source_path
from conformae_jax.io.formats.raw_tables import format_fields
from conformae_jax.io.schema.entities import NAMES, TEXTS, TYPES, EntitySchema
from conformae_jax.io.tables import read_columns

logger = logging.getLogger(__name__)

Key = TypeVar("Key")
Pairs = Iterable[tuple[str, str]]


def read_names(
    source: TableSource,
    entities: Sequence[str],
    dialect: Dialect = DEFAULT_DIALECT,
    *,
    defaults: Sequence[str] | None = None,
) -> tuple[str, ...]:
    """Returns a name for each entity, from a table of (entity, name) or a mapping.

    An entity that has several takes the first. One that has none takes its entry of `defaults`,
    or else its label.
    """
    pairs = _read_pairs(source, NAMES, entities, dialect)
    return align_names([*zip(entities, defaults or (), strict=False), *reversed(pairs)], entities)


def read_types(
    source: TableSource, entities: Sequence[str], dialect: Dialect = DEFAULT_DIALECT
) -> dict[str, np.ndarray]:
    """Returns each type's int32 member ids, from a table of (entity, type) or a mapping.

    An entity may have several rows, or map to a list of types.
    """
    members, names = zip(*_read_pairs(source, TYPES, entities, dialect), strict=True)
    types = align_types(zip(members, merge_equivalent_labels(names), strict=True), entities)
    warn_on_confusable_labels(list(types), "types", keywords=True)
    return types


def read_texts(
    source: TableSource, entities: Sequence[str], dialect: Dialect = DEFAULT_DIALECT
) -> tuple[str, ...]:
    """Returns each entity's text, or "", from a table of (entity, text) or a mapping.

    The rows of one entity are joined with a line break.
    """
    texts = join_texts(_read_pairs(source, TEXTS, entities, dialect))
    return tuple(texts.get(entity, "") for entity in entities)


def read_features(
    source: TableSource, entities: Sequence[str], dialect: Dialect = DEFAULT_DIALECT
) -> dict[str, np.ndarray]:
    """Returns float32 `[num_entities]` for each numeric column, with NaN where it is missing.

    A column with no number is ignored with a warning. In any other, text raises `InputError`.
    """
    ids = {entity: index for index, entity in enumerate(entities)}
    origin, columns, row_ids = read_numeric_columns(source, ids, dialect)
    if not len(row_ids):
        raise InputError(
            f"{origin} gives no features to any entity of the graph. Its rows must be an entity's "
            f"label, such as {entities[0][:80]!r}, and then numbers."
        )
    features = {}
    for name, values in columns.items():
        is_given = ~np.isnan(values)
        given_ids, given = row_ids[is_given], values[is_given].astype(np.float32)
        features[name] = np.full(len(entities), np.nan, np.float32)
        features[name][given_ids] = given
        if len(conflicts := given_ids[features[name][given_ids] != given]):
            raise InputError(
                f"{origin} gives {entities[conflicts[0]][:80]!r} several values of {name[:40]!r}. "
                "Keep one row for each entity."
            )
    if (count := len(np.unique(row_ids))) < len(entities):
        logger.warning("%s gives features to %d of %d entities.", origin, count, len(entities))
    return features


def read_texts_by_key(
    source: TableSource, dialect: Dialect = DEFAULT_DIALECT, existing_labels: Container[str] = ()
) -> dict[str, str]:
    """As `read_texts`, for whichever entities the table has, in its order."""
    rows = read_columns(source, TEXTS, dialect, existing_labels)
    return join_texts((entity, text) for entity, text in rows)


def join_texts(pairs: Iterable[tuple[Key, str]]) -> dict[Key, str]:
    """Joins the non-empty texts of each entity with line breaks."""
    texts = collections.defaultdict(list)
    for entity, text in pairs:
        texts[entity].append(text)
    return {entity: "\n".join(filter(None, rows)) for entity, rows in texts.items() if any(rows)}


def align_names(pairs: Pairs, entities: Sequence[str]) -> tuple[str, ...]:
    """Returns each entity's last name among (label, name) pairs; without one, its label."""
    names = dict(pairs)
    return tuple(map(names.get, entities, entities))


def align_types(pairs: Pairs, entities: Sequence[str]) -> dict[str, np.ndarray]:
    """Returns each type's sorted int32 member ids, from those (label, type) pairs that apply."""
    ids = {entity: index for index, entity in enumerate(entities)}
    members = collections.defaultdict(set)
    for entity, type_name in pairs:
        if entity in ids:
            members[type_name].add(ids[entity])
    return {
        type_name: np.array(sorted(members[type_name]), np.int32) for type_name in sorted(members)
    }


def _read_pairs(
    source: TableSource, schema: EntitySchema, entities: Sequence[str], dialect: Dialect
) -> list[tuple[str, str]]:
    """Returns the rows that have a value and whose entity is in `entities`."""
    labels = set(entities)
    rows = read_columns(source, schema, dialect, labels)
    pairs = [(entity, value) for entity, value in rows if value and entity in labels]
    origin, role = get_source_path(source) or "the table", schema.value_role
    if not pairs:
        raise InputError(
            f"{origin} gives no {role} to any entity of the graph. Its rows must be an entity's "
            f"label, such as {entities[0][:80]!r}, and then its {role}; the first is "
            f"{format_fields(rows[0] if rows else ())}."
        )
    if (count := len(dict(pairs))) < len(labels):
        logger.warning("%s gives a %s to %d of %d entities.", origin, role, count, len(labels))
    return pairs
