"""The prior's part "attributes": what is fitted and stored for it, and the evidence it gives."""

import logging
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from conformae_jax.data.graph import Graph
from conformae_jax.ops.index import Index
from conformae_jax.ops.lookups import find_answer_spans, take
from conformae_jax.reranking.attributes.edges import (
    NUM_DERIVED_DIRECTIONS,
    derive_triples,
    drop_uninformative_relations,
    index_with_derived_edges,
)
from conformae_jax.reranking.attributes.matcher import Matcher, train_matcher
from conformae_jax.reranking.attributes.vectors import build_vectors, find_knots
from conformae_jax.reranking.evidence import Evidence, ProbeFeatures
from conformae_jax.reranking.paths import Rules, mine_rules
from conformae_jax.reranking.sources import (
    average_answer_rows,
    compute_rule_evidence,
    find_entity_spans,
)

logger = logging.getLogger(__name__)

AttributeState = dict[str, Any]
"""The stored arrays: the derived `triples`, their `rules`, the `knots` and the `matcher`."""

# Brings the standard deviation of a cosine near one.
_COSINE_SCALE = 10.0


class AttributeStatistics(struct.PyTreeNode):
    """The attributes on the device.

    Attributes:
      graph: The trained and the derived edges.
      rules: The confidences of the paths in `graph`.
      vectors: From `build_vectors`.
      matcher_params: Of a `Matcher` of the concatenated `vectors`; None if there are none.
    """

    graph: Index
    rules: Rules
    vectors: dict[str, jax.Array]
    matcher_params: Any

    def compute_evidence(self, facts: Index, queries: jax.Array) -> dict[str, Evidence]:
        """Returns the paths to each candidate, and the matches of its vectors with the query's."""
        shifted = queries.at[:, 1].add(NUM_DERIVED_DIRECTIONS)
        evidence: dict[str, Evidence] = {
            "rules": compute_rule_evidence(self.graph, self.rules, shifted)
        }
        if not self.vectors:
            return evidence
        rows = {name: take(table, queries[:, 0]) for name, table in sorted(self.vectors.items())}
        matcher = Matcher(len(self.matcher_params["params"]["directions"]) // 2)
        inputs = jnp.hstack(list(rows.values()))
        learned: Any = matcher.apply(self.matcher_params, inputs, queries[:, 1])
        learned = jnp.split(learned, np.cumsum([x.shape[1] for x in rows.values()]), axis=1)
        spans = (find_answer_spans(facts, queries), find_entity_spans(facts, queries))
        for (name, own), probe in zip(rows.items(), learned, strict=False):
            table = self.vectors[name]
            means = [average_answer_rows(table, facts, *span) for span in spans]
            probes = [probe, *(_COSINE_SCALE * x for x in (own, *means))]
            evidence[name] = ProbeFeatures(table, jnp.stack(probes, axis=1))
        return evidence


def has_attributes(graph: Graph) -> bool:
    """Returns whether the entities have texts or numeric features."""
    return graph.texts is not None or graph.text_vectors is not None or bool(graph.features)


def fit_attributes(seed: int, graph: Graph) -> AttributeState | None:
    """Derives edges from the attributes, and fits their rules and the matcher on `graph.train`.

    Returns None if there are no attributes, or only texts that are unrelated to the triples.
    """
    if not has_attributes(graph):
        return None
    knots = find_knots(graph)
    vectors = build_vectors(graph, knots)
    triples = drop_uninformative_relations(seed, derive_triples(graph, vectors), graph)
    if not len(triples) and not graph.features:
        logger.warning("`text` is not used: it links no entities that are close in the graph.")
        return None
    index = index_with_derived_edges(graph.train, triples, graph.num_entities)
    rules = jax.device_get(mine_rules(seed, index, NUM_DERIVED_DIRECTIONS))
    state = {"knots": knots, "triples": triples, "rules": dict(vars(rules))}
    if vectors:
        table = np.hstack([vectors[name] for name in sorted(vectors)])
        state["matcher"] = train_matcher(seed, graph.train, graph.num_relations, table)
    return state


def extend_attributes(state: AttributeState, graph: Graph, first_entity: int) -> AttributeState:
    """Adds the derived triples of the entities from `first_entity` on."""
    triples = derive_triples(graph, build_vectors(graph, state["knots"]), first_entity)
    triples = triples[np.isin(triples[:, 1], state["triples"][:, 1])]
    return {**state, "triples": np.concatenate([state["triples"], triples])}


def build_attribute_statistics(
    state: AttributeState, graph: Graph, triples: np.ndarray
) -> AttributeStatistics:
    """Binds `state` to the trained `triples` and to the attributes of `graph`."""
    return jax.device_put(
        AttributeStatistics(
            index_with_derived_edges(triples, state["triples"], graph.num_entities),
            Rules(**state["rules"]),
            build_vectors(graph, state["knots"]),  # type: ignore[arg-type]
            state.get("matcher"),
        )
    )
