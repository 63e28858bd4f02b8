"""Runs a function over any number of queries in bounded memory, compiling it once."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from conformae_jax.backend import Optimization, is_accelerator, jit_reproducibly
from conformae_jax.sharding import copy_to_host

_CPU_BATCHES_PER_CALL = 16
# For a few queries, compilation takes far longer than the run. They get an unoptimised program.
# A batch of one would be a matrix-vector product, which rounds equal rows differently.
_SMALL_BATCH_SIZE, _MAX_SMALL_QUERIES, _MAX_SMALL_SCORES = 2, 64, 2**21
# A query's paths cost as much as this many candidates. Up to the two limits on all candidates, a
# lower optimisation saves at least twice the time that the slower run loses.
_PATH_COST, _MAX_UNOPTIMIZED_WORK, _MAX_REDUCED_WORK = 8000, 2**23, 2**27
_MAX_ACCELERATOR_BATCH, _MAX_ACCELERATOR_SCORES = 4096, 2**28
# A batch may use a quarter of an accelerator's memory, at about 16 bytes for each score, and at
# 2 MB for each query's paths and gathered rows.
_DEVICE_BYTES_PER_SCORE, _DEVICE_BYTES_PER_QUERY = 64, 2**23


class BatchPlan(NamedTuple):
    """The rows in a batch, and the optimisation of its program. Equal plans share a program."""

    size: int
    optimization: Optimization = Optimization.FULL


def plan_batches(query_count: float, num_entities: int, *, runs_once: bool = False) -> BatchPlan:
    """Returns the plan that compiles and runs a program over `query_count` queries fastest.

    With `runs_once`, no later call pays for a slower program.
    """
    if query_count <= np.clip(_MAX_SMALL_SCORES // num_entities, 2, _MAX_SMALL_QUERIES):
        return BatchPlan(_SMALL_BATCH_SIZE, Optimization.NONE)
    size, work = _choose_batch_size(num_entities), query_count * (num_entities + _PATH_COST)
    if is_accelerator() or work > _MAX_REDUCED_WORK:
        return BatchPlan(size)
    is_unoptimized = runs_once and work <= _MAX_UNOPTIMIZED_WORK
    return BatchPlan(size, Optimization.NONE if is_unoptimized else Optimization.REDUCED)


def _choose_batch_size(num_entities: int) -> int:
    """Returns a power of two that keeps a batch's scores in a CPU's cache, or fills a GPU."""
    if is_accelerator():
        memory_bytes = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", 2**40)
        score_count = min(memory_bytes // _DEVICE_BYTES_PER_SCORE, _MAX_ACCELERATOR_SCORES)
        query_count = min(memory_bytes // _DEVICE_BYTES_PER_QUERY, _MAX_ACCELERATOR_BATCH)
        limit = min(score_count // num_entities, query_count)
    else:
        # Fewer than 64 queries would spend their time reading the entity table.
        limit = min(max(2**23 // num_entities, 64), 256, 2**25 // num_entities)
    return 2 ** (max(limit, 8).bit_length() - 1)


def map_batches(
    function: Callable[..., Any], rows: np.ndarray, *arguments: Any, plan: BatchPlan, **options: Any
) -> Any:
    """Returns `function(*arguments, rows, **options)` on the host, computed batch by batch.

    Args:
      function: Hashable and pure. Each array that it returns has a row for each row of its input.
      rows: int32 `[n, columns]`, `n > 0`, that start with a query `(entity, direction)`.
      arguments: Pytrees of arrays.
      plan: From `plan_batches`.
      options: Static keyword arguments.
    """
    # Queries of one relation share work, so they go together. 16-bit keys get a radix sort.
    order = np.argsort(rows[:, 1].astype(np.uint16), kind="stable")
    program, shape = _select_program(plan, rows.shape[1])
    group_size = shape[0] * plan.size
    results: list[np.ndarray] = []

    def copy_results(indices: np.ndarray, outputs: Any) -> None:
        leaves = jax.tree.leaves(outputs)
        if not results:
            results.extend(np.empty((len(rows), *x.shape[2:]), x.dtype) for x in leaves)
        for result, leaf in zip(results, leaves, strict=True):
            result[indices] = copy_to_host(leaf).reshape(group_size, *leaf.shape[2:])[
                : len(indices)
            ]

    # One group is dispatched ahead, so that the device works while the host copies.
    pending = []
    for start in range(0, len(rows), group_size):
        indices = order[start : start + group_size]
        group = np.resize(rows.take(indices, axis=0), shape).astype(np.int32, copy=False)
        batch_count = -(-len(indices) // plan.size)
        outputs = program(function, tuple(options.items()), arguments, group, batch_count)
        pending.append((indices, outputs))
        if len(pending) > 1:
            copy_results(*pending.pop(0))
    copy_results(*pending.pop())
    return jax.tree.unflatten(jax.tree.structure(outputs), results)


def compile_batches(
    function: Callable[..., Any],
    column_count: int,
    *arguments: Any,
    plan: BatchPlan,
    **options: Any,
) -> None:
    """Compiles the program of the same call of `map_batches`. Only the arguments' shapes matter."""
    program, shape = _select_program(plan, column_count)
    group = np.zeros(shape, np.int32)
    program.lower(function, tuple(options.items()), arguments, group, 1).compile()


def _select_program(plan: BatchPlan, column_count: int) -> tuple[Any, tuple[int, int, int]]:
    """Returns the jitted `_map_group`, and the shape of the rows that one call of it takes."""
    is_single = is_accelerator() or plan.size == _SMALL_BATCH_SIZE
    batch_count = 1 if is_single else _CPU_BATCHES_PER_CALL
    return _PROGRAMS[plan.optimization], (batch_count, plan.size, column_count)


def _map_group(
    function: Callable[..., Any],
    options: tuple,
    arguments: tuple,
    group: jax.Array,
    batch_count: int,
) -> Any:
    """Maps `function` over the first `batch_count` batches of `group`.

    On a CPU each call allocates its buffers, and the loop reuses that of the scores.
    """
    apply = jax.jit(lambda batch: function(*arguments, batch, **dict(options)))
    if len(group) == 1:
        return jax.tree.map(lambda x: x[None], apply(group[0]))

    def write_batch(i: jax.Array, results: Any) -> Any:
        return jax.tree.map(lambda old, new: old.at[i].set(new), results, apply(group[i]))

    shapes = jax.eval_shape(apply, group[0])
    empty = jax.tree.map(lambda x: jnp.zeros((len(group), *x.shape), x.dtype), shapes)
    return jax.lax.fori_loop(0, batch_count, write_batch, empty)


_PROGRAMS = {
    x: jit_reproducibly(optimization=x, static_argnums=(0, 1))(_map_group) for x in Optimization
}
