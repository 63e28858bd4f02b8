"""Metrics of true against false triples, and the reliability of probabilities."""

from typing import Any, NamedTuple

import numpy as np

from conformae_jax.evaluation.significance import compute_bootstrap_intervals

_BIN_COUNT = 10


class Reliability(NamedTuple):
    """The bins of equal width that hold any probability. Each field is `[num_bins]`.

    Attributes:
      probabilities: The mean probability.
      frequencies: The fraction that were true.
      counts: The number of probabilities.
    """

    probabilities: np.ndarray
    frequencies: np.ndarray
    counts: np.ndarray

    @property
    def expected_error(self) -> float:
        """The expected calibration error: the mean gap of the bins, weighted by their counts."""
        return float(np.average(abs(self.probabilities - self.frequencies), weights=self.counts))


def compute_reliability(probabilities: np.ndarray, labels: np.ndarray) -> Reliability:
    """Compares `probabilities [n]` with the boolean `labels [n]`, in ten bins."""
    bins = np.minimum(probabilities * _BIN_COUNT, _BIN_COUNT - 1).astype(int)
    _, bins, counts = np.unique(bins, return_inverse=True, return_counts=True)
    means = (np.bincount(bins, values) / counts for values in (probabilities, labels))
    return Reliability(*means, counts)  # type: ignore[call-arg]


def summarize_classification(
    positives: np.ndarray, negatives: np.ndarray, threshold: float | None
) -> dict[str, Any]:
    """Returns `auroc`, `average_precision`, `accuracy` and their `intervals`, ready for JSON.

    Args:
      positives: `[n]`, `n > 0`, the scores of true triples.
      negatives: `[m]`, `m > 0`, those of false ones.
      threshold: The lowest score that counts as true. With None, there is no `accuracy`.

    Example:
      >>> summarize_classification(np.array([0.9, 0.4]), np.array([0.6, 0.1]), 0.5)["auroc"]
      0.75
    """
    classes = [np.sort(positives), np.sort(negatives)]
    # For each positive, how many rows of each class score below it, and at most as high.
    (positive_lows, _), (negative_lows, negative_highs) = (
        [np.searchsorted(x, classes[0], side) for side in ("left", "right")] for x in classes
    )
    sizes = [len(x) for x in classes]

    def compute_metrics(*weights: np.ndarray) -> np.ndarray:
        true, false = (np.pad(x.cumsum(axis=1), ((0, 0), (1, 0))) for x in weights)
        wins = (false[:, negative_lows] + false[:, negative_highs]) / (2 * sizes[1])
        hits, misses = sizes[0] - true[:, positive_lows], sizes[1] - false[:, negative_lows]
        precisions = hits / np.maximum(hits + misses, 1)
        metrics = [(weights[0] * x).sum(axis=1) / sizes[0] for x in (wins, precisions)]
        if threshold is not None:
            missed, rejected = (np.searchsorted(x, threshold) for x in classes)
            metrics.append((sizes[0] - true[:, missed] + false[:, rejected]) / sum(sizes))
        return np.stack(metrics, axis=1)

    names = ("auroc", "average_precision", "accuracy")
    values = compute_metrics(*(np.ones((1, size)) for size in sizes))[0].tolist()
    intervals = compute_bootstrap_intervals(compute_metrics, sizes).round(6).tolist()
    return {
        **dict(zip(names, values, strict=False)),
        "intervals": dict(zip(names, intervals, strict=False)),
    }
