"""`conformae concepts`."""

import collections
import dataclasses
from typing import TYPE_CHECKING, Any

from conformae_jax.cli.common import FormatOptions, RunOptions
from conformae_jax.cli.printing import print_concepts, print_json, print_table
from conformae_jax.data.options import Dialect, define_option

if TYPE_CHECKING:
    from conformae_jax.concepts.descriptions import Concept
    from conformae_jax.model import Model


@dataclasses.dataclass(frozen=True)
class Options:
    """The concepts to print, and the types to score them against."""

    entity: str | None = define_option(
        None, "Show only this entity's concepts, and the probabilities of its roles."
    )
    view: str | None = define_option(
        None, "Show only this view, in full: role, taxonomy, or a level such as community_2."
    )
    types: str | None = define_option(
        None, "A file of (entity, type) to name and score concepts by."
    )
    encoding: str = define_option("utf-8", "The encoding of that file.")


def run_command(run: RunOptions, options: Options, display: FormatOptions) -> None:
    """Prints the concepts, and their matching types and scores if any types are known."""
    model = run.load_model()
    views = model.concept_views
    types = model.read_types(options.types, Dialect(encoding=options.encoding))
    selected = [options.view] if options.view else views.listed_names or ["role"]
    concepts = [(view, x) for view in selected for x in _sort_depth_first(model.concepts(view))]
    scores = {view: views.score_view(view, types) for view in selected if types}
    type_names = {
        (view, concept): match.type
        for view in selected
        for concept, match in views.match_types(view, types).items()
    }
    likely_roles = []
    if options.entity is not None:
        (entity,) = model.entity_vocabulary.ids([options.entity]).tolist()
        if "role" in selected:
            likely_roles = _list_likely_roles(model, entity, concepts)
        ids = {view: views.find_concepts(view, entity) for view in selected}
        concepts = [(view, x) for view, x in concepts if x.id in ids[view]]

    if display.json:
        records = [
            {**_serialize_concept(model, view, x), "type": type_names.get((view, x.id))}
            for view, x in concepts
        ]
        extras = {"likely_roles": likely_roles} if likely_roles else {}
        print_json({"concepts": records, "scores": scores, **extras})
        return
    is_detailed = options.entity is not None or options.view
    shown = [(view, x) for view, x in concepts if is_detailed or x.parent is None]
    print_concepts(model, shown, member_count=5, type_names=type_names)
    if len(shown) < len(concepts):
        print(f"--view=taxonomy lists the {len(concepts) - len(shown):,} nested concepts too.\n")
    if is_detailed:
        rows = [
            [f"{view}:{concept.id}", model.relations[x.relation], x.side, x.share, x.lift]
            for view, concept in concepts
            for x in concept.relations
        ]
        print_table(["concept", "distinctive relation", "as", "share", "lift"], rows)
    if likely_roles:
        print_table(["likely role", "name", "probability"], [[*x.values()] for x in likely_roles])
    if options.entity is None:
        _print_scores(scores)


def _sort_depth_first(concepts: "list[Concept]") -> "list[Concept]":
    """Puts each concept after its parent, and keeps the order of siblings."""
    children = collections.defaultdict(list)
    for concept in concepts:
        children[concept.parent].append(concept)

    def list_subtrees(parent: int | None) -> "list[Concept]":
        return [x for child in children[parent] for x in (child, *list_subtrees(child.id))]

    return list_subtrees(None)


def _list_likely_roles(
    model: "Model", entity: int, concepts: "list[tuple[str, Concept]]"
) -> list[dict[str, Any]]:
    from conformae_jax.inference.memberships import MIN_LISTED_PROBABILITY

    row = model.estimate_role_probabilities()[entity].tolist()
    roles = [x for view, x in concepts if view == "role" and row[x.id] >= MIN_LISTED_PROBABILITY]
    roles.sort(key=lambda x: -row[x.id])
    return [{"concept": x.id, "name": x.name, "probability": row[x.id]} for x in roles]


def _print_scores(scores: dict[str, dict[str, float]]) -> None:
    """Prints a table for each set of metrics, since those of the taxonomy differ."""
    for names in dict.fromkeys(map(tuple, scores.values())):
        rows = [[view, *x.values()] for view, x in scores.items() if tuple(x) == names]
        print_table(["against known types", *names], rows)


def _serialize_concept(model: "Model", view: str, concept: "Concept") -> dict[str, Any]:
    return {
        "view": view,
        "concept": concept.id,
        "name": concept.name,
        "parent": concept.parent,
        "size": concept.size,
        "members": [model.entities[i] for i in concept.members],
        "member_names": [model.graph.readable_names[i] for i in concept.members],
        "relations": [
            {**x._asdict(), "relation": model.relations[x.relation]} for x in concept.relations
        ],
    }
