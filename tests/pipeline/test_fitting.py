import dataclasses
import json

import numpy as np
import optax
import pytest

import conformae_jax as cj
from conformae_jax.pipeline import loop

UNSPLIT = cj.SplitOptions(valid_fraction=0, test_fraction=0)


def test_the_default_run_beats_its_embeddings_and_finds_the_planted_types(demo_model):
    prior = demo_model.metrics["prior"]
    assert prior["kept"]
    assert (
        demo_model.metrics["valid"]["mrr"] == prior["valid_mrr_with"] > prior["valid_mrr_without"]
    )
    assert demo_model.concept_scores()["role"]["nmi"] > 0.9
    rounds = [record for record in demo_model.history if "moved" in record]
    assert rounds
    assert all(x["concepts_in_use"] == demo_model.config.num_concepts for x in rounds)


def test_the_best_validated_epoch_is_kept(graph, quick):
    model = cj.fit(graph, quick.replace(epochs=40, patience=1))
    validated = {x["epoch"]: x["valid_mrr"] for x in model.history if "valid_mrr" in x}
    assert len(model.history) == model.metrics["best_epoch"] + 2 < 40
    assert model.metrics["valid"]["mrr"] == max(validated.values())
    shorter = cj.fit(graph, quick.replace(epochs=model.metrics["best_epoch"]))
    np.testing.assert_array_equal(model.embeddings, shorter.embeddings)
    np.testing.assert_array_equal(model.roles, shorter.roles)


def test_known_types_are_no_input(graph, quick, quick_model):
    blind = cj.fit(dataclasses.replace(graph, types=None), quick)
    np.testing.assert_array_equal(blind.roles, quick_model.roles)
    np.testing.assert_array_equal(blind.communities, quick_model.communities)


@pytest.mark.parametrize("rate", [1e6, 1e30])
def test_divergence_fails_and_leaves_the_directory_free(graph, quick, tmp_path, rate):
    with pytest.raises(cj.DivergenceError, match="`learning_rate"):
        cj.fit(graph, quick.replace(learning_rate=rate), out=tmp_path)
    assert not (tmp_path / "model.safetensors").exists()
    cj.fit(graph, quick.replace(epochs=1), out=tmp_path)
    model = cj.Model.load(tmp_path)
    assert (len(model.history), model.config.learning_rate) == (1, 0.1)


def test_a_sparsified_run_still_hides_every_fact(graph, quick):
    model = cj.fit(graph, quick.replace(method="baseline", train_fraction=0.1, epochs=1))
    assert len(model.graph.train) == round(0.1 * len(graph.train))
    subject, relation, object_ = model.graph.withheld[0]
    links = model.predict(model.entities[subject], model.relations[relation], top_k=500)
    assert model.entities[object_] not in [link.object for link in links]
    assert "seen" in model.metrics["test"]


def test_a_graph_smaller_than_a_batch_with_one_relation():
    graph = cj.load_graph([("a", "r", "b"), ("b", "r", "c")], split=UNSPLIT)
    model = cj.fit(graph, cj.Config(epochs=3, progress=False))
    assert {link.object for link in model.predict("a", "r")} == {"c"}
    assert {link[:3] for link in model.discover()} == {
        (s, "r", o) for s, o in ("ac", "ba", "ca", "cb")
    }


@pytest.mark.parametrize("first", ["paths", "embeddings"])
@pytest.mark.slow
def test_conforma_keeps_the_clusters_that_it_starts_from(graph, quick, first):
    model = cj.fit(
        graph,
        quick.replace(
            method="conforma", first_concepts=first, clusterer="kmeans", regularization=0.01
        ),
    )
    assert not any("moved" in record for record in model.history)
    assert model.concept_scores()["role"]["ami"] > 0.3


@dataclasses.dataclass(frozen=True)
class Shifted(cj.Scorer):
    rank: int

    def query(self, shared, entities, relations, inverse):
        return entities * relations + relations


