"""Reads any table that a command takes: triples, queries, labels, or values of entities."""

import dataclasses
import logging
import unicodedata
from collections.abc import Container, Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from conformae_jax.data.graph import Interpretation
from conformae_jax.data.labels import ExistingLabels
from conformae_jax.data.options import DEFAULT_DIALECT, Dialect, TableSource, TripleSource
from conformae_jax.errors import InputError
from conformae_jax.io.extraction import ROLES, TripleExtractor, check_field_counts, extract_labels
from conformae_jax.io.formats import raw_tables
from conformae_jax.io.formats.dispatch import open_grid
from conformae_jax.io.formats.raw_tables import Batch, convert_to_rows
from conformae_jax.io.formats.sniffing import Expectation
from conformae_jax.io.schema import identifiers
from conformae_jax.io.schema.entities import (
    LABELS,
    EntitySchema,
    infer_entity_schema,
    strip_brackets,
)
from conformae_jax.io.schema.headers import has_triple_names
from conformae_jax.io.schema.tables import Table
from conformae_jax.io.schema.triples import Context, TripleSchema, infer_triple_schema

logger = logging.getLogger(__name__)

_PLACEHOLDERS = ("", "?")
_SKIPPED_NOUNS = {
    "skipped_literals": "statements whose object is a literal",
    "skipped_quoted_triples": "statements about quoted triples or N3 formulas",
}


@dataclasses.dataclass(frozen=True)
class TripleRows:
    """The rows of one source, in the columns that `TripleExtractor` describes."""

    table: pa.Table
    extractor: TripleExtractor
    has_type_prefix: bool = False

    @property
    def schema(self) -> TripleSchema:
        """The inferred schema."""
        return self.extractor.schema

    def select_triples(self, is_true: bool) -> pa.Table:
        """Returns the columns `ROLES` of the true or the false rows. An unlabelled row is true."""
        if self.schema.truth_column is None:
            return self.table.select(ROLES).slice(0, None if is_true else 0)
        mask = self.table["is_true"]
        return self.table.select(ROLES).filter(mask if is_true else pc.invert(mask))

    def build_interpretation(self, split: str | None) -> Interpretation:
        """Describes how the source was read."""
        schema, table = self.schema, self.schema.table
        columns = dict(zip(ROLES, schema.roles, strict=True)) | {"truth": schema.truth_column}
        for side, x in zip(identifiers.SIDES, schema.descriptors, strict=True):
            if self.has_type_prefix:
                columns |= {f"{side}_type": x.type_column, f"{side}_name": x.name_column}
        header = table.header or [""] * table.width
        names = [name[:80] or f"column {index + 1}" for index, name in enumerate(header)]
        return Interpretation(
            file=table.origin,
            split=split,
            format=table.grid.format_name,
            delimiter=table.grid.delimiter,
            has_header=bool(table.header) and table.grid.skipped_counts is None,
            columns={role: names[index] for role, index in columns.items() if index is not None},
            ignored_columns=tuple(x for i, x in enumerate(names) if i not in columns.values()),
            sample_triples=tuple(convert_to_rows(self.select_triples(True).slice(0, 3).columns)),
        )


def build_context(dialect: Dialect, labels: Container[str], *, is_query: bool = False) -> Context:
    """Returns the context of a table that is read on its own."""
    relations = labels.relations if isinstance(labels, ExistingLabels) else ()
    return Context(dialect, labels, relations, is_query=is_query)


def _open_extractor(source: object, context: Context, retain_rows: bool = True) -> TripleExtractor:
    grid = open_grid(source, Expectation(context.dialect, 2, has_triple_names, context.labels))
    schema = infer_triple_schema(grid, context, retain_rows)
    check_headers = grid.is_typed_in and not schema.table.header and context.dialect.header is None
    return TripleExtractor(schema, context.labels, context.is_query, check_headers)


