"""Assigns roles to columns by their names, and checks each candidate against its values."""

import string
from collections.abc import Collection

from conformae_jax.errors import InputError
from conformae_jax.io.schema import names as vocabulary
from conformae_jax.io.schema import ordering
from conformae_jax.io.schema.names import ColumnPair
from conformae_jax.io.schema.ordering import Roles, build_ambiguity_error
from conformae_jax.io.schema.tables import Table

# What Gephi and Neo4j write in a column named `type`, whatever the relation.
_STRUCTURAL_VALUES = r"(?i)directed|undirected|mixed|mutual|edge|relationship"
# From this row count, a column whose values never recur holds ids and not relations.
_MIN_UNIQUE_ROW_COUNT = 20
_SEARCHED_COLUMN_COUNT = 50


def assign_named_roles(
    table: Table, excluded: Collection[int], relations: Collection[str]
) -> Roles:
    """Assigns roles to the columns that are not `excluded`. `relations` are known labels."""
    names = ["" if index in excluded else name for index, name in enumerate(table.names)]
    pairs = vocabulary.find_column_pairs(names)
    pairs = [pair for pair in pairs if not _is_interval(table, pair, pairs)]
    if table.width == 3 and all(len(x) == 1 for x in names) and table.get_profile(2).is_text:
        # In `a, b, c` and `x, y, z`, the letters number the columns.
        pairs = [] if "".join(names) in string.ascii_lowercase else pairs
    if not pairs:
        return _assign_partial_roles(table, names, excluded, relations)
    subject, object_ = _select_pair(table, pairs, names).columns
    used = {subject, object_, *excluded}
    for index in (subject, object_):
        if names.count(names[index]) > 1:
            raise build_ambiguity_error(table, f"the name {names[index]!r} occurs twice")
        companions = (vocabulary.find_companion(names, index, x) for x in ("type", "name", "label"))
        used |= {companion for companion in companions if companion is not None}
    others = [index for index in range(table.width) if index not in used]
    roles = (subject, _select_relation(table, others, (subject, object_)), object_)
    ordering.check_named_order(table, roles)
    return roles


def _compute_overlap(table: Table, columns: tuple[int, int]) -> float:
    return table.get_profile(columns[0]).compute_overlap(table.get_profile(columns[1]))


def _is_interval(table: Table, pair: ColumnPair, pairs: list[ColumnPair]) -> bool:
    """Returns whether `start` or `to` holds offsets or years, beside other columns of entities."""
    bounds = [
        index
        for index in pair.columns
        if table.names[index] in ("start", "end", "from", "to")
        and not table.get_profile(index).is_text
    ]
    if not bounds:
        return False
    if any(
        set(x.columns).isdisjoint(bounds) and not x.is_mixed and _is_text(table, x) for x in pairs
    ):
        return True
    if any(x.markers == pair.markers and set(x.columns).isdisjoint(bounds) for x in pairs):
        return True
    other_texts = [
        index
        for index, name in enumerate(table.names[:_SEARCHED_COLUMN_COUNT])
        if name not in vocabulary.RELATION_NAMES
        and not vocabulary.METADATA_NAME.fullmatch(name)
        and not name.startswith(pair.markers)
        and table.get_profile(index).is_text
    ]
    return len(bounds) == 2 and len(other_texts) >= 2


def _is_text(table: Table, pair: ColumnPair) -> bool:
    return all(table.get_profile(index).is_text for index in pair.columns)


