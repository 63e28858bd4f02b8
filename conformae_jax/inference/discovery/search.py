"""A best-first search for the links with the highest scores.

A link is found from the side with the higher term, which bounds its score, and no log probability
exceeds zero. So the search is exact once `top_k` links score above every remaining bound.

On a large graph that can take a pass over all entities for each of them, although the best links
come from the first queries. So an inexact search also stops when its links have stopped changing,
and a sample of the remaining queries predicts that they hold almost none better.
"""

import logging
from typing import NamedTuple

import numpy as np
import tqdm

from conformae_jax.calibration.maps import LinkWeights, build_scored_edges
from conformae_jax.data.edges import encode_direction
from conformae_jax.data.queries import convert_to_triples, encode_query_keys, reverse_edges
from conformae_jax.data.triples import is_in
from conformae_jax.evaluation.ranking import SUMMARY_SIZE, summarize_edges
from conformae_jax.inference import filters
from conformae_jax.inference.discovery.selection import LinkSelector
from conformae_jax.inference.state import ModelState
from conformae_jax.ops.batching import plan_batches

logger = logging.getLogger(__name__)

_MAX_LISTED_ANSWERS = 2**22
_PAGE_SIZE = 2**19
_BATCHES_PER_STEP = 4
_TYPICAL_QUERY_COUNT = 2048  # For each relation of a large graph, until the search stops.
# An inexact search compares its links whenever the number of listed queries has doubled from this.
_FIRST_CHECK_COUNT = 1024
# Fewer remaining queries than this cost little more than the sample, and are all searched.
_MIN_SKIPPED_COUNT = 4096
_MIN_SAMPLE_SIZE, _TAIL_SIZE = 512, 10
_MAX_CHANGED_FRACTION, _MAX_MISSED_FRACTION = 0.02, 0.05


class _Queue(NamedTuple):
    """Rows `[n, 3]`, each with an upper bound on the scores that it can lead to, and a term."""

    rows: np.ndarray = np.zeros((0, 3), np.int32)
    bounds: np.ndarray = np.zeros(0)
    terms: np.ndarray = np.zeros(0)

    def select(self, indices: np.ndarray) -> "_Queue":
        return _Queue._make(column[indices] for column in self)

    def extend(self, rows: np.ndarray, bounds: np.ndarray, terms: np.ndarray) -> "_Queue":
        return _Queue._make(map(np.concatenate, zip(self, (rows, bounds, terms), strict=True)))

    def mark_best(self, count: int) -> np.ndarray:
        is_best = np.zeros(len(self.bounds), bool)
        is_best[np.argpartition(-self.bounds, min(count, len(is_best) - 1))[:count]] = True
        return is_best


