"""Short relation paths from a query's entity, and the confidence of each sequence of relations.

A rule states that a path `r1, r2, ...` from `e` to `x` implies `(e, r, x)`. Its confidence is the
fraction of such paths in the training graph for which that holds.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from conformae_jax.backend import is_accelerator
from conformae_jax.ops.batching import map_batches, plan_batches
from conformae_jax.ops.index import Index
from conformae_jax.ops.lookups import find_answers, number_segments, take
from conformae_jax.ops.sums import accumulate_counts

BUDGETS = (128, 512, 512)
"""The maximum number of paths of each length that one query follows."""

_MINED_PATHS = 2**26
_MINING_CHUNK = 4096
# With half a key a bucket on average, the probability that a bucket has more is 1e-14.
_MAX_BUCKET_SIZE = 12
_PSEUDOCOUNT = 10


class Paths(NamedTuple):
    """Paths from each query's entity, shortest first. All fields are `[batch, num_paths]`.

    Attributes:
      ends: The entity reached, or `num_entities` where there is no path.
      rules: uint32, a hash of the query's direction and of those walked.
      chances: The probability that a random walk takes this path.
      edges: The position in the index of the last edge.
      parents: The column of the path that this one extends, or -1.
    """

    ends: jax.Array
    rules: jax.Array
    chances: jax.Array
    edges: jax.Array
    parents: jax.Array


class Rules(struct.PyTreeNode):
    """Confidences by rule.

    Attributes:
      keys: uint32 `[num_rules]`, ascending.
      confidences: `[num_rules]`.
    """

    keys: jax.Array
    confidences: jax.Array

    def confidence(self, rules: jax.Array) -> jax.Array:
        """Looks up each rule; one that is not here has a confidence of zero.

        Keys are hashes, so their leading bits divide them into buckets of about one key each.
        """
        bit_count = len(self.keys).bit_length()
        shift = 32 - bit_count
        starts = number_segments((self.keys >> shift).astype(jnp.int32) + 1, 2**bit_count)

        def skip_smaller_keys(_: jax.Array, positions: jax.Array) -> jax.Array:
            return positions + (take(self.keys, positions) < rules)

        positions = take(starts, rules >> shift)
        if is_accelerator():
            positions += sum(
                take(self.keys, positions + i) < rules for i in range(_MAX_BUCKET_SIZE)
            )
        else:  # No rule exceeds the padding, so that takes no step.
            sizes = jnp.diff(starts, append=jnp.sum(self.keys < np.uint32(2**32 - 1)))
            positions = jax.lax.fori_loop(0, sizes.max(), skip_smaller_keys, positions)
        return jnp.where(take(self.keys, positions) == rules, take(self.confidences, positions), 0)


def make_empty_rules() -> Rules:
    """Returns a table in which every rule has a confidence of zero."""
    return Rules(*jax.device_put((np.zeros(1, np.uint32), np.zeros(1, np.float32))))


def follow_paths(graph: Index, queries: jax.Array, budgets: tuple[int, ...] = BUDGETS) -> Paths:
    """Lists the paths from each query's entity that neither backtrack nor return to it.

    Where there are more than the budget allows, paths through hubs are subsampled first, as they
    are the least informative. The result is deterministic.
    """
    sentinel = len(graph.offsets) - 1
    origins = queries[:, :1]
    rules = _extend_rule(jnp.uint32(1), queries[:, 1:2])
    frontier = Paths(origins, rules, jnp.ones(origins.shape), origins, origins)
    previous_ends, first_column, levels = origins, -1, []
    for budget in budgets:
        parents, edges, is_listed, degrees = list_edges(graph, frontier.ends, budget)

        def gather_parents(values: jax.Array, parents: jax.Array = parents) -> jax.Array:
            return take(values.ravel(), parents)

        ends = take(graph.answers, edges)
        is_valid = is_listed & (ends != origins) & (ends != gather_parents(previous_ends))
        previous_ends, width = gather_parents(frontier.ends), frontier.ends.shape[1]
        frontier = Paths(
            ends=jnp.where(is_valid & (ends != previous_ends), ends, sentinel),
            rules=_extend_rule(gather_parents(frontier.rules), take(graph.directions, edges)),
            chances=gather_parents(frontier.chances / jnp.maximum(degrees, 1)),
            edges=edges,
            parents=first_column + parents % width,
        )
        first_column += width
        levels.append(frontier)
    return jax.tree.map(lambda *columns: jnp.concatenate(columns, axis=1), *levels)


def list_edges(graph: Index, entities: jax.Array, budget: int) -> tuple[jax.Array, ...]:
    """Lists up to `budget` edges for each row of `entities [batch, n]`, subsampling the hubs'.

    Returns:
      For each slot, `[batch, budget]`: the flat index of its entity in `entities`, its position in
      `graph`, and whether it is in use. Last, the degrees of `entities`.
    """
    starts = take(graph.offsets, entities)
    degrees = take(graph.offsets, entities + 1) - starts
    quotas = _allocate_path_budget(degrees, budget)
    parents, offsets = _assign_path_slots(quotas, budget)
    start, degree, quota = (take(x.ravel(), parents) for x in (starts, degrees, quotas))
    positions = start + (offsets * (degree / jnp.maximum(quota, 1))).astype(int)
    return parents, positions, offsets < quota, degrees


def mine_rules(seed: int, graph: Index, min_direction: int = 0) -> Rules:
    """Measures the confidence of every rule that holds twice, over a sample of the queries.

    A direction below `min_direction` occurs in paths only, and is never queried.
    """
    size = _MINED_PATHS // sum(BUDGETS)
    queries = _sample_queries(np.random.default_rng(seed), graph, size, min_direction)
    followed_rules, satisfied_rules = [], []
    plan = plan_batches(len(queries), 1)._replace(size=_MINING_CHUNK if is_accelerator() else 64)
    for chunk in np.array_split(queries, -(-len(queries) // _MINING_CHUNK)):
        rules, outcomes = map_batches(_evaluate_rules, chunk, graph, plan=plan)
        followed_rules.append(rules[outcomes > 0])
        satisfied_rules.append(rules[outcomes > 1])
    keys, hit_counts = np.unique(np.concatenate(satisfied_rules), return_counts=True)
    keys, hit_counts = keys[hit_counts > 1], hit_counts[hit_counts > 1]
    sorted_rules = np.sort(np.concatenate(followed_rules))
    totals = np.searchsorted(sorted_rules, keys, "right") - np.searchsorted(sorted_rules, keys)
    confidences = (hit_counts / (totals + _PSEUDOCOUNT)).astype(np.float32)
    # With a power-of-two size, runs on other samples share compiled programs.
    padding = (0, 2 ** len(keys).bit_length() - len(keys))
    padded = np.pad(keys, padding, constant_values=2**32 - 1), np.pad(confidences, padding)
    return Rules(*jax.device_put(padded))


def _evaluate_rules(graph: Index, queries: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns each path's rule, and 0 for no path, 1 for a miss and 2 for a known answer."""
    paths = follow_paths(graph, queries)
    is_hit = find_answers(graph, queries, paths.ends) > 0
    # The query's own edge is not a path to its answer.
    is_query_edge = (paths.parents < 0) & (take(graph.directions, paths.edges) == queries[:, 1:2])
    is_counted = (paths.ends < len(graph.offsets) - 1) & ~is_query_edge
    return paths.rules, (is_counted * (1 + is_hit)).astype(jnp.int8)


