"""A score function whose best unknown candidates are reordered by the listwise network."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from conformae_jax.ops.lookups import mask_known_answers
from conformae_jax.ops.selection import select_largest
from conformae_jax.reranking.lifting import clamp_smoothly
from conformae_jax.reranking.listwise.layers import ListwiseNetwork, Shortlists
from conformae_jax.reranking.network.scoring import NetworkFeatures
from conformae_jax.reranking.scores import LogLinearScores
from conformae_jax.reranking.sources import compute_query_context, gather_evidence

ListwiseState = dict[str, Any]
"""The stored arrays: the `params` of an ensemble, along their first axis, and the `scales`."""


SHORTLIST_SIZE = 32
_UNUSED_LOGIT = -1e4


class Selection(NamedTuple):
    """The first stage's result for a batch of queries.

    Attributes:
      scores: `[batch, num_entities]`.
      candidates: int32 `[batch, n]`; `num_entities` for an unused slot.
      log_mass: `[batch, 1]`, the log-sum-exp of the candidates' scores.
      bound: `[batch, 1]`, the best score of any other unknown candidate.
      shortlists: The input of the listwise network.
    """

    scores: jax.Array
    candidates: jax.Array
    log_mass: jax.Array
    bound: jax.Array
    shortlists: Shortlists


class ListwiseScores(struct.PyTreeNode):
    """Redistributes the probability of the shortlist, which stays above all other candidates.

    Attributes:
      first_stage: It selects the shortlist. Only its own training triples are filtered for that.
      network: The graph network's features, if there is one.
      state: The listwise network.
    """

    first_stage: LogLinearScores
    network: NetworkFeatures | None
    state: ListwiseState

    @property
    def num_entities(self) -> int:
        """The number of candidates."""
        return self.first_stage.num_entities

    @property
    def num_relations(self) -> int:
        """The number of relations."""
        return self.first_stage.num_relations

    def __call__(self, queries: jax.Array) -> jax.Array:
        """Returns `[batch, num_entities]` for queries `(entity, direction)`."""
        return self._rerank(select_shortlists(self.first_stage, self.network, jnp.asarray(queries)))

    def contributions(self, edges: jax.Array) -> dict[str, jax.Array]:
        """Returns the first stage's terms, and the change that this stage makes to their sum."""
        selection = select_shortlists(self.first_stage, self.network, edges[:, :2])
        changes = jnp.take_along_axis(self._rerank(selection) - selection.scores, edges[:, 2:], 1)
        return self.first_stage.contributions(edges) | {"second_stage": changes[:, 0]}

    def _rerank(self, selection: Selection) -> jax.Array:
        apply: Any = jax.vmap(ListwiseNetwork(self.num_relations).apply, (0, None, None))
        logits = apply(self.state["params"], selection.shortlists, self.state["scales"]).mean(0)
        values = clamp_smoothly(jax.nn.log_softmax(logits) + selection.log_mass, selection.bound)
        rows = jnp.arange(len(values))[:, None]
        return selection.scores.at[rows, selection.candidates].set(values, mode="drop")


def select_shortlists(
    first_stage: LogLinearScores, network: NetworkFeatures | None, queries: jax.Array
) -> Selection:
    """Selects each query's best candidates that are not trained facts, and gathers features."""
    tables, num_entities = first_stage.tables, first_stage.num_entities
    evidence = gather_evidence(tables, queries)
    scores = jax.lax.optimization_barrier(first_stage(queries, evidence))
    unknown = mask_known_answers(scores, tables.graph, queries)
    values, candidates = select_largest(unknown, min(SHORTLIST_SIZE + 1, num_entities))
    # A candidate that ties with one outside the shortlist stays outside too.
    is_used, candidates = values[:, :-1] > values[:, -1:], candidates[:, :-1]
    bound = jnp.maximum(values[:, -1:], scores.min(axis=1, keepdims=True) - 1)
    values = jnp.where(is_used, values[:, :-1], bound + _UNUSED_LOGIT)
    log_mass = jax.nn.logsumexp(values, axis=1, keepdims=True)
    log_probabilities = values - log_mass

    margins = jnp.maximum(log_probabilities, -15)
    log_ranks = np.log1p(np.arange(candidates.shape[1], dtype=np.float32))
    columns = [
        jnp.stack(jnp.broadcast_arrays(margins, jnp.exp(margins), log_ranks), axis=-1),
        *jax.tree.leaves(first_stage.gather_features(queries, candidates, evidence)),
        *first_stage.gather_shortlist_features(queries, candidates),
        *([] if network is None else [network(queries, candidates)]),
    ]
    features = jnp.clip(jnp.concatenate(columns, axis=-1), -6e4, 6e4).astype(jnp.float16)
    context = jnp.hstack([compute_query_context(tables, queries), jnp.exp(margins[:, :1])])
    return Selection(
        scores=scores,
        candidates=jnp.where(is_used, candidates, num_entities),
        log_mass=log_mass,
        bound=bound,
        shortlists=Shortlists(log_probabilities, features, context, queries[:, 1]),
    )
