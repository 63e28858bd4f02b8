import base64
import dataclasses
import hashlib
import json
import re

import numpy as np
import pytest

from conformae_jax.concepts.descriptions import describe_concepts
from conformae_jax.concepts.views import ConceptViews
from conformae_jax.data.graph import Graph
from conformae_jax.reports import catalog, maps
from conformae_jax.reports.page import MAX_RELATIONS, render_report


@pytest.fixture(scope="module")
def page(run, parse):
    return parse(render_report(**run))


def parse_search_index(page):
    return json.loads(page.find(id="index")[0].text)


def test_the_page_shows_the_metrics_and_the_settings(run, page):
    cards = page.find(id="metrics")[0].find("article")
    for card, split in zip(cards, ("test", "valid"), strict=True):
        expected = [run["metrics"][split][x] for x in ("mrr", "hits@1", "hits@3", "hits@10")]
        assert [float(x.text) for x in card.find("dd")] == pytest.approx(expected, abs=5e-4)
    tables = page.find(id="results")[0].find("tbody")
    for table, by in zip(tables, ("frequency", "side", "relation"), strict=True):
        actual = {
            x.find("th")[0].text.split()[0]: float(x.find("td")[1].text) for x in table.find("tr")
        }
        expected = {label: x["mrr"] for label, x in run["metrics"]["test"][f"by_{by}"].items()}
        assert actual == pytest.approx(expected, abs=5e-4)
    assert [x.text for x in page.find(id="settings")[0].find("code")] == run["settings"]
    lines = page.find(id="learning")[0].find("polyline")
    assert [len(x.attributes["points"].split()) for x in lines] == [6, 3, 3, 3]


@pytest.mark.parametrize("is_kept", [True, False])
def test_the_page_reports_the_prior_unseen_entities_and_measured(run, parse, is_kept):
    test = run["metrics"]["test"]
    metrics = {
        "test": {**test, "seen": {"mrr": 0.777, "num_triples": test["num_triples"] - 12}},
        "prior": {"kept": is_kept, "valid_mrr_with": 0.5, "valid_mrr_without": 0.25},
        "measured": "before facts were added",
    }
    text = parse(render_report(**{**run, "metrics": metrics})).find(id="metrics")[0].text
    assert "0.777 without the 12 triples" in text
    assert "+0.250" in text
    assert ("not kept" in text) != is_kept
    assert "measured before facts were added" in text


def test_it_lists_the_coarsest_views_and_draws_each_entity_in_its_concept(run, page):
    graph, index = run["graph"], parse_search_index(page)
    ids = [graph.entities.index(name) for name in index["names"]]
    for view, key in zip(page.find(data_view=...), ("role", "community_1"), strict=True):
        labels = run["views"][key]
        assert index["concepts"][key] == labels[ids].tolist()
        rows = view.find("li", data_concept=...)
        for row, concept in zip(rows, describe_concepts(graph, labels), strict=True):
            assert row.find(class_="name")[0].text == concept.name
            assert row.find(title="Members")[0].text == str(concept.size)
            assert graph.entities[concept.members[0]] in row.find("p")[0].text
            (node,) = view.find("g", data_concept=str(concept.id))
            assert node.attributes["class"] == row.attributes["class"]
            drawn = [ids[int(dot.attributes["data-e"])] for dot in node.find(data_e=...)]
            assert sorted(drawn) == np.flatnonzero(labels == concept.id).tolist()


def test_the_policy_allows_only_the_pages_own_style_and_script(page):
    policy = page.find("meta", http_equiv="Content-Security-Policy")[0].attributes["content"]
    rules = dict(rule.split(" ", 1) for rule in policy.split("; "))
    assert rules["default-src"] == "'none'"
    for tag in ("style", "script"):
        digest = base64.b64encode(hashlib.sha256(page.find(tag)[-1].text.encode()).digest())
        assert rules[f"{tag}-src"] == f"'sha256-{digest.decode()}'"
    assert not page.find(src=...) and not page.find(style=...)
    assert all(page.find(id=x.attributes["href"][1:]) for x in page.find(href=...))


