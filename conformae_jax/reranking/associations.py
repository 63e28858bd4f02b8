"""Estimates an entity's frequent edges from its other ones, as EASE does (Steck 2019).

An association is a pair of a direction and an answer that many entities share, such as "has the
profession actor". A ridge regression for each pair on all the others has a closed form, and
captures exact co-occurrences that embeddings of low rank lose.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from scipy import sparse

from conformae_jax.clustering.matrices import build_indicator
from conformae_jax.data.edges import build_edges, invert_direction
from conformae_jax.data.queries import encode_query_keys
from conformae_jax.errors import InputError
from conformae_jax.ops.lookups import take
from conformae_jax.reranking.evidence import DenseFeatures, Evidence

AssociationState = dict[str, Any]
"""The stored arrays: int32 `pairs [n, 2]`, each `(answer, direction)`, in the order of their query
keys; and float16 `weights [n, n]`, of each row's pair in the estimate of each column's."""

_PENALTY = 2.0
# Brings the estimates to the scale of the other features, for which the fit is tuned.
_FEATURE_SCALE = 4.0
_CHUNK_SIZE, _MAX_SIZE = 128, 8192


class AssociationStatistics(struct.PyTreeNode):
    """The `pairs` of the state, and float16 `estimates [n, num_entities]` for each entity."""

    pairs: jax.Array
    estimates: jax.Array

    def compute_evidence(self, queries: jax.Array) -> dict[str, Evidence]:
        """The estimate of each link from the side of the query's entity, and from the candidate's.

        Each is zero if that side's pair is not among `pairs`.
        """
        answers, directions = self.pairs.T
        num_entities, rows = self.estimates.shape[1], jnp.arange(len(queries))[:, None]
        columns = jnp.where(directions == queries[:, 1:], answers, num_entities)
        own = jnp.zeros((len(queries), num_entities), self.estimates.dtype)
        own = own.at[rows, columns].set(self.estimates[:, queries[:, 0]].T, mode="drop")
        is_reverse = (answers == queries[:, :1]) & (directions == invert_direction(queries[:, 1:]))
        reverse = take(self.estimates, is_reverse.argmax(axis=1)) * is_reverse.any(axis=1)[:, None]
        return {"estimates": DenseFeatures((own, reverse))}


def fit_associations(triples: np.ndarray, num_entities: int, size: int) -> AssociationState | None:
    """Fits the `size` most frequent pairs of `triples`. Returns None if `size` is zero."""
    if not isinstance(size, int | np.integer) or not 0 <= size <= _MAX_SIZE:
        raise InputError(f"`num_associations={size}` must be an integer from 0 to {_MAX_SIZE}.")
    if not size:
        return None
    from scipy import linalg  # Only training needs it, and it is slow to import.

    edge_pairs = build_edges(triples)[:, :0:-1]
    keys = encode_query_keys(edge_pairs)
    _, first_rows, counts = np.unique(keys, return_index=True, return_counts=True)
    pairs = edge_pairs[first_rows[np.sort(np.argsort(-counts, kind="stable")[:size])]]
    matrix = _build_pair_matrix(pairs, triples, num_entities)
    # Each entity has the same total weight, so that hubs do not dominate the fit.
    weighted = sparse.diags_array(1 / np.maximum(matrix.sum(axis=1), 1)) @ matrix
    gram = (matrix.T @ weighted).toarray() + _PENALTY * np.eye(len(pairs), dtype=np.float32)
    precision = linalg.inv(gram, overwrite_a=True)
    weights = np.eye(len(pairs), dtype=np.float32) - precision / np.diag(precision)
    return {"pairs": pairs.astype(np.int32), "weights": weights.astype(np.float16, order="C")}


def build_association_statistics(
    state: AssociationState | None, triples: np.ndarray, num_entities: int
) -> AssociationStatistics | None:
    """Applies `state`, if there is one, to each entity's pairs in `triples`."""
    if state is None:
        return None
    pairs, weights = np.asarray(state["pairs"]), np.asarray(state["weights"], np.float32)
    matrix = _FEATURE_SCALE * _build_pair_matrix(pairs, triples, num_entities)
    estimates = np.empty((len(pairs), num_entities), np.float16)
    for start in range(0, num_entities, _CHUNK_SIZE):
        chunk = slice(start, start + _CHUNK_SIZE)
        estimates[:, chunk] = (matrix[chunk] @ weights).T
    return AssociationStatistics(*jax.device_put((pairs, estimates)))


def _build_pair_matrix(
    pairs: np.ndarray, triples: np.ndarray, num_entities: int
) -> sparse.csr_array:
    """Returns `[num_entities, len(pairs)]`, with a one for each pair that an entity has."""
    edges, pair_keys = build_edges(triples), encode_query_keys(pairs)
    keys = encode_query_keys(edges[:, :0:-1])
    columns = np.minimum(np.searchsorted(pair_keys, keys), len(pairs) - 1)
    is_found = pair_keys[columns] == keys
    return build_indicator(edges[is_found, 0], columns[is_found], (num_entities, len(pairs)))
