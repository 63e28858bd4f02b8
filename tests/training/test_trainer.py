import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.special import log_softmax

from conformae_jax.errors import InputError
from conformae_jax.evaluation.ranking import rank_triples
from conformae_jax.ops.index import index_triples
from conformae_jax.scorers.base import EmbeddingScores, Params, Scorer
from conformae_jax.scorers.distances import RotatE, TransE
from conformae_jax.scorers.factorizations import ComplEx, DistMult, Reciprocal
from conformae_jax.scorers.tucker import TuckER
from conformae_jax.training.losses import l2
from conformae_jax.training.optimizers import Adam
from conformae_jax.training.sampling import compute_log_inclusion, sample_candidates
from conformae_jax.training.trainer import Trainer, TrainState

pytestmark = pytest.mark.usefixtures("exact_products")

ENTITIES, RELATIONS, RANK = 30, 3, 4
KEY = jax.random.key(0)
# Relation `r` links entity `s` to `s + r + 1`, modulo the entity count.
TRIPLES = np.array(
    [(s, r, (s + r + 1) % ENTITIES) for s, r in np.ndindex(ENTITIES, RELATIONS)], np.int32
)
# It has a repeated entity, a repeated triple, a self-loop, and a last row that is padding.
BATCH = np.array([[0, 0, 1], [1, 2, 4], [0, 0, 1], [7, 1, 7], [9, 1, 2]], np.int32)
MASK = np.arange(len(BATCH)) < 4
TRAINER = Trainer(ComplEx(RANK), regularization=0.05, batch_size=32)

step = jax.jit(Trainer.step, static_argnums=0)


def build_initial_state(trainer):
    """Weights large enough for every term of the loss to matter, made without compiling."""
    rng, scorer = np.random.default_rng(0), trainer.scorer
    params = Params(
        entities=rng.standard_normal((ENTITIES, scorer.entity_size), np.float32) / 2,
        relations=rng.standard_normal((RELATIONS + 1, scorer.relation_size), np.float32) / 2,
        shared={},
        num_entities=ENTITIES,
    )
    return TrainState(params, trainer.optimizer.init(params), jnp.int32(0))


def compute_reference_losses(trainer, params, triples):
    """Each triple's loss under ComplEx, from the whole tensor of scores."""

    def to_complex(rows):
        return rows[:, :RANK] + 1j * rows[:, RANK:]

    entities, (s, r, o) = to_complex(params.entities), triples.T
    if isinstance(trainer.scorer, Reciprocal):
        forward, backward = map(to_complex, np.split(params.relations, 2, axis=1))
    else:
        forward, backward = to_complex(params.relations), to_complex(params.relations).conj()
    power, total = 2 if trainer.regularizer is l2 else 3, 0
    for relations, edges in [(forward, (s, r, o)), (backward, (o, r, s))]:
        scores = np.einsum("si,ri,oi->sro", entities, relations, entities.conj()).real
        total -= log_softmax(scores, axis=2)[edges]
        total -= trainer.relation_loss * log_softmax(scores, axis=1)[edges]
        factors = np.abs([entities[s], relations[r], entities[o]])
        total += trainer.regularization * (factors**power).sum(axis=(0, 2))
    return total / 2


@pytest.mark.parametrize("scorer", [ComplEx(RANK), Reciprocal(ComplEx(RANK))], ids=str)
@pytest.mark.parametrize("options", [{}, {"regularizer": l2, "relation_loss": 0.7}], ids=list)
def test_the_loss_and_its_gradient_follow_the_formula(scorer, options):
    trainer = dataclasses.replace(TRAINER, scorer=scorer, **options)
    params = build_initial_state(trainer).params
    compute_gradient = jax.jit(jax.value_and_grad(trainer.loss, argnums=1, has_aux=True))
    (loss, _), gradient = compute_gradient(KEY, params, BATCH, MASK)

    def compute_expected(**tables):
        return np.mean(compute_reference_losses(trainer, params.replace(**tables), BATCH) * MASK)

    assert loss == pytest.approx(compute_expected(), rel=1e-5)
    for name in ("entities", "relations"):
        table = getattr(params, name)
        perturbation = 1e-5 * np.random.default_rng(1).standard_normal(table.shape)
        change = compute_expected(**{name: table + perturbation}) - compute_expected(
            **{name: table - perturbation}
        )
        assert np.vdot(getattr(gradient, name), 2 * perturbation) == pytest.approx(change, rel=1e-3)


