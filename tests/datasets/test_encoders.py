"""The text encoder, on a tiny ONNX model that the tests build."""

import json
import sys

import numpy as np
import pytest

import conformae_jax as cj
from conformae_jax.datasets import encoders

onnx = pytest.importorskip("onnx")

WORDS = ["[PAD]", "[UNK]", "red", "green", "blue", "apple"]
TABLE = np.random.default_rng(0).normal(size=(len(WORDS), 4)).astype("f")
TRIPLES = [("a", "r", "b"), ("b", "r", "c")]
NO_SPLIT = cj.SplitOptions(valid_fraction=0, test_fraction=0)


@pytest.fixture
def encoder(tmp_path, monkeypatch):
    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: tmp_path / "cache")
    make, types = onnx.helper, onnx.TensorProto
    graph = make.make_graph(
        [make.make_node("Gather", ["table", "input_ids"], ["tokens"])],
        "encoder",
        [make.make_tensor_value_info("input_ids", types.INT64, [None, None])],
        [make.make_tensor_value_info("tokens", types.FLOAT, [None, None, 4])],
        [onnx.numpy_helper.from_array(TABLE, "table")],
    )
    model = make.make_model(graph, ir_version=8, opset_imports=[make.make_opsetid("", 13)])
    (tmp_path / "encoder/onnx").mkdir(parents=True)
    onnx.save(model, tmp_path / "encoder/onnx/model.onnx")
    vocabulary = {word: index for index, word in enumerate(WORDS)}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "[UNK]"},
    }
    (tmp_path / "encoder/tokenizer.json").write_text(json.dumps(tokenizer))
    return str(tmp_path / "encoder")


def compute_unit_mean(*words):
    total = TABLE[[WORDS.index(word) for word in words]].sum(axis=0)
    return total / np.linalg.norm(total)


def test_a_vector_is_the_unit_mean_of_its_tokens_without_padding(encoder):
    actual = encoders.encode_texts(["red green blue", "", "blue", "red green blue"], encoder)
    long, short = compute_unit_mean("red", "green", "blue"), compute_unit_mean("blue")
    np.testing.assert_allclose(actual, [long, np.zeros(4), short, long], atol=1e-3)


def test_vectors_are_cached(encoder, monkeypatch):
    expected = encoders.encode_texts(["red", "blue"], encoder)
    monkeypatch.delattr(encoders, "_run_encoder")
    np.testing.assert_array_equal(encoders.encode_texts(["blue", "red"], encoder), expected[::-1])


def test_a_text_that_lacks_the_name_is_encoded_after_it(encoder):
    graph = cj.load_graph(
        TRIPLES,
        names={"a": "apple", "b": "apple"},
        text={"a": "red", "b": "green apple"},
        text_encoder=encoder,
        split=NO_SPLIT,
    )
    expected = [compute_unit_mean("apple", "[UNK]", "red"), compute_unit_mean("green", "apple")]
    np.testing.assert_allclose(graph.text_vectors, [*expected, np.zeros(4)], atol=1e-3)


def test_mentions_need_no_encoder(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    graph = cj.load_graph(TRIPLES, text={"a": "red"}, text_encoder="none", split=NO_SPLIT)
    assert (graph.texts, graph.text_vectors) == (("red", "", ""), None)
    with pytest.raises(cj.InputError, match=r"extra 'text'.*`text_encoder=none`"):
        cj.load_graph(TRIPLES, text={"a": "red"}, split=NO_SPLIT)


def test_offline_the_message_says_what_to_download(monkeypatch):
    def refuse_download(*arguments, **options):
        raise ConnectionError

    monkeypatch.setattr("huggingface_hub.hf_hub_download", refuse_download)
    with pytest.raises(cj.InputError, match=r"model.onnx and tokenizer.json from https://.*/751bf"):
        cj.load_graph(TRIPLES, text={"a": "red"}, split=NO_SPLIT)


def test_a_directory_without_the_files_is_refused(tmp_path):
    with pytest.raises(cj.InputError, match=r"must contain onnx/model\.onnx"):
        cj.load_graph(TRIPLES, text={"a": "red"}, text_encoder=str(tmp_path), split=NO_SPLIT)
