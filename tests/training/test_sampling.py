import jax
import numpy as np
import pytest

from conformae_jax.training.sampling import compute_log_inclusion, sample_candidates

ROWS, BATCH, NEGATIVES, DRAWS = 211, 32, 20, 3000
RNG = np.random.default_rng(0)
# A few hubs, a tail of rare entities, and some rows that are in no triple.
TRIPLES = (200 * RNG.random((1000, 3)) ** 2).astype(np.int32)
TRIPLES = TRIPLES[TRIPLES[:, 0] != TRIPLES[:, 2]]
IDS = np.stack([RNG.permutation(TRIPLES)[:BATCH, ::2] for _ in range(DRAWS)])


def draw_samples(ids, num_negatives):
    @jax.jit
    def sample_batches(triples, ids):
        probabilities = compute_log_inclusion(
            triples, ROWS, batch_size=BATCH, num_negatives=num_negatives
        )
        draw = jax.vmap(lambda key, ids: sample_candidates(key, ids, probabilities, num_negatives))
        return probabilities, draw(jax.random.split(jax.random.key(0), len(ids)), ids)

    return jax.device_get(sample_batches(TRIPLES, ids))


@pytest.fixture(scope="module")
def samples():
    return draw_samples(IDS, NEGATIVES)


def test_inclusion_probabilities_are_the_frequencies_of_a_simulation(samples):
    log_probabilities, candidates = samples
    probabilities = np.exp(log_probabilities)
    frequencies = np.bincount(candidates.rows[candidates.rows < ROWS], minlength=ROWS) / DRAWS
    standard_errors = np.sqrt(probabilities * (1 - probabilities) / DRAWS)
    np.testing.assert_array_less(np.abs(frequencies - probabilities), 4 * standard_errors)


def test_candidates_are_distinct_and_include_the_batch(samples):
    log_probabilities, (rows, positions, log_inclusion) = samples
    is_valid = rows < ROWS
    assert (rows >= 0).all()
    assert (np.diff(rows)[is_valid[:, 1:]] > 0).all()
    assert (is_valid.sum(axis=1) >= NEGATIVES).all()
    np.testing.assert_array_equal(rows[np.arange(DRAWS)[:, None, None], positions], IDS)
    np.testing.assert_array_equal(log_inclusion[is_valid], log_probabilities[rows[is_valid]])
    np.testing.assert_array_equal(log_inclusion[~is_valid], np.inf)


def test_more_negatives_than_rows_draw_every_row_with_probability_one():
    _, candidates = draw_samples(IDS[:1], 2 * ROWS)
    np.testing.assert_array_equal(candidates.rows[0], np.arange(ROWS))
    np.testing.assert_array_equal(candidates.log_inclusion, 0)
