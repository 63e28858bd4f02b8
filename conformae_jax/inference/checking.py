"""Fact checking: the probability that a given triple is true, and its metrics."""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from conformae_jax.calibration.counts import QueryCounts
from conformae_jax.calibration.maps import LinkWeights
from conformae_jax.data.edges import SIDES, build_edges
from conformae_jax.data.labels import Vocabulary
from conformae_jax.data.triples import drop_duplicates, find_rows, is_in
from conformae_jax.errors import InputError
from conformae_jax.evaluation.classification import summarize_classification
from conformae_jax.inference.filters import override_known_triples
from conformae_jax.inference.prediction import build_side_edges, score_edges
from conformae_jax.inference.state import ModelState

logger = logging.getLogger(__name__)

_UNKNOWN, _AMBIGUOUS = -1, -2


class CheckedRows(NamedTuple):
    """The result for each of some labelled rows.

    Attributes:
      triples: int32 `[n, 3]`, negative for a label that names no entity or relation, or several.
      scores: `[n]`, those of the objects; NaN for a row that cannot be scored.
      probabilities: `[n]`; NaN there too, and everywhere if the run has no calibration.
      statuses: Strings `[n]`: why a row has no score, or what the run already knows of it.
    """

    triples: np.ndarray
    scores: np.ndarray
    probabilities: np.ndarray
    statuses: np.ndarray

    @property
    def is_scored(self) -> np.ndarray:
        """Whether each row has a score."""
        return ~np.isnan(self.scores)


