import dataclasses

import jax
import numpy as np
from flax import struct

import conformae_jax as cj
from conformae_jax.data.triples import is_in
from conformae_jax.reranking.lifting import LiftedScores, find_absent_mirrors


class ConstantScores(struct.PyTreeNode):
    values: np.ndarray

    def __call__(self, queries):
        return jax.numpy.tile(self.values, (len(queries), 1))


def lift_scores(values, triples, mirrors=None):
    facts = cj.index_triples(np.array(triples), len(values))
    scores = LiftedScores(ConstantScores(np.float32(values)), facts, mirrors)
    return np.asarray(jax.jit(LiftedScores.__call__)(scores, np.zeros((1, 2), np.int32)))[0]


def build_pairs(reciprocal_count, one_way_count):
    """Triples `(2i + 1, 0, 2i)`; those after the first `one_way_count` have their mirror."""
    triples = np.array([(2 * i + 1, 0, 2 * i) for i in range(reciprocal_count + one_way_count)])
    return np.concatenate([triples, triples[one_way_count:, ::-1]])


def test_facts_keep_their_order_above_unchanged_candidates():
    scores = lift_scores([3, -60, -61, 2, 9, -1], [(0, 0, 1), (0, 0, 2), (0, 0, 4)])
    assert scores[[0, 3, 4, 5]].tolist() == [3, 2, 9, -1]
    assert scores[1] > scores[2] > 3


def test_a_query_whose_candidates_are_all_facts_keeps_finite_scores():
    assert lift_scores([1, -2], [(0, 0, 0), (0, 0, 1)]).tolist() == [1, -2]


def test_the_lift_of_an_absent_mirror_grows_with_reciprocity():
    values = np.zeros(200)
    values[1], values[2] = -20, 7
    lifted = []
    for reciprocal_count in (10, 33, 95):
        triples = build_pairs(reciprocal_count, 100 - reciprocal_count)
        scores = lift_scores(values, triples, find_absent_mirrors(triples, 200, 1))
        np.testing.assert_array_equal(np.delete(scores, 1), np.delete(values, 1))
        lifted.append(scores[1])
    assert 0 < lifted[0] < 7 < lifted[1] < lifted[2]


def test_complete_and_rarely_reciprocal_relations_have_no_absent_mirrors():
    assert find_absent_mirrors(build_pairs(100, 0), 200, 1) is None
    assert find_absent_mirrors(build_pairs(2, 98), 200, 1) is None


def test_lifts_are_parts_of_the_explanation(quick_model):
    graph = dataclasses.replace(quick_model.graph, has_grouped_mirrors=True)
    model = dataclasses.replace(quick_model, graph=graph)
    queries = [(f"heart_drug_{i}", "interacts_with", None) for i in range(1, 8)]
    links = model.predict(queries=queries, hide="none")
    parts = [explanation.parts for explanation in model.explain(links)]
    totals = [sum(x.values()) for x in parts]
    np.testing.assert_allclose(totals, [link.score for link in links], atol=1e-4)
    triples = model.encode(links)
    is_fact, is_mirror = is_in(triples, graph.train), is_in(triples[:, ::-1], graph.train)
    for name, is_eligible in {"known_fact": is_fact, "mirror": is_mirror & ~is_fact}.items():
        is_lifted = np.array([x[name] > 0 for x in parts])
        assert is_lifted.any() and is_eligible[is_lifted].all()
