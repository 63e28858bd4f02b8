import dataclasses
import json

import jax
import numpy as np
import pytest

import conformae_jax as cj
from conformae_jax.pipeline import fine_tuning


@pytest.fixture(scope="module")
def generated_graph(graph):
    """The demo's splits, marked as generated, so that runs share compiled programs."""
    return dataclasses.replace(graph, generated_splits=("valid", "test"))


def compute_unlifted_mrr(model, triples):
    return cj.rank_metrics(cj.rank_triples(model.scores, model.known(), triples))["mrr"]


def test_held_out_triples_are_learned_without_compiling(
    generated_graph, quick, quick_model, caplog
):
    with jax.log_compiles():
        model = cj.fit(generated_graph, quick)
    assert "Compiling" not in caplog.text
    assert model.metrics == {**quick_model.metrics, "measured": model.metrics["measured"]}
    assert model.evaluate(by="degree").items() >= quick_model.evaluate(by="degree").items()
    test = model.graph.test
    np.testing.assert_array_equal(model.ranks(test[::-1]), quick_model.ranks(test[::-1]))
    assert compute_unlifted_mrr(model, test) > compute_unlifted_mrr(quick_model, test) + 0.02
    np.testing.assert_array_equal(model.roles, quick_model.roles)


def test_a_few_held_out_triples_are_learned_in_a_short_epoch(
    generated_graph, quick, quick_model, monkeypatch
):
    monkeypatch.setattr(fine_tuning, "_MIN_EPOCH_SIZE", 0)
    monkeypatch.setattr(fine_tuning, "_MAX_REPLAY_RATIO", 2)
    model, test = cj.fit(generated_graph, quick), generated_graph.test
    assert compute_unlifted_mrr(model, test) > compute_unlifted_mrr(quick_model, test) + 0.02
    train = generated_graph.train[:500]
    assert compute_unlifted_mrr(model, train) > compute_unlifted_mrr(quick_model, train) - 0.03


@pytest.mark.parametrize(
    ("generated_splits", "train_on_all", "expected"),
    [
        ((), None, ()),
        ((), True, ("valid", "test")),
        (("valid",), None, ("valid",)),
        (("valid", "test"), False, ()),
    ],
)
def test_a_given_split_is_trained_only_on_request(
    graph, quick, generated_splits, train_on_all, expected
):
    graph = dataclasses.replace(graph, generated_splits=generated_splits)
    model = cj.fit(graph, quick.replace(train_on_all=train_on_all, epochs=2))
    assert model.trained_splits == expected
    assert fine_tuning.select_extra_splits(model.config, graph) == expected, "a repeat differs"
    assert len(model.trained_triples) == sum(len(getattr(graph, x)) for x in ("train", *expected))


def test_a_run_that_kept_its_test_split_out_is_not_one_that_trains_on_all(graph, quick, tmp_path):
    graph, config = dataclasses.replace(graph, generated_splits=("valid",)), quick.replace(epochs=1)
    cj.fit(graph, config, out=tmp_path)
    assert "train_on_all" not in (tmp_path / "flags.txt").read_text()
    with pytest.raises(cj.InputError, match="train_on_all"):
        cj.fit(graph, config.replace(train_on_all=True), out=tmp_path)


def test_an_interrupted_extension_keeps_the_complete_model(
    generated_graph, quick, tmp_path, monkeypatch
):
    def interrupt(*_):
        raise KeyboardInterrupt

    expected = cj.fit(generated_graph, quick.replace(epochs=1), out=tmp_path)
    monkeypatch.setattr(fine_tuning._FineTuningComponents, "_sample_triples", interrupt)
    with pytest.raises(KeyboardInterrupt):
        cj.fit(generated_graph, quick.replace(epochs=2), out=tmp_path)
    np.testing.assert_array_equal(cj.Model.load(tmp_path).embeddings, expected.embeddings)


def test_interrupted_fine_tuning_resumes_exactly(
    generated_graph, quick, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(fine_tuning, "_EPOCH_RATIO", 0.5)
    expected = cj.fit(generated_graph, quick)
    sample_triples, epochs = fine_tuning._FineTuningComponents._sample_triples, []

    def interrupt_once(self, train, epoch, size):
        epochs.append(epoch)
        if epochs == [0, 0, 1, 2]:
            raise KeyboardInterrupt
        return sample_triples(self, train, epoch, size)

    monkeypatch.setattr(fine_tuning._FineTuningComponents, "_sample_triples", interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        cj.fit(generated_graph, quick, out=tmp_path)
    assert not cj.Model.load(tmp_path).trained_splits
    assert "is unfinished" in caplog.text
    cj.fit(generated_graph, quick, out=tmp_path)
    assert epochs == [0, 0, 1, 2, 2]
    resumed = cj.Model.load(tmp_path)
    np.testing.assert_array_equal(resumed.embeddings, expected.embeddings)
    assert resumed.metrics == expected.metrics


def test_the_same_call_opens_a_run_of_format_1(quick, tmp_path, monkeypatch):
    rows = [(f"g{i}", "binds", f"g{j}") for i in range(12) for j in range(12) if i != j]
    config = quick.replace(method="baseline", epochs=1, num_negatives=0)
    with monkeypatch.context() as patch:
        patch.setattr("conformae_jax.artifacts.storage.FORMAT_VERSION", 1)
        ungrouped = cj.load_graph(rows, split=cj.SplitOptions(keep_mirrors=False))
        expected = cj.fit(ungrouped, config.replace(train_on_all=False), out=tmp_path)
    status = json.loads((tmp_path / "run.json").read_text())
    del status["initial_format"]
    (tmp_path / "run.json").write_text(json.dumps(status))
    saved = (tmp_path / "model.safetensors").read_bytes()
    assert cj.fit(cj.load_graph(rows), config, out=tmp_path).metrics == expected.metrics
    with pytest.raises(cj.InputError, match=r"other data.*`keep_mirrors=False`"):
        cj.fit(cj.load_graph(rows, split=cj.SplitOptions(split_seed=1)), config, out=tmp_path)
    assert (tmp_path / "model.safetensors").read_bytes() == saved

    (tmp_path / "model.safetensors").unlink()  # As after a kill: only a checkpoint is left.
    for _ in range(2):
        resumed = cj.fit(cj.load_graph(rows), config.replace(epochs=2), out=tmp_path)
        assert resumed.history[0]["train_seconds"] == expected.history[0]["train_seconds"]
        assert not resumed.trained_splits
