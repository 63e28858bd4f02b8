"""Assigns roles to columns whose names do not: from cardinalities, overlap and numeric values."""

from collections.abc import Collection, Sequence

from conformae_jax.errors import InputError
from conformae_jax.io.schema import names as vocabulary
from conformae_jax.io.schema.tables import Table

# The indices of the subject, the relation and the object. An edge list has no relation column.
Roles = tuple[int, int | None, int]

# How many times the overlap of two columns must exceed that of the assumed subject and object.
_OVERLAP_RATIO = 4
# The Jaccard index from which two columns have one vocabulary, whatever the cardinalities.
_SUBSTANTIAL_OVERLAP = 0.2
_MAX_ATTRIBUTE_COUNT = 20
# A shorter list in Python is taken in the documented order, as its statistics are noise.
_MIN_SEQUENCE_LENGTH = 20
_NAMING_REMEDY = (
    "Otherwise name the subject, relation and object in a header, or give their positions "
    "(--columns)."
)


def format_roles(table: Table, roles: Roles) -> str:
    """Returns the `columns` option that selects `roles`."""
    return f"`columns={','.join('none' if x is None else table.format_column(x) for x in roles)}`"


def build_ambiguity_error(table: Table, cause: str = "") -> InputError:
    """Returns the error for a table whose roles nothing determines."""
    cause = cause or "it is ambiguous which are the subject, relation and object"
    return InputError(
        f"{table.describe_columns()}, and {cause}. Name them subject, relation and object in a "
        "header, or set `columns=SUBJECT,RELATION,OBJECT` to their names or positions. For an "
        "edge list, the relation is none."
    )


def assign_positional_roles(
    table: Table, columns: Sequence[int], relations: Collection[str]
) -> Roles:
    """Assigns roles to `columns`, which are in the assumed order subject, relation, object."""
    if table.grid.delimiter == " " and table.width > 2 and table.get_profile(2).match_all("{.*"):
        return 0, None, 1  # NetworkX writes the attributes of an edge as a dictionary.
    columns = _drop_auxiliary_columns(table, list(columns))
    if len(columns) == 2:
        subject, object_ = map(table.get_profile, columns)
        head_width = max((len(row) for _, row in table.grid.head[-3:]), default=0)
        has_other_columns = not table.header and max(table.width, head_width) > 2
        if has_other_columns and not subject.compute_overlap(object_):
            raise build_ambiguity_error(table, "only two have labels, none of them in common")
        return columns[0], None, columns[1]
    if len(columns) != 3:
        raise build_ambiguity_error(table)
    roles = (columns[0], columns[1], columns[2])
    is_sequence = not table.header and table.grid.format_name in ("list", "array")
    if is_sequence and sum(map(len, table.sample)) < _MIN_SEQUENCE_LENGTH:
        return roles
    return (
        match_known_relations(table, roles, relations)
        or _detect_weights(table, roles)
        or _detect_order(table, roles)
    )


def match_known_relations(
    table: Table, roles: tuple[int, int, int], relations: Collection[str]
) -> Roles | None:
    """Returns the order that has known `relations` in the relation column, if there is one."""
    first, middle, last = roles
    fractions = {}
    for index in (middle, last, first):
        values = table.get_profile(index).values
        fractions[index] = sum(value in relations for value in values) / max(1, len(values))
    best = max(fractions, key=fractions.__getitem__)
    if best == middle or fractions[middle] > 0.5:
        return roles if fractions[middle] > 0 else None
    # Integer ids of entities coincide with those of relations.
    if fractions[best] < (1 if table.get_profile(best).is_integer else 0.5):
        return None
    if table.get_profile(best).is_integer and table.get_profile(middle).is_integer:
        return None if not _find_alternative(table, roles) else _detect_order(table, roles)
    return (first, last, middle) if best == last else (middle, first, last)


def _drop_auxiliary_columns(table: Table, columns: list[int]) -> list[int]:
    """Drops blank columns, a row index, and the weights and dates that follow a triple."""
    get_profile, names = table.get_profile, table.names
    if len(columns) > 3 or (len(columns) == 3 and table.header and not names[columns[0]]):
        is_index = table.header and not names[columns[0]] and any(names)
        values = [row[0] for number, row in table.grid.head if number > table.start]
        if values and values[0] in ("0", "1") and not table.header:
            is_index = values == [str(int(values[0]) + i) for i in range(len(values))]
            is_index = is_index and all(get_profile(i).is_text for i in columns[1:4])
        columns = columns[1:] if is_index and get_profile(columns[0]).is_integer else columns
    if len(columns) > 3:
        columns = [index for index in columns if get_profile(index).values]
    for index in reversed(columns):
        profile, name = get_profile(index), names[index]
        is_weight = vocabulary.WEIGHT_NAME.fullmatch(name) and profile.is_number
        is_metadata = name and vocabulary.METADATA_NAME.fullmatch(name)
        is_auxiliary = is_metadata or profile.is_fractional or profile.is_date
        if (len(columns) > 2 and is_weight) or (len(columns) > 3 and is_auxiliary):
            columns.remove(index)
    return columns