def _sample_queries(
    rng: np.random.Generator, graph: Index, size: int, min_direction: int
) -> np.ndarray:
    """Draws distinct answered queries, favouring rare relations so that they too get rules."""
    offsets, directions = np.asarray(graph.offsets), np.asarray(graph.directions)[:-1]
    entities = np.repeat(np.arange(len(offsets) - 1, dtype=np.int32), np.diff(offsets))
    is_first = (np.diff(entities, prepend=-1) != 0) | (np.diff(directions, prepend=-1) != 0)
    is_first &= directions >= min_direction
    queries = np.stack([entities[is_first], directions[is_first]], axis=1)
    if len(queries) <= size:
        return queries
    priority = rng.random(len(queries)) * np.sqrt(np.bincount(queries[:, 1]))[queries[:, 1]]
    return queries[np.sort(np.argpartition(priority, size)[:size])]


def _extend_rule(rules: jax.Array, directions: jax.Array) -> jax.Array:
    mixed = (rules + directions.astype(jnp.uint32)) * np.uint32(0x9E3779B1)
    return (mixed ^ (mixed >> 15)) * np.uint32(0x85EBCA6B)


def _allocate_path_budget(degrees: jax.Array, budget: int) -> jax.Array:
    """Caps each row's degrees as high as its budget allows, and at least at 1, by bisection."""

    def raise_cap(cap: jax.Array, stride: Any) -> tuple[jax.Array, None]:
        total = jnp.minimum(degrees, cap + stride).sum(axis=1, keepdims=True)
        return jnp.where(total <= budget, cap + stride, cap), None

    if degrees.shape[1] == 1:
        return jnp.minimum(degrees, budget)
    strides = 2 ** np.arange(budget.bit_length(), dtype=np.int32)[::-1]
    cap, _ = jax.lax.scan(
        raise_cap, jnp.ones_like(degrees[:, :1]), strides, unroll=is_accelerator()
    )
    return jnp.minimum(degrees, cap)


def _assign_path_slots(quotas: jax.Array, budget: int) -> tuple[jax.Array, jax.Array]:
    """Returns the flat index of each of `budget` slots' parent, and its offset in that parent."""
    ends, width = accumulate_counts(quotas), quotas.shape[1]
    columns = number_segments(ends[:, :-1], budget)
    parents = jnp.arange(len(quotas))[:, None] * width + columns
    return parents, jnp.arange(budget) - take((ends - quotas).ravel(), parents)
