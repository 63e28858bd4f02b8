import importlib.util
import subprocess
import sys
import types
from pathlib import Path

import nbclient
import nbformat
import numpy as np
import pytest

PATH = Path(__file__).parents[2] / "experiments" / "notebooks" / "tour.ipynb"

# A model that learnt nothing has an MRR of about log(n) / n.
CHECKS = """
chance = jnp.log(graph.num_entities) / graph.num_entities
assert min(model.metrics["test"]["mrr"], valid_mrr) > 10 * chance
assert info.moved is not None
assert "packages" not in globals(), "the install cell did something"
"""


def test_no_outputs_are_committed():
    notebook = nbformat.read(PATH, as_version=4)
    nbformat.validate(notebook)
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)


@pytest.fixture
def run_install_cell(monkeypatch):
    """Runs the install cell with a mock of pip, where only `modules` are found to be installed."""
    cell = next(x for x in nbformat.read(PATH, as_version=4).cells if x.cell_type == "code")
    source, namespace = cell.source.replace('GIT_URL = ""', 'GIT_URL = "file:///repository"'), {}

    def run(run_pip, modules=()):
        with monkeypatch.context() as patch:
            patch.setattr(subprocess, "run", run_pip)
            patch.setattr(importlib.util, "find_spec", lambda name: name in modules or None)
            exec(source, namespace)

    return run


@pytest.mark.parametrize(
    ("plugin", "requirement"), [("libtpu", "jax[tpu]"), ("jax_cuda12_plugin", "jax[cuda12]")]
)
def test_installation_pins_imported_packages(run_install_cell, plugin, requirement):
    arguments = []

    def run_pip(command, **_):
        constraints = Path(command[-1].removeprefix("--constraint=")).read_text()
        arguments.extend([*command, *constraints.split()])
        return subprocess.CompletedProcess(command, 0)

    run_install_cell(run_pip, [plugin])
    assert {requirement, f"numpy=={np.__version__}", f"pytest=={pytest.__version__}"} <= {
        *arguments
    }
    assert not any(argument.startswith("pip==") for argument in arguments)


def test_upgrading_an_imported_package_requires_a_restart(run_install_cell, tmp_path, monkeypatch):
    metadata_path = tmp_path / "outdated-1.dist-info" / "METADATA"
    metadata_path.parent.mkdir()
    metadata_path.write_text("Name: outdated\nVersion: 1\n")
    metadata_path.with_name("RECORD").write_text("outdated.py,,\n")
    module = types.SimpleNamespace(__file__=str(tmp_path / "outdated.py"))
    monkeypatch.setitem(sys.modules, "outdated", module)
    monkeypatch.syspath_prepend(tmp_path)

    def run_pip(command, **_):
        if command[-1].startswith("--constraint"):
            return subprocess.CompletedProcess(command, 1)
        metadata_path.write_text("Name: outdated\nVersion: 2\n")
        return subprocess.CompletedProcess(command, 0)

    for modules in ([], ["conformae_jax"]):  # Running the cell again is no restart.
        with pytest.raises(RuntimeError, match=r"but outdated had to be upgraded.*Restart"):
            run_install_cell(run_pip, modules)


@pytest.mark.slow
def test_it_runs_on_the_cpu_and_both_models_learn(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")  # Compilation is most of the time.
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.read(PATH, as_version=4)
    (training_cell,) = (x for x in notebook.cells if "config = cj.Config()" in x.source)
    small_config = "Config(rank=32, epochs=12, prior_parts=['counts'])"
    training_cell.source = training_cell.source.replace("Config()", small_config)
    notebook.cells.append(nbformat.v4.new_code_cell(CHECKS))
    nbclient.execute(notebook, cwd=str(tmp_path), timeout=600)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert any("image/png" in output.get("data", {}) for output in outputs)
