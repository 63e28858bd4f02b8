"""What distinguishes each concept: its features, a keyword and its typical members.

A *feature* is any binary property of an entity. Its score for a concept is `share * log(ratio)`,
where `share` is the fraction of the members that have it, and `ratio` is that over the fraction in
the concept's parent, or else in the graph. Throughout, `memberships` is an indicator matrix
`[num_concepts, num_entities]`, and `parents` has each concept's parent or -1.
"""

import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from conformae_jax.clustering.matrices import (
    build_cover_matrix,
    normalize_rows,
    select_top_per_group,
)
from conformae_jax.concepts.signatures import build_link_matrix

# A concept that contains this fraction of its members' edges is a neighbourhood, not a type.
_MIN_INTERNAL_FRACTION = 0.5
# Function words are frequent in every concept, so the lift excludes them in any language.
_MIN_KEYWORD_SHARE, _MIN_KEYWORD_LIFT = 0.35, 3.0
_PARENT_WEIGHT = 0.9
_MAX_TEXT_LENGTH = 200
_WORD = re.compile(r"[^\W\d_]{3,}")


class Feature(NamedTuple):
    """A feature's column, its share of the members, that over its share of all, and its score."""

    column: int
    share: float
    lift: float
    score: float


def select_features(
    memberships: sparse.csr_array,
    parents: np.ndarray,
    has_feature: sparse.csr_array,
    count: int,
    *,
    min_share: float = 0.0,
    min_count: int = 1,
    min_lift: float = 1.0,
) -> list[list[Feature]]:
    """Lists each concept's `count` top columns of `has_feature [num_entities, num_features]`."""
    sizes, counts = np.diff(memberships.indptr), memberships @ has_feature
    entries = counts.tocoo()
    shares = entries.data / sizes[entries.row]
    totals = np.bincount(has_feature.indices, minlength=has_feature.shape[1])
    lifts = shares * memberships.shape[1] / totals[entries.col]
    is_kept = (lifts > min_lift + 1e-9) & (shares >= min_share) & (entries.data >= min_count)
    concepts, columns, shares, lifts = (x[is_kept] for x in (*entries.coords, shares, lifts))
    ratios = lifts.copy()
    if len(nested := np.flatnonzero(parents[concepts] >= 0)):
        outer = parents[concepts[nested]]
        outer_counts = counts.sorted_indices()[outer, columns[nested]]
        ratios[nested] = shares[nested] * sizes[outer] / outer_counts
    # The second term orders the features that a concept only inherits from its parent.
    scores = shares * (np.log(ratios) + 0.01 * np.log(lifts))
    best = select_top_per_group(concepts, scores, count)
    features: list[list[Feature]] = [[] for _ in sizes]
    for concept, *fields in zip(
        *(x[best].tolist() for x in (concepts, columns, shares, lifts, scores)), strict=True
    ):
        features[concept].append(Feature(*fields))
    return features


def select_keywords(
    memberships: sparse.csr_array, parents: np.ndarray, texts: Sequence[str] | None
) -> list[str]:
    """Returns the most distinctive word of each concept's texts, or an empty string."""
    ids: dict[str, int] = {}
    words = [
        [
            ids.setdefault(word, len(ids))
            for word in _WORD.findall(text[:_MAX_TEXT_LENGTH].casefold())
        ]
        for text in texts or ()
    ]
    if not ids:
        return [""] * len(parents)
    has_word = build_cover_matrix([np.array(row, np.int32) for row in words], len(ids))
    limits: dict = {"min_share": _MIN_KEYWORD_SHARE, "min_count": 2, "min_lift": _MIN_KEYWORD_LIFT}
    vocabulary = list(ids)
    return [
        vocabulary[best[0].column] if best else ""
        for best in select_features(memberships, parents, has_word, 1, **limits)
    ]


def select_typical_members(
    memberships: sparse.csr_array,
    parents: np.ndarray,
    triples: np.ndarray,
    rows: np.ndarray | sparse.csr_array,
    count: int,
) -> tuple[list[list[int]], np.ndarray]:
    """Lists each concept's `count` most typical members, and flags the cohesive concepts.

    A typical member is well connected and near its concept's mean in `rows`, and less near the
    parent's. In a cohesive concept, whose members mostly link to each other, it has the most of
    those links.
    """
    links = build_link_matrix(triples, memberships.shape[1])
    degrees, unit_rows = links.sum(axis=1), normalize_rows(rows)
    typical: list[list[int]] = []
    is_cohesive = np.zeros(memberships.shape[0], bool)
    is_member = np.zeros(memberships.shape[1], np.float32)

    def get_members(concept: int) -> np.ndarray:
        return memberships.indices[slice(*memberships.indptr[concept : concept + 2])]

    @functools.cache
    def compute_mean(concept: int) -> np.ndarray:
        members = get_members(concept)
        return unit_rows[members].sum(axis=0) / max(len(members), 1)

    for concept in range(len(is_cohesive)):
        members = get_members(concept)
        is_member[members] = 1
        scores = links[members] @ is_member
        is_member[members] = 0
        is_cohesive[concept] = scores.sum() > _MIN_INTERNAL_FRACTION * degrees[members].sum()
        if not is_cohesive[concept]:
            direction = compute_mean(concept)
            if parents[concept] >= 0:
                direction = direction - _PARENT_WEIGHT * compute_mean(parents[concept])
            products = unit_rows[members] @ direction
            # The product is squared so that a dissimilar hub does not rank first by its degree.
            scores = products * abs(products) * np.log1p(degrees[members])
        typical.append(members[np.lexsort((members, -scores))[:count]].tolist())
    return typical, is_cohesive
