import types

import jax
import jax.numpy as jnp
import pytest

import conformae_jax as cj
from conformae_jax.cli.main import run_and_report_errors
from conformae_jax.components import TrainingComponents
from conformae_jax.config import estimates
from conformae_jax.config.defaults import resolve_config
from conformae_jax.pipeline import limits, loop, search


@pytest.fixture
def set_memory(monkeypatch):
    """Mocks the accelerators and the host's memory limit."""

    def set_limits(device_bytes, device_count=1, host_bytes=1e15):
        device = types.SimpleNamespace(memory_stats=lambda: {"bytes_limit": device_bytes})
        monkeypatch.setattr(jax, "local_devices", lambda: [device] * device_count)
        monkeypatch.setattr(jax, "device_count", lambda: device_count)
        monkeypatch.setattr(jax, "local_device_count", lambda: device_count)
        monkeypatch.setattr(limits, "get_host_memory_limit", lambda: host_bytes)

    return set_limits


def test_more_devices_fit_a_sharded_table_but_not_a_replicated_core(graph, set_memory):
    large_table = resolve_config(cj.Config(rank=2**20, batch_size=1), graph)
    large_core = resolve_config(cj.Config(scorer="tucker", rank=1000, batch_size=1), graph)
    set_memory(8e9)
    with pytest.raises(cj.InputError, match=r"on each device, and the limit is 8\.0 GB.*`rank="):
        limits.check_memory_limit(large_table, graph)
    set_memory(8e9, device_count=16)
    limits.check_memory_limit(large_table, graph)
    with pytest.raises(cj.InputError, match="on each device"):
        limits.check_memory_limit(large_core, graph)


def test_host_memory_is_checked_with_an_accelerator(graph, set_memory):
    set_memory(80e9, host_bytes=4e9)
    with pytest.raises(cj.InputError, match=r"of host memory, and the limit is 4\.0 GB"):
        limits.check_memory_limit(resolve_config(cj.Config(rank=2**20, batch_size=1), graph), graph)


def test_search_skips_trials_that_exceed_device_memory(graph, set_memory, monkeypatch):
    given = cj.Config(search_seconds=1000, learning_rate=0.1, regularization=0.1, relation_loss=0)
    components = TrainingComponents(resolve_config(given, graph))
    trained_ranks = set()

    def train(components, graph, **_):
        trained_ranks.add(components.config.rank)
        return types.SimpleNamespace(history=[{"epoch": 1, "valid_mrr": 0.5}])

    monkeypatch.setattr(loop, "train_model", train)
    monkeypatch.setattr(search, "_MAX_TRIALS", 30)
    set_memory(
        estimates.estimate_memory(components.config, graph, accelerator_bytes=1e15).device_bytes
    )
    search.search_settings(components, given, graph)
    assert max(trained_ranks) == components.config.rank
    set_memory(1e15)
    search.search_settings(components, given, graph)
    assert max(trained_ranks) == 2 * components.config.rank


@pytest.mark.parametrize(
    ("cgroups", "limit_files"),
    [
        ("0::/", {"memory.max": 4096}),
        ("0::/job/step/task", {"job/memory.max": 4096, "job/step/task/memory.max": "max"}),
        ("4:memory:/docker/abc\n0::/", {"memory/memory.limit_in_bytes": 4096}),
        (
            "5:cpu,cpuacct:/other\n4:memory:/job/task",
            {
                "memory/other/memory.limit_in_bytes": 1024,
                "memory/job/memory.limit_in_bytes": 4096,
                "memory/job/task/memory.limit_in_bytes": 2**63 - 4096,
            },
        ),
    ],
    ids=["v2-container", "v2-nested", "v1-container", "v1-nested"],
)
def test_cgroup_limits_apply(tmp_path, monkeypatch, cgroups, limit_files):
    for name, text in {"cgroup": cgroups, **limit_files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(limits, "_PROCESS_CGROUPS", tmp_path / "cgroup")
    monkeypatch.setattr(limits, "_CGROUP_ROOT", tmp_path)
    assert limits.get_host_memory_limit() == 4096


def test_a_failed_allocation_prints_one_line(capsys):
    assert (
        run_and_report_errors("conformae", lambda: jnp.ones((2**24, 2**24)).block_until_ready())
        == 1
    )
    (message,) = capsys.readouterr().err.splitlines()
    assert "out of memory" in message and "Lower --batch_size" in message


def test_other_runtime_errors_propagate():
    def fail():
        raise jax.errors.JaxRuntimeError("INTERNAL: unrelated")

    with pytest.raises(jax.errors.JaxRuntimeError, match="unrelated"):
        run_and_report_errors("conformae", fail)
