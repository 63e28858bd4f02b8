import jax
import numpy as np
import pytest

from conformae_jax.evaluation.ranking import rank_triples
from conformae_jax.ops.index import index_triples
from conformae_jax.scorers.base import EmbeddingScores, Params, score_triples
from conformae_jax.scorers.distances import RotatE, TransE
from conformae_jax.scorers.factorizations import Reciprocal
from conformae_jax.training.trainer import Trainer

ENTITY_COUNT = 203
SCORERS = [TransE(128), RotatE(37)]


def build_equal_rows(scorer):
    """Returns parameters whose entity rows are all equal, and whose relations are the identity."""
    row = np.random.default_rng(0).standard_normal(scorer.entity_size, np.float32)
    relations = np.zeros((2, scorer.relation_size), np.float32)
    return Params(np.tile(row, (ENTITY_COUNT, 1)), relations, {}, ENTITY_COUNT)


@pytest.mark.parametrize("scorer", SCORERS, ids=str)
def test_equal_rows_tie_in_ranking(scorer):
    params = build_equal_rows(scorer)
    params = params.replace(relations=params.relations + 0.3)
    triples = np.array([[i, 0, ENTITY_COUNT - 1 - i] for i in range(ENTITY_COUNT)], np.int32)
    filter_index = index_triples(triples, ENTITY_COUNT)
    ranks = rank_triples(EmbeddingScores(scorer, params), filter_index, triples)
    np.testing.assert_array_equal(ranks, (ENTITY_COUNT + 1) / 2)


@pytest.mark.parametrize("scorer", SCORERS, ids=str)
def test_the_score_and_its_gradient_are_zero_at_distance_zero(scorer):
    def score_triple(params):
        return score_triples(scorer, params, np.array([[0, 0, 1]]))[0]

    params = build_equal_rows(scorer)
    # Integers make the expanded squared distance exactly zero.
    params = params.replace(entities=params.entities.round())
    score, gradient = jax.jit(jax.value_and_grad(score_triple))(params)
    assert score == pytest.approx(0, abs=1e-5)
    np.testing.assert_array_equal(gradient.entities, 0)
    np.testing.assert_array_equal(gradient.relations, 0)


def test_the_trainer_uses_the_initialiser_of_a_wrapped_scorer():
    params = Trainer(Reciprocal(RotatE(64)), init_scale=0.1).init(jax.random.key(0), 20, 9).params
    assert params.relations.shape == (10, 128)
    assert params.relations.std() == pytest.approx(np.pi / 3**0.5, rel=0.1)
    assert params.entities.std() == pytest.approx(0.1, rel=0.1)
