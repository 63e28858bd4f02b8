"""How well concepts agree with known types.

Partitions are compared by normalised and adjusted mutual information (Vinh, Epps and Bailey, 2010),
both over the arithmetic mean of the entropies. Overlapping types are compared by the NMI of
Lancichinetti, Fortunato and Kertész (2009), under the two protocols of the paper's appendix D.2.

Throughout, `labels` are integers `[num_entities]`, where -1 is a cluster like any other, and a
cover is a sequence of groups that may overlap, each an array of entity ids. `concepts` are labels,
or a sparse indicator matrix `[num_concepts, num_entities]` of concepts that may overlap.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse, special

from conformae_jax.clustering.matrices import build_cover_matrix, build_membership_matrix
from conformae_jax.errors import InputError

Types = Mapping[str, np.ndarray]
Concepts: TypeAlias = ArrayLike | sparse.csr_array

_CHUNK_ELEMENTS = 1 << 20
_NUM_COMPARED = 100


class TypeMatch(NamedTuple):
    """A concept's label, the known type that is most similar to it, and their Jaccard index."""

    concept: int
    type: str
    jaccard: float


def score_concepts(concepts: Concepts, types: Types) -> dict[str, float]:
    """Scores concepts against known types, over the entities that have a type.

    Returns:
      For labels, `nmi` and `ami` if no entity has two types, and otherwise
      `compute_largest_types_nmi` and `compute_matched_types_nmi`. For a matrix, those two and
      `compute_largest_types_jaccard`, of its 100 largest concepts.
    """
    scores = {}
    if isinstance(concepts, sparse.csr_array):
        concepts = _select_largest(concepts, _NUM_COMPARED)
        scores["largest_types_jaccard"] = compute_largest_types_jaccard(concepts, types)
    else:
        groups = _align_groups(concepts, types)
        if groups.types.nnz == groups.types.shape[1]:
            labels, truth = (x.tocsc().indices for x in (groups.concepts, groups.types))
            return {"nmi": compute_nmi(labels, truth), "ami": compute_ami(labels, truth)}
    return {
        "largest_types_nmi": compute_largest_types_nmi(concepts, types),
        "matched_types_nmi": compute_matched_types_nmi(concepts, types),
        **scores,
    }


def compute_nmi(labels: ArrayLike, truth: ArrayLike) -> float:
    """Normalised mutual information: 1 for equal partitions, 0 for independent ones."""
    information, entropy = _compute_mutual_information(_build_contingency_table(labels, truth))
    return min(information / entropy, 1.0) if entropy > 0 else 1.0


def compute_ami(labels: ArrayLike, truth: ArrayLike) -> float:
    """Adjusted mutual information: 1 for equal partitions, 0 on average for shuffled ones."""
    table = _build_contingency_table(labels, truth)
    if table.nnz == table.shape[0] == table.shape[1]:
        return 1.0
    information, entropy = _compute_mutual_information(table)
    expected = _compute_expected_information(table.sum(axis=1), table.sum(axis=0))
    return (information - expected) / (entropy - expected)


def compute_overlapping_nmi(
    cover: Sequence[np.ndarray], other: Sequence[np.ndarray], num_entities: int
) -> float:
    """Lancichinetti's NMI of two covers: 1 for equal ones, 0 for unrelated ones.

    Each group is a binary variable over the entities. The score is one minus the mean fraction of a
    group's entropy that the best group of the other cover leaves unexplained, taken both ways.
    A group of no entity or of all has no entropy to explain, and is skipped.
    """
    return _compare_covers(*(build_cover_matrix(x, num_entities) for x in (cover, other)))


def compute_largest_types_nmi(
    concepts: Concepts, types: Types, *, num_types: int = _NUM_COMPARED
) -> float:
    """Appendix D.2's first protocol: overlapping NMI against the `num_types` largest types."""
    groups = _align_groups(concepts, types)
    return _compare_covers(groups.concepts, _select_largest(groups.types, num_types))


