"""Infers the schema of a table whose rows describe entities: names, types, texts or features."""

import dataclasses
import logging
import re
from collections.abc import Container, Sequence

from conformae_jax.data.options import Dialect
from conformae_jax.errors import InputError
from conformae_jax.io.formats.dispatch import open_grid
from conformae_jax.io.formats.raw_tables import Grid, format_fields
from conformae_jax.io.formats.sniffing import Expectation, find_modal_length, is_comment
from conformae_jax.io.schema.headers import MAX_TITLE_ROW_COUNT, build_table, count_filled
from conformae_jax.io.schema.names import (
    ENTITY_NAMES,
    VALUE_NAMES,
    is_generated_header,
    normalize_name,
)
from conformae_jax.io.schema.tables import Profile, Table

logger = logging.getLogger(__name__)

_SEARCHED_COLUMN_COUNT = 50


@dataclasses.dataclass(frozen=True)
class EntitySchema:
    """The columns that a table of entities requires beside the entity.

    Attributes:
      value_role: A key of `VALUE_NAMES`, "feature" for any number of columns, or None.
    """

    value_role: str | None

    def match_names(self, fields: Sequence[str]) -> bool:
        """Returns whether fields are the usual names of the columns."""
        names = [normalize_name(field) for field in fields]
        if self.value_role not in VALUE_NAMES:
            return not set(names).isdisjoint(ENTITY_NAMES)
        value = find_named_column(names, VALUE_NAMES[self.value_role])
        return value is not None and any(
            x in ENTITY_NAMES for x in names[:value] + names[value + 1 :]
        )


NAMES, TYPES, TEXTS = EntitySchema("name"), EntitySchema("type"), EntitySchema("text")
FEATURES, LABELS = EntitySchema("feature"), EntitySchema(None)


def find_named_column(names: Sequence[str], accepted: Sequence[str]) -> int | None:
    """Returns the index of the first of `accepted` that `names` has."""
    return next((names.index(name) for name in accepted if name in names), None)


def strip_brackets(label: str) -> str:
    """Returns an IRI without the angle brackets of SPARQL results."""
    return label[1:-1] if re.fullmatch(r"<[^<>\s]+>", label) else label


def infer_entity_schema(
    source: object, schema: EntitySchema, dialect: Dialect, labels: Container[str]
) -> tuple[Table, int, list[int]]:
    """Returns the table, the index of its entity column and those of its value columns.

    The other options of `dialect` describe the triples, so only its encoding applies.
    """
    min_width = 2 if schema.value_role else 1
    dialect = Dialect(encoding=dialect.encoding)
    grid = open_grid(source, Expectation(dialect, min_width, schema.match_names, labels, True))
    if grid.names is None and not grid.head:
        raise InputError(f"{grid.origin} is empty.")
    index, has_header = (0, True) if grid.names is not None else _find_header(grid, schema, labels)
    table = build_table(grid, index, has_header, min_width)
    if not table.sample:
        raise InputError(f"{table.origin} has no rows of data.")
    if table.width < min_width:
        raise InputError(
            f"{table.describe_columns()}; expected the entity and its {schema.value_role}."
        )

    columns = [index for index in range(table.width) if _is_content(table, index, labels)]
    has_index = table.header and not table.names[0] and table.get_profile(0).is_integer
    if has_index and schema is not FEATURES and len(columns) > min_width:
        columns = [index for index in columns if index != 0]
    columns = columns if len(columns) >= min_width else list(range(table.width))
    entity = _select_entity_column(table, columns, schema, labels)
    others = [index for index in columns if index != entity]
    if schema is FEATURES or (schema is LABELS and (table.header or not others)):
        return table, entity, others if schema is FEATURES else []
    accepted = VALUE_NAMES.get(schema.value_role or "", ())
    value = find_named_column([table.names[index] for index in others], accepted)
    if value is None and (len(others) != 1 or schema is LABELS):
        roles = " and the ".join(filter(None, ["entity", schema.value_role]))
        raise InputError(
            f"{table.describe_columns()}, and it is ambiguous which are the {roles}. Add a header "
            f"with the names {roles.replace(' and the', ',')}."
        )
    return table, entity, [others[value or 0]]


