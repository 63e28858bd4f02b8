"""K-means: greedy k-means++ seeding, restarts and Lloyd's iterations, in one compiled program.

Distances are computed a chunk of rows at a time, so memory is linear in the rows. With many rows,
seeding and restarts run on a random sample, and only the best centres are refined on all of them.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from conformae_jax.backend import is_accelerator, jit_reproducibly
from conformae_jax.errors import InputError
from conformae_jax.ops.sums import add_rows

matmul = functools.partial(jnp.matmul, precision=jax.lax.Precision.HIGHEST)

_CPU_CHUNK_ELEMENTS, _ACCELERATOR_CHUNK_ELEMENTS = 1 << 19, 1 << 27
_RESTART_MULTIPLICATIONS = 1 << 24
# Seeding costs little on a sample, and with this many trials it rarely leaves a cluster out.
_SEEDING_TRIALS = 24


class KMeansResult(NamedTuple):
    """A k-means solution.

    Attributes:
      labels: int32 `[n]`, the nearest centre of each row.
      centers: float32 `[num_clusters, d]`.
      inertia: The sum of squared distances from the rows to their centres.
      converged: Whether the inertia had converged when the iterations ended.
    """

    labels: jax.Array
    centers: jax.Array
    inertia: jax.Array
    converged: jax.Array


def kmeans(
    key: jax.Array, features: ArrayLike, num_clusters: int, *, num_restarts: int | None = None
) -> jax.Array:
    """The `Clusterer` form of `fit_kmeans`: returns only the labels, int32 `[n]`."""
    return fit_kmeans(key, features, num_clusters, num_restarts=num_restarts).labels


@jit_reproducibly(static_argnames=("num_clusters", "num_restarts", "max_iterations", "sample_size"))
def fit_kmeans(
    key: jax.Array,
    features: ArrayLike,
    num_clusters: int,
    *,
    num_restarts: int | None = None,
    max_iterations: int = 100,
    tolerance: float = 5e-4,
    sample_size: int | None = None,
) -> KMeansResult:
    """Finds centres that minimise the squared distance from each row to its nearest one.

    Args:
      key: Seeds the sample and the initial centres.
      features: `[n, d]`. Equal rows share a cluster, so with fewer distinct rows than clusters
        some clusters stay empty.
      num_clusters: At most `n`.
      num_restarts: The number of starts, of which the best is kept. By default 10 on small
        problems, falling to 1 on large ones.
      max_iterations: The iteration limit of each start, and of the final refinement.
      tolerance: Iterations end when one lowers the inertia by less than this fraction.
      sample_size: The rows on which the starts run. By default 5,000, or 20 per cluster if more.
    """
    rows = validate_features(features, num_clusters)
    # Distances come from dot products, which lose precision far from the origin.
    origin = rows.mean(axis=0)
    rows -= origin
    sample_key, start_key = jax.random.split(key)
    sample = sample_rows(sample_key, rows, sample_size or max(5_000, 20 * num_clusters))
    if num_restarts is None:
        num_restarts = min(max(_RESTART_MULTIPLICATIONS // (sample.size * num_clusters), 1), 10)
    if num_restarts < 1:
        raise InputError(f"`num_restarts={num_restarts}` must be at least 1.")

    def run_start(key: jax.Array) -> KMeansResult:
        centers = seed_centers(key, sample, num_clusters, _SEEDING_TRIALS)
        return _run_lloyd(sample, centers, max_iterations, tolerance)

    starts = jax.lax.map(run_start, jax.random.split(start_key, num_restarts))
    best = jax.tree.map(lambda field: field[jnp.argmin(starts.inertia)], starts)
    if len(sample) < len(rows):
        best = _run_lloyd(rows, best.centers, max_iterations, tolerance)
    return best._replace(centers=best.centers + origin)


def validate_features(features: ArrayLike, num_clusters: int) -> jax.Array:
    """Returns `features` as float32 `[n, d]`, if they can be split into `num_clusters`."""
    rows = jnp.asarray(features, jnp.float32)
    if rows.ndim != 2 or not rows.size:
        raise InputError(f"`features` has shape {rows.shape}; expected a row for each entity.")
    if not 1 <= num_clusters <= len(rows):
        raise InputError(
            f"`num_clusters={num_clusters}` must be from 1 to {len(rows)}, the number of rows."
        )
    return rows


def sample_rows(key: jax.Array, rows: jax.Array, size: int) -> jax.Array:
    """Returns one random row from each of `size` equal strata, or all if there are no more."""
    if len(rows) <= size:
        return rows
    # Unlike a shuffle, this needs no sort of all the rows.
    indices = (jnp.arange(size) + jax.random.uniform(key, (size,))) * (len(rows) / size)
    return rows[jnp.minimum(indices.astype(jnp.int32), len(rows) - 1)]


def compute_squared_distances(rows: jax.Array, centers: jax.Array) -> jax.Array:
    """Returns the squared distances `[n, k]` between `rows [n, d]` and `centers [k, d]`."""
    norms = jnp.sum(rows**2, axis=1)[:, None] + jnp.sum(centers**2, axis=1)
    return jnp.maximum(norms - 2 * matmul(rows, centers.T), 0)


def seed_centers(key: jax.Array, rows: jax.Array, num_centers: int, num_trials: int) -> jax.Array:
    """Greedy k-means++: picks rows `[num_centers, d]` that lie far from each other.

    Each step draws `num_trials` rows in proportion to their squared distance from the centres so
    far, and keeps the one that lowers the inertia most.
    """
    norms = jnp.sum(rows**2, axis=1)

    def add_center(nearest: jax.Array, draws: jax.Array) -> tuple[jax.Array, jax.Array]:
        cumulative_distances = jnp.cumsum(nearest)
        trials = jnp.minimum(
            jnp.sum(cumulative_distances <= draws[:, None] * cumulative_distances[-1], axis=1),
            len(rows) - 1,
        )
        distances = norms[trials, None] + norms - 2 * matmul(rows[trials], rows.T)
        trial_distances = jnp.clip(distances, 0, nearest)
        best = jnp.argmin(trial_distances.sum(axis=1))
        return trial_distances[best], trials[best]

    # No two rows are farther apart than this, so the first draw is uniform.
    farthest = jnp.full(len(rows), 4 * norms.max())
    draws = jax.random.uniform(key, (num_centers * num_trials,))  # Flat compiles faster.
    return rows[jax.lax.scan(add_center, farthest, draws.reshape(num_centers, num_trials))[1]]


def map_chunks(
    function: Callable[[jax.Array], jax.Array], rows: jax.Array, width: int
) -> jax.Array:
    """Applies a row-wise `function` in chunks, sized for temporaries of `width` columns."""
    size = max(
        (_ACCELERATOR_CHUNK_ELEMENTS if is_accelerator() else _CPU_CHUNK_ELEMENTS) // width, 512
    )
    if len(rows) <= size:
        return function(rows)

    def write_chunk(index: jax.Array, results: jax.Array) -> jax.Array:
        # The last chunk is moved back to fit, which repeats some rows but needs no padded copy.
        chunk = jax.lax.dynamic_slice_in_dim(rows, index * size, size)
        return jax.lax.dynamic_update_slice_in_dim(results, function(chunk), index * size, 0)

    result_type = jax.eval_shape(function, rows)
    return jax.lax.fori_loop(
        0, -(-len(rows) // size), write_chunk, jnp.zeros(result_type.shape, result_type.dtype)
    )


def find_nearest_centers(rows: jax.Array, centers: jax.Array) -> jax.Array:
    """Returns the index of each row's nearest centre, int32 `[n]`."""
    offsets = jnp.sum(centers**2, axis=1, keepdims=True) / 2
    indices = jnp.arange(len(centers), dtype=jnp.float32)[:, None]

    def label_chunk(chunk: jax.Array) -> jax.Array:
        costs = offsets - matmul(centers, chunk.T)
        # On a CPU, these two minima over floats vectorise; `argmin` is six times slower.
        nearest_indices = jnp.where(costs == costs.min(axis=0), indices, len(centers) - 1)
        return nearest_indices.min(axis=0).astype(jnp.int32)

    return map_chunks(label_chunk, rows, len(centers))


