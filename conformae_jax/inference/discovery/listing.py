"""Lists the likeliest missing links with their probabilities."""

import numpy as np
import tqdm

from conformae_jax.data.edges import build_edges
from conformae_jax.data.graph import make_empty_triples
from conformae_jax.data.queries import reverse_edges
from conformae_jax.data.triples import is_in
from conformae_jax.inference import filters, prediction
from conformae_jax.inference.discovery.search import LinkSearch
from conformae_jax.inference.discovery.selection import LinkSelector
from conformae_jax.inference.links import Link, build_links
from conformae_jax.inference.state import ModelState

_MAX_STORED_LINKS_PER_ENTITY = 2


def discover_links(
    model: ModelState,
    relation: str | None,
    top_k: int,
    hide: str,
    progress: bool,
    max_per_entity: int | None = None,
    exact: bool = False,
) -> list[Link]:
    """Returns the `top_k` best links that are not among the facts that `hide` names.

    Of a link and its mirror under a symmetric or inverse relation, only the better is listed. A
    link is skipped if either of its entities is already in `max_per_entity` better ones.
    """
    prediction.check_count(top_k)
    if max_per_entity is not None:
        prediction.check_count(max_per_entity, "max_per_entity")
    search = LinkSearch(model, prediction.select_relations(model, relation), hide, max_per_entity)
    with tqdm.tqdm(desc="Searching", unit="query", mininterval=1, disable=not progress) as bar:
        triples, scores = search.find_links(top_k, exact, bar)
    edges = build_edges(triples)[: len(triples)]
    return build_links(model.graph, edges, scores, _estimate_links(model, edges, scores, hide))


def select_stored_links(model: ModelState, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the calibration's best links that are still unknown, and their probabilities."""
    if model.calibration is None:
        return make_empty_triples(), np.zeros(0)
    graph, links = model.graph, model.calibration.links
    # A link that was likely because its query had no answer is void once that query has one.
    counts, edges = model.query_counts, build_edges(links)
    is_answered = (counts.fitted.count_answers(edges) == 0) & (counts.count_answers(edges) > 0)
    is_known = is_in(links, np.concatenate([graph.facts, graph.negatives]))
    rows = np.flatnonzero(~is_known & ~is_answered.reshape(2, -1).any(axis=0))
    selector = LinkSelector(model.trained_triples, links[:, 1], _MAX_STORED_LINKS_PER_ENTITY)
    rows = rows[selector.select_rows(links[rows])[:count]]
    return links[rows], model.calibration.link_probabilities[rows]


def _estimate_links(
    model: ModelState, edges: np.ndarray, scores: np.ndarray, hide: str
) -> np.ndarray | None:
    """Returns the probability that each link is missing, if the model has a calibration."""
    calibration, counts = model.calibration, model.query_counts
    if calibration is None or not len(edges):
        return None
    if filters.shows_trained_facts(model, hide):  # They are in the softmax of `scores`.
        sides = prediction.score_edges(model, np.concatenate([edges, reverse_edges(edges)]))
        scores = calibration.link_weights.compute_terms(counts, sides).reshape(2, -1).mean(axis=0)
    visible_rate = filters.compute_visible_rate(model, hide)
    estimates = calibration.estimate_links(scores, visible_rate)
    estimates = filters.override_absent_mirrors(model, edges, estimates)
    return filters.override_known_triples(model, edges, estimates)
