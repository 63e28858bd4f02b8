"""Fits the weights of log-linear scores to held-out triples.

Each held-out query is fitted against negatives that are sampled from the scores themselves and
weighted by their inclusion probability. A first fit on a subset gives the proposal distribution of
the final fit. Ranks are always exact, and come from weights that were fitted on other triples.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from conformae_jax.data.edges import build_edges
from conformae_jax.data.graph import Graph
from conformae_jax.evaluation.ranking import (
    compile_ranking,
    plan_validation,
    rank_planned_triples,
    require_finite,
)
from conformae_jax.ops.batching import BatchPlan, compile_batches, map_batches, plan_batches
from conformae_jax.ops.index import Index, index_triples, pad_index
from conformae_jax.ops.lookups import mask_known_answers
from conformae_jax.ops.selection import select_largest
from conformae_jax.reranking.regression import Examples, fit_weight_sets, fit_with_best_penalties
from conformae_jax.reranking.scores import EMBEDDING, LogLinearScores, Weights
from conformae_jax.reranking.sources import CONTEXT_SIZE, compute_query_context

NUM_FOLDS = 4
_NUM_SAMPLED, _NUM_UNIFORM = 71, 24
_MAX_TRIPLES, _MAX_PROPOSAL_TRIPLES = 10_000, 1_500
_MAX_SCORES = 1_500_000_000
_PROPOSAL_TEMPERATURE = 1.25
_NUM_STEPS, _BATCH_SIZE = 500, 256
# The L2 penalties on the constant weights, those of the context and those of each relation. The
# folds choose among the rows if there are enough triples, and otherwise the first applies.
_PENALTIES = np.array([[0.1, 1.0, 4.0], [0.1, 3.0, 32.0]], np.float32)
_MIN_SELECTION_TRIPLES = 1000
# The learning rate and the penalties suit features whose standard deviation is in this range.
_MIN_DEVIATION, _MAX_DEVIATION = 1.0, 3.0
_SCALE_SAMPLE_SHAPE = (64, 128)
_PROBES = ("/vectors", "/text", "/features")


class Fold(NamedTuple):
    """Weights, and the `rows` of the validation triples that they were fitted without."""

    weights: Weights
    rows: np.ndarray


def fit_weights(
    seed: int,
    scores: LogLinearScores,
    graph: Graph,
    filter_index: Index,
    scales: Weights | None = None,
) -> list[Fold]:
    """Fits the weights on `graph.valid`. They do not depend on the test triples.

    Args:
      seed: Of the folds, the negatives and the batches.
      scores: With the statistics of `graph.train`. Its own weights are ignored.
      graph: With at least one validation triple.
      filter_index: Of all the facts. Only its size is used, to share compiled programs.
      scales: From `estimate_feature_scales`. The returned weights apply to unscaled features.

    Returns:
      Folds that partition the validation triples. The last has the final weights, and the rows
      that exceed the sample size.
    """
    rng, num_entities = np.random.default_rng(seed), graph.num_entities
    size = _get_sample_size(num_entities)
    used, unused = np.split(rng.permutation(len(graph.valid)), [size])
    positives = np.concatenate([graph.train, graph.withheld, graph.valid])
    positive_index = pad_index(index_triples(positives, num_entities), len(filter_index.answers))
    plan = _plan_sampling(graph)
    is_trained = graph.degrees > 0

    def unscale_weights(weights: Weights) -> Weights:
        return weights if scales is None else jax.tree.map(np.multiply, weights, scales)

    def pad_rows(rows: np.ndarray) -> np.ndarray:
        if len(rows) == 2 * len(used):
            return rows
        padded = np.zeros((2 * len(used), *rows.shape[1:]), rows.dtype)
        padded[: len(rows)] = rows
        return padded

    def fit_folds(weights: Weights, triples: np.ndarray, penalties: np.ndarray) -> list[Weights]:
        """Returns weights fitted without each fold, and last those fitted on all."""
        edges = build_edges(triples)
        noise = rng.gumbel(size=2 * num_entities).astype(np.float32)
        arguments = (scores.replace(weights=weights), positive_index, noise, scales)
        examples = map_batches(_draw_examples, edges, *arguments, plan=plan)
        folds = np.tile(np.arange(len(triples)) % NUM_FOLDS, 2)
        # An answer that train lacks is a candidate only because it is held out. Fitting to it
        # would bias the weights towards such entities.
        masks = (folds != np.arange(NUM_FOLDS + 1)[:, None]) & is_trained[edges[:, 2]]
        batches = rng.integers(len(edges), size=(_NUM_STEPS, _BATCH_SIZE), dtype=np.int32)
        # No batch reads the padding, which lets the first fit and the final one share a program.
        examples, masks = jax.tree.map(pad_rows, (examples, masks.T))
        inputs = (examples, masks.T, penalties / len(edges), batches, initial_weights)
        fitted = fit_with_best_penalties(*inputs)
        return [
            unscale_weights({name: x[i] for name, x in fitted.items()}) for i in range(len(masks.T))
        ]

    initial_weights = init_weights(scores)
    subset = graph.valid[used[: min(_MAX_PROPOSAL_TRIPLES, size // 2 + 1)]]
    proposal_weights = fit_folds(unscale_weights(initial_weights), subset, _PENALTIES[:1])[-1]
    penalties = _PENALTIES if len(used) >= _MIN_SELECTION_TRIPLES else _PENALTIES[:1]
    fitted = fit_folds(proposal_weights, graph.valid[used], penalties)
    held_out = [*(used[fold::NUM_FOLDS] for fold in range(NUM_FOLDS)), unused]
    return [Fold(*fold) for fold in zip(fitted, held_out, strict=True)]


def rank_folds(
    scores: LogLinearScores, folds: Sequence[Fold], graph: Graph, filter_index: Index
) -> np.ndarray:
    """Returns the held-out ranks `[num_valid, 2]`: each fold's, with the weights that it has."""
    ranks = np.empty((len(graph.valid), 2))
    for weights, rows in folds:
        arguments = (scores.replace(weights=weights), filter_index, graph.valid[rows])
        ranks[rows] = rank_planned_triples(*arguments, plan_validation(graph))
    return ranks


