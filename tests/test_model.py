import dataclasses
import itertools

import numpy as np
import pytest
from scipy.special import log_softmax

import conformae_jax as cj
from conformae_jax.calibration.counts import estimate_missing_answers
from conformae_jax.data.triples import is_in


def labelled(model, triples):
    return [(model.entities[s], model.relations[r], model.entities[o]) for s, r, o in triples]


def with_each_answer(model, triple, side):
    s, r, o = triple
    return [(s, r, x) if side == "object" else (x, r, o) for x in model.entities]


@pytest.fixture(params=["demo_model", "quick_model"])
def model(request):
    """With the prior, and without."""
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize("side", ["object", "subject"])
def test_score_evaluate_and_predict_agree_with_brute_force(model, side):
    facts, triples = set(labelled(model, model.graph.facts)), model.graph.test[::40]
    ranks = model.ranks(triples)[:, int(side == "subject")]
    for triple, rank in zip(labelled(model, triples), ranks, strict=True):
        candidates = with_each_answer(model, triple, side)
        scores = dict(zip(candidates, model.score(candidates, side), strict=True))
        rivals = sorted((x for x in candidates if x not in facts), key=lambda x: -scores[x])
        assert rank == 1 + sum(scores[x] > scores[triple] for x in rivals)
        query = dict(zip(("subject", "relation", "object"), triple, strict=True)) | {side: None}
        links = model.predict(**query, top_k=5)
        rivals = [x for x in rivals if x[0] != x[2]]
        assert [link[:3] for link in links] == rivals[:5]
        np.testing.assert_allclose(
            [x.score for x in links], [scores[x] for x in rivals[:5]], atol=1e-4
        )


def test_scores_keep_the_order_of_any_mix_of_triples(quick_model):
    triples = np.random.default_rng(0).integers([3, 2, 410], size=(200, 3))
    triples = np.concatenate([triples, quick_model.graph.test[::3]])
    triples = triples[~is_in(triples, quick_model.graph.train)]
    expected = cj.score_triples(quick_model.scorer, quick_model.params, triples)
    np.testing.assert_allclose(
        quick_model.score(labelled(quick_model, triples)), expected, atol=1e-4
    )
    assert quick_model.score([]).shape == (0,)


def test_only_allowed_candidates_come_back(model):
    for query in ({"subject": "heart_drug_1"}, {"object": "heart_disease_1"}):
        (link,) = model.predict(relation="treats", candidates=["gut_gene_1"], **query)
        assert "gut_gene_1" in link
    others = {x.name for view in list(model.views)[1:] for x in model.concepts(view)}
    concept = [x for x in model.concepts() if x.name not in others][-1]
    members = {model.entities[i] for i in np.flatnonzero(model.roles == concept.id)}
    for name in (f"role:{concept.id}", concept.name):
        links = model.predict("heart_drug_1", "treats", concept=name, top_k=99, hide="none")
        assert {link.object for link in links} == members - {"heart_drug_1"}


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ({"subject": "hart_drug_1", "relation": "treats"}, "Did you mean 'heart_drug_1'"),
        ({"subject": "heart_drug_1", "relation": "treat"}, "Did you mean 'treats'"),
        ({"relation": "treats"}, "either a subject or an object"),
        ({"subject": "heart_drug_1", "relation": "treats", "top_k": 0}, "`top_k=0`"),
        ({"subject": "heart_drug_1", "relation": "treats", "concept": "role:99"}, "role:99"),
        ({"subject": "heart_drug_1", "relation": "treats", "hide": "valid"}, "`hide=valid`"),
    ],
)
def test_a_bad_query_is_named(quick_model, query, message):
    with pytest.raises(cj.InputError, match=message):
        quick_model.predict(**query)


def test_nan_in_one_embedding_fails(quick_model):
    params = quick_model.params.replace(entities=quick_model.params.entities.at[7, 0].set(np.nan))
    broken = dataclasses.replace(quick_model, params=params, valid_ranks=None)
    for ask in (broken.evaluate, lambda: broken.predict("heart_drug_1", "treats"), broken.discover):
        with pytest.raises(cj.DivergenceError):
            ask()


