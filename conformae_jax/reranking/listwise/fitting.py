"""Fits the listwise network to the shortlists of held-out queries.

One network is fitted without each fold, and ranks that fold. The score function averages them all.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from conformae_jax.backend import Optimization, jit_reproducibly
from conformae_jax.data.edges import build_edges
from conformae_jax.data.graph import Graph
from conformae_jax.evaluation.ranking import compute_filtered_ranks, plan_validation, require_finite
from conformae_jax.ops.batching import BatchPlan, map_batches
from conformae_jax.ops.index import Index, index_triples
from conformae_jax.ops.lookups import find_answers, take
from conformae_jax.reranking.fitting import NUM_FOLDS, Fold
from conformae_jax.reranking.listwise.layers import ListwiseNetwork, Shortlists
from conformae_jax.reranking.listwise.scores import ListwiseState, select_shortlists
from conformae_jax.reranking.network.scoring import NetworkFeatures
from conformae_jax.reranking.regression import compute_robust_loss
from conformae_jax.reranking.scores import LogLinearScores
from conformae_jax.training.optimizers import descend_gradients

_BATCH_SIZE, _LEARNING_RATE, _NUM_EPOCHS, _MIN_STEPS = 64, 0.004, 5, 100
# L2 penalties, on all parameters and again on those of each direction. Less than this overfits.
_PENALTY, _DIRECTION_PENALTY = 6.0, 4.0


class Examples(NamedTuple):
    """Held-out queries with their shortlists. The masks are bool `[n, shortlist_size]`.

    Attributes:
      shortlists: From a first stage that was fitted without the query's triple.
      is_answer: All false if the shortlist lacks the answer.
      is_fitted: The answer and its negatives. It does not depend on the test triples.
      is_rival: The candidates that the filtered rank counts.
      ranks: `[n]`, the filtered ranks of the first stage.
    """

    shortlists: Shortlists
    is_answer: Any
    is_fitted: Any
    is_rival: Any
    ranks: Any


def collect_examples(
    first_stage: LogLinearScores,
    folds: Sequence[Fold],
    network: NetworkFeatures | None,
    graph: Graph,
    filter_index: Index,
) -> Examples:
    """Returns the examples of both sides of each fold's triples, as adjacent rows."""
    positives = np.concatenate([graph.train, graph.withheld, graph.valid])
    indexes = (index_triples(positives, graph.num_entities), filter_index, graph.degrees > 0)
    plan = plan_validation(graph)
    parts = []
    for weights, rows in (fold for fold in folds if len(fold.rows)):
        edges = build_edges(graph.valid[rows]).reshape(2, -1, 3).swapaxes(0, 1).reshape(-1, 3)
        arguments = (first_stage.replace(weights=weights), network, *indexes)
        parts.append(map_batches(_build_examples, edges, *arguments, plan=plan))
    examples = jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts)
    require_finite(examples.ranks)
    return examples


def fit_listwise(
    seed: int, examples: Examples, num_relations: int
) -> tuple[ListwiseState, np.ndarray]:
    """Returns the ensemble, and each example's rank from the network that was fitted without it."""
    rng, network = np.random.default_rng(seed), ListwiseNetwork(num_relations)
    shortlists, example_count = examples.shortlists, len(examples.ranks)
    folds = np.arange(example_count) // 2 % NUM_FOLDS
    sample = shortlists.features[:: example_count // 2048 + 1].astype(np.float32)
    deviations = sample.std(axis=(0, 1))
    scales = np.stack([sample.mean(axis=(0, 1)), (deviations > 0) / np.maximum(deviations, 0.1)])
    is_useful = (examples.is_answer & examples.is_fitted).any(axis=1)
    step_count = max(_NUM_EPOCHS * int(is_useful.sum()) // _BATCH_SIZE, _MIN_STEPS)
    data = jax.device_put((shortlists, examples.is_answer, examples.is_fitted))
    members, logits = [], np.zeros(examples.is_answer.shape, np.float32)
    for fold in range(NUM_FOLDS):
        rows = np.flatnonzero(is_useful & (folds != fold))
        rows = rows if len(rows) else np.zeros(1, int)
        epochs = [rng.permutation(rows) for _ in range(2 * _NUM_EPOCHS)]
        batches = np.resize(np.concatenate(epochs), (step_count, _BATCH_SIZE)).astype(np.int32)
        members.append(_fit(network, rng.integers(2**31), data, scales, batches, len(rows)))
        ids = np.flatnonzero(folds == fold)
        logits[ids] = map_batches(
            _compute_logits,
            np.stack([ids, ids], axis=1),
            *(members[-1], data[0], scales),
            plan=BatchPlan(256, Optimization.REDUCED),
            network=network,
        )
    target = np.sum(logits * examples.is_answer, axis=1, keepdims=True)
    half_ranks = examples.is_rival * ((logits > target).astype(int) + (logits >= target))
    ranks = np.where(examples.is_answer.any(axis=1), half_ranks.sum(axis=1) / 2 + 1, examples.ranks)
    params = jax.tree.map(lambda *leaves: np.stack(leaves), *members)
    return {"params": params, "scales": scales}, ranks


def _build_examples(
    first_stage: LogLinearScores,
    network: NetworkFeatures | None,
    positive_index: Index,
    filter_index: Index,
    is_trained: jax.Array,
    edges: jax.Array,
) -> Examples:
    queries = edges[:, :2]
    selection = select_shortlists(first_stage, network, queries)
    candidates = selection.candidates
    is_answer, is_used = candidates == edges[:, 2:], candidates < len(is_trained)
    is_negative, is_rival = (
        is_used & (find_answers(index, queries, candidates) == 0)
        for index in (positive_index, filter_index)
    )
    # An entity that train lacks is a candidate only because a held-out triple contains it. It is
    # neither an answer nor a negative here, so nothing is learned from its absence.
    is_fitted = (is_answer | is_negative) & take(is_trained, candidates)
    ranks = compute_filtered_ranks(selection.scores, filter_index, edges)
    return Examples(selection.shortlists, is_answer, is_fitted, is_rival, ranks)


def _compute_logits(
    params: Any,
    shortlists: Shortlists,
    scales: jax.Array,
    rows: jax.Array,
    *,
    network: ListwiseNetwork,
) -> Any:
    return network.apply(params, jax.tree.map(lambda x: take(x, rows[:, 0]), shortlists), scales)


@jit_reproducibly(static_argnums=0)
def _fit(
    network: ListwiseNetwork,
    seed: int,
    data: tuple,
    scales: jax.Array,
    batches: jax.Array,
    example_count: int,
) -> Any:
    def compute_loss(params: Any, rows: jax.Array) -> jax.Array:
        shortlists, is_answer, is_fitted = jax.tree.map(lambda x: take(x, rows), data)
        logits: Any = network.apply(params, shortlists, scales)
        total = jax.nn.logsumexp(jnp.where(is_fitted | is_answer, logits, -1e9), axis=1)
        cross_entropy = jnp.maximum(total - jnp.sum(logits * is_answer, axis=1), 0)
        penalty = _PENALTY * sum(jnp.sum(x**2) for x in jax.tree.leaves(params))
        penalty += _DIRECTION_PENALTY * jnp.sum(params["params"]["directions"] ** 2)
        return jnp.mean(compute_robust_loss(cross_entropy)) + penalty / example_count

    first_batch = jax.tree.map(lambda x: x[:1], data[0])
    params = network.init(jax.random.key(seed), first_batch, scales)
    return descend_gradients(compute_loss, params, batches, _LEARNING_RATE)
