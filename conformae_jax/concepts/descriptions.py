"""Readable descriptions of concepts: a name, typical members and distinctive relations.

Names and relations come from the features that distinguish a concept, as `distinctions.py` scores
them. Everything is counted on the training triples, for all concepts at once.
"""

import dataclasses
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from conformae_jax.clustering.matrices import build_membership_matrix
from conformae_jax.concepts.distinctions import (
    Feature,
    select_features,
    select_keywords,
    select_typical_members,
)
from conformae_jax.concepts.signatures import build_answer_matrix, build_direction_matrix
from conformae_jax.data.edges import decode_direction
from conformae_jax.data.graph import Graph
from conformae_jax.errors import InputError

# The fraction of members that must have a neighbour, or a relation, for it to name the concept.
_NEIGHBOR_SHARE, _RELATION_SHARE = 0.5, 0.6
# A neighbour is the more readable name, so it needs only this fraction of the relation's score.
_NEIGHBOR_SCORE_RATIO = 0.7
# One that fewer members have must be this much more specific than its relation can be.
_MIN_LIFT_RATIO = 1.25
# Below this score, the parent's other members have a feature about as often.
_MIN_NAME_SCORE = 0.1
_MAX_EXCERPT_LENGTH = 30


class Relation(NamedTuple):
    """A relation that distinguishes a concept.

    Attributes:
      relation: The relation's id.
      side: The members' position in its triples.
      share: The fraction of the members that take part in it on that side.
      lift: That fraction over the fraction of all entities that do; above 1.
    """

    relation: int
    side: Literal["subject", "object"]
    share: float
    lift: float


@dataclasses.dataclass(frozen=True)
class Concept:
    """One concept of a view.

    Attributes:
      id: Its number in the labels.
      name: Built from the graph's labels, and unique within the view.
      size: The number of its members.
      members: The ids of its most typical members, the most typical first.
      relations: Its distinctive relations, the highest score first.
      parent: In the taxonomy, the id of the concept that contains it; None at the top level.
    """

    id: int
    name: str
    size: int
    members: tuple[int, ...]
    relations: tuple[Relation, ...]
    parent: int | None = None


def describe_concepts(
    graph: Graph,
    labels: ArrayLike,
    *,
    vectors: ArrayLike | None = None,
    num_members: int = 8,
    num_relations: int = 3,
    ids: Iterable[int] | None = None,
) -> list[Concept]:
    """Describes the concepts of one view, the largest first.

    A concept is named after a distinctive neighbour of most members (`hypernym: herb.n.01`, or
    `England contains ...` where they are the objects). Otherwise, one whose members mostly link
    to each other is named after its hub (`around Italy`), and any other after its relations
    (`subject of treats, targets`) or its most typical member (`like aspirin`). That member also
    distinguishes a concept from a larger one of the same name. If the entities have texts, a word
    that is distinctive of the members' comes first: `film (subject of genre)`.

    Args:
      graph: Its training triples and readable names are used.
      labels: int `[num_entities]`, each entity's concept, or -1 for none.
      vectors: `[num_entities, size]`, such as embeddings. A typical member is well connected and
        lies near its concept's mean, in these or by default in the relations that it has.
      num_members: The maximum number of members to list.
      num_relations: The maximum number of relations to list.
      ids: The concepts to return, in this order; their names are as in the whole view. By default
        every concept that has members.
    """
    labels = _validate_labels(graph, labels, vectors)
    if min(num_members, num_relations) < 0:
        raise InputError(
            f"`num_members={num_members}` and `num_relations={num_relations}` must be non-negative."
        )
    concepts = describe_groups(
        graph,
        build_membership_matrix(labels),
        vectors=vectors,
        num_members=num_members,
        num_relations=num_relations,
    )
    if ids is None:
        return concepts
    by_id = {concept.id: concept for concept in concepts}
    try:
        return [by_id[int(concept)] for concept in ids]
    except KeyError as error:
        raise InputError(f"There is no concept {error} with members in this view.") from None