def _run_lloyd(
    rows: jax.Array, centers: jax.Array, max_iterations: int, tolerance: float
) -> KMeansResult:
    """Alternates assigning rows and moving centres, from `centers [k, d]`."""
    # Below this, a distance is the rounding error of a mean of equal rows.
    negligible = 1e-6 * jnp.mean(jnp.sum(rows**2, axis=1))
    State = tuple[jax.Array, jax.Array, KMeansResult]

    def run_iteration(state: State) -> State:
        iteration, centers, last = state
        labels = find_nearest_centers(rows, centers)
        errors = jnp.sum((rows - centers[labels]) ** 2, axis=1)
        sizes = jnp.zeros(len(centers), rows.dtype).at[labels].add(1)[:, None]
        sums = add_rows(jnp.zeros_like(centers), labels, rows)
        new_centers = jnp.where(sizes > 0, sums / jnp.maximum(sizes, 1), centers)

        # One empty cluster per step is reseeded at the farthest row, so no two get equal rows.
        smallest, worst = jnp.argmin(sizes), jnp.argmax(errors)
        reseed = (sizes[smallest, 0] == 0) & (errors[worst] > negligible)
        new_centers = new_centers.at[smallest].set(
            jnp.where(reseed, rows[worst], new_centers[smallest])
        )

        inertia = errors.sum()
        converged = (last.inertia - inertia <= tolerance * inertia) & ~reseed
        return iteration + 1, new_centers, KMeansResult(labels, centers, inertia, converged)

    def should_continue(state: State) -> jax.Array:
        iteration, _, last = state
        return (iteration <= max_iterations) & ~last.converged

    unfitted = KMeansResult(
        jnp.zeros(len(rows), jnp.int32), centers, jnp.float32(jnp.inf), jnp.array(False)
    )
    return jax.lax.while_loop(should_continue, run_iteration, (jnp.array(0), centers, unfitted))[2]
