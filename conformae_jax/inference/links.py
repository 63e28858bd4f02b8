"""Labelled, scored triples: what a prediction returns."""

from typing import Any, NamedTuple, Self

import numpy as np

from conformae_jax.data.edges import decode_direction
from conformae_jax.data.graph import Graph
from conformae_jax.data.queries import convert_to_triples


class _LinkFields(NamedTuple):
    subject: str
    relation: str
    object: str
    score: float


class Link(_LinkFields):
    """A labelled triple and its score. Higher is better.

    Attributes:
      probability: As `docs/probabilities.md` defines it for the method that returned the link; None
        if the run has no calibration. It is not one of the tuple's four fields.
    """

    probability: float | None = None

    def __new__(
        cls,
        subject: str,
        relation: str,
        object: str,
        score: float,
        probability: float | None = None,
    ) -> Self:
        """Returns the tuple of the first four arguments."""
        link = super().__new__(cls, subject, relation, object, score)
        link.probability = probability
        return link

    def _replace(self, **changes: Any) -> Self:
        return type(self)(**{**self._asdict(), "probability": self.probability, **changes})

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, probability={self.probability})"

    @property
    def side(self) -> str:
        """The side that was sought: "object" or "subject"."""
        return "object"


class SubjectLink(Link):
    """A `Link` that answers a query for its subject. It has the same four fields."""

    @property
    def side(self) -> str:
        """The side that was sought."""
        return "subject"


def label_edges(graph: Graph, edges: np.ndarray) -> list[tuple[str, str, str]]:
    """Returns the labels of the triples that `edges [n, 3]` are read from."""
    return [
        (graph.entities[subject], graph.relations[relation], graph.entities[object_])
        for subject, relation, object_ in convert_to_triples(edges).tolist()
    ]


def build_links(
    graph: Graph, edges: np.ndarray, scores: np.ndarray, probabilities: np.ndarray | None
) -> list[Link]:
    """Returns a link for each of `edges [n, 3]`."""
    rows = zip(
        decode_direction(edges[:, 1])[1].tolist(),
        label_edges(graph, edges),
        scores.tolist(),
        [None] * len(edges) if probabilities is None else probabilities.tolist(),
        strict=True,
    )
    return [
        (SubjectLink if is_inverse else Link)(*labels, score, probability)
        for is_inverse, labels, score, probability in rows
    ]
