"""A network that predicts an answer's attribute vector from that of the query's entity."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from conformae_jax.backend import jit_reproducibly
from conformae_jax.data.edges import build_edges
from conformae_jax.ops.lookups import take
from conformae_jax.ops.products import HIGHEST
from conformae_jax.ops.sums import gather_rows
from conformae_jax.training.optimizers import descend_gradients

_HIDDEN_SIZE, _BATCH_SIZE, _LEARNING_RATE = 384, 512, 0.004
_MAX_EPOCHS, _MIN_STEPS, _MAX_STEPS = 8, 40, 1200
_INITIAL_GAIN = 10.0


class Matcher(nn.Module):
    """Returns a probe, whose dot product with a candidate's vector is a logit."""

    num_relations: int

    @nn.compact
    def __call__(self, vectors: jax.Array, directions: jax.Array) -> jax.Array:
        """Returns `[batch, size]` for the query entities' `vectors [batch, size]`."""
        size, dense = vectors.shape[1], functools.partial(nn.Dense, precision=HIGHEST)
        shape = (2 * self.num_relations, 2 * _HIDDEN_SIZE + size + 1)
        rows = gather_rows(self.param("directions", nn.initializers.zeros, shape), directions)
        scale, bias, gains, gain = jnp.split(
            3 * rows, [_HIDDEN_SIZE, 2 * _HIDDEN_SIZE, 2 * _HIDDEN_SIZE + size], axis=1
        )
        hidden = nn.relu(dense(_HIDDEN_SIZE)(size**0.5 * vectors) * (1 + scale) + bias)
        residual = dense(size, kernel_init=nn.initializers.zeros)(hidden)
        return residual + _INITIAL_GAIN * (1 + gain + gains) * vectors


def train_matcher(seed: int, triples: np.ndarray, num_relations: int, vectors: np.ndarray) -> Any:
    """Returns the parameters of a `Matcher`. Each batch's answers are its negatives."""
    edges = np.random.default_rng(seed).permutation(build_edges(triples))
    step_count = np.clip(_MAX_EPOCHS * len(edges) // _BATCH_SIZE, _MIN_STEPS, _MAX_STEPS)
    order = np.random.default_rng(seed).integers(len(edges), size=(step_count, _BATCH_SIZE))
    return jax.device_get(_fit(Matcher(num_relations), seed, vectors, edges[order]))


@jit_reproducibly(static_argnums=0)
def _fit(matcher: Matcher, seed: int, vectors: jax.Array, batches: jax.Array) -> Any:
    def compute_loss(params: Any, edges: jax.Array) -> jax.Array:
        probes: Any = matcher.apply(params, take(vectors, edges[:, 0]), edges[:, 1])
        logits = probes @ take(vectors, edges[:, 2]).T
        return jnp.mean(jax.nn.logsumexp(logits, axis=1) - jnp.diagonal(logits))

    params = matcher.init(jax.random.key(seed), vectors[:1], batches[0, :1, 1])
    return descend_gradients(compute_loss, params, batches, _LEARNING_RATE)
