"""The fitted arrays of the prior and of its second stage, and the score function that they give."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import traverse_util

from conformae_jax.data.graph import Graph, make_empty_triples
from conformae_jax.reranking.associations import AssociationState
from conformae_jax.reranking.attributes.statistics import AttributeState, extend_attributes
from conformae_jax.reranking.listwise.scores import ListwiseScores, ListwiseState
from conformae_jax.reranking.network.scoring import (
    NetworkFeatures,
    NetworkState,
    build_network,
    build_network_inputs,
)
from conformae_jax.reranking.paths import Rules
from conformae_jax.reranking.scores import LogLinearScores, Weights

_OPTIONAL_FIELDS = ("attributes", "network", "listwise", "associations")
# The arrays whose second last axis ends with a row for each direction.
_DIRECTION_TABLES = ("directions", "queries", "edges", "axes")


class Prior(NamedTuple):
    """The stored state of a fitted prior. Its statistics of the graph are recomputed on load.

    Attributes:
      weights: Of the log-linear first stage.
      rules: The confidences of paths.
      attributes: For a graph with texts or numeric features.
      network: The graph network, if it was kept.
      listwise: The second stage, if it was kept.
      associations: For a large and dense graph.
    """

    weights: Weights
    rules: Rules
    attributes: AttributeState | None = None
    network: NetworkState | None = None
    listwise: ListwiseState | None = None
    associations: AssociationState | None = None

    def bind_network(
        self, first_stage: LogLinearScores, triples: np.ndarray
    ) -> NetworkFeatures | None:
        """Returns the graph network over `triples`, whose statistics `first_stage` has."""
        if self.network is None:
            return None
        inputs = build_network_inputs(
            self.network, triples, first_stage.num_entities, *self.get_attributes(first_stage)
        )
        params = jax.device_put(self.network["params"])
        return NetworkFeatures(build_network(self.network), params, inputs)

    def get_attributes(self, first_stage: LogLinearScores) -> tuple[np.ndarray, list[jax.Array]]:
        """Returns the derived triples, and the attributes' vectors in `first_stage`."""
        if self.attributes is None:
            return make_empty_triples(), []
        return self.attributes["triples"], jax.tree.leaves(first_stage.tables.attributes.vectors)

    def add_second_stage(
        self, first_stage: LogLinearScores, network: NetworkFeatures | None
    ) -> LogLinearScores | ListwiseScores:
        """Returns the whole score function, given the result of `bind_network`."""
        if self.listwise is None:
            return first_stage
        return ListwiseScores(first_stage, network, self.listwise)

    def extend(self, old: Graph, graph: Graph) -> "Prior":
        """Returns the prior for `graph`, which has the entities and relations of `old` and more.

        A new relation has the parameters that all relations share, and none of its own.
        """
        row_count = 2 * (graph.num_relations - old.num_relations)

        def pad_table(path: tuple, array: Any) -> Any:
            name = getattr(path[-1], "key", None)
            if path[0].name != "weights" and name not in _DIRECTION_TABLES:
                return array
            return np.pad(array, [(0, 0)] * (array.ndim - 2) + [(0, row_count), (0, 0)])

        prior = jax.tree.map_with_path(pad_table, self)
        if prior.attributes is None or graph.num_entities == old.num_entities:
            return prior
        attributes = extend_attributes(prior.attributes, graph, old.num_entities)
        return prior._replace(attributes=attributes)

    def to_arrays(self) -> dict[str, Any]:
        """Returns the arrays by their names in the saved model."""
        trees = {name: x for name in _OPTIONAL_FIELDS if (x := getattr(self, name)) is not None}
        trees |= {"prior": self.weights, "rules": dict(vars(self.rules))}
        return traverse_util.flatten_dict(trees, sep="/")

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Any]) -> "Prior | None":
        """Inverts `to_arrays`, ignoring other names. Returns None if there is no prior."""
        if not (weights := select_by_prefix("prior/", arrays)):
            return None
        trees = (
            traverse_util.unflatten_dict(select_by_prefix(f"{name}/", arrays), sep="/") or None
            for name in _OPTIONAL_FIELDS
        )
        return cls(weights, Rules(**select_by_prefix("rules/", arrays)), *trees)


def select_by_prefix(prefix: str, arrays: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the entries whose names start with `prefix`, without it."""
    return {name.removeprefix(prefix): x for name, x in arrays.items() if name.startswith(prefix)}
