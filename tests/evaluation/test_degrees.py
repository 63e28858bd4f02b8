import hypothesis.strategies as st
import numpy as np
from hypothesis import given

import conformae_jax as cj
from conformae_jax.evaluation.degrees import rank_by_degree


@given(st.integers(0, 999), st.booleans(), st.booleans())
def test_ranks_equal_those_of_brute_force(seed, has_candidates, within_range):
    rng = np.random.default_rng(seed)
    train, triples = rng.integers([9, 2, 9], size=(15, 3)), rng.integers([9, 3, 9], size=(6, 3))
    graph = cj.Graph(tuple("abcdefghi"), tuple("rst"), train)
    allowed = rng.random(9) < 0.6 if has_candidates else np.ones(9, bool)
    known = set(map(tuple, np.concatenate([train, triples]).tolist()))
    ranks = rank_by_degree(graph, triples, allowed, within_range)
    for triple, pair in zip(triples.tolist(), ranks, strict=True):
        for column, rank in zip((2, 0), pair, strict=True):
            counts = np.bincount(train[train[:, 1] == triple[1], column], minlength=9)
            scores = list(zip(counts, graph.degrees, strict=True))
            rivals = [
                scores[x]
                for x in np.flatnonzero(allowed & (counts >= within_range))
                if (*triple[:column], x, *triple[column + 1 :]) not in known
            ]
            target = scores[triple[column]]
            assert rank == 1 + sum((x > target) + (x == target) / 2 for x in rivals)
