"""What every scorer must do, checked against its formula written out in NumPy."""

import dataclasses
import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax

from conformae_jax.concepts.e_steps import assign_concepts
from conformae_jax.scorers.base import EmbeddingScores, Params, Scorer, score_triples
from conformae_jax.scorers.distances import RotatE, TransE
from conformae_jax.scorers.factorizations import CP, ComplEx, DistMult, Reciprocal
from conformae_jax.scorers.tucker import TuckER
from conformae_jax.training.trainer import Trainer

pytestmark = pytest.mark.usefixtures("exact_products")

RANK, ENTITIES, CONCEPTS, RELATIONS = 3, 6, 2, 2
TRIPLES = np.array(list(np.ndindex(ENTITIES, RELATIONS, ENTITIES)), np.int32)
QUERIES = np.array(list(np.ndindex(ENTITIES, 2 * RELATIONS)), np.int32)


@dataclasses.dataclass(frozen=True)
class Rescal(Scorer):
    """A custom scorer: a matrix for each relation."""

    rank: int

    @property
    def relation_size(self):
        return self.rank**2

    def query(self, shared, entities, relations, inverse):
        matrices = relations.reshape(-1, self.rank, self.rank)
        matrices = jnp.where(inverse[:, :, None], matrices.mT, matrices)
        return jnp.einsum("bi,bij->bj", entities, matrices)


@dataclasses.dataclass(frozen=True)
class EncodedDistMult(DistMult):
    """A custom scorer that encodes its candidates with a shared weight."""

    def init_shared(self, key):
        return {"projection": jax.random.normal(key, (self.rank, self.rank))}

    def encode_candidates(self, shared, rows):
        return jnp.tanh(rows @ shared["projection"])


def to_complex(row):
    return row[:RANK] + 1j * row[RANK:]


def score_tucker(shared, s, r, o):
    # Each of two untrained batch norms divides by the root of a unit variance and its epsilon.
    return np.einsum("ijk,i,j,k", shared["params"]["core"], r, s, o) / (1 + 1e-5)


SCORES = {
    DistMult: lambda _, s, r, o: np.sum(s * r * o),
    ComplEx: lambda _, s, r, o: np.sum(to_complex(s) * to_complex(r) * to_complex(o).conj()).real,
    CP: lambda _, s, r, o: np.sum(s[:RANK] * r * o[RANK:]),
    TuckER: score_tucker,
    Rescal: lambda _, s, r, o: s @ r.reshape(RANK, RANK) @ o,
    TransE: lambda _, s, r, o: -np.linalg.norm(s + r - o),
    RotatE: lambda _, s, r, o: -np.linalg.norm(to_complex(s) * np.exp(1j * r) - to_complex(o)),
    EncodedDistMult: lambda shared, s, r, o: (s * r) @ np.tanh(o @ shared["projection"]),
}
FACTORS = {
    ComplEx: lambda s, r, o: map(to_complex, (s, r, o)),
    CP: lambda s, r, o: (s[:RANK], r, o[RANK:]),
    RotatE: lambda s, r, o: (to_complex(s), 0 * r, to_complex(o)),
}


