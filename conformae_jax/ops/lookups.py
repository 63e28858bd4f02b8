"""Reads an `Index` on the device, at no more cost than that of the answers read."""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from conformae_jax import sharding
from conformae_jax.backend import is_accelerator
from conformae_jax.ops.index import Index
from conformae_jax.ops.sums import accumulate_counts

Carry = TypeVar("Carry")

# The positions in a chunk of `fold_spans`, for each span. An accelerator synchronises with the host
# in each iteration, so it takes few large chunks, and a CPU takes those that stay in its cache.
_CPU_SPAN_POSITIONS, _ACCELERATOR_SPAN_POSITIONS = 8, 128
_MIN_CHUNK_SIZE = 1024
_FANOUT = 128


def take(values: jax.Array, positions: jax.Array) -> jax.Array:
    """`values[positions]` without the handling of negative positions, which doubles its cost."""
    return values.at[positions].get(mode="clip", wrap_negative_indices=False)


def gather_by_row(table: jax.Array, columns: jax.Array) -> jax.Array:
    """Returns `table[b, columns[b, n]]`. Either may have one row, which is broadcast over `b`."""
    starts = jnp.arange(len(table))[:, None] * table.shape[1]
    return take(table.reshape(-1, *table.shape[2:]), starts + columns)


@jax.jit
def find_answer_spans(index: Index, queries: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns where each query's answers start in the index, and how many there are.

    An accelerator's search has no loop: each step compares `_FANOUT - 1` edges, so a few steps
    cover any index.
    """
    entities, directions = queries[:, :1], queries[:, 1:2] + jnp.arange(2)
    low, high = take(index.offsets, entities), take(index.offsets, entities + 1)
    if not is_accelerator():
        low = _bisect_spans(index.directions, low, high, directions)
        return low[:, 0], low[:, 1] - low[:, 0]
    for power in reversed(range(math.ceil(math.log(len(index.directions) + 1, _FANOUT)))):
        stride = _FANOUT**power
        steps = np.arange(stride - 1, len(index.directions), stride)[: _FANOUT - 1]
        pivots = low[..., None] + steps
        is_below = take(index.directions, pivots) < directions[..., None]
        low += stride * (is_below & (pivots < high[..., None])).sum(axis=-1)
    return low[:, 0], low[:, 1] - low[:, 0]


def find_answers(index: Index, queries: jax.Array, candidates: jax.Array) -> jax.Array:
    """Returns uint16 `[batch, n]`, how often each of `candidates [batch, n]` answered its query."""
    if index.mesh:
        return _sum_over_shards(find_answers, index, queries, candidates).astype(jnp.uint16)
    start, count = (x[:, None] for x in find_answer_spans(index, queries))
    found = _bisect_spans(index.answers, start, start + count, candidates)
    present = (found < start + count) & (take(index.answers, found) == candidates)
    return take(index.counts, found) * present


def _bisect_spans(
    values: jax.Array, start: jax.Array, end: jax.Array, keys: jax.Array
) -> jax.Array:
    """Returns where each of `keys [batch, n]` belongs in its row's sorted `values[start:end]`."""

    def take_step(state: tuple) -> tuple:
        low, stride = state
        is_below = (low + stride <= end) & (take(values, low + stride - 1) < keys)
        return jnp.where(is_below, low + stride, low), stride >> 1

    first_stride = 1 << 31 - jax.lax.clz(jnp.max(end - start) | 1)
    state = (jnp.broadcast_to(start, keys.shape), first_stride)
    return jax.lax.while_loop(lambda state: state[1] > 0, take_step, state)[0]


def fold_spans(
    function: Callable[[Carry, jax.Array, jax.Array], Carry],
    carry: Carry,
    starts: jax.Array,
    lengths: jax.Array,
) -> Carry:
    """Folds `function(carry, rows, positions)` over the spans, a fixed-size chunk at a time.

    `rows` says which span each position is from. On the padding of the last chunk it is past the
    end, so that scatters drop it.
    """
    per_span = _ACCELERATOR_SPAN_POSITIONS if is_accelerator() else _CPU_SPAN_POSITIONS
    chunk_size = max(per_span * len(starts), _MIN_CHUNK_SIZE)
    ends = accumulate_counts(lengths)

    def fold_chunk(chunk: jax.Array, carry: Carry) -> Carry:
        first = chunk * chunk_size
        rows = number_segments(jnp.maximum(ends - first, 0), chunk_size)
        positions = first + jnp.arange(chunk_size) + take(starts + lengths - ends, rows)
        return function(carry, rows, positions)

    return jax.lax.fori_loop(0, -(-ends[-1] // chunk_size), fold_chunk, carry)


def number_segments(ends: jax.Array, size: int) -> jax.Array:
    """Returns the segment of each of `size` positions, given each row's ascending `ends`."""

    def count_boundaries(ends: jax.Array) -> jax.Array:
        return jnp.zeros(size, jnp.int32).at[ends].add(1, mode="drop", wrap_negative_indices=False)

    return accumulate_counts(jnp.vectorize(count_boundaries, signature="(n)->(m)")(ends))


def build_answer_mask(index: Index, queries: jax.Array, num_answers: int) -> jax.Array:
    """Returns bool `[batch, num_answers]`, true for each query's answers.

    The loop writes one bit for each entry, and XLA fuses the unpacking into the mask's consumer.
    """

    def pack_answers(index: Index, queries: jax.Array) -> jax.Array:
        def set_bits(words: jax.Array, rows: jax.Array, positions: jax.Array) -> jax.Array:
            answers = take(index.answers, positions)
            return words.at[rows, answers >> 5].add(1 << (answers & 31), mode="drop")

        words = jnp.zeros((len(queries), -(-num_answers // 32)), jnp.int32)
        return fold_spans(set_bits, words, *find_answer_spans(index, queries))

    words = _sum_over_shards(pack_answers, index, queries)
    bits = words[:, :, None] >> jnp.arange(32) & 1
    return bits.reshape(len(queries), -1)[:, :num_answers] == 1


def _sum_over_shards(function: Callable[..., jax.Array], index: Index, *others: Any) -> jax.Array:
    """Returns `function(index, *others)`, an integer sum over edges, read shard by shard."""
    if not index.mesh:
        return function(index, *others)

    def read_shard(columns: tuple, offsets: jax.Array, *others: Any) -> jax.Array:
        size = len(columns[0])
        offsets = jnp.clip(offsets - size * jax.lax.axis_index(sharding.AXIS), 0, size)
        return function(Index(offsets, *columns), *others).astype(jnp.int32)

    columns = (index.directions, index.answers, index.counts)
    return sharding.sum_over_shards(read_shard, index.mesh, columns, index.offsets, *others)


def mask_known_answers(scores: jax.Array, known: Index, queries: jax.Array) -> jax.Array:
    """Sets the score of each query's known answers to minus infinity."""
    if known.mesh:
        return jnp.where(build_answer_mask(known, queries, scores.shape[1]), -jnp.inf, scores)

    def mask_chunk(scores: jax.Array, rows: jax.Array, positions: jax.Array) -> jax.Array:
        return scores.at[rows, take(known.answers, positions)].set(-jnp.inf, mode="drop")

    return fold_spans(mask_chunk, scores, *find_answer_spans(known, queries))


@functools.partial(jax.jit, static_argnums=2)
def count_answers(index: Index, queries: jax.Array, num_answers: int) -> jax.Array:
    """Returns uint16 `[batch, num_answers]`, how often each answer was given to each query."""
    starts, lengths = find_answer_spans(index, queries)
    # A list of answers can be long, so equal queries read theirs once.
    first = jnp.argmax(jnp.all(queries[:, None, :2] == queries[:, :2], axis=-1), axis=1)
    lengths = jnp.where(first == jnp.arange(len(queries)), lengths, 0)

    def write_counts(counts: jax.Array, rows: jax.Array, positions: jax.Array) -> jax.Array:
        answers = take(index.answers, positions)
        return counts.at[rows, answers].set(take(index.counts, positions), mode="drop")

    counts = jnp.zeros((len(queries), num_answers), jnp.uint16)
    counts = fold_spans(write_counts, counts, starts, lengths)
    if is_accelerator():
        return take(counts, first)
    # XLA would fuse a gather into its consumer, which a CPU then cannot vectorise.
    return jax.lax.fori_loop(0, len(first), lambda row, x: x.at[row].set(x[first[row]]), counts)
