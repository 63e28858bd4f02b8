"""The taxonomy's arrays: each concept's members, parent and origin."""

import dataclasses
import enum
from collections.abc import Mapping
from typing import Self

import numpy as np
from scipy import sparse

from conformae_jax.clustering.matrices import build_indicator


class Origin(enum.IntEnum):
    """What a concept's members have in common."""

    CLUSTER = 0
    """Similar signatures."""
    FEATURE = 1
    """One feature, which each of them has or is predicted to have."""
    SUBTREE = 2
    """An ancestor in a hierarchical relation."""
    FAMILY = 3
    """Links to each other."""


@dataclasses.dataclass(frozen=True, eq=False)
class Taxonomy:
    """A forest of concepts, numbered by decreasing size at the time that they were found.

    Each concept is a proper subset of its parent, which has a lower id. Siblings may
    overlap, so an entity can be in several branches.

    Attributes:
      memberships: float32 `[num_concepts, num_entities]`, with a one for each member.
      parents: int32 `[num_concepts]`; -1 for a top-level concept.
      origins: int32 `[num_concepts]`, each an `Origin`.
      anchors: int32 `[num_concepts, 2]`. For a feature, its direction and its answer or -1; for a
        subtree, the direction that leads to its root, and the root; otherwise -1 and -1.
      hierarchy: int32, the directions that lead to an entity's parent, in order of precedence.
    """

    memberships: sparse.csr_array
    parents: np.ndarray
    origins: np.ndarray
    anchors: np.ndarray
    hierarchy: np.ndarray

    def __len__(self) -> int:
        return len(self.parents)

    @property
    def sizes(self) -> np.ndarray:
        """Each concept's number of members."""
        return np.diff(self.memberships.indptr)

    def get_members(self, concept: int) -> np.ndarray:
        """Returns the sorted ids of a concept's members, which include its descendants'."""
        return self.memberships.indices[slice(*self.memberships.indptr[concept : concept + 2])]

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Returns the arrays that `from_arrays` restores it from."""
        arrays = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)[1:]}
        return arrays | {
            "members": self.memberships.indices.astype(np.int32),
            "sizes": self.sizes.astype(np.int32),
        }

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray], num_entities: int) -> Self | None:
        """Returns the taxonomy of `to_arrays`, or None if `arrays` is empty."""
        if not arrays:
            return None
        sizes = arrays["sizes"]
        concepts = np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)
        memberships = build_indicator(concepts, arrays["members"], (len(sizes), num_entities))
        return cls(memberships, *(arrays[field.name] for field in dataclasses.fields(cls)[1:]))
