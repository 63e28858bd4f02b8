"""The tensor factorisations: DistMult, ComplEx and CP."""

import dataclasses

import jax
import jax.numpy as jnp

from conformae_jax.scorers.base import Multiply, Scorer, Shared


@dataclasses.dataclass(frozen=True)
class DistMult(Scorer):
    """`score = sum(s * r * o)` (Yang et al. 2015)."""

    rank: int

    def query(
        self, shared: Shared, entities: jax.Array, relations: jax.Array, inverse: jax.Array
    ) -> jax.Array:
        """The same on both sides, since the score is symmetric."""
        return entities * relations


@dataclasses.dataclass(frozen=True)
class ComplEx(Scorer):
    """`score = Re(sum(s * r * conj(o)))` (Trouillon et al. 2016). A row is `[real | imaginary]`."""

    rank: int

    @property
    def entity_size(self) -> int:
        """Two reals for each complex number."""
        return 2 * self.rank

    def query(
        self, shared: Shared, entities: jax.Array, relations: jax.Array, inverse: jax.Array
    ) -> jax.Array:
        """`s * r` predicts the object, and `o * conj(r)` the subject."""
        e_re, e_im = jnp.split(entities, 2, axis=-1)
        r_re, r_im = jnp.split(relations, 2, axis=-1)
        r_im = jnp.where(inverse, -r_im, r_im)
        return jnp.concatenate([e_re * r_re - e_im * r_im, e_re * r_im + e_im * r_re], axis=-1)

    def squared_factors(
        self, entities: jax.Array, relations: jax.Array, answers: jax.Array, inverse: jax.Array
    ) -> tuple[jax.Array, ...]:
        """`re² + im²` of each complex number."""
        halves = (jnp.split(rows, 2, axis=-1) for rows in (entities, relations, answers))
        return tuple(real**2 + imaginary**2 for real, imaginary in halves)


@dataclasses.dataclass(frozen=True)
class CP(Scorer):
    """`score = sum(head(s) * r * tail(o))` (Hitchcock 1927). An entity's row is `[head | tail]`."""

    rank: int

    @property
    def entity_size(self) -> int:
        """A factor as subject and a factor as object."""
        return 2 * self.rank

    @property
    def relation_size(self) -> int:
        """One factor."""
        return self.rank

    def query(
        self, shared: Shared, entities: jax.Array, relations: jax.Array, inverse: jax.Array
    ) -> jax.Array:
        """The product, aligned with the half of the candidates' rows that the side uses."""
        product = _select_half(entities, inverse) * relations
        return jnp.concatenate([product * inverse, product * ~inverse], axis=-1)

    def squared_factors(
        self, entities: jax.Array, relations: jax.Array, answers: jax.Array, inverse: jax.Array
    ) -> tuple[jax.Array, ...]:
        """Only the halves that the score uses."""
        return (
            _select_half(entities, inverse) ** 2,
            relations**2,
            _select_half(answers, ~inverse) ** 2,
        )


@dataclasses.dataclass(frozen=True)
class Reciprocal(Scorer):
    """Gives any scorer reciprocal relations (Lacroix et al. 2018).

    A relation's row is `[forward | inverse]`, and the wrapped scorer only predicts objects.
    Since the inverse relations have no ids, they cannot appear in any output.
    """

    scorer: Scorer

    @property
    def entity_size(self) -> int:
        """As the wrapped scorer's."""
        return self.scorer.entity_size

    @property
    def relation_size(self) -> int:
        """A vector for each direction."""
        return 2 * self.scorer.relation_size

    @property
    def is_linear(self) -> bool:
        """As the wrapped scorer's."""
        return self.scorer.is_linear

    def encode_candidates(self, shared: Shared, rows: jax.Array) -> jax.Array:
        """As the wrapped scorer's."""
        return self.scorer.encode_candidates(shared, rows)

    def score_candidates(
        self, queries: jax.Array, candidates: jax.Array, multiply: Multiply
    ) -> jax.Array:
        """As the wrapped scorer's."""
        return self.scorer.score_candidates(queries, candidates, multiply)

    def init_entities(self, key: jax.Array, row_count: int, scale: float) -> jax.Array:
        """As the wrapped scorer's."""
        return self.scorer.init_entities(key, row_count, scale)

    def init_relations(self, key: jax.Array, row_count: int, scale: float) -> jax.Array:
        """Two of the wrapped scorer's rows for each relation."""
        return self.scorer.init_relations(key, 2 * row_count, scale).reshape(row_count, -1)

    def init_shared(self, key: jax.Array) -> Shared:
        """As the wrapped scorer's."""
        return self.scorer.init_shared(key)

    def query(
        self, shared: Shared, entities: jax.Array, relations: jax.Array, inverse: jax.Array
    ) -> jax.Array:
        """Predicts the object of the relation or of its inverse."""
        return self.scorer.query(
            shared, entities, _select_half(relations, inverse), jnp.zeros_like(inverse)
        )

    def training_query(
        self,
        key: jax.Array,
        shared: Shared,
        entities: jax.Array,
        relations: jax.Array,
        inverse: jax.Array,
        mask: jax.Array,
    ) -> tuple[jax.Array, Shared]:
        """As `query`, in training."""
        relations = _select_half(relations, inverse)
        return self.scorer.training_query(
            key, shared, entities, relations, jnp.zeros_like(inverse), mask
        )

    def squared_factors(
        self, entities: jax.Array, relations: jax.Array, answers: jax.Array, inverse: jax.Array
    ) -> tuple[jax.Array, ...]:
        """Only the direction that the score uses."""
        relations = _select_half(relations, inverse)
        return self.scorer.squared_factors(entities, relations, answers, jnp.zeros_like(inverse))


def _select_half(rows: jax.Array, is_second: jax.Array) -> jax.Array:
    first_half, second_half = jnp.split(rows, 2, axis=-1)
    return jnp.where(is_second, second_half, first_half)