def compute_matched_types_nmi(concepts: Concepts, types: Types) -> float:
    """Appendix D.2's second protocol: overlapping NMI against each concept's best match.

    A type that is the best match of several concepts counts once for each, as the paper compares
    100 concepts with 100 selected types.
    """
    groups = _align_groups(concepts, types)
    return _compare_covers(groups.concepts, groups.types[_find_nearest(*groups[:2])[0]])


def compute_largest_types_jaccard(
    concepts: Concepts, types: Types, *, num_types: int = _NUM_COMPARED
) -> float:
    """The mean best Jaccard index of the largest types, which tiny concepts cannot raise."""
    groups = _align_groups(concepts, types)
    return float(_find_nearest(_select_largest(groups.types, num_types), groups.concepts)[1].mean())


def find_best_matches(concepts: Concepts, types: Types) -> list[TypeMatch]:
    """Finds each concept's nearest type by the Jaccard index over the entities that have a type.

    Returns:
      A match for each concept with a typed member, in the order of the concepts' ids.
    """
    groups = _align_groups(concepts, types)
    return [
        TypeMatch(int(concept), groups.names[best], float(index))
        for concept, best, index in zip(groups.ids, *_find_nearest(*groups[:2]), strict=True)
    ]


class _Groups(NamedTuple):
    """Non-empty concepts and types as indicators of the typed entities, with ids and names."""

    concepts: sparse.csr_array
    types: sparse.csr_array
    ids: np.ndarray
    names: list[str]


def _align_groups(concepts: Concepts, types: Types) -> _Groups:
    names = sorted(name for name in types if len(types[name]))
    if not names:
        raise InputError("No entity has a known type; give types for some of the graph's entities.")
    typed = np.unique(np.concatenate([types[name] for name in names]))
    shape, is_matrix = np.shape(concepts), isinstance(concepts, sparse.csr_array)
    if len(shape) != 1 + is_matrix or typed[0] < 0 or typed[-1] >= shape[-1]:
        raise InputError(
            f"The types name entities {typed[0]} to {typed[-1]}, but the labels have shape "
            f"{shape}; expected one label per entity."
        )
    if isinstance(concepts, sparse.csr_array):
        ids = np.flatnonzero(concepts[:, typed].sum(axis=1))
        members = concepts[ids][:, typed]
    else:
        ids, labels = np.unique(np.asarray(concepts)[typed], return_inverse=True)
        members = build_membership_matrix(labels)
    type_members = build_cover_matrix([types[name] for name in names], shape[-1])[:, typed]
    return _Groups(members, type_members, ids, names)


def _select_largest(groups: sparse.csr_array, count: int) -> sparse.csr_array:
    return groups[np.argsort(-np.diff(groups.indptr), kind="stable")[:count]]


def _find_nearest(
    groups: sparse.csr_array, others: sparse.csr_array
) -> tuple[np.ndarray, np.ndarray]:
    """Returns, for each group, the most similar of `others` and their Jaccard index."""
    if not groups.shape[0] or not others.shape[0]:
        return np.zeros(groups.shape[0], int), np.zeros(groups.shape[0])
    shared = (groups.astype(float) @ others.T).tocoo()
    unions = np.diff(groups.indptr)[shared.row] + np.diff(others.indptr)[shared.col] - shared.data
    jaccard = sparse.csr_array((shared.data / unions, shared.coords), shape=shared.shape)
    return jaccard.argmax(axis=1), jaccard.max(axis=1).toarray()


def _compare_covers(*covers: sparse.csr_array) -> float:
    """Returns `compute_overlapping_nmi` of two indicator matrices."""
    first, second = (x[~np.isin(np.diff(x.indptr), (0, x.shape[1]))].astype(float) for x in covers)
    if not first.shape[0] or not second.shape[0]:
        return float(first.shape[0] == second.shape[0])
    pairs = (first, second), (second, first)
    return 1 - sum(_compute_conditional_entropy(*pair) for pair in pairs) / 2


