import jax
import numpy as np
import pytest

from conformae_jax.ops.products import multiply_rows


def multiply(left, right):
    return np.asarray(jax.jit(lambda *operands: multiply_rows(*operands))(left, right))


@pytest.mark.parametrize("size", [5, 200])
def test_the_error_is_that_of_float32_at_every_scale(backend, size):
    rng = np.random.default_rng(0)
    left, right = (
        (rng.standard_normal((n, size)) * 10.0 ** rng.integers(-12, 12, (n, 1))).astype("f")
        for n in (64, 300)
    )
    errors = abs(multiply(left, right) - left.astype(float) @ right.astype(float).T)
    bounds = abs(left).astype(float) @ abs(right).astype(float).T
    # TF32 and a single float16 term have 1e-4 to 1e-3.
    assert (errors / bounds).max() < 1e-6


def test_equal_rows_tie_and_zero_rows_score_zero(backend):
    left, right = np.random.default_rng(0).standard_normal((2, 301, 50), np.float32)
    right[::3], right[1] = right[0], 0
    products = multiply(left, right)
    assert (products[:, ::3] == products[:, :1]).all()
    assert not products[:, 1].any()


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_value_that_is_not_finite_affects_only_its_row(backend, value):
    left, right = np.random.default_rng(0).standard_normal((2, 4, 6), np.float32)
    right[2, 3] = value
    assert np.isfinite(multiply(left, right)).tolist() == [[True, True, False, True]] * 4
