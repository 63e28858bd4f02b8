"""Infers the schema of a table of triples, from its header and its values together."""

import dataclasses
import re
from collections.abc import Collection, Container

from conformae_jax.data.options import Dialect
from conformae_jax.errors import InputError
from conformae_jax.io.formats.raw_tables import Grid, format_fields
from conformae_jax.io.schema import headers, identifiers, matching, ordering, truth
from conformae_jax.io.schema import names as vocabulary
from conformae_jax.io.schema.identifiers import Descriptors
from conformae_jax.io.schema.ordering import Roles
from conformae_jax.io.schema.tables import Table

EDGE_LIST_RELATION = "related_to"
BRACKETED_NODE = r"<[A-Za-z][\w+.-]*:[^<>\s]*>|_:\S+"
PLAIN_NODE = r"[A-Za-z][\w+.-]*:\S+|_:\S+"
# The node id, node name, subject, relation and object of Neo4j's exports as CSV and as JSON.
_NEO4J_HEADERS = (
    ("_id", "name", "_start", "_type", "_end"),
    ("id", "properties.name", "start.id", "label", "end.id"),
)


@dataclasses.dataclass(frozen=True)
class TripleSchema:
    """How the rows of `table` become triples.

    Attributes:
      table: The rows.
      roles: The indices of the subject, the relation and the object.
      truth_column: The index of the truth label, if any.
      descriptors: The type and name columns of the subject and of the object.
      node_columns: If rows of nodes precede the relationships, their id and name columns.
      node_pattern: If the fields are RDF terms, the pattern of those that are not literals.
    """

    table: Table
    roles: Roles
    truth_column: int | None = None
    descriptors: tuple[Descriptors, Descriptors] = (Descriptors(), Descriptors())
    node_columns: tuple[int, int | None] | None = None
    node_pattern: str | None = None

    @property
    def has_descriptors(self) -> bool:
        """Whether any type or name accompanies the entities."""
        return any(dataclasses.replace(x, has_ids=False) != Descriptors() for x in self.descriptors)


@dataclasses.dataclass(frozen=True)
class Context:
    """What is known beyond the table itself.

    Attributes:
      dialect: The user's overrides.
      labels: Labels that are known to be data.
      relations: Those of `labels` that are relations.
      template: The schema of the train split, which the other splits share.
      is_query: Whether a subject or an object may be blank.
      is_tail_second: Whether the format's convention is subject, object, relation.
      ignores_truth: Whether the caller takes every row, whatever its truth label.
    """

    dialect: Dialect
    labels: Container[str] = ()
    relations: Collection[str] = ()
    template: TripleSchema | None = None
    is_query: bool = False
    is_tail_second: bool = False
    ignores_truth: bool = False


def infer_triple_schema(grid: Grid, context: Context, retain_rows: bool = True) -> TripleSchema:
    """Returns the schema of `grid`, or raises an `InputError` that names the ambiguity."""
    if grid.skipped_counts is not None:
        return TripleSchema(Table(grid, grid.names, 0, 3), (0, 1, 2))
    dialect = _resolve_dialect(grid, context)
    table = headers.locate_triple_header(
        grid, dialect, context.labels, is_query=context.is_query, retain_rows=retain_rows
    )
    if not table.sample:
        hint = " If its only row is data, set `header=False`." if grid.is_typed_in else ""
        raise InputError(f"{table.origin} has no rows of data.{hint}")
    if schema := _match_neo4j_export(table, dialect):
        return schema

    may_have_header = not table.header and dialect.header is None and grid.is_typed_in
    try:
        schema = _select_columns(_inherit_header(table, context.template), dialect, context)
    except InputError:
        # A header that is read as data distorts the evidence, so that cause is reported first.
        if may_have_header and table.width == 3:
            headers.check_first_row(table, (0, 1, 2), context.labels)
        raise
    if may_have_header:
        columns = [index for index in schema.roles if index is not None]
        headers.check_first_row(schema.table, columns, context.labels)
    elif table.header and not grid.is_typed_in and dialect.header is None and not dialect.columns:
        _check_frame_header(table, schema.roles)
    if (
        schema.roles[1] is None
        and context.relations
        and EDGE_LIST_RELATION not in context.relations
    ):
        raise InputError(
            f"{table.describe_columns()}, and no relation column, which the graph requires."
        )
    return dataclasses.replace(
        schema, node_pattern=_detect_node_pattern(schema.table, schema.roles)
    )


