"""Optimisers that follow optax's protocol and compare by value.

Two equal settings share one compiled epoch, whereas each new optax object compiles again.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np


class Optimizer(Protocol):
    """What every `optax.GradientTransformation` provides."""

    @property
    def init(self) -> Any:
        """`params -> state`."""

    @property
    def update(self) -> Any:
        """`(gradients, state, params) -> (updates, state)`."""


@dataclasses.dataclass(frozen=True)
class Adagrad:
    """`-learning_rate * g / (sqrt(sum(g²)) + 1e-10)`, from a sum of zero (Duchi et al. 2011).

    `optax.adagrad` starts the sum at 0.1 and adds its epsilon under the root. Either dominates the
    small initial gradients of a factorisation, which then stays at chance level.
    """

    learning_rate: float = 0.1

    def init(self, params: Any) -> Any:
        """Returns the sums of squared gradients, all zero."""
        return jax.tree.map(jnp.zeros_like, params)

    def update(self, gradients: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        """Returns the updates to add to the parameters, and the new sums."""
        sums = jax.tree.map(lambda total, g: total + g * g, state, gradients)
        updates = jax.tree.map(
            lambda g, total: -self.learning_rate * g / (jnp.sqrt(total) + 1e-10), gradients, sums
        )
        return updates, sums


@dataclasses.dataclass(frozen=True)
class Adam:
    """`optax.adam`, TuckER's optimiser."""

    learning_rate: float = 1e-3

    def init(self, params: Any) -> Any:
        """Returns the moments, all zero."""
        return self._build_transformation().init(params)

    def update(self, gradients: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        """Returns the updates to add to the parameters, and the new moments."""
        return self._build_transformation().update(gradients, state, params)

    def _build_transformation(self) -> Any:
        import optax

        return optax.adam(self.learning_rate)


def descend_gradients(
    compute_loss: Callable[[Any, Any], jax.Array], params: Any, batches: Any, learning_rate: float
) -> Any:
    """Returns `params` after a step of Adam on each of `batches`, with a cosine decay."""
    step_count = len(jax.tree.leaves(batches)[0])
    rates = np.cos(np.linspace(0, np.pi / 2, step_count, dtype=np.float32)) ** 2
    adam = Adam(learning_rate)
    return apply_steps(compute_loss, adam, (params, adam.init(params)), batches, rates)[0]


def apply_steps(
    compute_loss: Callable[[Any, Any], jax.Array],
    optimizer: Optimizer,
    carry: tuple[Any, Any],
    batches: Any,
    rates: Any,
) -> tuple[Any, Any]:
    """Returns `(params, optimizer state)` after each batch's update, scaled by its rate."""

    def apply_step(carry: tuple, step: tuple) -> tuple[tuple, None]:
        (params, state), (batch, rate) = carry, step
        updates, state = optimizer.update(jax.grad(compute_loss)(params, batch), state)
        return (jax.tree.map(lambda x, update: x + rate * update, params, updates), state), None

    return jax.lax.scan(apply_step, carry, (batches, rates))[0]
