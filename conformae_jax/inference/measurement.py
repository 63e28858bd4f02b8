"""A model's ranks and metrics, in which a triple that it was fitted on never counts as held out."""

import dataclasses
import logging
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from conformae_jax.data.edges import build_edges
from conformae_jax.data.triples import find_rows, is_in
from conformae_jax.errors import InputError
from conformae_jax.evaluation.degrees import rank_by_degree
from conformae_jax.evaluation.metrics import check_breakdowns, summarize_ranks
from conformae_jax.evaluation.ranking import Scores, rank_edges_among, rank_triples
from conformae_jax.inference.checking import classify_triples
from conformae_jax.inference.prediction import mask_allowed_answers
from conformae_jax.inference.state import Metrics, ModelState
from conformae_jax.ops.index import Index, index_edges, index_triples

logger = logging.getLogger(__name__)

MEASURED_BEFORE = "before the model trained on the held-out triples"
"""The value of "measured" in metrics that come from stored ranks."""

_SAVED_BREAKDOWNS = ("relation", "frequency", "side")


class RankedTriples(NamedTuple):
    """Triples with their ranks.

    Attributes:
      triples: int32 `[n, 3]`.
      ranks: `[n, 2]`, of the objects and of the subjects.
      degree_ranks: The same, for the degree baseline. Both are NaN for a side that is not ranked.
      predates_training: Whether any rank is from before the model trained on its `trained_splits`.
    """

    triples: np.ndarray
    ranks: np.ndarray
    degree_ranks: np.ndarray
    predates_training: bool = False


def evaluate_model(
    model: ModelState,
    triples: np.ndarray | None,
    by: Sequence[str],
    *,
    candidates: Iterable[str] | None = None,
    within_range: bool = False,
    negatives: np.ndarray | None = None,
) -> Metrics:
    """Returns the metrics of each group of `rank_groups`, and any of `classify_triples`."""
    check_breakdowns(by)
    classification = None if negatives is None else classify_triples(model, triples, negatives)
    groups = rank_groups(model, triples, candidates=candidates, within_range=within_range)
    metrics = summarize_groups(model, groups, by)
    return metrics if classification is None else {**metrics, "classification": classification}


def complete_metrics(model: ModelState) -> Metrics:
    """Returns `model.metrics`, with those of the splits computed if it has none."""
    if {"valid", "test"} & model.metrics.keys():
        return model.metrics
    return {**evaluate_model(model, None, _SAVED_BREAKDOWNS), **model.metrics}


def summarize_groups(
    model: ModelState, groups: dict[str, RankedTriples], by: Sequence[str]
) -> Metrics:
    """Returns the metrics of each group, and the label "measured" where it applies."""
    metrics: Metrics = {
        name: summarize_ranks(model.graph, group.triples, group.ranks, by, group.degree_ranks)
        for name, group in groups.items()
    }
    if any(group.predates_training for group in groups.values()):
        metrics["measured"] = MEASURED_BEFORE
    return metrics


def rank_groups(
    model: ModelState,
    triples: np.ndarray | None,
    *,
    candidates: Iterable[str] | None = None,
    within_range: bool = False,
) -> dict[str, RankedTriples]:
    """Ranks "valid" and "test"; or `triples`, partitioned into "test" and "trained".

    A group that is empty, or a split that has no held-out ranks, is left out.

    Args:
      model: The model.
      triples: int32 `[n, 3]`, or None.
      candidates: The only rivals. A side whose answer is not among them is not ranked.
      within_range: Whether a rival must be on that side of the relation in a training triple.
    """
    if triples is not None and not len(triples):
        raise InputError("There are no triples to rank.")
    if candidates is not None or within_range:
        allowed = mask_allowed_answers(model, candidates, None)
        return _rank_restricted_groups(model, triples, allowed, within_range)
    graph = model.graph

    def build_group(rows: np.ndarray, ranks: np.ndarray, predates_training: bool) -> RankedTriples:
        return RankedTriples(rows, ranks, rank_by_degree(graph, rows), predates_training)

    is_valid_fitted = model.prior is not None and model.valid_ranks is None
    if triples is None:
        return {
            name: build_group(rows, rank_split(model, name), bool(model.trained_splits))
            for name, rows in {"valid": graph.valid, "test": graph.test}.items()
            if len(rows) and not (name == "valid" and is_valid_fitted)
        }
    is_fitted = is_in(triples, graph.train) | (is_valid_fitted & is_in(triples, graph.valid))
    stored_splits = list(model.trained_splits)
    if model.prior is not None and not is_valid_fitted:
        stored_splits.append("valid")
    ranks = rank_any_triples(model, triples, stored_splits)
    predates_training = bool(is_in(triples[~is_fitted], model.trained_triples).any())
    return {
        name: build_group(triples[mask], ranks[mask], predates_training and name == "test")
        for name, mask in _partition_rows(is_fitted).items()
    }