def estimate_feature_scales(seed: int, scores: LogLinearScores, graph: Graph) -> Weights:
    """Returns, by source, factors `[num_features]` that bring the model's features into range.

    The scores of an arbitrary model need not be logits. A feature's standard deviation is measured
    over a sample of candidates for each of a sample of validation queries.
    """
    rng = np.random.default_rng(seed)
    queries = rng.choice(build_edges(graph.valid)[:, :2], _SCALE_SAMPLE_SHAPE[0])
    candidates = rng.integers(graph.num_entities, size=_SCALE_SAMPLE_SHAPE, dtype=np.int32)
    features = jax.jit(type(scores).gather_model_features)(scores, queries, candidates)
    scales = {name: np.ones(shape[1], "f") for name, shape in scores.get_weight_shapes().items()}
    for name, values in jax.device_get(features).items():
        deviations = require_finite(values).std(axis=1, dtype=np.float64).mean(axis=0)
        targets = np.clip(deviations, _MIN_DEVIATION, _MAX_DEVIATION)
        np.divide(targets, deviations, out=scales[name], where=deviations > 0)
    return scales  # type: ignore[return-value]


def plan_prior_compilation(
    scores: LogLinearScores, graph: Graph, filter_index: Index
) -> list[Callable[[], object]]:
    """Returns a function for each program of `fit_weights` that compiles it; thread-safe.

    Only the shapes in `scores` matter, so this can precede the end of training.
    """
    weights = scores.weights
    edge_count = 2 * min(_get_sample_size(graph.num_entities), len(graph.valid))
    plan = _plan_sampling(graph)
    noise = np.zeros(2 * graph.num_entities, np.float32)
    negative_count = min(_NUM_SAMPLED, graph.num_entities - 1) + min(
        _NUM_UNIFORM, graph.num_entities
    )
    feature_count = sum(x.shape[1] for x in weights.values())
    shapes = (negative_count, feature_count), (negative_count,), (CONTEXT_SIZE,), ()
    examples = Examples._make(
        jax.ShapeDtypeStruct((edge_count, *shape), dtype)
        for shape, dtype in zip(shapes, ("float16", "float32", "float32", "int32"), strict=True)
    )
    masks = np.empty((NUM_FOLDS + 1, edge_count), bool)
    batches = np.empty((_NUM_STEPS, _BATCH_SIZE), np.int32)
    return [
        lambda: compile_batches(_draw_examples, 3, scores, filter_index, noise, None, plan=plan),
        lambda: fit_weight_sets.lower(examples, masks, _PENALTIES[0], batches, weights).compile(),
        lambda: compile_ranking(scores, filter_index, graph),
    ]


