import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from conformae_jax.concepts import hierarchy
from conformae_jax.datasets.demo import generate_demo_graph

SIZE = 121
TREE = [(child, 0, (child - 1) // 3) for child in range(1, SIZE)]


def list_ancestors(forest, entity):
    return [] if entity < 0 else [entity, *list_ancestors(forest, forest[entity])]


def find_hierarchy(triples):
    triples = np.array(triples, np.int32)
    return hierarchy.find_hierarchy(triples, triples[:, ::2].max() + 1)


def test_a_tree_is_found_in_either_direction():
    assert find_hierarchy(TREE) == (((0,),), True)
    assert find_hierarchy([triple[::-1] for triple in TREE]) == (((1,),), True)


def test_a_transitive_closure_gives_back_its_tree():
    parents = [-1, *(parent for _, _, parent in TREE)]
    closure = [(x, 0, y) for x in range(SIZE) for y in list_ancestors(parents, x)[1:]]
    assert find_hierarchy(closure).directions == (0,)
    assert hierarchy.build_forest(np.array(closure), SIZE, (0,)).tolist() == parents


def test_instances_join_the_tree_and_attributes_do_not():
    instances = [(SIZE + i, 1, 40 + i % 20) for i in range(100)]
    attributes = [(i, 2, 100 + i % 3) for i in range(100)]
    assert find_hierarchy(TREE + instances + attributes).forests == ((0, 2),)


def test_symmetric_and_typed_relations_form_no_hierarchy():
    assert not find_hierarchy(TREE + [triple[::-1] for triple in TREE]).forests
    assert not find_hierarchy(generate_demo_graph().train).forests


@given(st.lists(st.tuples(st.integers(0, 11), st.integers(0, 1), st.integers(0, 11)), min_size=1))
def test_pointer_doubling_agrees_with_recursion_on_any_graph(triples):
    forest = hierarchy.build_forest(np.array(triples, np.int32), 12, (0, 3))
    paths = [list_ancestors(forest, entity) for entity in range(12)]
    expected_sizes = [sum(entity in path for path in paths) for entity in range(12)]
    assert hierarchy.count_descendants(forest).tolist() == expected_sizes
    is_marked = np.arange(12) % 3 == 0
    expected = [next((x for x in path if is_marked[x]), -1) for path in paths]
    assert hierarchy.find_marked_ancestors(forest, is_marked).tolist() == expected
    assert hierarchy.cut_subtrees(forest, 3).max() < 3