def describe_groups(
    graph: Graph,
    memberships: sparse.csr_array,
    *,
    parents: np.ndarray | None = None,
    definitions: Mapping[int, str] | None = None,
    vectors: ArrayLike | None = None,
    num_members: int = 8,
    num_relations: int = 3,
) -> list[Concept]:
    """`describe_concepts` for the rows of `memberships [num_concepts, num_entities]`.

    Args:
      parents: int `[num_concepts]`, or -1 for none. A concept is described by what distinguishes
        it within its parent.
      definitions: The names of the concepts that already have one, by id.
    """
    sizes = np.diff(memberships.indptr)
    parents = np.full(len(sizes), -1) if parents is None else parents
    has_relation = build_direction_matrix(graph.train, graph.num_entities).sign()
    direction_counts = has_relation.sum(axis=0)
    has_neighbor, pairs = build_answer_matrix(graph.train, graph.num_entities)
    relations = select_features(memberships, parents, has_relation, max(num_relations, 8))
    neighbors = select_features(
        memberships, parents, has_neighbor, 1, min_share=_NEIGHBOR_SHARE, min_count=2
    )
    keywords = select_keywords(memberships, parents, graph.texts)
    rows = has_relation if vectors is None else np.asarray(vectors, np.float32)
    typical, is_cohesive = select_typical_members(
        memberships, parents, graph.train, rows, max(num_members, 1)
    )

    def build_name(concept: int, example: str) -> str:
        if definitions and concept in definitions:
            return definitions[concept]
        common = [x for x in relations[concept] if x.share >= _RELATION_SHARE][:2]
        common = [x for x in common if x.score >= _MIN_NAME_SCORE]
        min_score = _NEIGHBOR_SCORE_RATIO * common[0].score if common else _MIN_NAME_SCORE
        if neighbors[concept] and neighbors[concept][0].score >= min_score:
            direction, answer = pairs[neighbors[concept][0].column]
            lift = graph.num_entities / direction_counts[direction]
            # "language: English" misnames films, of which it omits some and implies no more.
            omits_members = bool(common) and neighbors[concept][0].share < common[0].share
            if not omits_members or neighbors[concept][0].lift >= _MIN_LIFT_RATIO * lift:
                return format_feature(graph, direction, answer)
        if is_cohesive[concept]:
            return f"around {example}"
        return _format_relations(graph, common) or f"like {example}"

    concepts = []
    used_names: set[str] = set()
    for concept in np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes)].tolist():
        name = example = _shorten_entity_name(graph, typical[concept][0])
        if sizes[concept] > 1:
            name = build_name(concept, example)
            if keywords[concept] not in name.casefold():
                name = f"{keywords[concept]} ({name})"
        if name in used_names and example not in name:
            name = f"{name} (like {example})"
        while name in used_names:
            name = f"{name} #{concept}"
        used_names.add(name)
        concepts.append(
            Concept(
                id=concept,
                name=name,
                size=int(sizes[concept]),
                members=tuple(typical[concept][:num_members]),
                relations=tuple(
                    Relation(*_decode_member_side(feature.column), feature.share, feature.lift)
                    for feature in relations[concept][:num_relations]
                ),
                parent=int(parents[concept]) if parents[concept] >= 0 else None,
            )
        )
    return concepts


def format_feature(graph: Graph, direction: int, answer: int) -> str:
    """Names the entities that have an edge in `direction`: to `answer`, or to any if that is -1."""
    relation, side = _decode_member_side(direction)
    name = shorten_relation_name(graph.relations[relation])
    if answer < 0:
        return f"{side} of {name}"
    other = _shorten_entity_name(graph, answer)
    return f"{name}: {other}" if side == "subject" else f"{other} {name} ..."


def shorten_relation_name(label: str) -> str:
    """Shortens a path or an IRI to its last part, and turns underscores into spaces.

    Example:
      >>> [shorten_relation_name(label) for label in ("_has_part", "/people/person/profession")]
      ['has part', 'profession']
    """
    name = _get_last_segment(label) if label.startswith("/") or "://" in label else label
    return name.replace("_", " ").strip() or label


def _validate_labels(graph: Graph, labels: ArrayLike, vectors: ArrayLike | None) -> np.ndarray:
    labels = np.asarray(labels)
    if labels.shape != (graph.num_entities,) or labels.dtype.kind not in "iu" or labels.min() < -1:
        raise InputError(
            f"`labels` is {labels.dtype} of shape {labels.shape}; expected an integer of at least "
            f"-1 for each of the {graph.num_entities} entities."
        )
    if vectors is not None and np.shape(vectors)[:-1] != labels.shape:
        raise InputError(
            f"`vectors` has shape {np.shape(vectors)}; expected a row for each of the "
            f"{graph.num_entities} entities."
        )
    return labels.astype(np.int32)


def _decode_member_side(direction: int) -> tuple[int, Literal["subject", "object"]]:
    """Returns the relation, and the position in its triples of the entity that has this edge."""
    relation, is_inverse = decode_direction(direction)
    return relation, "object" if is_inverse else "subject"


def _format_relations(graph: Graph, features: Sequence[Feature]) -> str:
    sides: dict[str, list[str]] = {}
    pairs = (_decode_member_side(feature.column) for feature in features)
    for side, relation_name in dict.fromkeys(
        (side, shorten_relation_name(graph.relations[relation])) for relation, side in pairs
    ):
        sides.setdefault(side, []).append(relation_name)
    if sides.get("subject", []) == sides.get("object"):
        return f"both sides of {sides['subject'][0]}"
    return "; ".join(f"{side} of {', '.join(names)}" for side, names in sides.items())


def _shorten_entity_name(graph: Graph, entity: int) -> str:
    name = graph.readable_names[entity]
    name = _get_last_segment(name) if "://" in name else name
    # A label with a digit and no readable name is probably an opaque id.
    if graph.texts and graph.texts[entity] and not graph.names and re.search(r"\d", name):
        excerpt = re.split(r"[,.;:] ", " ".join(graph.texts[entity].split()))[0]
        return f"{name} [{excerpt[:_MAX_EXCERPT_LENGTH]}]"
    return name


def _get_last_segment(path: str) -> str:
    return re.split(r"[/#]", path.rstrip("/#"))[-1]
