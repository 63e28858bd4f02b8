import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from conformae_jax.concepts.descriptions import describe_concepts, shorten_relation_name
from conformae_jax.data.graph import Graph
from conformae_jax.datasets.demo import generate_demo_graph
from conformae_jax.errors import InputError


def build_graph(*facts):
    rows = [fact.split() for fact in facts]
    entities = sorted({label for row in rows for label in row[::2]})
    relations = sorted({row[1] for row in rows})
    train = [(entities.index(s), relations.index(r), entities.index(o)) for s, r, o in rows]
    return Graph(tuple(entities), tuple(relations), np.array(train, np.int32))


def label_by_initial(graph, initials):
    return np.array([initials.find(label[0]) for label in graph.entities])


def get_names(graph, initials):
    return {c.id: c.name for c in describe_concepts(graph, label_by_initial(graph, initials))}


def test_a_shared_neighbor_names_a_concept_from_either_side():
    graph = build_graph(
        "a1 /people/person/profession http://x.org/jobs#actor",
        "a2 /people/person/profession http://x.org/jobs#actor",
        "England _has_part b1",
        "England _has_part b2",
    )
    assert get_names(graph, "abE") == {
        0: "profession: actor",
        1: "England has part ...",
        2: "England",
    }


def test_readable_names_are_used():
    graph = build_graph("a1 job q", "a2 job q")
    graph = dataclasses.replace(graph, names=("Ann", "Al", "AC/DC roadie"))
    assert get_names(graph, "a") == {0: "job: AC/DC roadie"}


def test_relations_name_a_concept_with_no_shared_neighbor():
    graph = build_graph("a1 treats b1", "a2 treats b2", "a1 targets c1", "a2 targets c2")
    found = get_names(graph, "ab")
    assert found[0] in ("subject of targets, treats", "subject of treats, targets")
    assert found[1] == "object of treats"


def test_a_neighborhood_is_named_after_its_hub():
    graph = build_graph("a1 p a3", "a2 q a3", "a3 r a4", "b1 p b2")
    assert get_names(graph, "a") == {0: "around a3"}


def test_a_duplicate_name_gains_a_member():
    graph = build_graph(*(f"{label} job q" for label in ("a1", "a2", "a3", "b1", "b2")), "x r y")
    assert get_names(graph, "ab") == {0: "job: q", 1: "job: q (like b1)"}


def test_typical_members_fit_and_are_well_connected():
    facts = ["a1 r x1", "a2 r x2", "a2 r x3", "a2 r x4", "a3 r x5", "a3 r x6"]
    graph = build_graph(*facts, *(f"a4 odd y{n}" for n in range(5)))
    labels = label_by_initial(graph, "a")
    assert describe_concepts(graph, labels)[0].members == (1, 2, 0, 3)
    vectors = np.tile([1.0, 0.0], (graph.num_entities, 1))
    vectors[1] = [0, 1]
    assert describe_concepts(graph, labels, vectors=vectors, num_members=2)[0].members == (3, 2)


def test_chosen_ids_keep_their_descriptions():
    graph = generate_demo_graph()
    labels = np.arange(graph.num_entities) % 30
    whole = {concept.id: concept for concept in describe_concepts(graph, labels)}
    assert describe_concepts(graph, labels, ids=[29, 3]) == [whole[29], whole[3]]


@given(
    st.sets(st.tuples(st.integers(0, 7), st.integers(0, 2), st.integers(0, 7)), max_size=25),
    st.lists(st.integers(-1, 4), min_size=8, max_size=8),
    st.booleans(),
)
def test_any_view_agrees_with_brute_force_counts(facts, labels, with_vectors):
    train = np.array(sorted(facts), np.int32).reshape(-1, 3)
    graph = Graph(tuple("abcdefgh"), ("p", "q", "r"), train, names=("same",) * 8)
    vectors = np.eye(8)[:, :5] if with_vectors else None
    concepts = describe_concepts(graph, labels, vectors=vectors, num_relations=6)
    assert {concept.id for concept in concepts} == set(labels) - {-1}
    assert len({concept.name for concept in concepts}) == len(concepts)
    assert [c.size for c in concepts] == sorted((c.size for c in concepts), reverse=True)
    for concept in concepts:
        members = {entity for entity, label in enumerate(labels) if label == concept.id}
        assert (concept.size, set(concept.members)) == (len(members), members)
        expected = {}
        for relation in range(3):
            for side, column in (("subject", 0), ("object", 2)):
                participants = {fact[column] for fact in facts if fact[1] == relation}
                if len(participants & members) * 8 > len(participants) * len(members):
                    share = len(participants & members) / len(members)
                    expected[relation, side] = pytest.approx((share, share * 8 / len(participants)))
        assert {each[:2]: each[2:] for each in concept.relations} == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"labels": [0]}, "each of the 2 entities"),
        ({"labels": [0.0, 1.0]}, "an integer"),
        ({"labels": [0, -2]}, "at least -1"),
        ({"labels": [0, 0], "vectors": np.ones((3, 4))}, r"\(3, 4\)"),
        ({"labels": [0, 0], "num_members": -1}, "num_members=-1"),
        ({"labels": [0, 2], "ids": [1]}, "no concept 1"),
    ],
)
def test_invalid_arguments_are_named(options, message):
    with pytest.raises(InputError, match=message):
        describe_concepts(build_graph("a r b"), **options)


@pytest.mark.parametrize(
    ("label", "short"),
    [("http://x.org/a#knows", "knows"), ("/a/b./c/d_e", "d e"), ("and/or", "and/or"), ("/", "/")],
)
def test_short_relation_names(label, short):
    assert shorten_relation_name(label) == short
