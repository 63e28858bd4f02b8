import collections
import dataclasses

import jax
import numpy as np
import pytest
from scipy.spatial.distance import cdist

import conformae_jax as cj
from conformae_jax.concepts.prior import PriorScores
from conformae_jax.concepts.prior.sources import build_graph_statistics
from conformae_jax.concepts.prior.stages import StageOptions, fit_stages
from conformae_jax.config.settings import PRIOR_PARTS
from conformae_jax.data.edges import build_edges
from conformae_jax.reranking import paths

SIZE = 30
rng = np.random.default_rng(0)
TRIPLES = np.unique(rng.integers([SIZE - 1, 3, SIZE - 1], size=(45, 3), dtype=np.int32), axis=0)
EDGES = [tuple(edge) for edge in build_edges(TRIPLES).tolist()]
ROLES = rng.integers(4, size=SIZE, dtype=np.int32)
COMMUNITIES = np.int32([np.append(np.arange(SIZE - 1) % count, -1) for count in (3, 9)])
QUERIES = np.array([(e, d) for e in range(SIZE) for d in range(6)], np.int32)


def list_walks(entity):
    """Lists every walk of one to three edges that neither backtracks nor returns."""
    found, frontier = [], [((entity,), ())]
    for _ in range(3):
        frontier = [
            ((*nodes, b), (*directions, d))
            for nodes, directions in frontier
            for a, d, b in EDGES
            if a == nodes[-1] and b != entity and b not in nodes[-2:]
        ]
        found += frontier
    return found


@pytest.fixture(scope="module")
def index():
    return cj.index_triples(TRIPLES, SIZE)


@pytest.fixture(scope="module")
def scores(index):
    trainer = cj.Trainer(cj.ComplEx(2), init_scale=1.0)
    tables = build_graph_statistics(index, TRIPLES, ROLES, COMMUNITIES, PRIOR_PARTS)
    tables = tables.replace(rules=paths.mine_rules(0, index))
    scores = PriorScores(
        trainer.scorer, trainer.init(jax.random.key(0), SIZE, 3).params, tables, {}
    )
    weights = {
        name: rng.normal(size=x).astype("f") for name, x in scores.get_weight_shapes().items()
    }
    return scores.replace(weights=weights)


@pytest.fixture(scope="module")
def features(scores):
    candidates = np.tile(np.arange(SIZE), (len(QUERIES), 1))
    return jax.device_get(jax.jit(PriorScores.gather_features)(scores, QUERIES, candidates))


def test_a_score_is_its_features_times_its_weights(scores, features):
    weights = jax.jit(PriorScores.compute_weights)(scores, QUERIES)
    expected = sum(np.einsum("bnf,bf->bn", x, weights[name]) for name, x in features.items())
    np.testing.assert_allclose(jax.jit(PriorScores.__call__)(scores, QUERIES), expected, atol=1e-3)


@pytest.mark.parametrize("products_per_gather", [0, 64], ids=["gather", "product"])
def test_precedent_cosines_match_scipy(scores, monkeypatch, products_per_gather):
    monkeypatch.setattr(
        "conformae_jax.concepts.prior.scores._PRODUCTS_PER_GATHER", products_per_gather
    )
    candidates = np.tile(np.arange(SIZE), (len(QUERIES), 1))
    peers, _, own = jax.jit(lambda x: x.gather_shortlist_features(QUERIES, candidates))(scores)
    cosines = 1 - cdist(scores.params.entities, scores.params.entities, "cosine")
    np.testing.assert_allclose(own[..., 0], cosines[QUERIES[:, 0]], atol=1e-5)
    totals, counts = np.zeros((2, SIZE, 6, SIZE))
    for peer, direction, answer in EDGES:
        totals[:, direction, answer] += cosines[:, peer]
        counts[:, direction, answer] += 1
    expected = (totals / np.maximum(counts, 1)).reshape(-1, SIZE)
    np.testing.assert_allclose(peers[..., 1], expected, atol=1e-5)


@dataclasses.dataclass(frozen=True)
class Translation(cj.Scorer):
    """`score = -|s + r - o|_1`, which is not linear in the candidate's row."""

    rank: int

    def query(self, shared, entities, relations, inverse):
        return entities + jax.numpy.where(inverse, -relations, relations)

    def score_candidates(self, queries, candidates, multiply):
        return -abs(queries[:, None] - candidates).sum(axis=-1)


