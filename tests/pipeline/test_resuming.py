import dataclasses
import errno
import json
import os
import subprocess
import sys
from pathlib import Path

import filelock
import numpy as np
import pytest

import conformae_jax as cj
from conformae_jax.config.settings import format_flags

# Dies as a kill would, just before Orbax moves the third checkpoint into place.
KILLED_IN_A_SAVE = """
import os, sys
from conformae_jax.cli.main import main

def watch(event, arguments):
    if event == "os.rename" and os.path.basename(arguments[1]) == "3":
        os._exit(9)

sys.addaudithook(watch)
main()
"""


def assert_same_run(model, other):
    np.testing.assert_array_equal(model.embeddings, other.embeddings)
    np.testing.assert_array_equal(model.roles, other.roles)
    np.testing.assert_array_equal(model.communities, other.communities)
    assert model.metrics == other.metrics
    untimed = [[{**x, "train_seconds": 0} for x in each.history] for each in (model, other)]
    assert untimed[0] == untimed[1]


def contents(directory):
    return {
        path: path.read_bytes()
        for path in directory.rglob("*")
        if path.is_file() and path.name != ".lock"
    }


def test_a_process_killed_in_a_save_ends_as_an_uninterrupted_one(
    graph, quick, quick_model, tmp_path
):
    flags = ["--data=demo", f"--out={tmp_path}", *format_flags(quick).split()]
    environment = {**os.environ, "PYTHONHASHSEED": "123"}
    killed = subprocess.run(
        [sys.executable, "-c", KILLED_IN_A_SAVE, "train", *flags], env=environment
    )
    assert killed.returncode == 9
    before = (tmp_path / "history.jsonl").read_text().splitlines()
    with pytest.raises(cj.InputError, match="same train command"):
        cj.Model.load(tmp_path)

    cj.fit(graph, quick, out=tmp_path)
    assert_same_run(cj.Model.load(tmp_path), quick_model)
    assert (tmp_path / "history.jsonl").read_text().splitlines()[:2] == before


@pytest.mark.slow
def test_more_epochs_go_on(graph, quick, quick_model, tmp_path):
    first = cj.fit(graph, quick.replace(epochs=3), out=tmp_path)
    longer = cj.fit(graph, quick, out=tmp_path)
    assert_same_run(longer, quick_model)
    assert longer.history[:2] == first.history[:2]


@pytest.mark.slow
def test_a_run_takes_in_new_names_and_keeps_them(graph, quick, tmp_path):
    first = cj.fit(graph, quick, out=tmp_path)
    names = tuple(label.upper() for label in graph.entities)
    cj.fit(dataclasses.replace(graph, names=names), quick, out=tmp_path)
    assert_same_run(cj.Model.load(tmp_path), first)
    cj.fit(dataclasses.replace(graph, types=None), quick.replace(epochs=7), out=tmp_path)
    longer = cj.Model.load(tmp_path).graph
    assert (longer.names, longer.types.keys()) == (names, graph.types.keys())


@pytest.mark.slow
def test_the_same_call_mends_a_damaged_model(graph, quick, quick_model, tmp_path):
    cj.fit(graph, quick, out=tmp_path)
    (tmp_path / "model.safetensors").write_bytes(b"cut")
    cj.fit(graph, quick, out=tmp_path)
    assert_same_run(cj.Model.load(tmp_path), quick_model)


def test_another_optimiser_never_gets_the_old_model(graph, quick, tmp_path):
    cj.fit(graph, quick, out=tmp_path, optimizer=cj.Adagrad(0.1))
    with pytest.raises(cj.InputError, match="optimizer"):
        cj.fit(graph, quick, out=tmp_path, optimizer=cj.Adagrad(0.2))


def test_an_interrupted_export_leaves_its_directory_free(quick_model, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("conformae_jax.artifacts.exports.write_ntriples", interrupt)
        quick_model.export(tmp_path)
    assert not contents(tmp_path)


@pytest.fixture(scope="module")
def finished(graph, quick, tmp_path_factory):
    run = tmp_path_factory.mktemp("finished")
    cj.fit(graph, quick.replace(checkpoint_seconds=1000), out=run)
    return run


def test_a_finished_run_is_only_opened(graph, quick, quick_model, finished):
    saved = (finished / "model.safetensors").stat().st_mtime_ns
    assert_same_run(cj.fit(graph, quick, out=finished), quick_model)
    assert (finished / "model.safetensors").stat().st_mtime_ns == saved


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rank": 9}, r"`rank=8` \(not 9\)"),
        ({"train_fraction": 0.5}, "`train_fraction"),
        ({"epochs": 2}, "`epochs=2`"),
        ({}, "other data"),
    ],
)
def test_another_run_is_refused_by_name(graph, quick, finished, changes, message):
    before = contents(finished)
    other = graph if changes else dataclasses.replace(graph, test=graph.test[1:])
    with pytest.raises(cj.InputError, match=message):
        cj.fit(other, quick.replace(**changes), out=finished)
    assert contents(finished) == before


def test_another_seed_of_a_sparsified_graph_is_named(graph, quick, tmp_path):
    half = quick.replace(train_fraction=0.5, method="baseline", concept_prior=False, epochs=1)
    cj.fit(graph, half, out=tmp_path)
    with pytest.raises(cj.InputError, match="`seed"):
        cj.fit(graph, half.replace(seed=half.seed + 1), out=tmp_path)


@pytest.mark.parametrize("name", ["thesis.tex", "metrics.json", "run.json"])
def test_someones_files_are_refused(graph, quick, tmp_path, name):
    (tmp_path / name).write_text(json.dumps({}))
    before = contents(tmp_path)
    for out in (tmp_path, tmp_path / name):
        with pytest.raises(cj.InputError, match="`out"):
            cj.fit(graph, quick, out=out)
    assert contents(tmp_path) == before


def test_a_run_in_progress_is_refused(graph, quick, tmp_path):
    with (
        filelock.FileLock(tmp_path / ".lock"),
        pytest.raises(cj.InputError, match="Another process"),
    ):
        cj.fit(graph, quick, out=tmp_path)


@pytest.mark.slow
def test_a_full_disk_keeps_the_earlier_model(graph, quick, quick_model, tmp_path, monkeypatch):
    first = cj.fit(graph, quick.replace(epochs=2), out=tmp_path)

    def open_on_full_disk(path, mode="r", *arguments, open_file=Path.open, **options):
        if mode != "wb" or "safetensors" not in path.name:
            return open_file(path, mode, *arguments, **options)
        path.write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(Path, "open", open_on_full_disk)
        cj.fit(graph, quick, out=tmp_path)
    np.testing.assert_array_equal(cj.Model.load(tmp_path).embeddings, first.embeddings)
    assert_same_run(cj.fit(graph, quick, out=tmp_path), quick_model)