def _report_skipped_rows(extractor: TripleExtractor, row_count: int) -> None:
    origin, counts = extractor.schema.table.origin, +extractor.skipped_counts
    if not row_count:
        literals = f" ({counts['skipped_literals']:,} literals)" if counts else ""
        raise InputError(f"{origin} has no rows that are triples between entities{literals}.")
    for key, count in counts.items():
        logger.warning("%s: skipped %d %s.", origin, count, _SKIPPED_NOUNS[key])


def read_triple_rows(source: object, context: Context) -> TripleRows:
    """Infers the schema of a source and reads all its rows. Typed ids have no prefix yet."""
    extractor = _open_extractor(source, context)
    tables = [table for _, table in extractor.iterate_tables()]
    _report_skipped_rows(extractor, sum(map(len, tables)))
    extractor.schema.table.release_rows()
    return TripleRows(pa.concat_tables(tables), extractor)


def _needs_type_prefix(tables: Iterable[pa.Table], schema: TripleSchema, context: Context) -> bool:
    return schema.has_descriptors and identifiers.needs_type_prefix(
        tables,
        schema.table.origin,
        context.labels,
        has_ids=any(x.has_ids for x in schema.descriptors),
        is_forced=bool(context.dialect.columns),
    )


def resolve_typed_ids(parts: Sequence[TripleRows], context: Context) -> list[TripleRows]:
    """Prefixes the ids of all `parts` with their types, if ids restart for each type."""
    typed = [part for part in parts if part.schema.has_descriptors]
    if not typed or not _needs_type_prefix([x.table for x in typed], typed[0].schema, context):
        return list(parts)
    if untyped := [part for part in parts if not part.schema.has_descriptors]:
        raise InputError(
            f"{untyped[0].schema.table.origin} lacks the type columns, without which the ids of "
            f"{typed[0].schema.table.origin} are not unique."
        )
    return [TripleRows(identifiers.add_type_prefix(x.table), x.extractor, True) for x in parts]


def read_labelled_rows(
    source: TripleSource, dialect: Dialect, existing_labels: Container[str]
) -> TripleRows:
    """Reads one source of triples, with any rows that are labelled false."""
    context = build_context(dialect, existing_labels)
    return resolve_typed_ids([read_triple_rows(source, context)], context)[0]


def read_triples(
    source: TripleSource, dialect: Dialect = DEFAULT_DIALECT, existing_labels: Container[str] = ()
) -> pa.Table:
    """Reads the triples that are not labelled false, in the given order and with any duplicates.

    Args:
      source: A file in a format of `docs/data.md`; a data frame; a pyarrow table; an array or a
        list of triples.
      dialect: Overrides for the detected format.
      existing_labels: Labels that are known to be data, which distinguish a row from a header.

    Returns:
      String columns `subject`, `relation` and `object`.
    """
    return read_labelled_rows(source, dialect, existing_labels).select_triples(True)


def _iterate_tables(source: TripleSource, context: Context) -> Iterator[tuple[Batch, pa.Table]]:
    extractor, row_count = _open_extractor(source, context, retain_rows=False), 0
    tables = (table for _, table in extractor.iterate_tables())
    has_prefix = _needs_type_prefix(tables, extractor.schema, context)
    for batch, table in extractor.iterate_tables():
        row_count += len(table)
        yield batch, (identifiers.add_type_prefix(table) if has_prefix else table).select(ROLES)
    _report_skipped_rows(extractor, row_count)


