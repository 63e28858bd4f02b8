"""Significance tests and confidence intervals, over seeds and over test triples."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from conformae_jax.errors import InputError

# The number of resamples falls within this range as the rows exceed the budget.
_RESAMPLE_COUNT_RANGE, _RESAMPLED_ROW_BUDGET = (200, 1000), 10**7
_CHUNK_ELEMENT_COUNT = 2**20


def compute_wilcoxon_p_value(scores: ArrayLike, baseline: ArrayLike) -> float:
    """The paper's one-sided Wilcoxon signed-rank test that `scores` exceed `baseline`.

    Pairs with no difference are dropped, and tied differences share their mean rank. With `n`
    pairs left the p-value is at least `2**-n`: it takes five seeds to fall below 0.05.

    Args:
      scores: `[num_seeds]`, higher is better.
      baseline: `[num_seeds]`, from the same seeds in the same order.

    Returns:
      The probability of a gain at least this consistent if neither method were better; 1 if no pair
      differs.
    """
    from scipy import stats

    scores, baseline = _validate_seed_scores(scores), _validate_seed_scores(baseline)
    if len(scores) != len(baseline):
        raise InputError(
            f"`scores` has {len(scores)} values and `baseline` {len(baseline)}; expected one each "
            "per seed."
        )
    # Rounding keeps the error of the subtraction from breaking a tie.
    gains = np.round(scores - baseline, 12)
    gains = gains[gains != 0]
    if not len(gains):
        return 1.0
    if len(gains) == 1:
        return 0.5 if gains[0] > 0 else 1.0
    return float(stats.wilcoxon(gains, alternative="greater").pvalue)


def compute_mean_interval(values: ArrayLike, *, confidence: float = 0.95) -> tuple[float, float]:
    """Returns the mean of `values [num_seeds]` and the half-width of its Student's t interval.

    With one seed the variance is undefined, so the half-width is NaN.
    """
    from scipy import special

    values = _validate_seed_scores(values)
    if not 0 < confidence < 1:
        raise InputError(f"`confidence={confidence}` must be strictly between 0 and 1.")
    if len(values) == 1:
        return float(values[0]), math.nan
    quantile = special.stdtrit(len(values) - 1, (1 + confidence) / 2)
    return float(values.mean()), float(quantile * values.std(ddof=1) / math.sqrt(len(values)))


def compute_bootstrap_intervals(
    compute_metrics: Callable[..., np.ndarray], sizes: Sequence[int]
) -> np.ndarray:
    """Returns `[num_metrics, 2]`, 95% percentile intervals. They are the same in every call.

    Args:
      compute_metrics: Takes, for each stratum, `[num_resamples, size]`, how often each of its rows
        was drawn. Returns `[num_resamples, num_metrics]`.
      sizes: The positive row count of each stratum. Each is resampled to its own size.
    """
    rng = np.random.default_rng(0)
    resample_count = int(np.clip(_RESAMPLED_ROW_BUDGET // sum(sizes), *_RESAMPLE_COUNT_RANGE))
    step = max(_CHUNK_ELEMENT_COUNT // sum(sizes), 1)

    def draw_counts(count: int, size: int) -> np.ndarray:
        cells = rng.integers(size, size=(count, size)) + size * np.arange(count)[:, None]
        return np.bincount(cells.ravel(), minlength=count * size).reshape(count, size).astype(float)

    metrics = [
        compute_metrics(*(draw_counts(min(step, resample_count - start), size) for size in sizes))
        for start in range(0, resample_count, step)
    ]
    return np.quantile(np.concatenate(metrics), [0.025, 0.975], axis=0).T


def _validate_seed_scores(values: ArrayLike) -> np.ndarray:
    """Returns `values` as a float vector, if they are one or more finite numbers."""
    values = np.asarray(values, np.float64)
    if values.ndim != 1 or not len(values) or not np.isfinite(values).all():
        raise InputError(f"The scores are {values}; expected one finite number per seed.")
    return values
