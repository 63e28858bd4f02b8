import jax
import numpy as np
import pytest

import conformae_jax as cj
from conformae_jax.config.defaults import resolve_config
from conformae_jax.data.edges import build_edges
from conformae_jax.reranking import associations

SIZE = 25
TRIPLES = np.unique(
    np.random.default_rng(0).integers([SIZE - 1, 2, 8], size=(120, 3), dtype=np.int32), axis=0
)
EDGES = set(map(tuple, build_edges(TRIPLES).tolist()))


def estimate_by_ridge_regression(pairs):
    """Returns `[SIZE, len(pairs)]` from a separate weighted regression for each pair."""
    matrix = np.array([[(e, d, a) in EDGES for a, d in pairs] for e in range(SIZE)], float)
    row_weights = 1 / np.maximum(matrix.sum(axis=1, keepdims=True), 1)
    columns = []
    for column in range(len(pairs)):
        others = np.delete(matrix, column, axis=1)
        gram = others.T @ (row_weights * others) + 2 * np.eye(len(pairs) - 1)
        columns.append(others @ np.linalg.solve(gram, (row_weights * others).T @ matrix[:, column]))
    return np.stack(columns, axis=1)


@pytest.mark.parametrize("size", [1, 12, 1000])
def test_both_sides_of_a_link_match_separate_ridge_regressions(size):
    state = associations.fit_associations(TRIPLES, SIZE, size)
    pairs = list(map(tuple, state["pairs"].tolist()))
    counts = {(a, d): sum(x[1:] == (d, a) for x in EDGES) for _, d, a in EDGES}
    assert sorted(counts[x] for x in pairs) == sorted(counts.values())[-size:]

    expected = np.zeros((SIZE, 4, SIZE))
    for (answer, direction), column in zip(
        pairs, estimate_by_ridge_regression(pairs).T, strict=True
    ):
        expected[:, direction, answer] = 4 * column
    queries = np.array([(e, d) for e in range(SIZE) for d in range(4)], np.int32)
    statistics = associations.build_association_statistics(state, TRIPLES, SIZE)
    own, reverse = jax.jit(lambda x: x.compute_evidence(queries))(statistics)["estimates"].columns
    np.testing.assert_allclose(own, expected.reshape(-1, SIZE), atol=5e-3)
    np.testing.assert_allclose(reverse, expected.T[:, [1, 0, 3, 2]].reshape(-1, SIZE), atol=5e-3)


@pytest.mark.parametrize(
    ("entity_count", "triple_count", "expected"),
    [
        (400, 5000, 0),
        (2000, 5000, 0),
        (2000, 20_000, 2048),
        (2**16, 2**19, 1024),
        (2**19, 2**22, 0),
    ],
)
def test_only_a_large_dense_graph_has_associations_by_default(entity_count, triple_count, expected):
    triples = np.zeros((triple_count, 3), np.int32)
    graph = cj.Graph(("",) * entity_count, ("",), triples, triples[:100])
    assert resolve_config(cj.Config(), graph).num_associations == expected
    assert resolve_config(cj.Config(concept_prior=False), graph).num_associations == 0
    assert resolve_config(cj.Config(prior_parts=("counts",)), graph).num_associations == 0


@pytest.mark.parametrize("count", [-1, 2.5, 10**9])
def test_an_invalid_association_count_raises(graph, count):
    scores = cj.wrap_score_function(
        lambda entities, *_: np.zeros((len(entities), graph.num_entities)), graph.num_entities
    )
    with pytest.raises(cj.InputError, match="num_associations"):
        cj.PriorReranker(parts=("counts",), num_associations=count).fit(scores, graph)


def test_a_run_with_associations_is_explained_saved_and_extended(graph, quick, tmp_path):
    config = quick.replace(concept_prior=True, prior_parts=("counts",), num_associations=4000)
    model = cj.fit(graph, config, out=tmp_path)
    links = model.predict("heart_drug_1", "treats", top_k=3)
    loaded = cj.Model.load(tmp_path)
    assert loaded.predict("heart_drug_1", "treats", top_k=3) == links
    for link, explanation in zip(links, loaded.explain(links), strict=True):
        assert sum(explanation.parts.values()) == pytest.approx(link.score, abs=1e-3)
    assert loaded.explain(links)[0].parts["associations"] > 0

    extended = loaded.add(
        [("new_drug", "treats", links[0].object), ("new_drug", "new", "eye_gene_1")]
    )
    estimates = np.asarray(extended.first_stage_scores.tables.associations.estimates)
    assert estimates.shape[1] == graph.num_entities + 1
    assert estimates[:, -1].any()
