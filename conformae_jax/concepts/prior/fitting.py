"""The concept prior as a `Reranker` of any model."""

import dataclasses

import numpy as np
from numpy.typing import ArrayLike

from conformae_jax.concepts.prior.scores import PriorScores
from conformae_jax.concepts.prior.sources import GraphStatistics, build_graph_statistics
from conformae_jax.concepts.prior.stages import StageOptions, fit_stages
from conformae_jax.data.graph import Graph
from conformae_jax.errors import InputError
from conformae_jax.evaluation.ranking import Scores
from conformae_jax.ops.index import index_triples
from conformae_jax.reranking.associations import build_association_statistics, fit_associations
from conformae_jax.reranking.attributes.statistics import (
    build_attribute_statistics,
    fit_attributes,
)
from conformae_jax.reranking.base import Reranker, Reranking
from conformae_jax.reranking.fitting import estimate_feature_scales
from conformae_jax.reranking.paths import mine_rules
from conformae_jax.reranking.scores import LogLinearScores, WrappedScores
from conformae_jax.scorers.base import EmbeddingScores


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class PriorReranker(Reranker):
    """The prior as a `Reranker`: a model of a score, the training graph and its attributes.

    Attributes:
      roles: int `[num_entities]`, any partition of the entities, such as known types; optional.
      communities: int `[num_levels, num_entities]`, as from `find_communities`; optional.
      parts: The feature groups, by default all that are available. "counts" and "paths" always
        are. "roles" and "communities" need those attributes, and "neighbours" `EmbeddingScores`.
      num_associations: How many frequent (direction, answer) pairs are estimated from each other.
      listwise: Also fits the second stage, and keeps it if it improves the validation ranks.
      network_queries: With `listwise`, the number of queries that its graph network trains on.
      seed: Of the rule mining, the folds, the negatives and the batches.
    """

    roles: ArrayLike | None = None
    communities: ArrayLike | None = None
    parts: tuple[str, ...] | None = None
    num_associations: int = 0
    listwise: bool = False
    network_queries: int = 0
    seed: int = 0

    def fit(self, scores: Scores, graph: Graph) -> Reranking:
        """Fits on `graph.valid`, which the model behind `scores` must not have been trained on."""
        _check_inputs(scores, graph)
        statistics = self._build_statistics(graph, type(scores) is EmbeddingScores)
        if self.network_queries and not self.listwise:
            raise InputError(f"`network_queries={self.network_queries}` needs `listwise=True`.")
        attributes = fit_attributes(self.seed, graph)
        if attributes is not None:
            bound = build_attribute_statistics(attributes, graph, graph.train)
            statistics = statistics.replace(attributes=bound)
        arguments = (graph.train, graph.num_entities)
        associations = fit_associations(*arguments, self.num_associations)
        statistics = statistics.replace(
            associations=build_association_statistics(associations, *arguments)
        )
        unfitted: LogLinearScores
        if type(scores) is EmbeddingScores:
            unfitted = PriorScores(scores.scorer, scores.params, statistics, {})
        else:
            unfitted = WrappedScores(scores, graph.num_relations, statistics, {})
        filter_index = index_triples(graph.facts, graph.num_entities)
        scales = estimate_feature_scales(self.seed, unfitted, graph)
        options = StageOptions(self.seed, self.listwise, self.network_queries)
        prior, valid_ranks, _ = fit_stages(
            unfitted, attributes, graph, filter_index, options, scales
        )
        first_stage = unfitted.replace(weights=prior.weights)
        network = prior.bind_network(first_stage, graph.train)
        return Reranking(prior.add_second_stage(first_stage, network), valid_ranks)

    def _build_statistics(self, graph: Graph, has_embeddings: bool) -> GraphStatistics:
        is_available = {
            "counts": True,
            "paths": True,
            "roles": self.roles is not None,
            "communities": self.communities is not None,
            "neighbours": has_embeddings,
        }
        available = tuple(part for part in is_available if is_available[part])
        parts = available if self.parts is None else tuple(self.parts)
        if not set(parts) <= set(available):
            raise InputError(
                f"`parts={self.parts!r}` must be a subset of {available}. The parts 'roles' and "
                "'communities' need those arguments, and 'neighbours' needs EmbeddingScores."
            )
        roles = _convert_labels("roles", self.roles, graph.num_entities, max_levels=1)[0]
        communities = _convert_labels("communities", self.communities, graph.num_entities)
        index = index_triples(graph.train, graph.num_entities)
        # Role ids need not be contiguous, and -1 is a role like any other.
        roles = np.unique(roles, return_inverse=True)[1].astype(np.int32)
        statistics = build_graph_statistics(index, graph.train, roles, communities, parts)
        if "paths" not in parts:
            return statistics
        return statistics.replace(rules=mine_rules(self.seed, index))


def _check_inputs(scores: Scores, graph: Graph) -> None:
    if not callable(scores) or not hasattr(scores, "num_entities"):
        raise InputError(
            f"`scores` is a {type(scores).__name__}; expected a score function, such as the "
            "result of wrap_embeddings or wrap_score_function, or model.scores."
        )
    if not len(graph.train) or not len(graph.valid):
        raise InputError(f"`graph` needs training and validation triples, and is {graph}.")
    model = scores.params if isinstance(scores, EmbeddingScores) else scores
    sizes = (model.num_entities, getattr(model, "num_relations", graph.num_relations))
    if sizes != (graph.num_entities, graph.num_relations):
        raise InputError(
            f"`scores` has {sizes[0]} entities and {sizes[1]} relations, but `graph` has "
            f"{graph.num_entities} and {graph.num_relations}."
        )


def _convert_labels(
    name: str, labels: ArrayLike | None, num_entities: int, max_levels: float = np.inf
) -> np.ndarray:
    """Returns `labels` as int32 `[num_levels, num_entities]`; for None, a single concept."""
    array = np.zeros(num_entities, np.int32) if labels is None else np.asarray(labels)
    levels = np.atleast_2d(array)
    is_valid = levels.shape[1:] == (num_entities,) and 1 <= len(levels) <= max_levels
    if not is_valid or levels.dtype.kind not in "iu" or levels.min() < -1:
        raise InputError(
            f"`{name}` is {levels.dtype} of shape {array.shape}; expected an integer of at "
            f"least -1 for each of the {num_entities} entities."
        )
    return levels.astype(np.int32)
