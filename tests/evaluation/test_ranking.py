import jax
import numpy as np
import pytest
from flax import struct
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import rankdata

from conformae_jax.errors import DivergenceError
from conformae_jax.evaluation.ranking import rank_triples, select_top_answers
from conformae_jax.ops.index import index_triples
from conformae_jax.scorers.base import EmbeddingScores, Params
from conformae_jax.scorers.factorizations import ComplEx, Reciprocal

ENTITIES, RELATIONS, FACTS = 7, 2, 30
ALL_TRIPLES = np.array(list(np.ndindex(ENTITIES, RELATIONS, ENTITIES)), np.int32)
QUERIES = np.array(list(np.ndindex(ENTITIES, 2 * RELATIONS)), np.int32)

select_answers = jax.jit(select_top_answers, static_argnames="k")


class TableScores(struct.PyTreeNode):
    """Scores read from a table `[entity, direction, answer]`."""

    table: np.ndarray

    @property
    def num_entities(self):
        return len(self.table)

    def __call__(self, queries):
        return self.table[queries[:, 0], queries[:, 1]]


def sample_facts(rng):
    """Returns a fixed number of facts, so that every index has one shape."""
    return rng.permutation(ALL_TRIPLES)[:FACTS]


def build_fact_mask(facts):
    table = np.zeros((ENTITIES, 2 * RELATIONS, ENTITIES), bool)
    for s, r, o in facts:
        table[s, 2 * r, o] = table[o, 2 * r + 1, s] = True
    return table


def rank_by_brute_force(table, facts, triples):
    fact_filter = build_fact_mask(facts)

    def rank(entity, direction, answer):
        is_candidate = ~fact_filter[entity, direction] & (np.arange(ENTITIES) != answer)
        scores = table[entity, direction]
        return rankdata(-np.append(scores[answer], scores[is_candidate]))[0]

    return [(rank(s, 2 * r, o), rank(o, 2 * r + 1, s)) for s, r, o in triples]


def build_scores(entities, num_concepts=0, scorer=ComplEx(8)):  # noqa: B008
    """Every relation is the identity, so a score is the dot product of two rows."""
    relations = np.zeros((RELATIONS + 1, scorer.relation_size), np.float32)
    relations.reshape(-1, 2, 8)[:, 0] = 1
    params = Params(entities, relations, {}, len(entities) - num_concepts, num_concepts)
    return EmbeddingScores(scorer, params)


FILTER = sample_facts(np.random.default_rng(0))
FILTER_INDEX = index_triples(FILTER, ENTITIES)
VECTORS = np.random.default_rng(0).random((ENTITIES, 16), np.float32)
SEEDS, LEVELS = st.integers(0, 2**32), st.sampled_from([1, 2, 5, 1000])


@given(SEEDS, LEVELS, st.sampled_from([3, None]))
def test_ranks_equal_brute_force_with_any_ties(seed, levels, batch_size):
    rng = np.random.default_rng(seed)
    table = rng.integers(levels, size=(ENTITIES, 2 * RELATIONS, ENTITIES)).astype(np.float32) - 1
    facts = sample_facts(rng)
    fact_filter = index_triples(facts, ENTITIES)
    ranks = rank_triples(TableScores(table), fact_filter, ALL_TRIPLES, batch_size=batch_size)
    np.testing.assert_array_equal(ranks, rank_by_brute_force(table, facts, ALL_TRIPLES))


@given(SEEDS)
def test_top_answers_are_the_best_of_the_allowed_and_unknown(seed):
    rng = np.random.default_rng(seed)
    table = rng.standard_normal((ENTITIES, 2 * RELATIONS, ENTITIES), np.float32)
    facts, allowed = sample_facts(rng), rng.random(ENTITIES) < 0.7
    fact_filter = index_triples(facts, ENTITIES)
    scores, answers = select_answers(TableScores(table), fact_filter, allowed, QUERIES, k=4)
    remaining = np.where(allowed & ~build_fact_mask(facts), table, -np.inf).reshape(-1, ENTITIES)
    np.testing.assert_array_equal(scores, -np.sort(-remaining)[:, :4])
    np.testing.assert_array_equal(
        np.take_along_axis(remaining, np.asarray(answers), axis=1), scores
    )


def test_only_the_allowed_candidate_is_returned_on_either_side():
    table = np.tile(np.arange(ENTITIES, dtype=np.float32), (ENTITIES, 2 * RELATIONS, 1))
    scores, answers = select_answers(
        TableScores(table), None, np.arange(ENTITIES) == 2, QUERIES, k=4
    )
    np.testing.assert_array_equal(answers[np.isfinite(scores)], [2] * len(QUERIES))


def test_five_equal_candidates_rank_third():
    triples = np.array([[0, 0, 1]])
    scores = TableScores(np.ones((5, 2, 5), np.float32))
    np.testing.assert_array_equal(rank_triples(scores, index_triples(triples, 5), triples), 3)


@pytest.mark.parametrize("batch_size", [1, 2, 7, None])
def test_a_hundred_entities_with_one_vector_share_their_rank(batch_size):
    rng = np.random.default_rng(0)
    entities = rng.random((137, 16), np.float32) / 10
    duplicates = rng.permutation(len(entities))[:100]
    entities[duplicates] = 1 + rng.random(16)
    triples = np.stack([duplicates, 0 * duplicates, np.roll(duplicates, 1)], axis=1)
    fact_filter = index_triples(triples, len(entities))
    ranks = rank_triples(build_scores(entities), fact_filter, triples, batch_size=batch_size)
    np.testing.assert_array_equal(ranks, (1 + 100) / 2)


def test_known_answers_that_score_higher_are_filtered():
    train, valid, test = np.array([[0, 0, 4], [0, 0, 3], [0, 0, 2]])
    scores = TableScores(np.tile(np.arange(5, dtype=np.float32), (5, 2, 1)))
    for facts, rank in [([test], 3), ([train, valid, test], 1)]:
        assert rank_triples(scores, index_triples(np.array(facts), 5), test[None])[0, 0] == rank


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("entity", [0, 1, 5], ids=["subject", "object", "other"])
def test_one_nonfinite_embedding_raises(value, entity):
    entities = VECTORS.copy()
    entities[entity, 0] = value
    with pytest.raises(DivergenceError, match="NaN or infinite"):
        rank_triples(build_scores(entities), FILTER_INDEX, np.array([[0, 0, 1]]))


def test_concepts_are_never_candidates_and_predictions_agree_with_ranks():
    scores = build_scores(np.vstack([VECTORS, 100 * VECTORS[:2]]), 2, Reciprocal(ComplEx(8)))
    table = np.repeat((VECTORS @ VECTORS.T)[:, None], 2 * RELATIONS, axis=1)
    ranks = rank_triples(scores, FILTER_INDEX, ALL_TRIPLES)
    np.testing.assert_array_equal(ranks, rank_by_brute_force(table, FILTER, ALL_TRIPLES))

    answers = np.reshape(
        select_answers(scores, FILTER_INDEX, None, QUERIES, k=ENTITIES)[1], table.shape
    )
    assert answers.max() < ENTITIES
    is_new = ~build_fact_mask(FILTER)[:, ::2].ravel()
    positions, (s, r, o) = 1 + np.argsort(answers), ALL_TRIPLES[is_new].T
    np.testing.assert_array_equal(
        ranks[is_new].T, [positions[s, 2 * r, o], positions[o, 2 * r + 1, s]]
    )


def test_no_triples_have_no_ranks():
    assert rank_triples(build_scores(VECTORS), FILTER_INDEX, ALL_TRIPLES[:0]).shape == (0, 2)
