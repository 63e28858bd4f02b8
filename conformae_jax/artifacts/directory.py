"""The directory of a run in training: its settings and data, and whether it can resume."""

import contextlib
import dataclasses
import hashlib
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from conformae_jax.artifacts.checkpoints import Checkpoints
from conformae_jax.artifacts.storage import (
    FORMAT_2_SETTINGS,
    FORMAT_VERSION,
    MODEL_NAME,
    write_history,
)
from conformae_jax.components import TrainingComponents
from conformae_jax.config.settings import FREE_SETTINGS, Config
from conformae_jax.data.graph import Graph
from conformae_jax.errors import InputError
from conformae_jax.inference.state import Record
from conformae_jax.io import files

_STATUS_NAME = "run.json"


class RunDirectory:
    """A directory that this process may train into. With several hosts, only the first writes.

    Attributes:
      path: The directory.
      searched: The settings that a search chose, if one has run.
      had_model: Whether the directory had a saved model when it was opened.
      is_finished: Whether a run with the same settings and data has finished here.
    """

    def __init__(self, path: Path, components: TrainingComponents, graph: Graph) -> None:
        self.path = path
        self.had_model = (path / MODEL_NAME).exists()
        self._config: Config = components.config
        self._checkpoints: dict[str, Checkpoints] = {}
        types = graph.types or {}
        self._identity: dict[str, Any] = {
            "settings": _encode_settings(self._config),
            "pieces": components.custom_component_names,
            "data": compute_fingerprint(graph),
            "annotations": _compute_digest([graph.names, list(types)], types.values()),
        }
        if graph.texts or graph.features or len(graph.negatives):
            self._identity["data"] += _digest_attributes(graph)
        self._initial_format = read_initial_format(path) or FORMAT_VERSION
        status_path = path / _STATUS_NAME
        saved = files.read_json(status_path) if status_path.exists() else {}
        difference = self._describe_difference(saved) if status_path.exists() else "nothing"
        checkpoint_epoch = self.checkpoints().find_latest_epoch()
        if difference and saved and _has_progress(path):
            raise InputError(
                f"{path} holds a run with {difference}, and nothing is overwritten. "
                "Give another `out`."
            )
        self.searched: dict[str, Any] | None = None if difference else saved["searched"]
        finished_epochs = 0 if difference or not saved["finished"] else saved["settings"]["epochs"]
        if max(checkpoint_epoch, finished_epochs) > self._config.epochs:
            raise InputError(
                f"{path} holds a run of {max(checkpoint_epoch, finished_epochs)} epochs, more than "
                f"`epochs={self._config.epochs}`. Raise it, or give another `out`."
            )
        # Other names or types change no weight, but the model and the report must be rewritten.
        has_same_annotations = saved.get("annotations") == self._identity["annotations"]
        self.is_finished: bool = finished_epochs == self._config.epochs and has_same_annotations
        if self.is_finished and (
            custom_names := sorted(components.custom_component_names.keys() - {"scorer"})
        ):
            raise InputError(
                f"{path} holds a finished run, and only the name is stored of its custom "
                f"{' and '.join(custom_names)}. Open it with Model.load, or give another `out`."
            )

    @classmethod
    @contextlib.contextmanager
    def open(
        cls, path: Path, components: TrainingComponents, graph: Graph
    ) -> Iterator["RunDirectory"]:
        """Claims `path`, if it is new or holds an earlier part of this run."""
        is_first = jax.process_index() == 0
        with files.claim_directory(path, _STATUS_NAME) if is_first else contextlib.nullcontext():
            directory = cls(path, components, graph)
            if jax.process_count() > 1:
                from jax.experimental import multihost_utils

                multihost_utils.sync_global_devices("every host has read the run's status")
            directory.write_status()
            try:
                yield directory
            except BaseException:
                with contextlib.suppress(OSError):  # Only the first error is reported.
                    directory._wait_for_checkpoints()
                raise
            directory._wait_for_checkpoints()

    def checkpoints(self, stage: str = "train") -> Checkpoints:
        """Returns the checkpoints of one stage of the run."""
        path = self.path / "checkpoints" / stage
        return self._checkpoints.setdefault(
            stage, Checkpoints(path, self._config.checkpoint_seconds)
        )

    def write_history(self, history: list[Record]) -> None:
        """Replaces `history.jsonl`, which drops any epochs that a kill left past the checkpoint."""
        if jax.process_index() == 0:
            write_history(self.path, history)

    def write_status(self) -> None:
        """Records the run's identity, `searched` and `is_finished`."""
        if self.is_finished:
            self._wait_for_checkpoints()
        if jax.process_index() == 0:
            status = {**self._identity, "searched": self.searched, "finished": self.is_finished}
            status["initial_format"] = self._initial_format
            files.write_json(self.path / _STATUS_NAME, status)

    def _wait_for_checkpoints(self) -> None:
        for checkpoints in self._checkpoints.values():
            checkpoints.wait_for_write()

    def _describe_difference(self, saved: Any) -> str:
        """Describes how the saved run differs from this one; empty if it can resume."""
        if not isinstance(saved, dict) or {*self._identity, "searched", "finished"} - saved.keys():
            raise InputError(f"{self.path / _STATUS_NAME} is not a run's. Give another `out`.")
        current, saved_settings = self._identity, saved["settings"]
        # The settings that follow from the graph differ whenever it does, so it is named first.
        # But a sparsified graph follows from two settings.
        sparsifying_names = (
            ("train_fraction", "seed") if self._config.train_fraction < 1 else ("train_fraction",)
        )
        if saved["data"] != current["data"] and all(
            saved_settings[x] == current["settings"][x] for x in sparsifying_names
        ):
            if self._initial_format == 1:
                return "other data (or the split of an earlier release: try `keep_mirrors=False`)"
            return "other data (or another split, text, features or negatives; with text, names)"
        if saved["pieces"] != current["pieces"]:
            return f"other custom components ({saved['pieces'] or 'none'})"
        return ", ".join(_list_changes(saved_settings, current["settings"])[:4])


