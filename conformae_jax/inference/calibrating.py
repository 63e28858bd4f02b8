"""Fits a model's `Calibration` to its validation triples, with a bounded number of queries.

The reranker's weights were fitted on the same triples, so their scores are optimistic. Their
stored ranks are cross-fitted, so each held-out answer is moved to the position that its rank gives.
"""

import dataclasses
import logging

import numpy as np
from scipy import special

from conformae_jax.calibration import maps, sampling
from conformae_jax.calibration.links import LinkSample, fit_link_maps
from conformae_jax.calibration.logistic import LogisticMap, fit_logistic
from conformae_jax.calibration.maps import Calibration, ScoredEdges
from conformae_jax.data.edges import build_edges
from conformae_jax.data.graph import Graph
from conformae_jax.data.queries import convert_to_triples, encode_query_keys, reverse_edges
from conformae_jax.data.triples import find_rows, is_in
from conformae_jax.inference.candidates import CandidateLister, CandidateLists
from conformae_jax.inference.state import ModelState

logger = logging.getLogger(__name__)

_MIN_TRIPLES = 20
# The sample grows with the training time, within limits on its size times the entity count.
_SAMPLE_SIZE_RANGE = (500, 4000)
_SCORE_COUNT_RANGE = (2**23, 2**30)
# The second is for `discover`, whose best links are a small part of any sample.
_TRAINING_TRIPLES_PER_SAMPLE = (64, 20)
# With known negatives, corruptions are the false class of this weight, in triples, and at least
# this fraction of it. They keep a triple that is unlike any negative from passing as true.
_CORRUPTION_PSEUDOCOUNT, _MIN_CORRUPTION_SHARE = 20, 0.02
_MAX_UNKNOWN_LINKS, _STORED_LINK_COUNT = 2000, 100
# Without a test split of about the validation split's size, the hiding fraction is not measured.
_MAX_SPLIT_RATIO, _DEFAULT_HIDING_FRACTION = 2, 0.45