def test_neighbours_have_the_highest_cosines(quick_model):
    rows = quick_model.embeddings / np.linalg.norm(quick_model.embeddings, axis=1, keepdims=True)
    nearest = np.argsort(-rows @ rows[5])[1:4]
    found = quick_model.neighbours(quick_model.entities[5], top_k=3)
    assert [label for label, _ in found] == [quick_model.entities[i] for i in nearest]
    np.testing.assert_allclose([cosine for _, cosine in found], rows[nearest] @ rows[5], atol=1e-5)


@pytest.mark.parametrize("side", ["object", "subject"])
def test_explanations_sum_to_the_score_and_cite_training_facts(model, side):
    train, triples = (
        set(labelled(model, model.graph.train)),
        labelled(model, model.graph.test[::80]),
    )
    explanations = model.explain(triples, side)
    totals = [sum(x.parts.values()) for x in explanations]
    np.testing.assert_allclose(totals, model.score(triples, side), atol=1e-3)
    assert any(x.paths for x in explanations) and any(x.precedents for x in explanations)
    for (s, r, o), explanation in zip(triples, explanations, strict=True):
        assert {*explanation.precedents, *itertools.chain(*explanation.paths)} <= train
        shared = slice(1, 3) if side == "object" else slice(0, 2)
        assert all(fact[shared] == (s, r, o)[shared] for fact in explanation.precedents)
        for path in explanation.paths:
            at = s if side == "object" else o
            for a, _, b in path:
                at = {a: b, b: a}[at]
            assert at == (o if side == "object" else s)


def test_a_predicted_link_is_explained_for_the_side_that_was_sought(model):
    queries = [("heart_drug_1", "treats", None), (None, "treats", "gut_disease_1")]
    links = model.predict(queries=queries, top_k=3)
    totals = [sum(x.parts.values()) for x in model.explain(links)]
    np.testing.assert_allclose(totals, [link.score for link in links], atol=1e-3)


def test_explain_uses_the_side_of_a_link_whose_score_was_rounded(demo_model):
    links = demo_model.predict(relation="treats", object="gut_disease_1", top_k=3)
    rounded = [link._replace(score=round(link.score)) for link in links]
    assert demo_model.explain(rounded) == demo_model.explain(links, "subject")
    assert demo_model.explain(rounded) != demo_model.explain(links, "object")
    assert [(len(link), link.side) for link in rounded] == [(4, "subject")] * 3


def test_ranks_depend_on_values_and_cross_fitted_ranks_on_the_split_name(demo_model):
    valid = demo_model.graph.valid
    np.testing.assert_array_equal(demo_model.ranks(valid), demo_model.ranks(valid.copy()))
    expected = demo_model.metrics["prior"]["valid_mrr_with"]
    assert cj.rank_metrics(demo_model.rank_split("valid"))["mrr"] == expected
    assert demo_model.evaluate(labelled(demo_model, valid))["test"]["mrr"] == expected


@pytest.mark.parametrize("side", ["object", "subject"])
def test_training_facts_outscore_every_unknown_candidate(model, side):
    train = set(labelled(model, model.graph.train))
    for triple in labelled(model, model.graph.train[::400]):
        candidates = with_each_answer(model, triple, side)
        scores, is_fact = model.score(candidates, side), np.array([x in train for x in candidates])
        assert scores[is_fact].min() > scores[~is_fact].max()


def test_trained_triples_are_reported_apart_from_held_out_ones(quick_model, caplog):
    graph = quick_model.graph
    triples = labelled(quick_model, np.concatenate([graph.train[:3], graph.test[:9]]))
    metrics = quick_model.evaluate(triples)
    assert "fitted on 3 of these 12" in caplog.text
    assert metrics["test"] == quick_model.evaluate(triples[3:])["test"]
    assert metrics["trained"]["num_triples"] == 3


def test_stored_ranks_are_dropped_when_the_scores_change(demo_model):
    np.testing.assert_array_equal(demo_model.test_ranks, demo_model.ranks(demo_model.graph.test))
    assert demo_model.replace(metrics={}).test_ranks is demo_model.test_ranks
    plain = demo_model.replace(prior=None)
    assert not {"valid", "test"} & plain.metrics.keys()
    assert plain.evaluate()["valid"]["mrr"] == demo_model.metrics["prior"]["valid_mrr_without"]
    assert (plain.rank_split("test") != demo_model.test_ranks).any()


