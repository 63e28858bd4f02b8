"""Mentions, numeric vectors and nearest neighbours."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

import conformae_jax as cj
from conformae_jax.data.graph import make_empty_triples
from conformae_jax.reranking.attributes import edges, mentions, vectors


def make_graph(entity_count, **fields):
    return cj.Graph(tuple(f"e{i}" for i in range(entity_count)), (), make_empty_triples(), **fields)


def test_names_are_found_in_texts_and_in_other_names():
    rows = {
        "oak.n.01": "oak, a tree that bears Acorns",
        "red_oak.n.01": "red oak: any of several American oaks",
        "https://example.org/Acorn": "",
        "tree": "a woody plant",
        "oak.n.02": "oak, the wood",
        "東京": "",
        "tower": "東京にある塔",
    }
    found = mentions.find_mentions(list(rows), list(rows.values()))[:, :3].tolist()
    assert sorted(map(tuple, found)) == [
        (0, mentions.SAME_NAME, 4),
        (0, mentions.FIRST_MENTION, 2),
        (0, mentions.FIRST_MENTION, 3),
        (1, mentions.NAME_MENTION, 0),
        (1, mentions.NAME_MENTION, 4),
        (1, mentions.FIRST_MENTION, 0),
        (1, mentions.FIRST_MENTION, 4),
        (4, mentions.SAME_NAME, 0),
        (6, mentions.FIRST_MENTION, 5),
    ]


def test_a_name_that_most_texts_contain_is_not_a_mention():
    names = ["the", *(f"e{i}" for i in range(99))]
    assert not len(mentions.find_mentions(names, ["the thing"] * 100))


def test_the_namesake_with_the_closest_text_keeps_the_mention():
    graph = make_graph(3, names=("bank", "bank", "loan"), texts=("", "", "money from a bank"))
    text_vectors = np.array([[0, 1], [1, 0], [1, 0]], np.float32)
    triples = edges.derive_triples(graph, {"text": text_vectors}).tolist()
    assert [2, mentions.FIRST_MENTION, 1] in triples
    assert [2, mentions.FIRST_MENTION, 0] not in triples


@pytest.mark.parametrize("seed", range(5))
def test_nearest_pairs_match_sorted_distances(seed):
    rows = np.random.default_rng(seed).normal(size=(600, 5)).astype("f")
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    rows[0] = 0
    pairs = vectors.find_nearest_pairs(rows, 3, first_row=10)
    actual = np.zeros((600, 3), int)
    actual[pairs[:, 0], pairs[:, 1]] = pairs[:, 2]
    assert len(pairs) == 590 * 3
    expected = np.argsort(cdist(rows[10:], rows[1:]), axis=1)[:, 1:4] + 1
    np.testing.assert_array_equal(actual[10:], expected)


def test_a_large_table_is_searched_within_leaves(monkeypatch):
    angles = np.random.default_rng(0).uniform(0, 3, 9000)
    rows = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    exact = vectors.find_nearest_pairs(rows, 1)
    monkeypatch.setattr(vectors, "_MAX_LEAF_SIZE", 3000)
    pairs = vectors.find_nearest_pairs(rows, 1)
    assert np.mean(pairs[np.argsort(pairs[:, 0]), 2] == exact[:, 2]) > 0.99


def test_numeric_vectors_depend_on_order_and_not_on_units():
    values = np.array([*range(20), np.nan], np.float32)
    graphs = [make_graph(21, features={"x": x}) for x in (values, 1e6 * values - 5)]
    first, second = (vectors.build_vectors(x, vectors.find_knots(x))["features"] for x in graphs)
    np.testing.assert_allclose(first, second, atol=1e-4)
    assert (np.diff(first[:8] @ first[0]) < 0).all()
    assert not first[20].any()


def test_a_derived_relation_is_dropped_unless_its_pairs_are_close_in_the_graph():
    ids, rng = np.arange(2000), np.random.default_rng(0)
    siblings = np.stack([ids, 0 * ids, ids ^ 1], axis=1)
    unrelated = np.stack([ids, 0 * ids + 1, rng.permutation(ids)], axis=1)
    graph = cj.Graph(("",) * 2200, ("r",), np.stack([ids, 0 * ids, 2000 + ids // 10], axis=1))
    kept = edges.drop_uninformative_relations(0, np.concatenate([siblings, unrelated]), graph)
    np.testing.assert_array_equal(kept, siblings)
