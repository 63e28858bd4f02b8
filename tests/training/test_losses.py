import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax, softmax

from conformae_jax.training.losses import dura, l2, multiclass_loss, n3

pytestmark = pytest.mark.usefixtures("exact_products")

BATCH, CANDIDATES = 7, 11
RNG = np.random.default_rng(0)
QUERIES = RNG.standard_normal((BATCH, 4), np.float32)
TABLE = RNG.standard_normal((CANDIDATES, 4), np.float32)
TARGETS, CERTAIN = RNG.integers(CANDIDATES - 1, size=(2, BATCH))
WEIGHTS = RNG.random(BATCH, np.float32)
LOG_INCLUSION = np.append(np.log(RNG.random(CANDIDATES - 1)), np.inf)
ROWS = np.arange(BATCH)


def compute_reference(queries=QUERIES, correction=0.0):
    """Each query's loss, and the gradients of their weighted sum."""
    logits = queries.astype(float) @ TABLE.T - correction
    errors = (softmax(logits, axis=1) - np.eye(CANDIDATES)[TARGETS]) * WEIGHTS[:, None]
    return -log_softmax(logits, axis=1)[ROWS, TARGETS], errors @ TABLE, errors.T @ queries


def compute_actual(queries=QUERIES, **options):
    @jax.jit
    def compute_with_gradients(queries, table):
        loss = functools.partial(multiclass_loss, targets=jnp.asarray(TARGETS), **options)
        values, vjp = jax.vjp(loss, queries, table)
        return values, *vjp(WEIGHTS)

    return compute_with_gradients(queries, TABLE)


def assert_close(actual, expected, tolerance=1e-5):
    for actual_array, expected_array in zip(actual, expected, strict=True):
        assert actual_array.dtype == np.float32
        np.testing.assert_allclose(actual_array, expected_array, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("max_logits", [BATCH * CANDIDATES, 3 * CANDIDATES, 1])
def test_value_and_gradients_in_chunks_of_any_size(max_logits):
    assert_close(compute_actual(max_logits=max_logits), compute_reference())


@pytest.mark.parametrize("max_logits", [BATCH * CANDIDATES, 3 * CANDIDATES])
def test_a_sample_is_corrected_except_for_rows_that_are_always_sampled(max_logits):
    correction = np.tile(LOG_INCLUSION, (BATCH, 1))
    correction[ROWS, TARGETS] = correction[ROWS, CERTAIN] = 0
    actual = compute_actual(
        log_inclusion=LOG_INCLUSION, certain=jnp.asarray(CERTAIN), max_logits=max_logits
    )
    assert_close(actual, compute_reference(correction=correction))
    assert not actual[2][-1].any()


def test_bfloat16_is_close():
    actual = compute_actual(dtype="bfloat16")
    assert_close(actual, compute_reference(), tolerance=0.03)
    assert not np.allclose(actual[0], compute_reference()[0], rtol=1e-5)


def test_large_scores_do_not_overflow():
    assert_close(compute_actual(1000 * QUERIES), compute_reference(1000 * QUERIES), tolerance=1e-3)


def test_the_loss_works_under_vmap():
    batches = np.stack([QUERIES, -QUERIES])
    losses = jax.jit(jax.vmap(multiclass_loss, (0, None, None)))(batches, TABLE, TARGETS)
    assert_close(losses, [compute_reference(queries)[0] for queries in batches])


@pytest.mark.parametrize(("regularizer", "power"), [(n3, 3), (l2, 2)])
def test_regularisers_and_their_gradients_also_at_zero(regularizer, power):
    factors = np.stack([QUERIES, TABLE[:BATCH]])
    factors[:, 0] = 0

    @jax.jit
    def compute_with_gradients(factors):
        values, vjp = jax.vjp(lambda factors: regularizer(list(factors**2)), factors)
        return values, *vjp(jnp.ones(BATCH))

    magnitudes = np.abs(factors)
    expected = (
        (magnitudes**power).sum(axis=(0, 2)),
        power * np.sign(factors) * magnitudes ** (power - 1),
    )
    assert_close(compute_with_gradients(factors), expected)


def test_dura_is_the_norms_of_both_queries_and_both_entities():
    rng = np.random.default_rng(0)
    h, r, t = rng.normal(size=(3, 4, 5)) + 1j * rng.normal(size=(3, 4, 5))
    expected = 1.5 * (abs(h * r) ** 2 + abs(t * r.conj()) ** 2) + 0.5 * (abs(h) ** 2 + abs(t) ** 2)
    actual = dura([abs(x) ** 2 for x in (h, r, t)])
    np.testing.assert_allclose(actual, expected.sum(axis=1), rtol=1e-5)
