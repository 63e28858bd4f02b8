import hypothesis.strategies as st
import numpy as np
from hypothesis import given

from conformae_jax.auditing.neighborhoods import Neighborhoods, RuleCounts
from conformae_jax.auditing.network import init_network
from conformae_jax.auditing.projections import assign_folds, compute_projection_features
from conformae_jax.data.edges import build_edges
from conformae_jax.data.triples import sort_unique_triples

ENTITIES, RELATIONS = 12, 3


def generate_facts(seed):
    triples = np.random.default_rng(seed).integers([ENTITIES, RELATIONS, ENTITIES], size=(50, 3))
    return sort_unique_triples(triples)


@given(st.integers(0, 999))
def test_a_fact_has_the_features_that_it_would_have_if_it_were_absent(seed):
    facts = generate_facts(seed)
    whole = Neighborhoods(facts, ENTITIES, RELATIONS)
    for row in (0, np.argmax(facts[:, 0] == facts[:, 2]), len(facts) - 1):
        fact, others = facts[row : row + 1], np.delete(facts, row, axis=0)
        rest, edges = Neighborhoods(others, ENTITIES, RELATIONS), build_edges(fact)
        assert sorted(whole.match_paths(fact).rules) == sorted(rest.match_paths(fact).rules)
        if fact[0, 0] != fact[0, 2]:
            # The fits also count the fact's other end, as one of the many entities that are like
            # this one.
            np.testing.assert_allclose(
                whole.compute_end_features(edges, np.ones(2))[:7],
                rest.compute_end_features(edges, np.zeros(2))[:7],
                rtol=1e-6,
            )


def test_the_fit_of_a_direction_leaves_out_the_entity_itself():
    # Entities 0 to 4 have relation 0, and of those only 0 and 1 have relation 1.
    facts = np.array([*([x, 0, 5] for x in range(5)), [0, 1, 6], [1, 1, 6]])
    member, absent = (
        Neighborhoods(x, ENTITIES, RELATIONS).compute_fits(np.array([[1, 2]]))
        for x in (facts, facts[:-1])
    )
    np.testing.assert_allclose(member, absent)
    np.testing.assert_allclose(np.exp(member), (1 + 1.5 / 13) / 5, rtol=1e-6)


@given(st.integers(0, 999))
def test_paths_are_those_of_brute_force(seed):
    facts = generate_facts(seed)
    graph = Neighborhoods(facts, ENTITIES, RELATIONS)
    neighbors = [set(graph.edges[graph.edges[:, 0] == x, 2]) for x in range(ENTITIES)]
    paths = graph.match_paths(facts)
    for row, (subject, _, object_) in enumerate(facts):
        is_own = (paths.rows == row) & (paths.second >= 0)
        first, second = graph.edges[paths.first[is_own]], graph.edges[paths.second[is_own]]
        assert set(first[:, 2]) == neighbors[subject] & neighbors[object_] - {subject, object_}
        assert (first[:, 0] == subject).all() and (second[:, 0] == object_).all()
        np.testing.assert_array_equal(first[:, 2], second[:, 2])


def test_a_rule_is_counted_without_the_triple_that_it_scores():
    facts = generate_facts(0)
    graph, labels = Neighborhoods(facts, ENTITIES, RELATIONS), np.arange(len(facts)) % 2
    counted = RuleCounts(graph, facts, labels == 1).compute_features(facts[:1], labels[:1])
    uncounted = RuleCounts(graph, facts[1:], labels[1:] == 1)
    np.testing.assert_allclose(counted, uncounted.compute_features(facts[:1], np.array([-1])))
    assert np.any(counted)


def test_projections_do_not_depend_on_the_facts_of_a_triples_fold():
    facts = generate_facts(0)
    is_in_fold = assign_folds(facts) == 0
    with_fold, without_fold = (
        compute_projection_features(np.random.default_rng(0), x, ENTITIES, facts[is_in_fold])
        for x in (facts, facts[~is_in_fold])
    )
    np.testing.assert_allclose(with_fold, without_fold, atol=1e-5)
    np.testing.assert_array_equal(assign_folds(facts), assign_folds(facts[:, ::-1]))


def test_the_networks_gradient_equals_finite_differences():
    rng = np.random.default_rng(0)
    network = init_network(rng, 4, RELATIONS)
    network = network._make(x + rng.normal(0, 0.1, x.shape) for x in network)
    inputs, labels = (rng.normal(size=(9, 4)), rng.integers(RELATIONS, size=9)), np.arange(9) % 2

    def compute_loss(**weights):
        logits = network._replace(**weights).compute_logits(*inputs)
        return np.mean(np.logaddexp(0, logits) - labels * logits)

    for name, gradient in network.compute_gradients(*inputs, labels)._asdict().items():
        step = 1e-7 * rng.normal(size=gradient.shape)
        change = compute_loss(**{name: getattr(network, name) + step}) - compute_loss()
        np.testing.assert_allclose(change, np.sum(gradient * step), rtol=1e-3)
