"""A small binary classifier. It is in NumPy, as its fit takes less time than a compilation."""

from typing import NamedTuple

import numpy as np
from scipy import special

_WIDTH, _BATCH_SIZE, _EPOCHS = 48, 256, 4
_STEP_COUNT_RANGE = (150, 1500)
_LEARNING_RATE, _WEIGHT_DECAY = 0.01, 0.05


class Network(NamedTuple):
    """Two hidden layers with ReLU, whose first has a bias for each relation."""

    first: np.ndarray
    relation_biases: np.ndarray
    first_bias: np.ndarray
    second: np.ndarray
    second_bias: np.ndarray
    output: np.ndarray

    def compute_logits(self, features: np.ndarray, relations: np.ndarray) -> np.ndarray:
        """Returns `[n]` for standardised float32 `features [n, num_features]`."""
        return self._compute_layers(features, relations)[1] @ self.output

    def compute_gradients(
        self, features: np.ndarray, relations: np.ndarray, labels: np.ndarray
    ) -> "Network":
        """Returns the gradient of the mean log loss."""
        hidden, last = self._compute_layers(features, relations)
        errors = (special.expit(last @ self.output) - labels) / len(labels)
        last_errors = errors[:, None] * self.output * (last > 0)
        hidden_errors = last_errors @ self.second.T * (hidden > 0)
        width = hidden.shape[1]
        cells = (relations[:, None] * width + np.arange(width)).ravel()
        by_relation = np.bincount(cells, hidden_errors.ravel(), self.relation_biases.size)
        return Network(
            features.T @ hidden_errors,
            by_relation.reshape(-1, width).astype(hidden.dtype),
            hidden_errors.sum(axis=0),
            hidden.T @ last_errors,
            last_errors.sum(axis=0),
            errors @ last,
        )

    def _compute_layers(
        self, features: np.ndarray, relations: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        hidden = features @ self.first + self.relation_biases[relations] + self.first_bias
        hidden = np.maximum(hidden, 0)
        return hidden, np.maximum(hidden @ self.second + self.second_bias, 0)


def init_network(rng: np.random.Generator, feature_count: int, relation_count: int) -> Network:
    """Returns random weights and zero biases."""

    def sample_weights(*shape: int) -> np.ndarray:
        return rng.standard_normal(shape, np.float32) / shape[0] ** 0.5

    return Network(
        sample_weights(feature_count, _WIDTH),
        np.zeros((relation_count, _WIDTH), np.float32),
        np.zeros(_WIDTH, np.float32),
        sample_weights(_WIDTH, _WIDTH),
        np.zeros(_WIDTH, np.float32),
        sample_weights(_WIDTH),
    )


def fit_network(
    rng: np.random.Generator,
    features: np.ndarray,
    relations: np.ndarray,
    labels: np.ndarray,
    relation_count: int,
) -> Network:
    """Minimises the log loss by AdamW with a linear decay, on batches of balanced classes."""
    network = init_network(rng, features.shape[1], relation_count)
    moments = [(np.zeros_like(x), np.zeros_like(x)) for x in network]
    step_count = int(np.clip(_EPOCHS * len(labels) // _BATCH_SIZE, *_STEP_COUNT_RANGE))
    shape = (step_count, _BATCH_SIZE // 2)
    batches = np.hstack([rng.choice(np.flatnonzero(labels == x), shape) for x in (False, True)])
    for step, rows in enumerate(batches):
        gradients = network.compute_gradients(features[rows], relations[rows], labels[rows])
        rate = _LEARNING_RATE * (1 - step / step_count)
        correction = (1 - 0.99 ** (step + 1)) ** 0.5 / (1 - 0.9 ** (step + 1))
        for weights, gradient, (mean, variance) in zip(network, gradients, moments, strict=True):
            mean += 0.1 * (gradient - mean)
            variance += 0.01 * (gradient**2 - variance)
            weights -= rate * (
                correction * mean / np.sqrt(variance + 1e-12) + _WEIGHT_DECAY * weights
            )
    return network
