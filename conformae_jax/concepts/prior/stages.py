"""Fits the stages of a prior on the validation triples, and keeps those that improve its ranks."""

import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import numpy as np

from conformae_jax.concepts.prior.sources import GraphStatistics
from conformae_jax.concepts.prior.state import Prior
from conformae_jax.data.graph import Graph
from conformae_jax.evaluation.metrics import rank_metrics
from conformae_jax.evaluation.ranking import plan_validation, rank_planned_triples
from conformae_jax.ops.index import Index
from conformae_jax.reranking.attributes.statistics import AttributeState
from conformae_jax.reranking.fitting import Fold, fit_weights, rank_folds
from conformae_jax.reranking.listwise.fitting import collect_examples, fit_listwise
from conformae_jax.reranking.network.scoring import NUM_NETWORK_FEATURES
from conformae_jax.reranking.network.training import init_network, train_network
from conformae_jax.reranking.scores import LogLinearScores, Weights

logger = logging.getLogger(__name__)

_MAX_LISTWISE_TRIPLES = 20_000


class StageOptions(NamedTuple):
    """Which stages to try.

    Attributes:
      seed: Of the folds, the negatives, the batches and the initial parameters.
      listwise: Whether to fit the second stage.
      network_queries: The number of queries that its graph network trains on; 0 for none.
      large_network: Whether that network has the larger size.
      progress: Whether to show a progress bar.
    """

    seed: int = 0
    listwise: bool = False
    network_queries: int = 0
    large_network: bool = False
    progress: bool = False


class FittedStages(NamedTuple):
    """The `prior`, its held-out `ranks [num_valid, 2]`, and the validation MRR of each stage."""

    prior: Prior
    ranks: np.ndarray
    valid_mrrs: dict[str, float]


def fit_stages(
    scores: LogLinearScores,
    attributes: AttributeState | None,
    graph: Graph,
    filter_index: Index,
    options: StageOptions,
    scales: Weights | None = None,
) -> FittedStages:
    """Fits the first stage, and any second stage. No parameter depends on the test triples.

    Args:
      scores: With the `GraphStatistics` of `graph.train`. Its own weights are ignored.
      attributes: The state behind the attributes in those statistics, if any.
      graph: With at least one validation triple.
      filter_index: The filter for the returned ranks.
      options: The stages to try.
      scales: As for `fit_weights`.
    """
    tables = scores.tables
    assert isinstance(tables, GraphStatistics)
    prior = Prior({}, tables.rules, attributes)

    def fit_folds() -> list[Fold]:
        return fit_weights(options.seed, scores, graph, filter_index, scales)

    if options.listwise and options.network_queries:
        get_folds = _start_task(fit_folds)
        network = train_network(
            options.seed,
            init_network(graph, np.asarray(tables.roles), is_large=options.large_network),
            graph,
            *prior.get_attributes(scores),
            query_count=options.network_queries,
            progress=options.progress,
        )
        prior, folds = prior._replace(network=network), get_folds()
    else:
        folds = fit_folds()
    prior = prior._replace(weights=folds[-1].weights)
    if options.listwise:
        return _try_second_stage(prior, scores, folds, graph, filter_index, options.seed)
    ranks = rank_folds(scores, folds, graph, filter_index)
    return FittedStages(prior, ranks, {"first_stage": _compute_mrr(ranks)})


def is_significant_gain(gains: np.ndarray, standard_error_count: float = 1) -> bool:
    """Returns whether the mean of `gains [n, 2]` exceeds that many of its standard errors."""
    gains = gains.mean(axis=1)
    return len(gains) > 1 and bool(
        gains.mean() > standard_error_count * gains.std(ddof=1) / len(gains) ** 0.5
    )


def _try_second_stage(
    prior: Prior,
    scores: LogLinearScores,
    folds: list[Fold],
    graph: Graph,
    filter_index: Index,
    seed: int,
) -> FittedStages:
    logger.info("Fitting the second stage.")
    *folds, (weights, other_rows) = folds
    spare_count = max(_MAX_LISTWISE_TRIPLES - len(graph.valid) + len(other_rows), 0)
    folds, other_rows = [*folds, Fold(weights, other_rows[:spare_count])], other_rows[spare_count:]
    network = prior.bind_network(scores, graph.train)
    examples = collect_examples(scores, folds, network, graph, filter_index)
    best_prior, best_ranks = prior._replace(network=None), examples.ranks.reshape(-1, 2)
    valid_mrrs = {"first_stage": _compute_mrr(best_ranks)}

    variants = {"listwise": (best_prior, examples)}
    if network is not None:
        features = examples.shortlists.features[..., :-NUM_NETWORK_FEATURES]
        without = examples._replace(shortlists=examples.shortlists._replace(features=features))
        variants = {"listwise": (best_prior, without), "network": (prior, examples)}
    first_ranks = best_ranks
    for name, (variant, inputs) in variants.items():
        listwise, ranks = fit_listwise(seed, inputs, graph.num_relations)
        ranks = ranks.reshape(-1, 2)
        valid_mrrs[name] = _compute_mrr(ranks)
        is_best = valid_mrrs[name] > _compute_mrr(best_ranks)
        if is_best and is_significant_gain(1 / ranks - 1 / first_ranks):
            best_prior, best_ranks = variant._replace(listwise=listwise), ranks

    ranks = np.empty((len(graph.valid), 2))
    ranks[np.concatenate([fold.rows for fold in folds])] = best_ranks
    final_scores = best_prior.add_second_stage(
        scores.replace(weights=weights), network if best_prior.network else None
    )
    ranks[other_rows] = rank_planned_triples(
        final_scores, filter_index, graph.valid[other_rows], plan_validation(graph)
    )
    return FittedStages(best_prior, ranks, valid_mrrs)


def _start_task(task: Callable[[], list[Fold]]) -> Callable[[], list[Fold]]:
    """Runs `task` in a thread, unless several devices would have to agree on the order."""
    if jax.device_count() > 1:
        return task
    pool = ThreadPoolExecutor(1, "preparation")
    future = pool.submit(task)
    pool.shutdown(wait=False)
    return future.result


def _compute_mrr(ranks: np.ndarray) -> float:
    return rank_metrics(ranks)["mrr"]
