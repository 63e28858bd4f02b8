"""The softmax regression of log-linear weights, on queries with importance-weighted negatives."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from conformae_jax.backend import Optimization, jit_reproducibly
from conformae_jax.ops.products import HIGHEST
from conformae_jax.reranking.scores import Weights, compute_query_weights
from conformae_jax.reranking.sources import CONTEXT_SIZE
from conformae_jax.training.optimizers import descend_gradients

_LEARNING_RATE = 0.03
_Q = 0.3


class Examples(NamedTuple):
    """Held-out queries, each with a sample of negatives.

    Attributes:
      features: float16 `[n, num_negatives, num_features]`, minus those of the answer.
      log_inclusion: `[n, num_negatives]`, the log probability that each negative is sampled.
      context: `[n, CONTEXT_SIZE]`.
      directions: int32 `[n]`.
    """

    features: jax.Array
    log_inclusion: jax.Array
    context: jax.Array
    directions: jax.Array


def compute_robust_loss(cross_entropy: jax.Array, q: float = _Q) -> jax.Array:
    """Returns `(1 - p**q) / q` (Zhang and Sabuncu 2018) for the answer's probability `p`.

    Like MRR, and unlike the log-likelihood, it is insensitive to whether an answer ranks 1,000th or
    10,000th.
    """
    return -jnp.expm1(-q * cross_entropy) / q


def fit_with_best_penalties(
    examples: Examples,
    masks: np.ndarray,
    penalties: np.ndarray,
    batches: np.ndarray,
    initial: Weights,
) -> Weights:
    """Returns `fit_weight_sets` for the row of `penalties` that ranks the left-out examples best.

    The last of `masks` has every example, and each other one leaves a fold out.
    """
    examples, left_out = jax.device_put(examples), masks[-1] & ~masks
    fits = [fit_weight_sets(examples, masks, x, batches, initial) for x in penalties]
    if len(fits) > 1:
        fits.sort(key=lambda x: -float(_sum_reciprocal_ranks(examples, left_out, batches, x)))
    return jax.device_get(fits[0])


@jit_reproducibly(optimization=Optimization.REDUCED)
def fit_weight_sets(
    examples: Examples,
    masks: jax.Array,
    penalties: jax.Array,
    batches: jax.Array,
    initial: Weights,
) -> Weights:
    """Fits a set of weights to the examples in each of `masks [num_sets, n]`, all at once."""
    tables, structure = jax.tree.flatten(initial)
    table = jnp.concatenate(tables, axis=1)
    row_penalties = penalties[np.digitize(np.arange(len(table)), [1, CONTEXT_SIZE]), None]

    def sum_losses(weight_sets: jax.Array, rows: jax.Array) -> jax.Array:
        margins = _compute_margins(examples, weight_sets, rows) - examples.log_inclusion[rows]
        cross_entropy = jnp.logaddexp(0, jax.nn.logsumexp(jnp.maximum(margins, -50), axis=-1))
        losses = jnp.mean(compute_robust_loss(cross_entropy) * masks[:, rows], axis=1)
        return losses.sum() + jnp.sum(row_penalties * weight_sets**2)

    weight_sets = jnp.broadcast_to(table, (len(masks), *table.shape))
    weight_sets = descend_gradients(sum_losses, weight_sets, batches, _LEARNING_RATE)
    ends = np.cumsum([x.shape[1] for x in tables])
    return jax.tree.unflatten(structure, jnp.split(weight_sets, ends[:-1], axis=2))


@jit_reproducibly(optimization=Optimization.REDUCED)
def _sum_reciprocal_ranks(
    examples: Examples, masks: jax.Array, batches: jax.Array, fitted: Weights
) -> jax.Array:
    """Estimates, for each of the `fitted` sets, the ranks of the examples in its mask."""
    weight_sets = jnp.concatenate(jax.tree.leaves(fitted), axis=2)

    def sum_batch(rows: jax.Array) -> jax.Array:
        is_above = _compute_margins(examples, weight_sets, rows) > 0
        ranks = 1 + jnp.sum(is_above * jnp.exp(-examples.log_inclusion[rows]), axis=-1)
        return jnp.sum(masks[:, rows] / ranks)

    return jax.lax.map(sum_batch, batches).sum()


def _compute_margins(examples: Examples, weight_sets: jax.Array, rows: jax.Array) -> jax.Array:
    """Returns `[num_sets, len(rows), num_negatives]`, each negative's score minus the answer's."""
    batch = jax.tree.map(lambda x: x[rows], examples)

    def apply_weights(table: jax.Array) -> jax.Array:
        weights = compute_query_weights(table, batch.context, batch.directions)
        return jnp.einsum("bnf,bf->bn", batch.features, weights, precision=HIGHEST)

    return jax.vmap(apply_weights)(weight_sets)
