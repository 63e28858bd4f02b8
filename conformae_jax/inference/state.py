"""The weights, concepts and graph of a trained model, and what is derived from them on use."""

import dataclasses
import functools
from typing import TYPE_CHECKING, Any, Self, TypeVar

import jax
import numpy as np

from conformae_jax.calibration.counts import QueryCounts
from conformae_jax.calibration.maps import Calibration
from conformae_jax.concepts.prior import Prior, PriorScores
from conformae_jax.concepts.prior.sources import (
    GraphStatistics,
    build_graph_statistics,
    count_roles,
)
from conformae_jax.concepts.prior.transfer import Transfer, TransferScores
from conformae_jax.concepts.taxonomy.structure import Taxonomy
from conformae_jax.config.settings import ResolvedConfig
from conformae_jax.data.graph import Graph, make_empty_triples
from conformae_jax.data.labels import Vocabulary
from conformae_jax.data.options import DEFAULT_DIALECT, Dialect, TripleSource
from conformae_jax.data.triples import drop_duplicates
from conformae_jax.errors import InputError
from conformae_jax.evaluation.ranking import Scores, require_finite
from conformae_jax.inference.links import Link
from conformae_jax.io.encoding import encode_triples
from conformae_jax.ops.index import Index, index_triples
from conformae_jax.reranking.associations import AssociationStatistics, build_association_statistics
from conformae_jax.reranking.attributes.statistics import (
    AttributeStatistics,
    build_attribute_statistics,
)
from conformae_jax.reranking.lifting import LiftedScores, Mirrors, find_absent_mirrors
from conformae_jax.reranking.network.scoring import NetworkFeatures
from conformae_jax.scorers.base import EmbeddingScores, Params, Scorer
from conformae_jax.scorers.factory import build_scorer
from conformae_jax.sharding import copy_to_host, get_mesh, pad_row_count

if TYPE_CHECKING:
    from conformae_jax.concepts.descriptions import Concept
    from conformae_jax.concepts.views import ConceptViews

Metrics = dict[str, Any]
"""The contents of `metrics.json`."""

Record = dict[str, Any]
"""A line of `history.jsonl`."""

