"""Scores, best answers and nearest neighbours, between labels and the score function."""

import logging
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import tqdm

from conformae_jax.calibration.maps import MAX_PROBABILITY, ScoredEdges, build_scored_edges
from conformae_jax.data.edges import (
    SIDES,
    build_edges,
    decode_direction,
    encode_direction,
    invert_direction,
)
from conformae_jax.data.graph import Graph
from conformae_jax.data.labels import format_label_sample
from conformae_jax.data.options import DEFAULT_DIALECT
from conformae_jax.data.queries import encode_query_keys, pack_by_query
from conformae_jax.data.triples import find_inverse_relations
from conformae_jax.errors import InputError
from conformae_jax.evaluation.ranking import (
    Normalizers,
    Scores,
    compute_normalizers,
    require_finite,
    select_top_answers,
)
from conformae_jax.inference.filters import (
    compute_visible_rate,
    index_hidden_triples,
    index_non_candidates,
    override_absent_mirrors,
    override_known_triples,
    shows_trained_facts,
)
from conformae_jax.inference.links import Link, build_links
from conformae_jax.inference.state import ModelState
from conformae_jax.ops.batching import map_batches, plan_batches
from conformae_jax.ops.index import Index
from conformae_jax.ops.lookups import mask_known_answers

logger = logging.getLogger(__name__)

_PROGRESS_STEP = 2**13


def build_side_edges(triples: np.ndarray, side: str) -> np.ndarray:
    """Returns the edges that seek the given side of each triple."""
    if side not in SIDES:
        raise InputError(f'side={side!r} must be "object" or "subject".')
    return np.split(build_edges(triples), 2)[SIDES.index(side)]


def check_count(count: int, name: str = "top_k") -> None:
    """Raises `InputError` unless `count`, the value of the parameter `name`, is positive."""
    if not isinstance(count, int | np.integer) or count < 1:
        raise InputError(f"`{name}={count}` must be a whole number of at least 1.")


def round_up_size(count: int, limit: int) -> int:
    """Returns 16, 128, 1024, ..., or `limit`: sizes are few, so that programs are compiled once."""
    size = 16
    while size < count:
        size *= 8
    return min(size, limit)


def compute_scores(model: ModelState, triples: np.ndarray, side: str) -> np.ndarray:
    """Returns float32 `[n]`, the score of each triple's `side`."""
    return score_edges(model, build_side_edges(triples, side)).scores