def _select_pair(table: Table, pairs: list[ColumnPair], names: list[str]) -> ColumnPair:
    """Returns the best pair by name, unless the values favour another or none."""

    def is_plausible(pair: ColumnPair) -> bool:
        profiles = map(table.get_profile, pair.columns)
        return all(x.values and not x.is_fractional and not x.is_date for x in profiles)

    # Blank entities are reported row by row, unless another column of that role has them.
    top = pairs[0]
    is_specific = top.tier == 0 and not top.is_mixed
    candidates = [x for x in pairs if x.markers == top.markers or not is_specific or x.tier == 0]
    candidates = list(filter(is_plausible, candidates)) or [top]
    best = candidates[0]
    rivals = {x.markers: x for x in reversed(candidates) if x.markers != best.markers}
    for rival in sorted(rivals.values()):
        if set(rival.columns) == set(best.columns) or _describes_pair(names, rival, best):
            continue
        overlaps = [_compute_overlap(table, pair.columns) for pair in (best, rival)]
        if is_specific:
            is_ambiguous = (
                not rival.is_mixed and _is_text(table, rival) and overlaps[1] >= overlaps[0]
            )
        elif rival.is_mixed and rival.tier < best.tier and overlaps[1] > 2 * overlaps[0]:
            return rival
        elif rival.tier < best.tier:
            is_ambiguous = overlaps[1] > overlaps[0] or (rival.tier == 0 and not overlaps[0])
        else:
            is_ambiguous = _is_text(table, rival) and not rival.is_mixed and overlaps[1] > 0
            is_ambiguous &= rival.tier < vocabulary.GENERIC_TIER or not overlaps[0]
            is_ambiguous |= rival.is_mixed == best.is_mixed and rival.tier == best.tier
            is_ambiguous |= (
                not rival.is_mixed
                and table.names[best.columns[0]] in ("start", "from")
                and not _is_text(table, best)
            )
        if is_ambiguous:
            first, second = ([table.format_column(i) for i in x.columns] for x in (best, rival))
            raise build_ambiguity_error(table, f"the entities may be in {first} or in {second}")
    if not is_specific:
        _check_unnamed_rivals(table, best, names)
    return best


def _describes_pair(names: list[str], rival: ColumnPair, best: ColumnPair) -> bool:
    """Returns whether `rival` matches only through a shorter marker, as `src` is in `srcid`."""
    return all(
        marker in names[index] and len(marker) > len(rival_marker)
        for marker, rival_marker, index in zip(
            best.markers, rival.markers, rival.columns, strict=True
        )
    )


def _check_unnamed_rivals(table: Table, pair: ColumnPair, names: list[str]) -> None:
    """Raises if `source` may be provenance, as in `drug, relation, target, source`."""
    subject, object_ = pair.columns
    if _compute_overlap(table, pair.columns) or pair.markers[0] not in ("source", "src", "origin"):
        return
    for index, name in enumerate(names[: max(subject, object_)]):
        is_described = pair.markers[0] in name or pair.markers[1] in name
        if (
            is_described
            or name in vocabulary.RELATION_NAMES
            or not table.get_profile(index).is_text
        ):
            continue
        precedes_relation = index < object_ < subject and not vocabulary.METADATA_NAME.fullmatch(
            name
        )
        has_more_labels = (
            table.get_profile(index).cardinality >= table.get_profile(subject).cardinality
        )
        is_flanking = index + 2 == object_ and names[index + 1] in vocabulary.RELATION_NAMES
        is_rival = (precedes_relation or is_flanking) and has_more_labels
        if is_rival or _compute_overlap(table, (index, object_)):
            columns = [table.format_column(i) for i in (subject, index)]
            raise build_ambiguity_error(table, "the subject may be {!r} or {!r}".format(*columns))


def _select_relation(table: Table, columns: list[int], sides: tuple[int, int]) -> int | None:
    """Returns the relation among `columns`, or None if the table is an edge list."""
    names, get_profile = table.names, table.get_profile
    named = _list_relation_columns(table, columns, prefer_predicate="subject" in names[sides[0]])
    between = [index for index in columns if min(sides) < index < max(sides)]
    if named and names[named[0]] in vocabulary.STRONG_RELATION_NAMES:
        if names.count(names[named[0]]) > 1:
            raise build_ambiguity_error(table, f"the name {names[named[0]]!r} occurs twice")
        return named[0]

    unknown = [
        index
        for index in columns
        if names[index] not in vocabulary.RELATION_NAMES
        and not vocabulary.METADATA_NAME.fullmatch(names[index])
        and not (vocabulary.WEIGHT_NAME.fullmatch(names[index]) and not get_profile(index).is_text)
        and (get_profile(index).is_text or get_profile(index).is_integer)
    ]
    if len(between) == 1 and between[0] in named:
        return between[0]
    if len(between) == 1 and between[0] in unknown and get_profile(between[0]).is_text:
        if not named:
            return between[0]
        if not get_profile(between[0]).is_unique:
            raise _build_relation_error(table, [*between, *named], sides)
    if named:
        rivals = [x for x in named[1:] if _is_rival_relation(table, named[0], x)]
        if rivals:
            raise _build_relation_error(table, [named[0], *rivals], sides)
        return named[0]
    if unknown := [index for index in unknown if not get_profile(index).is_binary]:
        raise _build_relation_error(table, unknown, sides)
    return None


