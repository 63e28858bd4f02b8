"""The listwise network: each candidate's features, in the context of the other candidates."""

import functools
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from conformae_jax.ops.products import HIGHEST
from conformae_jax.ops.sums import gather_rows

_WIDTH = 48


class Shortlists(NamedTuple):
    """The first stage's best candidates for each query, best first.

    Attributes:
      log_probabilities: `[batch, n]`, the first stage's softmax over the shortlist; very low for
        an unused slot.
      features: float16 `[batch, n, num_features]`.
      context: `[batch, CONTEXT_SIZE + 1]`, the features of the query.
      directions: int32 `[batch]`.
    """

    log_probabilities: jax.Array
    features: jax.Array
    context: jax.Array
    directions: jax.Array


class ListwiseNetwork(nn.Module):
    """Corrects the first stage's logits. At its initial parameters it changes nothing."""

    num_relations: int

    @nn.compact
    def __call__(self, shortlists: Shortlists, scales: jax.Array) -> jax.Array:
        """Returns logits `[batch, n]`; `scales [2, num_features]` standardises the features."""
        dense = functools.partial(nn.Dense, precision=HIGHEST)
        zeros, prior = nn.initializers.zeros, shortlists.log_probabilities
        features = jnp.clip((shortlists.features - scales[0]) * scales[1], -6, 6)
        table = self.param("directions", zeros, (2 * self.num_relations, 3 * _WIDTH))
        query_rows = gather_rows(table, shortlists.directions) + dense(
            3 * _WIDTH, kernel_init=zeros
        )(shortlists.context)
        scale, bias, readout = jnp.split(query_rows[:, None], 3, axis=-1)

        def pool_rows(rows: jax.Array) -> jax.Array:
            return jnp.sum(rows * jax.nn.softmax(0.5 * prior)[..., None], axis=1, keepdims=True)

        def project_rows(rows: jax.Array) -> jax.Array:
            outputs = dense(_WIDTH)(rows.reshape(-1, rows.shape[-1])).reshape(*prior.shape, -1)
            return outputs + dense(_WIDTH, use_bias=False, kernel_init=zeros)(pool_rows(rows))

        hidden = nn.relu(project_rows(features) * (1 + scale) + bias)
        hidden += nn.relu(project_rows(hidden))
        linear = jnp.sum(features * self.param("linear", zeros, features.shape[-1:]), axis=-1)
        return prior + linear + 0.3 * jnp.sum(hidden * readout, axis=-1)
