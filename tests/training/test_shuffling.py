import jax
import numpy as np
import pytest

from conformae_jax.training.shuffling import ROUND_COUNT, permute_indices


def draw_orders(size, order_count):
    """Random words serve as keys, so that only the permutation is compiled."""
    keys = np.random.default_rng(0).integers(2**32, size=(order_count, ROUND_COUNT, 2), dtype="u4")
    permute = jax.vmap(lambda round_keys: permute_indices(round_keys, np.arange(size), size))
    return np.asarray(jax.jit(permute)(keys))


@pytest.mark.parametrize("size", [1, 7, 90])
def test_every_index_appears_once_and_is_equally_likely_at_each_position(size):
    orders = draw_orders(size, 100 * size)
    assert (np.sort(orders) == np.arange(size)).all()
    counts = np.bincount((orders + size * np.arange(size)).ravel())
    assert np.abs(counts - 100).max() < 50  # Five standard deviations.


def test_sorted_input_is_mixed_as_by_a_uniform_permutation():
    size, batch_size, group_count = 100_003, 250, 20
    for order in draw_orders(size, 4):
        assert (np.sort(order) == np.arange(size)).all()
        # A group is a relation of a sorted file. Its count in a batch must be nearly binomial.
        groups = order[:-3].reshape(-1, batch_size) * group_count // size
        counts = (groups[..., None] == np.arange(group_count)).sum(axis=1)
        variance = batch_size / group_count * (1 - 1 / group_count)
        assert counts.var() == pytest.approx(variance, rel=0.1)
        batches = np.argsort(order) // batch_size
        for distance in (1, 256):
            shared_count = np.sum(batches[distance:] == batches[:-distance])
            assert shared_count == pytest.approx(batch_size, rel=0.3)
