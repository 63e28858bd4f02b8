import doctest
import importlib
import pkgutil
import re
import shlex
import shutil
from pathlib import Path

import pytest

import conformae_jax as cj
from conformae_jax.config import defaults

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"^```(python|sh)\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


@pytest.mark.parametrize(
    "name", ["README.md", *(f"docs/{x}.md" for x in ("guide", "api", "extending", "scorers"))]
)
def test_the_examples_run(name, conformae, demo_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if name == "docs/guide.md":  # `cli/test_defaults.py` has a whole default run on one file.
        select_settings, short = (
            defaults._select_default_settings,
            {"concept_prior": False, "epochs": 4},
        )
        monkeypatch.setattr(
            defaults, "_select_default_settings", lambda *x: select_settings(*x) | short
        )
    else:  # Their default run on the demo then only has to be opened.
        shutil.copytree(demo_run, "runs/demo" if name == "README.md" else "run")
    namespace, count = {"__name__": __name__}, 0
    for language, code in blocks(ROOT / name):
        if language == "python":
            exec(compile(code, name, "exec"), namespace)
            count += 1
        for command in re.findall(r"(?:^|&& )conformae (.*)", code, re.M):
            assert conformae(*shlex.split(command, comments=True))
            count += 1
    assert count


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    text = page.read_text(encoding="utf-8")
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in titles]


def test_the_docstrings_examples_hold():
    names = [x.name for x in pkgutil.walk_packages(cj.__path__, "conformae_jax.")]
    modules = [importlib.import_module(name) for name in names if not name.endswith("__main__")]
    results = [doctest.testmod(module) for module in modules]
    assert sum(x.attempted for x in results) > 0
    assert not sum(x.failed for x in results)


def test_every_public_name_exists_and_is_in_the_api_page():
    page = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    for name in cj.__all__:
        assert getattr(cj, name).__name__ == name
        assert re.search(rf"[`.]{name}\b", page)