def test_sparse_updates_equal_dense_ones():
    trainer = dataclasses.replace(TRAINER, num_negatives=4)
    log_inclusion = jax.jit(
        compute_log_inclusion, static_argnames=("num_rows", "batch_size", "num_negatives")
    )(TRIPLES, ENTITIES, batch_size=len(BATCH), num_negatives=4)

    @jax.jit
    def run_dense_step(key, state):
        """Differentiates and updates the whole table, with the undrawn rows out of the softmax."""
        rows = sample_candidates(jax.random.split(key)[0], BATCH[:, ::2], log_inclusion, 4).rows
        sampled_log_inclusion = jnp.where(
            jnp.isin(jnp.arange(ENTITIES), rows), log_inclusion, jnp.inf
        )
        gradient, _ = jax.grad(trainer.loss, 1, True)(
            key, state.params, BATCH, MASK, sampled_log_inclusion
        )
        updates, opt_state = trainer.optimizer.update(gradient, state.opt_state)
        return TrainState(optax.apply_updates(state.params, updates), opt_state, state.epoch)

    sparse = dense = initial = build_initial_state(trainer)
    for key in jax.random.split(KEY, 3):
        sparse, dense = (
            step(trainer, key, sparse, BATCH, MASK, log_inclusion)[0],
            run_dense_step(key, dense),
        )
    chex.assert_trees_all_close(sparse, dense, atol=1e-5)
    touched = np.any(sparse.params.entities != initial.params.entities, axis=1)
    assert touched[BATCH[:, ::2]].all()
    assert not touched.all()


def test_drawing_every_entity_is_the_full_softmax():
    sampled = dataclasses.replace(TRAINER, num_negatives=ENTITIES)
    chex.assert_trees_all_close(
        sampled.epoch(KEY, build_initial_state(sampled), TRIPLES),
        TRAINER.epoch(KEY, build_initial_state(TRAINER), TRIPLES),
        atol=1e-4,
    )


def test_an_epoch_consumes_its_state_and_follows_its_key():
    def run_epoch(seed):
        state = jax.tree.map(jnp.array, build_initial_state(TRAINER))
        new_state, _ = TRAINER.epoch(jax.random.key(seed), state, TRIPLES)
        assert state.params.entities.is_deleted()
        assert new_state.epoch == 1
        return new_state.params.entities

    np.testing.assert_array_equal(run_epoch(0), run_epoch(0))
    assert not np.allclose(run_epoch(0), run_epoch(1))


@pytest.mark.parametrize("batch_size", [32, 1000])
def test_every_triple_counts_once_whatever_the_batch_size(batch_size):
    trainer = dataclasses.replace(TRAINER, batch_size=batch_size, optimizer=optax.set_to_zero())
    state = build_initial_state(trainer)
    expected = compute_reference_losses(trainer, state.params, TRIPLES).mean()
    assert len(TRIPLES) % batch_size
    assert trainer.epoch(KEY, state, TRIPLES)[1] == pytest.approx(expected, rel=1e-5)


def test_a_step_applies_the_optax_transformation():
    optimizer = optax.chain(optax.clip_by_global_norm(0.01), optax.sgd(2.0))
    trainer = dataclasses.replace(TRAINER, optimizer=optimizer)
    before = build_initial_state(trainer)
    after, _ = step(trainer, KEY, before, BATCH, MASK)
    updates = jax.tree.leaves(jax.tree.map(np.subtract, after.params, before.params))
    assert np.linalg.norm(np.vstack(updates)) == pytest.approx(0.01 * 2.0, rel=1e-3)


def test_sparse_updates_allow_an_optimiser_for_each_table():
    labels = Params("moving", "frozen", {}, num_entities=ENTITIES)
    optimizer = optax.partition({"moving": optax.adam(0.1), "frozen": optax.sgd(0.0, 0.9)}, labels)
    trainer = dataclasses.replace(TRAINER, optimizer=optimizer, num_negatives=4)
    before = build_initial_state(trainer)
    after, _ = step(trainer, KEY, before, BATCH, MASK, np.zeros(ENTITIES, np.float32))
    np.testing.assert_array_equal(after.params.relations, before.params.relations)
    # Adam's first step is as long as its learning rate.
    np.testing.assert_allclose(abs(after.params.entities - before.params.entities)[0], 0.1, 1e-3)


