"""Exact filtered ranks, the best answers to a query, and the normalizer of its softmax."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import chex
import jax
import jax.numpy as jnp
import numpy as np

from conformae_jax.backend import Optimization, is_accelerator
from conformae_jax.data.edges import build_edges
from conformae_jax.data.graph import Graph
from conformae_jax.data.queries import pack_by_query
from conformae_jax.errors import DivergenceError
from conformae_jax.ops.batching import BatchPlan, compile_batches, map_batches, plan_batches
from conformae_jax.ops.index import Index
from conformae_jax.ops.lookups import build_answer_mask, mask_known_answers
from conformae_jax.ops.selection import select_largest
from conformae_jax.scorers.base import EmbeddingScores

SUMMARY_SIZE = 16
"""The number of top answers that the program of `rank_triples` can list."""

# The answers of one query that are ranked from one pass over the entities.
_ANSWERS_PER_ROW = 4


class Scores(Protocol):
    """A pytree that scores every entity as the answer to each query. Higher is better."""

    @property
    def num_entities(self) -> int:
        """The number of candidates."""

    def __call__(self, queries: jax.Array) -> jax.Array:
        """Returns `[batch, num_entities]` for int32 queries `(entity, direction)`."""


class Normalizers(NamedTuple):
    """Statistics of the scores of each query's unfiltered candidates. Each is `[batch]`.

    Attributes:
      log_totals: The log-sum-exp of the scores, without that of the query's own entity.
      best_scores: Their maximum.
      self_scores: The score of the query's own entity; minus infinity if it is filtered.
    """

    log_totals: Any
    best_scores: Any
    self_scores: Any


class EdgeSummary(NamedTuple):
    """The score of each edge's answer, and the distribution of its query's unfiltered candidates.

    Attributes:
      scores: `[n]`.
      normalizers: Of each query.
      top_scores: `[n, k]`, descending; minus infinity where fewer than `k` candidates remain.
      top_answers: int32 `[n, k]`.
    """

    scores: Any
    normalizers: Normalizers
    top_scores: Any
    top_answers: Any


def compute_filtered_ranks(scores: jax.Array, known: Index, edges: jax.Array) -> jax.Array:
    """Ranks each edge's answer among the candidates that are not other known answers.

    Equal scores share the mean of their ranks. The answer's score is read from the same product
    as the others, because one computed separately differs in its last bits and would hide ties.

    Args:
      scores: `[batch, num_entities]`.
      known: The facts to filter, from `index_triples`.
      edges: int32 `[batch, 3]`, rows `(entity, direction, answer)`.

    Returns:
      float32 `[batch]`, from 1; NaN for a query with any score that is not finite.
    """
    chex.assert_equal_shape_prefix([scores, edges], 1)
    return _count_ranks(scores, build_answer_mask(known, edges, scores.shape[1]), edges)[:, 0]


def rank_triples(
    scores: Scores, known: Index, triples: np.ndarray, *, batch_size: int | None = None
) -> np.ndarray:
    """Returns `[n, 2]`: the filtered rank of each triple's object, and of its subject.

    Raises:
      DivergenceError: If any score is not finite.
    """
    plan = plan_batches(2 * len(triples), scores.num_entities)
    return rank_planned_triples(
        scores, known, triples, BatchPlan(batch_size) if batch_size else plan
    )


def plan_validation(graph: Graph) -> BatchPlan:
    """Returns the plan of `rank_triples` for `graph.valid`, whose program other calls can share."""
    return plan_batches(2 * len(graph.valid), graph.num_entities)


def rank_planned_triples(
    scores: Scores, known: Index, triples: np.ndarray, plan: BatchPlan
) -> np.ndarray:
    """As `rank_triples`, with the program of `plan`."""
    if not len(triples):
        return np.zeros((0, 2))
    rows, *slots = pack_by_query(build_edges(np.asarray(triples)), _ANSWERS_PER_ROW)
    if isinstance(scores, EmbeddingScores):
        ranks = map_batches(_rank_batch, rows, scores, known, plan=_optimize_plan(plan))
    else:
        arguments = (scores, known, False)
        ranks, _ = map_batches(_summarize_batch, rows, *arguments, plan=plan, k=SUMMARY_SIZE)
    return require_finite(ranks[*slots]).reshape(2, -1).T.astype(np.float64)


def compile_ranking(scores: Scores, known: Index, graph: Graph) -> None:
    """Compiles the program that ranks `graph.valid`, from the shapes of `scores` and `known`."""
    plan, arguments = plan_validation(graph), (2 + _ANSWERS_PER_ROW, scores, known)
    if isinstance(scores, EmbeddingScores):
        compile_batches(_rank_batch, *arguments, plan=_optimize_plan(plan))
    else:
        compile_batches(_summarize_batch, *arguments, False, plan=plan, k=SUMMARY_SIZE)


def summarize_edges(
    scores: Scores, known: Index, edges: np.ndarray, plan: BatchPlan, k: int = SUMMARY_SIZE
) -> EdgeSummary:
    """Returns the summary of `edges [n, 3]`, `n > 0`, with `known` as the filter.

    A reranked score function takes seconds to compile, so with the default `k` this runs the
    program of `rank_planned_triples`.
    """
    rows, row_indices, columns = pack_by_query(edges, _ANSWERS_PER_ROW)
    ranks, summary = map_batches(_summarize_batch, rows, scores, known, True, plan=plan, k=k)
    require_finite(ranks)
    by_query = jax.tree.map(lambda x: x[row_indices], summary)
    return by_query._replace(scores=summary.scores[row_indices, columns])


def rank_edges_among(
    scores: Scores, known: Index, allowed: np.ndarray, ranges: Index | None, edges: np.ndarray
) -> np.ndarray:
    """Returns `[n]`, the filtered rank of each edge's answer among a subset of the entities.

    Args:
      scores: The score function.
      known: The facts to filter.
      allowed: bool `[num_entities]`, the only rivals.
      ranges: If given, a rival must also answer the edge's direction for entity 0 of this index.
      edges: int32 `[n, 3]`, `n > 0`.
    """
    rows, *slots = pack_by_query(edges, _ANSWERS_PER_ROW)
    plan = plan_batches(len(rows), scores.num_entities)
    ranks = map_batches(_rank_batch_among, rows, scores, known, allowed, ranges, plan=plan)
    return require_finite(ranks[*slots]).astype(np.float64)


def compute_normalizers(unfiltered: jax.Array, queries: jax.Array) -> Normalizers:
    """Takes `[batch, num_entities]` scores in which each filtered candidate is minus infinity."""
    others = jnp.where(jnp.arange(unfiltered.shape[1]) == queries[:, :1], -jnp.inf, unfiltered)
    self_scores = jnp.take_along_axis(unfiltered, queries[:, :1], axis=1)[:, 0]
    return Normalizers(jax.nn.logsumexp(others, axis=1), others.max(axis=1), self_scores)


def select_top_answers(
    scores: Callable[[jax.Array], jax.Array],
    known: Index | None,
    allowed: jax.Array | None,
    queries: jax.Array,
    *,
    k: int,
) -> tuple[jax.Array, jax.Array]:
    """Returns the scores and ids of each query's `k` best answers, both `[batch, k]`.

    Args:
      scores: The score function.
      known: Facts to filter, if any.
      allowed: bool `[num_entities]`, the only candidates, if any.
      queries: int32 `[batch, 2]`.
      k: Where fewer candidates remain, the last scores are minus infinity. A score that is not
        finite comes first, as plus infinity.
    """
    values = scores(queries)
    # Some NaNs sort last, where no caller would see them.
    values = jnp.where(jnp.isfinite(values), values, jnp.inf)
    if allowed is not None:
        values = jnp.where(allowed, values, -jnp.inf)
    if known is not None:
        values = mask_known_answers(values, known, queries)
    top_scores, answers = jax.lax.top_k(values, k)
    return top_scores, answers


def require_finite(values: np.ndarray) -> np.ndarray:
    """Returns `values`, or raises `DivergenceError` if any is NaN or infinite."""
    if not np.isfinite(values).all():
        raise DivergenceError(
            "The model's scores are NaN or infinite, so they cannot be ranked. "
            "If training diverged, reduce `learning_rate`."
        )
    return values


def _optimize_plan(plan: BatchPlan) -> BatchPlan:
    """The program of plain embeddings compiles quickly, and validates after many epochs."""
    return BatchPlan(plan.size) if plan.optimization == Optimization.REDUCED else plan


def _compute_rankable_scores(scores: Scores, rows: jax.Array) -> jax.Array:
    values = scores(rows[:, :2])
    # XLA could repeat the arithmetic after the product for the target, and round differently.
    return values if isinstance(scores, EmbeddingScores) else jax.lax.optimization_barrier(values)


def _rank_batch(scores: Scores, known: Index, rows: jax.Array) -> jax.Array:
    is_known = build_answer_mask(known, rows, scores.num_entities)
    return _count_ranks(_compute_rankable_scores(scores, rows), is_known, rows)


def _rank_batch_among(
    scores: Scores, known: Index, allowed: jax.Array, ranges: Index | None, rows: jax.Array
) -> jax.Array:
    is_filtered = ~allowed | build_answer_mask(known, rows, scores.num_entities)
    if ranges is not None:
        is_filtered |= ~build_answer_mask(ranges, rows.at[:, 0].set(0), scores.num_entities)
    return _count_ranks(_compute_rankable_scores(scores, rows), is_filtered, rows)


def _summarize_batch(
    scores: Scores, known: Index, is_summarized: jax.Array, rows: jax.Array, *, k: int
) -> tuple[jax.Array, EdgeSummary]:
    """Returns the ranks, and a summary that can be all zeros unless `is_summarized`."""
    values = _compute_rankable_scores(scores, rows)
    is_known = build_answer_mask(known, rows, scores.num_entities)

    def build_summary() -> EdgeSummary:
        unfiltered = jnp.where(is_known, -jnp.inf, values)
        return EdgeSummary(
            jnp.take_along_axis(values, rows[:, 2:], axis=1),
            compute_normalizers(unfiltered, rows),
            *select_largest(unfiltered, min(k, scores.num_entities)),
        )

    def build_zeros() -> EdgeSummary:
        return jax.tree.map(jnp.zeros_like, jax.eval_shape(build_summary))

    if jax.device_count() > 1 and not is_accelerator():
        # XLA would interleave the collective operations of a branch with those of the ranks.
        return _count_ranks(values, is_known, rows), build_summary()
    summary = jax.lax.cond(is_summarized, build_summary, build_zeros)
    return _count_ranks(values, is_known, rows), summary


def _count_ranks(scores: jax.Array, is_filtered: jax.Array, rows: jax.Array) -> jax.Array:
    """Returns `[batch, n]` for rows of a query and `n` answers."""
    answers = rows[:, 2:]
    targets = jnp.take_along_axis(scores, answers, axis=1)
    rivals = jnp.where(is_filtered, -jnp.inf, scores)

    def count_half_ranks(answer: jax.Array, target: jax.Array) -> jax.Array:
        counts = (rivals > target).astype(jnp.int32) + (rivals >= target)
        return jnp.where(jnp.arange(scores.shape[1]) == answer, 0, counts)

    half_ranks = list(map(count_half_ranks, answers.T[..., None], targets.T[..., None]))
    # As one reduction, all the counts take a single pass over the scores.
    nonfinite_count, *totals = jax.lax.reduce(
        [(~jnp.isfinite(scores)).astype(jnp.int32), *half_ranks],
        [np.int32(0)] * (1 + len(half_ranks)),
        lambda a, b: list(map(jnp.add, a, b)),
        dimensions=(1,),
    )
    return jnp.where(nonfinite_count[:, None] > 0, jnp.nan, jnp.stack(totals, axis=1) / 2 + 1)