def fit_calibration(model: ModelState) -> Calibration | None:
    """Returns None if there are too few validation triples. `model` has not trained on them."""
    graph, rng = model.graph, np.random.default_rng(model.config.seed)
    is_held_out = ~is_in(graph.valid, graph.train)
    if is_held_out.sum() < _MIN_TRIPLES or model.valid_ranks is None:
        logger.warning(
            "There are no probabilities: calibration needs %d validation triples, and has %d.",
            *(_MIN_TRIPLES, is_held_out.sum()),
        )
        return None
    valid, ranks = graph.valid[is_held_out], model.valid_ranks[is_held_out]
    size, link_size = (_choose_sample_size(graph, x) for x in _TRAINING_TRIPLES_PER_SAMPLE)
    rows = rng.permutation(len(valid))[:link_size]
    lister = CandidateLister(model)
    positives = lister.list_candidates(build_edges(valid[rows]))
    missing_rate = len(valid) / len(graph.train)

    queries = positives.select_distinct_queries()
    answer_map, hiding_fraction = _fit_answer_maps(queries, valid, ranks, missing_rate)
    positives = positives.move_answers(ranks[rows].T.ravel())
    links = _sample_links(rng, lister, positives, len(rows) / len(valid), link_size)
    link_weights, link_map, link_knots, link_scores = fit_link_maps(links, graph.num_relations)
    corruptions, _ = sampling.corrupt_triples(rng, np.resize(valid[rows], (size // 2, 3)), graph)
    corruption_map = _fit_truth_map(lister, positives, corruptions, group_penalty=20)
    calibration = Calibration(
        missing_rate,
        answer_map,
        hiding_fraction,
        link_weights,
        link_map,
        corruption_map,
        link_knots=link_knots,
    )
    if len(graph.negatives):
        negatives = rng.permutation(graph.negatives)[:size]
        share = _CORRUPTION_PSEUDOCOUNT / (_CORRUPTION_PSEUDOCOUNT + len(negatives))
        calibration = dataclasses.replace(
            calibration,
            negative_map=_fit_truth_map(lister, positives, negatives, group_penalty=2),
            corruption_share=max(share, _MIN_CORRUPTION_SHARE),
        )
    calibration = _store_best_links(calibration, links, link_scores)
    return _store_test_sample(calibration, lister, rng.permutation(graph.test)[: size // 2])


def _choose_sample_size(graph: Graph, triples_per_sample: int) -> int:
    limits = np.array(_SCORE_COUNT_RANGE) // graph.num_entities
    size = min(np.clip(len(graph.train) // triples_per_sample, *limits), 2 * len(graph.valid))
    return int(np.clip(size, *_SAMPLE_SIZE_RANGE))


def _fit_answer_maps(
    queries: CandidateLists, valid: np.ndarray, ranks: np.ndarray, missing_rate: float
) -> tuple[LogisticMap, float]:
    """Returns the map of `predict`, and the `fraction` of `condition_on_hiding`.

    To measure that, a second map is fitted with the test answers as rivals that count as false. The
    fraction corrects its mean top probability for hiding them.
    """
    graph, counts = queries.model.graph, queries.model.query_counts
    answers, positions = queries.expand_answers(valid)
    is_right = _mark_held_out_positions(answers.edges, positions, valid, ranks)
    right_edges, top_answers = answers.edges[is_right], answers.select_first_answers()

    def estimate_counts(answers: ScoredEdges) -> np.ndarray:
        return missing_rate * counts.estimate_missing(answers.edges)

    def fit_map(answers: ScoredEdges, positions: np.ndarray) -> LogisticMap:
        design = maps.build_answer_design(counts, answers, estimate_counts(answers))
        labels = is_in(answers.edges, right_edges)
        return fit_logistic(design, labels, positions**-2.0, penalty=5, group_penalty=3)

    answer_map = fit_map(answers, positions)
    if not 1 / _MAX_SPLIT_RATIO <= len(graph.test) / len(valid) <= _MAX_SPLIT_RATIO:
        return answer_map, _DEFAULT_HIDING_FRACTION
    rival_map = fit_map(*queries.expand_answers(np.concatenate([valid, graph.test])))
    expected = estimate_counts(top_answers)
    design = maps.build_answer_design(counts, top_answers, expected)
    logits, test_expected = (
        rival_map.compute_logits(design),
        expected * len(graph.test) / len(valid),
    )
    fractions = np.linspace(0, 1, 21)
    totals = np.array([maps.condition_on_hiding(logits, test_expected, x).sum() for x in fractions])
    errors = np.abs(totals - special.expit(answer_map.compute_logits(design)).sum())
    return answer_map, float(fractions[errors.argmin()])


def _mark_held_out_positions(
    edges: np.ndarray, positions: np.ndarray, triples: np.ndarray, ranks: np.ndarray
) -> np.ndarray:
    """Returns whether `ranks` put one of `triples` at each position of each edge's query.

    A filtered rank does not count the query's other held-out answers, and a position does.
    """
    held_out, ranks = build_edges(triples), np.ceil(ranks.T.ravel()).astype(int)
    keys = encode_query_keys(held_out)
    order = np.lexsort([ranks, keys])
    better_counts = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    expected = np.column_stack([held_out[order, :2], ranks[order] + better_counts])
    return is_in(np.column_stack([edges[:, :2], positions]), expected)


def _sample_links(
    rng: np.random.Generator,
    lister: CandidateLister,
    positives: CandidateLists,
    sampled_fraction: float,
    query_count: int,
) -> LinkSample:
    """Joins `positives`, a fraction of the validation split, with a sample of unknown candidates.

    Both samples are of edges that their own query lists, so a triple can count for each side.
    """
    counts = lister.model.query_counts
    queries, inclusion = sampling.sample_queries(rng, lister.model.graph, counts, query_count)
    unknown, _ = lister.list_candidates(queries[:, [0, 1, 0]]).expand_answers()
    keys = encode_query_keys(queries)  # They are ascending.
    inclusion = inclusion[np.searchsorted(keys, encode_query_keys(unknown.edges))]
    priorities = np.exp(unknown.log_probabilities) * counts.estimate_missing(unknown.edges)
    size = min(query_count, _MAX_UNKNOWN_LINKS)
    rows, subsampling = sampling.sample_rows(rng, priorities / inclusion, size)
    reverse = lister.list_candidates(reverse_edges(unknown.edges[rows])).normalize_over_unknown()

    held_out, listed = (
        positives.normalize_over_unknown(),
        np.flatnonzero(positives.is_answer_listed),
    )
    opposite = (listed + len(held_out.edges) // 2) % len(held_out.edges)
    sides = (
        held_out.select(listed).concatenate(unknown.select(rows)),
        held_out.select(opposite).concatenate(reverse),
    )
    weights = sampled_fraction / (inclusion[rows] * subsampling)
    return LinkSample(
        convert_to_triples(sides[0].edges),
        np.mean([side.log_probabilities for side in sides], axis=0),
        np.mean([np.log(counts.estimate_missing(side.edges)) for side in sides], axis=0),
        np.repeat([True, False], [len(listed), len(rows)]),
        np.concatenate([np.ones(len(listed)), weights]),
    )


def _fit_truth_map(
    lister: CandidateLister,
    positives: CandidateLists,
    negatives: np.ndarray,
    group_penalty: float,
) -> LogisticMap:
    """Fits true triples against `negatives`, with the weight of the smaller class for each."""
    true = positives.normalize_over_untrained().split_sides()
    false = lister.list_candidates(build_edges(negatives)).normalize_over_untrained().split_sides()
    design = maps.build_truth_design(
        lister.model.query_counts, *map(ScoredEdges.concatenate, true, false)
    )
    sizes = np.array([len(true[0].edges), len(negatives)])
    weights = np.repeat(sizes.min() / np.maximum(sizes, 1), sizes)
    labels = np.repeat([True, False], sizes)
    return fit_logistic(design, labels, weights, penalty=2, group_penalty=group_penalty)


def _store_best_links(
    calibration: Calibration, links: LinkSample, scores: np.ndarray
) -> Calibration:
    """Keeps the best of the sampled links, so that a report needs no further query."""
    order = np.argsort(-scores, kind="stable")
    order = order[~links.is_held_out[order]]
    triples = links.triples[order].astype(np.int32)
    rows = np.flatnonzero(find_rows(triples, triples) == np.arange(len(triples)))[
        :_STORED_LINK_COUNT
    ]
    probabilities = calibration.estimate_links(scores[order[rows]])
    return dataclasses.replace(calibration, links=triples[rows], link_probabilities=probabilities)


def _store_test_sample(
    calibration: Calibration, lister: CandidateLister, triples: np.ndarray
) -> Calibration:
    """Keeps the probabilities of test triples and queries, which fine-tuning would inflate."""
    graph, counts = lister.model.graph, lister.model.query_counts
    triples = triples[~is_in(triples, np.concatenate([graph.train, graph.valid]))]
    if not len(triples):
        return calibration
    lists = lister.list_candidates(build_edges(triples))
    answers = lists.select_distinct_queries().expand_answers(graph.test)[0].select_first_answers()
    probabilities = calibration.estimate_answers(
        counts, answers, len(graph.test) / len(graph.train)
    )
    sides = lists.normalize_over_untrained().split_sides()
    return dataclasses.replace(
        calibration,
        top_answers=np.column_stack([probabilities, is_in(answers.edges, build_edges(graph.test))]),
        test_triples=triples,
        test_probabilities=calibration.estimate_truth(counts, *sides),
    )
