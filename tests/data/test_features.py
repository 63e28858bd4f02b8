import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from conformae_jax.data.features import path_features
from conformae_jax.datasets.demo import generate_demo_graph
from conformae_jax.errors import InputError

TRIPLES = np.array([(0, 0, 1), (0, 1, 2), (1, 1, 2), (2, 0, 3), (3, 1, 3)], np.int32)


def test_counts_match_the_markov_chain():
    transitions, direction_counts = np.zeros((4, 4)), np.zeros((4, 4))
    for s, r, o in TRIPLES:
        for source, column, target in ((s, 2 * r, o), (o, 2 * r + 1, s)):
            transitions[source, target] += 1
            direction_counts[source, column] += 1
    degrees = transitions.sum(axis=1, keepdims=True)
    steps = [
        np.linalg.matrix_power(transitions / degrees, t) @ (direction_counts / degrees)
        for t in range(5)
    ]
    expected = np.mean([sum(steps[:length]) for length in (2, 3, 4, 5)], axis=0)
    features = path_features(0, TRIPLES, 4, 2, num_paths=50_000)
    np.testing.assert_allclose(features / 50_000, expected, atol=0.02)


def test_one_edge_is_traversed_in_both_directions():
    features = path_features(
        0, np.array([[0, 1, 2]]), 3, 2, num_paths=2, min_length=3, max_length=3
    )
    assert features.dtype == np.float32
    assert features.tolist() == [[0, 0, 4, 2], [0, 0, 0, 0], [0, 0, 2, 4]]


@given(st.permutations(range(5)), st.integers(0, 9), st.integers(1, 6))
def test_row_order_is_irrelevant_and_narrowing_loses_no_step(order, seed, width):
    features = path_features(seed, TRIPLES, 5, 2, max_columns=width)
    shuffled = path_features(seed, TRIPLES[list(order)], 5, 2, max_columns=width)
    np.testing.assert_array_equal(features, shuffled)
    assert features.shape == (5, min(width, 4))
    assert features.sum(axis=1).tolist() == [64 * 3.5] * 4 + [0]


def test_invalid_lengths():
    with pytest.raises(InputError, match="from 2 to 1"):
        path_features(0, TRIPLES, 4, 2, max_length=1)


def test_the_demos_types_differ_in_their_paths():
    graph = generate_demo_graph()
    features = path_features(0, graph.train, graph.num_entities, graph.num_relations)
    centers = np.stack([features[ids].mean(axis=0) for ids in graph.types.values()])
    nearest = np.linalg.norm(features[:, None] - centers, axis=-1).argmin(axis=1)
    hits = sum((nearest[ids] == index).sum() for index, ids in enumerate(graph.types.values()))
    assert hits > 0.95 * graph.num_entities
