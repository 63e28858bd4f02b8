"""The saved model: safetensors files of arrays and JSON. `docs/runs.md` has the format."""

import contextlib
import dataclasses
import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import traverse_util
from jax.sharding import Mesh

from conformae_jax import hosts, sharding
from conformae_jax.artifacts import shards, tensors
from conformae_jax.artifacts.tensors import DamagedModelError
from conformae_jax.calibration.maps import Calibration
from conformae_jax.concepts.prior.state import Prior, select_by_prefix
from conformae_jax.concepts.prior.transfer import Transfer
from conformae_jax.concepts.taxonomy.structure import Taxonomy
from conformae_jax.config.settings import Config
from conformae_jax.data.graph import Graph, make_empty_triples
from conformae_jax.errors import InputError
from conformae_jax.inference.state import Metrics, ModelState, Record
from conformae_jax.io import files
from conformae_jax.scorers.base import Params, Scorer

logger = logging.getLogger(__name__)

FORMAT_VERSION = 5
FORMAT_4_SETTINGS: dict[str, Any] = {"num_associations": 0}
"""The values that formats up to 4 imply for the settings that they lack."""
FORMAT_2_SETTINGS: dict[str, Any] = {"listwise": False, "network_queries": 0, **FORMAT_4_SETTINGS}
"""The same for formats 1 and 2."""
MODEL_NAME = "model.safetensors"
METRICS_NAME = "metrics.json"
HISTORY_NAME = "history.jsonl"

_SPLITS = ("train", "valid", "test", "withheld")
_OPTIONAL_ARRAYS = ("roles", "communities", "families", "valid_ranks", "test_ranks")
# The prefix of each part's arrays. Those of the prior have several, which it adds itself.
_PREFIXES = {
    "prior": "",
    "transfer": "transfer/",
    "calibration": "calibration/",
    "taxonomy": "taxonomy/",
}


def write_model(run: Path, model: ModelState) -> None:
    """Saves a model. If its table spans several processes, all of them must call this."""
    params = model.params
    start, rows = shards.select_local_rows(params.entities, params.num_entities)
    concept_ids = params.num_entities + np.arange(params.num_concepts)
    arrays: dict[str, Any] = {"concepts": sharding.fetch_rows(params.entities, concept_ids)}
    if not sharding.spans_hosts(params.entities):
        _write_main_file(run, model, arrays | {tensors.TABLE_NAME: rows}, [])
        return
    written = shards.write_shards(run, start, rows)
    with hosts.share_errors(OSError, f"writing {run / MODEL_NAME}"):
        if jax.process_index() == 0:
            _write_main_file(run, model, arrays, written)


def _write_main_file(
    run: Path, model: ModelState, tables: tensors.Arrays, written: list[shards.Shard]
) -> None:
    """Replacing this file is what switches from the earlier shards to those in `written`."""
    graph, params, types = model.graph, model.params, model.graph.types or {}
    description = {
        "config": dataclasses.asdict(model.config),
        "own_scorer": model.own_scorer and repr(model.own_scorer),
        "entities": graph.entities,
        "relations": graph.relations,
        "names": graph.names,
        "types": {name: len(members) for name, members in types.items()},
        "notes": dict(graph.notes),
        "generated_splits": graph.generated_splits,
        "has_grouped_mirrors": graph.has_grouped_mirrors,
        "texts": graph.texts,
        "text_encoder": graph.text_encoder,
        "features": list(graph.features or ()),
        "trained_splits": model.trained_splits,
        "custom_components": model.custom_components,
        "metrics": model.metrics,
        "history": model.history,
        "shards": [shard._asdict() for shard in written],
    }
    arrays = {
        "description": np.frombuffer(json.dumps(description).encode(), np.uint8),
        "relations": params.relations,
        "type_members": np.concatenate([np.zeros(0, np.int32), *types.values()]),
        **{name: getattr(model, name) for name in _OPTIONAL_ARRAYS},
        **{name: getattr(graph, name) for name in (*_SPLITS, "negatives", "text_vectors")},
        "features": np.stack(list(graph.features.values())) if graph.features else None,
        **traverse_util.flatten_dict({"shared": params.shared}, sep="/"),
    }
    for field, prefix in _PREFIXES.items():
        if (part := getattr(model, field)) is not None:
            arrays |= {prefix + name: x for name, x in part.to_arrays().items()}
    contents = {**{name: np.asarray(x) for name, x in arrays.items() if x is not None}, **tables}
    header = {"format_version": str(FORMAT_VERSION), "crc32": tensors.compute_checksum(contents)}
    tensors.write_tensors(run / MODEL_NAME, contents, header)
    shards.remove_stale_shards(run, written)


def read_model(run: Path, own_scorer: Scorer | None) -> dict[str, Any]:
    """Returns the fields of the `Model` that was saved in `run`.

    Under `jax.distributed`, every process must call this, and keeps only its own entity rows.
    """
    if not jax.distributed.is_initialized() or jax.process_count() == 1:
        return _read_fields(run, own_scorer, None)
    with hosts.share_errors(DamagedModelError, f"reading the model in {run}"):
        return _read_fields(run, own_scorer, sharding.make_mesh())


