"""Features of a triple from low-rank projections of the facts outside its fold."""

import numpy as np
from scipy import sparse

from conformae_jax.auditing.neighborhoods import split_chunks
from conformae_jax.data.edges import build_edges
from conformae_jax.data.queries import encode_query_keys

FOLD_COUNT = 6
_RANK = 64
_POWER_ITERATIONS = 2
_DIFFUSION_STEPS = (2, 6)


def assign_folds(triples: np.ndarray) -> np.ndarray:
    """Hashes each triple's two ends, in either order, so that a fold has all facts between them."""
    low, high = np.sort(triples[:, ::2], axis=1).T.astype(np.uint64)
    mixed = (low * np.uint64(0x9E3779B97F4A7C15) + high) * np.uint64(0xBF58476D1CE4E5B9)
    return ((mixed >> np.uint64(40)) % np.uint64(FOLD_COUNT)).astype(np.int8)


def compute_projection_features(
    rng: np.random.Generator, facts: np.ndarray, num_entities: int, triples: np.ndarray
) -> list[np.ndarray]:
    """Returns `[n]` features of `triples`, none of which depends on a fact between their ends."""
    edges = build_edges(facts)
    keys, queries = np.unique(encode_query_keys(edges), return_inverse=True)
    edge_folds, folds = np.tile(assign_folds(facts), 2), assign_folds(triples)
    noise = rng.standard_normal((num_entities, _RANK), np.float32)
    features = np.zeros((len(_DIFFUSION_STEPS) + 6, len(triples)), np.float32)
    for fold in np.unique(folds):
        (entities, _, answers), kept = edges[edge_folds != fold].T, queries[edge_folds != fold]
        ones = np.ones(len(kept), np.float32)
        adjacency = sparse.csr_array((ones, (entities, answers)), (num_entities, num_entities))
        # The last row stays empty, for the queries that no fact answers.
        incidence = sparse.csr_array((ones, (kept, answers)), (len(keys) + 1, num_entities))
        diffused, vectors = _diffuse_noise(adjacency, noise), _factorize(incidence, noise)
        rows = np.flatnonzero(folds == fold)
        for chunk in split_chunks(rows):
            subjects, objects = triples[chunk, ::2].T
            columns = [_compute_cosines(x[subjects], x[objects]) for x in diffused]
            for side in np.split(build_edges(triples[chunk]), 2):
                requested = encode_query_keys(side)
                positions = np.searchsorted(keys, requested)
                positions[keys.take(positions, mode="clip") != requested] = len(keys)
                columns += _compare_with_peers(incidence, vectors, positions, side[:, 2])
            features[:, chunk] = columns
    return list(features)


def _diffuse_noise(adjacency: sparse.csr_array, noise: np.ndarray) -> list[np.ndarray]:
    """Smooths random vectors by a lazy walk, so that entities at a short distance correlate."""
    degrees = adjacency.sum(axis=1)
    scales = sparse.diags_array(np.maximum(degrees, 1) ** -0.5, dtype=np.float32)
    walk = (scales @ adjacency @ scales + 0.5 * sparse.eye_array(len(noise), dtype="f")).tocsr()
    # Without its stationary component, a dense graph's vectors do not all become parallel.
    stationary = np.sqrt(degrees / max(degrees.sum(), 1))
    vectors, results = noise - np.outer(stationary, stationary @ noise), []
    for step in range(1, max(_DIFFUSION_STEPS) + 1):
        vectors = walk @ vectors
        if step in _DIFFUSION_STEPS:
            results.append(vectors)
    return results


def _factorize(incidence: sparse.csr_array, noise: np.ndarray) -> np.ndarray:
    """Returns entity vectors that approximately span the leading right singular subspace."""
    sizes = incidence.sum(axis=1)
    shared = incidence[sizes > 1]  # A query with one answer relates no two entities.
    row_scales = sparse.diags_array(sizes[sizes > 1] ** -0.25, dtype=np.float32)
    scales = sparse.diags_array(np.maximum(shared.sum(axis=0), 1) ** -0.5, dtype=np.float32)
    matrix = (row_scales @ shared @ scales).tocsr()
    # A full rank would make all entities orthogonal.
    vectors = noise[:, : max(len(noise) // 6, 1)]
    for _ in range(_POWER_ITERATIONS):
        vectors = matrix.T @ (matrix @ vectors)
        values, basis = np.linalg.eigh((vectors.T @ vectors).astype(float))
        vectors = vectors @ (basis / np.sqrt(np.maximum(values, 1e-6 * values[-1] + 1e-20))).astype(
            "f"
        )
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-20)


def _compare_with_peers(
    incidence: sparse.csr_array, vectors: np.ndarray, queries: np.ndarray, answers: np.ndarray
) -> list[np.ndarray]:
    """Compares each answer with the sum of its query's known answers."""
    distinct, inverse = np.unique(queries, return_inverse=True)
    peers = incidence[distinct]
    sums, counts = (peers @ vectors)[inverse], np.diff(peers.indptr)[inverse]
    products = np.einsum("nd,nd->n", sums, vectors[answers])
    lengths = np.sqrt(np.einsum("nd,nd->n", sums, sums))
    return [
        products / np.maximum(lengths, 1e-20),
        products / np.maximum(counts, 1),
        np.arcsinh(products),
    ]


def _compute_cosines(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    products = [
        np.einsum("nd,nd->n", a, b) for a, b in ((left, right), (left, left), (right, right))
    ]
    return products[0] / np.maximum(np.sqrt(products[1] * products[2]), 1e-20)
