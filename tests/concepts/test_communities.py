import os
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import normalized_mutual_info_score

from conformae_jax.concepts.communities import assign_new_entity_communities, find_communities
from conformae_jax.errors import InputError

TRIPLES = st.lists(
    st.tuples(st.integers(0, 149), st.integers(0, 2), st.integers(0, 149)), max_size=300
).map(lambda rows: np.array(rows, np.int32).reshape(-1, 3))


def generate_planted_triples(num_entities=4000):
    """Blocks of 200 entities made of groups of 8, with a few links at random."""
    rng = np.random.default_rng(0)
    subjects = np.arange(num_entities).repeat(6)
    block_size = rng.choice([8, 200, num_entities], len(subjects), p=[0.6, 0.37, 0.03])
    objects = subjects // block_size * block_size + rng.integers(block_size)
    return np.column_stack([subjects, rng.integers(3, size=len(subjects)), objects])


def build_triples(*pairs):
    return np.array([(subject, 0, object_) for subject, object_ in pairs])


def is_nested(communities):
    return all(
        np.unique(communities[: depth + 1], axis=1).shape[1] == len(set(level))
        for depth, level in enumerate(communities)
    )


def test_planted_blocks_and_groups_are_found():
    communities = find_communities(0, generate_planted_triples(), 4000, max_coarse=20)
    assert is_nested(communities)
    assert normalized_mutual_info_score(np.arange(4000) // 200, communities[0]) > 0.98
    assert normalized_mutual_info_score(np.arange(4000) // 8, communities[-1]) > 0.95
    assert 5 <= 4000 / len(set(communities[-1])) <= 10


@given(TRIPLES, st.integers(1, 12))
def test_any_graph_gets_nested_levels_within_max_coarse(triples, max_coarse):
    communities = find_communities(0, triples, 152, max_coarse=max_coarse)
    is_linked = np.isin(np.arange(152), triples[:, ::2])

    assert communities.dtype == np.int32
    assert 1 <= len(communities) <= 6
    assert communities[0].max() < max_coarse
    assert is_nested(communities)
    assert np.all(np.diff(communities.max(axis=1)) > 0)
    for level in communities:
        np.testing.assert_array_equal(level == -1, ~is_linked)
        assert np.all(np.diff(np.bincount(level[is_linked])) <= 0)


def test_small_components_are_pooled_by_relation_and_then_separate():
    pairs = np.arange(1000)
    triples = np.column_stack([2 * pairs, pairs % 2, 2 * pairs + 1])
    communities = find_communities(0, triples, 2000)
    assert len(set(communities[0])) <= 44
    assert len(set(zip(communities[0, ::2], pairs % 2, strict=True))) == len(set(communities[0]))
    assert normalized_mutual_info_score(pairs.repeat(2), communities[-1]) == pytest.approx(1)


def test_another_process_finds_the_same_communities(tmp_path):
    triples = generate_planted_triples(1000)
    np.save(tmp_path / "triples.npy", triples)
    script = (
        "import numpy as np; from conformae_jax.concepts.communities import find_communities;"
        "np.save('found.npy', find_communities(0, np.load('triples.npy'), 1000))"
    )
    env = os.environ | {"PYTHONHASHSEED": "7", "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=env, check=True)
    np.testing.assert_array_equal(
        np.load(tmp_path / "found.npy"), find_communities(0, triples, 1000)
    )


def test_the_fine_vote_is_among_the_majority_of_the_coarse_one():
    old = np.array([[0, 0, 0, 0, 1, 1, 1], [0, 1, 1, 2, 3, 3, 3]])
    extended = assign_new_entity_communities(
        old, build_triples(*[(7, neighbor) for neighbor in range(7)]), 8
    )
    assert extended[:, 7].tolist() == [0, 1]


def test_labels_propagate_along_a_chain_and_skip_unreachable_entities():
    old = np.array([[0, 1, -1], [0, 1, -1]])
    extended = assign_new_entity_communities(old, build_triples((1, 2), (3, 2), (3, 4), (5, 6)), 8)
    assert extended.tolist() == [[0, 1, 1, 1, 1, -1, -1, -1]] * 2


@given(TRIPLES, TRIPLES)
def test_assignment_keeps_old_memberships_and_creates_no_community(first, later):
    old = find_communities(0, first % 100, 100, max_coarse=3)
    extended = assign_new_entity_communities(old, later, 150)
    was_assigned = old[0] >= 0
    np.testing.assert_array_equal(extended[:, :100][:, was_assigned], old[:, was_assigned])
    assert set(map(tuple, extended.T)) <= {*map(tuple, old.T), (-1,) * len(old)}


@pytest.mark.parametrize(
    "call",
    [
        lambda: find_communities(0, build_triples((0, 1)), 2, max_coarse=0),
        lambda: find_communities(0, build_triples((0, 2)), 2),
        lambda: find_communities(0, np.zeros((4, 2)), 2),
        lambda: assign_new_entity_communities(np.zeros((1, 3), int), build_triples((0, 1)), 2),
    ],
)
def test_invalid_arguments_raise(call):
    with pytest.raises(InputError):
        call()


def test_families_follow_the_tree_and_communities_the_denser_links():
    # 400 entities: each has a parent in its row of a 20 by 20 grid, and friends in its column.
    rng, ids = np.random.default_rng(0), np.arange(400)
    rows, columns = np.divmod(ids, 20)
    parents = np.stack([ids, 0 * ids, 20 * rows + columns // 4], axis=1)[columns > 0]
    friends = [
        np.stack([ids, 0 * ids + 1, 20 * rng.integers(20, size=400) + columns], 1) for _ in range(6)
    ]
    triples = np.unique(np.concatenate([parents, *friends]), axis=0)
    assert (
        normalized_mutual_info_score(find_communities(0, triples, 400, families=True)[0], rows)
        > 0.9
    )
    assert normalized_mutual_info_score(find_communities(0, triples, 400)[0], columns) > 0.9