def test_an_optimiser_whose_rows_share_statistics_needs_the_full_softmax():
    optimizer = optax.adafactor(0.1, min_dim_size_to_factor=2)
    trainer = dataclasses.replace(TRAINER, optimizer=optimizer)
    state = jax.eval_shape(lambda: trainer.init(KEY, ENTITIES, RELATIONS))
    chex.assert_trees_all_equal_shapes(jax.eval_shape(trainer.epoch, KEY, state, TRIPLES)[0], state)
    with pytest.raises(InputError, match="num_negatives=0"):
        jax.eval_shape(dataclasses.replace(trainer, num_negatives=4).epoch, KEY, state, TRIPLES)


@dataclasses.dataclass(frozen=True)
class ProjectedDistMult(Scorer):
    """A custom scorer with a shared weight."""

    rank: int

    def init_shared(self, key):
        return {"mix": jax.random.normal(key, (self.rank, self.rank))}

    def query(self, shared, entities, relations, inverse):
        return entities @ shared["mix"] * relations


def compute_margin_loss(scores, targets, log_weights):
    target_scores = jnp.take_along_axis(scores, targets[:, None], axis=1)
    return jnp.sum(jnp.exp(log_weights) * jax.nn.relu(1 + scores - target_scores), axis=1)


def test_a_custom_loss_replaces_the_softmax_and_receives_the_importance_weights():
    trainer = Trainer(TransE(RANK), regularization=0.0, loss_function=compute_margin_loss)
    params = build_initial_state(trainer).params
    inclusion = np.where(np.arange(ENTITIES) < 20, 0.25, np.inf)
    loss, _ = jax.jit(trainer.loss)(KEY, params, BATCH, MASK, np.log(inclusion))
    expected = 0
    for s, r, o in BATCH[MASK]:
        weights = np.where(np.isin(np.arange(ENTITIES), [s, o]), 1, 1 / inclusion)
        for entity, sign, answer in [(s, 1, o), (o, -1, s)]:
            query = params.entities[entity] + sign * params.relations[r]
            distances = np.linalg.norm(query - params.entities, axis=1)
            expected += weights @ np.maximum(1 + distances[answer] - distances, 0)
    assert loss == pytest.approx(expected / (2 * len(BATCH)), rel=1e-5)


def test_a_custom_loss_must_return_one_value_per_query():
    trainer = dataclasses.replace(TRAINER, loss_function=lambda scores, *_: scores.mean())
    with pytest.raises(InputError, match="one loss for each query"):
        jax.eval_shape(trainer.loss, KEY, build_initial_state(trainer).params, BATCH, MASK)


def test_relation_loss_rejects_a_nonlinear_scorer():
    with pytest.raises(InputError, match="`relation_loss=0`"):
        Trainer(Reciprocal(TransE(RANK)), relation_loss=0.5)


TRAINERS = {
    "RotatE, sampled, in bfloat16": Trainer(
        Reciprocal(RotatE(8)), regularization=0.0, num_negatives=8, dtype="bfloat16"
    ),
    "TuckER": Trainer(Reciprocal(TuckER(16)), Adam(0.02), regularization=0.0, init_scale=0.1),
    "custom scorer, sampled": Trainer(Reciprocal(ProjectedDistMult(16)), num_negatives=8),
    "AdamW on a schedule, sampled, in bfloat16": Trainer(
        Reciprocal(DistMult(16)),
        optax.adamw(optax.cosine_decay_schedule(0.1, 400)),
        num_negatives=8,
        dtype="bfloat16",
    ),
}


@pytest.mark.parametrize("name", TRAINERS)
def test_training_improves_mrr(name):
    trainer = dataclasses.replace(TRAINERS[name], batch_size=16)
    filter_index = index_triples(TRIPLES, ENTITIES)

    def compute_mrr(state):
        scores = EmbeddingScores(trainer.scorer, state.params)
        return np.mean(1 / rank_triples(scores, filter_index, TRIPLES))

    state = trainer.init(KEY, ENTITIES, RELATIONS)
    initial_mrr, shared = compute_mrr(state), jax.tree.map(np.array, state.params.shared)
    for key in jax.random.split(KEY, 60):
        state, _ = trainer.epoch(key, state, TRIPLES)
    assert compute_mrr(state) > 3 * initial_mrr
    assert not any(jax.tree.leaves(jax.tree.map(np.allclose, state.params.shared, shared)))