def _resolve_dialect(grid: Grid, context: Context) -> Dialect:
    """Returns the overrides for one split, which may lack the header that train has."""
    dialect, template = context.dialect, context.template
    if template is None or not grid.head:
        return dialect
    first_row = grid.head[0][1]
    if list(template.table.header or ()) == first_row:
        return dataclasses.replace(dialect, header=True)
    is_id_row = not template.table.header and first_row[0] == "0"
    if is_id_row or (dialect.header and any(field in context.relations for field in first_row)):
        return dataclasses.replace(dialect, header=False)
    if dialect.columns and any(field in context.relations for field in first_row):
        return dataclasses.replace(dialect, header=False)
    return dialect


def _inherit_header(table: Table, template: TripleSchema | None) -> Table:
    """Gives a split without a header that of train, if its relations are where train has them."""
    if template is None or table.header or not template.table.header:
        return table
    relation = template.roles[1]
    if table.width != template.table.width or template.table.grid.skipped_counts is not None:
        return table
    if relation is not None:
        relations = template.table.get_profile(relation)
        overlaps = [relations.compute_overlap(table.get_profile(i)) for i in range(table.width)]
        if not overlaps[relation] and any(overlaps):
            return table
    return dataclasses.replace(table, header=template.table.header)


def _select_columns(table: Table, dialect: Dialect, context: Context) -> TripleSchema:
    explicit = _find_explicit_roles(table, dialect)
    used = {index for index in explicit or () if index is not None}
    truth_column = _find_truth_column(table, dialect, context, used)
    excluded = [] if truth_column is None else [truth_column]
    if explicit:
        roles = explicit
    elif inherited := _inherit_roles(table, context, excluded):
        roles = inherited
    elif context.is_query and not table.header and table.width == 3:
        roles = ordering.match_known_relations(table, (0, 1, 2), context.relations) or (0, 1, 2)
    elif table.header and not vocabulary.is_generated_header(table.header):
        roles = matching.assign_named_roles(table, excluded, context.relations)
        identifiers.check_id_spaces(table, roles)
    else:
        columns = [index for index in range(table.width) if index not in excluded]
        if context.is_tail_second and len(columns) == 3:
            columns = [columns[0], columns[2], columns[1]]
        roles = ordering.assign_positional_roles(table, columns, context.relations)

    used = {index for index in (*roles, truth_column) if index is not None}
    if context.is_query or context.ignores_truth:
        truth_column = None
    elif truth_column is None and dialect.truth_column is None:
        truth.check_binary_columns(table, used)
    subject, object_ = (identifiers.find_descriptors(table, index, used) for index in roles[::2])  # type: ignore[arg-type]
    return TripleSchema(table, roles, truth_column, (subject, object_))


def _find_explicit_roles(table: Table, dialect: Dialect) -> Roles | None:
    if not dialect.columns:
        return None
    subject, relation, object_ = (table.find_column(x, "columns") for x in dialect.columns)
    if subject is None or object_ is None:
        raise InputError(
            f"In `columns={','.join(dialect.columns)}`, only the relation can be none."
        )
    if len({subject, relation, object_}) < 3:
        raise InputError(f"`columns={','.join(dialect.columns)}` selects one column twice.")
    return subject, relation, object_


