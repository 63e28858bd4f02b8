"""The runner's bookkeeping, with a mock of training. The experiments' tests train for real."""

import dataclasses
import json
import math
import shutil
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import psutil
import pytest

from conformae_jax import Config, DivergenceError, InputError, load_graph
from conformae_jax.errors import render_flags
from conformae_jax.io import files
from conformae_jax.pipeline import fitting
from conformae_jax.sweeps import sweep as sweeps
from conformae_jax.sweeps.sweep import Run, Shard, Sweep

GRAPH = load_graph("demo")
RUNS = [Run(Config(rank=rank, seed=seed)) for seed in range(3) for rank in (4, 8)]


@pytest.fixture(autouse=True)
def fit_calls(monkeypatch):
    """The settings of each call of `fit`. A run's MRR tells its rank and seed."""
    calls = []

    def fit(graph, config):
        calls.append(config)
        if config.learning_rate == 1e6:
            raise DivergenceError("Training diverged.")
        test = dict.fromkeys(sweeps._TEST_METRICS, config.rank + config.seed / 10)
        history = [{"train_seconds": seconds} for seconds in (9.0, 10.0, 11.0)]
        return types.SimpleNamespace(metrics={"best_epoch": 1, "test": test}, history=history)

    monkeypatch.setattr(fitting, "fit", fit)
    monkeypatch.setattr(sweeps, "gc", types.SimpleNamespace(collect=lambda: 0))
    return calls


@pytest.fixture(autouse=True)
def clear_calls(monkeypatch):
    """Freeing for real would have the other tests compile again."""
    calls = []
    monkeypatch.setattr(jax, "clear_caches", lambda: calls.append(1))
    return calls


def test_each_run_gets_its_own_row_once(tmp_path, fit_calls):
    for _ in range(2):
        Sweep(GRAPH, tmp_path).train_pending(RUNS + RUNS)
    rows = Sweep(GRAPH, tmp_path).find_rows(RUNS)
    assert [x["test"]["mrr"] for x in rows] == [x.config.rank + x.config.seed / 10 for x in RUNS]
    assert rows[0]["epoch_seconds"] == 1
    assert [config.rank for config in fit_calls] == [4, 4, 4, 8, 8, 8]


