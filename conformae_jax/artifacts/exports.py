"""A model's embeddings, concepts and augmented graph, as files for other tools."""

from pathlib import Path
from typing import Any

import numpy as np

from conformae_jax.artifacts.rdfs import write_taxonomy
from conformae_jax.concepts.descriptions import Concept
from conformae_jax.concepts.views import TAXONOMY
from conformae_jax.data.graph import Graph
from conformae_jax.inference.memberships import MIN_LISTED_PROBABILITY, estimate_role_probabilities
from conformae_jax.inference.state import ModelState
from conformae_jax.io import files
from conformae_jax.io.writers import find_unused_prefix, write_array, write_ntriples, write_table


def export_model(directory: Path, model: ModelState) -> None:
    """Writes the files that `docs/commands.md` lists."""
    graph, views = model.graph, model.concept_views
    concepts = {view: views.describe_view(view) for view in views.listed_names}
    with files.stage_directory(directory) as out:
        write_array(out / "entity_embeddings.npy", model.embeddings)
        write_array(out / "relation_embeddings.npy", np.asarray(model.params.relations)[:-1])
        write_table(out / "entities.tsv", {"entity": graph.entities, "name": graph.readable_names})
        write_table(out / "relations.tsv", {"relation": graph.relations})
        write_table(out / "concepts.tsv", views.build_membership_columns())
        write_table(out / "taxonomy.tsv", views.build_parent_columns())
        descriptions = _build_description_columns(model, concepts)
        write_table(out / "concept_names.csv", descriptions, spreadsheet=True)
        if model.roles is not None:
            write_table(out / "role_probabilities.tsv", _build_probability_columns(model))
        if model.taxonomy is not None:
            write_taxonomy(out / "taxonomy.nt", views, concepts[TAXONOMY], model.trained_triples)
        _write_augmented(out, model)
    (directory / files.LOCK_NAME).unlink(missing_ok=True)


def _write_augmented(out: Path, model: ModelState) -> None:
    """Only train gains the memberships, and they were found from train alone."""
    graph, directory = model.graph, out / "augmented"
    directory.mkdir()
    roles = [] if model.roles is None else model.roles.tolist()
    members = graph.entities[: len(roles)]
    train = _label_columns(graph, graph.train)
    memberships = zip(members, (f"role_{role}" for role in roles), strict=True)
    write_ntriples(out / "augmented.nt", zip(*train.values(), strict=True), memberships)

    prefix = find_unused_prefix("concept_", graph.entities)
    train["subject"] += members
    train["relation"] += [find_unused_prefix("isa", graph.relations)] * len(roles)
    train["object"] += [f"{prefix}{role}" for role in roles]
    write_table(directory / "train.tsv", train, header=False)
    for name, triples in {"valid": graph.valid, "test": graph.test}.items():
        if len(triples):
            write_table(directory / f"{name}.tsv", _label_columns(graph, triples), header=False)


def _label_columns(graph: Graph, triples: np.ndarray) -> dict[str, list[str]]:
    labels = {"subject": graph.entities, "relation": graph.relations, "object": graph.entities}
    return {
        name: [labels[name][i] for i in ids]
        for name, ids in zip(labels, triples.T.tolist(), strict=True)
    }


def _build_probability_columns(model: ModelState) -> dict[str, list[Any]]:
    probabilities = estimate_role_probabilities(model)
    entities, roles = np.nonzero(probabilities >= MIN_LISTED_PROBABILITY)
    return {
        "entity": [model.entities[i] for i in entities.tolist()],
        "concept": roles.tolist(),
        "probability": probabilities[entities, roles].astype(float).round(4).tolist(),
    }


def _build_description_columns(
    model: ModelState, concepts: dict[str, list[Concept]]
) -> dict[str, list[Any]]:
    rows = [(view, concept) for view in concepts for concept in concepts[view]]
    names = model.graph.readable_names
    return {
        "view": [view for view, _ in rows],
        "concept": [concept.id for _, concept in rows],
        "name": [concept.name for _, concept in rows],
        "size": [concept.size for _, concept in rows],
        "members": [", ".join(names[i] for i in concept.members) for _, concept in rows],
    }