@pytest.mark.slow
def test_a_users_own_components_get_everything(graph, quick, tmp_path, conformae):
    model = cj.fit(
        graph,
        quick.replace(regularization=0.01, averaging=False),
        out=tmp_path,
        scorer=Shifted(16),
        optimizer=optax.adam(0.03),
        cluster=lambda key, rows, count: np.arange(len(rows)) % 2,
        e_step=lambda scorer, params, triples, concepts: 1 - concepts,
    )
    assert model.metrics["test"]["mrr"] > 0.2
    assert {x["moved"] for x in model.history if "moved" in x} == {1}
    with pytest.raises(cj.InputError, match=r"scorer=Shifted\(rank=16\)"):
        cj.Model.load(tmp_path)
    flags = (tmp_path / "flags.txt").read_text().splitlines()
    assert {"--scorer=custom:Shifted", "--optimizer=custom:GradientTransformationExtraArgs"} < {
        *flags
    }
    flagfile = f"--flagfile={tmp_path / 'flags.txt'}"
    assert "Python object" in conformae("train", flagfile, "--data=demo", "--out=x", fails=True)
    query = ("heart_drug_1", "treats")
    assert cj.Model.load(tmp_path, scorer=Shifted(16)).predict(*query) == model.predict(*query)


@pytest.mark.slow
def test_tucker_is_saved_with_its_statistics(graph, quick, tmp_path):
    model = cj.fit(graph, quick.replace(scorer="tucker", epochs=2), out=tmp_path)
    assert cj.Model.load(tmp_path).evaluate()["test"]["mrr"] == model.metrics["test"]["mrr"]


@pytest.mark.slow
def test_a_search_keeps_given_settings_and_loses_nothing(graph, quick, tmp_path, monkeypatch):
    from conformae_jax.pipeline import search

    monkeypatch.setattr(search, "_MAX_TRIALS", 3)
    config = quick.replace(learning_rate=0.1, relation_loss=0)
    plain = cj.fit(graph, config)
    searched = cj.fit(graph, config.replace(search_seconds=600), out=tmp_path)
    assert searched.metrics["valid"]["mrr"] >= plain.metrics["valid"]["mrr"]
    settings = json.loads((tmp_path / "run.json").read_text())["searched"]
    assert settings == {"regularization": searched.config.regularization}
    assert (searched.config.rank, searched.config.learning_rate) == (8, 0.1)
    assert (
        f"--regularization={searched.config.regularization}" in (tmp_path / "flags.txt").read_text()
    )


@pytest.mark.slow
def test_the_paper_preset_learns_umls(real_data):
    config = cj.Config(preset="paper", epochs=30, progress=False)
    assert cj.fit(cj.load_graph("umls"), config).metrics["test"]["mrr"] > 0.93


@pytest.mark.slow
def test_every_wn18rr_test_triple_is_ranked(real_data):
    config = cj.Config(method="baseline", rank=16, epochs=2, progress=False)
    test = cj.fit(cj.load_graph("wn18rr"), config).metrics["test"]
    assert (test["num_triples"], test["seen"]["num_triples"]) == (3134, 3134 - 210)
    assert test["seen"]["mrr"] > test["mrr"] > 0.1


def test_the_callback_gets_each_history_row_and_cannot_change_it(graph, quick, quick_model):
    rows = []

    def record_row(row):
        rows.append(dict(row))
        row.clear()

    model = cj.fit(graph, quick, callback=record_row)
    assert rows == model.history
    assert [row["loss"] for row in rows] == [row["loss"] for row in quick_model.history]


def test_a_custom_loss_and_regularizer_are_used_and_named_in_the_flags(graph, quick, tmp_path):
    def constant_loss(scores, targets, log_weights):
        return 3 + 0 * scores[:, 0]

    def constant_penalty(squared_factors):
        return 2 + 0 * squared_factors[0][:, 0]

    config = quick.replace(method="baseline", epochs=1, regularization=0.5)
    model = cj.fit(graph, config, out=tmp_path, loss=constant_loss, regularizer=constant_penalty)
    assert model.history[0]["loss"] == pytest.approx(3 + 0.5 * 2)
    flags = (tmp_path / "flags.txt").read_text()
    assert "--loss=custom:" in flags and "--regularizer=custom:" in flags


@pytest.mark.parametrize(("best_mrr", "expected"), [(0.2, True), (0.0002, False)])
def test_a_run_at_chance_level_does_not_stop_early(best_mrr, expected):
    history = [{"epoch": epoch, "valid_mrr": best_mrr / epoch} for epoch in range(1, 6)]
    assert loop._should_stop_early(history, patience=3) == expected
