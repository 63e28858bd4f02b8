import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import conformae_jax as cj
from conformae_jax.artifacts import termination
from conformae_jax.artifacts.directory import RunDirectory
from conformae_jax.errors import TerminatedError

# The main thread blocks SIGTERM, so it runs no Python handler, as when it waits in native code.
SIGTERM_DURING_BACKGROUND_WRITE = """
import os, signal, threading
from conformae_jax.artifacts import termination

def write():
    os.kill(os.getpid(), signal.SIGTERM)
    while True:
        try:
            termination.submit_write(lambda: None)
        except RuntimeError:  # The exit has begun.
            break
    print("written", flush=True)

termination.install_exit_handler()
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
termination.submit_write(write)
threading.Event().wait()
"""


@pytest.fixture
def received_signals():
    """Installs an application's own SIGTERM handler, and checks that it is there afterwards."""
    received = []

    def record_signal(number, frame):
        received.append(number)

    original = signal.signal(signal.SIGTERM, record_signal)
    yield received
    assert signal.signal(signal.SIGTERM, original) is record_signal


def test_sigterm_checkpoints_and_the_same_call_resumes(
    graph, quick, quick_model, tmp_path, monkeypatch, received_signals
):
    def signal_after_second_epoch(self, history):
        if len(history) == 2:
            signal.raise_signal(signal.SIGTERM)

    config = quick.replace(checkpoint_seconds=1000)
    with monkeypatch.context() as patch, pytest.raises(TerminatedError, match="epoch 3"):
        patch.setattr(RunDirectory, "write_history", signal_after_second_epoch)
        cj.fit(graph, config, out=tmp_path)
    assert (tmp_path / "checkpoints" / "train" / "3").is_dir()

    with ThreadPoolExecutor() as pool:  # A handler cannot be installed off the main thread.
        resumed = pool.submit(cj.fit, graph, config, out=tmp_path).result()
    np.testing.assert_array_equal(resumed.embeddings, quick_model.embeddings)
    assert resumed.metrics == quick_model.metrics


def test_a_signal_that_training_did_not_act_on_is_delivered_afterwards(received_signals):
    with termination.defer_sigterm():
        signal.raise_signal(signal.SIGTERM)
        assert not received_signals
    assert received_signals == [signal.SIGTERM]


def test_the_command_exits_from_native_code_after_the_background_write():
    result = subprocess.run(
        [sys.executable, "-c", SIGTERM_DURING_BACKGROUND_WRITE],
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert (result.returncode, result.stdout) == (143, "written\n")
    assert "Stopped by SIGTERM" in result.stderr
