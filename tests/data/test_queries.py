import collections

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from conformae_jax.data.queries import pack_by_query


@given(st.integers(0, 2**32), st.integers(1, 80), st.integers(1, 5))
def test_packed_rows_hold_every_edge_in_the_fewest_rows(seed, edge_count, width):
    edges = np.random.default_rng(seed).integers([4, 2, 9], size=(edge_count, 3), dtype=np.int32)
    rows, row_indices, columns = pack_by_query(edges, width)
    np.testing.assert_array_equal(rows[row_indices, :2], edges[:, :2])
    np.testing.assert_array_equal(rows[row_indices, 2 + columns], edges[:, 2])
    counts = collections.Counter(map(tuple, edges[:, :2].tolist()))
    assert rows.shape == (sum(-(-count // width) for count in counts.values()), 2 + width)