@pytest.mark.parametrize("has_views", [True, False])
def test_labels_stay_text(markup_run, page, parse, has_views):
    escaped = parse(
        render_report(**markup_run | ({} if has_views else {"views": {}, "taxonomy": None}))
    )

    def collect_markup(page):
        return {(x.tag, name) for x in page.walk() for name in (None, *x.attributes)}

    assert collect_markup(escaped) <= collect_markup(page)
    assert len(escaped.find("script")) == len(page.find("script"))
    assert "<" not in escaped.find(id="index")[0].text
    graph, index = markup_run["graph"], parse_search_index(escaped)
    assert (tuple(index["names"]), tuple(index["labels"])) == (graph.names, graph.entities)
    assert set(graph.relations) <= {x.text for x in escaped.find("th")}
    assert [x.text for x in escaped.find(id="settings")[0].find("li")] == markup_run["settings"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("labels", [None, [0, 0, 0], [0, 1, 2], [-1, 5, 5], [-1, -1, -1]])
@pytest.mark.parametrize("history", [[], [{"epoch": 1, "loss": 0.0, "moved": 0.0}]])
def test_three_entities_with_nothing_held_out(parse, labels, history):
    html = render_report(
        graph=Graph(("a", "b", "c"), ("r",), np.array([[0, 0, 1], [1, 0, 2]], np.int32)),
        settings=[],
        metrics={},
        history=history,
        embeddings=np.zeros((3, 1), np.float32),
        views={} if labels is None else {"role": np.array(labels)},
    )
    page = parse(html)
    assert len({(x.attributes["cx"], x.attributes["cy"]) for x in page.find(data_e=...)}) == 3
    assert "no validation or test metrics" in page.text
    assert len(page.find("polyline")) == 2 * len(history)
    assert not re.search(r"\b(nan|inf|None)\b", html)


def test_a_large_graph_gives_a_small_page_that_says_what_it_left_out(make_run_arguments, parse):
    rng, size = np.random.default_rng(0), 40_000
    triples = rng.integers(0, [size, 400, size], (size, 3), np.int32)
    entities = tuple(f"http://example.org/{'long/' * 30}{i}" for i in range(size))
    graph = Graph(entities, tuple(map(str, range(400))), triples[2000:], test=triples[:2000])
    views = {key: rng.integers(-1, 1000, size) for key in ("role", "community_1")}
    html = render_report(**make_run_arguments(graph, views))
    page = parse(html)
    assert len(html.encode()) < 2.2e6
    assert len(page.find("li", data_concept=...)) == 2 * catalog.MAX_CONCEPTS
    assert len(page.find(data_e=...)) <= 2 * (maps.MAX_DOTS + 2 * catalog.MAX_CONCEPTS)
    assert len(page.find("tbody")[-1].find("tr")) == MAX_RELATIONS
    names = parse_search_index(page)["names"]
    assert len(set(names)) == len(names) < size
    assert f"Search knows {len(names):,} of the entities" in page.text


def test_descriptions_from_a_sample_agree_with_the_planted_structure(monkeypatch):
    size, type_count = 20_000, 4
    entity_types = np.arange(size) % type_count
    # Each type has a relation and a hub of its own; entity `k` is the hub of type `k`.
    to_hubs = np.stack([np.arange(size), entity_types, entity_types], axis=1).astype(np.int32)
    graph = Graph(tuple(f"e{i}" for i in range(size)), tuple("abcd"), to_hubs)
    exact = catalog.describe_view(ConceptViews(graph, {"role": entity_types}), "role")
    monkeypatch.setattr(catalog, "MAX_EXACT_TRIPLES", size // 2)
    estimated = catalog.describe_view(ConceptViews(graph, {"role": entity_types}), "role")
    assert estimated.is_estimated and not exact.is_estimated
    for actual, expected in zip(estimated.concepts, exact.concepts, strict=True):
        assert dataclasses.astuple(actual)[:3] == dataclasses.astuple(expected)[:3]
        assert actual.relations[0][:3] == expected.relations[0][:3]
        assert (entity_types[list(actual.members)] == actual.id).all()


def test_the_tree_nests_each_concept_in_its_parent_and_shows_matching_types(run, page):
    taxonomy = run["taxonomy"]
    nodes = {int(x.attributes["data-node"]): x for x in page.find(data_node=...)}
    assert sorted(nodes) == list(range(len(taxonomy)))
    for concept, node in nodes.items():
        assert node.find(title="Members")[0].text == str(taxonomy.sizes[concept])
        if (parent := taxonomy.parents[concept]) >= 0:
            assert nodes[parent].find("details")[0].find(data_node=str(concept))
    assert {x.text for x in page.find(id="tree")[0].find(class_="type")} == set(run["graph"].types)


def test_a_truncated_tree_from_a_sample_keeps_each_parent(run, parse, monkeypatch):
    monkeypatch.setattr(catalog, "MAX_EXACT_TRIPLES", 4000)
    monkeypatch.setattr(catalog, "MAX_TREE_CONCEPTS", 10)
    page = parse(render_report(**run))
    assert len(page.find(data_node=...)) == 10
    assert "The 10 largest are shown" in page.find(id="taxonomy")[0].text
