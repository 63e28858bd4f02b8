"""Sentence vectors from a frozen ONNX encoder, which is downloaded once. Vectors are cached."""

import contextlib
import hashlib
import json
import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import platformdirs
import tqdm

from conformae_jax.errors import InputError
from conformae_jax.io import files

logger = logging.getLogger(__name__)

DEFAULT_ENCODER = "Xenova/all-MiniLM-L6-v2@751bff37182d3f1213fa05d7196b954e230abad9"
"""The ONNX export of sentence-transformers/all-MiniLM-L6-v2 (Apache 2.0, 90 MB)."""
NO_ENCODER = "none"

_MODEL_NAME, _TOKENIZER_NAME = "onnx/model.onnx", "tokenizer.json"
_MAX_TOKENS, _MAX_CHARACTERS, _BATCH_SIZE = 128, 4096, 32


def resolve_encoder_name(encoder: str | None) -> str | None:
    """Returns the name that a run stores: a hub repository or an absolute path; None for none."""
    if encoder == NO_ENCODER:
        return None
    if encoder and (path := Path(encoder).expanduser()).is_dir():
        return str(path.resolve())
    return encoder or DEFAULT_ENCODER


def encode_texts(texts: Sequence[str], encoder: str) -> np.ndarray:
    """Returns float16 `[len(texts), size]`: unit vectors, and zeros for an empty text.

    Args:
      texts: Only the first 128 tokens of each are read.
      encoder: `owner/repository[@revision]` on the Hugging Face Hub, or a directory. It must have
        `onnx/model.onnx` and `tokenizer.json`; its token vectors are averaged.
    """
    distinct_texts = sorted({text[:_MAX_CHARACTERS] for text in texts} - {""}, key=_get_sort_key)
    paths = _locate_files(encoder)
    versions = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
    digest = hashlib.sha256(json.dumps([versions, distinct_texts]).encode()).hexdigest()
    cache_path = platformdirs.user_cache_path("conformae") / "text" / f"{digest}.npy"
    try:
        vectors = np.load(cache_path)
    except (OSError, ValueError, EOFError):
        vectors = _run_encoder(distinct_texts, *paths)
        with contextlib.suppress(OSError):  # A read-only cache only costs time.
            cache_path.parent.mkdir(parents=True, exist_ok=True)
            with files.write_atomically(cache_path) as partial, partial.open("wb") as stream:
                np.save(stream, vectors)
    rows = {text: row for row, text in enumerate(distinct_texts)}
    return np.pad(vectors, ((0, 1), (0, 0)))[[rows.get(x[:_MAX_CHARACTERS], -1) for x in texts]]


def _get_sort_key(text: str) -> tuple[int, str]:
    return len(text), text  # Batches of similar lengths need little padding.


def _locate_files(encoder: str) -> list[Path]:
    """Returns the paths of the model and of the tokenizer, and downloads them if necessary."""
    names = (_MODEL_NAME, _TOKENIZER_NAME)
    try:
        import huggingface_hub
        import onnxruntime  # noqa: F401 (It must be present before anything is downloaded.)
        import tokenizers  # noqa: F401
    except ImportError as error:
        raise InputError(
            f"Encoding `text` needs {error.name}: install conformae-jax with the extra 'text'. "
            "With `text_encoder=none`, only name mentions are used, which need no encoder."
        ) from error
    if Path(encoder).is_absolute():
        paths = [Path(encoder, name) for name in names]
        if not all(path.is_file() for path in paths):
            raise InputError(f"`text_encoder={encoder}` must contain {' and '.join(names)}.")
        return paths
    repository, _, revision = encoder.partition("@")
    try:
        return [
            Path(huggingface_hub.hf_hub_download(repository, name, revision=revision or None))
            for name in names
        ]
    except Exception as error:  # Each version of the client has its own hierarchy of errors.
        raise InputError(
            f"Cannot download the text encoder {repository} ({type(error).__name__}). Download "
            f"{' and '.join(names)} from https://huggingface.co/{repository}/tree/"
            f"{revision or 'main'} into a directory, and give it as `text_encoder`. With "
            "`text_encoder=none`, only name mentions are used."
        ) from error


def _run_encoder(texts: list[str], model_path: Path, tokenizer_path: Path) -> np.ndarray:
    import onnxruntime
    import tokenizers

    options = onnxruntime.SessionOptions()
    # On a busy machine, threads that spin while they wait make encoding several times slower.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    try:
        tokenizer = tokenizers.Tokenizer.from_file(str(tokenizer_path)).compile()
        session = onnxruntime.InferenceSession(model_path, options, ["CPUExecutionProvider"])
    except Exception as error:  # Both libraries raise the base class.
        raise InputError(
            f"`text_encoder` cannot be loaded from {tokenizer_path.parent}: {error}"
        ) from error
    padding, truncation = tokenizers.Padding(), tokenizers.Truncation(_MAX_TOKENS)
    batches = []
    is_silent = not logger.isEnabledFor(logging.INFO)
    with tqdm.tqdm(desc="Encoding", total=len(texts), unit="text", disable=is_silent) as progress:
        for start in range(0, len(texts), _BATCH_SIZE):
            batch = texts[start : start + _BATCH_SIZE]
            encodings = tokenizer.encode_batch(batch, padding=padding, truncation=truncation)
            inputs = {
                "input_ids": np.array([x.ids for x in encodings], np.int64),
                "attention_mask": np.array([x.attention_mask for x in encodings], np.int64),
                "token_type_ids": np.array([x.type_ids for x in encodings], np.int64),
            }
            tokens = session.run(None, {x.name: inputs[x.name] for x in session.get_inputs()})[0]
            sums = (tokens * inputs["attention_mask"][..., None]).sum(axis=1)
            batches.append(sums / np.maximum(np.linalg.norm(sums, axis=1, keepdims=True), 1e-12))
            progress.update(len(encodings))
    return np.concatenate(batches).astype(np.float16)