def brute_force_totals(model, relation):
    graph, size = model.graph, len(model.entities)
    unknown = ~np.eye(size, dtype=bool)
    unknown[tuple(graph.facts[graph.facts[:, 1] == relation, ::2].T)] = False
    total = 0
    for inverse in (0, 1):
        queries = np.stack([np.arange(size), np.full(size, 2 * relation + inverse)], axis=1)
        scores = np.where(unknown.T if inverse else unknown, model.scores(queries), -np.inf)
        entities = graph.train[graph.train[:, 1] == relation, 2 * inverse]
        lacking = estimate_missing_answers(np.bincount(entities, minlength=size), model.roles)
        exponent, offsets = model.calibration.link_weights
        side = log_softmax(scores, axis=1) + exponent * np.log(lacking)[:, None] + offsets[relation]
        total = total + (side.T if inverse else side)
    return total


@pytest.mark.parametrize(("relation", "top_k"), [("treats", 7), ("treats", 3000), (None, 50)])
def test_discover_gives_the_answer_of_brute_force(quick_model, relation, top_k):
    relations = [relation] if relation else quick_model.relations
    totals = {r: brute_force_totals(quick_model, quick_model.relations.index(r)) for r in relations}
    links = quick_model.discover(relation, top_k=top_k)
    best = np.sort(np.ravel(list(totals.values())))[::-1][:top_k]
    np.testing.assert_allclose([link.score for link in links], best / 2, atol=1e-4)
    own = [
        totals[x.relation][s, o]
        for x, (s, _, o) in zip(links, quick_model.encode(links), strict=True)
    ]
    np.testing.assert_allclose(own, best, atol=2e-4)
    assert len(set(links)) == top_k


def test_a_role_that_never_has_a_common_relation_is_not_expected_to_miss_it():
    rates = estimate_missing_answers(np.repeat([1, 0], [900, 40]), np.repeat([0, 1], [900, 40]))
    assert rates[-1] < 0.05


def test_discover_finds_mostly_held_out_links(demo_model):
    graph = demo_model.graph
    held_out = set(labelled(demo_model, np.concatenate([graph.valid, graph.test])))
    links = demo_model.discover(top_k=100, hide="train")
    assert sum(link[:3] in held_out for link in links) > 50
    assert len({link.object for link in links}) > 30


def test_entities_that_lack_a_usual_answer_are_expected_to_miss_it():
    # In role 0, nine of ten have their one answer; in role 1 nobody has any.
    rates = estimate_missing_answers(np.repeat([1, 0], [9, 11]), np.repeat([0, 1], 10))
    assert rates[9] > 10 * rates[10] > 10 * rates[0]


def test_adding_places_a_new_entity_and_changes_no_old_row(model, tmp_path):
    facts = [x for x in labelled(model, model.graph.facts) if x[0] == "heart_drug_1"]
    new = [("new drug", r, o) for _, r, o in facts[::2]] + [("new drug", "rivals", "heart_drug_2")]
    model.add(new).save(tmp_path)
    added = cj.Model.load(tmp_path)
    assert added.entities == (*model.entities, "new drug")
    np.testing.assert_array_equal(added.embeddings[:-1], model.embeddings)
    np.testing.assert_array_equal(added.params.relations[:-2], model.params.relations[:-1])
    for view, labels in added.views.items():
        np.testing.assert_array_equal(labels[:-1], model.views[view])
        assert labels[-1] >= 0
    concept = added.concept_views.find_concepts("taxonomy", len(model.entities))[0]
    assert set(added.taxonomy.get_members(concept)[:-1]) == set(model.graph.types["drug"])
    assert added.roles[-1] == model.roles[model.entities.index("heart_drug_1")]
    unseen = [("new drug", r, o) for _, r, o in facts[1::2]]
    assert added.evaluate(unseen, by="side")["test"]["by_side"]["object"]["hits@50"] > 0.7
    assert not {link[:3] for link in added.predict("new drug", "treats", top_k=16)} & set(new)
    assert 0 < added.predict("new drug", "rivals", top_k=1)[0].probability < 1
    assert ("valid" in added.evaluate()) == (model.prior is None)


def test_a_query_for_a_missing_mirror_is_not_warned_of(caplog):
    from conformae_jax.inference.prediction import _warn_on_reversed_queries

    pairs = np.array([(a, b) for a in range(5) for b in range(5) if a != b] + [(0, 5)])
    graph = cj.Graph(tuple("abcdef"), ("friend",), np.insert(pairs, 1, 0, axis=1))
    _warn_on_reversed_queries(graph, np.array([[5, 0]]))
    assert not caplog.text
