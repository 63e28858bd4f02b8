"""Fits the score of `discover`, and its map to a probability."""

from typing import NamedTuple

import numpy as np

from conformae_jax.calibration.logistic import (
    LogisticMap,
    build_design,
    fit_logistic,
    look_up_values,
)
from conformae_jax.calibration.maps import LinkWeights, build_link_design

# A small sample must not undo the order that the scores and the counts give.
_MIN_SLOPE, _EXPONENT_RANGE = 0.5, (0.5, 1.25)
# The map bends at these quantiles of the held-out scores, so that every segment has data.
_KNOT_QUANTILES = (0.03, 0.1, 0.25, 0.5, 0.75, 0.9, 0.97, 1)
_FOLD_COUNT = 4


class LinkSample(NamedTuple):
    """Held-out triples and unknown candidates.

    Attributes:
      triples: `[n, 3]`.
      log_probabilities: `[n]`, the mean of the log-softmax over both sides.
      log_missing: `[n]`, the same of the log of the query's estimated missing count.
      is_held_out: bool `[n]`.
      weights: `[n]`, proportional to the inverse of each row's inclusion probability.
    """

    triples: np.ndarray
    log_probabilities: np.ndarray
    log_missing: np.ndarray
    is_held_out: np.ndarray
    weights: np.ndarray


def fit_link_maps(
    links: LinkSample, num_relations: int
) -> tuple[LinkWeights, LogisticMap, np.ndarray, np.ndarray]:
    """Returns the weights of a link's score, a monotone map and its knots, and the scores."""
    # A relation's offset fits the noise of its own rows, which would inflate the highest odds.
    folds = (links.triples[:, 0] + links.triples[:, 2]) % _FOLD_COUNT
    held_out_scores = np.empty(len(folds))
    for fold in range(_FOLD_COUNT):
        _, scores = _fit_link_weights(links, folds != fold, num_relations)
        held_out_scores[folds == fold] = scores[folds == fold]
    labels = links.is_held_out
    knots = np.quantile(held_out_scores[labels] if labels.any() else 0, _KNOT_QUANTILES)
    design = build_link_design(held_out_scores, knots)
    link_map = fit_logistic(design, labels, links.weights, penalty=1)
    weights, scores = _fit_link_weights(links, np.ones(len(folds), bool), num_relations)
    return weights, link_map, knots, scores


def _fit_link_weights(
    links: LinkSample, is_fitted: np.ndarray, num_relations: int
) -> tuple[LinkWeights, np.ndarray]:
    """Fits on the rows of `is_fitted`. Also returns the score of every row."""
    fitted = LinkSample._make(column[is_fitted] for column in links)
    columns = [(fitted.log_probabilities + fitted.log_missing, 1.0), (fitted.log_missing, 0.0)]
    design = build_design(columns, [(fitted.triples[:, 1], 1)])
    linear = fit_logistic(design, fitted.is_held_out, fitted.weights, penalty=20, group_penalty=10)
    slope = max(linear.weights[1], _MIN_SLOPE)
    exponent = np.clip(1 + linear.weights[2] / slope, *_EXPONENT_RANGE)
    offsets = look_up_values(linear.keys, linear.effects, np.arange(num_relations)) / slope
    scores = links.log_probabilities + exponent * links.log_missing + offsets[links.triples[:, 1]]
    return LinkWeights(np.asarray(exponent), offsets), scores