def _read_fields(run: Path, own_scorer: Scorer | None, mesh: Mesh | None) -> dict[str, Any]:
    with _open_main_file(run) as (file, description, arrays):
        listed = [shards.Shard(**x) for x in description.get("shards", ())]
        table = shards.read_table(run, file, listed, arrays["concepts"], mesh)
    if description["own_scorer"] != (own_scorer and repr(own_scorer)):
        expected_scorer = description["own_scorer"]
        raise InputError(
            f"{run} was trained with {expected_scorer or 'a built-in scorer'}. "
            "Open it in Python with "
            + (
                f"Model.load(run, scorer={expected_scorer})."
                if expected_scorer
                else "Model.load(run)."
            )
        )
    graph = _decode_graph(description, arrays)
    params = Params(
        entities=table,
        relations=arrays["relations"],
        shared=traverse_util.unflatten_dict(select_by_prefix("shared/", arrays), sep="/"),
        num_entities=graph.num_entities,
        num_concepts=len(arrays["concepts"]),
    )
    metrics, history = read_metrics(run), description.get("history") or read_history(run)
    for name in find_damaged_records(run, history):
        if (run / name).exists():
            logger.warning("%s is damaged. Run the same train command to rewrite it.", run / name)
    config = Config(**FORMAT_2_SETTINGS | description["config"])
    trained_splits = description.get("trained_splits", ())
    has_held_out_triples = len(graph.valid) + len(graph.test) > 0
    if config.train_on_all is not False and has_held_out_triples and not trained_splits:
        logger.warning(
            "%s is unfinished: its model has not trained on the held-out triples. Run the same "
            "train command to finish it.",
            run,
        )
    parts = {field: select_by_prefix(prefix, arrays) for field, prefix in _PREFIXES.items()}
    return {
        "graph": graph,
        "config": config,
        "params": params,
        "prior": Prior.from_arrays(parts["prior"]),
        "transfer": Transfer.from_arrays(parts["transfer"]),
        "calibration": Calibration.from_arrays(parts["calibration"]),
        "taxonomy": Taxonomy.from_arrays(parts["taxonomy"], graph.num_entities),
        "own_scorer": own_scorer,
        "trained_splits": tuple(trained_splits),
        "custom_components": description.get("custom_components", {}),
        "metrics": metrics or description.get("metrics", {}),
        "history": history,
        **{name: arrays.get(name) for name in _OPTIONAL_ARRAYS},
    }


def read_metrics(run: Path) -> Metrics | None:
    """Returns the contents of `metrics.json`, or None if it is missing or damaged."""
    with contextlib.suppress(FileNotFoundError, ValueError):
        metrics = json.loads((run / METRICS_NAME).read_bytes())
        return metrics if isinstance(metrics, dict) else None
    return None


def read_history(run: Path) -> list[Record]:
    """Returns the records of `history.jsonl` that precede any damaged line."""
    history = []
    with contextlib.suppress(FileNotFoundError, ValueError):
        for line in (run / HISTORY_NAME).read_bytes().splitlines():
            history.append(json.loads(line))
    return history


def find_damaged_records(run: Path, history: list[Record]) -> list[str]:
    """Returns which of `metrics.json` and `history.jsonl` are missing or truncated."""
    path = run / HISTORY_NAME
    line_count = len(path.read_bytes().splitlines()) if path.exists() else -1
    is_intact = {
        METRICS_NAME: read_metrics(run) is not None,
        HISTORY_NAME: len(history) <= len(read_history(run)) == line_count,
    }
    return [name for name in is_intact if not is_intact[name]]


def merge_saved_annotations(graph: Graph, run: Path) -> Graph:
    """Gives `graph` any names and types that it lacks and that the model in `run` has."""
    try:
        with _open_main_file(run) as (_, description, arrays):
            saved = _decode_graph(description, arrays)
    except DamagedModelError:
        return graph
    if saved.entities != graph.entities:
        return graph
    names, types = graph.names or saved.names, graph.types or saved.types
    return dataclasses.replace(graph, names=names, types=types)


def write_history(run: Path, history: list[Record]) -> None:
    """Writes a line of JSON for each epoch."""
    files.write_text(run / HISTORY_NAME, "".join(f"{json.dumps(line)}\n" for line in history))


def _decode_graph(description: dict[str, Any], arrays: dict[str, Any]) -> Graph:
    members = np.split(arrays["type_members"], np.cumsum(list(description["types"].values())))
    return Graph(
        entities=tuple(description["entities"]),
        relations=tuple(description["relations"]),
        names=description["names"] and tuple(description["names"]),
        types=dict(zip(description["types"], members, strict=False)) or None,
        notes=description["notes"],
        generated_splits=tuple(description.get("generated_splits", ())),
        has_grouped_mirrors=description.get("has_grouped_mirrors", False),
        negatives=arrays.get("negatives", make_empty_triples()),
        texts=description.get("texts") and tuple(description["texts"]),
        text_vectors=arrays.get("text_vectors"),
        text_encoder=description.get("text_encoder"),
        features=dict(zip(description.get("features", ()), arrays.get("features", ()), strict=True))
        or None,
        **{name: arrays[name] for name in _SPLITS},
    )


@contextlib.contextmanager
def _open_main_file(run: Path) -> Iterator[tuple[Any, dict[str, Any], dict[str, Any]]]:
    """Yields the verified file, its description, and its arrays other than the entity table."""
    path = run / MODEL_NAME
    if not path.is_file():
        remedy = "Run the same train command to finish it." if (run / "run.json").exists() else ""
        raise DamagedModelError(
            f"{run} holds no {MODEL_NAME}. {remedy or 'Give the directory that train wrote.'}"
        )
    with tensors.open_tensors(path) as file:
        header = file.metadata() or {}
        version = header.get("format_version", "")
        if version.isdigit() and int(version) > FORMAT_VERSION:
            raise InputError(
                f"{path} has format version {version}, and this release reads up to "
                f"{FORMAT_VERSION}. Upgrade conformae_jax."
            )
        arrays = tensors.read_verified_arrays(file, header.get("crc32"))
        yield file, json.loads(arrays.pop("description").tobytes()), arrays
