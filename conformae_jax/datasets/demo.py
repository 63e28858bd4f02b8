"""A small, synthetic biomedical graph, so that a first run needs no network.

Each entity has a type, which decides the relations that it takes part in, and a body system, which
decides most of its partners. So concepts have types to find, and held-out links can be predicted.
"""

import dataclasses

import numpy as np

from conformae_jax.data.graph import Graph
from conformae_jax.data.options import DEFAULT_SPLIT, SplitOptions
from conformae_jax.data.splits import split_graph
from conformae_jax.data.triples import sort_unique_triples

_SYSTEMS = ("blood", "bone", "brain", "eye", "gut", "heart", "kidney", "liver", "lung", "skin")
# How many entities of each type a body system has.
_TYPES = {
    "drug": 7,
    "gene": 7,
    "disease": 6,
    "symptom": 5,
    "pathway": 4,
    "tissue": 4,
    "microbe": 4,
    "assay": 4,
}
_SCHEMA = (
    ("drug", "treats", "disease"),
    ("drug", "targets", "gene"),
    ("drug", "relieves", "symptom"),
    ("drug", "interacts_with", "drug"),
    ("drug", "inhibits", "microbe"),
    ("drug", "blocks", "pathway"),
    ("gene", "associated_with", "disease"),
    ("gene", "regulates", "gene"),
    ("gene", "takes_part_in", "pathway"),
    ("gene", "expressed_in", "tissue"),
    ("disease", "presents", "symptom"),
    ("disease", "damages", "tissue"),
    ("disease", "disrupts", "pathway"),
    ("symptom", "felt_in", "tissue"),
    ("pathway", "active_in", "tissue"),
    ("microbe", "causes", "disease"),
    ("microbe", "colonises", "tissue"),
    ("microbe", "triggers", "symptom"),
    ("assay", "diagnoses", "disease"),
    ("assay", "detects", "microbe"),
    ("assay", "measures", "gene"),
    ("assay", "monitors", "pathway"),
)
# The probability of a link that the schema allows: within a body system, and between two.
_PROBABILITIES = (0.85, 0.005)


def generate_demo_graph(seed: int = 0, *, split: SplitOptions = DEFAULT_SPLIT) -> Graph:
    """Generates 410 entities, such as `heart_drug_3`, and about 6,000 triples, and splits them.

    The eight planted types are in `types`. All triples are synthetic. With the default
    `split` it has fixed splits, which count as given, like those of the other data sets.
    """
    labels, type_names, systems = zip(
        *sorted(
            (f"{system}_{type_name}_{number + 1}", type_name, system)
            for system in _SYSTEMS
            for type_name, count in _TYPES.items()
            for number in range(count)
        ),
        strict=True,
    )
    types = {
        type_name: np.flatnonzero(np.array(type_names) == type_name).astype(np.int32)
        for type_name in sorted(_TYPES)
    }
    probabilities = np.where(np.equal.outer(systems, systems), *_PROBABILITIES)
    np.fill_diagonal(probabilities, 0)

    rng = np.random.default_rng(seed)
    relations = tuple(sorted(relation for _, relation, _ in _SCHEMA))
    triples = []
    for subject_type, relation, object_type in _SCHEMA:
        subjects, objects = types[subject_type], types[object_type]
        block = probabilities[np.ix_(subjects, objects)]
        rows, columns = np.nonzero(rng.random(block.shape) < block)
        relation_ids = np.full(len(rows), relations.index(relation))
        triples.append(np.stack([subjects[rows], relation_ids, objects[columns]], axis=1))
    graph = Graph(labels, relations, sort_unique_triples(np.concatenate(triples)), types=types)
    if dataclasses.replace(split, keep_mirrors=split.keep_mirrors or None) != DEFAULT_SPLIT:
        return split_graph(graph, split)
    graph = split_graph(graph, SplitOptions(keep_mirrors=False))
    return dataclasses.replace(graph, generated_splits=())
