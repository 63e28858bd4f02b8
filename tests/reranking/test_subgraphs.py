"""The sampled subgraphs and the message passing, against plain Python and NumPy."""

import collections

import jax
import numpy as np
import pytest

import conformae_jax as cj
from conformae_jax.data.edges import build_edges
from conformae_jax.reranking.network import layers, profiles, subgraphs, training

CORE_SIZE = 32
sample_subgraphs = jax.jit(subgraphs.sample_subgraphs, static_argnums=3)


def draw_triples(seed, entity_count=24, triple_count=26):
    rng = np.random.default_rng(seed)
    pairs = rng.permutation([(a, b) for a in range(entity_count) for b in range(a)])[:triple_count]
    return np.insert(pairs, 1, rng.integers(3, size=triple_count), axis=1).astype(np.int32)


def sample_small_graph(seed):
    triples = draw_triples(seed)
    edges = build_edges(triples)
    candidates = np.random.default_rng(seed).integers(24, size=(4, 6), dtype=np.int32)
    result = sample_subgraphs(cj.index_triples(triples, 24), edges[:4, :2], candidates, CORE_SIZE)
    return edges, candidates, jax.device_get(result)


@pytest.mark.parametrize("seed", range(8))
def test_a_subgraph_within_its_budget_has_every_edge_from_the_walked_entities(seed):
    edges, candidates, result = sample_small_graph(seed)
    for row, (origin, direction, _) in enumerate(edges[:4]):
        core = {origin}
        for _ in range(4):
            core |= {answer for entity, _, answer in edges if entity in core}
        nodes = result.nodes[row]
        assert nodes[0] == origin
        assert set(nodes[:CORE_SIZE]) - {24} == core
        np.testing.assert_array_equal(nodes[result.candidate_nodes[row]], candidates[row])
        is_used = result.receivers[row] < len(nodes)
        columns = (result.senders, result.directions, result.receivers)
        senders, directions, receivers = (x[row, is_used] for x in columns)
        assert sorted(zip(nodes[senders], directions, nodes[receivers], strict=True)) == sorted(
            tuple(edge) for edge in edges if edge[0] in core and edge[2] in nodes
        )
        counts = collections.Counter(edges[edges[:, 1] == direction, 2])
        assert result.answer_counts[row, :, 0].tolist() == [counts[x] for x in nodes]


def test_messages_are_the_sums_over_incoming_edges(backend):
    result, rng = sample_small_graph(0)[2], np.random.default_rng(0)
    states = rng.normal(size=(4, CORE_SIZE, 3)).astype("f")
    edge_rows = rng.normal(size=(*result.senders.shape, 3)).astype("f")
    expected = np.zeros((4, result.nodes.shape[1] + 1, 3))
    for row, column in np.ndindex(result.senders.shape):
        message = states[row, result.senders[row, column]] * edge_rows[row, column]
        expected[row, result.receivers[row, column]] += message
    actual = jax.jit(lambda *x: layers._pass_messages(*x))(states, edge_rows, result)
    np.testing.assert_allclose(actual, expected[:, :-1], atol=1e-5)


def test_no_array_of_a_query_grows_with_the_graph():
    def find_largest_size(entity_count):
        index, queries = cj.index_triples(draw_triples(0), entity_count), np.zeros((2, 2), "i4")
        trace = jax.make_jaxpr(subgraphs.sample_subgraphs, 3)(index, queries, queries, CORE_SIZE)
        return max(x.aval.size for equation in trace.eqns for x in equation.outvars)

    assert find_largest_size(100_000) == find_largest_size(1_000_000)


def test_an_entity_without_triples_has_the_mean_profile_of_those_with_one():
    triples = draw_triples(0)
    axes = profiles.find_role_axes(triples, np.arange(30) % 4, 3)
    rows = profiles.compute_profiles(triples, 30, axes)
    has_one_triple = np.bincount(triples[:, ::2].ravel(), minlength=30) == 1
    np.testing.assert_allclose(rows[29], rows[has_one_triple].mean(axis=0), atol=1e-6)


@pytest.mark.parametrize("is_valid_linked", [False, True])
def test_folds_keep_mirrors_together_if_the_split_does(is_valid_linked):
    triples = draw_triples(0, 40, 200)
    valid = triples[:20] + np.array([0, 3, 0]) if is_valid_linked else triples[180:]
    train = np.concatenate([triples[:180], triples[:180, ::-1]])
    folds = training._generate_folds(
        np.random.default_rng(0), cj.Graph(("",) * 40, (), train, valid)
    )
    masks = np.array([next(folds) for _ in range(training._NUM_FOLDS)])
    assert (masks.sum(axis=0) == 1).all()
    assert np.array_equal(masks[:, :180], masks[:, 180:]) != is_valid_linked
