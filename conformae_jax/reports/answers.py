"""The report's missing links, suspect facts and reliability diagram. No score function runs."""

import dataclasses

import numpy as np

from conformae_jax.evaluation.classification import Reliability, compute_reliability
from conformae_jax.hosts import RowReader
from conformae_jax.inference.audit import Auditor, Suspect
from conformae_jax.inference.discovery.listing import select_stored_links
from conformae_jax.inference.prediction import compute_cosines
from conformae_jax.inference.state import ModelState

Fact = tuple[str, str, str]

_ROW_COUNT = 10
# Beyond either limit, the audit's memory could fail a run that has finished training.
_MAX_AUDITED_FACTS, _MAX_AUDITED_ENTITIES = 1_000_000, 300_000
_MIN_TEST_QUERIES = 20
# A hub can have a fact with every entity, and its precedent must not read the whole table.
_MAX_PRECEDENT_CANDIDATES = 8192


@dataclasses.dataclass(frozen=True)
class MissingLink:
    """A link and its evidence, in readable names.

    Attributes:
      path: The facts of a path between its ends; may be empty.
      precedents: At most one fact, which has the entity most like the subject in its place.
    """

    triple: Fact
    probability: float
    path: list[Fact]
    precedents: list[Fact]


@dataclasses.dataclass(frozen=True)
class Answers:
    """What `answers.jinja` shows.

    Attributes:
      links: The likeliest missing links of the calibration's sample.
      suspects: In readable names; None if the graph is too large to audit in passing.
      reliability: Of the top answers to test queries, if there are enough.
      predates_training: Whether the links and the reliability are from before the model learned
        its held-out triples.
    """

    links: list[MissingLink]
    suspects: list[Suspect] | None
    reliability: Reliability | None
    predates_training: bool


def build_answers(model: ModelState, embeddings: RowReader) -> Answers:
    """Collects the answers from the model's calibration and from an audit of its facts."""
    graph, calibration = model.graph, model.calibration
    is_small = (
        len(graph.facts) <= _MAX_AUDITED_FACTS and len(graph.entities) <= _MAX_AUDITED_ENTITIES
    )
    auditor = Auditor(model) if is_small else None
    links, suspects, reliability = [], None, None
    if auditor:
        suspects = auditor.find_suspects(np.arange(graph.num_relations), _ROW_COUNT)
        names = _name_triples(model, model.encode([x[:3] for x in suspects]))
        suspects = [Suspect(*name, *x[3:]) for name, x in zip(names, suspects, strict=True)]
    if calibration is not None:
        for triple, probability in zip(*select_stored_links(model, _ROW_COUNT), strict=True):
            path = _name_triples(model, auditor.evidence.find_best_path(triple)) if auditor else []
            precedents = _name_triples(model, _find_precedents(model, embeddings, triple))
            links.append(
                MissingLink(
                    _name_triples(model, triple[None])[0], float(probability), path, precedents
                )
            )
        if len(calibration.top_answers) >= _MIN_TEST_QUERIES:
            reliability = compute_reliability(*calibration.top_answers.T)
    return Answers(links, suspects, reliability, bool(model.trained_splits))


def _find_precedents(model: ModelState, embeddings: RowReader, triple: np.ndarray) -> np.ndarray:
    facts = model.trained_triples[(model.trained_triples[:, 1:] == triple[1:]).all(axis=1)]
    facts = facts[:: len(facts) // _MAX_PRECEDENT_CANDIDATES + 1]
    vectors = embeddings[np.append(facts[:, 0], triple[0])]
    similarities = compute_cosines(vectors[:-1], vectors[-1])
    return facts[np.argsort(-similarities, kind="stable")[:1]]


def _name_triples(model: ModelState, triples: np.ndarray) -> list[Fact]:
    names, relations = model.graph.readable_names, model.relations
    return [(names[s], relations[r], names[o]) for s, r, o in triples.tolist()]
