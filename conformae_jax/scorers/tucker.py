"""TuckER, with its batch norm and dropout."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import linen as nn

from conformae_jax.scorers.base import Scorer, Shared


@dataclasses.dataclass(frozen=True)
class TuckER(Scorer):
    """`score = sum(W[i, j, k] * r[i] * s[j] * o[k])` (Balažević et al. 2019).

    As its authors do, it normalises and drops out the given entity and the query vector, and
    drops out the relation's matrix. It trains best with Adam.

    Attributes:
      rank: The width of both entity and relation rows.
      dropout: The rates for the given entity, the relation's matrix and the query vector.
    """

    rank: int
    dropout: tuple[float, float, float] = (0.2, 0.2, 0.3)

    def init_shared(self, key: jax.Array) -> Shared:
        """The core tensor, and the batch norms' weights and statistics."""
        rows = jnp.zeros((1, self.rank))
        return dict(_Core(self.dropout).init(key, rows, rows, jnp.zeros((1, 1), bool)))

    def query(
        self, shared: Shared, entities: jax.Array, relations: jax.Array, inverse: jax.Array
    ) -> jax.Array:
        """Uses the running statistics, and no dropout."""
        return jnp.asarray(_Core(self.dropout).apply(shared, entities, relations, inverse))

    def training_query(
        self,
        key: jax.Array,
        shared: Shared,
        entities: jax.Array,
        relations: jax.Array,
        inverse: jax.Array,
        mask: jax.Array,
    ) -> tuple[jax.Array, Shared]:
        """Uses the batch's statistics, excluding padding, and returns the new running ones."""
        queries, statistics = _Core(self.dropout).apply(
            shared, entities, relations, inverse, mask, rngs=key, mutable=["batch_stats"]
        )
        return queries, dict(statistics)


class _Core(nn.Module):
    dropout: tuple[float, float, float]

    @nn.compact
    def __call__(
        self,
        entities: jax.Array,
        relations: jax.Array,
        inverse: jax.Array,
        mask: jax.Array | None = None,
    ) -> jax.Array:
        rank, is_inference = entities.shape[-1], mask is None
        row_mask = None if mask is None else mask[:, None]

        def normalize_and_drop(x: jax.Array, rate: float) -> jax.Array:
            x = nn.BatchNorm(use_running_average=is_inference, momentum=0.9)(x, mask=row_mask)
            return nn.Dropout(rate, deterministic=is_inference)(x)

        core = self.param("core", jax.random.uniform, (rank, rank, rank), jnp.float32, -1.0, 1.0)
        entities = normalize_and_drop(entities, self.dropout[0])
        matrices = jnp.einsum("bi,ijk->bjk", relations, core)
        # One mask for the batch: drawing `batch * rank²` random bits would dominate the step.
        matrices = nn.Dropout(self.dropout[1], broadcast_dims=(0,), deterministic=is_inference)(
            matrices
        )
        matrices = jnp.where(inverse[:, :, None], matrices.mT, matrices)
        return normalize_and_drop(jnp.einsum("bj,bjk->bk", entities, matrices), self.dropout[2])
