import jax
import numpy as np
import pytest

from conformae_jax.data.edges import build_edges
from conformae_jax.ops import index, lookups

ENTITIES, RELATIONS = 40, 3
RNG = np.random.default_rng(0)
# With repeats, and enough answers to fill several chunks. The last entity and relation have none.
TRIPLES = RNG.integers([ENTITIES - 1, RELATIONS - 1, ENTITIES - 1], size=(2000, 3))
QUERIES = RNG.permutation([*np.ndindex(ENTITIES, 2 * RELATIONS)] * 2).astype(np.int32)


@pytest.fixture(scope="module", params=[TRIPLES, TRIPLES[:0]], ids=["some facts", "no facts"])
def indexed(request):
    """The index, and each query's row of a dense table of counts."""
    subjects, relations, objects = request.param.T
    counts = np.zeros((ENTITIES, 2 * RELATIONS, ENTITIES), int)
    np.add.at(counts, (subjects, 2 * relations, objects), 1)
    np.add.at(counts, (objects, 2 * relations + 1, subjects), 1)
    return index.index_triples(request.param, ENTITIES), counts[tuple(QUERIES.T)]


def test_a_span_lists_the_distinct_answers_in_order(indexed):
    known, counts = indexed
    starts, lengths = jax.device_get(jax.jit(lookups.find_answer_spans)(known, QUERIES))
    answers = np.asarray(known.answers)
    spans = [
        answers[start:][:length].tolist() for start, length in zip(starts, lengths, strict=True)
    ]
    assert spans == [np.flatnonzero(row).tolist() for row in counts]


@pytest.mark.parametrize("range_edges", [10, 1000])
def test_building_in_ranges_gives_the_index_of_one_sort(monkeypatch, range_edges):
    triples = np.concatenate([TRIPLES, TRIPLES * [0, 1, 1] + [7, 0, 0]])  # Entity 7 is a hub.
    edges, counts = np.unique(build_edges(triples), axis=0, return_counts=True)
    monkeypatch.setattr(index, "_MIN_RANGE_EDGES", range_edges)
    offsets, *columns = jax.tree.leaves(jax.device_get(index.index_triples(triples, ENTITIES)))
    np.testing.assert_array_equal(offsets, np.searchsorted(edges[:, 0], np.arange(ENTITIES + 1)))
    np.testing.assert_array_equal(np.array(columns)[:, :-1], [*edges.T[1:], counts])


def test_count_answers(indexed):
    known, counts = indexed
    actual = jax.jit(lookups.count_answers, static_argnums=2)(known, QUERIES, ENTITIES)
    np.testing.assert_array_equal(actual, counts)


def test_find_answers(indexed):
    known, counts = indexed
    candidates = np.random.default_rng(1).integers(ENTITIES, size=(len(QUERIES), 9))
    actual = jax.jit(lookups.find_answers)(known, QUERIES, candidates)
    np.testing.assert_array_equal(actual, np.take_along_axis(counts, candidates, axis=1))


def test_mask_answers(indexed):
    known, counts = indexed
    actual = jax.jit(lookups.build_answer_mask, static_argnums=2)(known, QUERIES, ENTITIES)
    np.testing.assert_array_equal(actual, counts > 0)


def test_spans_are_found_among_the_edges_of_a_hub():
    triples = np.random.default_rng(0).integers([1, 300, 200], size=(40_000, 3))
    queries = np.stack([np.zeros(300, np.int32), 2 * np.arange(300, dtype=np.int32)], axis=1)
    _, lengths = lookups.find_answer_spans(index.index_triples(triples, 200), queries)
    np.testing.assert_array_equal(lengths, np.bincount(np.unique(triples, axis=0)[:, 1]))


def test_hide_answers(indexed):
    known, counts = indexed
    scores = np.random.default_rng(1).random(counts.shape, np.float32)
    actual = jax.jit(lookups.mask_known_answers)(scores, known, QUERIES)
    np.testing.assert_array_equal(actual, np.where(counts, -np.inf, scores))


def test_a_count_saturates_and_does_not_wrap():
    known = index.index_triples(np.tile([0, 0, 1], (2**16, 1)), 2)
    assert np.max(known.counts) == np.iinfo(known.counts.dtype).max
