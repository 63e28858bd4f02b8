import os
import shutil
import subprocess
import urllib.parse

import numpy as np
import pytest

from conformae_jax.reports.page import render_report

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--enable-logging=stderr",
    "--dump-dom",
]

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="chromium is not on PATH")


def render_in_browser(directory, html, **link):
    """Returns the page as its script left it, and what it wrote to the console."""
    path = directory / "report.html"
    path.write_text(html, encoding="utf-8")
    as_root = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    address = f"{path.as_uri()}#{urllib.parse.urlencode(link)}"
    command = [CHROMIUM, *FLAGS, *as_root, f"--user-data-dir={directory / 'profile'}", address]
    process = subprocess.run(
        command, capture_output=True, encoding="utf-8", timeout=120, check=True
    )
    return process.stdout, [line for line in process.stderr.splitlines() if ":CONSOLE" in line]


def test_search_finds_an_entitys_concept_and_markup_stays_text(markup_run, parse, tmp_path):
    html, graph = render_report(**markup_run), markup_run["graph"]
    entity = next(i for i, name in enumerate(graph.names) if "onerror" in name)
    dom, console = render_in_browser(
        tmp_path, html, search=graph.names[entity].upper(), view="community_1"
    )
    page = parse(dom)
    assert not console
    assert page.find("title")[0].text == parse(html).find("title")[0].text
    assert not page.find("img") and not page.find(id="injected")

    (view,) = (x for x in page.find(data_view=...) if "hidden" not in x.attributes)
    (row,) = (x for x in view.find("li", data_concept=...) if "hidden" not in x.attributes)
    assert int(row.attributes["data-concept"]) == markup_run["views"]["community_1"][entity]
    (result,) = view.find(class_="entities")[0].find("li")
    expected = [graph.names[entity], graph.entities[entity], row.find(class_="name")[0].text]
    assert [part.text for part in result.children] == expected
    assert len(view.find(class_="found")) == 1

    nodes = {int(x.attributes["data-node"]): x for x in page.find(data_node=...)}
    expected = markup_run["taxonomy"].memberships[:, [entity]].nonzero()[0].tolist()
    rows = {id_: node.find(class_=...)[0] for id_, node in nodes.items()}
    assert (
        sorted(id_ for id_, row in rows.items() if "match" in row.attributes["class"]) == expected
    )
    top_level = np.flatnonzero(markup_run["taxonomy"].parents < 0)
    assert [x for x in top_level if "hidden" not in nodes[x].attributes] == expected[:1]


def test_the_policy_stops_a_script_that_is_not_the_pages_own(run, parse, tmp_path):
    foreign_script = "<script>document.body.id = 'ran'</script></body>"
    html = render_report(**run | {"views": {}, "taxonomy": None}).replace("</body>", foreign_script)
    dom, console = render_in_browser(tmp_path, html, search="heart drug")
    page = parse(dom)
    assert not page.find(id="ran")
    assert ["Content Security Policy" in line for line in console] == [True]
    expected = sum("heart_drug" in label for label in run["graph"].entities)
    assert len(page.find(class_="found")) == expected
