"""A trained model with its graph: the one object that answers users' questions."""

import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from conformae_jax.artifacts import storage
from conformae_jax.data.options import DEFAULT_DIALECT, Dialect, TableSource, TripleSource
from conformae_jax.errors import InputError
from conformae_jax.inference import checking, explanation, measurement, prediction
from conformae_jax.inference.links import Link
from conformae_jax.inference.state import Metrics, ModelState
from conformae_jax.io.encoding import read_negatives
from conformae_jax.io.files import parse_directory_path
from conformae_jax.scorers.base import Scorer

if TYPE_CHECKING:
    from conformae_jax.inference.audit import Suspect
    from conformae_jax.inference.types.completion import TypePrediction

logger = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]


class Model(ModelState):
    """What `fit` returns and `Model.load` opens. Entities go by label or by readable name.

    `ModelState` has its fields.
    """

    @classmethod
    def load(cls, run: PathLike, *, scorer: Scorer | None = None) -> "Model":
        """Opens a run's directory. A run that was trained with a custom `scorer` needs it again."""
        return cls(**storage.read_model(parse_directory_path(run), scorer))

    def save(self, run: PathLike) -> None:
        """Writes the model and its metrics, concepts and report into a new or empty directory."""
        from conformae_jax.artifacts import outputs

        outputs.save_run(parse_directory_path(run), self)

    def score(self, triples: TripleSource, side: str = "object") -> np.ndarray:
        """Returns the score by which each labelled triple's `side` is ranked; higher is better."""
        return prediction.compute_scores(self, self.encode(triples), side)

    def estimate_probabilities(self, triples: TripleSource) -> np.ndarray:
        """Returns the probability that each labelled triple is true; NaN with no calibration."""
        return checking.check_triples(self, self.encode(triples))[1]

    def predict(
        self,
        subject: str | None = None,
        relation: str | None = None,
        object: str | None = None,
        *,
        queries: Any = None,
        top_k: int = 10,
        candidates: Iterable[str] | None = None,
        concept: str | None = None,
        hide: str = "all",
    ) -> list[Link]:
        """Returns the best answers, query by query and best first.

        Args:
          subject: Give this or `object`; the other is sought.
          relation: The relation's label.
          object: See `subject`.
          queries: Instead of those three, many triples that each have None for the end sought.
          top_k: The most answers to a query.
          candidates: The only entities that may answer.
          concept: Only its members may answer. Its id, such as "role:3", or its name.
          hide: The known facts to leave out: "all", those of "train", or "none".
        """
        if queries is None:
            queries = [(subject, relation, object)]
        elif (subject, relation, object) != (None, None, None):
            raise InputError("Give either one query's subject or object and relation, or queries.")
        allowed = prediction.mask_allowed_answers(self, candidates, concept)
        return prediction.predict_links(self, queries, top_k, allowed, hide)

    def explain(
        self, links: TripleSource, side: str | None = None
    ) -> list[explanation.Explanation]:
        """Returns each part's term of each link's score, and the training facts that support it.

        By default a link from `predict` is explained for the side that was sought, and any other
        triple for its object.
        """
        return explanation.explain_links(self, links, side)

    def neighbours(self, entity: str, top_k: int = 10) -> list[tuple[str, float]]:
        """Returns the entities whose embeddings are nearest, with their cosines."""
        return prediction.find_neighbours(self, entity, top_k)

    def discover(
        self,
        relation: str | None = None,
        *,
        top_k: int = 100,
        max_per_entity: int | None = None,
        hide: str = "all",
        exact: bool = False,
        progress: bool = False,
    ) -> list[Link]:
        """Returns the likeliest missing links of a relation, or of the whole graph, best first.

        Unless `exact`, a long search stops once it expects to have missed under 5% of them.
        """
        from conformae_jax.inference.discovery.listing import discover_links

        return discover_links(self, relation, top_k, hide, progress, max_per_entity, exact)

    def audit(self, relation: str | None = None, *, top_k: int = 100) -> "list[Suspect]":
        """Returns the trained facts most likely to be wrong, with reasons and corrections."""
        from conformae_jax.inference import audit

        return audit.audit_facts(self, relation, top_k)

    def ranks(self, triples: np.ndarray) -> np.ndarray:
        """Returns `[n, 2]`, the filtered ranks of the objects and subjects of encoded triples.

        A triple of `trained_splits` gets the ranks measured before the model trained on it.
        """
        return measurement.rank_any_triples(self, np.asarray(triples), self.trained_splits)

    def rank_split(self, split: str) -> np.ndarray:
        """Returns `[n, 2]`, the held-out ranks of "valid" or "test", as behind `metrics`."""
        return measurement.rank_split(self, split)

    def evaluate(
        self,
        triples: TripleSource | None = None,
        *,
        by: Sequence[str] = (),
        candidates: Iterable[str] | None = None,
        within_range: bool = False,
        negatives: TripleSource | None = None,
    ) -> Metrics:
        """Returns exact filtered metrics under "valid" and "test"; `triples` replaces both.

        Those of `triples` that have no held-out rank, as the model was fitted on them, are under
        "trained". "measured" labels metrics from before the model trained on `trained_splits`.
        `by` holds any of "relation", "frequency", "degree" and "side". `candidates`, or with
        `within_range` the entities on that side of the relation, are the only rivals. `negatives`
        adds "classification", the metrics of the test triples against these false ones.
        """
        encoded = None if triples is None else self.encode(triples)
        return measurement.evaluate_model(
            self,
            encoded,
            [by] if isinstance(by, str) else by,
            candidates=candidates,
            within_range=within_range,
            negatives=None if negatives is None else read_negatives(self.graph, negatives),
        )

    def concept_scores(
        self, types: TableSource | None = None, dialect: Dialect = DEFAULT_DIALECT
    ) -> dict[str, dict[str, float]]:
        """Scores each view against `types`, as for `load_graph`; by default the graph's own."""
        known, views = self.read_types(types, dialect), self.concept_views
        return {view: views.score_view(view, known) for view in views.names} if known else {}

    def read_types(
        self, types: TableSource | None = None, dialect: Dialect = DEFAULT_DIALECT
    ) -> Mapping[str, np.ndarray]:
        """Returns the ids of each type's members in `types`; by default the graph's own."""
        from conformae_jax.io.annotations import read_types

        if types is None:
            return self.graph.types or {}
        return read_types(types, self.entities, dialect)

    def complete_types(
        self,
        types: TableSource | None = None,
        *,
        top_k: int = 3,
        dialect: Dialect = DEFAULT_DIALECT,
    ) -> "list[TypePrediction]":
        """Returns each entity's `top_k` likeliest types, given the `types` of some entities."""
        from conformae_jax.inference.types import completion

        return completion.complete_types(self, self.read_types(types, dialect), top_k)

    def estimate_role_probabilities(self) -> np.ndarray:
        """Returns float32 `[num_entities, num_concepts]`, from a soft E-step."""
        from conformae_jax.inference import memberships

        return memberships.estimate_role_probabilities(self)

    def add(
        self,
        triples: TripleSource | None = None,
        *,
        names: TableSource | None = None,
        text: TableSource | None = None,
        features: TableSource | None = None,
        dialect: Dialect = DEFAULT_DIALECT,
    ) -> "Model":
        """Returns a model that also knows `triples`. Old embeddings stay exactly as they are.

        `text` and `features` are those of the new entities. One that only `text` has is added too.
        """
        from conformae_jax.inference import addition

        if isinstance(triples, list | tuple):
            triples = [row[:3] if isinstance(row, Link) else row for row in triples]
        model = addition.add_triples(
            self, triples, dialect, names=names, text=text, features=features
        )
        for message in addition.describe_near_matches(self, model):
            logger.warning("%s", message)
        return model

    def export(self, out: PathLike) -> None:
        """Writes embeddings, concepts and the augmented graph into a new or empty directory."""
        from conformae_jax.artifacts import exports

        exports.export_model(parse_directory_path(out), self)

    def __repr__(self) -> str:
        prior = ", with the concept prior" if self.prior else ""
        return f"Model({self.config.method}, {self.scorer}{prior}, {self.graph})"