def test_a_kill_while_writing_loses_only_that_run(tmp_path, monkeypatch):
    sweep = Sweep(GRAPH, tmp_path)
    sweep.train_pending(RUNS[:2])

    def raise_interrupt(_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(files.os, "fsync", raise_interrupt)
        sweep.train_pending(RUNS)
    (tmp_path / ".rows-0.jsonl.partial").write_text('{"data": "')
    assert set(sweep.find_pending(RUNS)) == set(RUNS[2:])
    sweep.train_pending(RUNS)
    assert all(sweep.find_rows(RUNS))


@pytest.mark.parametrize("num_ranks", [1, 8])
def test_machines_split_the_runs_and_merge_by_copying(tmp_path, fit_calls, num_ranks):
    runs = [Run(Config(rank=i + 1, seed=seed)) for i in range(num_ranks) for seed in range(2)]
    Sweep(GRAPH, tmp_path / "a").train_pending(runs, Shard(0, 2))
    assert len(fit_calls) == len(runs) / 2
    Sweep(GRAPH, tmp_path / "b").train_pending(runs, Shard(1, 2))
    shutil.copytree(tmp_path / "b", tmp_path / "a", dirs_exist_ok=True)
    assert all(Sweep(GRAPH, tmp_path / "a").find_rows(runs))
    assert len(fit_calls) == len(runs)


def test_writers_to_one_file_lose_no_row(tmp_path):
    with ThreadPoolExecutor(len(RUNS)) as pool:
        list(pool.map(lambda run: Sweep(GRAPH, tmp_path / "new").train_pending([run]), RUNS))
    assert all(Sweep(GRAPH, tmp_path / "new").find_rows(RUNS))


def test_rows_of_other_data_or_settings_are_never_used(tmp_path):
    sweep = Sweep(GRAPH, tmp_path)
    sweep.train_pending(RUNS[:1])
    other = dataclasses.replace(GRAPH, test=GRAPH.test[1:])
    assert Sweep(other, tmp_path).find_rows(RUNS[:1]) == [None]
    for change in ({"epochs": 2}, {"train_fraction": 0.5}, {"prior_parts": ("counts",)}):
        assert sweep.find_rows([Run(RUNS[0].config.replace(**change))]) == [None]


def test_a_changed_default_makes_a_new_run(tmp_path, monkeypatch):
    Sweep(GRAPH, tmp_path).train_pending(RUNS)
    resolve = sweeps.resolve_config
    monkeypatch.setattr(
        sweeps, "resolve_config", lambda *x, **y: resolve(*x, **y).replace(regularization=7.0)
    )
    assert not any(Sweep(GRAPH, tmp_path).find_rows(RUNS))


def test_settings_with_no_effect_share_a_run(tmp_path, fit_calls):
    base = Config(rank=4, method="baseline")
    same = [base, base.replace(num_concepts=3, progress=False), sweeps.resolve_config(base, GRAPH)]
    Sweep(GRAPH, tmp_path).train_pending([Run(config) for config in same])
    assert len(fit_calls) == 1


def test_a_row_must_have_every_effective_setting_in_any_order(tmp_path):
    sweep, path = Sweep(GRAPH, tmp_path), tmp_path / "rows-0.jsonl"
    sweep.train_pending(RUNS[:1])
    row = json.loads(path.read_text())
    row["settings"] = dict(reversed(row["settings"].items()))
    path.write_text(json.dumps(row))
    assert sweep.find_rows(RUNS[:1]) == [row]
    del row["settings"]["dtype"]
    path.write_text(json.dumps(row))
    assert sweep.find_rows(RUNS[:1]) == [None]


def test_committed_rows_have_exactly_the_effective_settings():
    """After adding a `Config` field, add its value to these rows: see experiments/README.md."""
    path = Path(__file__).parents[2] / "experiments" / "results" / "rows-0.jsonl"
    for row in files.read_json(path, lines=True):
        settings = {name: math.inf if x == "inf" else x for name, x in row["settings"].items()}
        expected = sweeps._select_effective_settings(Config(**settings))
        assert sweeps._make_run_key(row["settings"]) == sweeps._make_run_key(expected)


def test_a_row_without_a_required_extra_is_trained_again(tmp_path, fit_calls):
    sweep, config = Sweep(GRAPH, tmp_path), RUNS[0].config
    for extras in [("a",), ("b",), ("a", "b"), ()]:
        sweep.train_pending([Run(config, extras)], measure=lambda _, names: dict.fromkeys(names, 1))
    assert len(fit_calls) == 2
    assert sweep.find_rows(RUNS[:1])[0].keys() >= {"a", "b"}


def test_a_run_that_diverges_is_recorded_and_stops_nothing(tmp_path):
    sweep, runs = Sweep(GRAPH, tmp_path), [Run(Config(rank=4, learning_rate=1e6), ("a",)), RUNS[0]]
    sweep.train_pending(runs)
    assert ["diverged" in row for row in sweep.find_rows(runs)] == [True, False]
    assert not sweep.find_pending(runs)


def test_programs_are_freed_after_many_settings_but_not_many_seeds(tmp_path, clear_calls):
    count = sweeps._MAX_COMPILED_CONFIGS + 1
    Sweep(GRAPH, tmp_path).train_pending([Run(Config(rank=99, seed=i)) for i in range(count)])
    assert not clear_calls
    Sweep(GRAPH, tmp_path).train_pending([Run(Config(rank=i + 1)) for i in range(count)])
    assert len(clear_calls) == 1


def test_programs_are_freed_when_memory_grows(tmp_path, fit_calls, clear_calls, monkeypatch):
    def memory_info(_):
        return types.SimpleNamespace(rss=len(fit_calls) * 0.6 * sweeps._MAX_GROWTH_BYTES)

    monkeypatch.setattr(psutil.Process, "memory_info", memory_info)
    Sweep(GRAPH, tmp_path).train_pending(RUNS)
    assert len(clear_calls) == 2


@pytest.mark.parametrize("name", ["notes.txt", "sweep.json"])
def test_a_directory_with_other_files_is_not_modified(tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(InputError) as error:
        Sweep(GRAPH, tmp_path).train_pending(RUNS)
    assert "--out" in render_flags(str(error.value))
    assert [(x.name, x.read_text()) for x in tmp_path.iterdir()] == [(name, "{}")]


@pytest.mark.parametrize("text", ["<<<<<<< HEAD\n", "[1]\n"])
def test_a_damaged_file_of_rows_is_named(tmp_path, text):
    Sweep(GRAPH, tmp_path).claim_directory()
    (tmp_path / "rows-3.jsonl").write_text(text)
    with pytest.raises(InputError, match=r"rows-3\.jsonl"):
        Sweep(GRAPH, tmp_path).train_pending(RUNS)


@pytest.mark.parametrize("bad", [{"num_concepts": 10**6}, {"train_on_all": True}])
def test_a_bad_setting_is_refused_before_any_work(tmp_path, fit_calls, bad):
    with pytest.raises(InputError) as error:
        Sweep(GRAPH, tmp_path / "new").train_pending([*RUNS, Run(Config(**bad))])
    assert f"--{next(iter(bad))}" in render_flags(str(error.value))
    assert not fit_calls and not (tmp_path / "new").exists()
