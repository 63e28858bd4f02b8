"""Fits the prior of a run, and decides whether the model keeps it."""

import logging

import numpy as np

from conformae_jax.concepts.prior import PriorScores
from conformae_jax.concepts.prior.stages import StageOptions, fit_stages, is_significant_gain
from conformae_jax.data.graph import Graph
from conformae_jax.evaluation.metrics import rank_metrics
from conformae_jax.inference.state import Metrics
from conformae_jax.model import Model
from conformae_jax.reranking.associations import build_association_statistics, fit_associations
from conformae_jax.reranking.attributes.statistics import AttributeState, build_attribute_statistics
from conformae_jax.reranking.paths import Rules

logger = logging.getLogger(__name__)


def try_prior(model: Model, rules: Rules, attributes: AttributeState | None = None) -> Model:
    """Returns `model` with the prior if that beats the embeddings, and with `metrics["prior"]`."""
    logger.info("Fitting the concept prior.")
    graph, config, plain = model.graph, model.config, model.rank_split("valid")
    statistics = attributes and build_attribute_statistics(attributes, graph, graph.train)
    associations = fit_associations(graph.train, graph.num_entities, config.num_associations)
    estimates = build_association_statistics(associations, graph.train, graph.num_entities)
    tables = model.tables.replace(rules=rules, attributes=statistics, associations=estimates)
    options = StageOptions(
        seed=config.seed,
        listwise=config.listwise,
        network_queries=config.network_queries,
        large_network=config.preset == "best",
        progress=config.progress,
    )
    scores = PriorScores(model.scorer, model.params, tables, {})
    prior, ranks, stage_mrrs = fit_stages(scores, attributes, graph, model.known(), options)
    is_kept = _should_keep_prior(graph, plain, ranks)
    if is_kept:
        model = model.replace(prior=prior._replace(associations=associations), valid_ranks=ranks)
    before, after = (rank_metrics(x)["mrr"] for x in (plain, ranks))
    if is_kept:
        verdict = "kept"
    elif len(ranks) > 1:
        verdict = "not kept: the gain is not above its standard error"
    else:
        verdict = (
            "not kept: one validation triple is too few to estimate the gain's standard error. "
            "Use a larger validation split (`valid_fraction`)"
        )
    logger.info("It takes the validation MRR from %.4f to %.4f, and is %s.", before, after, verdict)
    summary: Metrics = {"kept": is_kept, "valid_mrr_with": after, "valid_mrr_without": before}
    if config.listwise:
        kept = {"first_stage": True, "listwise": prior.listwise, "network": prior.network}
        summary["stages"] = {
            name: {"kept": is_kept and kept[name] is not None, "valid_mrr": mrr}
            for name, mrr in stage_mrrs.items()
        }
    return model.replace(metrics={**model.metrics, "prior": summary})


def _should_keep_prior(graph: Graph, plain_ranks: np.ndarray, prior_ranks: np.ndarray) -> bool:
    """Returns whether the validation ranks `[n, 2]` with the prior are significantly better."""
    mrr_gains = 1 / prior_ranks - 1 / plain_ranks
    # A gain within one standard error may well be a loss on the test.
    if is_significant_gain(mrr_gains):
        return True
    # The MRR of a small generated split is so noisy that the split seed would decide. The log rank
    # has far less variance.
    return (
        "test" in graph.generated_splits
        and is_significant_gain(mrr_gains, 0)
        and is_significant_gain(np.log(plain_ranks / prior_ranks), 3)
    )
