import numpy as np
import pytest

from conformae_jax.reranking.regression import Examples, fit_with_best_penalties
from conformae_jax.reranking.sources import CONTEXT_SIZE

EXAMPLE_COUNT, DIRECTION_COUNT, FEATURE_COUNT = 600, 40, 8
WEAK, STRONG = [0, 0, 0], [0, 10, 10]


@pytest.mark.parametrize("penalties", [[WEAK, STRONG], [STRONG, WEAK]])
@pytest.mark.parametrize("directions_differ", [False, True])
def test_directions_get_their_own_weights_only_if_those_rank_better(directions_differ, penalties):
    rng = np.random.default_rng(0)
    directions = rng.integers(DIRECTION_COUNT, size=EXAMPLE_COUNT, dtype=np.int32)
    features = rng.standard_normal((EXAMPLE_COUNT, 10, FEATURE_COUNT))
    features -= rng.standard_normal((EXAMPLE_COUNT, 1, FEATURE_COUNT))
    features[..., 0] -= (6 * (directions % 2) - 3)[:, None] if directions_differ else 1.5
    examples = Examples(
        features.astype(np.float16),
        np.zeros(features.shape[:2], np.float32),
        np.eye(CONTEXT_SIZE, dtype=np.float32)[0 * directions],
        directions,
    )
    masks = np.arange(EXAMPLE_COUNT) % 4 != np.arange(5)[:, None]
    batches = rng.integers(EXAMPLE_COUNT, size=(200, 64), dtype=np.int32)
    initial = {"x": np.zeros((CONTEXT_SIZE + DIRECTION_COUNT, FEATURE_COUNT), np.float32)}
    fitted = fit_with_best_penalties(examples, masks, np.float32(penalties), batches, initial)
    assert (np.abs(fitted["x"][-1, CONTEXT_SIZE:]).max() > 0.5) == directions_differ
