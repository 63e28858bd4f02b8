import hypothesis.extra.numpy as hnp
import hypothesis.strategies as st
import numpy as np
import pytest
from hypothesis import given
from sklearn.linear_model import LogisticRegression

from conformae_jax.calibration.logistic import build_design, fit_logistic, split_segments


def test_the_fit_equals_that_of_scikit_learn():
    rng = np.random.default_rng(0)
    features, groups = rng.normal(2, 1, (400, 3)), rng.integers(4, size=400)
    labels = rng.logistic(size=400) < features[:, 0] - features[:, 1] + groups / 2 - 1
    weights = rng.uniform(0.5, 2, 400)
    columns = [(features[:, 0], 0), (features[:, 1], 0)]
    design = build_design(columns, [(groups, 1), (groups + 10, features[:, 2])])
    fitted = fit_logistic(design, labels, weights, penalty=2, group_penalty=2)

    indicators = np.eye(4)[groups]
    dense = np.hstack([features[:, :2], indicators, indicators * features[:, 2:]])
    oracle = LogisticRegression(C=0.5, tol=1e-8, max_iter=999).fit(dense, labels, weights)
    expected = oracle.decision_function(dense)
    np.testing.assert_allclose(fitted.compute_logits(design), expected, atol=0.02)


def test_a_feature_with_a_positive_default_never_gets_a_negative_weight():
    values = np.linspace(-2, 2, 50)
    fitted = fit_logistic(build_design([(values, 1)]), values < 0, np.ones(50), penalty=1)
    assert fitted.weights[1] == pytest.approx(0.05)


def test_one_class_gives_even_odds_and_an_unseen_group_has_no_effect():
    design = build_design([(np.arange(4.0), 1)], [(np.arange(4), 1)])
    fitted = fit_logistic(design, np.ones(4, bool), np.ones(4), penalty=1)
    assert not fitted.compute_logits(design).any()


@given(hnp.arrays(float, 5, elements=st.floats(-50, 50)))
def test_segments_sum_to_their_values(values):
    columns = [column for column, _ in split_segments(values, (-4, 0.5, 2), slope=1)]
    np.testing.assert_allclose(sum(columns), values, atol=1e-9)
