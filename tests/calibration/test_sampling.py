import numpy as np
import pytest

import conformae_jax as cj
from conformae_jax.calibration import sampling
from conformae_jax.calibration.counts import QueryCounts
from conformae_jax.data.triples import is_in


def test_a_corruption_is_false_and_keeps_the_types_of_its_relation(graph):
    corruptions, kept_ends = sampling.corrupt_triples(
        np.random.default_rng(0), graph.valid, graph, 0
    )
    assert len(corruptions) == len(graph.valid)
    assert not is_in(corruptions, graph.facts).any()
    for end, mask in enumerate(([1, 1, 0], [0, 1, 1])):
        assert is_in(corruptions[kept_ends == end] * mask, graph.valid * mask).all()
        assert is_in(corruptions * mask, graph.train * mask).mean() > 0.98


def test_a_complete_graph_has_no_corruption():
    triples = np.array([(a, 0, b) for a in range(3) for b in range(3) if a != b])
    graph = cj.Graph(tuple("abc"), ("r",), triples)
    assert not len(sampling.corrupt_triples(np.random.default_rng(0), triples, graph)[0])


def test_the_weights_of_sampled_rows_are_unbiased():
    rng, weights = np.random.default_rng(0), np.linspace(1, 30, 50)
    totals = [(1 / sampling.sample_rows(rng, weights, 20)[1]).sum() for _ in range(500)]
    assert np.mean(totals) == pytest.approx(50, rel=0.04)


def test_the_weights_of_sampled_queries_estimate_the_number_of_answers(graph):
    counts = QueryCounts(graph.train, graph.num_entities, None)
    queries, inclusion = sampling.sample_queries(np.random.default_rng(0), graph, counts, 1000)
    assert len(queries) == pytest.approx(1000, rel=0.15)
    total = (counts.count_answers(queries) / inclusion).sum()
    assert total == pytest.approx(2 * len(graph.train), rel=0.1)
