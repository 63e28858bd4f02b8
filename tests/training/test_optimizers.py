import jax
import numpy as np
import pytest

from conformae_jax.training.optimizers import Adagrad, Adam

GRADIENTS = np.random.default_rng(0).standard_normal((4, 5), np.float32)
GRADIENTS[:, 0] = 0
STEPS = np.arange(1, len(GRADIENTS) + 1)[:, None]


def compute_updates(optimizer, gradients):
    def apply_step(state, gradient):
        return optimizer.update(gradient, state)[::-1]

    return jax.lax.scan(apply_step, optimizer.init(gradients[0]), gradients)[1]


@pytest.mark.parametrize("scale", [1.0, 1e-8])
def test_adagrad_takes_full_steps_however_small_the_gradients(scale):
    gradients = scale * GRADIENTS
    expected = -0.3 * gradients / (np.sqrt(np.cumsum(gradients**2, axis=0)) + 1e-10)
    np.testing.assert_allclose(compute_updates(Adagrad(0.3), gradients), expected, rtol=1e-5)


def test_adam_matches_its_formula():
    def compute_moving_average(values, decay):
        weights = np.tril(decay ** (STEPS - STEPS.T))
        return weights @ values / weights.sum(axis=1, keepdims=True)

    expected = (
        -0.3
        * compute_moving_average(GRADIENTS, 0.9)
        / (np.sqrt(compute_moving_average(GRADIENTS**2, 0.999)) + 1e-8)
    )
    np.testing.assert_allclose(compute_updates(Adam(0.3), GRADIENTS), expected, rtol=1e-3)