def _detect_weights(table: Table, roles: tuple[int, int, int]) -> Roles | None:
    """Returns the roles of a weighted edge list, or None if no column resembles weights."""
    first, middle, last = map(table.get_profile, roles)
    if middle.is_fractional and not first.is_fractional and not last.is_fractional:
        return roles[0], None, roles[2]
    edge_list = (roles[0], None, roles[1])
    overlap = first.compute_overlap(middle)
    if last.is_integer and middle.is_integer:
        is_symmetric = 2 * middle.cardinality > first.cardinality and len(first.values) >= 8
        if is_symmetric and overlap and not first.compute_overlap(last):
            raise _build_weight_error(table, roles)
        return None
    if not (last.is_number or last.is_date):
        return None
    if overlap and not last.is_integer and not first.compute_overlap(last):
        return edge_list
    # The alternative is a table of numeric attributes, such as `Paris population 2.1`.
    has_few_relations = middle.cardinality == 1 or middle.cardinality * 4 <= first.cardinality
    if last.is_integer or last.is_date:
        has_few_relations |= middle.cardinality < min(last.cardinality, _MAX_ATTRIBUTE_COUNT)
    if first.is_number and middle.is_text:
        has_few_relations |= bool(first.compute_overlap(last)) or middle.cardinality < min(
            first.cardinality, last.cardinality
        )
    is_skewed = middle.cardinality > max(_MAX_ATTRIBUTE_COUNT, last.cardinality)
    if first.compute_overlap(last) > overlap and (first.is_number or not last.is_number):
        return None
    if not overlap and has_few_relations and not is_skewed and not middle.is_number:
        return None
    raise _build_weight_error(table, roles)


def _build_weight_error(table: Table, roles: tuple[int, int, int]) -> InputError:
    return InputError(
        f"{table.describe_columns()}, and column {roles[2] + 1} may hold weights or times, not "
        "objects. For a weighted edge list with no relation column, set "
        f"{format_roles(table, (roles[0], None, roles[1]))}. {_NAMING_REMEDY}"
    )


def _find_alternative(table: Table, roles: tuple[int, int, int]) -> tuple[Roles, bool] | None:
    """Returns an order that the values support better than `roles`, and whether it is certain."""
    first, middle, last = map(table.get_profile, roles)
    overlap = first.compute_overlap(last)
    alternatives = [
        ((roles[0], roles[2], roles[1]), last, first.compute_overlap(middle)),
        ((roles[1], roles[0], roles[2]), first, middle.compute_overlap(last)),
    ]
    alternatives.sort(key=lambda x: x[1].cardinality if middle.is_integer else -x[2])
    for order, relation, other_overlap in alternatives:
        has_fewer = relation.cardinality < middle.cardinality
        if middle.is_integer and relation.is_integer:
            if other_overlap > overlap and has_fewer:
                return order, False
        elif other_overlap > _OVERLAP_RATIO * overlap:
            is_substantial = other_overlap >= _SUBSTANTIAL_OVERLAP
            is_repetitive = relation.cardinality * 2 <= len(relation.values)
            is_comparable = not overlap and relation.cardinality <= 2 * middle.cardinality
            if has_fewer or is_substantial or is_comparable:
                is_certain = has_fewer or (is_repetitive and not overlap)
                return order, is_certain and relation.is_text and not relation.is_unique
    if overlap and (not middle.is_integer or overlap > max(0.5, *(x[2] for x in alternatives))):
        return None
    # Only the cardinalities are evidence: in a bipartite graph no columns overlap, and ids all do.
    if last.cardinality < middle.cardinality and last.cardinality <= first.cardinality:
        return (roles[0], roles[2], roles[1]), False
    if first.cardinality * (2 if overlap else 1) < middle.cardinality and len(middle.values) >= 8:
        return (roles[1], roles[0], roles[2]), False
    return (
        ((roles[0], roles[2], roles[1]), False) if last.cardinality < middle.cardinality else None
    )


def _detect_order(table: Table, roles: tuple[int, int, int]) -> Roles:
    alternative = _find_alternative(table, roles)
    if alternative is None:
        return roles
    order, is_certain = alternative
    if is_certain:
        return order
    position = next(index for index in order[1:2] if index is not None)
    counts = [table.get_profile(index).cardinality for index in (position, roles[1])]
    weights = ""
    if table.get_profile(position).is_number and position == roles[2]:
        weights = f" If it holds weights, set {format_roles(table, (order[0], None, order[2]))}."
    raise InputError(
        f"{table.describe_columns()}, and their order is ambiguous: column {position + 1} "
        f"resembles the relations ({counts[0]:,} distinct values) more than column "
        f"{roles[1] + 1} does ({counts[1]:,}). If it holds the relations, set "
        f"{format_roles(table, order)}.{weights} {_NAMING_REMEDY}"
    )


def check_named_order(table: Table, roles: Roles) -> None:
    """Raises if the values contradict the header, as when it was pasted above other columns."""
    subject, relation, object_ = roles
    if relation is None or not table.get_profile(relation).is_text:
        return
    alternative = _find_alternative(table, (subject, relation, object_))
    if alternative and alternative[1] and len(table.get_profile(relation).values) >= 8:
        order = alternative[0]
        overlap = table.get_profile(order[0]).compute_overlap(table.get_profile(order[2]))
        if overlap >= _SUBSTANTIAL_OVERLAP:
            raise InputError(
                f"{table.describe_columns()}, but the column {table.format_column(relation)!r} "
                f"holds entities. Correct the header, or set {format_roles(table, order)}."
            )
