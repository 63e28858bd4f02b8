"""The taxonomy as RDF Schema, in N-Triples, with the terms of `augmented.nt`."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from conformae_jax.clustering.matrices import select_top_per_group
from conformae_jax.concepts.descriptions import Concept
from conformae_jax.concepts.signatures import build_direction_matrix
from conformae_jax.concepts.views import TAXONOMY, ConceptViews
from conformae_jax.data.edges import decode_direction
from conformae_jax.io.destinations import report_write_errors
from conformae_jax.io.writers import RDF_TYPE, TermFormatter

_RDF_PROPERTY = "<http://www.w3.org/1999/02/22-rdf-syntax-ns#Property>"
_RDFS = "<http://www.w3.org/2000/01/rdf-schema#{}>"
_SKOS_ALTERNATIVE_LABEL = "<http://www.w3.org/2004/02/skos/core#altLabel>"
# A relation's domain or range is the smallest concept with this share of the entities on that side.
_MIN_COVERAGE = 0.95


def write_taxonomy(
    path: Path, views: ConceptViews, concepts: Sequence[Concept], triples: np.ndarray
) -> None:
    """Writes the classes, each relation's domain and range, and each entity's classes.

    Args:
      path: The output file.
      views: With a taxonomy.
      concepts: The descriptions of the taxonomy's concepts.
      triples: int `[n, 3]`, the trained triples, which decide the domains and ranges.
    """
    with report_write_errors(path), path.open("w", encoding="utf-8", newline="") as file:
        file.writelines(f"{' '.join(x)} .\n" for x in _build_statements(views, concepts, triples))


def _build_statements(
    views: ConceptViews, concepts: Sequence[Concept], triples: np.ndarray
) -> Iterator[tuple[str, str, str]]:
    graph, memberships, terms = views.graph, views.build_memberships(TAXONOMY), TermFormatter()
    entities = [terms.format_term("entity:", label) for label in graph.entities]
    relations = [terms.format_term("relation:", label) for label in graph.relations]
    namespace = terms.find_concept_namespace()
    classes = [terms.build_iri(namespace, f"{TAXONOMY}_{i}") for i in range(memberships.shape[0])]
    matches = views.match_types(TAXONOMY, graph.types)
    for concept in concepts:
        subject = classes[concept.id]
        examples = ", ".join(graph.readable_names[i] for i in concept.members)
        yield subject, RDF_TYPE, _RDFS.format("Class")
        yield subject, _RDFS.format("label"), _format_literal(concept.name)
        yield subject, _RDFS.format("comment"), _format_literal(f"Typical members: {examples}")
        if concept.id in matches:
            yield subject, _SKOS_ALTERNATIVE_LABEL, _format_literal(matches[concept.id].type)
        if concept.parent is not None:
            yield subject, _RDFS.format("subClassOf"), classes[concept.parent]

    has_direction = build_direction_matrix(triples, graph.num_entities).sign()
    has_direction.resize(graph.num_entities, 2 * graph.num_relations)
    sizes, totals = np.diff(memberships.indptr), has_direction.sum(axis=0)
    counts = (memberships @ has_direction).tocoo()
    covering = np.flatnonzero(counts.data >= _MIN_COVERAGE * totals[counts.col])
    smallest = covering[select_top_per_group(counts.col[covering], -sizes[counts.row[covering]], 1)]
    by_direction = dict(
        zip(counts.col[smallest].tolist(), counts.row[smallest].tolist(), strict=True)
    )
    for relation, label in zip(relations, graph.relations, strict=True):
        yield relation, RDF_TYPE, _RDF_PROPERTY
        yield relation, _RDFS.format("label"), _format_literal(label)
    for direction in range(len(totals)):
        index, is_inverse = decode_direction(direction)
        found = by_direction.get(direction)
        value = _RDFS.format("Resource") if found is None else classes[found]
        yield relations[index], _RDFS.format("range" if is_inverse else "domain"), value

    for member, container in zip(
        *(x.tolist() for x in memberships.T.tocsr().nonzero()), strict=True
    ):
        yield entities[member], RDF_TYPE, classes[container]


def _format_literal(text: str) -> str:
    """JSON's escapes are a subset of those of N-Triples, and cover all that it requires."""
    return json.dumps(text, ensure_ascii=False)
