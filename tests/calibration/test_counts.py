import numpy as np

from conformae_jax.calibration.counts import QueryCounts


def test_fitted_estimates_follow_the_answer_count_and_not_the_later_histogram():
    # Entities 0 to 59 have one answer at the fit, and 60 to 89 gain theirs afterwards.
    triples = np.array([[entity, 0, 100] for entity in range(90)], np.int32)
    queries = np.array([[0, 0], [60, 0], [95, 0]])
    before, after = (
        QueryCounts(triples[:60], 101, None),
        QueryCounts(triples, 101, None, triples[:60]),
    )
    answered, _, unanswered = before.estimate_missing(queries)
    np.testing.assert_allclose(
        after.estimate_missing(queries, as_fitted=True), [answered, answered, unanswered]
    )
    assert after.estimate_missing(queries)[2] > 3 * unanswered
    np.testing.assert_allclose(
        after.estimate_missing(queries), after.estimate_all_missing(0)[queries[:, 0]]
    )
