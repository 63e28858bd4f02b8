"""Typed identifiers: ids that are unique only within an entity type."""

import dataclasses
import logging
import re
from collections.abc import Container, Iterable

import pyarrow as pa
import pyarrow.compute as pc

from conformae_jax.errors import InputError
from conformae_jax.io.formats.raw_tables import build_string_scalar, convert_to_rows
from conformae_jax.io.schema import names as vocabulary
from conformae_jax.io.schema.tables import Table

logger = logging.getLogger(__name__)

SIDES = ("subject", "object")
# IRIs, CURIEs, Freebase ids, Wikidata items and UUIDs are unique across types.
_GLOBAL_ID = re.compile(r".*[:/].*|[QP]\d+|[0-9a-f-]{32,36}")
# The fraction of ids with several names above which the names are not spelling variants.
_MAX_RENAMED_FRACTION = 0.2


@dataclasses.dataclass(frozen=True)
class Descriptors:
    """What describes the entities of one column.

    Attributes:
      type_column: The index of the column of their types, if any.
      name_column: The index of the column of their names, if any.
      id_space: A type that the header declares, as Neo4j's `:START_ID(Person)` does.
      has_ids: Whether the name of their column denotes ids.
    """

    type_column: int | None = None
    name_column: int | None = None
    id_space: str = ""
    has_ids: bool = False


def find_descriptors(table: Table, index: int, used: Container[int | None]) -> Descriptors:
    """Returns the descriptors of the entity column `index`, outside the columns `used`."""
    if not table.header:
        return Descriptors()
    names = ["" if i in used and i != index else name for i, name in enumerate(table.names)]
    type_column, name_column, label_column = (
        vocabulary.find_companion(names, index, x) for x in ("type", "name", "label")
    )
    if label_column is not None:
        # A label is a type in Neo4j, and a name elsewhere. Several ids share a type.
        pairs = set(zip(table.get_values(index), table.get_values(label_column), strict=True))
        if type_column is None and table.get_profile(label_column).cardinality * 1.5 <= len(pairs):
            type_column = label_column
        elif name_column is None:
            name_column = label_column
    id_space = re.search(r"(?i)_id\((.+)\)$", table.header[index])
    has_ids = vocabulary.is_id_name(names[index])
    return Descriptors(type_column, name_column, id_space[1] if id_space else "", has_ids)


def check_id_spaces(table: Table, roles: tuple[int, int | None, int]) -> None:
    """Raises for such columns as `user_id` and `item_id`, whose equal ids may be two entities."""
    subject, relation, object_ = roles
    names = [table.names[subject], table.names[object_]]
    has_ids = relation is None or all(map(vocabulary.is_id_name, names))
    if not has_ids or vocabulary.find_column_pairs(names):
        return
    subjects, objects = table.get_profile(subject), table.get_profile(object_)
    if subjects.is_integer and objects.is_integer and subjects.compute_overlap(objects):
        raise InputError(
            f"{table.describe_columns()}, and the id {min(subjects.distinct & objects.distinct)} "
            f"occurs in both {table.format_column(subject)!r} and "
            f"{table.format_column(object_)!r}. If these are different entities, prefix each id "
            "with its type. If they are one entity, name the columns subject and object."
        )


def needs_type_prefix(
    tables: Iterable[pa.Table],
    origin: str,
    labels: Container[str],
    *,
    has_ids: bool,
    is_forced: bool,
) -> bool:
    """Returns whether one id stands for different entities, so that labels must be `type:id`.

    Args:
      tables: Extracted rows, with the columns `subject_type`, `subject_name` and so on.
      origin: The name of the source in messages.
      labels: The labels of an existing graph, whose convention takes precedence.
      has_ids: Whether the names of the entity columns denote ids.
      is_forced: Whether the user selected the columns, which resolves an ambiguity.
    """
    entities: set[tuple[str, str, str]] = set()
    for table in tables:
        for side in SIDES:
            names = [side, f"{side}_type", f"{side}_name"]
            entities.update(
                convert_to_rows(table.group_by(names).aggregate([]).select(names).columns)
            )
    ordered = sorted(entities)
    if any(f"{type_}:{id_}" in labels for id_, type_, _ in ordered[:1000] if type_):
        return True
    types_by_id: dict[str, set[str]] = {}
    names_by_id: dict[str, set[str]] = {}
    for id_, type_, name in ordered:
        types_by_id.setdefault(id_, set()).update([type_] if type_ else [])
        names_by_id.setdefault(id_, set()).update([name.casefold()] if name else [])
    shared = [id_ for id_, types in types_by_id.items() if len(types) > 1]
    renamed = [id_ for id_, names in names_by_id.items() if len(names) > 1 and id_.isdecimal()]
    if not shared:
        if len(renamed) > _MAX_RENAMED_FRACTION * len(names_by_id) and not is_forced:
            raise InputError(
                f"{origin}: the id {renamed[0][:40]} has several names, so the ids do not identify "
                "the entities. Add type columns, or set `columns` to the columns of the names."
            )
        return False
    if all(len(names_by_id[id_]) == 1 for id_ in shared) or all(map(_GLOBAL_ID.fullmatch, shared)):
        return False
    example = (
        f"{shared[0][:80]!r} has the types {[x[:40] for x in sorted(types_by_id[shared[0]])[:3]]}"
    )
    if any(id_.isdecimal() or (has_ids and len(names_by_id[id_]) > 1) for id_ in shared):
        is_mostly_ids = 2 * sum(map(str.isdecimal, types_by_id)) > len(types_by_id)
        if has_ids or is_mostly_ids:
            if untyped := [id_ for id_, type_, _ in ordered if not type_]:
                raise InputError(
                    f"{origin}: the id {example}, but the id {untyped[0][:80]!r} has no type. "
                    "Give the type of every subject and every object."
                )
            return True
    if has_ids and not is_forced:
        raise InputError(
            f"{origin}: the id {example}. If these are different entities, add columns of their "
            "names or prefix each id with its type. If they are one entity, set `columns`."
        )
    logger.warning(
        "%s: %d labels are each one entity of several types: %s.", origin, len(shared), example
    )
    return False


def add_type_prefix(table: pa.Table) -> pa.Table:
    """Replaces each subject and object with `type:id`."""
    for side in SIDES:
        labels = pc.binary_join_element_wise(
            table[f"{side}_type"], table[side], build_string_scalar(":")
        )
        table = table.set_column(table.column_names.index(side), side, labels)
    return table
