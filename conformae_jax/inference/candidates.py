"""The top candidates of a query from one pass, and their softmax under several filters."""

import dataclasses
from typing import Self

import jax
import numpy as np

from conformae_jax.calibration.maps import ScoredEdges, build_scored_edges
from conformae_jax.data.edges import build_edges
from conformae_jax.data.queries import encode_query_keys
from conformae_jax.data.triples import is_in
from conformae_jax.evaluation.ranking import (
    EdgeSummary,
    Normalizers,
    plan_validation,
    summarize_edges,
)
from conformae_jax.inference.filters import index_non_candidates, list_mirror_edges
from conformae_jax.inference.state import ModelState
from conformae_jax.ops.index import pad_index

# The precision of a float32 log-sum-exp, below which a difference of masses is noise.
_MIN_REMAINING_MASS = 1e-5


class CandidateLister:
    """Lists candidates by the program that ranked the validation triples, so nothing compiles."""

    def __init__(self, model: ModelState) -> None:
        self.model = model
        self._filter_index = pad_index(index_non_candidates(model), len(model.known().answers))

    def list_candidates(self, edges: np.ndarray) -> "CandidateLists":
        """Scores `edges [n, 3]`, `n >= 0`."""
        padded = edges if len(edges) else np.zeros((1, 3), np.int32)
        plan = plan_validation(self.model.graph)
        summary = summarize_edges(self.model.scores, self._filter_index, padded, plan)
        return CandidateLists(self.model, edges, jax.tree.map(lambda x: x[: len(edges)], summary))


@dataclasses.dataclass(frozen=True)
class CandidateLists:
    """Edges with their summaries, whose candidates include the held-out answers."""

    model: ModelState
    edges: np.ndarray
    summary: EdgeSummary

    @property
    def is_answer_listed(self) -> np.ndarray:
        """Whether each edge's answer scores as high as its query's last listed candidate."""
        return self.summary.scores >= self.summary.top_scores[:, -1]

    def select_distinct_queries(self) -> Self:
        """Keeps one edge of each query, except those whose ranks count a lifted mirror."""
        rows = np.unique(encode_query_keys(self.edges), return_index=True)[1]
        if self.model.mirrors is not None:
            mirror_keys = encode_query_keys(list_mirror_edges(self.model.mirrors))
            is_lifted = np.isin(encode_query_keys(self.edges[rows]), mirror_keys)
            rows = rows if is_lifted.all() else rows[~is_lifted]
        summary = jax.tree.map(lambda x: x[rows], self.summary)
        return dataclasses.replace(self, edges=self.edges[rows], summary=summary)

    def move_answers(self, ranks: np.ndarray) -> Self:
        """Gives each answer the score at position `ranks [n]` among it and its unknown rivals."""
        scores = self.summary.scores
        rivals = np.where(self._mark_held_out(), -np.inf, self.summary.top_scores)
        ordered = -np.sort(-np.column_stack([rivals, scores]), axis=1)
        columns = np.minimum(ranks.astype(int), np.isfinite(ordered).sum(axis=1)) - 1
        moved = ordered[np.arange(len(scores)), columns]
        return dataclasses.replace(self, summary=self.summary._replace(scores=moved))

    def normalize_over_untrained(self) -> ScoredEdges:
        """Returns the edges, with the held-out answers as candidates."""
        return self._hide_candidates(np.zeros(self.summary.top_answers.shape, bool))

    def normalize_over_unknown(self) -> ScoredEdges:
        """Returns the edges, with no held-out answer but each edge's own as a candidate."""
        is_own = self.summary.top_answers == self.edges[:, 2:]
        return self._hide_candidates(self._mark_held_out() & ~is_own)

    def expand_answers(self, missing: np.ndarray | None = None) -> tuple[ScoredEdges, np.ndarray]:
        """Returns an edge for each listed candidate that is unknown or among triples `missing`.

        Also returns its position among those, from 1. As in a rank, that counts a self loop.
        """
        is_hidden, listed = self._mark_held_out(), self._expand_edges()
        if missing is not None:
            is_hidden &= ~is_in(listed, build_edges(missing)).reshape(is_hidden.shape)
        queries = self._hide_candidates(is_hidden, exclude_self=True)
        is_kept = ~is_hidden & np.isfinite(self.summary.top_scores)
        positions = np.cumsum(is_kept, axis=1)
        is_kept &= ~self._mark_forbidden_loops()
        answers = queries.select(np.nonzero(is_kept)[0])
        scores = self.summary.top_scores[is_kept]
        return answers._replace(edges=listed[is_kept.ravel()], scores=scores), positions[is_kept]

    def _expand_edges(self) -> np.ndarray:
        answers = self.summary.top_answers
        return np.column_stack([self.edges[:, :2].repeat(answers.shape[1], 0), answers.ravel()])

    def _mark_held_out(self) -> np.ndarray:
        graph = self.model.graph
        held_out = build_edges(np.concatenate([graph.valid, graph.test]))
        return is_in(self._expand_edges(), held_out).reshape(self.summary.top_answers.shape)

    def _mark_forbidden_loops(self) -> np.ndarray:
        is_loop = self.summary.top_answers == self.edges[:, :1]
        return is_loop & ~self.model.query_counts.allows_self_loops(self.edges)[:, None]

    def _hide_candidates(self, is_hidden: np.ndarray, exclude_self: bool = False) -> ScoredEdges:
        """Subtracts listed candidates from the normalizers. Unlisted ones have little mass."""
        scores, (log_totals, _, self_scores), top_scores, answers = self.summary
        is_loop = answers == self.edges[:, :1]
        remaining = np.where(is_hidden | is_loop, -np.inf, top_scores.astype(float))
        log_totals = np.maximum(log_totals, np.finfo(np.float32).min)
        listed_mass = np.exp(np.where(is_loop, -np.inf, top_scores) - log_totals[:, None]).sum(1)
        log_tails = log_totals + np.log(np.maximum(1 - listed_mass, _MIN_REMAINING_MASS))
        normalizers = Normalizers(
            np.logaddexp(np.logaddexp.reduce(remaining, axis=1), log_tails),
            np.maximum(remaining.max(axis=1), top_scores[:, -1]),
            np.where((is_hidden & is_loop).any(axis=1), -np.inf, self_scores),
        )
        edges = self.edges * [1, 1, 0] - [0, 0, 1] if exclude_self else self.edges
        return build_scored_edges(self.model.query_counts, edges, scores, normalizers)
