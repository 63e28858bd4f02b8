import hypothesis.strategies as st
import numpy as np
import pytest
from hypothesis import given
from sklearn import metrics

from conformae_jax.evaluation.classification import compute_reliability, summarize_classification

TIED_SCORES = st.lists(st.integers(0, 4), min_size=1, max_size=12).map(lambda x: np.array(x) / 4)


@given(TIED_SCORES, TIED_SCORES)
def test_metrics_equal_those_of_scikit_learn(positives, negatives):
    summary = summarize_classification(positives, negatives, 0.5)
    scores = np.concatenate([positives, negatives])
    labels = np.arange(len(scores)) < len(positives)
    expected = {
        "auroc": metrics.roc_auc_score(labels, scores),
        "average_precision": metrics.average_precision_score(labels, scores),
        "accuracy": metrics.accuracy_score(labels, scores >= 0.5),
    }
    assert summary.pop("intervals").keys() == expected.keys()
    assert summary == pytest.approx(expected)


def test_the_interval_of_the_accuracy_is_binomial():
    positives = np.repeat([0.9, 0.1], [400, 100])
    low, high = summarize_classification(positives, 1 - positives, 0.5)["intervals"]["accuracy"]
    half_width = 1.96 * (0.8 * 0.2 / 1000) ** 0.5
    assert (low, high) == pytest.approx((0.8 - half_width, 0.8 + half_width), abs=0.004)


def test_reliability_against_literal_values():
    bins = compute_reliability(np.array([0.12, 0.18, 1, 0.9]), np.array([0, 1, 1, 1]))
    np.testing.assert_allclose(bins, [[0.15, 0.95], [0.5, 1], [2, 2]])
    assert bins.expected_error == pytest.approx((0.35 + 0.05) / 2)
