"""Four layouts for features of a query's candidates, each with its own scoring cost.

All have two methods. `add_scores(scores, weights)` adds the weighted features to
`[batch, num_entities]` scores, given `[batch, num_features]` weights. `gather_features(candidates)`
returns the features themselves, `[batch, n, num_features]`, for int `[batch, n]` candidates.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from conformae_jax.ops.index import Index
from conformae_jax.ops.lookups import (
    find_answer_spans,
    find_answers,
    fold_spans,
    gather_by_row,
    take,
)
from conformae_jax.ops.products import HIGHEST, multiply_rows

# Terms are summed as integer multiples of this, since the order of integer sums has no effect.
_FIXED_POINT_UNIT = 2.0**-20


class DenseFeatures(NamedTuple):
    """Features that are cheap to compute for every candidate: each `[batch or 1, num_entities]`."""

    columns: tuple[jax.Array, ...]

    def add_scores(self, scores: jax.Array, weights: jax.Array) -> jax.Array:
        """Adds all columns in one fused pass."""
        return sum((weights[:, i, None] * x for i, x in enumerate(self.columns)), scores)

    def gather_features(self, candidates: jax.Array) -> jax.Array:
        """Gathers from each column."""
        return jnp.stack(
            [gather_by_row(x, candidates) for x in self.columns], -1, dtype=jnp.float32
        )


class ClassFeatures(NamedTuple):
    """Features that classes of candidates share: `features[b, classes[b, candidate]]`.

    Attributes:
      classes: int `[batch or 1, num_entities]`.
      features: `[batch, num_classes, num_features]`.
    """

    classes: jax.Array
    features: jax.Array

    def add_scores(self, scores: jax.Array, weights: jax.Array) -> jax.Array:
        """Reduces the class table first, so the cost per candidate is that of one feature."""
        by_class = jnp.einsum("bf,bkf->bk", weights, self.features, precision=HIGHEST)
        return scores + gather_by_row(by_class, self.classes)

    def gather_features(self, candidates: jax.Array) -> jax.Array:
        """Gathers the class, then its features."""
        return gather_by_row(self.features, gather_by_row(self.classes, candidates))


class SparseCountFeatures(NamedTuple):
    """Count features of the few candidates that an index lists, for each of several groups.

    Attributes:
      answer_index: From a group and a direction to the answers, with their counts.
      queries: int32 `[batch, group_count, 2]`.
    """

    answer_index: Index
    queries: jax.Array

    def add_scores(self, scores: jax.Array, weights: jax.Array) -> jax.Array:
        """Updates only the listed candidates."""
        queries, group_count = self.queries.reshape(-1, 2), self.queries.shape[1]
        weights = weights.reshape(len(queries), -1)

        def add_chunk(totals: jax.Array, rows: jax.Array, positions: jax.Array) -> jax.Array:
            features = expand_count_features(take(self.answer_index.counts, positions))
            terms = sum(take(weights[:, i], rows) * x for i, x in enumerate(features))
            units = jnp.round(terms / _FIXED_POINT_UNIT).astype(jnp.int32)
            answers = take(self.answer_index.answers, positions)
            return totals.at[rows // group_count, answers].add(units, mode="drop")

        totals = jnp.zeros(scores.shape, jnp.int32)
        return scores + _FIXED_POINT_UNIT * fold_spans(
            add_chunk, totals, *find_answer_spans(self.answer_index, queries)
        )

    def gather_features(self, candidates: jax.Array) -> jax.Array:
        """Looks each candidate up."""
        batch_size, group_count, _ = self.queries.shape
        group_candidates = jnp.repeat(candidates, group_count, axis=0)
        counts = find_answers(self.answer_index, self.queries.reshape(-1, 2), group_candidates)
        counts = counts.reshape(batch_size, group_count, -1).mT
        features = jnp.stack(expand_count_features(counts), axis=-1, dtype=jnp.float32)
        return features.reshape(*candidates.shape, -1)


class ProbeFeatures(NamedTuple):
    """Dot products of each candidate's row of `table` with `probes [batch, num_features, size]`."""

    table: jax.Array
    probes: jax.Array

    def add_scores(self, scores: jax.Array, weights: jax.Array) -> jax.Array:
        """Sums the probes first, so that all take one matrix product."""
        barrier = jax.lax.optimization_barrier  # Fused, XLA's CPU product is several times slower.
        vectors = barrier(jnp.sum(weights[:, :, None] * self.probes, axis=1))
        return scores + barrier(multiply_rows(vectors, self.table))

    def gather_features(self, candidates: jax.Array) -> jax.Array:
        """Gathers the candidates' rows."""
        rows = take(self.table, candidates)
        return jnp.einsum("bnd,bpd->bnp", rows, self.probes, precision=HIGHEST)


Evidence = DenseFeatures | ClassFeatures | SparseCountFeatures | ProbeFeatures


def expand_count_features(counts: jax.Array) -> tuple[jax.Array, ...]:
    """Returns whether each count exceeds 0, whether it exceeds 1, and `log(count + 1)`."""
    return counts > 0, counts > 1, jnp.log(counts + 1.0)
