"""Trains the graph network to restore training triples that are withheld from its graph.

The triples are divided into folds. Each fold is predicted from the index of the others, so neither
a subgraph nor a node feature can depend on the triple that is sought.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import tqdm

from conformae_jax.backend import jit_reproducibly
from conformae_jax.data.edges import build_edges
from conformae_jax.data.graph import Graph
from conformae_jax.ops.index import Index, index_triples, pad_index
from conformae_jax.ops.lookups import find_answers, take
from conformae_jax.reranking.network.layers import GraphNetwork, NetworkInputs
from conformae_jax.reranking.network.profiles import find_role_axes
from conformae_jax.reranking.network.scoring import (
    NetworkState,
    build_network,
    build_network_inputs,
)
from conformae_jax.reranking.regression import compute_robust_loss
from conformae_jax.training.optimizers import Adam, apply_steps

# The core size, width and depth.
_SIZES, _LARGE_SIZES = (96, 32, 4), (192, 32, 6)
_NUM_FOLDS = 12
_BATCH_SIZE, _NUM_SAMPLED, _LEARNING_RATE = 16, 24, 0.006
_MAX_STEPS_PER_FOLD, _STEPS_PER_CALL = 4096, 8
_Q = 0.1


def init_network(graph: Graph, roles: np.ndarray, *, is_large: bool) -> NetworkState:
    """Returns a state without `params`."""
    axes = find_role_axes(graph.train, roles, graph.num_relations)
    return {"axes": axes, "sizes": np.array(_LARGE_SIZES if is_large else _SIZES, np.int32)}


def train_network(
    seed: int,
    state: NetworkState,
    graph: Graph,
    derived_triples: np.ndarray,
    vectors: Sequence[jax.Array],
    *,
    query_count: int,
    progress: bool = False,
) -> NetworkState:
    """Returns `state` with parameters that were trained on `query_count` queries of `graph.train`.

    `graph.valid` only shows whether held-out triples join pairs that train links.
    """
    rng, network, triples = np.random.default_rng(seed), build_network(state), graph.train
    known, sampler = index_triples(triples, graph.num_entities), _Sampler(graph)
    call_size = _BATCH_SIZE * _STEPS_PER_CALL
    call_count = -(-query_count // call_size)
    rates = np.linspace(1, 0, call_count * _STEPS_PER_CALL, False, dtype=np.float32)
    rates = np.minimum(1.5 * rates, np.minimum(np.arange(1, len(rates) + 1, dtype="f") / 50, 1))
    index_size = 2 * (len(triples) + len(derived_triples)) + 1
    carry, call = None, 0
    with tqdm.tqdm(desc="Graph network", total=call_count, disable=not progress) as progress_bar:
        for is_withheld in _generate_folds(rng, graph):
            inputs = build_network_inputs(
                state, triples[~is_withheld], graph.num_entities, derived_triples, vectors
            )
            inputs = inputs.replace(graph=pad_index(inputs.graph, index_size))
            is_present = np.zeros(graph.num_entities, bool)
            is_present[triples[~is_withheld][:, ::2]] = True
            # An answer that the graph lacks would teach the network to seek such entities.
            edges = build_edges(triples[is_withheld])
            edges = edges[is_present[edges[:, 2]] | ~is_present[edges[:, 2]].any()]
            count = min(-(-len(edges) // call_size), _MAX_STEPS_PER_FOLD // _STEPS_PER_CALL)
            shape = (min(count, call_count - call), _STEPS_PER_CALL, _BATCH_SIZE, 3)
            for batches in np.resize(rng.permutation(edges), shape):
                candidates, log_inclusion = sampler.sample_candidates(rng, batches)
                carry = carry or _init_carry(network, seed, inputs, batches[0], candidates[0])
                steps = (batches, candidates, log_inclusion, rates.reshape(call_count, -1)[call])
                carry = _train_steps(network, carry, inputs, known, is_present, steps)
                call += 1
            jax.block_until_ready(carry)
            progress_bar.update(shape[0])
            if call == call_count:
                break
    return {**state, "params": jax.device_get(carry[0])}  # type: ignore[index]


def _generate_folds(rng: np.random.Generator, graph: Graph) -> Iterator[np.ndarray]:
    """Yields masks of withheld triples without end, of whole pairs if the split kept those."""
    train_pairs, valid_pairs = (
        np.sort(x[:, ::2]).astype(np.int64) @ [graph.num_entities, 1]
        for x in (graph.train, graph.valid)
    )
    _, pairs, counts = np.unique(train_pairs, return_inverse=True, return_counts=True)
    is_by_pair = np.isin(valid_pairs, train_pairs).sum() < (
        0.5 * len(valid_pairs) * np.mean(counts[pairs] > 1)
    )
    groups = pairs if is_by_pair else np.arange(len(pairs))
    while True:
        folds = (rng.permutation(groups.max() + 1) % _NUM_FOLDS)[groups]
        yield from (folds == fold for fold in np.unique(folds))


class _Sampler:
    """Draws negatives: half of them answers of the query's direction, and half uniformly."""

    def __init__(self, graph: Graph) -> None:
        _, directions, answers = build_edges(graph.train).astype(np.int64).T
        self._num_entities = graph.num_entities
        self._keys = np.sort(directions * graph.num_entities + answers)

    def sample_candidates(
        self, rng: np.random.Generator, edges: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the answer and the negatives of each edge, and their log inclusion rates."""
        num_entities, half = self._num_entities, _NUM_SAMPLED // 2
        shape, first_keys = (*edges.shape[:-1], half), edges[..., 1:2] * np.int64(num_entities)
        start, end = np.searchsorted(self._keys, [first_keys, first_keys + num_entities])
        popular = self._keys[rng.integers(start, end, shape)] % num_entities
        uniform = rng.integers(num_entities, size=shape)
        candidates = np.concatenate([edges[..., 2:], popular, uniform[..., 1:]], axis=-1)
        keys = first_keys + candidates
        low, high = np.searchsorted(self._keys, [keys, keys + 1])
        rates = -np.expm1(-half * ((high - low) / (end - start) + 1 / num_entities))
        return candidates.astype(np.int32), np.log(rates).astype(np.float32)


@jit_reproducibly(static_argnums=0)
def _init_carry(
    network: GraphNetwork, seed: int, inputs: NetworkInputs, edges: jax.Array, candidates: jax.Array
) -> tuple:
    params = network.init(jax.random.key(seed), inputs, edges[:, :2], candidates)
    return params, Adam(_LEARNING_RATE).init(params)


@jit_reproducibly(static_argnums=0)
def _train_steps(
    network: GraphNetwork,
    carry: tuple,
    inputs: NetworkInputs,
    known: Index,
    is_present: jax.Array,
    steps: tuple,
) -> tuple:
    def compute_loss(params: Any, batch: tuple) -> jax.Array:
        """The softmax over the core, in which sampled nodes stand for all the other entities."""
        edges, candidates, log_inclusion = batch
        outputs: Any = network.apply(params, inputs, edges[:, :2], candidates)
        logits, subgraphs = outputs
        nodes = subgraphs.nodes
        logits -= jnp.pad(log_inclusion, ((0, 0), (network.core_size, 0)))
        is_answer = jnp.arange(nodes.shape[1]) == subgraphs.candidate_nodes[:, :1]
        is_negative = (nodes < len(is_present)) & take(is_present, nodes)
        is_negative &= find_answers(known, edges[:, :2], nodes) == 0
        total = jax.nn.logsumexp(jnp.where(is_answer | is_negative, logits, -1e9), axis=1)
        cross_entropy = total - jnp.sum(is_answer * logits, axis=1)
        return jnp.mean(compute_robust_loss(cross_entropy, _Q))

    return apply_steps(compute_loss, Adam(_LEARNING_RATE), carry, steps[:-1], steps[-1])
