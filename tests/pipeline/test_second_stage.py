"""Whole runs with attributes, the graph network, the listwise stage and an added graph."""

import dataclasses

import jax
import numpy as np
import pytest

import conformae_jax as cj
from conformae_jax.concepts.prior import stages
from conformae_jax.concepts.prior.transfer import find_detached_entities
from conformae_jax.concepts.roles import assign_roles_by_text
from conformae_jax.inference import addition
from conformae_jax.reranking.network import subgraphs, training

# One worker builds the model and compiles its programs, so the checks share a few tests.
COUNT = 150


def generate_graph(seed, prefix):
    """A text names the entity's `partner`; `ancestor` is two steps of `parent`."""
    rng, labels = np.random.default_rng(seed), [f"{prefix}{i}" for i in range(COUNT)]
    partners, parents = rng.permutation(labels), rng.permutation(COUNT)
    triples = [(x, "partner", y) for x, y in zip(labels, partners, strict=True)]
    for relation, ids in (("parent", parents), ("ancestor", parents[parents])):
        triples += [(x, relation, labels[i]) for x, i in zip(labels, ids, strict=True)]
    texts = {x: f"works with {y}" for x, y in zip(labels, partners, strict=True)}
    return [tuple(map(str, row)) for row in triples if row[0] != row[2]], texts


def test_a_run_with_every_stage(quick, labelled, monkeypatch, tmp_path, subtests):
    triples, texts = generate_graph(0, "a")
    graph = cj.load_graph(triples, text=texts, text_encoder="none")
    sizes = np.arange(COUNT, dtype=np.float32)
    graph = dataclasses.replace(graph, features={"size": sizes}, generated_splits=())
    # Compilation is most of this test's time, and grows with the depth of each walk.
    monkeypatch.setattr(training, "_SIZES", (8, 8, 1))
    monkeypatch.setattr(subgraphs, "_PATHS_PER_NODE", (1,))
    fit_listwise = stages.fit_listwise

    def favor_later_stages(seed, examples, num_relations):
        """On so few triples no stage gains significantly, and each must be kept to be tested."""
        state, ranks = fit_listwise(seed, examples, num_relations)
        cross_fitted_ranks.append(ranks)
        return state, ranks / 2 ** len(cross_fitted_ranks)

    cross_fitted_ranks = []
    monkeypatch.setattr(stages, "fit_listwise", favor_later_stages)
    config = quick.replace(
        epochs=2, concept_prior=True, network_queries=500, prior_parts=("neighbours",)
    )
    cj.fit(graph, config, out=tmp_path / "run")
    model = cj.Model.load(tmp_path / "run")
    test, ranks = labelled(graph, graph.test), model.rank_split("test")

    with subtests.test("texts give the answers that the triples cannot"):
        assert model.metrics["test"]["by_relation"]["partner"]["mrr"] > 0.9
    with subtests.test("the saved run has every stage, and gives the same ranks"):
        assert all(x["kept"] for x in model.metrics["prior"]["stages"].values())
        assert np.mean(1 / ranks) == pytest.approx(model.metrics["test"]["mrr"])
        assert np.mean(1 / cross_fitted_ranks[1]) > 0.5
    with subtests.test("predict has the order of evaluate, without the test filter"):
        queries = [(subject, relation, None) for subject, relation, _ in test]
        links = model.predict(queries=queries, top_k=10, hide="train")
        for triple, rank in zip(test, ranks[:, 0], strict=True):
            answers = [link.object for link in links if link[:2] == triple[:2]]
            assert rank > 10 or abs(answers.index(triple[2]) + 1 - rank) <= 1
    with subtests.test("the explanation sums to the score"):
        for link, explanation in zip(links[:20], model.explain(links[:20]), strict=True):
            assert {"attributes", "second_stage"} <= explanation.parts.keys()
            assert sum(explanation.parts.values()) == pytest.approx(link.score, abs=2e-3)
    with subtests.test("an entity with only text gets predictions"):
        added = model.add([("a1", "likes", "a2")], text={"new": "works with a7"})
        query = np.array([[COUNT, 2 * added.relations.index("likes")]], np.int32)
        assert jax.eval_shape(lambda x: x(query), added.scores).shape == (1, COUNT + 1)
        added = added.replace(prior=added.prior._replace(listwise=None))
        assert added.predict("new", "partner", top_k=1)[0].object == "a7"
    with subtests.test("a text can be given by its entity's name"):
        named = model.add(
            [("new", "likes", "a2")], names={"new": "Ann"}, text={"Ann": "a", "new": "b"}
        )
        assert (named.entities[COUNT:], named.graph.texts[COUNT:]) == (("new",), ("a\nb",))
    with subtests.test("its embedding is fitted when its facts follow"):
        later = added.add([("new", "parent", "a3")])
        assert added.communities[0, -1] < 0 <= later.communities[0, -1]
        assert np.abs(later.embeddings[-1]).max() > 10 * np.abs(added.embeddings[-1]).max()
        np.testing.assert_array_equal(later.embeddings[:COUNT], model.embeddings)


def test_a_graph_that_shares_no_entity_is_answered_by_the_parts_that_transfer(
    quick, monkeypatch, tmp_path
):
    monkeypatch.setattr(addition, "StageOptions", lambda *_: stages.StageOptions())
    graph = cj.load_graph(generate_graph(0, "a")[0])
    model = cj.fit(graph, quick.replace(epochs=1, train_on_all=False))
    model = model.replace(config=model.config.replace(concept_prior=True))
    triples = generate_graph(1, "b")[0]
    held_out = [row for row in triples if row[1] == "ancestor"][:30]
    model.add([row for row in triples if row not in held_out]).save(tmp_path / "run")
    added = cj.Model.load(tmp_path / "run")
    assert added.evaluate(held_out)["test"]["mrr"] > 0.8
    assert added.transfer.is_member.tolist() == [x.startswith("b") for x in added.entities]


def test_entities_are_detached_unless_a_path_leads_to_a_trained_one():
    facts = np.array([[0, 0, 2], [2, 0, 3], [4, 0, 5], [1, 0, 6]])
    is_member = find_detached_entities(facts, 8, was_member=np.array([False, True]))
    assert np.flatnonzero(is_member).tolist() == [1, 4, 5, 6]


def test_add_refuses_attributes_that_the_model_was_trained_without(quick_model):
    with pytest.raises(cj.InputError, match="trained without `text`"):
        quick_model.add(text={"new": "a text"})
    with pytest.raises(cj.InputError, match="nothing to add"):
        quick_model.add()


def test_an_entity_with_only_text_takes_the_role_of_similar_texts():
    vectors = np.array([[1, 0]] * 6 + [[0, 1]] * 4 + [[0.1, 1], [0, 0]], np.float16)
    roles = np.array([0] * 6 + [1] * 4 + [0, 2])
    actual = assign_roles_by_text(roles, vectors, np.array([10, 11]), np.arange(12) < 10)
    assert actual.tolist() == [*roles[:10], 1, 2]
