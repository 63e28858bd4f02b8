"""The trained facts that are most likely to be wrong, with reasons and corrections."""

import functools
from typing import NamedTuple

import numpy as np

from conformae_jax.auditing.neighborhoods import Neighborhoods
from conformae_jax.auditing.plausibility import score_plausibility
from conformae_jax.auditing.reasons import Evidence
from conformae_jax.calibration.counts import QueryCounts
from conformae_jax.calibration.maps import LinkWeights
from conformae_jax.data.edges import build_edges
from conformae_jax.data.graph import Graph
from conformae_jax.data.queries import encode_query_keys
from conformae_jax.data.triples import find_rows, is_in, sort_unique_triples
from conformae_jax.inference import prediction
from conformae_jax.inference.links import Link, label_edges
from conformae_jax.inference.state import ModelState


class Suspect(NamedTuple):
    """A trained fact that the rest of the graph does not support.

    Attributes:
      score: The log odds that it is genuine, against an equally likely corruption; lower is worse.
      reasons: Each is "kind: detail". The kinds are "concept misfit", "conflict", "no supporting
        path", "self loop" and, if none of those applies, "weak support".
      correction: The likeliest unknown triple that differs in one end, as from `predict`; or None.
    """

    subject: str
    relation: str
    object: str
    score: float
    reasons: tuple[str, ...]
    correction: Link | None = None


class Auditor:
    """Scores a model's trained facts by all its other known facts. It runs no score function."""

    def __init__(self, model: ModelState) -> None:
        self._model, graph = model, model.graph
        self._graph = Graph(graph.entities, graph.relations, sort_unique_triples(graph.facts))
        self._neighborhoods = Neighborhoods(
            self._graph.train, graph.num_entities, graph.num_relations
        )

    @functools.cached_property
    def evidence(self) -> Evidence:
        """Describes triples by the known facts."""
        model = self._model
        return Evidence(
            model.graph,
            self._neighborhoods,
            model.roles,
            lambda: {concept.id: concept.name for concept in model.concepts("role")},
        )

    def find_suspects(self, relations: np.ndarray, top_k: int) -> list[Suspect]:
        """Returns the `top_k` least plausible facts of `relations`, without corrections."""
        model, facts = self._model, self._graph.train
        scores = score_plausibility(model.config.seed, self._graph, self._neighborhoods)
        rows = np.flatnonzero(np.isin(facts[:, 1], relations) & is_in(facts, model.trained_triples))
        rows = rows[np.argsort(scores[rows], kind="stable")[:top_k]]
        labels = label_edges(model.graph, build_edges(facts[rows])[: len(rows)])
        columns = labels, scores[rows].tolist(), self.evidence.list_reasons(facts[rows])
        return [Suspect(*x, score, reasons) for x, score, reasons in zip(*columns, strict=True)]


def audit_facts(model: ModelState, relation: str | None, top_k: int) -> list[Suspect]:
    """Returns the `top_k` most suspect facts of `relation`, or of all, the most suspect first."""
    prediction.check_count(top_k)
    suspects = Auditor(model).find_suspects(prediction.select_relations(model, relation), top_k)
    corrections = find_corrections(model, model.encode([x[:3] for x in suspects]))
    return [x._replace(correction=link) for x, link in zip(suspects, corrections, strict=True)]


def find_corrections(model: ModelState, facts: np.ndarray) -> list[Link | None]:
    """Returns the best answer to one of each fact's two queries.

    That is the query whose expected count of that answer is higher, once `facts` are removed. So an
    entity that does not fit the relation, or that has its one answer already, is the one replaced.
    """
    queries = build_edges(facts) * [1, 1, 0]
    distinct = queries[np.unique(encode_query_keys(queries), return_index=True)[1], :2]
    answers = prediction.predict_edges(
        model, distinct, 1, np.ones(len(model.entities), bool), "all"
    )
    links = prediction.convert_to_links(model, answers, "all")
    remaining = model.trained_triples[~is_in(model.trained_triples, facts)]
    counts = QueryCounts(remaining, len(model.entities), model.roles)
    # Row -1 is that of a query with no unknown candidate.
    terms = np.append(LinkWeights().compute_terms(counts, answers), -np.inf)
    sides = find_rows(queries, answers.edges * [1, 1, 0]).reshape(2, -1)
    rows = sides[terms[sides].argmax(axis=0), np.arange(len(facts))]
    return [links[row] if row >= 0 else None for row in rows.tolist()]
