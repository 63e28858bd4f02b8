import chex
import jax
import numpy as np
import pytest

from conformae_jax.scorers.tucker import TuckER

pytestmark = pytest.mark.usefixtures("exact_products")

RANK, BATCH, VALID_COUNT = 4, 12, 8
KEY = jax.random.key(0)
NO_DROPOUT = TuckER(RANK, dropout=(0.0, 0.0, 0.0))
ENTITIES, RELATIONS = np.random.default_rng(0).standard_normal((2, BATCH, RANK), np.float32)
INVERSE = np.arange(BATCH)[:, None] % 2 == 1
MASK = np.arange(BATCH) < VALID_COUNT

training_query = jax.jit(TuckER.training_query, static_argnums=0)


@pytest.fixture(scope="module")
def shared():
    return jax.jit(NO_DROPOUT.init_shared)(KEY)


def standardize(rows):
    return (rows - rows.mean(axis=0)) / np.sqrt(rows.var(axis=0) + 1e-5)


def test_training_normalises_by_the_unpadded_rows_of_the_batch(shared):
    queries, updates = training_query(NO_DROPOUT, KEY, shared, ENTITIES, RELATIONS, INVERSE, MASK)
    core, normalized = shared["params"]["core"], standardize(ENTITIES[:VALID_COUNT])
    objects = np.einsum("ijk,bi,bj->bk", core, RELATIONS[:VALID_COUNT], normalized)
    subjects = np.einsum("ijk,bi,bk->bj", core, RELATIONS[:VALID_COUNT], normalized)
    expected = standardize(np.where(INVERSE[:VALID_COUNT], subjects, objects))
    np.testing.assert_allclose(queries[:VALID_COUNT], expected, atol=1e-4)
    running = updates["batch_stats"]["BatchNorm_0"]
    np.testing.assert_allclose(
        running["mean"], 0.1 * ENTITIES[:VALID_COUNT].mean(axis=0), atol=1e-6
    )
    np.testing.assert_allclose(
        running["var"], 0.9 + 0.1 * ENTITIES[:VALID_COUNT].var(axis=0), atol=1e-6
    )


def test_padding_changes_nothing(shared):
    def compute_queries(padding):
        entities = np.where(MASK[:, None], ENTITIES, np.float32(padding))
        queries, updates = training_query(
            TuckER(RANK), KEY, shared, entities, RELATIONS, INVERSE, MASK
        )
        return queries[:VALID_COUNT], updates

    chex.assert_trees_all_equal(compute_queries(0), compute_queries(100))


def test_dropout_follows_the_key_and_is_off_outside_training(shared):
    rows = (shared, ENTITIES, RELATIONS, INVERSE)
    first, second = (training_query(TuckER(RANK), k, *rows, MASK)[0] for k in jax.random.split(KEY))
    assert not np.allclose(first, second)
    query = jax.jit(TuckER.query, static_argnums=0)
    np.testing.assert_array_equal(query(TuckER(RANK), *rows), query(NO_DROPOUT, *rows))
