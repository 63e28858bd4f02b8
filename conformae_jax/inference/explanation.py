"""Why a link scores as it does: the terms of its score, and training facts that support it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from conformae_jax.config.settings import PRIOR_PARTS
from conformae_jax.data.edges import invert_direction
from conformae_jax.data.options import TripleSource
from conformae_jax.data.triples import is_in
from conformae_jax.inference import prediction
from conformae_jax.inference.links import SubjectLink, label_edges
from conformae_jax.inference.state import ModelState
from conformae_jax.ops.batching import map_batches, plan_batches
from conformae_jax.ops.index import Index
from conformae_jax.ops.lookups import take
from conformae_jax.reranking.base import compute_terms
from conformae_jax.reranking.lifting import LiftedScores
from conformae_jax.reranking.paths import BUDGETS, Rules, follow_paths, make_empty_rules
from conformae_jax.sharding import copy_to_host

Fact = tuple[str, str, str]

_NUM_PATHS, _NUM_PRECEDENTS = 3, 2
_TERM_NAMES = ("embedding", *PRIOR_PARTS, "associations", "attributes", "second_stage")


class Explanation(NamedTuple):
    """The explanation of one link.

    Attributes:
      parts: What the embedding, each part of the prior and its `second_stage` gave, and the lift of
        a `known_fact` or of its absent `mirror`; they sum to the score. Only their differences
        between the answers to one query matter.
      paths: Chains of training facts that join the two entities, the highest-scoring first.
      precedents: Training facts in which the entities most like the query's have this answer.
    """

    parts: dict[str, float]
    paths: tuple[tuple[Fact, ...], ...]
    precedents: tuple[Fact, ...]


def explain_links(model: ModelState, links: TripleSource, side: str | None) -> list[Explanation]:
    """Explains each link as an answer for `side`; with None, for the side that the link carries."""
    triples = model.encode(links)
    if not len(triples):
        return []
    edges = prediction.build_side_edges(triples, side or "object")
    if side is None and isinstance(links, list | tuple):
        seeks_subject = np.array([isinstance(link, SubjectLink) for link in links])
        edges[seeks_subject] = prediction.build_side_edges(triples, "subject")[seeks_subject]
    parts = _compute_parts(model, triples, edges)
    plan = plan_batches(len(edges), len(model.entities))
    rules, index = model.prior.rules if model.prior else make_empty_rules(), model.trained_index
    if index.mesh:  # Paths are followed in loops, which must not read other devices.
        index = jax.tree.map(copy_to_host, index).replace(mesh=None)
    paths = map_batches(_select_best_paths, edges, index, rules, plan=plan)
    index = jax.device_get(index)

    def label_facts(positions: np.ndarray) -> tuple[Fact, ...]:
        entities = np.searchsorted(index.offsets, positions, "right") - 1
        edges = np.column_stack([entities, index.directions[positions], index.answers[positions]])
        return tuple(label_edges(model.graph, edges))

    def find_similar_triples(entity: int, direction: int, answer: int) -> np.ndarray:
        positions = np.arange(index.offsets[answer], index.offsets[answer + 1])
        positions = positions[index.directions[positions] == invert_direction(direction)]
        positions = positions[index.answers[positions] != entity]
        similarities = prediction.compute_cosines(
            vectors[index.answers[positions]], vectors[entity]
        )
        return positions[np.argsort(-similarities, kind="stable")[:_NUM_PRECEDENTS]]

    vectors = model.embeddings
    return [
        Explanation(
            parts={name: float(values[row]) for name, values in parts.items()},
            paths=tuple(label_facts(path[path >= 0]) for path in paths[row] if path[-1] >= 0),
            precedents=label_facts(find_similar_triples(*edge)),
        )
        for row, edge in enumerate(edges.tolist())
    ]


def _compute_parts(
    model: ModelState, triples: np.ndarray, edges: np.ndarray
) -> dict[str, np.ndarray]:
    """Returns the terms `[n]` of each edge's score. A lift is listed if any edge has it."""
    plan = plan_batches(len(edges), len(model.entities))
    terms = map_batches(compute_terms, edges, model.scores, plan=plan)
    parts = {name: terms[name] for name in _TERM_NAMES if name in terms}
    is_trained = is_in(triples, model.trained_triples)
    if is_trained.any() or model.mirrors is not None:
        lifted = LiftedScores(model.scores, model.trained_index, model.mirrors)
        lifts = map_batches(LiftedScores.compute_lifts, edges, lifted, plan=plan)
        if is_trained.any():
            parts["known_fact"] = np.where(is_trained, lifts, 0)
        if lifts[~is_trained].any():
            parts["mirror"] = np.where(is_trained, 0, lifts)
    return parts


def _select_best_paths(graph: Index, rules: Rules, edges: jax.Array) -> jax.Array:
    """Returns `[batch, _NUM_PATHS, max_length]` positions in `graph`, with -1 before the start."""
    paths = follow_paths(graph, edges[:, :2])
    is_query_edge = (paths.parents < 0) & (take(graph.directions, paths.edges) == edges[:, 1:2])
    path_scores = rules.confidence(paths.rules) + 0.01 * paths.chances
    best, columns = jax.lax.top_k(
        jnp.where((paths.ends == edges[:, 2:]) & ~is_query_edge, path_scores, -1), _NUM_PATHS
    )
    columns, steps = jnp.where(best < 0, -1, columns), []
    for _ in BUDGETS:
        steps.append(jnp.where(columns < 0, -1, jnp.take_along_axis(paths.edges, columns, axis=1)))
        columns = jnp.where(columns < 0, -1, jnp.take_along_axis(paths.parents, columns, axis=1))
    return jnp.stack(steps[::-1], axis=-1)
