"""The vocabulary of column names."""

import dataclasses
import itertools
import re
from collections.abc import Sequence

# The markers of the subject and the object, in tiers of decreasing specificity.
_MARKER_TIERS = (
    "subject/object head/tail subj/obj sub/obj entity1/entity2 node1/node2 s/o h/t sujet/objet "
    "subjekt/objekt sujeto/objeto 头实体/尾实体",
    "source/target source/destination source/dest src/dst src/dest src/tgt src/trg src/target "
    "origin/destination quelle/ziel",
    "from/to start/end",
    "1/2 x/y a/b u/v n/m left/right lhs/rhs",
)
GENERIC_TIER = len(_MARKER_TIERS) - 1
_TIER_BY_MARKERS = {
    tuple(pair.split("/")): tier for tier, text in enumerate(_MARKER_TIERS) for pair in text.split()
}
_MARKERS = [{markers[side] for markers in _TIER_BY_MARKERS} for side in (0, 1)]
_WORD_MARKERS = {x for key, tier in _TIER_BY_MARKERS.items() if tier < GENERIC_TIER for x in key}
_MAX_MARKER_LENGTH = max(map(len, _WORD_MARKERS))
_MAX_SIDE_COUNT = 50

_ID = "id|identifier|curie|iri|uri"
_INDEX = "key|index|idx"
_NODE = "entity|node|vertex"
# What may follow a marker in the name of an entity's column, in order of precedence.
_KEY_QUALIFIERS = (
    "",
    _ID,
    f"({_NODE})({_ID})?",
    f"({_NODE})?(name|text)",
    f"({_NODE})?label",
    f"({_NODE})?({_INDEX})",
)
_TYPE = "type|category|class|kind|group|namespace"
_ATTRIBUTE = re.compile(
    rf".*({_TYPE}|labels|date|time|timestamp|year|offset|pos|position|char|span|token|lang|"
    r"language|score|count|weight|source|url|file|db|version|lat|lon|valid|description|\d)s?"
)

_STRONG_RELATIONS = "relation predicate relationship metaedge rel pred prädikat prédicat 关系"
_RELATION_SUFFIXES = ("", "type", "id", "name", "label", "iri", "uri")
STRONG_RELATION_NAMES = (
    *(
        word + suffix
        for word in _STRONG_RELATIONS.split()
        for suffix in _RELATION_SUFFIXES
        if word + suffix != "relationshipid"
    ),
    *(word + x for word in ("edge", "link", "interaction") for x in ("type", "label", "name")),
    "etype",
)
# These also name other columns, and occur as labels.
WEAK_RELATION_NAMES = (
    *("property", "propertyid", "propertyname", "propertylabel", "prop", "interaction", "edge"),
    *("link", "type", "typeid", "typename", "label", "labelname", "labelid", "kind", "p", "r"),
    *("pid", "rid", "relationshipid", "edgeid", "linkid", "interactionid"),
)
RELATION_NAMES = STRONG_RELATION_NAMES + WEAK_RELATION_NAMES

WEIGHT_NAME = re.compile(
    r".*(weight|score|rating|count|confidence|probability|strength|distance|similarity|frequency|"
    r"correlation|amount|cost|value)s?|w|n|freq|prob|conf|length|capacity"
)
# Columns that are neither a part of a triple nor its truth label.
METADATA_NAME = re.compile(
    r"|(edge|row|link|relationship|rel|triple|fact)?(id|index|idx|uuid|key)|.*(date|time|timestamp|"
    r"year|comment|note|source|evidence|provenance|reference|sentence|description)s?|timeset|"
    r"createdat|updatedat|url|colou?r|split|fold"
)
TRUTH_NAME = re.compile(
    r"(is|gold|true|binary)?(labels?|truth|truthvalue|groundtruth|true|gold|fact|factual|correct|"
    r"positive|exists?|holds|real)|y|ytrue|verdict"
)
NEGATION_NAME = re.compile(r"(is)?(negated|negation|negative|neg|false|fake|corrupted|incorrect)")
# Binary columns that describe a fact and do not deny it.
FLAG_NAME = re.compile(
    r".*(directed|inferred|curated|reviewed|manual|public|current|primary|symmetric|reciprocal|"
    r"mutual|bidirectional|transitive|year|time|timestamp|count|index|id|fold|split|strand)|key"
)

_ENTITY_WORDS = "entity id node identifier iri uri candidate subject object label name"


def _expand_names(words: str, suffixes: str = "id entity node name label") -> tuple[str, ...]:
    """Returns each word, then its compounds such as `node_id`, in order of precedence."""
    return tuple(word + suffix for word in words.split() for suffix in ("", *suffixes.split()))


ENTITY_NAMES = _expand_names(_ENTITY_WORDS)
VALUE_NAMES = {
    "name": _expand_names("name label title entityname nodename itemlabel text"),
    "type": _expand_names("type entitytype nodetype class category kind group label labels"),
    "text": _expand_names(
        "text description abstract definition summary gloss content body comment desc", "text"
    ),
}


