"""The multi-class loss and the regularisers. They are independent of the scorer."""

import functools
from collections.abc import Callable, Sequence

import chex
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from conformae_jax.backend import is_accelerator
from conformae_jax.errors import InputError

Regularizer = Callable[[Sequence[jax.Array]], jax.Array]
"""`(squared_factors) -> penalties [batch]`."""

Loss = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]
"""`(scores [batch, n], targets [batch], log_weights [batch, n]) -> losses [batch]`.

`exp(log_weights)` is the number of entities that a candidate represents: one in the full softmax
and for the target, more for a sampled negative, and zero for padding.
"""

MAX_LOGITS = 2**27
"""The maximum number of logits in memory (512 MB). A larger batch is processed in chunks."""


def softmax_cross_entropy(
    scores: jax.Array, targets: jax.Array, log_weights: jax.Array
) -> jax.Array:
    """The default `Loss`: `-log softmax(scores + log_weights)[targets]`."""
    return _compute_cross_entropy(scores + log_weights, targets)


def multiclass_loss(
    queries: jax.Array,
    candidates: jax.Array,
    targets: jax.Array,
    *,
    log_inclusion: jax.Array | None = None,
    certain: jax.Array | None = None,
    dtype: DTypeLike = jnp.float32,
    max_logits: int = MAX_LOGITS,
    score_candidates: Callable[..., jax.Array] | None = None,
    loss_function: Loss = softmax_cross_entropy,
) -> jax.Array:
    """Returns `-log softmax(queries @ candidates.T)[targets]`, `[batch]` (Lacroix et al. 2018).

    When the candidates are a sample, each has the importance weight `1 / inclusion`, which makes
    the partition function an unbiased estimate of the full one.

    Args:
      queries: `[batch, size]`.
      candidates: `[num_candidates, size]`.
      targets: int `[batch]`, rows of `candidates`.
      log_inclusion: `[num_candidates]`, the log probability that each candidate is in the sample.
        Infinity excludes a row.
      certain: int `[batch]`, one more row for each query that, like its target, is always sampled.
      dtype: The type of the matrix products' operands. The rest is float32.
      max_logits: The maximum number of logits in memory.
      score_candidates: A scorer's method, which replaces `queries @ candidates.T`.
      loss_function: Replaces the softmax cross-entropy.
    """
    chex.assert_rank([queries, candidates, targets], [2, 2, 1])
    certain = targets if certain is None else certain
    multiply = functools.partial(_compute_logits, dtype)

    def compute_loss(queries: jax.Array, targets: jax.Array, certain: jax.Array) -> jax.Array:
        if score_candidates is None:
            scores = multiply(queries, candidates)
        else:
            scores = score_candidates(queries, candidates, multiply)
        log_weights = jnp.zeros_like(scores)
        if log_inclusion is not None:
            columns = jnp.arange(len(candidates))
            is_certain = (columns == targets[:, None]) | (columns == certain[:, None])
            log_weights = jnp.where(is_certain, log_weights, -log_inclusion)
        losses = loss_function(scores, targets, log_weights)
        if jnp.shape(losses) != targets.shape:
            raise InputError(
                f"The loss function returned shape {jnp.shape(losses)} for scores of shape "
                f"{scores.shape}. It must return one loss for each query, shape {targets.shape}."
            )
        return losses

    num_chunks = min(len(queries), -(-len(queries) * len(candidates) // max_logits))
    if num_chunks <= 1:
        return compute_loss(queries, targets, certain)
    rows = jnp.resize(jnp.arange(len(queries)), (num_chunks, -(-len(queries) // num_chunks)))
    compute_chunk_loss = jax.checkpoint(
        lambda rows: compute_loss(queries[rows], targets[rows], certain[rows])
    )
    return jax.lax.map(compute_chunk_loss, rows).ravel()[: len(queries)]


def n3(squared_factors: Sequence[jax.Array]) -> jax.Array:
    """The weighted nuclear 3-norm, `sum(|x|³)`, of each row, from squared moduli."""
    return sum((_compute_cubed_modulus(x).sum(-1) for x in squared_factors), jnp.zeros(()))


def l2(squared_factors: Sequence[jax.Array]) -> jax.Array:
    """The squared L2 norm, `sum(|x|²)`, of each row, from squared moduli."""
    return sum((x.sum(-1) for x in squared_factors), jnp.zeros(()))


def dura(squared_factors: Sequence[jax.Array]) -> jax.Array:
    """The duality-induced regulariser (Zhang et al. 2020), for factors of one width."""
    entities, relations, answers = squared_factors
    return ((entities + answers) * (0.5 + 1.5 * relations)).sum(-1)


@jax.custom_jvp
def _compute_cubed_modulus(x: jax.Array) -> jax.Array:
    # `x ** 1.5` is several times slower, and differentiating through `sqrt` is NaN at zero.
    return x * jnp.sqrt(x)


_compute_cubed_modulus.defjvps(lambda tangent, _, x: 1.5 * jnp.sqrt(x) * tangent)


@jax.custom_vjp
def _compute_cross_entropy(logits: jax.Array, targets: jax.Array) -> jax.Array:
    return _compute_cross_entropy_forward(logits, targets)[0]


def _compute_cross_entropy_forward(
    logits: jax.Array, targets: jax.Array
) -> tuple[jax.Array, tuple]:
    max_logit = logits.max(axis=1)
    exponentials = jnp.exp(logits - max_logit[:, None])
    total = exponentials.sum(axis=1)
    target_logit = jnp.take_along_axis(logits, targets[:, None], axis=1, mode="clip")[:, 0]
    return jnp.log(total) + max_logit - target_logit, (exponentials, total, targets)


def _compute_cross_entropy_backward(residuals: tuple, cotangent: jax.Array) -> tuple:
    # One fused pass over the logits, where autodiff makes three.
    exponentials, total, targets = residuals
    is_target = jnp.arange(exponentials.shape[1]) == targets[:, None]
    return exponentials * (cotangent / total)[:, None] - is_target * cotangent[:, None], None


_compute_cross_entropy.defvjp(_compute_cross_entropy_forward, _compute_cross_entropy_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _compute_logits(dtype: DTypeLike, queries: jax.Array, candidates: jax.Array) -> jax.Array:
    return _compute_logits_forward(dtype, queries, candidates)[0]


def _compute_logits_forward(dtype: DTypeLike, queries: jax.Array, candidates: jax.Array) -> tuple:
    queries, candidates = queries.astype(dtype), candidates.astype(dtype)
    return _multiply_matrices(queries, candidates.T), (queries, candidates)


def _compute_logits_backward(dtype: DTypeLike, residuals: tuple, cotangent: jax.Array) -> tuple:
    queries, candidates = residuals
    cotangent = cotangent.astype(dtype)
    if is_accelerator():
        return _multiply_matrices(cotangent, candidates), _multiply_matrices(cotangent.T, queries)
    # XLA's CPU product is three times slower when it contracts the first axis of its left side,
    # so the small operand is transposed beforehand. The barriers stop XLA from undoing that.
    barrier = jax.lax.optimization_barrier
    return _multiply_matrices(cotangent, candidates), barrier(
        _multiply_matrices(barrier(queries.T), cotangent)
    ).T


def _multiply_matrices(left: jax.Array, right: jax.Array) -> jax.Array:
    return jnp.matmul(left, right, preferred_element_type=jnp.float32)


_compute_logits.defvjp(_compute_logits_forward, _compute_logits_backward)
