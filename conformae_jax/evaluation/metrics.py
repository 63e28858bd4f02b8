"""Metrics from ranks: overall, and by relation, frequency, degree and side."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from conformae_jax.data.edges import SIDES
from conformae_jax.data.graph import Graph
from conformae_jax.data.statistics import assign_frequency_bins
from conformae_jax.errors import InputError, suggest_near_matches
from conformae_jax.evaluation.significance import compute_bootstrap_intervals

BREAKDOWNS = ("relation", "frequency", "degree", "side")

_HITS = (1, 3, 5, 10, 50)
_DEGREE_BINS = {"0": 0, "1": 1, "2-3": 2, "4-9": 4, "10-29": 10, "30-99": 30, "100+": 100}


def rank_metrics(ranks: np.ndarray) -> dict[str, float]:
    """Returns `mrr`, `mean_rank` and `hits@k` as fractions, from ranks of any shape.

    Example:
      >>> rank_metrics(np.array([1, 4]))["mrr"]
      0.625
    """
    terms = _compute_terms(np.asarray(ranks, np.float64).ravel())
    return {name: float(np.mean(values)) for name, values in terms.items()}


def summarize_ranks(
    graph: Graph,
    triples: np.ndarray,
    ranks: np.ndarray,
    by: Sequence[str] = (),
    degree_ranks: np.ndarray | None = None,
) -> dict[str, Any]:
    """Returns the `rank_metrics`, their `intervals` and `num_triples` of a split, ready for JSON.

    Args:
      graph: Its training triples give the frequencies and degrees.
      triples: int32 `[n, 3]`, `n > 0`.
      ranks: `[n, 2]`, from `rank_triples`; NaN for a side that is not ranked.
      by: Some of `BREAKDOWNS`. Each adds `"by_<name>"`, the same metrics for each group. A degree
        is that of the answer.
      degree_ranks: `[n, 2]`. If given, each group has their metrics under `"degree_baseline"`.

    Returns:
      Where some triples have an entity that is not in train, `"seen"` has the metrics of the rest.
    """
    is_ranked = ~np.isnan(ranks)
    methods = [ranks] if degree_ranks is None else [ranks, degree_ranks]

    def compute_metrics(mask: np.ndarray) -> dict[str, Any]:
        rows = np.flatnonzero(mask.any(axis=1))
        summary, *baselines = _summarize_methods([x[rows] for x in methods], mask[rows])
        summary["num_triples"] = len(rows)
        return summary | ({"degree_baseline": baselines[0]} if baselines else {})

    summary = compute_metrics(is_ranked)
    is_seen = is_ranked & (graph.degrees[triples[:, ::2]] > 0).all(axis=1, keepdims=True)
    if is_seen.any() and (is_seen != is_ranked).any():
        summary["seen"] = compute_metrics(is_seen)
    for name in by:
        labels, groups = _assign_groups(graph, triples, name)
        groups = np.where(is_ranked, groups, -1)
        summary[f"by_{name}"] = {
            labels[i]: compute_metrics(groups == i) for i in np.unique(groups[is_ranked])
        }
    return summary


def check_breakdowns(by: Sequence[str]) -> None:
    """Raises `InputError` for a name that is not one of `BREAKDOWNS`."""
    for name in by:
        if name not in BREAKDOWNS:
            suggestion = suggest_near_matches(name, BREAKDOWNS)
            raise InputError(f"`by={name}` is not one of {', '.join(BREAKDOWNS)}.{suggestion}")


def _assign_groups(
    graph: Graph, triples: np.ndarray, name: str
) -> tuple[Sequence[str], np.ndarray]:
    """Returns the groups' labels, and each rank's group in a shape that broadcasts to `[n, 2]`."""
    check_breakdowns([name])
    if name == "relation":
        return graph.relations, triples[:, 1:2]
    if name == "frequency":
        labels, bins = assign_frequency_bins(graph)
        return labels, bins[triples[:, 1:2]]
    if name == "degree":
        degrees = graph.degrees[triples[:, ::-2]]
        return list(_DEGREE_BINS), np.digitize(degrees, list(_DEGREE_BINS.values())) - 1
    return SIDES, np.arange(2)


def _compute_terms(ranks: np.ndarray) -> dict[str, np.ndarray]:
    """Returns, for each metric, the values whose mean it is."""
    return {"mrr": 1 / ranks, "mean_rank": ranks, **{f"hits@{k}": ranks <= k for k in _HITS}}


def _summarize_methods(methods: list[np.ndarray], mask: np.ndarray) -> list[dict[str, Any]]:
    """Returns the metrics of each method's ranks `[n, 2]` within `mask`, with their intervals.

    The bootstrap resamples triples, as the two ranks of one are correlated.
    """
    terms = [values for ranks in methods for values in _compute_terms(ranks).values()]
    sums, counts = np.where(mask, terms, 0).sum(axis=2).T, mask.sum(axis=1, keepdims=True)
    intervals = compute_bootstrap_intervals(lambda x: x @ sums / (x @ counts), [len(mask)])
    summaries = [rank_metrics(ranks[mask]) for ranks in methods]
    return [
        {**metrics, "intervals": dict(zip(metrics, bounds.round(6).tolist(), strict=True))}
        for metrics, bounds in zip(summaries, np.split(intervals, len(methods)), strict=True)
    ]