@pytest.mark.parametrize("parts", [(), ("neighbours",)], ids=str)
def test_a_distance_scorer_keeps_its_own_score_and_only_the_similarity_probes(scores, parts):
    scores = PriorScores(Translation(4), scores.params, scores.tables.replace(parts=parts), {})
    shapes, rng = scores.get_weight_shapes(), np.random.default_rng(0)
    scores = scores.replace(weights={x: rng.standard_normal(shapes[x], "f") for x in shapes})
    candidates = np.tile(np.arange(SIZE), (len(QUERIES), 1))
    features, weights, actual = jax.jit(
        lambda x, q: (x.gather_features(q, candidates), x.compute_weights(q), x(q))
    )(scores, QUERIES)

    entities, relations = jax.device_get((scores.params.entities[:SIZE], scores.params.relations))
    rows, signs = entities[QUERIES[:, 0]], 1 - 2 * (QUERIES[:, 1:] % 2)
    distances = cdist(rows + signs * relations[QUERIES[:, 1] // 2], entities, "cityblock")
    np.testing.assert_allclose(features["embedding/query"][..., 0], -distances, atol=1e-4)
    if parts:
        assert features["neighbours/vectors"].shape[-1] == 3
        np.testing.assert_allclose(
            features["neighbours/vectors"][..., 0], rows @ entities.T, atol=1e-4
        )
    expected = sum(np.einsum("bnf,bf->bn", x, weights[name]) for name, x in features.items())
    np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_counts_roles_and_communities_match_plain_counting(features):
    answers = collections.Counter((d, b) for _, d, b in EDGES)
    peers = collections.Counter((COMMUNITIES[0, a], d, b) for a, d, b in EDGES)
    fine = collections.Counter((COMMUNITIES[1, a], d, b) for a, d, b in EDGES)
    blocks = np.zeros((4, 6, 4))
    np.add.at(blocks, tuple(np.array([(ROLES[a], d, ROLES[b]) for a, d, b in EDGES]).T), 1)
    overall = (blocks.sum((0, 1)) + 1) / (blocks.sum() + 4)
    by_relation = (blocks.sum(0) + 10 * overall) / (blocks.sum((0, 2)) + 10)[:, None]
    by_role = (blocks + 10 * by_relation) / (blocks.sum(2, keepdims=True) + 10)
    for row, (e, d) in enumerate(QUERIES.tolist()):
        community = COMMUNITIES[0, e]
        expected = {
            ("counts/counts", 2): np.log1p([answers[d, b] for b in range(SIZE)]),
            ("counts/counts", 5): np.log1p([answers[d ^ 1, b] for b in range(SIZE)]),
            ("communities/peers", 2): np.log1p([peers[community, d, b] for b in range(SIZE)]),
            ("communities/peers", 5): np.log1p(
                [fine[COMMUNITIES[1, e], d, b] for b in range(SIZE)]
            ),
            ("communities/shared", 0): (COMMUNITIES[0] == community) & (community >= 0),
            ("roles/blocks", 1): np.log(by_role[ROLES[e], d] / by_relation[d])[ROLES],
        }
        for (source, column), values in expected.items():
            np.testing.assert_allclose(features[source][row, :, column], values, atol=1e-5)


def test_no_count_distinguishes_an_entity_absent_from_train_from_one_of_degree_one(features):
    degrees = np.bincount(TRIPLES[:, ::2].ravel(), minlength=SIZE)
    by_degree = features["counts/counts"][..., 6:8]
    assert degrees[-1] == 0
    np.testing.assert_array_equal(by_degree[:, -1], by_degree[:, np.flatnonzero(degrees == 1)[0]])


def test_paths_and_their_confidences_match_brute_force(scores, index):
    path_counts, hit_counts = collections.Counter(), collections.Counter()
    for e, d in {edge[:2] for edge in EDGES}:
        for nodes, directions in list_walks(e):
            if directions != (d,):
                path_counts[d, directions] += 1
                hit_counts[d, directions] += (e, d, nodes[-1]) in EDGES
    confidence = {rule: n / (path_counts[rule] + 10) for rule, n in hit_counts.items() if n > 1}
    assert confidence

    found = jax.jit(paths.follow_paths)(index, QUERIES)
    confidences = np.asarray(scores.tables.rules.confidence(found.rules))
    for (e, d), ends, values in zip(
        QUERIES.tolist(), np.asarray(found.ends), confidences, strict=True
    ):
        expected = sorted(
            (nodes[-1], confidence.get((d, steps), 0)) for nodes, steps in list_walks(e)
        )
        actual = sorted(zip(ends[ends < SIZE], values[ends < SIZE], strict=True))
        np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_a_hub_does_not_exhaust_the_path_budget():
    spokes = [(1, 0, leaf) for leaf in range(4, 3000)]
    index = cj.index_triples(np.array([(0, 0, 1), (0, 0, 2), (2, 0, 3), *spokes]), 3000)
    ends = np.asarray(jax.jit(paths.follow_paths)(index, np.array([[0, 0]])).ends)
    assert 3 in ends
    assert 400 < len(np.unique(ends)) <= sum(paths.BUDGETS)


def test_the_fit_ignores_the_test_split_and_ranks_each_fold_separately(demo_model):
    scores, graph = demo_model.scores, demo_model.graph
    no_test = dataclasses.replace(graph, test=graph.test[:0])
    prior, ranks, _ = fit_stages(scores, None, no_test, demo_model.known(), StageOptions())
    jax.tree.map(np.testing.assert_array_equal, prior.weights, demo_model.prior.weights)
    np.testing.assert_array_equal(ranks, demo_model.valid_ranks)
    fitted_on = cj.rank_triples(scores, demo_model.known(), graph.valid)
    assert np.mean(1 / fitted_on) > np.mean(1 / ranks)


def test_a_prior_that_does_not_help_is_dropped(demo_model, monkeypatch):
    from conformae_jax.pipeline import priors

    model = dataclasses.replace(demo_model, prior=None, valid_ranks=None)
    plain = model.ranks(model.graph.valid)
    noisy_ranks = plain.copy()
    noisy_ranks[np.argmax(plain[:, 0]), 0], noisy_ranks[np.argmin(plain[:, 0]), 0] = 1, 2
    assert np.mean(1 / noisy_ranks) > np.mean(1 / plain)
    monkeypatch.setattr(priors, "fit_stages", lambda *_: (demo_model.prior, noisy_ranks, {}))
    model = priors.try_prior(model, demo_model.prior.rules)
    assert not model.metrics["prior"]["kept"]
    assert model.prior is None
