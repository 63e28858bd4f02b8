"""Penalised logistic regression, with dense features and with an effect for each group of rows."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_MAX_ITERATIONS = 100


class Design(NamedTuple):
    """The inputs of a regression. Its first feature is a constant.

    Attributes:
      features: `[n, num_features]`.
      groups: int64 `[n, g]`, the key of each group that a row belongs to.
      group_values: `[n, g]`, the factor of that group's effect: 1 for an intercept.
      default_weights: `[num_features]`, to which the penalty shrinks the weights. A feature with
        a positive default keeps at least a twentieth of it.
    """

    features: np.ndarray
    groups: np.ndarray
    group_values: np.ndarray
    default_weights: np.ndarray


class LogisticMap(NamedTuple):
    """A fitted regression.

    Attributes:
      weights: `[num_features]`.
      keys: int64 `[num_groups]`, ascending.
      effects: `[num_groups]`. That of any other group is zero.
    """

    weights: np.ndarray
    keys: np.ndarray
    effects: np.ndarray

    def compute_logits(self, design: Design) -> np.ndarray:
        """Returns `[n]`, the log odds of each row."""
        effects = look_up_values(self.keys, self.effects, design.groups)
        return design.features @ self.weights + (effects * design.group_values).sum(axis=1)


def build_design(
    columns: Sequence[tuple[np.ndarray, float]],
    groups: Sequence[tuple[np.ndarray, np.ndarray | float]] = (),
) -> Design:
    """Takes each feature `[n]` with its default weight, and group keys `[n]` with their values."""
    size = len(columns[0][0])
    features, default_weights = zip((np.ones(size), 0.0), *columns, strict=True)
    keys, values = np.empty((size, len(groups)), np.int64), np.empty((size, len(groups)))
    for index, group in enumerate(groups):
        keys[:, index], values[:, index] = group
    return Design(np.stack(features, axis=1), keys, values, np.array(default_weights))


def split_segments(
    values: np.ndarray, knots: Sequence[float], slope: float
) -> list[tuple[np.ndarray, float]]:
    """Returns columns that sum to `values`, whose weights make a monotone piecewise linear map."""
    return [
        (np.clip(values, low, high) - np.clip(0, low, high), slope)
        for low, high in zip((-np.inf, *knots), (*knots, np.inf), strict=True)
    ]


def fit_logistic(
    design: Design,
    labels: np.ndarray,
    row_weights: np.ndarray,
    *,
    penalty: float,
    group_penalty: float = 1,
) -> LogisticMap:
    """Minimises the weighted log loss plus the two L2 penalties. The constant has no penalty.

    If a class is empty, as in a graph that has almost every possible fact, the odds are even.
    """
    from scipy import optimize, special

    if labels.all() or not labels.any():
        return LogisticMap(0 * design.default_weights, np.zeros(0, np.int64), np.zeros(0))
    keys, groups = np.unique(design.groups, return_inverse=True)
    groups = groups.reshape(design.groups.shape)
    feature_count = design.features.shape[1]
    # Centring and scaling only precondition the search: the objective is the same.
    means = np.average(design.features, axis=0, weights=row_weights)
    means[0] = 0
    features = design.features - means

    def sum_by_parameter(values: np.ndarray, power: int = 1) -> np.ndarray:
        terms = values[:, None] * design.group_values**power
        by_group = np.bincount(groups.ravel(), terms.ravel(), len(keys))
        return np.concatenate([values @ (features if power == 1 else features**power), by_group])

    defaults = np.concatenate([design.default_weights, np.zeros(len(keys))])
    penalties = np.repeat([1e-3, penalty, group_penalty], [1, feature_count - 1, len(keys)])
    scales = (0.1 * sum_by_parameter(row_weights, power=2) + penalties) ** -0.5

    def compute_loss(scaled: np.ndarray) -> tuple[float, np.ndarray]:
        parameters = scaled * scales
        weights, effects = np.split(parameters, [feature_count])
        logits = features @ weights + (effects[groups] * design.group_values).sum(axis=1)
        offsets = parameters - defaults
        loss = row_weights @ (np.logaddexp(0, logits) - labels * logits)
        gradient = sum_by_parameter(row_weights * (special.expit(logits) - labels))
        return loss + penalties @ offsets**2 / 2, (gradient + penalties * offsets) * scales

    result = optimize.minimize(
        compute_loss,
        defaults / scales,
        jac=True,
        method="L-BFGS-B",
        bounds=optimize.Bounds(np.where(defaults > 0, 0.05 * defaults / scales, -np.inf), np.inf),
        options={"maxiter": _MAX_ITERATIONS, "ftol": 1e-7},
    )
    weights, effects = np.split(result.x * scales, [feature_count])
    weights[0] -= means @ weights
    return LogisticMap(weights, keys, effects)


def look_up_values(keys: np.ndarray, values: np.ndarray, requested: np.ndarray) -> np.ndarray:
    """Returns the value of each `requested` key among the ascending `keys`, or zero."""
    if not len(keys):
        return np.zeros(requested.shape, values.dtype)
    positions = np.minimum(np.searchsorted(keys, requested), len(keys) - 1)
    return np.where(keys[positions] == requested, values[positions], 0)
