import copy
import dataclasses

import numpy as np
import pytest
from scipy.special import logsumexp

import conformae_jax as cj
from conformae_jax.calibration.maps import Calibration
from conformae_jax.calibration.sampling import corrupt_triples
from conformae_jax.data.edges import build_edges
from conformae_jax.data.triples import is_in
from conformae_jax.evaluation.classification import compute_reliability
from conformae_jax.inference.calibrating import fit_calibration
from conformae_jax.inference.candidates import CandidateLister
from conformae_jax.inference.discovery import search
from conformae_jax.inference.links import Link


def replace_graph(model, **changes):
    return model.replace(graph=dataclasses.replace(model.graph, **changes))


def compare_with_facts(links, facts):
    probabilities = np.array([link.probability for link in links])
    return compute_reliability(probabilities, np.array([link[:3] in facts for link in links]))


def predict_both_sides(model, facts, **options):
    queries = {query for s, r, o in facts for query in ((s, r, None), (None, r, o))}
    return model.predict(queries=sorted(queries, key=str), top_k=1, **options)


@pytest.fixture(scope="module")
def false_triples(graph):
    return corrupt_triples(np.random.default_rng(1), graph.test, graph, uniform_fraction=0)[0]


def test_a_link_has_four_fields_and_keeps_its_probability():
    link = Link("a", "r", "b", 2.0, probability=0.25)
    assert tuple(link) == ("a", "r", "b", 2.0)
    assert link._replace(score=1).probability == copy.deepcopy(link).probability == 0.25
    assert Link(*link).probability is None


def test_normalizers_equal_those_of_brute_force(quick_model):
    graph = quick_model.graph
    edges = build_edges(graph.valid[::60])
    lists = CandidateLister(quick_model).list_candidates(edges)
    for hidden, scored in (
        (graph.train, lists.normalize_over_untrained()),
        (graph.facts, lists.normalize_over_unknown()),
    ):
        hidden = build_edges(hidden)
        for edge, scores, total in zip(
            edges, quick_model.scores(edges[:, :2]), scored.log_totals, strict=True
        ):
            excluded = {edge[0], *hidden[(hidden[:, :2] == edge[:2]).all(axis=1), 2]} - {edge[2]}
            expected = logsumexp(np.delete(scores, list(excluded)))
            assert total == pytest.approx(expected, abs=0.02)


def test_held_out_answers_are_calibrated_when_they_are_shown(demo_model, labelled):
    graph = demo_model.graph
    held_out = set(labelled(graph, np.concatenate([graph.valid, graph.test])))
    links = predict_both_sides(demo_model, labelled(graph, graph.test), hide="train")
    assert compare_with_facts(links, held_out).expected_error < 0.07
    bins = compare_with_facts(demo_model.discover(top_k=500, hide="train"), held_out)
    assert bins.probabilities @ bins.counts == pytest.approx(
        bins.frequencies @ bins.counts, rel=0.2
    )


@pytest.fixture(scope="module")
def fine_tuned(graph, quick):
    """A model that has trained on its held-out splits, and the facts that it was never given."""
    rng = np.random.default_rng(0)
    held_out = rng.permutation(np.concatenate([graph.valid, graph.test]))
    valid, test, missing = np.array_split(held_out, 3)
    model = cj.fit(
        dataclasses.replace(graph, valid=valid, test=test), quick.replace(train_on_all=True)
    )
    assert model.trained_splits == ("valid", "test")
    return model, missing


def test_probabilities_stay_calibrated_after_fine_tuning(fine_tuned, graph, labelled):
    (model, missing), rng = fine_tuned, np.random.default_rng(0)
    withheld, (false_triples, _) = labelled(graph, missing), corrupt_triples(rng, missing, graph, 0)
    # Fine-tuning still changes so short a run much, and 650 queries alone give an error of 0.04.
    bins = compare_with_facts(predict_both_sides(model, withheld), set(withheld))
    assert bins.expected_error < 0.15
    probabilities = model.estimate_probabilities(withheld + labelled(graph, false_triples))
    labels = np.arange(len(probabilities)) < len(withheld)
    assert compute_reliability(probabilities, labels).expected_error < 0.1


def test_discover_stays_calibrated_after_fine_tuning(fine_tuned, graph, labelled):
    links, withheld = fine_tuned[0].discover(top_k=500), labelled(graph, fine_tuned[1])
    expected_count = sum(link[:3] in withheld for link in links)
    assert sum(link.probability for link in links) == pytest.approx(expected_count, rel=0.2)


def test_a_probability_follows_the_score_and_not_the_candidates(demo_model):
    links = demo_model.predict("heart_drug_1", "treats", top_k=15)
    for listed in (links, demo_model.discover("treats", top_k=30)):
        probabilities = [link.probability for link in listed]
        assert probabilities == sorted(probabilities, reverse=True)
        assert 0 < probabilities[-1] < probabilities[0] < 1
    (only,) = demo_model.predict("heart_drug_1", "treats", candidates=[links[9].object])
    assert only.probability == pytest.approx(links[9].probability, rel=1e-3)


