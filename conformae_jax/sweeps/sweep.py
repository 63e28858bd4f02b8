"""Resumable sweeps. Each run appends one JSON row to the sweep's directory.

A row's key is the graph's fingerprint and the resolved settings. So sweeps share identical runs,
and a changed default or a new `Config` field makes a new run.
"""

import collections
import dataclasses
import gc
import json
import logging
import math
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from conformae_jax.config.defaults import resolve_config
from conformae_jax.config.settings import Config
from conformae_jax.data.graph import Graph
from conformae_jax.data.options import define_option
from conformae_jax.data.splits import sparsify
from conformae_jax.errors import DivergenceError, InputError
from conformae_jax.io import files

if TYPE_CHECKING:
    from conformae_jax.model import Model

logger = logging.getLogger(__name__)

Row = dict[str, Any]
Measure = Callable[["Model", tuple[str, ...]], Row]
"""`(model, the run's extras) -> more fields for its row`, which must include those extras."""

_MARKER_NAME, _FORMAT = "sweep.json", 1
_LOCK_TIMEOUT_SECONDS = 600
_TEST_METRICS = ("mrr", "hits@1", "hits@3", "hits@5", "hits@10", "hits@50", "num_triples")
_E_STEP_SETTINGS = {"e_step", "epochs_per_e_step", "warmup_epochs"}
_CONCEPT_SETTINGS = {"num_concepts", "first_concepts", "max_isa_share"}
_SHAPE_SETTINGS = ("train_fraction", "scorer", "rank", "reciprocal", "batch_size", "preset")
# JAX keeps every program that it compiles. Exceeding either limit clears its caches.
_MAX_GROWTH_BYTES, _MAX_COMPILED_CONFIGS = 2**29, 16


@dataclasses.dataclass(frozen=True)
class Shard:
    """This process's part of a sweep."""

    shard: int = define_option(0, "This process's index, from 0.")
    num_shards: int = define_option(1, "The number of processes or machines that share the runs.")

    def __post_init__(self) -> None:
        if not 0 <= self.shard < self.num_shards:
            raise InputError(
                f"`shard={self.shard}` must be at least 0 and below `num_shards={self.num_shards}`."
            )


@dataclasses.dataclass(frozen=True)
class Run:
    """Settings to train with, and the optional fields that its row must have to count as done."""

    config: Config
    extras: tuple[str, ...] = ()


