import dataclasses

import jax
import numpy as np
import pytest

import conformae_jax as cj
from conformae_jax.concepts.prior import PriorScores

RANK = 32


def train_numpy_distmult(graph, epoch_count):
    """Returns entity and relation rows from a softmax loss and Adagrad, without this library."""
    rng = np.random.default_rng(0)
    sizes = (graph.num_entities, graph.num_relations)
    entities, relations = tables = [rng.normal(0, 0.1, (n, RANK)).astype("f") for n in sizes]
    accumulators = [np.full_like(table, 1e-8) for table in tables]
    triples = np.concatenate([graph.train, graph.train[:, ::-1]])
    for _ in range(epoch_count):
        for s, r, o in (batch.T for batch in np.array_split(rng.permutation(triples), 20)):
            queries = entities[s] * relations[r]
            logits = queries @ entities.T
            residuals = np.exp(logits - logits.max(axis=1, keepdims=True))
            residuals /= residuals.sum(axis=1, keepdims=True)
            residuals[np.arange(len(o)), o] -= 1
            query_gradients = residuals @ entities
            gradients = residuals.T @ queries, np.zeros_like(relations)
            np.add.at(gradients[0], s, query_gradients * relations[r])
            np.add.at(gradients[1], r, query_gradients * entities[s])
            for table, gradient, accumulator in zip(tables, gradients, accumulators, strict=True):
                accumulator += gradient**2
                table -= 0.1 * gradient / np.sqrt(accumulator)
    return entities, relations


def compute_test_mrr(scores, graph):
    filter_index = cj.index_triples(graph.facts, graph.num_entities)
    return cj.rank_metrics(cj.rank_triples(scores, filter_index, graph.test))["mrr"]


@pytest.fixture(scope="module")
def embeddings(graph):
    return train_numpy_distmult(graph, epoch_count=1)


@pytest.fixture(scope="module")
def scores(embeddings):
    return cj.wrap_embeddings(cj.DistMult(RANK), *embeddings)


def wrap_distmult_function(entities, relations, scale=1.0):
    def score_queries(entity_ids, relation_ids, is_inverse):
        return scale * (entities[entity_ids] * relations[relation_ids]) @ entities.T

    return cj.wrap_score_function(score_queries, len(entities))


@pytest.fixture(scope="module")
def reranking(graph, embeddings):
    """Over a host function whose scores are 1,000 times too small to be logits."""
    roles = np.full(graph.num_entities, -1)
    for index, members in enumerate(graph.types.values()):
        roles[members] = 10 * index - 1
    reranker = cj.PriorReranker(roles=roles, parts=("roles",))
    return reranker.fit(wrap_distmult_function(*embeddings, scale=1e-3), graph)


@pytest.mark.slow
def test_a_numpy_distmult_reaches_an_mrr_of_95_percent_on_umls(real_data):
    graph = cj.load_graph("umls")
    scores = cj.wrap_embeddings(cj.DistMult(RANK), *train_numpy_distmult(graph, epoch_count=30))
    reranking = cj.PriorReranker().fit(scores, graph)
    before, after = (compute_test_mrr(x, graph) for x in (scores, reranking.scores))
    print(f"test MRR: {before:.3f} before, {after:.3f} after")
    assert before < 0.8 and after > 0.95
    assert isinstance(reranking.scores, PriorScores)


def test_a_host_function_of_any_scale_is_improved(graph, scores, reranking):
    assert compute_test_mrr(reranking.scores, graph) > compute_test_mrr(scores, graph) + 0.01
    assert reranking.valid_ranks.shape == (len(graph.valid), 2)


@pytest.mark.parametrize(("side", "is_inverse"), [("object", 0), ("subject", 1)])
def test_contributions_sum_to_the_score(graph, reranking, side, is_inverse):
    terms = reranking.compute_contributions(graph.test[:5], side)
    entities, relations, answers = graph.test[:5, :: -1 if is_inverse else 1].T
    queries = np.stack([entities, 2 * relations + is_inverse], axis=1)
    expected = jax.jit(type(reranking.scores).__call__)(reranking.scores, queries)
    assert set(terms) == {"embedding", "roles"}
    np.testing.assert_allclose(sum(terms.values()), expected[np.arange(5), answers], atol=1e-4)


def test_a_host_function_receives_the_decoded_direction():
    scores = cj.wrap_score_function(lambda *columns: np.stack(columns, axis=1), 3)
    assert scores(np.int32([[2, 7], [1, 4]])).tolist() == [[2, 3, 1], [1, 2, 0]]


def test_complex_embeddings_give_the_scores_of_complex():
    entities, relations = np.random.default_rng(0).normal(size=(2, 3, 8)).view(complex)
    scores = cj.wrap_embeddings(cj.ComplEx(4), entities, relations)
    expected = (entities[1] * relations[2] @ entities.conj().T).real
    np.testing.assert_allclose(scores(np.int32([[1, 4]]))[0], expected, rtol=1e-4)
    assert scores.params.num_relations == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"parts": ("roles",)}, "`parts="),
        ({"parts": ("path",)}, "`parts="),
        ({"roles": [0, 1]}, "`roles` is"),
        ({"roles": np.zeros((2, 410), int)}, "`roles` is"),
        ({"communities": np.zeros((1, 410))}, "`communities` is float64"),
        ({"communities": np.full(410, -2)}, "at least -1"),
    ],
)
def test_invalid_options_raise(graph, scores, options, message):
    with pytest.raises(cj.InputError, match=message):
        cj.PriorReranker(**options).fit(scores, graph)


def test_invalid_models_and_graphs_raise(graph, embeddings, scores, reranking):
    (entities, relations), scorer, fit = embeddings, scores.scorer, cj.PriorReranker(parts=()).fit
    calls = {
        "`entities` is float32": lambda: cj.wrap_embeddings(cj.ComplEx(RANK), *embeddings),
        "`relations` contains": lambda: cj.wrap_embeddings(scorer, entities, np.nan * relations),
        "`function` returned shape": lambda: cj.wrap_score_function(lambda *x: x[0], 5),
        "`scores` is a ndarray": lambda: fit(entities, graph),
        "409 entities": lambda: fit(cj.wrap_embeddings(scorer, entities[1:], relations), graph),
        " 1 relations": lambda: fit(cj.wrap_embeddings(scorer, entities, relations[:1]), graph),
        "validation": lambda: fit(scores, dataclasses.replace(graph, valid=graph.valid[:0])),
        "`side=tail`": lambda: reranking.compute_contributions(graph.test, "tail"),
        "ids below": lambda: reranking.compute_contributions([[0, graph.num_relations, 0]]),
    }
    for message, call in calls.items():
        with pytest.raises(cj.InputError, match=message):
            call()
    with pytest.raises(cj.DivergenceError):
        fit(wrap_distmult_function(*embeddings, scale=np.nan), graph)
