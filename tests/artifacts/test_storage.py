import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy

import conformae_jax as cj
from conformae_jax import hosts, sharding
from conformae_jax.artifacts import shards, storage, tensors

FORMAT_1 = Path(__file__).parent / "format_1"
FORMAT_3 = Path(__file__).parent / "format_3"


def test_a_saved_and_moved_model_is_the_same(demo_model, tmp_path):
    demo_model.save(tmp_path / "first")
    moved = cj.Model.load((tmp_path / "first").rename(tmp_path / "second"))
    query = {"relation": "treats", "object": "heart_disease_1"}
    assert moved.predict(**query) == demo_model.predict(**query)
    assert moved.config == demo_model.config
    assert moved.history == demo_model.history
    assert moved.evaluate(by=("relation", "frequency", "side")).items() <= moved.metrics.items()
    assert moved.concept_scores() == demo_model.concept_scores()
    with pytest.raises(cj.InputError, match="nothing is overwritten"):
        demo_model.save(tmp_path / "second")


def test_a_run_of_format_1_opens_whole():
    """`expected.json` holds what the release that wrote the run answered."""
    model = cj.Model.load(FORMAT_1)
    expected = json.loads((FORMAT_1 / "expected.json").read_text())
    assert model.prior is not None
    assert {view: x.tolist() for view, x in model.views.items()} == expected["views"]
    for side, scores in expected["scores"].items():
        np.testing.assert_allclose(model.score(expected["triples"], side), scores, atol=1e-4)
    assert model.evaluate()["test"]["mrr"] == pytest.approx(model.metrics["test"]["mrr"], abs=1e-3)


def assert_equal_contents(model, path):
    """Compares with what the safetensors library reads from a model in one file."""
    expected = safetensors.numpy.load_file(path)
    actual = {
        "entities": model.embeddings,
        "concepts": model.params.concepts,
        "relations": model.params.relations,
        "train": model.graph.train,
        **model.prior.to_arrays(),
        **{f"calibration/{name}": x for name, x in model.calibration.to_arrays().items()},
        **{f"taxonomy/{name}": x for name, x in model.taxonomy.to_arrays().items()},
    }
    assert actual.keys() >= {name for name in expected if "/" in name}
    # Arrays that a later release added have defaults in `actual`.
    for name in ("entities", *(actual.keys() & expected.keys())):
        np.testing.assert_array_equal(actual[name], expected[name], strict=True)


def test_a_run_of_format_3_opens_whole_and_is_saved_with_the_same_arrays(tmp_path, monkeypatch):
    monkeypatch.setattr(tensors, "_BLOCK_ELEMENTS", 28)
    model = cj.Model.load(FORMAT_3)
    assert_equal_contents(model, FORMAT_3 / storage.MODEL_NAME)
    expected = json.loads((FORMAT_3 / "expected.json").read_text())
    assert {view: x.tolist() for view, x in model.views.items()} == expected["views"]
    assert model.taxonomy.parents.tolist() == expected["parents"]
    assert model.evaluate()["test"]["mrr"] == model.metrics["test"]["mrr"]
    storage.write_model(tmp_path, model)
    assert_equal_contents(model, tmp_path / storage.MODEL_NAME)


@pytest.mark.slow
def test_a_run_of_format_3_answers_as_when_it_was_written():
    model, expected = cj.Model.load(FORMAT_3), json.loads((FORMAT_3 / "expected.json").read_text())
    triples = expected["triples"]
    np.testing.assert_allclose(model.score(triples), expected["scores"]["object"], atol=1e-4)
    probabilities = model.estimate_probabilities(triples)
    np.testing.assert_allclose(probabilities, expected["probabilities"], atol=1e-4)


@pytest.fixture
def save_shards(tmp_path, monkeypatch):
    """Saves a model as mocked processes would, given the first row of each. The first runs last."""

    def save(model, starts=(0, 30, 60, 90)):
        parts, written = np.split(model.params.entities, starts[1:]), []

        def gather_values(value):
            if isinstance(value, shards.Shard):
                written.insert(0, value)
                return written
            return [value]

        with monkeypatch.context() as patch:
            patch.setattr(sharding, "spans_hosts", lambda _: True)
            patch.setattr(hosts, "gather_values", gather_values)
            for index, shard in reversed(list(enumerate(zip(starts, parts, strict=True)))):
                patch.setattr(jax, "process_index", lambda index=index: index)
                patch.setattr(sharding, "list_local_shards", lambda _, shard=shard: [shard])
                storage.write_model(tmp_path, model)
        return sorted(tmp_path.glob("entities-*"))

    return save


def test_shards_are_joined_and_each_save_removes_the_earlier_ones(save_shards, tmp_path):
    model = cj.Model.load(FORMAT_3)
    assert len(save_shards(model)) == 3  # The fourth process has no entity.
    assert_equal_contents(cj.Model.load(tmp_path), FORMAT_3 / storage.MODEL_NAME)
    assert len(save_shards(model, (0, 50))) == 2
    assert_equal_contents(cj.Model.load(tmp_path), FORMAT_3 / storage.MODEL_NAME)
    storage.write_model(tmp_path, model)
    assert [path.name for path in tmp_path.iterdir()] == [storage.MODEL_NAME]


def test_a_save_that_fails_after_its_shards_keeps_the_earlier_model(
    save_shards, tmp_path, monkeypatch
):
    model = cj.Model.load(FORMAT_3)
    save_shards(model)
    monkeypatch.setattr(storage, "MODEL_NAME", "absent/model.safetensors")
    with pytest.raises(OSError, match="Cannot write"):
        save_shards(model.replace(params=model.params.replace(entities=-model.params.entities)))
    monkeypatch.undo()
    assert len(list(tmp_path.glob("entities-*"))) == 6
    np.testing.assert_array_equal(cj.Model.load(tmp_path).embeddings, model.embeddings)


def test_a_damaged_swapped_or_missing_shard_is_named(save_shards, tmp_path):
    first, second, _ = save_shards(cj.Model.load(FORMAT_3))
    data = second.read_bytes()
    for damaged in (data[:-9], data[:-1] + bytes([data[-1] ^ 1]), first.read_bytes()):
        second.write_bytes(damaged)
        with pytest.raises(cj.InputError, match=f"{second.name} is damaged"):
            cj.Model.load(tmp_path)
    second.unlink()
    with pytest.raises(cj.InputError, match=f"{second.name} is missing.*entities 30 to 59"):
        cj.Model.load(tmp_path)


@pytest.fixture
def saved(tmp_path):
    return Path(shutil.copytree(FORMAT_1, tmp_path / "run")) / "model.safetensors"


@pytest.mark.parametrize("damage", ["cut", "flipped", "empty", "text"])
def test_a_damaged_model_says_so(saved, damage):
    data = saved.read_bytes()
    flipped = data[:-999] + bytes([data[-999] ^ 1]) + data[-998:]
    saved.write_bytes(
        {"cut": data[:-9], "flipped": flipped, "empty": b"", "text": b"x" * 99}[damage]
    )
    with pytest.raises(cj.InputError, match="is damaged"):
        cj.Model.load(saved.parent)


def test_a_newer_format_asks_for_an_upgrade(saved):
    safetensors.numpy.save_file({"x": np.zeros(1)}, saved, {"format_version": "6"})
    with pytest.raises(cj.InputError, match=r"format version 6.*Upgrade"):
        cj.Model.load(saved.parent)


def test_the_model_is_as_readable_as_the_other_files(demo_run):
    modes = {(demo_run / name).stat().st_mode for name in ("model.safetensors", "metrics.json")}
    assert len(modes) == 1