class Sweep:
    """The runs on one graph, and the directory of their rows, which other graphs may share."""

    def __init__(self, graph: Graph, directory: Path, *, about: Any = None) -> None:
        """Validates the arguments, and writes nothing.

        Args:
          graph: Must have test triples.
          directory: New, empty, or an earlier sweep's.
          about: JSON metadata, which must equal that of an existing sweep in `directory`.

        Raises:
          InputError: If the directory contains other files, or a sweep with other metadata.
        """
        from conformae_jax.artifacts.directory import compute_fingerprint

        if not len(graph.test):
            raise InputError("The graph has no test triples. Set `test_fraction` above 0.")
        self.graph, self.directory = graph, directory
        self.data = compute_fingerprint(graph)[:16]
        self._marker = json.loads(json.dumps({"format": _FORMAT, "about": about}))
        self._settings: dict[Config, dict[str, Any]] = {}
        self._check_directory()

    def resolve_settings(self, run: Run) -> dict[str, Any]:
        """Returns the resolved settings that have an effect on the run, as its row has them."""
        from conformae_jax.backend import is_accelerator

        config = run.config
        if config not in self._settings:
            for name in ("search_seconds", "train_on_all"):
                if getattr(config, name):
                    raise InputError(f"`{name}` is not supported in a sweep. Omit it.")
            graph = sparsify(self.graph, config.train_fraction, config.seed)
            self._settings[config] = _select_effective_settings(
                resolve_config(config, graph, on_accelerator=is_accelerator())
            )
        return self._settings[config]

    def find_rows(self, runs: Iterable[Run]) -> list[Row | None]:
        """Returns each run's row, or None. A diverged run has `"diverged"` and no metrics."""
        rows_by_key: dict[str, Row] = {}
        for path in sorted(self.directory.glob("rows-*.jsonl")):
            for row in _read_rows(path):
                if row["data"] == self.data:
                    # A run that was trained again for an extra keeps its first metrics.
                    key = _make_run_key(row["settings"])
                    rows_by_key[key] = row | rows_by_key.get(key, {})
        return [rows_by_key.get(_make_run_key(self.resolve_settings(run))) for run in runs]

    def find_pending(self, runs: Iterable[Run], shard: Shard | None = None) -> list[Run]:
        """Returns the shard's unfinished runs, with those that share compiled programs together."""
        shard, groups = shard or Shard(), self._group_runs_by_config(runs)
        # The partition ignores finished runs, so shards agree on it without communication.
        if len(groups) < 4 * shard.num_shards:  # Too few groups to balance the shards.
            groups = [[run] for group in groups for run in group]
        assigned = [run for group in groups[shard.shard :: shard.num_shards] for run in group]
        rows = self.find_rows(assigned)
        return [run for run, row in zip(assigned, rows, strict=True) if not _is_done(run, row)]

    def train_pending(
        self, runs: Iterable[Run], shard: Shard | None = None, measure: Measure | None = None
    ) -> None:
        """Trains the shard's unfinished runs. A kill loses only the run in progress."""
        import jax
        import psutil

        pending = self.find_pending(runs, shard)
        self.claim_directory()
        names = describe_runs([self.resolve_settings(run) for run in pending])
        min_resident, compiled = math.inf, set()
        for number, run in enumerate(pending, 1):
            if _is_done(run, *self.find_rows([run])):  # By another process, meanwhile.
                continue
            row = self._train_run(run, measure)
            self._append_row(row, shard or Shard())
            outcome = row.get("diverged") or f"valid MRR {row.get('valid_mrr', math.nan):.4f}"
            logger.info(
                "Run %d of %d, %s: %s, %.1f s.",
                *(number, len(pending), names[number - 1], outcome, row["seconds"]),
            )
            gc.collect()
            resident = psutil.Process().memory_info().rss
            min_resident = min(min_resident, resident)
            compiled.add(_make_run_key(row["settings"], seed=0))
            if resident - min_resident > _MAX_GROWTH_BYTES or len(compiled) > _MAX_COMPILED_CONFIGS:
                jax.clear_caches()
                gc.collect()
                min_resident, compiled = math.inf, set()

    def claim_directory(self) -> None:
        """Creates the directory and its marker file."""
        self._check_directory()
        self.directory.mkdir(parents=True, exist_ok=True)
        with self.lock_directory():
            self._check_directory()
            if not (self.directory / _MARKER_NAME).exists():
                files.write_json(self.directory / _MARKER_NAME, self._marker)

    def lock_directory(self) -> Any:
        """Returns a context manager that holds the directory's exclusive lock."""
        return files.lock_directory(self.directory, timeout=_LOCK_TIMEOUT_SECONDS)

    def _check_directory(self) -> None:
        marker = self.directory / _MARKER_NAME
        try:
            files.require_unused(self.directory, _MARKER_NAME)
        except InputError:
            if not marker.exists():  # Else another shard made it just now.
                raise
        if marker.exists() and files.read_json(marker) != self._marker:
            raise InputError(
                f"{self.directory} has results of other data or settings (see its {marker.name}), "
                "and nothing is overwritten. Set another `out`."
            )

    def _group_runs_by_config(self, runs: Iterable[Run]) -> list[list[Run]]:
        """Groups the distinct runs that differ only in their seed; equal shapes are adjacent."""
        shapes: dict[tuple, dict[str, dict[int, Run]]] = {}
        for run in runs:
            settings = self.resolve_settings(run)
            shape = shapes.setdefault(tuple(settings[name] for name in _SHAPE_SETTINGS), {})
            group = shape.setdefault(_make_run_key(settings, seed=0), {})
            extras = {*run.extras, *group.get(run.config.seed, run).extras}
            group[run.config.seed] = Run(run.config, tuple(sorted(extras)))
        return [list(group.values()) for shape in shapes.values() for group in shape.values()]

    def _train_run(self, run: Run, measure: Measure | None) -> Row:
        from conformae_jax.pipeline import fitting
        from conformae_jax.sharding import describe_devices

        row: Row = {"data": self.data, "settings": self.resolve_settings(run)}
        row["device"] = describe_devices()
        start_time = time.perf_counter()
        try:
            model = fitting.fit(self.graph, run.config.replace(train_on_all=False))
        except DivergenceError as error:
            row["diverged"] = str(error)
        row["seconds"] = round(time.perf_counter() - start_time, 2)
        if "diverged" in row:
            return row
        row |= _collect_metrics(model)
        return row | _round_floats(measure(model, run.extras) if measure else {})

    def _append_row(self, row: Row, shard: Shard) -> None:
        """Appends to the shard's own file, so that directories merge by copying."""
        path = self.directory / f"rows-{shard.shard}.jsonl"
        line = json.dumps(row, separators=(",", ":"), ensure_ascii=False)
        with self.lock_directory():
            lines = path.read_bytes().splitlines() if path.exists() else []
            files.write_text(path, "\n".join([*(x.decode() for x in lines), line, ""]))


