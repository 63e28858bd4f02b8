"""Runs tour.ipynb, install cell included, in a new environment with Colab's package versions.

python3.13 experiments/notebooks/check_colab.py [--data=wn18rr] [--imported=numpy,jax,flax]

It needs a package index, and installs the commit that is checked out.
"""

import argparse
import json
import os
import subprocess
import tempfile
import venv
from pathlib import Path

_NOTEBOOK = Path(__file__).resolve().with_name("tour.ipynb")
_PREINSTALLED = (
    "jax==0.7.2 jaxlib==0.7.2 flax==0.11.2 numpy==2.1.3 scipy==1.16.3 pandas==2.2.3 "
    "pyarrow==18.1.0 matplotlib==3.10.0 ipykernel nbclient"
)


def run_notebook(directory: Path, imported: str, data: str) -> subprocess.CompletedProcess[str]:
    """Runs the notebook in a new kernel that has first imported the modules in `imported`."""
    notebook = json.loads(_NOTEBOOK.read_text())
    for cell in notebook["cells"]:
        source = "".join(cell["source"]).replace('DATA = ""', f"DATA = {data!r}")
        git_url = f"GIT_URL = {_NOTEBOOK.parents[2].as_uri()!r}"
        cell["source"] = source.replace('GIT_URL = ""', git_url)
    install_cell = next(cell for cell in notebook["cells"] if cell["cell_type"] == "code")
    install_cell["source"] = f"import {imported}\n{install_cell['source']}"
    (directory / _NOTEBOOK.name).write_text(json.dumps(notebook))
    path = f"{directory / 'bin'}{os.pathsep}{os.environ['PATH']}"
    return subprocess.run(
        [directory / "bin" / "jupyter", "execute", _NOTEBOOK.name],
        cwd=directory,
        env={**os.environ, "PATH": path, "PYTHONPATH": ""},
        stderr=subprocess.PIPE,
        text=True,
    )


def main() -> None:
    """Exits with the notebook's error, unless one requested restart resolves it."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="", help="The notebook's DATA.")
    parser.add_argument("--imported", default="numpy,pandas,matplotlib.pyplot")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        venv.create(directory, with_pip=True)
        install = [directory / "bin" / "pip", "install", "--quiet", "--no-compile"]
        subprocess.run([*install, *_PREINSTALLED.split()], check=True)
        result = run_notebook(directory, arguments.imported, arguments.data)
        if result.returncode and "had to be upgraded" in result.stderr.strip().splitlines()[-1]:
            print(result.stderr.strip().splitlines()[-1])
            result = run_notebook(directory, arguments.imported, arguments.data)
        if result.returncode:
            raise SystemExit(result.stderr)
    print("Every cell ran.")


if __name__ == "__main__":
    main()
