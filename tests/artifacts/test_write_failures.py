import contextlib
import errno
import fcntl
import json
import os
import resource
import subprocess
import sys
import threading
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import conformae_jax as cj
from conformae_jax.artifacts import storage
from conformae_jax.artifacts.checkpoints import Checkpoints
from conformae_jax.config.settings import format_flags
from conformae_jax.io import files
from conformae_jax.io.writers import write_array, write_table
from conformae_jax.sweeps.comparison import compare

COMMAND_WITH_FILE_SIZE_LIMIT = """
import resource, sys
from conformae_jax.cli.main import main

sys.dont_write_bytecode = True  # The limit would truncate the .pyc files of later imports.
resource.setrlimit(resource.RLIMIT_FSIZE, (8000, 8000))
sys.exit(main())
"""

KILLED_WITH_A_LOCK_AND_NO_FLOCK = """
import errno, fcntl, os, pathlib, sys
from conformae_jax.io import files

def flock(*_):
    raise OSError(errno.ENOLCK, "No locks available")

fcntl.flock = flock
with files.claim_directory(pathlib.Path(sys.argv[1])):
    os._exit(9)
"""


@contextlib.contextmanager
def limit_file_size(max_bytes):
    original = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, original[1]))
    try:
        with mock.patch.object(sys, "dont_write_bytecode", True):
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original)


@pytest.mark.slow
def test_a_failed_checkpoint_prints_one_message_and_keeps_the_last(
    graph, quick, quick_model, tmp_path
):
    cj.fit(graph, quick.replace(epochs=2), out=tmp_path)
    flags = ["--data=demo", f"--out={tmp_path}", *format_flags(quick).split()]
    result = subprocess.run(
        [sys.executable, "-c", COMMAND_WITH_FILE_SIZE_LIMIT, "train", *flags],
        capture_output=True,
        text=True,
    )
    directory = tmp_path / "checkpoints" / "train"
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert result.stderr.endswith(f"conformae: Cannot write {directory}: File too large\n")
    assert (directory / "2").is_dir()
    resumed = cj.fit(graph, quick, out=tmp_path)
    np.testing.assert_array_equal(resumed.embeddings, quick_model.embeddings)


def test_the_last_checkpoint_overlaps_the_save_and_its_error_is_raised(
    graph, quick, tmp_path, monkeypatch
):
    is_model_saved, write_model = threading.Event(), storage.write_model

    def write_and_notify(*arguments):
        write_model(*arguments)
        is_model_saved.set()

    def fail_after_model_is_saved(*_):
        assert is_model_saved.wait(60)
        raise OSError("checkpoint failure")

    monkeypatch.setattr(storage, "write_model", write_and_notify)
    monkeypatch.setattr(Checkpoints, "_write", fail_after_model_is_saved)
    with pytest.raises(OSError, match="checkpoint failure"):
        cj.fit(graph, quick.replace(checkpoint_seconds=1000), out=tmp_path)
    assert not json.loads((tmp_path / "run.json").read_text())["finished"]
    assert cj.Model.load(tmp_path).entities == graph.entities


def test_a_failed_save_or_export_names_the_path_and_leaves_nothing(quick_model, tmp_path):
    with limit_file_size(8000), pytest.raises(OSError) as save_error:
        quick_model.save(tmp_path)
    assert str(save_error.value) == f"Cannot write {tmp_path}: File too large"
    with limit_file_size(8000), pytest.raises(OSError) as export_error:
        quick_model.export(tmp_path)
    assert str(export_error.value).startswith(f"Cannot write {tmp_path}: ")
    assert list(tmp_path.iterdir()) == [tmp_path / files.LOCK_NAME]


def test_an_array_is_written_as_npy_or_fails_with_the_cause(tmp_path):
    array = np.arange(6000, dtype=np.float32).reshape(60, 100).T
    write_array(tmp_path / "array.npy", array)
    np.testing.assert_array_equal(np.load(tmp_path / "array.npy"), array)
    with limit_file_size(8000), pytest.raises(OSError, match=r"array\.npy: File too large"):
        write_array(tmp_path / "array.npy", array)


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_the_lock_works_without_flock_and_replaces_a_stale_one(tmp_path, monkeypatch, code):
    def flock(*_):
        raise OSError(code, os.strerror(code))

    killed = subprocess.run([sys.executable, "-c", KILLED_WITH_A_LOCK_AND_NO_FLOCK, tmp_path])
    assert killed.returncode == 9
    monkeypatch.setattr(fcntl, "flock", flock)
    with (
        files.claim_directory(tmp_path),
        pytest.raises(cj.InputError, match=r"Another process.*delete .*\.lock\.owner"),
        files.claim_directory(tmp_path),
    ):
        pass
    assert not (tmp_path / ".lock.owner").exists()


@pytest.mark.parametrize("url", ["gs://bucket/run", "s3://bucket/run", Path("hdfs://host/run")])
def test_python_calls_refuse_a_url(graph, quick, quick_model, tmp_path, monkeypatch, url):
    monkeypatch.chdir(tmp_path)
    for call in (
        lambda: cj.fit(graph, quick, out=url),
        lambda: cj.Model.load(url),
        lambda: quick_model.save(url),
        lambda: quick_model.export(url),
        lambda: compare(graph, cj.Config(), Path(url)),
        lambda: write_table(url, {"column": [1]}),
    ):
        with pytest.raises(cj.InputError, match=r"is a URL.*Mount the bucket"):
            call()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "command",
    [
        "train --data=missing --out=gs://bucket/run",
        "compare --data=missing --out=gs://bucket/run",
        "export --run=missing --out=gs://bucket/run",
        "add --run=missing --triples=missing --out=gs://bucket/run",
        "evaluate --run=gs://bucket/run",
    ],
)
def test_commands_refuse_a_url_before_reading_their_input(conformae, command):
    assert "gs://bucket/run is a URL" in conformae(*command.split(), fails=True)
