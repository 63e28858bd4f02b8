import gc
import importlib.util
import os
from pathlib import Path

import filelock
import hypothesis
import jax
import pytest

import conformae_jax as cj
from conformae_jax.cli.main import main

# Workers and subprocesses share a GPU, of which each would otherwise reserve three quarters.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

# Compilation is most of a test's time. JAX 0.11 has no flag for the older emitters.
_EMITTER_FLAG = "--xla_cpu_use_fusion_emitters=false" if jax.__version_info__ < (0, 11) else ""
if not importlib.util.find_spec("jax_plugins"):  # An accelerator is tested with its own defaults.
    os.environ.setdefault("XLA_FLAGS", f"--xla_backend_optimization_level=1 {_EMITTER_FLAG}")

gc.set_threshold(200_000)  # As in the command: tracing makes many objects and few cycles.

hypothesis.settings.register_profile(
    "quick", derandomize=True, deadline=None, max_examples=25, database=None
)
hypothesis.settings.load_profile("quick")


@pytest.fixture(scope="module", autouse=True)
def bounded_memory_maps():
    """A compiled program takes hundreds of memory maps, and XLA crashes at Linux's 65,530."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 35_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture
def exact_products():
    """For comparing training with an oracle, as an accelerator trains in TF32 or bfloat16."""
    with jax.default_matmul_precision("highest"):
        yield


@pytest.fixture(scope="session")
def real_data():
    """The directory that holds the benchmark graphs; skips the test where there is none."""
    directory = Path(os.environ.get("CONFORMAE_DATA", "unset"))
    if not (directory / "umls.tar.gz").exists():
        pytest.skip("set CONFORMAE_DATA to a directory that holds the benchmark graphs")
    return directory


@pytest.fixture(scope="session", autouse=True)
def shared_programs(tmp_path_factory):
    """One compilation cache for all workers and subprocesses, apart from the user's own."""
    root = tmp_path_factory.getbasetemp()
    cache = (root.parent if "PYTEST_XDIST_WORKER" in os.environ else root) / "programs"
    # The command uses this subdirectory of JAX_COMPILATION_CACHE_DIR.
    jax.config.update("jax_compilation_cache_dir", str(cache / "conformae"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.3)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAX_COMPILATION_CACHE_DIR", str(cache))
        patch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.3")
        yield


@pytest.fixture(scope="session")
def demo_run(tmp_path_factory):
    """The directory of a default run on the demo. Tests must not change it."""
    root = tmp_path_factory.getbasetemp()
    run = (root.parent if "PYTEST_XDIST_WORKER" in os.environ else root) / "demo_run"
    with filelock.FileLock(f"{run}.lock"):
        assert main(["train", "--data=demo", f"--out={run}", "--noprogress"]) == 0
    return run


@pytest.fixture(scope="session")
def demo_model(demo_run):
    return cj.Model.load(demo_run)


@pytest.fixture
def conformae(capsys):
    """Runs the command in this process. Returns what it printed, or with `fails` its message."""

    def run(*arguments, fails=False):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        printed = capsys.readouterr()
        assert (status != 0) == fails, printed.err
        assert not (fails and printed.out)
        return printed.err if fails else printed.out

    return run


@pytest.fixture(scope="session")
def graph():
    return cj.load_graph("demo")


@pytest.fixture(scope="session")
def quick():
    """ConFormAE with negatives and no prior. Tests that share it share its compiled programs."""
    return cj.Config(
        rank=8,
        epochs=6,
        num_negatives=32,
        validate_every=2,
        patience=0,
        concept_prior=False,
        checkpoint_seconds=0,
        progress=False,
    )


@pytest.fixture(scope="session")
def quick_model(graph, quick):
    return cj.fit(graph, quick)


@pytest.fixture
def write(tmp_path):
    """Writes text or bytes to a new file, byte for byte, and returns its path."""

    def _write(contents, name="graph.txt"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(contents if isinstance(contents, bytes) else contents.encode())
        return path

    return _write


@pytest.fixture
def labelled():
    """Turns a graph's integer triples back into tuples of labels."""

    def _labelled(graph, triples):
        return [(graph.entities[s], graph.relations[r], graph.entities[o]) for s, r, o in triples]

    return _labelled


@pytest.fixture(params=["cpu", "gpu"])
def backend(request, monkeypatch):
    """Selects each device's form of an operation, and runs it on the device of this machine."""
    monkeypatch.setattr(jax, "default_backend", lambda: request.param)
    return request.param
