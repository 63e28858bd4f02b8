import jax
import jax.numpy as jnp
import numpy as np
import pytest

from conformae_jax.ops.sums import accumulate_counts, add_rows, gather_rows

pytestmark = pytest.mark.usefixtures("exact_products")


@pytest.mark.parametrize(
    ("row_count", "index_count"), [(5, 40), (50, 40), (5000, 9000)], ids=["few", "many", "chunks"]
)
def test_add_rows_sums_repeats_and_drops_indices_past_the_end(backend, row_count, index_count):
    rng = np.random.default_rng(0)
    table, rows = (rng.standard_normal((n, 3), np.float32) for n in (row_count, index_count))
    indices = rng.integers(row_count + 2, size=index_count)
    indices[:2] = row_count
    expected = table.astype(float)
    np.add.at(expected, indices[indices < row_count], rows[indices < row_count])
    actual = jax.jit(lambda *arguments: add_rows(*arguments))(table, indices, rows)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_the_gradient_of_gather_rows_counts_each_index(backend):
    indices = np.array([7, 2, 7, 7, 0])
    gradient = jax.grad(lambda table: gather_rows(table, indices).sum())(jnp.ones((9, 2)))
    np.testing.assert_array_equal(gradient[:, 1], np.bincount(indices, minlength=9))


@pytest.mark.parametrize("shape", [(1,), (128,), (129,), (3, 200), (5000,)])
def test_accumulate_counts_is_the_cumulative_sum(shape):
    counts = np.random.default_rng(0).integers(2**18, size=shape, dtype=np.int32)
    np.testing.assert_array_equal(jax.jit(accumulate_counts)(counts), counts.cumsum(axis=-1))
