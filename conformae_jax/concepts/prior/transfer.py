"""Predictions in an added graph that shares no entity with the trained one.

There the model has no communities, rules of another graph, and embeddings from a few epochs. So a
second prior is fitted from the parts that need no embeddings: counts, paths, attributes and the
networks. The scores of both are mixed.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from flax import struct

from conformae_jax.concepts.prior.sources import build_graph_statistics
from conformae_jax.concepts.prior.stages import StageOptions, fit_stages
from conformae_jax.concepts.prior.state import Prior
from conformae_jax.data.graph import Graph, make_empty_triples
from conformae_jax.data.triples import is_in
from conformae_jax.evaluation.ranking import Scores
from conformae_jax.ops.index import index_triples
from conformae_jax.ops.lookups import take
from conformae_jax.reranking.attributes.statistics import AttributeState, build_attribute_statistics
from conformae_jax.reranking.base import compute_terms
from conformae_jax.reranking.paths import mine_rules
from conformae_jax.reranking.scores import WrappedScores

MIN_TRANSFER_TRIPLES = 200
"""Fewer detached facts than this are too few to be worth a prior of their own."""


# Sparse graphs do best with more than this, and dense ones with less.
_TRANSFER_WEIGHT = 0.3
_HELD_OUT_FRACTION, _MAX_HELD_OUT_TRIPLES = 0.15, 2500


class Transfer(NamedTuple):
    """The `prior` for the queries of the entities in bool `is_member [num_entities]`."""

    prior: Prior
    is_member: np.ndarray

    def build_scores(self, graph: Graph, triples: np.ndarray) -> Scores:
        """Returns its score function over the trained `triples`."""
        first_stage = _build_first_stage(graph, triples, self.is_member, self.prior.attributes)
        tables = first_stage.tables.replace(rules=self.prior.rules)
        first_stage = first_stage.replace(tables=tables, weights=self.prior.weights)
        network = self.prior.bind_network(first_stage, triples)
        return self.prior.add_second_stage(first_stage, network)

    def to_arrays(self) -> dict[str, Any]:
        """Returns the arrays by name."""
        return {"is_member": self.is_member, **self.prior.to_arrays()}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Any]) -> "Transfer | None":
        """Inverts `to_arrays`, ignoring other names. Returns None if there is no transfer."""
        prior = Prior.from_arrays(arrays)
        return prior and cls(prior, arrays["is_member"])


class TransferScores(struct.PyTreeNode):
    """Mixes `transferred` into `base`, for the queries whose entity `is_member`."""

    base: Scores
    transferred: Scores
    is_member: jax.Array

    @property
    def num_entities(self) -> int:
        """The number of candidates."""
        return self.base.num_entities

    def __call__(self, queries: jax.Array) -> jax.Array:
        """Returns `[batch, num_entities]` for queries `(entity, direction)`."""
        queries = jnp.asarray(queries)
        scores, is_member = self.base(queries), take(jnp.asarray(self.is_member), queries[:, :1])
        return jax.lax.cond(
            is_member.any(),
            lambda: self._mix(is_member, scores, self.transferred(queries)),
            lambda: scores,
        )

    def contributions(self, edges: jax.Array) -> dict[str, jax.Array]:
        """Returns the terms of both score functions, mixed like their scores."""
        is_member = take(self.is_member, edges[:, 0])
        base, transferred = (compute_terms(x, edges) for x in (self.base, self.transferred))
        return {
            name: self._mix(is_member, base.get(name, 0), transferred.get(name, 0))
            for name in base | transferred
        }

    def _mix(self, is_member: jax.Array, base: Any, transferred: Any) -> jax.Array:
        return jnp.where(is_member, base + _TRANSFER_WEIGHT * (transferred - base), base)


def find_detached_entities(
    triples: np.ndarray, num_entities: int, was_member: np.ndarray
) -> np.ndarray:
    """Returns bool `[num_entities]`: `was_member`, and the new entities joined to no other old one.

    Args:
      triples: The added facts.
      num_entities: Old and new.
      was_member: For each old entity, whether it is in a graph that was added earlier.
    """
    ends = (np.ones(len(triples), bool), (triples[:, 0], triples[:, 2]))
    adjacency = scipy.sparse.coo_array(ends, (num_entities, num_entities))
    components = scipy.sparse.csgraph.connected_components(adjacency, directed=False)[1]
    is_member = ~np.isin(components, components[: len(was_member)][~was_member])
    is_member &= np.bincount(components)[components] > 1
    is_member[: len(was_member)] = was_member
    return is_member


def fit_transfer(
    graph: Graph,
    triples: np.ndarray,
    is_member: np.ndarray,
    roles: np.ndarray,
    attributes: AttributeState | None,
    options: StageOptions,
) -> Transfer:
    """Fits on the trained `triples`, of which it withholds a sample from each graph to weigh parts.

    No held-out split of `graph` is used.
    """
    rng, samples = np.random.default_rng(options.seed), []
    for is_added in (True, False):
        part = triples[is_member[triples[:, 0]] == is_added]
        size = min(int(_HELD_OUT_FRACTION * len(part)), _MAX_HELD_OUT_TRIPLES)
        samples.append(rng.permutation(part)[:size])
    valid, empty = np.concatenate(samples), make_empty_triples()
    train = triples[~is_in(triples, valid)]
    graph = dataclasses.replace(graph, train=train, valid=valid, test=empty, withheld=empty)
    scores = _build_first_stage(graph, train, is_member, attributes, roles)
    rules = mine_rules(options.seed, scores.tables.graph)
    scores = scores.replace(tables=scores.tables.replace(rules=rules))
    filter_index = index_triples(triples, graph.num_entities)
    return Transfer(fit_stages(scores, attributes, graph, filter_index, options).prior, is_member)


class _ZeroScores(struct.PyTreeNode):
    num_entities: int = struct.field(pytree_node=False)

    def __call__(self, queries: jax.Array) -> jax.Array:
        return jnp.zeros((len(queries), self.num_entities))


def _build_first_stage(
    graph: Graph,
    triples: np.ndarray,
    is_member: np.ndarray,
    attributes: AttributeState | None,
    roles: np.ndarray | None = None,
) -> WrappedScores:
    """The trained and the added entities are its two communities. `roles` are for the network."""
    index, communities = index_triples(triples, graph.num_entities), is_member.astype(np.int32)
    roles = communities if roles is None else roles
    parts = ("counts", "communities", "paths")
    tables = build_graph_statistics(index, triples, roles, communities[None], parts)
    if attributes is not None:
        tables = tables.replace(attributes=build_attribute_statistics(attributes, graph, triples))
    return WrappedScores(_ZeroScores(graph.num_entities), graph.num_relations, tables, {})
