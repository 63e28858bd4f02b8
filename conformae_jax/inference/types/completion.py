"""Ranks the known types for each entity, with calibrated probabilities.

Two estimators share one kernel: ridge regression, and a vote of the nearest typed entities. Both
have leave-one-out predictions in closed form. One logistic regression, shared by all the types, is
fitted on those and turns the estimates into probabilities. So a type with a single example is
calibrated too, and no example is set aside.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse, special

from conformae_jax.clustering.matrices import build_cover_matrix
from conformae_jax.errors import InputError
from conformae_jax.inference.state import ModelState
from conformae_jax.inference.types.kernels import RIDGE_PENALTY, build_kernel, tune_weights

# The typed entities that are used: to tune the kernel, as its landmarks, and to fit the regression.
_MAX_TUNED, _MAX_LANDMARKS, _MAX_EXAMPLES = 500, 2500, 20_000
_MAX_CALIBRATION_PAIRS = 1 << 20
_CHUNK_ELEMENTS = 1 << 20
# The vote weighs an example by this power of the kernel, at a total kernel weight of one.
_VOTE_SHARPNESS = 12.0
# The calibration's weights are shrunk to these, which decide where the examples are few.
_PRIOR_WEIGHTS = np.array([0.3, 0.0, 1.2, 1.3, 0.6, 0.1, 0.0, -1.0, 0.0])
_PRIOR_PRECISION = 3.0
_MAX_NEWTON_STEPS = 50


class TypePrediction(NamedTuple):
    """An entity's label, a type, and the probability that the entity has that type."""

    entity: str
    type: str
    probability: float


def complete_types(
    model: ModelState, types: Mapping[str, np.ndarray] | None, top_k: int
) -> list[TypePrediction]:
    """Returns the `top_k` likeliest types of each entity, by entity and the likeliest first."""
    if top_k < 1:
        raise InputError(f"`top_k={top_k}` must be at least 1.")
    names, predictions, entities = list(types or ()), [], iter(model.entities)
    for probabilities in estimate_type_probabilities(model, types or {}):
        best = np.argsort(-probabilities, axis=1, kind="stable")[:, :top_k]
        values = np.take_along_axis(probabilities, best, axis=1)
        for ids, row, entity in zip(best.tolist(), values.tolist(), entities, strict=False):
            predictions += [
                TypePrediction(entity, names[i], x) for i, x in zip(ids, row, strict=True)
            ]
    return predictions