@dataclasses.dataclass
class Case:
    scorer_class: type
    scorer: Scorer
    params: Params

    def get_rows(self, entity, direction, answer):
        """The rows of the subject, the relation and the object that the formula takes."""
        entity_row, answer_row = self.params.entities[[entity, answer]]
        relation, inverse = self.params.relations[direction // 2], direction % 2
        if isinstance(self.scorer, Reciprocal):
            return entity_row, np.split(relation, 2)[inverse], answer_row
        return (answer_row, relation, entity_row) if inverse else (entity_row, relation, answer_row)

    def compute_score(self, *edge):
        return SCORES[self.scorer_class](self.params.shared, *self.get_rows(*edge))


@pytest.fixture(
    scope="module",
    params=[
        (scorer_class, reciprocal)
        for scorer_class in SCORES
        for reciprocal in (False, True)
        if reciprocal or scorer_class is not EncodedDistMult
    ],
    ids=lambda param: "reciprocal " * param[1] + param[0].__name__,
)
def case(request):
    scorer_class, reciprocal = request.param
    scorer = Reciprocal(scorer_class(RANK)) if reciprocal else scorer_class(RANK)
    rng = np.random.default_rng(0)
    params = Params(
        entities=rng.standard_normal((ENTITIES + CONCEPTS, scorer.entity_size), np.float32),
        relations=rng.standard_normal((RELATIONS + 1, scorer.relation_size), np.float32),
        shared=jax.device_get(scorer.init_shared(jax.random.key(0))),
        num_entities=ENTITIES,
        num_concepts=CONCEPTS,
    )
    return Case(scorer_class, scorer, params)


def test_both_sides_score_every_entity_and_no_concept_by_the_formula(case):
    scores = jax.jit(EmbeddingScores.__call__)(EmbeddingScores(case.scorer, case.params), QUERIES)
    expected = [
        [case.compute_score(*query, answer) for answer in range(ENTITIES)] for query in QUERIES
    ]
    np.testing.assert_allclose(scores, expected, atol=1e-5)


def test_triples_score_by_the_formula_in_a_batch_and_under_vmap(case):
    @jax.jit
    def score_batched_and_vmapped(params):
        score_each = jax.vmap(lambda triple: score_triples(case.scorer, params, triple[None])[0])
        return score_triples(case.scorer, params, TRIPLES), score_each(TRIPLES)

    expected = [case.compute_score(s, 2 * r, o) for s, r, o in TRIPLES]
    np.testing.assert_allclose(
        score_batched_and_vmapped(case.params), [expected, expected], atol=1e-5
    )


def test_the_gradient_is_the_formulas(case):
    def score_one_triple(params):
        return score_triples(case.scorer, params, np.array([[0, 1, 2]]))[0]

    def compute_reference(name, table):
        params = case.params.replace(**{name: table})
        return dataclasses.replace(case, params=params).compute_score(0, 2, 2)

    gradient = jax.jit(jax.grad(score_one_triple))(case.params)
    for name in ("entities", "relations"):
        table = getattr(case.params, name)
        steps = 1e-6 * np.eye(table.size).reshape(-1, *table.shape)
        differences = [
            compute_reference(name, table + step) - compute_reference(name, table - step)
            for step in steps
        ]
        slopes = np.reshape(differences, table.shape) / 2e-6
        np.testing.assert_allclose(getattr(gradient, name), slopes, atol=1e-5)


def test_the_loss_and_the_e_step_use_the_formula(case):
    trainer = Trainer(case.scorer, regularization=0.0)
    rows = range(ENTITIES + CONCEPTS)
    isa_scores = [[case.compute_score(e, 2 * RELATIONS, row) for row in rows] for e in rows]
    expected_concepts = np.argmax(np.array(isa_scores)[:ENTITIES, ENTITIES:], axis=1)
    np.testing.assert_array_equal(assign_concepts(case.scorer, case.params), expected_concepts)
    if case.scorer_class is not TuckER:  # Its training queries use dropout and batch statistics.
        batch, mask = np.array([[0, 1, 2]]), np.ones(1, bool)
        loss, _ = jax.jit(trainer.loss)(jax.random.key(0), case.params, batch, mask)
        scores = [[case.compute_score(*query, row) for row in rows] for query in [(0, 2), (2, 3)]]
        assert loss == pytest.approx(-log_softmax(scores, axis=1)[[0, 1], [2, 0]].mean(), rel=1e-5)


def test_is_linear_agrees_with_the_formula(case):
    s, r, o = case.get_rows(0, 2, 1)
    score = functools.partial(SCORES[case.scorer_class], case.params.shared)
    is_linear = np.allclose([score(s, 2 * r, o), score(s, r, 2 * o)], 2 * score(s, r, o))
    assert case.scorer.is_linear == is_linear


def test_the_regulariser_sees_the_factors_of_the_score(case):
    edges = np.array([[0, 2, 1], [3, 1, 4]])
    entity_row, answer_row = case.params.entities[edges[:, ::2].T]
    squares = jax.jit(case.scorer.squared_factors)(
        entity_row, case.params.relations[edges[:, 1] // 2], answer_row, edges[:, 1:2] % 2 == 1
    )
    factors = FACTORS.get(case.scorer_class, lambda *rows: rows)
    expected = [np.abs(np.concatenate([*factors(*case.get_rows(*edge))])) ** 2 for edge in edges]
    np.testing.assert_allclose(np.sort(np.hstack(squares)), np.sort(expected), rtol=1e-5)


def test_training_keeps_the_shapes_of_the_queries_and_the_shared_state(case):
    shared = case.params.shared
    rows = (case.params.entities[:2], case.params.relations[:2], np.array([[False], [True]]))
    queries, updates = jax.eval_shape(
        case.scorer.training_query, jax.random.key(0), shared, *rows, np.ones(2, bool)
    )
    assert queries.shape == (2, case.scorer.entity_size)
    chex.assert_trees_all_equal_shapes_and_dtypes({**shared, **updates}, shared)


def test_equal_scorers_share_compiled_programs(case):
    copy = dataclasses.replace(case.scorer)
    assert copy is not case.scorer
    assert len({copy, case.scorer}) == 1
    assert sum(case.scorer == scorer_class(RANK) for scorer_class in SCORES) <= 1