def _partition_rows(is_fitted: np.ndarray) -> dict[str, np.ndarray]:
    """Returns the masks of "test" and "trained", where they are not empty."""
    if is_fitted.any():
        logger.warning(
            "The model was fitted on %d of these %d triples. They are not held out, so they are "
            "reported under 'trained', apart from 'test'.",
            *(is_fitted.sum(), len(is_fitted)),
        )
    return {name: x for name, x in {"test": ~is_fitted, "trained": is_fitted}.items() if x.any()}


def _rank_restricted_groups(
    model: ModelState, triples: np.ndarray | None, allowed: np.ndarray, within_range: bool
) -> dict[str, RankedTriples]:
    """Stored ranks are among all entities, so only triples that are still held out are tested."""
    graph = model.graph
    fitted_splits = {*model.trained_splits, *(["valid"] if model.prior is not None else [])}
    if triples is None:
        groups = {x: getattr(graph, x) for x in ("valid", "test") if x not in fitted_splits}
        if not sum(map(len, groups.values())):
            raise InputError(
                "`candidates` and `within_range` need triples that the model was not fitted on, "
                "and this run has none. Give `triples`, or train with `train_on_all=False`."
            )
    else:
        fitted = np.concatenate([getattr(graph, split) for split in ("train", *fitted_splits)])
        groups = {name: triples[x] for name, x in _partition_rows(is_in(triples, fitted)).items()}
    ranges = None
    if within_range:
        entities, directions, answers = build_edges(model.trained_triples).T
        ranges = index_edges(np.zeros_like(entities), directions, answers, 1)
    results = {}
    for name, rows in groups.items():
        rows = rows[allowed[rows[:, ::2]].any(axis=1)]
        if len(rows):
            edges = build_edges(rows)
            ranks, is_ranked = np.full(len(edges), np.nan), allowed[edges[:, 2]]
            arguments = (*_build_ranking_arguments(model, rows), allowed, ranges)
            ranks[is_ranked] = rank_edges_among(*arguments, edges[is_ranked])
            trained_graph = dataclasses.replace(graph, train=model.trained_triples)
            degree_ranks = rank_by_degree(trained_graph, rows, allowed, within_range)
            results[name] = RankedTriples(rows, ranks.reshape(2, -1).T, degree_ranks)
    if not results:
        raise InputError("No triple to rank has a subject or an object among `candidates`.")
    return results


def _build_ranking_arguments(model: ModelState, triples: np.ndarray) -> tuple[Scores, Index]:
    """Returns the current score function, and the filter of the known facts and `triples`."""
    facts, known = model.graph.facts, model.known()
    if not is_in(triples, facts).all():
        known = index_triples(np.concatenate([facts, triples]), model.graph.num_entities)
    lift_facts = bool(is_in(triples, model.trained_triples).any())
    return model.build_link_scores(lift_facts=lift_facts), known


def rank_split(model: ModelState, split: str) -> np.ndarray:
    """Returns `[n, 2]` for "valid" or "test": the stored ranks, or else the current ones."""
    if split not in ("valid", "test"):
        raise InputError(f'split={split!r} must be "valid" or "test".')
    stored = model.valid_ranks if split == "valid" else model.test_ranks
    if stored is not None:
        return stored
    scores = model.build_link_scores(lift_facts=False)
    return rank_triples(scores, model.known(), getattr(model.graph, split))


def rank_any_triples(
    model: ModelState, triples: np.ndarray, stored_splits: Sequence[str]
) -> np.ndarray:
    """Returns `[n, 2]`: the stored ranks for triples of `stored_splits`, else the current ones."""
    graph, ranks = model.graph, np.zeros((len(triples), 2))
    is_pending = np.ones(len(triples), bool)
    for split in stored_splits:
        rows = find_rows(triples, getattr(graph, split))
        ranks[rows >= 0] = rank_split(model, split)[rows[rows >= 0]]
        is_pending &= rows < 0
    if is_pending.any():
        pending = triples[is_pending]
        ranks[is_pending] = rank_triples(*_build_ranking_arguments(model, pending), pending)
    return ranks


def add_mirror_rivals(model: ModelState, triples: np.ndarray, ranks: np.ndarray) -> np.ndarray:
    """Adds to `ranks`, which are from unlifted scores, the lifted mirrors that pass each answer."""
    if model.mirrors is None:
        return ranks
    lifted, unlifted = (
        rank_triples(scores, model.known(), triples)
        for scores in (model.build_link_scores(), model.scores)
    )
    return np.maximum(ranks + lifted - unlifted, 1)