def _build_contingency_table(labels: ArrayLike, truth: ArrayLike) -> sparse.csr_array:
    """Counts the entities in each pair of clusters."""
    labels, truth = np.asarray(labels), np.asarray(truth)
    if labels.ndim != 1 or labels.shape != truth.shape or not len(labels):
        raise InputError(
            f"The partitions have shapes {labels.shape} and {truth.shape}; "
            "expected one label per entity in each."
        )
    coordinates = tuple(np.unique(side, return_inverse=True)[1] for side in (labels, truth))
    return sparse.csr_array((np.ones(len(labels), np.int64), coordinates))


def _compute_mutual_information(table: sparse.csr_array) -> tuple[float, float]:
    """Returns the mutual information of two partitions, and the mean of their entropies."""
    first, second, joint = (
        float(special.entr(counts / table.sum()).sum())
        for counts in (table.sum(axis=1), table.sum(axis=0), table.data)
    )
    return max(first + second - joint, 0.0), (first + second) / 2


def _compute_expected_information(sizes: np.ndarray, other_sizes: np.ndarray) -> float:
    """Returns the mean mutual information of shuffled partitions with these cluster sizes.

    Clusters of equal size contribute equally, and `n` entities allow only `sqrt(2n)` distinct
    sizes, so the cost hardly grows with the number of clusters.
    """
    total = sizes.sum()
    log_factorial = special.gammaln(np.arange(total + 1) + 1)

    def compute_log_binomial(n: np.ndarray, k: np.ndarray) -> np.ndarray:
        return log_factorial[n] - log_factorial[k] - log_factorial[n - k]

    others, other_repeats = np.unique(other_sizes, return_counts=True)
    expected = 0.0
    for size, repeats in zip(*np.unique(sizes, return_counts=True), strict=True):
        # An overlap is hypergeometric; this far from its mean, its probability is below 1e-20.
        means = size * others / total
        radius = 10 * np.sqrt(means) + 35
        lowest = np.maximum(np.maximum(size + others - total, 1), (means - radius).astype(int))
        highest = np.minimum(np.minimum(size, others), (means + radius).astype(int))
        lengths = highest - lowest + 1
        pair = np.repeat(np.arange(len(others)), lengths)
        overlap = np.arange(len(pair)) + (lowest + lengths - np.cumsum(lengths))[pair]
        probability = np.exp(
            compute_log_binomial(size, overlap)
            + compute_log_binomial(total - size, others[pair] - overlap)
            - compute_log_binomial(total, others[pair])
        )
        information = overlap / total * np.log(overlap / means[pair])
        expected += repeats * np.sum(other_repeats[pair] * probability * information)
    return float(expected)


def _compute_conditional_entropy(groups: sparse.csr_array, others: sparse.csr_array) -> float:
    """Returns the mean normalised conditional entropy of a group, given the best of `others`."""
    total = groups.shape[1]
    other_sizes, transposed = others.sum(axis=1), others.T.tocsr()

    def compute_entropy_term(counts: np.ndarray) -> np.ndarray:
        return special.entr(counts / total)

    fractions = []
    step = max(_CHUNK_ELEMENTS // len(other_sizes), 1)
    for start in range(0, groups.shape[0], step):
        chunk = groups[start : start + step]
        sizes, both = chunk.sum(axis=1)[:, None], (chunk @ transposed).toarray()
        agree = compute_entropy_term(both) + compute_entropy_term(
            total - sizes - other_sizes + both
        )
        differ = compute_entropy_term(sizes - both) + compute_entropy_term(other_sizes - both)
        entropy = compute_entropy_term(sizes) + compute_entropy_term(total - sizes)
        conditional = (
            agree
            + differ
            - compute_entropy_term(other_sizes)
            - compute_entropy_term(total - other_sizes)
        )
        # A group's complement predicts it perfectly but is dissimilar, so it does not count.
        fractions.append(np.where(agree > differ, conditional / entropy, 1).min(axis=1))
    return float(np.clip(np.concatenate(fractions), 0, 1).mean())
