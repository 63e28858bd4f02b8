"""The distance scorers: TransE and RotatE."""

import dataclasses

import jax
import jax.numpy as jnp

from conformae_jax.scorers.base import Multiply, Scorer, Shared
from conformae_jax.scorers.factorizations import ComplEx

# Rounding can make a squared distance negative, and the gradient of `sqrt` is infinite at zero.
_MIN_SQUARED_DISTANCE = 1e-12


class DistanceScorer(Scorer):
    """A scorer whose score is the negative Euclidean distance from the query to the candidate."""

    def score_candidates(
        self, queries: jax.Array, candidates: jax.Array, multiply: Multiply
    ) -> jax.Array:
        """Expands `|q - c|²` into `|q|² + |c|² - 2 q·c`, which takes one matrix product."""
        squared_norms = jnp.sum(queries**2, axis=1)[:, None] + jnp.sum(candidates**2, axis=1)
        squared_distances = squared_norms - 2 * multiply(queries, candidates)
        return -jnp.sqrt(jnp.maximum(squared_distances, _MIN_SQUARED_DISTANCE))


@dataclasses.dataclass(frozen=True)
class TransE(DistanceScorer):
    """`score = -|s + r - o|`, in the Euclidean norm (Bordes et al. 2013)."""

    rank: int

    def query(
        self, shared: Shared, entities: jax.Array, relations: jax.Array, inverse: jax.Array
    ) -> jax.Array:
        """`s + r` predicts the object, and `o - r` the subject."""
        return entities + jnp.where(inverse, -relations, relations)


@dataclasses.dataclass(frozen=True)
class RotatE(DistanceScorer):
    """`score = -|s * exp(i r) - o|` (Sun et al. 2019), in the Euclidean norm.

    An entity's row is `[real | imaginary]`, and a relation's row holds phases in radians.
    """

    rank: int

    @property
    def entity_size(self) -> int:
        """Two reals for each complex number."""
        return 2 * self.rank

    @property
    def relation_size(self) -> int:
        """One phase for each complex number."""
        return self.rank

    def init_relations(self, key: jax.Array, row_count: int, scale: float) -> jax.Array:
        """Phases that are uniform on the circle, at any `scale`."""
        return jax.random.uniform(key, (row_count, self.rank), minval=-jnp.pi, maxval=jnp.pi)

    def query(
        self, shared: Shared, entities: jax.Array, relations: jax.Array, inverse: jax.Array
    ) -> jax.Array:
        """`s * exp(i r)` predicts the object, and `o * exp(-i r)` the subject."""
        return ComplEx(self.rank).query(shared, entities, _build_rotations(relations), inverse)

    def squared_factors(
        self, entities: jax.Array, relations: jax.Array, answers: jax.Array, inverse: jax.Array
    ) -> tuple[jax.Array, ...]:
        """The entities' squared moduli. The phases have no penalty."""
        factors = (entities, jnp.zeros_like(entities), answers)
        return ComplEx(self.rank).squared_factors(*factors, inverse)


def _build_rotations(phases: jax.Array) -> jax.Array:
    return jnp.concatenate([jnp.cos(phases), jnp.sin(phases)], axis=-1)