def _find_truth_column(
    table: Table, dialect: Dialect, context: Context, used: set[int]
) -> int | None:
    if context.is_query:
        return None
    if dialect.truth_column is None:
        if not any(table.names) and not used:
            used = {0, 1, 2}
        elif table.header and vocabulary.is_generated_header(table.header):
            is_last_binary = table.get_profile(table.width - 1).is_binary
            has_room = sum(map(bool, table.names)) == 4 and table.width - 1 not in used
            return table.width - 1 if is_last_binary and has_room else None
        elif not used:
            pairs = vocabulary.find_column_pairs(table.names)
            used = set(pairs[0].columns) if pairs else set()
        return truth.find_truth_column(table, used)
    try:
        index = table.find_column(dialect.truth_column, "truth_column")
    except InputError:
        # The splits of one graph need not all have the column; `read_graph` requires that one has.
        return None
    if index in used:
        raise InputError(f"`columns` and `truth_column={dialect.truth_column}` select one column.")
    return index


def _inherit_roles(table: Table, context: Context, excluded: list[int]) -> Roles | None:
    """Returns the columns of a split that correspond to those of train, if it has them."""
    template = context.template
    if template is None or template.table.grid.skipped_counts is not None:
        return None
    subject, relation, object_ = template.roles
    if table.header:
        names = {i: template.table.names[i] for i in template.roles if i is not None}
        if not all(name and table.names.count(name) == 1 for name in names.values()):
            return None
        indices = {index: table.names.index(name) for index, name in names.items()}
    else:
        order = sorted(index for index in template.roles if index is not None)
        width = template.table.width - (template.truth_column is not None)
        columns = [index for index in range(table.width) if index not in excluded]
        if len(columns) not in (width, len(order)):
            return None
        indices = dict(zip(order, columns if len(columns) == len(order) else order, strict=True))
    if relation is None:
        return indices[subject], None, indices[object_]
    roles = (indices[subject], indices[relation], indices[object_])
    if table.header or table.get_profile(roles[1]).is_integer:
        return roles
    if table.get_profile(roles[1]).distinct.isdisjoint(context.relations) and table.width >= 3:
        # The order differs from that of train, so the default order applies to the entities.
        first, middle, last = sorted(roles)
        return (
            ordering.match_known_relations(table, (first, middle, last), context.relations) or roles
        )
    return roles


def _match_neo4j_export(table: Table, dialect: Dialect) -> TripleSchema | None:
    """Matches an export of nodes and relationships, of which a sample may have only the nodes."""
    header = list(table.header or ())
    for node_id, node_name, *roles in _NEO4J_HEADERS:
        if {node_id, *roles} <= set(header) and not dialect.columns:
            name = header.index(node_name) if node_name in header else None
            subject, relation, object_ = map(header.index, roles)
            node_columns = (header.index(node_id), name)
            return TripleSchema(table, (subject, relation, object_), node_columns=node_columns)
    return None


def _detect_node_pattern(table: Table, roles: Roles) -> str | None:
    """Returns the pattern of the nodes if the fields are RDF terms, as in SPARQL results."""
    subjects = table.get_profile(roles[0])
    if subjects.match_all(BRACKETED_NODE) and any(x.startswith("<") for x in subjects.values):
        return f"<[^<>]*>|{PLAIN_NODE}"
    if roles[1] is None or not table.header or not subjects.match_all(PLAIN_NODE):
        return None
    # SPARQL's CSV does not mark a literal, but writes every IRI in full.
    has_iris = table.get_profile(roles[1]).match_all(r"https?://\S+")
    objects = table.get_profile(roles[2]).values
    return PLAIN_NODE if has_iris and any(map(re.compile(PLAIN_NODE).fullmatch, objects)) else None


def _check_frame_header(table: Table, roles: Roles) -> None:
    """Raises for a data frame whose column names are the first triple of a headerless file."""
    header = list(table.header or ())
    subject, relation, object_ = roles
    if relation is None or vocabulary.is_generated_header(header) or table.grid.names is None:
        return
    if table.names[relation] in vocabulary.RELATION_NAMES and len(header[relation]) > 1:
        return
    sides = [subject, object_]
    if table.count_label(header[relation], [relation], 1) and any(
        table.count_label(header[index], sides, 1) for index in sides
    ):
        raise InputError(
            f"The column names of {table.origin}, {format_fields(header)}, resemble a triple. Read "
            "its file with no header (header=None in pandas), or set `header=True` if they are "
            "names."
        )