# No cached property depends on these fields, so `ModelState.replace` keeps the caches for them.
_UNCACHED_FIELDS = {
    *("params", "prior", "taxonomy", "calibration"),
    *("valid_ranks", "test_ranks", "metrics", "history"),
}
_SCORED_FIELDS = {"params", "roles", "communities", "families", "prior"}


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ModelState:
    """What inference reads and a run stores.

    Attributes:
      graph: The labels and the splits.
      config: The resolved settings. Only `train_on_all` can be None.
      params: The weights.
      roles: int32 `[num_entities]`, the paper's concepts; None for the baseline.
      communities: int32 `[num_levels, num_entities]`, coarse to fine, -1 for none; or None.
      families: The same, for the communities of the relations that form trees.
      taxonomy: The nested and overlapping concepts, or None.
      prior: The concept prior, if one was kept.
      transfer: The prior of the added graphs that share no entity with the trained one, if any.
      own_scorer: The scorer that was passed to `fit`, if any.
      custom_components: The names of the custom objects that were passed to `fit`, by parameter.
      trained_splits: Which of "valid" and "test" the model trained on after it was measured.
      valid_ranks: `[num_valid, 2]`, each from weights that were fitted without that triple.
      test_ranks: `[num_test, 2]`, from before any training on `trained_splits`; or None.
      metrics: As in `metrics.json`.
      history: As in `history.jsonl`.
      calibration: The maps from scores to probabilities, if there were validation triples to fit.
    """

    graph: Graph
    config: ResolvedConfig
    params: Params
    roles: np.ndarray | None = None
    communities: np.ndarray | None = None
    families: np.ndarray | None = None
    prior: Prior | None = None
    own_scorer: Scorer | None = None
    valid_ranks: np.ndarray | None = None
    metrics: Metrics = dataclasses.field(default_factory=dict)
    history: list[Record] = dataclasses.field(default_factory=list)
    custom_components: dict[str, str] = dataclasses.field(default_factory=dict)
    trained_splits: tuple[str, ...] = ()
    test_ranks: np.ndarray | None = None
    transfer: Transfer | None = None
    calibration: Calibration | None = None
    taxonomy: Taxonomy | None = None

    def replace(self, **changes: Any) -> Self:
        """Returns a copy with `changes`, and the caches and measurements that still hold."""
        # After training on a split, its ranks cannot be measured again.
        if not changes.get("trained_splits", self.trained_splits) and self._affects_ranks(changes):
            metrics = {name: x for name, x in self.metrics.items() if name not in ("valid", "test")}
            changes = {"valid_ranks": None, "test_ranks": None, "metrics": metrics, **changes}
        state = dataclasses.replace(self, **changes)
        if changes.keys() <= _UNCACHED_FIELDS | {"roles", "communities", "families"}:
            vars(state).update(vars(self) | changes)
            for name in ("_attributes", "_associations", "_network") if "prior" in changes else ():
                vars(state).pop(name, None)
            vars(state).pop("query_counts", None)
            tables = vars(state).pop("tables", None)
            if tables is not None and not changes.keys() & {"communities", "families"}:
                if "roles" in changes:
                    tables = tables.replace(**count_roles(state.trained_triples, changes["roles"]))
                vars(state)["tables"] = tables
        return state

    def _affects_ranks(self, changes: dict[str, Any]) -> bool:
        graph, splits = changes.get("graph", self.graph), ("train", "valid", "test", "withheld")
        has_other_split = any(getattr(graph, x) is not getattr(self.graph, x) for x in splits)
        return has_other_split or bool(changes.keys() & _SCORED_FIELDS)

    @property
    def entities(self) -> tuple[str, ...]:
        """The entities' labels, in the order of their ids."""
        return self.graph.entities

    @property
    def relations(self) -> tuple[str, ...]:
        """The relations' labels, in the order of their ids."""
        return self.graph.relations

    @property
    def embeddings(self) -> np.ndarray:
        """float32 `[num_entities, size]`, a row for each of `entities`."""
        return copy_to_host(self.params.entities)[: self.graph.num_entities]

    @property
    def views(self) -> dict[str, np.ndarray]:
        """Each entity's concept, or -1, by view: `role`, `community_1`, ..., `family_1`, ..."""
        views = {} if self.roles is None else {"role": self.roles}
        for name, levels in {"community": self.communities, "family": self.families}.items():
            if levels is not None:
                views |= {f"{name}_{number}": level for number, level in enumerate(levels, 1)}
        return views

    @property
    def concept_views(self) -> "ConceptViews":
        """`views` and the taxonomy, for describing, scoring and listing their concepts."""
        from conformae_jax.concepts.views import ConceptViews

        return ConceptViews(self.graph, self.views, self.taxonomy)

    def concepts(self, view: str = "role") -> "list[Concept]":
        """Describes the concepts of "taxonomy" or of one of `views`, the largest first."""
        return self.concept_views.describe_view(view)

    def encode(self, triples: TripleSource, dialect: Dialect = DEFAULT_DIALECT) -> np.ndarray:
        """Turns a file, frame or list of labelled triples, or of `Link`s, into int32 `[n, 3]`."""
        rows: Any = triples
        is_plain = isinstance(rows, list | tuple) and all(
            isinstance(row, Link) or (isinstance(row, list | tuple) and len(row) == 3)
            for row in rows
        )
        if not is_plain:
            return encode_triples(self.graph, triples, dialect)
        vocabularies = (self.entity_vocabulary, self.relation_vocabulary, self.entity_vocabulary)
        return np.stack([x.ids(row[i] for row in rows) for i, x in enumerate(vocabularies)], 1)

    @functools.cached_property
    def entity_vocabulary(self) -> Vocabulary:
        """From labels and names to ids."""
        return Vocabulary(self.graph.entities, self.graph.names)

    @functools.cached_property
    def relation_vocabulary(self) -> Vocabulary:
        """From labels to ids."""
        return Vocabulary(self.graph.relations, kind="relation")

    @functools.cached_property
    def scorer(self) -> Scorer:
        """The embedding model."""
        return build_scorer(self.config, self.own_scorer)

    @property
    def scores(self) -> Scores:
        """The learned score function: the embeddings, with the stages of the prior that it kept."""
        scores: Any = self.first_stage_scores
        if self.prior is not None and self.prior.listwise is not None:
            scores = self.prior.add_second_stage(scores, self._network)
        if self.transfer is None:
            return scores
        return TransferScores(scores, self._transferred_scores, self.transfer.is_member)  # type: ignore[arg-type]

    @property
    def first_stage_scores(self) -> EmbeddingScores | PriorScores:
        """`scores` without the second stage, and without the prior of any added graph."""
        if isinstance(self.params.entities, np.ndarray):
            params = jax.tree.map(require_finite, self.params)
            # With the padding of training, the programs that it compiled are found in the cache.
            if padding := pad_row_count(len(params.entities), None) - len(params.entities):
                params = params.replace(entities=np.pad(params.entities, ((0, padding), (0, 0))))
            # The same values on the device replace those on the host, which frees that copy.
            vars(self)["params"] = jax.device_put(params)
        if self.prior is None:
            return EmbeddingScores(self.scorer, self.params)
        tables = self.tables.replace(
            rules=self.prior.rules, attributes=self._attributes, associations=self._associations
        )
        return PriorScores(self.scorer, self.params, tables, self.prior.weights)

    def build_link_scores(self, *, lift_facts: bool = True) -> Scores:
        """Returns the score function behind evaluation, prediction and discovery alike.

        It is `scores` with the trained facts and their absent mirrors lifted. A caller that filters
        out every trained fact passes `lift_facts=False`, which changes no other score.
        """
        if not lift_facts and self.mirrors is None:
            return self.scores
        return LiftedScores(self.scores, self.trained_index, self.mirrors)

    @functools.cached_property
    def trained_triples(self) -> np.ndarray:
        """int32 `[n, 3]`, the triples of `graph.train` and of `trained_splits`."""
        if not self.trained_splits:
            return self.graph.train
        splits = [getattr(self.graph, split) for split in ("train", *self.trained_splits)]
        return drop_duplicates(np.concatenate(splits))

    @functools.cached_property
    def trained_index(self) -> Index:
        """The index of `trained_triples`."""
        if not self.trained_splits:
            return self.known("train")
        is_shareable = not (self.config.concept_prior and get_mesh(self.params.entities))
        if is_shareable and len(self.trained_triples) == len(self.graph.facts):
            return self.known("all")
        return self._build_index(self.trained_triples, is_filter=False)

    @functools.cached_property
    def query_counts(self) -> QueryCounts:
        """The calibration's counts of `trained_triples`."""
        fitted = self.graph.train if self.trained_splits else None
        return QueryCounts(self.trained_triples, self.graph.num_entities, self.roles, fitted)

    @functools.cached_property
    def mirrors(self) -> Mirrors | None:
        """The absent mirrors of trained facts, if the split was grouped and there are any."""
        graph = self.graph
        if not graph.has_grouped_mirrors:
            return None
        return find_absent_mirrors(self.trained_triples, graph.num_entities, graph.num_relations)

    @functools.cached_property
    def tables(self) -> GraphStatistics:
        """The prior's counts of `trained_triples`."""
        roles, *levels = self.views.values()
        index, parts = self.trained_index, self.config.prior_parts
        return build_graph_statistics(index, self.trained_triples, roles, np.stack(levels), parts)

    def known(self, facts: str = "all") -> Index:
        """Returns the index of "all" the known facts, of those in "train", or of "none"."""
        if facts not in ("all", "train", "none"):
            raise InputError(f"`hide={facts}` is not one of all, train, none.")
        if facts not in self._indexes:
            graph = self.graph
            triples = (
                graph.facts
                if facts == "all"
                else graph.train
                if facts == "train"
                else make_empty_triples()
            )
            self._indexes[facts] = self._build_index(triples, is_filter=facts == "all")
        return self._indexes[facts]

    def _build_index(self, triples: np.ndarray, *, is_filter: bool) -> Index:
        """Shards the index like the table, unless the prior reads it at every step of a path."""
        graph = self.graph
        mesh = (
            get_mesh(self.params.entities) if is_filter or not self.config.concept_prior else None
        )
        fact_count = sum(map(len, (graph.train, graph.valid, graph.test, graph.withheld)))
        return index_triples(triples, graph.num_entities, mesh=mesh, min_size=2 * fact_count + 1)

    @functools.cached_property
    def _attributes(self) -> AttributeStatistics | None:
        state = self.prior and self.prior.attributes
        return state and build_attribute_statistics(state, self.graph, self.trained_triples)  # type: ignore[return-value]

    @functools.cached_property
    def _associations(self) -> AssociationStatistics | None:
        state = self.prior.associations if self.prior else None
        return build_association_statistics(state, self.trained_triples, self.graph.num_entities)

    @functools.cached_property
    def _network(self) -> NetworkFeatures | None:
        return self.prior and self.prior.bind_network(self.first_stage_scores, self.trained_triples)  # type: ignore[arg-type, return-value]

    @functools.cached_property
    def _transferred_scores(self) -> Scores | None:
        return self.transfer and self.transfer.build_scores(self.graph, self.trained_triples)  # type: ignore[return-value]

    @functools.cached_property
    def _indexes(self) -> dict[str, Index]:
        return {}


State = TypeVar("State", bound=ModelState)
