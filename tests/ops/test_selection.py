import jax
import numpy as np
import pytest

from conformae_jax.ops.selection import select_largest


@pytest.mark.parametrize("column_count", [7, 1003])
def test_it_equals_a_stable_sort_also_with_ties_and_masked_rows(backend, column_count):
    values = np.random.default_rng(0).integers(200, size=(6, column_count)).astype(np.float32)
    values[0, :-2], values[1] = -np.inf, 1
    largest, columns = jax.jit(lambda x: select_largest(x, 7))(values)
    expected = np.argsort(-values, axis=1, kind="stable")[:, :7]
    np.testing.assert_array_equal(columns, expected)
    np.testing.assert_array_equal(largest, np.take_along_axis(values, expected, axis=1))
