"""The map's contents: the sampled entities, their clusters, and the heaviest edges between them."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.cluster import vq

from conformae_jax.data.graph import Graph
from conformae_jax.hosts import RowReader
from conformae_jax.reports.catalog import View
from conformae_jax.reports.layout import Caption, compute_layout, normalize_rows, position_captions

MAX_DOTS = 2000

_MAX_EDGES, _MAX_EDGE_TRIPLES = 40, 500_000
_MAX_EMBEDDING_CLUSTERS = 24


class ClusterNode(NamedTuple):
    """A group of entities.

    Attributes:
      concept: The concept's id; None for a group that is not one.
      x, y: Its centre.
      radius: Its area is proportional to the number of its dots.
      caption: Its name, if it fits.
      dots: Each entity's position in the sample, then its `x` and `y`.
    """

    concept: int | None
    x: float
    y: float
    radius: float
    caption: Caption | None
    dots: list[tuple[int, float, float]]


class ClusterEdge(NamedTuple):
    """Two nodes that many triples join; `weight` is 1 for the most."""

    start: ClusterNode
    end: ClusterNode
    weight: float


@dataclasses.dataclass(frozen=True)
class ClusterMap:
    """The nodes, in the order of the view's concepts, and the edges between them."""

    nodes: list[ClusterNode]
    edges: list[ClusterEdge]
    dot_radius: float


def sample_entities(graph: Graph, views: Sequence[View]) -> np.ndarray:
    """Returns the ids to draw: a random sample, and a member of each listed concept."""
    count = min(graph.num_entities, MAX_DOTS)
    sample = np.random.default_rng(0).choice(graph.num_entities, count, replace=False)
    typical = [concept.members[0] for view in views for concept in view.concepts]
    return np.union1d(sample, np.array(typical, int))


def build_concept_map(
    graph: Graph, embeddings: RowReader, sample: np.ndarray, view: View
) -> ClusterMap:
    """Gives each listed concept a node, and all other entities one more."""
    ids: list[int | None] = [concept.id for concept in view.concepts]
    group_indices = np.full(view.labels.max() + 2, len(ids))
    group_indices[[concept.id for concept in view.concepts]] = np.arange(len(ids))
    groups = group_indices[view.labels]
    names = [concept.name for concept in view.concepts]
    if (groups[sample] == len(ids)).any():
        ids.append(None)
        names.append("all others" if view.num_concepts > len(view.concepts) else "in no concept")
    vectors = _gather_unit_vectors(embeddings, sample)
    nodes, dot_radius = _build_nodes(vectors, groups[sample], ids, names)
    return ClusterMap(nodes, _build_edges(graph, groups, nodes[: len(view.concepts)]), dot_radius)


def build_embedding_map(graph: Graph, embeddings: RowReader, sample: np.ndarray) -> ClusterMap:
    """For a run without concepts: groups the sample by its embeddings, with k-means."""
    vectors = _gather_unit_vectors(embeddings, sample)
    count = min(round(len(sample) ** 0.5), _MAX_EMBEDDING_CLUSTERS)
    means = np.random.default_rng(0).choice(vectors, count, replace=False)
    # `clustering.kmeans` would compile a program, which takes longer than the whole report.
    means, _ = vq.kmeans(vectors, means, thresh=1e-3)
    groups = np.unique(vq.vq(vectors, means)[0], return_inverse=True)[1]
    is_member = np.equal.outer(np.arange(groups.max() + 1), groups)
    hubs = sample[np.where(is_member, graph.degrees[sample], -1).argmax(axis=1)]
    names = [f"near {graph.readable_names[hub]}" for hub in hubs]
    nodes, dot_radius = _build_nodes(vectors, groups, [None] * len(names), names)
    return ClusterMap(nodes, [], dot_radius)


def _gather_unit_vectors(embeddings: RowReader, sample: np.ndarray) -> np.ndarray:
    return normalize_rows(np.nan_to_num(np.asarray(embeddings[sample], float), posinf=0, neginf=0))


def _build_nodes(
    vectors: np.ndarray, groups: np.ndarray, ids: Sequence[int | None], names: Sequence[str]
) -> tuple[list[ClusterNode], float]:
    layout = compute_layout(vectors, groups)
    captions = position_captions(layout, names)
    nodes = [
        ClusterNode(concept, x, y, radius, caption, [])
        for concept, (x, y), radius, caption in zip(
            ids, layout.centers.tolist(), layout.radii.tolist(), captions, strict=True
        )
    ]
    for position, (x, y) in enumerate(layout.dots.round(1).tolist()):
        nodes[groups[position]].dots.append((position, x, y))
    return nodes, layout.dot_radius


def _build_edges(graph: Graph, groups: np.ndarray, nodes: list[ClusterNode]) -> list[ClusterEdge]:
    """Returns the pairs of `nodes` with the most triples between them, the most first."""
    size = len(nodes) + 1
    ends = groups[graph.train[:: len(graph.train) // _MAX_EDGE_TRIPLES + 1, ::2]]
    counts = np.bincount(ends @ [size, 1], minlength=size**2).reshape(size, size)
    counts = np.triu(counts + counts.T, 1)[:-1, :-1]
    limit = min(2 * len(nodes), _MAX_EDGES, int(np.count_nonzero(counts)))
    pairs = (divmod(int(x), len(nodes)) for x in np.argsort(-counts, None, kind="stable")[:limit])
    return [ClusterEdge(nodes[a], nodes[b], counts[a, b] / counts.max()) for a, b in pairs]
