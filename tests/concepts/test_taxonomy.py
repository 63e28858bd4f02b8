import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from conformae_jax.concepts.communities import find_communities
from conformae_jax.concepts.taxonomy.extension import extend_taxonomy
from conformae_jax.concepts.taxonomy.formation import find_taxonomy
from conformae_jax.concepts.taxonomy.structure import Taxonomy
from conformae_jax.concepts.views import ConceptViews
from conformae_jax.data.graph import Graph
from conformae_jax.errors import InputError
from conformae_jax.evaluation.cluster_metrics import score_concepts

# Actors and directors are people, and 50 people are both.
TYPES = {
    "person": np.arange(400),
    "actor": np.arange(200),
    "director": np.arange(150, 300),
    "film": np.arange(400, 550),
    "city": np.arange(550, 600),
}
SCHEMA = [
    *[("person", "city")] * 4,
    *[("actor", "film")] * 3,
    *[("director", "film")] * 3,
]


def build_graph(triples, **fields):
    triples = np.array(triples, np.int32)
    entities = tuple(f"e{i}" for i in range(triples[:, ::2].max() + 1))
    relations = tuple(f"r{i}" for i in range(triples[:, 1].max() + 1))
    return Graph(entities, relations, np.unique(triples, axis=0), **fields)


def check_invariants(taxonomy):
    members = [set(taxonomy.get_members(i).tolist()) for i in range(len(taxonomy))]
    assert len(set(map(frozenset, members))) == len(members)
    assert set(taxonomy.memberships.data) <= {1}
    for concept, parent in enumerate(taxonomy.parents):
        assert parent < concept
        assert parent < 0 or members[concept] < members[parent]


def find_best_concept(taxonomy, members):
    """Returns the concept with the highest Jaccard index, and that index."""
    shared = taxonomy.memberships[:, members].sum(axis=1)
    indices = shared / (taxonomy.sizes + len(members) - shared)
    return indices.argmax(), indices.max()


@pytest.fixture(scope="module")
def films():
    rng = np.random.default_rng(0)
    triples = [
        (subject, relation, rng.choice(TYPES[object_type]))
        for relation, (subject_type, object_type) in enumerate(SCHEMA)
        for subject in TYPES[subject_type]
        if rng.random() < 0.85
    ]
    return build_graph(triples, types=TYPES)


@pytest.fixture(scope="module")
def taxonomy(films):
    return find_taxonomy(0, films)


def test_nested_and_overlapping_types_are_found(taxonomy):
    check_invariants(taxonomy)
    matches = {name: find_best_concept(taxonomy, members) for name, members in TYPES.items()}
    assert all(index > 0.8 for _, index in matches.values()), matches
    actor, director, person = (matches[name][0] for name in ("actor", "director", "person"))
    assert taxonomy.parents[actor] == taxonomy.parents[director] == person
    assert len(np.intersect1d(*map(taxonomy.get_members, (actor, director)))) >= 35


def test_known_types_and_held_out_triples_are_not_read(films, taxonomy):
    other = find_taxonomy(0, dataclasses.replace(films, types=None, test=films.train[:, ::-1]))
    np.testing.assert_equal(other.to_arrays(), taxonomy.to_arrays())


def test_the_arrays_restore_it(taxonomy):
    restored = Taxonomy.from_arrays(taxonomy.to_arrays(), 600)
    np.testing.assert_equal(restored.to_arrays(), taxonomy.to_arrays())
    assert Taxonomy.from_arrays({}, 600) is None


def test_a_new_entity_joins_the_concepts_of_similar_ones(films, taxonomy):
    actor = [(600, relation, 550 if relation < 4 else 400) for relation in (0, 1, 2, 4, 5, 6)]
    unrelated = [(601, len(SCHEMA), 602)]
    extended = extend_taxonomy(taxonomy, np.concatenate([films.train, actor, unrelated]), 604)
    check_invariants(extended)
    assert (extended.memberships[:, :600] != taxonomy.memberships).nnz == 0
    concepts = {name: find_best_concept(taxonomy, members)[0] for name, members in TYPES.items()}
    assert {x for x in concepts if extended.memberships[concepts[x], 600]} == {"person", "actor"}
    assert extended.memberships[:, 601:].nnz == 0


def test_one_hierarchical_relation_gives_its_subtrees_and_extends_along_it():
    graph = build_graph([(child, 0, (child - 1) // 3) for child in range(1, 364)])
    taxonomy = find_taxonomy(0, graph)
    check_invariants(taxonomy)
    assert taxonomy.sizes[:13].tolist() == [364, *[121] * 3, *[40] * 9]
    concepts = ConceptViews(graph, {}, taxonomy).describe_view("taxonomy")
    assert [(x.name, x.parent) for x in concepts[:2]] == [("r0: e0", None), ("r0: e1", 0)]
    triples = np.concatenate([graph.train, [(364, 0, 363), (365, 0, 364)]])
    columns = extend_taxonomy(taxonomy, triples, 366).memberships[:, 363:].toarray()
    assert columns.any() and (columns == columns[:, :1]).all()


def test_one_symmetric_relation_gives_its_families():
    rng = np.random.default_rng(0)
    pairs = rng.integers(20, size=(4000, 2)) + 20 * rng.integers(20, size=(4000, 1))
    graph = build_graph([(a, 0, b) for pair in pairs for a, b in (pair, pair[::-1])])
    taxonomy = find_taxonomy(0, graph, find_communities(0, graph.train, 400, families=True))
    groups = {str(i): np.arange(20 * i, 20 * i + 20) for i in range(20)}
    assert score_concepts(taxonomy.memberships, groups)["largest_types_jaccard"] > 0.9


@pytest.mark.filterwarnings("error")
@given(st.lists(st.tuples(st.integers(0, 24), st.integers(0, 2), st.integers(0, 24)), min_size=1))
def test_any_graph_has_a_valid_taxonomy_with_distinct_names(triples):
    graph = build_graph(triples)
    taxonomy = find_taxonomy(0, graph)
    check_invariants(taxonomy)
    views = ConceptViews(graph, {}, Taxonomy.from_arrays(taxonomy.to_arrays(), graph.num_entities))
    assert len({x.name for x in views.describe_view("taxonomy")}) == len(taxonomy)
    assert len(views.build_membership_columns()["entity"]) == views.count_membership_rows()
    assert len(views.score_view("taxonomy", {"a": np.array([0])})) == 3


def test_texts_and_known_types_name_concepts(films, taxonomy):
    texts = ["the person"] * 400 + ["the Movie of 1999"] * 150 + [""] * 50
    views = ConceptViews(dataclasses.replace(films, texts=tuple(texts)), {}, taxonomy)
    film = find_best_concept(taxonomy, TYPES["film"])[0]
    (name,) = (x.name for x in views.describe_view("taxonomy") if x.id == film)
    assert name.startswith("movie (")
    assert views.match_types("taxonomy", TYPES)[film].type == "film"
    for concept in (name, f"taxonomy:{film}"):
        assert np.flatnonzero(views.mask_members(concept)).tolist() == TYPES["film"].tolist()
    with pytest.raises(InputError, match="Unknown concept"):
        views.mask_members(f"taxonomy:{len(taxonomy)}")
