"""What the experiments add to a run's row, so that no table needs the model again."""

import base64
import dataclasses
import json
import zlib
from typing import TYPE_CHECKING, Any

import numpy as np

from conformae_jax.concepts.descriptions import describe_concepts
from conformae_jax.data.graph import Graph
from conformae_jax.data.statistics import (
    UMLS_THRESHOLDS,
    assign_frequency_bins,
    compute_frequency_thresholds,
)
from conformae_jax.evaluation.cluster_metrics import find_best_matches, score_concepts
from conformae_jax.sweeps.sweep import Row

if TYPE_CHECKING:
    from conformae_jax.model import Model

OBJECT_RANKS = "object_ranks"
MAX_RANK = 100
"""Worse ranks are stored as this one."""

_NUM_EXAMPLES, _NUM_MATCHES, _NUM_MEMBERS = 8, 3, 5


@dataclasses.dataclass(frozen=True)
class Measures:
    """The sweep's `Measure`. What is too slow or too long for every row must be requested.

    Known types are no part of a run's identity. So the fields that depend on them have their digest
    in their names, and a row that lacks them is trained again when they are requested.

    Attributes:
      data: The graph's name.
      concepts: The field for the scores of a run's concepts.
      embedding_scores: For those of a baseline's clustered embeddings, if requested.
      examples: For a few of the concepts, if requested.
    """

    data: str
    concepts: str
    embedding_scores: str
    examples: str

    @classmethod
    def from_graph(cls, data: str, graph: Graph) -> "Measures":
        """Names the fields for the graph's known types."""
        types = sorted((name, members.tolist()) for name, members in (graph.types or {}).items())
        digest = zlib.crc32(json.dumps(types).encode())
        return cls(
            data, *(f"{x}/{digest:08x}" for x in ("concepts", "embedding_scores", "examples"))
        )

    def __call__(self, model: "Model", extras: tuple[str, ...]) -> Row:
        """Returns the fields to add."""
        graph = model.graph
        row: Row = {}
        if model.config.train_fraction == 1:
            row["bins"] = _compute_bin_metrics(model, get_frequency_thresholds(self.data, graph))
        if model.roles is not None:
            row[self.concepts] = _score_labels(graph, model.roles)
        if self.embedding_scores in extras:
            row[self.embedding_scores] = _score_embedding_clusters(model)
        if self.examples in extras and model.roles is not None:
            row[self.examples] = _select_examples(graph, model.roles)
        if OBJECT_RANKS in extras:
            row[OBJECT_RANKS] = pack_ranks(model.ranks(graph.test)[:, 0])
        return row


def get_frequency_thresholds(data: str, graph: Graph) -> tuple[int, int]:
    """Table 26's bounds between rare, medium and common relations."""
    return UMLS_THRESHOLDS if data == "umls" else compute_frequency_thresholds(graph)


def count_scored_concepts(graph: Graph) -> int:
    """Appendix D's number of clusters: 15 for the groups of UMLS, 100 for Freebase's types."""
    return min(len(graph.types or ()), 100, graph.num_entities)


def pack_ranks(ranks: np.ndarray) -> str:
    """Returns ranks as text of under a byte each. Ties make halves, which are kept."""
    doubled = (2 * np.minimum(ranks, MAX_RANK)).round().astype(np.uint8)
    return base64.b64encode(zlib.compress(doubled.tobytes(), 9)).decode()


def unpack_ranks(text: str) -> np.ndarray:
    """Undoes `pack_ranks`."""
    return np.frombuffer(zlib.decompress(base64.b64decode(text)), np.uint8) / 2


def _compute_bin_metrics(model: "Model", bounds: tuple[int, int]) -> dict[str, list[float]]:
    """Each bin's MRR and number of test triples, from the metrics of its relations."""
    labels, bins = assign_frequency_bins(model.graph, bounds)
    bin_by_relation = dict(zip(model.graph.relations, bins.tolist(), strict=True))
    sums = np.zeros((len(labels), 2))
    for relation, metrics in model.metrics["test"]["by_relation"].items():
        sums[bin_by_relation[relation]] += metrics["num_triples"] * np.array([metrics["mrr"], 1])
    return {
        x: [total / n, int(n)] for x, (total, n) in zip(labels, sums.tolist(), strict=True) if n
    }


def _score_labels(graph: Graph, labels: np.ndarray) -> dict[str, float]:
    scores = score_concepts(labels, graph.types) if graph.types else {}
    return {"in_use": len(np.unique(labels)), **scores}


def _score_embedding_clusters(model: "Model") -> dict[str, float]:
    """Appendix D's baseline: spectral clusters of the plain embeddings."""
    import jax

    from conformae_jax.clustering.spectral import spectral_clustering

    if not model.graph.types:
        return {}
    key, count = jax.random.key(model.config.seed), count_scored_concepts(model.graph)
    return _score_labels(model.graph, np.asarray(spectral_clustering(key, model.embeddings, count)))


def _select_examples(graph: Graph, labels: np.ndarray) -> dict[str, list[list[Any]]]:
    """Concepts evenly spaced by size, and the best and worst matches, without manual selection."""
    concepts = {x.id: x for x in describe_concepts(graph, labels, num_members=_NUM_MEMBERS)}

    def summarize_concept(concept: int) -> list[Any]:
        members = [graph.readable_names[i] for i in concepts[concept].members]
        return [concepts[concept].name, concepts[concept].size, members]

    step = -(-len(concepts) // _NUM_EXAMPLES)
    examples = {"concepts": [summarize_concept(x) for x in list(concepts)[::step]]}
    if graph.types:
        matches = sorted(find_best_matches(labels, graph.types), key=lambda match: -match.jaccard)
        extremes = {"best": matches[:_NUM_MATCHES], "worst": matches[_NUM_MATCHES:][-_NUM_MATCHES:]}
        for name, selected in extremes.items():
            examples[name] = [[*summarize_concept(x.concept), x.type, x.jaccard] for x in selected]
    return examples