def iterate_triple_batches(
    source: TripleSource,
    dialect: Dialect = DEFAULT_DIALECT,
    existing_labels: Container[str] = (),
    *,
    batch_size: int = 65_536,
) -> Iterator[list[tuple[str, str, str]]]:
    """Yields every row of a table of triples as `(subject, relation, object)` labels.

    The rows are in the input's order, with duplicates and rows labelled false. A batch has between
    1 and `batch_size` rows. An invalid row may raise `InputError` after earlier batches. Delimited
    text is read in bounded memory: one pass samples it for the schema, and another yields it.

    Args:
      source: Any source of `read_triples`.
      dialect: Overrides for the detected format.
      existing_labels: Labels that are known to be data, such as `collect_existing_labels(graph)`.
      batch_size: The maximum row count of a batch.
    """
    context = dataclasses.replace(build_context(dialect, existing_labels), ignores_truth=True)
    for _, table in _iterate_tables(source, context):
        for start in range(0, len(table), batch_size):
            yield convert_to_rows(table.slice(start, batch_size).columns)


def read_queries(
    source: TripleSource, dialect: Dialect = DEFAULT_DIALECT, known: Container[str] = ()
) -> list[tuple[str | None, str, str | None]]:
    """Reads triples whose subject or object is empty or `?`, which becomes None."""
    queries: list[tuple[str | None, str, str | None]] = []
    for batch, table in _iterate_tables(source, build_context(dialect, known, is_query=True)):
        for row, (subject, relation, object_) in enumerate(convert_to_rows(table.columns)):
            if (has_no_subject := subject in _PLACEHOLDERS) == (object_ in _PLACEHOLDERS):
                fields = raw_tables.format_fields([subject, relation, object_])
                raise InputError(
                    f"{batch.format_location(row)}: {fields} is not a query. Exactly one of the "
                    "subject and the object must be empty or ?."
                )
            queries.append(
                (None, relation, object_) if has_no_subject else (subject, relation, None)
            )
    return queries


def read_labels(
    source: TableSource, dialect: Dialect = DEFAULT_DIALECT, existing_labels: Container[str] = ()
) -> list[str]:
    """Reads a list of labels, one per row. Of `dialect`, only the encoding applies."""
    return [label for (label,) in read_columns(source, LABELS, dialect, existing_labels)]


def read_columns(
    source: TableSource, schema: EntitySchema, dialect: Dialect, existing_labels: Container[str]
) -> list[tuple[str, ...]]:
    """Reads the entity and any value of each row. Of `dialect`, only the encoding applies."""
    table, entity, values = infer_entity_schema(source, schema, dialect, existing_labels)
    rows: list[tuple[str, ...]] = []
    for batch, entities in iterate_entity_batches(table, entity, values, existing_labels):
        columns = [
            extract_labels(batch, i, schema.value_role or "", allow_blank=True) for i in values
        ]
        if table.header and table.header[entity].startswith("?"):  # SPARQL results.
            literal = r'^"(.*)"(@[\w-]+|\^\^<.*>)?$|^<(.*)>$'
            columns = [pc.replace_substring_regex(x, literal, r"\1\3") for x in columns]
        rows += zip(entities, *(column.to_pylist() for column in columns), strict=True)
    return rows


def iterate_entity_batches(
    table: Table, entity: int, values: Sequence[int], labels: Container[str]
) -> Iterator[tuple[Batch, list[str]]]:
    """Yields the rows and their entities, spelled as in `labels` where that has them."""
    has_float_ids = table.get_profile(entity).has_float_ids
    for batch in table.iterate_batches():
        batch = table.drop_units_row(batch, [entity])
        entities = extract_labels(batch, entity, "entity").to_pylist()
        for row, label in enumerate(entities):
            if label not in labels:
                spelling = label[:-2] if has_float_ids else strip_brackets(label)
                spellings = (unicodedata.normalize(form, spelling) for form in ("NFC", "NFD"))
                entities[row] = next((x for x in spellings if x in labels), label)
        if batch.field_counts is not None:
            # A row may omit its last values, but the second line of an unquoted text is an error.
            is_unknown = np.array([label not in labels for label in entities], bool)
            is_short = batch.field_counts <= max([entity, *values])
            check_field_counts(batch, is_short & (is_unknown | (len(values) > 1)), table.width)
        yield batch, entities
