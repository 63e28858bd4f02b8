"""The command on several devices, and on two processes over loopback."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys

import numpy as np
import pytest

import conformae_jax as cj

# 410 entities and 11 concepts do not divide over two devices, or four.
SETTINGS = {"rank": 8, "num_negatives": 32, "validate_every": 2, "prior_parts": "counts"}
FLAGS = [*(f"--{name}={value}" for name, value in SETTINGS.items()), "--data=demo", "--noprogress"]

# The command, but it sends itself a signal after a given epoch, or before training for epoch 0.
SIGNALLED_COMMAND = """
import os, sys, threading
from conformae_jax.cli import main
main.set_up_process()
from conformae_jax.artifacts.directory import RunDirectory

signal_number, epoch = map(int, sys.argv[1:3])
write_history = RunDirectory.write_history

def write_and_signal(self, history):
    write_history(self, history)
    if len(history) == epoch:
        os.kill(os.getpid(), signal_number)

def signal_and_block(self):
    os.kill(os.getpid(), signal_number)
    threading.Event().wait()

RunDirectory.write_history = write_and_signal
if epoch == 0:
    RunDirectory.write_status = signal_and_block
sys.exit(main.main(sys.argv[3:]))
"""

# Opens a run on several processes, saves it again, and prints what each process sees.
LOADING_SCRIPT = """
import json, pathlib, sys
import jax
import conformae_jax as cj

run, copy, port, count, index = sys.argv[1:]
jax.distributed.initialize(f"127.0.0.1:{port}", int(count), int(index))
model = cj.Model.load(run)
model.save(copy)
links = model.predict("gut_drug_1", "treats", top_k=3)
row_count = len(model.params.entities.addressable_data(0))
result = {"row_count": row_count, "objects": [link.object for link in links]}
pathlib.Path(run, f"result-{index}.json").write_text(json.dumps(result))
"""


@pytest.fixture
def reserve_port():
    """Binds ports without listening, so that only a coordinator that names one can use it."""
    with contextlib.ExitStack() as stack:

        def reserve():
            reservation = stack.enter_context(socket.socket())
            reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            reservation.bind(("127.0.0.1", 0))
            return reservation.getsockname()[1]

        yield reserve


def start_command(out, *flags, devices=1, signal_at=None):
    program = ["-c", SIGNALLED_COMMAND, *map(str, signal_at)] if signal_at else ["-mconformae_jax"]
    return start_python(*program, "train", f"--out={out}", *FLAGS, *flags, devices=devices)


def start_python(*arguments, devices=1):
    command = [sys.executable, *map(str, arguments)]
    environment = {**os.environ, "JAX_NUM_CPU_DEVICES": str(devices), "JAX_PLATFORMS": "cpu"}
    environment = {name: x for name, x in environment.items() if "proxy" not in name.lower()}
    return subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


def start_hosts(out, port, *flags, signals_at=(None, None)):
    hosts = [f"--coordinator=127.0.0.1:{port}", f"--num_processes={len(signals_at)}"]
    return [
        start_command(out, *hosts, f"--process_id={index}", *flags, signal_at=signal_at)
        for index, signal_at in enumerate(signals_at)
    ]


def wait_for_exit(*processes, status=0):
    try:
        printed = [process.communicate(timeout=300) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert all(process.returncode == status for process in processes), printed
    return printed


def test_sigterm_before_training_stops_a_distributed_process(tmp_path, reserve_port):
    processes = start_hosts(tmp_path, reserve_port(), signals_at=[(signal.SIGTERM.value, 0)])
    ((_, log),) = wait_for_exit(*processes, status=143)
    assert "Stopped by SIGTERM" in log and "Traceback" not in log


@pytest.mark.slow
def test_a_run_resumes_after_sigterm_and_sigkill_on_any_devices(tmp_path, reserve_port):
    flags = ["--patience=0", "--epochs=6", "--train_on_all"]
    # Only the second host gets the signal, during epoch 2, and no checkpoint is due.
    signals_at = (None, (signal.SIGTERM.value, 1))
    pair = start_hosts(
        tmp_path, reserve_port(), *flags, "--checkpoint_seconds=1000", signals_at=signals_at
    )
    for _, log in wait_for_exit(*pair, status=143):
        assert "a checkpoint of epoch 2." in log and "Traceback" not in log

    flags.append("--checkpoint_seconds=0")
    killed = start_command(tmp_path, *flags, devices=4, signal_at=(signal.SIGKILL.value, 4))
    ((_, log),) = wait_for_exit(killed, status=-signal.SIGKILL)
    assert "4 x cpu" in log and "Resuming from epoch 2." in log
    (first, log), (second, _) = wait_for_exit(*start_hosts(tmp_path, reserve_port(), *flags))
    assert "Resuming from epoch 4." in log
    assert "2 hosts" in log and "mrr" in first and "mrr" not in second

    config = cj.Config(**SETTINGS, epochs=6, patience=0, train_on_all=True, progress=False)
    single_host, multi_host = cj.fit(cj.load_graph("demo"), config), cj.Model.load(tmp_path)
    np.testing.assert_allclose(multi_host.embeddings, single_host.embeddings, atol=1e-2)
    np.testing.assert_array_equal(multi_host.roles, single_host.roles)
    test = json.loads((tmp_path / "metrics.json").read_text())["test"]
    assert test["mrr"] == pytest.approx(single_host.metrics["test"]["mrr"], abs=5e-3)


@pytest.mark.slow
def test_shards_are_repaired_and_open_on_any_number_of_processes(tmp_path, reserve_port):
    run, copy, flags = tmp_path / "run", tmp_path / "copy", ["--noconcept_prior", "--epochs=3"]
    wait_for_exit(*start_hosts(run, reserve_port(), *flags))
    expected = cj.Model.load(run)
    _, second_shard = sorted(run.glob("entities-*.safetensors"))

    second_shard.unlink()  # Only the second process reads it, and both must rebuild the model.
    for _, log in wait_for_exit(*start_hosts(run, reserve_port(), *flags)):
        assert "it is rebuilt" in log
    (run / "report.html").unlink()
    (_, log), _ = wait_for_exit(*start_hosts(run, reserve_port(), *flags))
    assert "Rewriting report.html" in log

    arguments = ("-c", LOADING_SCRIPT, run, copy, reserve_port(), 3)
    wait_for_exit(*(start_python(*arguments, index, devices=2) for index in range(3)))
    objects = [link.object for link in expected.predict("gut_drug_1", "treats", top_k=3)]
    for index in range(3):
        result = json.loads((run / f"result-{index}.json").read_text())
        assert result == {"row_count": -(-len(expected.params.entities) // 6), "objects": objects}
    assert len(list(copy.glob("entities-*.safetensors"))) == 3
    np.testing.assert_array_equal(cj.Model.load(copy).params.entities, expected.params.entities)
    # The reports from 2 and from 3 processes must equal that from the whole table.
    cj.Model.load(copy).save(tmp_path / "whole")
    whole = (tmp_path / "whole" / "report.html").read_text()
    assert whole == (copy / "report.html").read_text() == (run / "report.html").read_text()