def _list_relation_columns(table: Table, columns: list[int], prefer_predicate: bool) -> list[int]:
    """Returns the columns with the name and the values of relations, best first."""
    names = table.names

    def is_plausible(index: int) -> bool:
        profile = table.get_profile(index)
        if names[index] in vocabulary.STRONG_RELATION_NAMES:
            return True
        is_id = profile.is_unique and (
            len(profile.values) >= _MIN_UNIQUE_ROW_COUNT or vocabulary.is_id_name(names[index])
        )
        is_other = is_id or profile.is_fractional or profile.match_all(_STRUCTURAL_VALUES)
        return bool(profile.values) and not is_other

    def get_precedence(index: int) -> tuple[bool, ...] | tuple[int, ...]:
        profile, name = table.get_profile(index), names[index]
        is_id = profile.is_unique and (
            vocabulary.is_id_name(name) or name in vocabulary.WEAK_RELATION_NAMES
        )
        is_preferred = prefer_predicate and name.startswith(("predicate", "edgelabel"))
        is_blank = not profile.values or profile.is_fractional
        return is_blank, is_id, not is_preferred, vocabulary.RELATION_NAMES.index(name)

    named = [index for index in columns if names[index] in vocabulary.RELATION_NAMES]
    return sorted(filter(is_plausible, named), key=get_precedence)


def _is_rival_relation(table: Table, best: int, other: int) -> bool:
    """Returns whether the column `other` is as likely to hold the relations as `best`."""
    profile, other_profile = table.get_profile(best), table.get_profile(other)
    combinations = set(zip(table.get_values(best), table.get_values(other), strict=True))
    is_equivalent = len(combinations) == profile.cardinality == other_profile.cardinality
    if is_equivalent or other_profile.is_unique:
        return False
    is_conventional = table.names[best] in ("type", "interaction", "property")
    return not is_conventional or profile.cardinality == 1


def _build_relation_error(
    table: Table, candidates: list[int], sides: tuple[int, int]
) -> InputError:
    subject, object_ = map(table.format_column, sides)
    names = [table.format_column(index) for index in candidates[:5]]
    return InputError(
        f"{table.describe_columns()}, and it is ambiguous which is the relation: {names} may be. "
        f"Set `columns={subject},RELATION,{object_}` with its name, or "
        f"`columns={subject},none,{object_}` for an edge list with weights or other attributes."
    )


def _assign_partial_roles(
    table: Table, names: list[str], excluded: Collection[int], relations: Collection[str]
) -> Roles:
    """Assigns roles where no two names are those of a subject and an object."""
    columns = [index for index in range(table.width) if index not in excluded]
    named = _list_relation_columns(table, columns, prefer_predicate=False)
    keys = [vocabulary.find_key_columns(names, side)[:1] for side in (0, 1)]
    if not named:
        roles = ordering.assign_positional_roles(table, columns, relations)
    else:
        others = [index for index in columns if index != named[0]]
        if len(others) > 2:
            others = [
                index
                for index in others
                if table.get_profile(index).values
                and not vocabulary.METADATA_NAME.fullmatch(names[index])
                and not (
                    vocabulary.WEIGHT_NAME.fullmatch(names[index])
                    and table.get_profile(index).is_number
                )
            ]
        if len(others) != 2:
            cause = "the subject or the object is missing" if len(others) < 2 else ""
            raise build_ambiguity_error(table, cause)
        is_weak = names[named[0]] not in vocabulary.STRONG_RELATION_NAMES
        if is_weak and not others[0] < named[0] < others[1] and not any(keys):
            # In `entity, attribute, type` the last column holds the objects.
            return ordering.assign_positional_roles(table, sorted([*others, named[0]]), relations)
        roles = (others[0], named[0], others[1])
    is_reversed = keys[0] == [roles[2]] or keys[1] == [roles[0]]
    if roles[1] in (*keys[0], *keys[1]):
        raise build_ambiguity_error(table)
    return (roles[2], roles[1], roles[0]) if is_reversed else roles