def estimate_type_probabilities(
    model: ModelState, types: Mapping[str, np.ndarray]
) -> Iterator[np.ndarray]:
    """Yields `[n, len(types)]` for consecutive chunks of the entities. A known type has exactly 1.

    The typed entities must be a fair sample, each with all of its types, for the probabilities to
    be calibrated. An entity may have several types, so a row need not sum to one.

    Args:
      model: Any model, a baseline too.
      types: The ids of each type's known members.
    """
    known = build_cover_matrix(list(types.values()), model.graph.num_entities).T.tocsr()
    typed_count = np.count_nonzero(np.diff(known.indptr))
    if known.nnz == typed_count * len(types):
        raise InputError(
            "`types` must have entities that differ in their types, but "
            + (f"all {typed_count} have the same." if types else "there are none.")
            + " Give a table of (entity, type) with examples of at least two types."
        )
    examples = _select_examples(model.config.seed, known)
    targets, kernel = known[examples], build_kernel(model)
    tuned = np.random.default_rng(model.config.seed).permutation(len(examples))[:_MAX_TUNED]
    tuned_targets = targets[tuned][:, np.unique(targets[tuned].indices)].toarray()
    kernel = kernel._replace(
        weights=tune_weights(kernel.select_entities(examples[tuned]), tuned_targets)
    )
    landmarks = kernel.select_entities(examples[:_MAX_LANDMARKS])
    step = max(_CHUNK_ELEMENTS // max(min(len(examples), _MAX_LANDMARKS), len(types)), 1)

    def iterate_logs(entities: np.ndarray) -> Iterator[np.ndarray]:
        for start in range(0, len(entities), step):
            yield kernel.select_entities(entities[start : start + step]).compute_logs(landmarks)

    logs = np.concatenate(list(iterate_logs(examples)))
    coefficients, leverages = _fit_ridge(np.exp(logs, dtype=np.float64), targets)
    counts, sharpness = targets.sum(axis=0), _VOTE_SHARPNESS / kernel.weights.sum()

    def compute_votes(logs: np.ndarray) -> np.ndarray:
        return special.softmax(sharpness * logs, axis=1) @ targets[:_MAX_LANDMARKS]

    rows = np.random.default_rng(model.config.seed).permutation(len(examples))
    rows = rows[: max(_MAX_CALIBRATION_PAIRS // len(types), _MAX_TUNED)]
    labels, leverage = targets[rows].toarray(), leverages[rows, None]
    estimates = (np.exp(logs[rows]) @ coefficients - leverage * labels) / (1 - leverage)
    np.fill_diagonal(logs, -np.inf)
    inputs = _build_inputs(estimates, compute_votes(logs[rows]), counts - labels, len(examples) - 1)
    is_candidate = counts > labels  # Without the entity, its type may have no example.
    weights = _fit_calibration(np.stack([x[is_candidate] for x in inputs], 1), labels[is_candidate])

    for index, logs in enumerate(iterate_logs(np.arange(known.shape[0]))):
        inputs = _build_inputs(
            np.exp(logs) @ coefficients, compute_votes(logs), counts, len(examples)
        )
        logits = sum(weight * x for weight, x in zip(weights.tolist(), inputs, strict=True))
        probabilities = special.expit(np.minimum(logits, 13), dtype=np.float64)
        probabilities[known[index * step : (index + 1) * step].nonzero()] = 1
        yield probabilities


def _select_examples(seed: int, known: sparse.csr_array) -> np.ndarray:
    """Returns typed entities in random order, after one of each type, so that a prefix has all."""
    typed = np.random.default_rng(seed).permutation(np.flatnonzero(np.diff(known.indptr)))
    positions, types = known[typed].nonzero()
    is_first = np.isin(np.arange(len(typed)), positions[np.unique(types, return_index=True)[1]])
    return np.concatenate([typed[is_first], typed[~is_first][:_MAX_EXAMPLES]])


def _fit_ridge(
    similarities: np.ndarray, targets: sparse.csr_array
) -> tuple[np.ndarray, np.ndarray]:
    """Kernel ridge regression by Nyström's method, which is exact if each example is a landmark.

    Args:
      similarities: `[num_examples, num_landmarks]`. The landmarks are the first examples.
      targets: `[num_examples, num_types]`.

    Returns:
      The coefficients `[num_landmarks, num_types]`, and each example's leverage.
    """
    count = similarities.shape[1]
    system = similarities.T @ similarities + RIDGE_PENALTY * similarities[:count]
    # Equal entities make the system singular, and the float32 kernel slightly indefinite.
    system[np.diag_indices(count)] += 1e-4
    solved = linalg.cho_solve(linalg.cho_factor(system), similarities.T)
    leverages = np.einsum("ij,ji->i", similarities, solved)
    return (solved @ targets).astype(np.float32), leverages.astype(np.float32)


def _build_inputs(
    estimates: np.ndarray, votes: np.ndarray, counts: np.ndarray, total: int
) -> list[np.ndarray]:
    """Returns the calibration's inputs, each `[n, num_types]`.

    Args:
      estimates: Those of the ridge regression.
      votes: The weighted share of the similar examples that have each type.
      counts: The number of examples that have each type, of `total`.
    """
    estimates, votes = estimates.clip(0, 1), votes.clip(0, 1)
    frequencies = special.logit((counts + 0.5) / (total + 1)).astype(np.float32)
    inputs: list = [
        np.float32(1),
        estimates,
        np.log(estimates + 0.01),
        -np.log(1.05 - estimates),
        np.log(votes + 0.001),
        -np.log(1.01 - votes),
        frequencies,
        estimates / np.maximum(counts, 1),
        estimates.max(axis=1, keepdims=True) - estimates,
    ]
    return list(np.broadcast_arrays(*inputs))


def _fit_calibration(inputs: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Returns the weights of a logistic regression with a Gaussian prior, by Newton's method."""
    inputs, weights = inputs.astype(np.float64), _PRIOR_WEIGHTS

    def compute_loss(weights: np.ndarray) -> float:
        logits = inputs @ weights
        penalty = _PRIOR_PRECISION / 2 * np.sum((weights - _PRIOR_WEIGHTS) ** 2)
        return np.sum(np.logaddexp(0, logits) - labels * logits) + penalty

    loss = compute_loss(weights)
    for _ in range(_MAX_NEWTON_STEPS):
        predicted = special.expit(inputs @ weights)
        gradient = (predicted - labels) @ inputs + _PRIOR_PRECISION * (weights - _PRIOR_WEIGHTS)
        hessian = (inputs.T * (predicted * (1 - predicted))) @ inputs
        step = np.linalg.solve(hessian + _PRIOR_PRECISION * np.eye(len(weights)), gradient)
        if step @ gradient < 1e-3:
            break
        while (new_loss := compute_loss(weights - step)) > loss:
            step /= 2
        weights, loss = weights - step, new_loss
    return weights
