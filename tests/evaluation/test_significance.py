import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from conformae_jax.errors import InputError
from conformae_jax.evaluation.significance import compute_mean_interval, compute_wilcoxon_p_value


@given(st.lists(st.integers(-4, 4), min_size=1, max_size=7))
def test_wilcoxon_counts_the_sign_flips_that_do_as_well(gains):
    nonzero = np.array([gain for gain in gains if gain])
    ranks = stats.rankdata(abs(nonzero))
    flips = [ranks @ np.array(signs) for signs in itertools.product([0, 1], repeat=len(ranks))]
    expected = np.mean(np.array(flips) >= ranks[nonzero > 0].sum())

    baseline = np.linspace(0.3, 0.9, len(gains))
    assert compute_wilcoxon_p_value(baseline + np.array(gains) / 1000, baseline) == pytest.approx(
        expected
    )


@pytest.mark.parametrize(
    ("scores", "baseline", "expected"),
    [([1, 2], [1, 2], 1), ([2], [1], 0.5), ([1], [2], 1), (range(1, 31), [0] * 30, 2.0**-30)],
)
def test_wilcoxon_on_edge_cases(scores, baseline, expected):
    assert compute_wilcoxon_p_value(scores, baseline) == pytest.approx(expected)


def test_interval_matches_scipy():
    values = np.random.default_rng(0).normal(size=6)
    mean, half_width = compute_mean_interval(values, confidence=0.9)
    expected = stats.ttest_1samp(values, 0).confidence_interval(0.9)
    assert (mean - half_width, mean + half_width) == pytest.approx(tuple(expected))


def test_interval_without_variance():
    assert compute_mean_interval([0.5, 0.5]) == (0.5, 0)
    mean, half_width = compute_mean_interval([0.5])
    assert mean == 0.5
    assert math.isnan(half_width)


@pytest.mark.parametrize(
    "call",
    [
        lambda: compute_wilcoxon_p_value([1, 2], [1]),
        lambda: compute_wilcoxon_p_value([1, math.nan], [1, 2]),
        lambda: compute_mean_interval([]),
        lambda: compute_mean_interval([1, 2], confidence=95),
    ],
)
def test_invalid_arguments_raise(call):
    with pytest.raises(InputError):
        call()