class LinkSearch:
    """The state of a search among the links of `relations` that the filter `hide` lets through.

    Attributes:
      unloaded_bound: The queries with a bound below this are not yet in `queries`.
      queries: Rows `(entity, direction, the number of answers listed so far)`.
      edges: Listed answers, whose other side is not yet scored.
      links: Scored triples; their bounds are their scores.
    """

    def __init__(
        self, model: ModelState, relations: np.ndarray, hide: str, max_per_entity: int | None
    ) -> None:
        self.unloaded_bound = np.inf
        self.queries, self.edges, self.links = _Queue(), _Queue(), _Queue()
        self._model, self._relations = model, relations
        self._selector = LinkSelector(model.trained_triples, relations, max_per_entity)
        self._weights = model.calibration.link_weights if model.calibration else LinkWeights()
        self._filter_index = filters.index_hidden_triples(model, hide)
        self._scores = model.build_link_scores(lift_facts=filters.shows_trained_facts(model, hide))
        # At most, both sides of each entity are listed, and then scored as reverse queries.
        num_entities = len(model.entities)
        query_count = min(4 * num_entities, _TYPICAL_QUERY_COUNT) * len(relations)
        self._plan = plan_batches(query_count, num_entities, runs_once=True)

    def find_links(
        self, top_k: int, is_exact: bool, progress: tqdm.tqdm
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the best triples and their scores."""
        max_per_entity, min_step = (
            self._selector.max_per_entity,
            _BATCHES_PER_STEP * self._plan.size,
        )
        listed_count, check_count, checked_links = 0, _FIRST_CHECK_COUNT, self.links.rows
        while True:
            query_level, edge_level = (
                x.bounds.max(initial=-np.inf) for x in (self.queries, self.edges)
            )
            level = max(query_level, edge_level, self.unloaded_bound)
            best = self._select_links(top_k)
            threshold = best.bounds[-1] if len(best.bounds) == top_k else -np.inf
            if threshold >= level:
                break
            if max_per_entity is None:
                self.links = best
                self.queries = self.queries.select(self.queries.bounds > threshold)
                self.edges = self.edges.select(self.edges.bounds > threshold)
            else:  # A later link can displace two, so only those above `level` are final.
                self._drop_saturated_entities(best.rows[best.bounds >= level], max_per_entity)
            remaining_count = int((self.queries.bounds > threshold).sum())
            progress.total = listed_count + remaining_count
            progress.update(listed_count - progress.n)

            # Steps grow with the work done, so that the bookkeeping stays a small part of it.
            step = max(min_step, min(listed_count // 8, 16 * min_step))
            is_check_due = (
                not is_exact
                and listed_count >= check_count
                and remaining_count > _MIN_SKIPPED_COUNT
            )
            if level == self.unloaded_bound:
                self._load_queries(threshold if max_per_entity is None else -np.inf)
            elif edge_level > threshold and (is_check_due or level == edge_level):
                self._score_best_edges(step, threshold)
            elif is_check_due:
                is_stable = np.mean(~is_in(best.rows, checked_links)) <= _MAX_CHANGED_FRACTION
                if (
                    is_stable
                    and self._estimate_missed_count(threshold, listed_count // 8)
                    <= _MAX_MISSED_FRACTION * top_k
                ):
                    logger.info(
                        "Skipped %d unpromising queries; `exact` searches them too.",
                        len(self.queries.rows),
                    )
                    best = self._select_links(top_k)
                    break
                check_count, checked_links = 2 * listed_count, best.rows
            else:
                listed_count += self._list_best_queries(step)
                # A batch or more of links is scored early, as their threshold prunes the rest.
                if np.sum(self.edges.bounds > threshold) >= self._plan.size:
                    self._score_best_edges(step // 4, threshold)
        return best.rows, best.bounds.astype(np.float32)

    def _estimate_missed_count(self, threshold: float, sample_size: int) -> float:
        """Estimates how many remaining queries have a new link above `threshold`.

        It scores the best new link of each of a sample, and fits an exponential tail to them.
        """
        rows = np.flatnonzero((self.queries.bounds > threshold) & (self.queries.rows[:, 2] == 0))
        sample = np.random.default_rng(len(rows)).permutation(rows)[
            : max(sample_size, _MIN_SAMPLE_SIZE)
        ]
        if len(sample) == 0:
            return np.inf
        edges = self._list_answers(sample)
        edges = edges.select(np.argsort(-edges.bounds, kind="stable"))
        edges = edges.select(~is_in(convert_to_triples(edges.rows), self.links.rows))
        self.edges = self.edges.extend(*edges)
        first_rows = np.unique(encode_query_keys(edges.rows), return_index=True)[1]
        tail = np.sort(self._score_edges(edges.select(first_rows)))[-_TAIL_SIZE - 1 :]
        if len(tail) <= _TAIL_SIZE:
            return len(tail) * len(rows) / len(sample)
        scale = max(np.mean(tail[1:] - tail[0]), 1e-6)
        return _TAIL_SIZE * len(rows) / len(sample) * np.exp(min(tail[0] - threshold, 0) / scale)

    def _load_queries(self, floor: float) -> None:
        """Adds the next `_PAGE_SIZE` queries, and any that tie with the last."""
        counts, parts, size, min_bound = self._model.query_counts, [], 0, -np.inf
        for relation in self._relations.tolist():
            directions = [encode_direction(relation, is_inverse) for is_inverse in (False, True)]
            terms = [
                self._weights.compute_query_terms(counts.estimate_all_missing(x), x)
                for x in directions
            ]
            for direction, own, other in zip(directions, terms, terms[::-1], strict=True):
                bounds = np.minimum(own, (own + other.max()) / 2)
                is_next = (bounds < self.unloaded_bound) & (bounds >= max(min_bound, floor))
                rows = np.flatnonzero(is_next)[:, None] * [1, 0, 0] + [0, direction, 0]
                parts.append(_Queue(rows.astype(np.int32), bounds[is_next], own[is_next]))
                size += len(rows)
            if size > 2 * _PAGE_SIZE:
                page = _Queue._make(map(np.concatenate, zip(*parts, strict=True)))
                min_bound = np.partition(page.bounds, -_PAGE_SIZE)[-_PAGE_SIZE]
                parts, size = [page.select(page.bounds >= min_bound)], _PAGE_SIZE
        self.queries = _Queue._make(map(np.concatenate, zip(self.queries, *parts, strict=True)))
        self.unloaded_bound = min_bound

    def _list_best_queries(self, step: int) -> int:
        """Moves the next answers of the best queries to `edges`. Returns the query count."""
        if not len(self.queries.rows):
            return 0
        seen = self.queries.rows[self.queries.bounds.argmax(), 2]
        indices = np.flatnonzero(self.queries.rows[:, 2] == seen)
        step = max(min(step, _MAX_LISTED_ANSWERS // _choose_depth(seen)), 1)
        indices = indices[self.queries.select(indices).mark_best(step)]
        self.edges = self.edges.extend(*self._list_answers(indices))
        return len(indices)

    def _list_answers(self, indices: np.ndarray) -> _Queue:
        """Returns the next answers of some of `queries`, which have all listed equally many."""
        counts, num_entities = self._model.query_counts, len(self._model.entities)
        chosen, seen = self.queries.select(indices), self.queries.rows[indices[0], 2]
        depth = _choose_depth(seen)
        self.queries = _Queue._make(np.delete(column, indices, axis=0) for column in self.queries)

        plan = plan_batches(len(indices), num_entities) if seen else self._plan
        summary = summarize_edges(
            self._scores, self._filter_index, chosen.rows * [1, 1, 0], plan, depth
        )
        # No entity has the id -1, so a query's own competes only where it can answer.
        normalized = build_scored_edges(counts, chosen.rows | [0, 0, -1], *summary[:2])
        with np.errstate(invalid="ignore"):  # A query may have no candidate.
            terms = (chosen.terms - normalized.log_totals)[:, None] + summary.top_scores[:, seen:]
        is_link = np.isfinite(summary.top_scores[:, seen:])
        if depth < num_entities:
            bounds = np.minimum(chosen.bounds, terms[:, -1])
            deeper = _Queue(chosen.rows * [1, 1, 0] + [0, 0, depth], bounds, chosen.terms)
            self.queries = self.queries.extend(*deeper.select(is_link[:, -1]))
        answers = summary.top_answers[:, seen:]
        is_link &= counts.allows_self_loops(chosen.rows)[:, None] | (answers != chosen.rows[:, :1])
        edges = np.column_stack([chosen.rows[np.nonzero(is_link)[0], :2], answers[is_link]])
        missing = counts.estimate_missing(reverse_edges(edges))
        reverse_terms = self._weights.compute_query_terms(missing, edges[:, 1])
        terms = terms[is_link]
        return _Queue(edges, np.minimum(terms, (terms + reverse_terms) / 2), terms)

    def _score_best_edges(self, step: int, threshold: float) -> None:
        """Moves up to `step` of the `edges` with a bound above `threshold` to `links`."""
        if len(self.edges.rows):
            is_chosen = self.edges.mark_best(step) & (self.edges.bounds > threshold)
            chosen, self.edges = self.edges.select(is_chosen), self.edges.select(~is_chosen)
            self._score_edges(chosen)

    def _score_edges(self, edges: _Queue) -> np.ndarray:
        """Adds those of `edges` that `links` lacks, and returns their two-sided scores."""
        edges = edges.select(~is_in(convert_to_triples(edges.rows), self.links.rows))
        if not len(reverse := reverse_edges(edges.rows)):
            return np.zeros(0)
        counts = self._model.query_counts
        summary = summarize_edges(self._scores, self._filter_index, reverse, self._plan)
        sides = build_scored_edges(counts, reverse, *summary[:2])
        scores = (edges.terms + self._weights.compute_terms(counts, sides)) / 2
        self.links = self.links.extend(convert_to_triples(edges.rows), scores, scores)
        return scores

    def _select_links(self, top_k: int) -> _Queue:
        links = self.links.select(np.argsort(-self.links.bounds, kind="stable"))
        return links.select(self._selector.select_rows(links.rows)[:top_k])

    def _drop_saturated_entities(self, final: np.ndarray, max_per_entity: int) -> None:
        ends = np.concatenate([final[:, 0], final[final[:, 0] != final[:, 2], 2]])
        is_open = np.bincount(ends, minlength=len(self._model.entities)) < max_per_entity
        self.queries = self.queries.select(is_open[self.queries.rows[:, 0]])
        self.edges = self.edges.select(is_open[self.edges.rows[:, ::2]].all(axis=1))
        rows = self.links.rows
        self.links = self.links.select(is_open[rows[:, ::2]].all(axis=1) | is_in(rows, final))


def _choose_depth(listed_count: int) -> int:
    """Returns the length of a query's next list of answers."""
    return max(8 * int(listed_count), SUMMARY_SIZE)
