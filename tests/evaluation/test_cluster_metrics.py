import math

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from sklearn.metrics import adjusted_mutual_info_score, normalized_mutual_info_score

from conformae_jax.clustering.matrices import build_cover_matrix
from conformae_jax.errors import InputError
from conformae_jax.evaluation import cluster_metrics as metrics

COVERS = st.lists(st.sets(st.integers(0, 11), min_size=1, max_size=11), min_size=1, max_size=5)


def compute_reference_nmi(cover, other, total):
    """The definition, a pair of sets at a time."""

    def compute_term(count):
        return -count / total * math.log2(count / total) if count else 0

    def compute_entropy(group):
        return compute_term(len(group)) + compute_term(total - len(group))

    def compute_conditional(x, ys):
        options = [compute_entropy(x)]
        for y in ys:
            agree, differ = (
                compute_term(len(x & y)) + compute_term(total - len(x | y)),
                compute_term(len(x - y)) + compute_term(len(y - x)),
            )
            if agree > differ:
                options.append(agree + differ - compute_entropy(y))
        return min(options) / compute_entropy(x)

    one_way = np.mean([compute_conditional(x, other) for x in cover])
    return 1 - (one_way + np.mean([compute_conditional(y, cover) for y in other])) / 2


def to_arrays(cover):
    return [np.array(sorted(group)) for group in cover]


@given(st.lists(st.tuples(st.integers(-1, 4), st.integers(0, 3)), min_size=1, max_size=40))
@example([(0, 0), (0, 1), (0, 2)])
@example([(0, 0), (0, 0)])
def test_partition_scores_match_scikit_learn(pairs):
    labels, truth = np.array(pairs).T
    for function, reference in [
        (metrics.compute_nmi, normalized_mutual_info_score),
        (metrics.compute_ami, adjusted_mutual_info_score),
    ]:
        assert function(labels, truth) == pytest.approx(reference(truth, labels), abs=1e-9)


@pytest.mark.parametrize("num_clusters", [3, 300])
def test_ami_matches_scikit_learn_on_large_skewed_partitions(num_clusters):
    rng = np.random.default_rng(0)
    truth = (rng.random(5000) ** 3 * num_clusters).astype(int)
    labels = np.where(rng.random(5000) < 0.5, truth, rng.permutation(truth))
    assert metrics.compute_ami(labels, truth) == pytest.approx(
        adjusted_mutual_info_score(truth, labels)
    )


@given(COVERS, COVERS)
def test_overlapping_nmi_follows_its_definition(cover, other):
    score = metrics.compute_overlapping_nmi(to_arrays(cover), to_arrays(other), 12)
    assert score == pytest.approx(compute_reference_nmi(cover, other, 12), abs=1e-9)
    assert metrics.compute_overlapping_nmi(
        to_arrays(cover), to_arrays(cover[::-1]), 12
    ) == pytest.approx(1)


def test_a_group_of_all_entities_is_ignored():
    everything, half = np.arange(8), np.arange(4)
    assert metrics.compute_overlapping_nmi([half, everything], [half], 8) == pytest.approx(1)
    assert metrics.compute_overlapping_nmi([everything], [half], 8) == 0


def test_disjoint_types_are_scored_over_typed_entities():
    labels = np.array([0, 0, -1, -1, 0, 7, 7])
    types = {"a": np.array([0, 1, 1]), "b": np.array([2, 3, 4]), "none": np.array([], int)}
    typed = [0, 0, -1, -1, 0], [0, 0, 1, 1, 1]
    assert metrics.score_concepts(labels, types) == pytest.approx(
        {"nmi": normalized_mutual_info_score(*typed), "ami": adjusted_mutual_info_score(*typed)}
    )


def test_overlapping_types_are_scored_by_both_protocols():
    labels = np.array([5, 5, 5, -1, -1, 2, 2, 2, 9])
    concepts = [{3, 4}, {5, 6, 7}, {0, 1, 2}]
    sets = {"wide": {0, 1, 2, 3, 4}, "first": {0, 1}, "middle": {3, 4}, "last": {4, 5, 6, 7}}
    types = dict(zip(sets, to_arrays(sets.values()), strict=True))

    assert metrics.find_best_matches(labels, types) == [
        (-1, "middle", 1),
        (2, "last", 3 / 4),
        (5, "first", 2 / 3),
    ]
    matched = [sets["middle"], sets["last"], sets["first"]]
    assert metrics.score_concepts(labels, types) == pytest.approx(
        {
            "largest_types_nmi": compute_reference_nmi(concepts, sets.values(), 8),
            "matched_types_nmi": compute_reference_nmi(concepts, matched, 8),
        }
    )
    assert metrics.compute_largest_types_nmi(labels, types, num_types=2) == pytest.approx(
        compute_reference_nmi(concepts, [sets["wide"], sets["last"]], 8)
    )


@pytest.mark.parametrize(
    "call",
    [
        lambda: metrics.compute_nmi([0, 1], [0]),
        lambda: metrics.compute_ami([], []),
        lambda: metrics.score_concepts([0, 1], {}),
        lambda: metrics.score_concepts([0, 1], {"a": np.array([2])}),
    ],
)
def test_invalid_arguments_raise(call):
    with pytest.raises(InputError):
        call()


def test_overlapping_concepts_are_scored_by_their_hundred_largest():
    types = {"a": np.arange(6), "b": np.arange(4, 10), "c": np.arange(10, 400)}
    cover = [np.arange(6), np.arange(5, 10), np.arange(10, 400)]
    scores = metrics.score_concepts(build_cover_matrix(cover, 400), types)
    assert scores["largest_types_jaccard"] == pytest.approx((1 + 5 / 6 + 1) / 3)
    expected = metrics.compute_overlapping_nmi(cover, list(types.values()), 400)
    assert scores["largest_types_nmi"] == scores["matched_types_nmi"] == pytest.approx(expected)
    padded = cover + [np.arange(10, 400 - i) for i in range(1, 100)]
    scores = metrics.score_concepts(build_cover_matrix(padded, 400), types)
    assert scores["largest_types_jaccard"] == pytest.approx(1 / 3)
