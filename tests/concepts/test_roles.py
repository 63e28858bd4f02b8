import dataclasses

import jax
import numpy as np
import pytest

from conformae_jax.concepts.roles import assign_new_entity_roles, init_roles
from conformae_jax.data.graph import Graph
from conformae_jax.datasets.demo import generate_demo_graph
from conformae_jax.datasets.loading import load_graph
from conformae_jax.errors import InputError
from conformae_jax.evaluation.cluster_metrics import compute_nmi, score_concepts
from conformae_jax.scorers.base import Params

KEY = jax.random.key(0)
DEMO = generate_demo_graph()


def test_the_planted_types_are_found_from_train_alone():
    roles = init_roles(KEY, DEMO, 8)
    assert roles.dtype == np.int32
    assert score_concepts(roles, DEMO.types)["nmi"] > 0.95
    train_only = Graph(DEMO.entities, DEMO.relations, DEMO.train)
    np.testing.assert_array_equal(init_roles(KEY, train_only, 8), roles)


def test_unlinked_entities_are_the_only_members_of_the_last_role():
    graph = dataclasses.replace(DEMO, entities=(*DEMO.entities, "x", "y"))
    roles = np.asarray(init_roles(KEY, graph, 9))
    assert set(roles[:-2]) == set(range(8))
    assert set(roles[-2:]) == {8}
    assert not np.asarray(init_roles(KEY, graph, 1)).any()


def test_a_graph_of_one_triple_can_have_a_concept_for_each_entity():
    graph = Graph(tuple("abcd"), ("r",), np.array([[0, 0, 1]], np.int32))
    roles = init_roles(KEY, graph, 4).tolist()
    assert sorted(roles[:2]) == [0, 1]
    assert roles[2:] == [3, 3]


@pytest.mark.parametrize("num_concepts", [0, 411])
def test_an_invalid_num_concepts_raises(num_concepts):
    with pytest.raises(InputError, match="from 1 to 410"):
        init_roles(KEY, DEMO, num_concepts)


def build_params(rows):
    return Params(np.asarray(rows, np.float32), np.zeros((3, 2), np.float32), {}, len(rows))


# Drugs 0 and 1 treat diseases 2 and 3, as do drugs 4 and 5, which differ only in their rows.
# Entity 6 is in no triple, and 7 to 10 are new.
OLD = [(drug, 0, disease) for drug in (0, 1, 4, 5) for disease in (2, 3)]
TRIPLES = np.array([*OLD, (7, 0, 2), (8, 0, 2), (0, 0, 9)], np.int32)
ROWS = [(1, 0), (1, 0), (1, 1), (1, 1), (0, 1), (0, 1), (1, 1), (0, 3), (2, 0), (0, 0), (1, 0)]


def test_new_entities_are_assigned_by_their_rows_and_their_triples():
    roles = assign_new_entity_roles(build_params(ROWS), [0, 0, 1, 1, 2, 2, 3], TRIPLES)
    assert roles.dtype == np.int32
    assert roles[7:].tolist() == [2, 0, 1, 3]


def test_old_roles_stay_even_where_they_fit_badly():
    old = [0, 2, 1, 1, 2, 2, 3]
    assert assign_new_entity_roles(build_params(ROWS), old, TRIPLES)[:7].tolist() == old


def test_an_unlinked_new_entity_joins_the_largest_role_if_it_is_the_first():
    triples = np.concatenate([TRIPLES[:-1], [[6, 1, 9]]]).astype(np.int32)
    assert assign_new_entity_roles(build_params(ROWS), [0, 0, 1, 1, 2, 2, 1], triples)[10] == 1


@pytest.mark.parametrize(
    ("roles", "triples"),
    [([0] * 12, TRIPLES), ([-1, 0], TRIPLES), ([0], [[0, 0, 11]]), ([0], [[0, 2, 1]])],
)
def test_roles_or_triples_that_do_not_match_params_raise(roles, triples):
    with pytest.raises(InputError):
        assign_new_entity_roles(build_params(ROWS), roles, triples)


def test_the_roles_of_a_tree_are_its_subtrees():
    children = np.arange(1, 1365, dtype=np.int32)
    triples = np.stack([children, 0 * children, (children - 1) // 4], axis=1)
    roles = np.asarray(init_roles(KEY, Graph(tuple(map(str, range(1365))), ("r",), triples), 20))
    # The 1,024 leaves are in order, with 64 under each of the 16 nodes at depth two.
    assert compute_nmi(roles[-1024:], np.arange(1024) // 64) == pytest.approx(1)


def test_the_roles_of_freebase_keep_its_large_types_whole(real_data):
    graph = load_graph("fb15k-237")
    roles = np.asarray(init_roles(KEY, graph, 100))
    has_gender = graph.train[graph.train[:, 1] == graph.relations.index("/people/person/gender"), 0]
    assert np.bincount(roles[has_gender]).max() > 0.75 * len(has_gender)