def test_trained_facts_are_certain_and_do_not_dilute_the_other_answers(quick_model, labelled):
    shown, unknown = (
        quick_model.predict("heart_drug_1", "treats", top_k=15, hide=x) for x in ("none", "train")
    )
    train = set(labelled(quick_model.graph, quick_model.graph.train))
    assert {x.probability for x in shown if x[:3] in train} == {1}
    others = [x.probability for x in shown if x[:3] not in train]
    np.testing.assert_allclose(others, [x.probability for x in unknown[: len(others)]], rtol=1e-3)


def test_known_negatives_are_learned_and_hidden_and_never_held_out(quick_model, labelled, caplog):
    graph = quick_model.graph
    # The best unknown links are hard negatives, which corruptions would let pass.
    hard = quick_model.encode(quick_model.discover(top_k=600))
    model = replace_graph(quick_model, negatives=hard[::2])
    model = model.replace(calibration=fit_calibration(model))
    negatives = labelled(graph, hard)
    before, after = (x.estimate_probabilities(negatives[1::2]) for x in (quick_model, model))
    assert after.mean() < 0.6 < 0.8 < before.mean()

    expected = model.evaluate(negatives=negatives[1::2])["classification"]
    assert model.evaluate(negatives=negatives)["classification"] == expected
    assert "300 of the 600 negatives were given to train" in caplog.text
    with pytest.raises(cj.InputError, match="Keep some negatives out of training"):
        model.evaluate(negatives=negatives[::2])
    assert not model.estimate_probabilities(negatives[::2]).any()
    assert model.estimate_probabilities([("gut_tissue_1", "treats", "eye_assay_1")]) < 0.3
    links = model.discover(top_k=20) + model.predict(*negatives[0][:2])
    assert not is_in(model.encode(links), hard[::2]).any()


def test_classification_after_fine_tuning_uses_the_stored_probabilities(
    quick_model, false_triples, labelled
):
    negatives = labelled(quick_model.graph, false_triples)
    expected = quick_model.evaluate(negatives=negatives)["classification"]
    ranks = quick_model.rank_split("test")
    model = quick_model.replace(trained_splits=("valid", "test"), test_ranks=ranks)
    stored = model.evaluate(negatives=negatives)["classification"]
    assert "accuracy" in expected and "accuracy" not in stored
    assert stored["num_positives"] == expected["num_positives"]
    assert stored["auroc"] == pytest.approx(expected["auroc"], abs=0.02)
    assert expected["auroc"] > expected["degree_baseline"]["auroc"] + 0.2
    with pytest.raises(cj.InputError, match="`train_on_all=False`"):
        model.evaluate(within_range=True)


@pytest.mark.parametrize("within_range", [False, True])
def test_ranks_among_candidates_equal_those_of_brute_force(quick_model, labelled, within_range):
    graph = quick_model.graph
    triples = graph.test[graph.test[:, 1] == graph.relations.index("treats")]
    is_disease = np.array(["disease" in x for x in graph.entities])
    is_listed = is_disease | np.array(["gene" in x for x in graph.entities])
    ranks = []
    for subject, relation, object_ in triples.tolist():
        scores = np.asarray(quick_model.scores(np.array([[subject, 2 * relation]])))[0]
        is_rival = (is_disease if within_range else is_listed).copy()
        is_rival[graph.facts[(graph.facts[:, :2] == (subject, relation)).all(axis=1), 2]] = False
        ranks.append(1 + (scores[is_rival] > scores[object_]).sum())
    candidates = np.array(graph.entities)[is_listed]
    metrics = quick_model.evaluate(
        labelled(graph, triples), by="side", candidates=candidates, within_range=within_range
    )["test"]
    assert list(metrics["by_side"]) == ["object"]
    assert metrics["mean_rank"] == pytest.approx(np.mean(ranks))


def test_the_calibration_survives_serialization(quick_model):
    arrays = quick_model.calibration.to_arrays()
    np.testing.assert_equal(Calibration.from_arrays(arrays).to_arrays(), arrays)
    assert Calibration.from_arrays({}) is None


def test_too_few_validation_triples_give_no_probabilities(quick_model, caplog):
    model = replace_graph(quick_model, valid=quick_model.graph.valid[:5])
    assert fit_calibration(model) is None
    assert "needs 20 validation triples, and has 5" in caplog.text
    model = quick_model.replace(calibration=None)
    links = model.predict("gut_drug_1", "treats", top_k=1) + model.discover("treats", top_k=1)
    assert [link.probability for link in links] == [None, None]
    assert np.isnan(model.estimate_probabilities(links)).all()


@pytest.mark.parametrize("limit", [1, 2])
def test_max_per_entity_equals_a_greedy_pass_over_all_links(quick_model, limit, monkeypatch):
    expected, entities = [], []
    for link in quick_model.discover("treats", top_k=1500):
        if max(entities.count(link.subject), entities.count(link.object)) < limit:
            expected.append(link[:3])
            entities += {link.subject, link.object}
    monkeypatch.setattr(search, "_PAGE_SIZE", 50)
    links = quick_model.discover("treats", top_k=45, max_per_entity=limit)
    assert [link[:3] for link in links] == expected[:45]
    with pytest.raises(cj.InputError, match="`max_per_entity=0`"):
        quick_model.discover(max_per_entity=0)