def describe_runs(runs: Sequence[dict[str, Any]]) -> list[str]:
    """Names each run's settings by its method, its seed, and what varies within that method."""

    def format_method(x: dict[str, Any]) -> str:
        return f"{x['preset']} preset, {x['method']}" + " with a prior" * x["concept_prior"]

    values = collections.defaultdict(set)
    for x in runs:
        for name, value in x.items():
            values[format_method(x), name].add(str(value))

    def format_details(x: dict[str, Any]) -> list[str]:
        return [f"{n}={x[n]}" for n in x if n == "seed" or len(values[format_method(x), n]) > 1]

    return [", ".join([format_method(x), *format_details(x)]) for x in runs]


def get_test_mrr(row: Row) -> float:
    """Returns a run's test MRR."""
    return row["test"]["mrr"]


def pair_by_seed(
    rows: Sequence[Row], others: Sequence[Row], metric: Callable[[Row], float]
) -> tuple[np.ndarray, np.ndarray]:
    """Returns a metric of `rows` and of `others`, for the seeds that both have."""
    first, second = ({row["settings"]["seed"]: row for row in x} for x in (rows, others))
    seeds = sorted(first.keys() & second.keys())
    return np.array([metric(first[x]) for x in seeds]), np.array([metric(second[x]) for x in seeds])


def _select_effective_settings(config: Config) -> dict[str, Any]:
    """Omits settings without effect, so that one baseline serves every `num_concepts`."""
    unused = {"progress", "checkpoint_seconds", "search_seconds", "train_on_all"}
    if config.method != "conformae":
        unused |= _E_STEP_SETTINGS
    if config.method == "baseline":
        unused |= _CONCEPT_SETTINGS
    if config.method == "baseline" or config.first_concepts != "paths":
        unused.add("path_length")
    if config.method == "baseline" or config.first_concepts not in ("paths", "embeddings"):
        unused.add("clusterer")
    if not config.concept_prior:
        unused.add("prior_parts")
    if not config.num_associations:
        unused.add("num_associations")
    if not config.listwise:
        unused |= {"listwise", "network_queries"}
    settings = dataclasses.asdict(config).items()
    return {name: _serialize_setting(value) for name, value in settings if name not in unused}


def _serialize_setting(value: Any) -> Any:
    """JSON has neither tuples nor infinity."""
    return sorted(value) if isinstance(value, tuple) else "inf" if value == math.inf else value


def _make_run_key(settings: dict[str, Any], **overrides: Any) -> str:
    return json.dumps(settings | overrides, sort_keys=True)


def _is_done(run: Run, row: Row | None) -> bool:
    return row is not None and ("diverged" in row or row.keys() >= set(run.extras))


def _read_rows(path: Path) -> list[Row]:
    rows = files.read_json(path, lines=True)
    for number, row in enumerate(rows, 1):
        if not (isinstance(row, dict) and "data" in row and isinstance(row.get("settings"), dict)):
            raise InputError(f"Line {number} of {path} is not a sweep row. Delete that line.")
    return rows


def _collect_metrics(model: "Model") -> Row:
    metrics = model.metrics
    epoch_seconds = np.diff([0, *(record["train_seconds"] for record in model.history)])
    row = {
        "epochs": len(model.history),
        "best_epoch": metrics["best_epoch"],
        # The first epoch includes compilation and clustering.
        "epoch_seconds": float(np.median(epoch_seconds[min(1, len(epoch_seconds) - 1) :])),
        "test": {name: metrics["test"][name] for name in _TEST_METRICS},
    }
    if "valid" in metrics:
        row["valid_mrr"] = metrics["valid"]["mrr"]
    if "prior" in metrics:
        row["prior_kept"] = metrics["prior"]["kept"]
    return _round_floats(row)


def _round_floats(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _round_floats(x) for name, x in value.items()}
    if isinstance(value, list | tuple):
        return [_round_floats(x) for x in value]
    return round(value, 6) if isinstance(value, float) else value