def normalize_name(field: str) -> str:
    """Returns a column name without its letter case, punctuation and declared data type."""
    name = field[:100].casefold().strip()
    # The reserved names of Cypher, Gremlin and neo4j-admin.
    name = re.sub(r"^(type\(\w+\)|~label|:type)$", "relation", name)
    name = re.sub(r".*:end_id\b", "object_id", re.sub(r".*:start_id\b", "subject_id", name))
    name = re.sub(r"^unnamed: \d+$|(?<=.):(token|float|string|int|long|double|boolean)$", "", name)
    return re.sub(r"[\W_]+", "", re.sub(r"(?<=_id)\(.*\)$", "", name))


@dataclasses.dataclass(frozen=True, order=True)
class ColumnPair:
    """Two columns whose names suggest the subject and the object. The best pair sorts first.

    Attributes:
      is_mixed: Whether the markers are not counterparts, as in `subject` and `target`.
      tier: The specificity of the markers; 0 is the highest.
      rank: The precedence of what follows the markers.
      columns: The indices of the subject and the object.
      markers: Their markers.
    """

    is_mixed: bool
    tier: int
    rank: int
    columns: tuple[int, int]
    markers: tuple[str, str]


def find_column_pairs(names: Sequence[str]) -> list[ColumnPair]:
    """Returns the candidates for the subject and object among normalized names, best first."""
    pairs = []
    for left, right in itertools.product(*(find_side_columns(names, side) for side in (0, 1))):
        columns, markers = (left[0], right[0]), (left[1], right[1])
        qualifiers = (left[2], right[2])
        rank = max(map(_rank_qualifier, qualifiers))
        tier = _TIER_BY_MARKERS.get(markers)
        is_key = rank < len(_KEY_QUALIFIERS)
        if tier is not None and qualifiers[0] == qualifiers[1]:
            pair = ColumnPair(False, tier if is_key else GENERIC_TIER, rank, columns, markers)
        elif _WORD_MARKERS.issuperset(markers) and (is_key or min(map(len, markers)) > 3):
            tiers = [x for key, x in _TIER_BY_MARKERS.items() if set(key) & set(markers)]
            pair = ColumnPair(tier is None, min(tiers) if is_key else 2, rank, columns, markers)
        else:
            continue
        if columns[0] != columns[1]:
            pairs.append(pair)
    return sorted(pairs)


def find_side_columns(names: Sequence[str], side: int) -> list[tuple[int, str, str]]:
    """Returns the index, marker and qualifier of each name that has a marker of `side`, 0 or 1."""
    matches = []
    for index, name in enumerate(names):
        for length in range(1, min(len(name), _MAX_MARKER_LENGTH) + 1):
            splits = {(name[:length], name[length:]), (name[-length:], name[:-length])}
            matches += [
                (index, marker, qualifier)
                for marker, qualifier in sorted(splits)
                if marker in _MARKERS[side]
                and not _ATTRIBUTE.fullmatch(qualifier)
                and not name.isdecimal()
            ]
    return sorted(matches, key=lambda match: _rank_qualifier(match[2]))[:_MAX_SIDE_COUNT]


def find_key_columns(names: Sequence[str], side: int) -> list[int]:
    """Returns the columns whose name alone suggests `side`, such as `head` or `source_id`."""
    return [
        index
        for index, marker, qualifier in find_side_columns(names, side)
        if marker in _WORD_MARKERS and _rank_qualifier(qualifier) < len(_KEY_QUALIFIERS)
    ]


def _rank_qualifier(qualifier: str) -> int:
    ranks = (i for i, pattern in enumerate(_KEY_QUALIFIERS) if re.fullmatch(pattern, qualifier))
    return next(ranks, len(_KEY_QUALIFIERS))


def is_id_name(name: str) -> bool:
    """Returns whether a normalized name denotes identifiers, and not names."""
    return bool(re.fullmatch(rf".*({_ID}|{_INDEX})\d?|id.*", name))


def find_companion(names: Sequence[str], index: int, attribute: str) -> int | None:
    """Returns the column with the "type", "name" or "label" of the entities of column `index`."""
    words = {"type": _TYPE, "name": "name|title", "label": "labels?"}[attribute]
    affix = f"({_NODE})?({_ID}|{_INDEX}|name)?"
    stems = {re.sub(f"{affix}$", "", names[index]), re.sub(f"^{affix}", "", names[index])} - {""}
    stem, word = "|".join(map(re.escape, stems)), f"({_NODE})?({words})"
    pattern = re.compile(f"({stem}){word}|{word}({stem})")
    matches = (i for i, name in enumerate(names) if i != index and pattern.fullmatch(name))
    return next(matches, None) if stems else None


def is_generated_header(fields: Sequence[str]) -> bool:
    """Returns whether fields number their columns, as pandas, R, Spark and Power Query do."""
    names = [normalize_name(field) for field in fields]
    names = names[1:] if names[0] == "" else names
    names = names[: len(names) - names.count("")]
    match = re.fullmatch("(|v|x|c|col|column|field)([01])", names[0]) if len(names) > 1 else None
    if not match:
        return False
    if not match[1]:
        numbers = [field for field in fields if field and not field.startswith("Unnamed: ")]
        return numbers == [str(index) for index in range(len(names))]
    return names == [f"{match[1]}{int(match[2]) + index}" for index in range(len(names))]