def has_settings(path: Path, config: Config) -> bool:
    """Returns whether `path` holds a run with `config`, apart from the `FREE_SETTINGS`."""
    saved = _read_status(path).get("settings")
    return bool(saved and not _list_changes(saved, _encode_settings(config)))


def read_initial_format(path: Path) -> int | None:
    """Returns the format version of the release that started the run, or None for a new run."""
    status = _read_status(path)
    return status.get("initial_format", 1) if status and _has_progress(path) else None


def _read_status(path: Path) -> dict[str, Any]:
    status = files.read_json(path / _STATUS_NAME) if (path / _STATUS_NAME).exists() else None
    return status if isinstance(status, dict) else {}


def _has_progress(path: Path) -> bool:
    checkpoints = Checkpoints(path / "checkpoints" / "train", min_seconds=0)
    return bool(checkpoints.find_latest_epoch()) or (path / MODEL_NAME).exists()


def _encode_settings(config: Config) -> dict[str, Any]:
    return json.loads(json.dumps(dataclasses.asdict(config)))


def _list_changes(saved: dict[str, Any], current: dict[str, Any]) -> list[str]:
    saved = FORMAT_2_SETTINGS | saved
    return [
        f"`{name}={saved.get(name)}` (not {value})"
        for name, value in current.items()
        if name not in FREE_SETTINGS and saved.get(name) != value
    ]


def compute_fingerprint(graph: Graph) -> str:
    """Returns a digest of the labels and the splits."""
    splits = (graph.train, graph.valid, graph.test, graph.withheld)
    sizes = [len(split) for split in splits]
    return _compute_digest([graph.entities, graph.relations, sizes], splits)


def _digest_attributes(graph: Graph) -> str:
    """Returns a digest of the texts, features and negatives, which the prior is fitted with."""
    features = graph.features or {}
    bits = [np.asarray(column, np.float32).view(np.int32) for column in features.values()]
    # Names determine the mentions in texts, and what is encoded.
    labels = [graph.texts, graph.texts and graph.names, graph.text_encoder, list(features)]
    return _compute_digest(labels, [graph.negatives, *bits])


def _compute_digest(labels: Any, arrays: Iterable[np.ndarray]) -> str:
    digest = hashlib.sha256(json.dumps(labels).encode())
    for ids in arrays:
        digest.update(np.asarray(ids, "<i4").tobytes())
    return digest.hexdigest()