def score_edges(model: ModelState, edges: np.ndarray, progress: bool = False) -> ScoredEdges:
    """Scores `edges [n, 3]` against the untrained candidates, in one pass for each query."""
    if not len(edges):
        return ScoredEdges(edges, *np.zeros((3, 0), np.float32))
    num_entities, query_count = len(model.entities), len(np.unique(encode_query_keys(edges)))
    width = round_up_size(len(edges) // query_count, num_entities)
    rows, row_indices, columns = pack_by_query(edges, width)
    arguments = (model.build_link_scores(), index_non_candidates(model))
    plan, results = plan_batches(len(rows), num_entities), []
    chunks = np.split(rows, range(_PROGRESS_STEP, len(rows), _PROGRESS_STEP))
    is_silent = not progress or len(chunks) == 1
    with tqdm.tqdm(desc="Scoring", total=len(rows), unit="query", disable=is_silent) as bar:
        for chunk in chunks:
            results.append(map_batches(_gather_normalized_scores, chunk, *arguments, plan=plan))
            bar.update(len(chunk))
    scores, normalizers = jax.tree.map(lambda *parts: np.concatenate(parts), *results)
    scores = require_finite(scores[row_indices, columns])
    return build_scored_edges(
        model.query_counts, edges, scores, [x[row_indices] for x in normalizers]
    )


def predict_links(
    model: ModelState, queries: Any, top_k: int, allowed: np.ndarray, hide: str
) -> list[Link]:
    """Returns the `top_k` best answers to each query that `allowed` has and `hide` does not name.

    The query's own entity is an answer only for a relation that has a trained self loop.
    """
    check_count(top_k)
    rows = _encode_queries(model, queries)
    if not len(rows):
        return []
    require_trained_relations(model, decode_direction(rows[:, 1])[0])
    _warn_on_reversed_queries(model.graph, rows)
    return convert_to_links(model, predict_edges(model, rows, top_k, allowed, hide), hide)


def predict_edges(
    model: ModelState, rows: np.ndarray, top_k: int, allowed: np.ndarray, hide: str
) -> ScoredEdges:
    """As `predict_links`, for encoded queries `rows [n, 2]`, `n > 0`."""
    filter_index, num_entities = index_hidden_triples(model, hide), len(model.entities)
    shows_facts = shows_trained_facts(model, hide)
    scores, answers, normalizers = map_batches(
        _select_normalized_answers,
        rows,
        model.build_link_scores(lift_facts=shows_facts),
        filter_index,
        index_non_candidates(model) if shows_facts else None,
        allowed,
        plan=plan_batches(len(rows), num_entities),
        k=round_up_size(top_k + 1, num_entities),
    )
    require_finite(np.maximum(scores, 0))
    counts = model.query_counts
    is_answer = (scores != -np.inf) & (
        counts.allows_self_loops(rows)[:, None] | (answers != rows[:, :1])
    )
    query, column = np.nonzero(is_answer & (np.cumsum(is_answer, axis=1) <= top_k))
    edges, scores = np.column_stack([rows[query], answers[query, column]]), scores[query, column]
    return build_scored_edges(counts, edges, scores, [x[query] for x in normalizers])


def convert_to_links(model: ModelState, answers: ScoredEdges, hide: str) -> list[Link]:
    """Labels the result of `predict_edges`, and adds any probabilities."""
    probabilities = None
    if model.calibration is not None:
        visible_rate = compute_visible_rate(model, hide)
        estimates = model.calibration.estimate_answers(model.query_counts, answers, visible_rate)
        # A mirror's lift is the log odds that it is its query's one missing answer.
        floors = np.maximum(estimates, MAX_PROBABILITY * np.exp(answers.log_probabilities))
        probabilities = override_absent_mirrors(model, answers.edges, estimates, floors)
        if shows_trained_facts(model, hide):
            probabilities = override_known_triples(model, answers.edges, probabilities)
    return build_links(model.graph, answers.edges, answers.scores, probabilities)


def select_relations(model: ModelState, relation: str | None) -> np.ndarray:
    """Returns the id of `relation`, which must be trained, or for None of every trained one."""
    if relation is None:
        return np.unique(model.trained_triples[:, 1])
    relations = model.relation_vocabulary.ids([relation])
    require_trained_relations(model, relations)
    return relations


def require_trained_relations(model: ModelState, relations: np.ndarray) -> None:
    """Raises `InputError` if any of the relation ids has no trained triple."""
    counts = np.bincount(model.trained_triples[:, 1], minlength=len(model.relations))
    if labels := [model.relations[x] for x in np.unique(relations[counts[relations] == 0])]:
        raise InputError(
            f"Untrained relation: {format_label_sample(labels)} has no training triple, so its "
            "scores are arbitrary. Add triples of it to the training split, or train with "
            "`train_on_all`."
        )


def mask_allowed_answers(
    model: ModelState, candidates: Iterable[str] | None, concept: str | None
) -> np.ndarray:
    """Returns bool `[num_entities]`: those in both `candidates` and `concept`, where given."""
    allowed = np.full(len(model.entities), candidates is None)
    if candidates is not None:
        allowed[model.entity_vocabulary.ids(candidates)] = True
    return allowed if concept is None else allowed & model.concept_views.mask_members(str(concept))


def find_neighbours(model: ModelState, entity: str, top_k: int) -> list[tuple[str, float]]:
    """Returns the other entities with the highest cosine to `entity`."""
    check_count(top_k)
    (entity_id,) = model.entity_vocabulary.ids([entity])
    similarities = require_finite(compute_cosines(model.embeddings, model.embeddings[entity_id]))
    nearest = np.argsort(-similarities, kind="stable")[: top_k + 1]
    return [
        (model.entities[i], float(similarities[i])) for i in nearest[nearest != entity_id][:top_k]
    ]


def compute_cosines(rows: np.ndarray, vector: np.ndarray) -> np.ndarray:
    """Returns `[n]`, the cosine of each row with `vector`."""
    lengths = np.sqrt(np.einsum("nd,nd->n", rows, rows)) * np.linalg.norm(vector)
    return rows @ vector / np.maximum(lengths, 1e-30)


def _gather_normalized_scores(
    scores: Scores, non_candidates: Index, rows: jax.Array
) -> tuple[jax.Array, Normalizers]:
    """Takes rows of a query `(entity, direction)` and `n` answers, and returns `[batch, n]`."""
    values = scores(rows[:, :2])
    unfiltered = mask_known_answers(values, non_candidates, rows)
    return jnp.take_along_axis(values, rows[:, 2:], axis=1), compute_normalizers(unfiltered, rows)


def _select_normalized_answers(
    scores: Scores,
    filter_index: Index,
    non_candidates: Index | None,
    allowed: jax.Array,
    queries: jax.Array,
    *,
    k: int,
) -> tuple[jax.Array, jax.Array, Normalizers]:
    """The normalizers ignore `allowed`. They filter `non_candidates` if given."""
    values = scores(queries)
    excluded = filter_index if non_candidates is None else non_candidates
    normalizers = compute_normalizers(mask_known_answers(values, excluded, queries), queries)
    return *select_top_answers(lambda _: values, filter_index, allowed, queries, k=k), normalizers


def _warn_on_reversed_queries(graph: Graph, queries: np.ndarray) -> None:
    """Warns of queries whose entity occurs only on the sought side of the relation."""
    facts = graph.facts
    is_queried = np.zeros(graph.num_entities, bool)
    is_queried[queries[:, 0]] = True
    edges = build_edges(facts[is_queried[facts[:, 0]] | is_queried[facts[:, 2]]])
    known_keys, keys = (x[:, 0].astype(np.int64) << 32 | x[:, 1] for x in (edges, queries))
    reversed_queries = queries[
        np.isin(invert_direction(keys), known_keys) & ~np.isin(keys, known_keys)
    ]
    # In a symmetric relation, such a query asks for a missing mirror.
    relations = decode_direction(reversed_queries[:, 1])[0]
    pairs = find_inverse_relations(facts[np.isin(facts[:, 1], relations)]) if len(relations) else []
    reversed_queries = reversed_queries[~np.isin(relations, [a for a, b in pairs if a == b])]
    if len(reversed_queries):
        entity, direction = reversed_queries[0].tolist()
        relation, is_inverse = decode_direction(direction)
        side, other_count = SIDES[is_inverse], len(reversed_queries) - 1
        logger.warning(
            "%r is only ever the %s of %r. To query it on that side, use `%s`.%s",
            *(graph.entities[entity], side, graph.relations[relation], side),
            f" The same holds for {other_count:,} more queries." if other_count else "",
        )


def _encode_queries(model: ModelState, queries: Any) -> np.ndarray:
    """Returns int32 `[n, 2]`, rows `(entity, direction)`."""
    if not isinstance(queries, list | tuple):
        from conformae_jax.io.encoding import collect_existing_labels
        from conformae_jax.io.tables import read_queries

        queries = read_queries(queries, DEFAULT_DIALECT, collect_existing_labels(model.graph))
    for query in queries:
        is_triple = not isinstance(query, str) and len(query) == 3
        if not is_triple or query[1] is None or (query[0] is None) == (query[2] is None):
            raise InputError(
                f"The query {query!r} must have a relation and either a subject or an object, "
                "with None for the other."
            )
    entities = model.entity_vocabulary.ids(o if s is None else s for s, _, o in queries)
    relations = model.relation_vocabulary.ids(r for _, r, _ in queries)
    inverse = np.array([s is None for s, _, _ in queries], np.int32)
    return np.stack([entities, encode_direction(relations, inverse)], axis=1)
