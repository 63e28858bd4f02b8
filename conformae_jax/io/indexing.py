"""Reads the splits of a graph, and converts their labels to ids."""

import dataclasses
import logging
import re
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from conformae_jax.data.graph import Graph, make_empty_triples
from conformae_jax.data.labels import merge_equivalent_labels, warn_on_confusable_labels
from conformae_jax.data.negatives import add_negatives
from conformae_jax.data.options import Dialect, TripleSource
from conformae_jax.data.triples import drop_duplicates, sort_unique_triples
from conformae_jax.errors import InputError
from conformae_jax.io.directories import find_split_files
from conformae_jax.io.formats import containers, dispatch, id_maps, raw_tables
from conformae_jax.io.formats.inputs import InputFile, get_source_path
from conformae_jax.io.schema.identifiers import SIDES
from conformae_jax.io.schema.triples import EDGE_LIST_RELATION, Context
from conformae_jax.io.tables import TripleRows, read_triple_rows, resolve_typed_ids

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class _TableLabels:
    """The labels of a table, as a container that needs no index of the entities."""

    table: pa.Table
    relations: frozenset[str]

    def __contains__(self, label: object) -> bool:
        columns = (self.table[side] for side in SIDES)
        return label in self.relations or any(
            raw_tables.mask_members(column, [str(label)]).any() for column in columns
        )


def read_graph(source: TripleSource, dialect: Dialect) -> Graph:
    """Reads the splits of a container as they are given, or any one table of triples as `train`."""
    path = get_source_path(source)
    files, is_container = containers.list_inputs(path) if path else ([], False)
    splits = find_split_files(files, str(path), path.is_dir()) if path and is_container else None
    if splits:
        sources: list[tuple[str, object]] = [(x, file) for x in splits for file in splits[x]]
        if re.search("train|trn", splits["train"][0].stem):
            _warn_on_unused_files(files, splits)
    else:
        sources = [("train", files[0] if len(files) == 1 else source)]
    parts = _read_splits([file for _, file in sources], files, dialect)
    split_names = [name for name, _ in sources]

    tables: dict[str, list[pa.Table]] = {name: [] for name in split_names}
    for name, part in zip(split_names, parts, strict=True):
        tables[name].append(part.select_triples(True))
        if not len(tables[name][-1]):
            raise InputError(
                f"{part.schema.table.origin}: every row is labelled as negative. If that column "
                "is not a truth label, set `truth_column=none`."
            )
    graph = index_graph({name: pa.concat_tables(shards) for name, shards in tables.items()})
    warn_on_confusable_labels(graph.entities, "entities")
    warn_on_confusable_labels(graph.relations, "relations", keywords=True)
    interpretations = tuple(
        part.build_interpretation(name if len(tables) > 1 else None)
        for name, part in zip(split_names, parts, strict=True)
    )
    logger.info("Read %s", interpretations[0].format_summary(interpretations[1:]))
    if parts[0].schema.roles[1] is None:
        logger.warning("There is no relation column, so every edge is %r.", EDGE_LIST_RELATION)
    notes = sum((part.extractor.skipped_counts for part in parts), Counter(graph.notes))
    graph = dataclasses.replace(
        graph,
        names=_collect_names(parts, graph),
        notes=dict(notes),
        interpretations=interpretations,
    )
    false_rows = pa.concat_tables(part.select_triples(False) for part in parts)
    return add_negatives(graph, *encode_tables([false_rows])) if len(false_rows) else graph


def _read_splits(
    sources: list[object], files: list[InputFile], dialect: Dialect
) -> list[TripleRows]:
    """Infers the schema from the first source, and applies it to the others."""
    first, context = sources[0], Context(dialect)
    entity_map = relation_map = None
    if isinstance(first, InputFile):
        entity_map, relation_map = id_maps.read_id_maps(first, files, dialect)
        is_openke = id_maps.is_openke_split(first)
        if (is_openke or first.suffix == ".del") and dialect.header is None:
            dialect = dataclasses.replace(dialect, header=False)
        relations = frozenset(relation_map.labels if relation_map else ())
        context = Context(dialect, relations=relations, is_tail_second=is_openke)
    parts = [read_triple_rows(first, context)]
    if len(sources) > 1:
        relations = frozenset(pc.unique(parts[0].table["relation"]).to_pylist())
        labels = _TableLabels(parts[0].table, relations)
        shared = dataclasses.replace(
            context, labels=labels, relations=relations, template=parts[0].schema
        )
        parts += [read_triple_rows(source, shared) for source in sources[1:]]
    if dialect.truth_column and all(part.schema.truth_column is None for part in parts):
        parts[0].schema.table.find_column(dialect.truth_column, "truth_column")

    for index, part in enumerate(parts):
        table = part.table
        for column, id_map in enumerate((entity_map, relation_map, entity_map)):
            if id_map:
                decoded = id_map.decode_ids(table[column], part.schema.table.origin)
                table = table.set_column(column, table.column_names[column], decoded)
        parts[index] = dataclasses.replace(part, table=table)
    return resolve_typed_ids(parts, context)