def _plan_sampling(graph: Graph) -> BatchPlan:
    """Both fits of `fit_weights` sample with one program."""
    triple_count = min(_get_sample_size(graph.num_entities), len(graph.valid))
    query_count = 2 * (triple_count + min(triple_count, _MAX_PROPOSAL_TRIPLES))
    return plan_batches(query_count, graph.num_entities, runs_once=True)


def _get_sample_size(num_entities: int) -> int:
    """Returns the maximum number of validation triples that the weights are fitted on."""
    return min(_MAX_TRIPLES, max(_MAX_SCORES // num_entities, 1))


def init_weights(scores: LogLinearScores) -> Weights:
    """Returns initial weights, under which every plausible candidate can be sampled."""
    weights = {}
    for name, shape in scores.get_weight_shapes().items():
        weights[name] = np.zeros(shape, np.float32)
        weights[name][0] = 0.6 if name == EMBEDDING else 0 if name.endswith(_PROBES) else 0.1
    return weights  # type: ignore[return-value]


def _draw_examples(
    scores: LogLinearScores,
    filter_index: Index,
    noise: jax.Array,
    scales: Weights | None,
    edges: jax.Array,
) -> Examples:
    """Samples each query's negatives without replacement, by the Gumbel trick (Kool et al. 2019).

    Args:
      scores: The logits of the proposal distribution.
      filter_index: The answers that are not negatives; it contains `edges`.
      noise: `[2 * num_entities]` Gumbel samples. Each query reads its own slice, which is far
        cheaper than generating new ones.
      scales: The factor of each feature, if any.
      edges: int32 `[batch, 3]`.
    """
    queries, answers, num_entities = edges[:, :2], edges[:, 2:], scores.num_entities
    proposal = mask_known_answers(scores(queries), filter_index, queries) / _PROPOSAL_TEMPERATURE
    hashes = (edges.astype(jnp.uint32) * np.array([7919, 104729, 1299709], np.uint32)).sum(axis=1)
    shifts = (hashes % num_entities).astype(jnp.int32)
    slice_noise = jax.vmap(lambda shift: jax.lax.dynamic_slice_in_dim(noise, shift, num_entities))
    keys = proposal + slice_noise(shifts)
    top_keys, sampled = select_largest(keys, min(_NUM_SAMPLED + 1, num_entities))
    threshold, sampled = top_keys[:, -1:], sampled[:, :-1]
    # Uniform negatives keep the fit from favouring entities that the proposal never samples.
    offsets = np.linspace(0, num_entities, min(_NUM_UNIFORM, num_entities), False).astype(np.int32)
    uniform = (shifts[:, None] + offsets) % num_entities
    negatives = jnp.concatenate([sampled, uniform], axis=1)
    keys = jnp.take_along_axis(keys, negatives, axis=1)
    log_exclusion = -jnp.exp(keys - noise[negatives + shifts[:, None]] - threshold)
    log_inclusion = jnp.log(1 - jnp.exp(log_exclusion) * (1 - len(offsets) / num_entities))
    is_duplicate = (np.arange(negatives.shape[1]) >= sampled.shape[1]) & (keys > threshold)
    log_inclusion = jnp.where(jnp.isfinite(keys) & ~is_duplicate, log_inclusion, jnp.inf)
    features = scores.gather_features(queries, jnp.concatenate([answers, negatives], axis=1))
    if scales is not None:
        features = jax.tree.map(jnp.multiply, features, scales)
    columns = jnp.concatenate(jax.tree.leaves(features), axis=-1)
    return Examples(
        jnp.clip(columns[:, 1:] - columns[:, :1], -6e4, 6e4).astype(jnp.float16),
        log_inclusion,
        compute_query_context(scores.tables, queries),
        queries[:, 1],
    )
