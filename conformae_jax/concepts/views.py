"""A model's concepts by view, behind one interface for partitions and the taxonomy."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy import sparse

from conformae_jax.clustering.matrices import build_membership_matrix
from conformae_jax.concepts.descriptions import Concept, describe_groups, format_feature
from conformae_jax.concepts.taxonomy.structure import Taxonomy
from conformae_jax.data.graph import Graph
from conformae_jax.errors import InputError, suggest_near_matches
from conformae_jax.evaluation.cluster_metrics import (
    TypeMatch,
    Types,
    find_best_matches,
    score_concepts,
)

TAXONOMY = "taxonomy"
LISTED_VIEWS = ("role", TAXONOMY, "community_1")
"""The views in files and listings. The others are features of the prior, shown only on request."""

# A known type names a concept from this Jaccard index and this many shared members.
_MIN_MATCH_JACCARD, _MIN_MATCH_COUNT = 0.5, 2


@dataclasses.dataclass(frozen=True)
class ConceptViews:
    """The views of one model.

    Attributes:
      graph: Its training triples, names and texts describe the concepts.
      partitions: Each entity's concept, or -1, by view.
      taxonomy: The view `taxonomy`, if the model has it.
    """

    graph: Graph
    partitions: Mapping[str, np.ndarray]
    taxonomy: Taxonomy | None = None

    @property
    def names(self) -> list[str]:
        """All the views."""
        return [*self.partitions, *([] if self.taxonomy is None else [TAXONOMY])]

    @property
    def listed_names(self) -> list[str]:
        """Those of `LISTED_VIEWS` that the model has."""
        return [view for view in LISTED_VIEWS if view in self.names]

    def build_memberships(self, view: str) -> sparse.csr_array:
        """Returns the indicator matrix `[num_concepts, num_entities]` of a view."""
        if view not in self.names:
            raise InputError(
                f"There is no view {view!r}; this model has "
                f"{', '.join(self.names) or 'no concepts, as it is a baseline'}."
            )
        if view == TAXONOMY and self.taxonomy is not None:
            return self.taxonomy.memberships
        return build_membership_matrix(np.asarray(self.partitions[view]))

    def build_description_options(self, view: str) -> dict[str, Any]:
        """Returns a view's keyword arguments for `describe_groups`."""
        if view != TAXONOMY or self.taxonomy is None:
            return {}
        definitions = {
            concept: format_feature(self.graph, direction, answer)
            for concept, (direction, answer) in enumerate(self.taxonomy.anchors.tolist())
            if direction >= 0
        }
        return {"parents": self.taxonomy.parents, "definitions": definitions}

    def describe_view(self, view: str) -> list[Concept]:
        """Describes a view's concepts, the largest first."""
        memberships = self.build_memberships(view)
        return describe_groups(self.graph, memberships, **self.build_description_options(view))

    def find_concepts(self, view: str, entity: int) -> list[int]:
        """Returns the sorted ids of a view's concepts that contain `entity`."""
        return self.build_memberships(view)[:, [entity]].nonzero()[0].tolist()

    def mask_members(self, concept: str) -> np.ndarray:
        """Returns bool `[num_entities]` for `view:number`, a role's number or a concept's name."""

        def get_mask(view: str, number: int) -> np.ndarray:
            return self.build_memberships(view)[number : number + 1].sum(axis=0) > 0

        view, _, number = concept.rpartition(":")
        is_id = (view or "role") in self.names and number.isdecimal() and len(number) < 10
        if is_id and (members := get_mask(view or "role", int(number))).any():
            return members
        all_names = []
        for views in (self.listed_names, [x for x in self.names if x not in LISTED_VIEWS]):
            described = [(view, each) for view in views for each in self.describe_view(view)]
            all_names += [x.name for _, x in described]
            matches = {f"{v}:{x.id}": get_mask(v, x.id) for v, x in described if x.name == concept}
            if matches:
                members, *others = matches.values()
                if any((members != other).any() for other in others):
                    raise InputError(
                        f"{concept!r} names {', '.join(matches)}. Give one of these ids."
                    )
                return members
        raise InputError(
            f"Unknown concept {concept!r}.{suggest_near_matches(concept, all_names)} "
            "Give an id such as role:3, or a name, as `conformae concepts` lists them."
        )

    def score_view(self, view: str, types: Types) -> dict[str, float]:
        """Returns `score_concepts` of a view."""
        memberships = self.build_memberships(view)
        return score_concepts(self.partitions.get(view, memberships), types)

    def match_types(self, view: str, types: Types | None) -> dict[int, TypeMatch]:
        """Returns the known types that name concepts, by concept. Each names at most one."""
        if not types:
            return {}
        memberships = self.build_memberships(view)
        best = {
            match.type: match
            for match in sorted(find_best_matches(memberships, types), key=lambda x: x.jaccard)
            if match.jaccard >= _MIN_MATCH_JACCARD
            and memberships[[match.concept]][:, types[match.type]].nnz >= _MIN_MATCH_COUNT
        }
        return {match.concept: match for match in best.values()}

    def count_membership_rows(self) -> int:
        """Returns the number of rows of `build_membership_columns`."""
        count = self.graph.num_entities * len(self.partitions.keys() & LISTED_VIEWS)
        return count + (0 if self.taxonomy is None else self.taxonomy.memberships.nnz)

    def build_membership_columns(self) -> dict[str, Any]:
        """The columns of `concepts.tsv`. A partition has a row for each entity, -1 for none."""
        columns: dict[str, list] = {"entity": [], "view": [], "concept": []}
        labels = np.array(self.graph.entities, object)
        for view in self.listed_names:
            entities, concepts = np.arange(len(labels)), self.partitions.get(view)
            if concepts is None:
                entities, concepts = self.build_memberships(view).T.tocsr().nonzero()
            columns["entity"] += labels[entities].tolist()
            columns["view"] += [view] * len(entities)
            columns["concept"] += concepts.tolist()
        return columns

    def build_parent_columns(self) -> dict[str, Any]:
        """The columns of `taxonomy.tsv`: each concept and its parent, -1 at the top level."""
        parents = [] if self.taxonomy is None else self.taxonomy.parents.tolist()
        return {"concept": range(len(parents)), "parent": parents}