def _warn_on_unused_files(files: list[InputFile], splits: dict[str, list[InputFile]]) -> None:
    """Warns of tables that may be the missing split under a name that is not recognized."""
    used, suffix = [file.name for x in splits.values() for file in x], splits["train"][0].suffix
    unused = [
        x.name for x in dispatch.list_tables(files) if x.name not in used and x.suffix == suffix
    ]
    if unused and (missing := [name for name in ("valid", "test") if name not in splits]):
        logger.warning(
            "No file is named after the %s split, and %s were not read.",
            *(" or ".join(missing), raw_tables.format_fields(unused)),
        )


def _collect_names(parts: Sequence[TripleRows], graph: Graph) -> tuple[str, ...] | None:
    """Returns the names that accompany typed ids or the ids of Neo4j's nodes, if any."""
    names: dict[str, str] = {}
    for part in parts:
        names |= part.extractor.node_names
        for side in SIDES if part.has_type_prefix else ():
            pairs = part.table.group_by([side, f"{side}_name"], use_threads=False).aggregate([])
            names.update(row for row in raw_tables.convert_to_rows(pairs.columns) if row[1])
    return tuple(map(names.get, graph.entities, graph.entities)) if names else None


def index_graph(splits: Mapping[str, pa.Table]) -> Graph:
    """Assigns ids to the labels in sorted order and merges the duplicates within each split.

    Args:
      splits: Tables of subject, relation and object labels, under "train" and, if they are given,
        "valid" and "test". Given splits keep the order of their rows. A lone "train" is sorted,
        so that what is later held out from it does not depend on that order.
    """
    tables = list(splits.values())
    entities, relations, rows = encode_tables(tables)
    parts = np.split(rows, np.cumsum([len(table) for table in tables[:-1]], dtype=int))
    deduplicate = sort_unique_triples if len(parts) == 1 else drop_duplicates
    triples = {name: deduplicate(part) for name, part in zip(splits, parts, strict=True)}
    duplicate_count = len(rows) - sum(map(len, triples.values()))
    return Graph(
        entities,
        relations,
        train=triples["train"],
        valid=triples.get("valid", make_empty_triples()),
        test=triples.get("test", make_empty_triples()),
        notes={"duplicates": duplicate_count} if duplicate_count else {},
    )


def encode_tables(tables: list[pa.Table]) -> tuple[tuple[str, ...], tuple[str, ...], np.ndarray]:
    """Returns the sorted entities and relations, and every row as int32 indices into them."""
    if not sum(map(len, tables)):
        return (), (), make_empty_triples()
    entities, entity_ids = _encode_columns([table[side] for side in (0, 2) for table in tables])
    relations, relation_ids = _encode_columns([table[1] for table in tables])
    subjects, objects = np.split(entity_ids, 2)
    return entities, relations, np.stack([subjects, relation_ids, objects], axis=1)


def _encode_columns(columns: list[pa.ChunkedArray]) -> tuple[tuple[str, ...], np.ndarray]:
    """Returns the sorted distinct labels, and the int32 id of each field, column after column."""
    chunks = [chunk for column in columns for chunk in column.chunks]
    encoded = pc.dictionary_encode(pa.chunked_array(chunks, pa.string()))
    labels = encoded.chunks[-1].dictionary
    if not pc.all(pc.string_is_ascii(labels)).as_py():
        labels = raw_tables.build_string_array(merge_equivalent_labels(labels.to_pylist()))
    spellings = pc.dictionary_encode(labels)
    labels = spellings.dictionary
    order = pc.sort_indices(labels)
    ids = np.empty(len(labels), np.int32)
    np.put(ids, np.from_dlpack(order).astype(np.int64), np.arange(len(labels)))
    ids = ids[raw_tables.convert_to_numpy(spellings.indices)]
    codes: np.ndarray = np.concatenate([np.from_dlpack(chunk.indices) for chunk in encoded.chunks])
    return tuple(labels.take(order).to_pylist()), ids[codes]