def check_triples(
    model: ModelState, triples: np.ndarray, progress: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Returns each encoded triple's score as an object, and its probability or NaN."""
    objects = score_edges(model, build_side_edges(triples, "object"), progress)
    probabilities = np.full(len(triples), np.nan)
    if model.calibration is not None:
        probabilities = override_known_triples(model, objects.edges, probabilities)
        is_scorable = np.isin(triples[:, 1], model.trained_triples[:, 1])
        rows = np.flatnonzero(np.isnan(probabilities) & is_scorable)
        subjects = score_edges(model, build_side_edges(triples[rows], "subject"), progress)
        sides = (objects.select(rows), subjects)
        probabilities[rows] = model.calibration.estimate_truth(model.query_counts, *sides)
    return objects.scores, probabilities


def check_rows(
    model: ModelState, rows: Sequence[tuple[str, str, str]], progress: bool = False
) -> CheckedRows:
    """As `check_triples` for labels. A row with an unknown one is kept, and gets a status."""
    graph, entities = model.graph, model.entity_vocabulary
    vocabularies = (entities, model.relation_vocabulary, entities)
    triples = np.stack(
        [_encode_labels(x, [row[i] for row in rows]) for i, x in enumerate(vocabularies)], axis=1
    )
    statuses = np.full(len(rows), "", object)
    is_untrained = (triples[:, 1] >= 0) & ~np.isin(triples[:, 1], model.trained_triples[:, 1])
    faults = {"untrained relation": is_untrained}
    for column, name in enumerate(("subject", "relation", "object")):
        faults[f"unknown {name}"] = triples[:, column] == _UNKNOWN
        faults[f"ambiguous {name}"] = triples[:, column] == _AMBIGUOUS
    for fault, mask in faults.items():
        statuses[mask] = [f"{x}, {fault}" if x else fault for x in statuses[mask]]

    indices = np.flatnonzero(statuses == "")
    scores, probabilities = np.full((2, len(rows)), np.nan)
    scores[indices], probabilities[indices] = check_triples(model, triples[indices], progress)
    known = {
        "held-out fact": graph.facts,
        "known fact": model.trained_triples,
        "known negative": graph.negatives,
    }
    for status, others in known.items():
        statuses[indices[is_in(triples[indices], others)]] = status
    return CheckedRows(triples, scores, probabilities, statuses)


def classify_triples(
    model: ModelState, triples: np.ndarray | None, negatives: np.ndarray
) -> dict[str, Any]:
    """Returns the metrics of `triples`, by default the test split, against `negatives`.

    Only triples that neither the model nor its calibration was fitted on count. A test triple that
    the model later trained on counts if the calibration stored its probability from before.
    """
    graph, calibration = model.graph, model.calibration
    positives = drop_duplicates(graph.test if triples is None else triples)
    negatives = _drop_rows(negatives, is_in(negatives, positives), "negatives are true triples")
    is_fitted = is_in(negatives, graph.negatives)
    negatives = _drop_rows(negatives, is_fitted, "negatives were given to train, so not held out")
    if not len(negatives):
        raise InputError(
            "`negatives` has no false triple of this graph, other than those that the run was "
            "trained with. Keep some negatives out of training, and give those."
        )
    is_other = ~np.isin(positives[:, 1], negatives[:, 1])
    positives = _drop_rows(positives, is_other, "true triples have a relation with no negative")
    is_fitted = is_in(positives, np.concatenate([model.trained_triples, graph.valid]))
    stored = np.zeros(0)
    stored_rows = np.full(len(positives), -1)
    if calibration is not None and "test" in model.trained_splits:
        stored_rows = find_rows(positives, calibration.test_triples)
        stored = calibration.test_probabilities[stored_rows[stored_rows >= 0]]
    is_dropped = is_fitted & (stored_rows < 0)
    _drop_rows(positives, is_dropped, "true triples were fitted on, and have no held-out score")
    current = positives[~is_fitted]
    positives = np.concatenate([current, positives[stored_rows >= 0]])
    if not len(positives):
        raise InputError(
            "`negatives` needs true triples that the model was not fitted on, and there are none. "
            "Give `triples`, or train with a test split."
        )

    scores, negative_scores = np.split(
        _score_truth(model, np.concatenate([current, negatives])), [len(current)]
    )
    threshold = None if calibration is None or len(stored) else 0.5
    if len(stored):
        logger.warning(
            "There is no accuracy: the test triples were scored before the model trained on them, "
            "and the negatives after. Give other `triples`, or train with `train_on_all=False`."
        )
    # As for the stored probabilities, the counts are those of before the fine-tuning.
    counts = QueryCounts(graph.train, graph.num_entities, None)
    degree_scores = [
        (counts.count_answers(build_edges(x)) + 1).reshape(2, -1).prod(axis=0)
        for x in (positives, negatives)
    ]
    return {
        **summarize_classification(np.concatenate([scores, stored]), negative_scores, threshold),
        "num_positives": len(positives),
        "num_negatives": len(negatives),
        "degree_baseline": summarize_classification(*degree_scores, None),  # type: ignore[call-arg]
    }


def _score_truth(model: ModelState, triples: np.ndarray) -> np.ndarray:
    """Returns the probabilities; without a calibration, the scores that `discover` orders by."""
    sides = [score_edges(model, build_side_edges(triples, side)) for side in SIDES]
    if model.calibration is None:
        return np.mean(
            [LinkWeights().compute_terms(model.query_counts, side) for side in sides], axis=0
        )
    return model.calibration.estimate_truth(model.query_counts, *sides)


def _drop_rows(triples: np.ndarray, is_dropped: np.ndarray, cause: str) -> np.ndarray:
    if is_dropped.any():
        logger.warning(
            "%d of the %d %s. The classification metrics leave them out.",
            *(is_dropped.sum(), len(triples), cause),
        )
    return triples[~is_dropped]


def _encode_labels(vocabulary: Vocabulary, labels: list[str]) -> np.ndarray:
    def encode_label(label: str) -> int:
        try:
            return vocabulary.ids([label]).item() if label in vocabulary else _UNKNOWN
        except InputError:  # Several entities have this name.
            return _AMBIGUOUS

    ids = {label: encode_label(label) for label in set(labels)}
    return np.fromiter(map(ids.__getitem__, labels), np.int32, len(labels))
