import dataclasses

import numpy as np
import pytest

from conformae_jax.inference.discovery import listing, search


@pytest.fixture
def query_counts(monkeypatch):
    """Lets a search of the demo stop early, and records the queries of each pass."""
    counts, summarize = [], search.summarize_edges

    def record(scores, known, edges, *depth):
        counts.append(len(edges))
        return summarize(scores, known, edges, *depth)

    monkeypatch.setattr(search, "summarize_edges", record)
    for name, value in {
        "_BATCHES_PER_STEP": 1,
        "_FIRST_CHECK_COUNT": 1,
        "_MIN_SKIPPED_COUNT": 0,
    }.items():
        monkeypatch.setattr(search, name, value)
    return counts


@pytest.mark.parametrize("max_per_entity", [None, 2])
def test_an_inexact_search_finds_nearly_all_of_the_exact_links(
    quick_model, query_counts, max_per_entity
):
    expected, actual = (
        {link[:3] for link in quick_model.discover(max_per_entity=max_per_entity, exact=exact)}
        for exact in (True, False)
    )
    assert len(actual) == 100 and len(actual & expected) >= 95


def test_the_estimate_of_missed_links_decides_when_to_stop(quick_model, query_counts, monkeypatch):
    def count_queries(missed_count, exact=False):
        monkeypatch.setattr(search.LinkSearch, "_estimate_missed_count", lambda *_: missed_count)
        query_counts.clear()
        assert len(quick_model.discover(exact=exact)) == 100
        return sum(query_counts)

    monkeypatch.setattr(search, "_MAX_CHANGED_FRACTION", 1)
    assert count_queries(5) < min(count_queries(6), count_queries(0, exact=True))


def test_stored_links_are_unknown_and_ordered(quick_model, labelled):
    triples, probabilities = listing.select_stored_links(quick_model, 5)
    graph = quick_model.graph
    assert len(triples) == 5 and not {*labelled(graph, triples)} & {*labelled(graph, graph.facts)}
    assert probabilities.tolist() == sorted(probabilities, reverse=True)
    assert not len(listing.select_stored_links(quick_model.replace(calibration=None), 5)[0])


def test_a_stored_link_is_dropped_once_its_query_has_a_first_answer(quick_model):
    graph = quick_model.graph
    is_first = quick_model.query_counts.count_answers(graph.valid * [1, 2, 1]) == 0
    subject, relation, _ = graph.valid[is_first][0]
    links = {"links": np.array([[subject, relation, subject]]), "link_probabilities": np.ones(1)}
    model = quick_model.replace(calibration=dataclasses.replace(quick_model.calibration, **links))
    assert len(listing.select_stored_links(model, 5)[0]) == 1
    assert not len(listing.select_stored_links(model.replace(trained_splits=("valid",)), 5)[0])
    assert not len(model.calibration.drop_links(graph.valid[is_first][:1]).links)