def _find_header(grid: Grid, schema: EntitySchema, labels: Container[str]) -> tuple[int, bool]:
    """Returns the index in the head of the header or the first row, and whether it is a header."""
    rows = [fields for _, fields in grid.head]
    width = find_modal_length([len(row) for row in rows], 2)
    first_known = len(rows)
    for index, fields in enumerate(rows[:MAX_TITLE_ROW_COUNT]):
        known_count = sum(strip_brackets(x) in labels for x in fields[:_SEARCHED_COLUMN_COUNT] if x)
        is_above_text = Profile([row[-1] for row in rows[index + 1 :] if row[-1]]).is_text
        is_numbered = is_generated_header(fields) and (
            not known_count or not fields[0] or is_above_text
        )
        is_named = schema.match_names(fields) and known_count < min(2, len(fields))
        # An entity may be called `id` or `name`, and then it precedes a number.
        is_data = known_count and schema is FEATURES and Profile(fields[1:]).is_number
        if (is_named or is_numbered) and not is_data:
            return index, True
        if known_count:
            first_known = index
            break
    if schema is LABELS:
        return 0, width > 1 and first_known == 1
    min_count = 2 if schema is not FEATURES else max(2, width - 1)
    is_wide = [count_filled(row) >= min_count and not is_comment(row) for row in rows]
    first = min(is_wide.index(True) if any(is_wide) else 0, first_known)
    # Export details, such as `Author, Ann`, are as wide as the data, and end at a blank row.
    for index in range(min(first_known, len(rows) - 1, MAX_TITLE_ROW_COUNT), first, -1):
        if grid.head[index][0] > grid.head[index - 1][0] + 1 and schema is not TEXTS:
            first = index if first_known < len(rows) else first
            break
    if first == first_known:
        return first, False
    if schema is FEATURES:
        return first, any(Profile([x]).is_text for x in rows[first][1:] if x)
    if schema is TEXTS:
        # The entity may be new, so only one or two words above longer texts are a header.
        space_counts = [max(field.count(" ") for field in row) for row in rows[first:]]
        has_header = space_counts[0] <= 1 and max(space_counts) >= 3
        if has_header:
            logger.warning("%s: read %s as a header.", grid.origin, format_fields(rows[first]))
        return first, has_header
    return first, True


def _count_known(table: Table, index: int, labels: Container[str]) -> int:
    return sum(strip_brackets(x) in labels for x in table.get_profile(index).distinct)


def _is_content(table: Table, index: int, labels: Container[str]) -> bool:
    """Returns False for an unnamed column that is blank or is the row index of a data frame."""
    if table.names[index]:
        return True
    profile = table.get_profile(index)
    if not (table.header and index == 0 and profile.is_integer):
        return bool(profile.values)
    others = range(1, min(table.width, _SEARCHED_COLUMN_COUNT))
    has_entities = any(
        table.names[i] in ENTITY_NAMES[:7]
        or (table.get_profile(i).is_text and _count_known(table, i, labels))
        for i in others
    )
    return not has_entities and bool(_count_known(table, index, labels))


def _select_entity_column(
    table: Table, columns: list[int], schema: EntitySchema, labels: Container[str]
) -> int:
    """Returns the best-named column that has known labels. Without a header, it is the first."""
    if not table.header:
        return columns[0]
    names = table.names
    value = find_named_column(names, VALUE_NAMES.get(schema.value_role or "", ()))
    candidates = [index for index in columns if index != value] or columns
    named = sorted(
        (index for index in candidates if names[index] in ENTITY_NAMES),
        key=lambda index: ENTITY_NAMES.index(names[index]),
    )
    ordered = list(dict.fromkeys([*named, *candidates[:_SEARCHED_COLUMN_COUNT], candidates[-1]]))
    counts = {index: _count_known(table, index, labels) for index in ordered}
    # Numbers coincide with integer labels, so the first column with enough of them is preferred.
    if named and counts[named[0]] and table.get_profile(named[0]).is_integer:
        return named[0]
    return next(index for index in ordered if 2 * counts[index] >= max(counts.values()))
