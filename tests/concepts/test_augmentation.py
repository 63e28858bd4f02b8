import dataclasses

import jax
import numpy as np
import pytest

from conformae_jax.concepts.augmentation import augment, cluster_entities, random_concepts
from conformae_jax.concepts.e_steps import assign_concepts
from conformae_jax.datasets.demo import generate_demo_graph
from conformae_jax.scorers.base import Params
from conformae_jax.scorers.factorizations import ComplEx, Reciprocal

ENTITIES, RELATIONS, CONCEPTS = 23, 3, 4
RNG = np.random.default_rng(0)
TRIPLES = RNG.integers([ENTITIES, RELATIONS, ENTITIES], size=(40, 3), dtype=np.int32)
MEMBERSHIPS = RNG.integers(CONCEPTS, size=ENTITIES, dtype=np.int32)
ISA_TRIPLES = [[entity, RELATIONS, ENTITIES + c] for entity, c in enumerate(MEMBERSHIPS.tolist())]


@pytest.mark.parametrize("max_share", [None, 5.0])
def test_each_entity_gains_one_triple(max_share):
    augmented = augment(TRIPLES, MEMBERSHIPS, RELATIONS, max_share=max_share, epoch=3)
    assert augmented.dtype == np.int32
    assert augmented.tolist() == TRIPLES.tolist() + ISA_TRIPLES


@pytest.mark.parametrize("max_share", [0.025, 0.125, 0.5])
def test_with_a_bounded_share_every_entity_is_sampled_round_robin(max_share):
    limit = int(max_share * len(TRIPLES))
    epochs = range(7, 7 + -(-ENTITIES // limit))
    augmented = np.stack(
        [augment(TRIPLES, MEMBERSHIPS, RELATIONS, max_share=max_share, epoch=e) for e in epochs]
    )
    kept, added = np.split(augmented, [len(TRIPLES)], axis=1)
    assert (kept == TRIPLES).all()
    assert added.shape[1] <= limit
    assert (np.diff(np.sort(added[..., 0])) > 0).all()
    assert np.unique(added.reshape(-1, 3), axis=0).tolist() == ISA_TRIPLES


def test_a_share_too_small_for_one_triple_adds_none():
    np.testing.assert_array_equal(augment(TRIPLES, MEMBERSHIPS, RELATIONS, max_share=0.0), TRIPLES)


def test_random_concepts_are_evenly_spread():
    counts = np.bincount(random_concepts(jax.random.key(0), 1000 * CONCEPTS, CONCEPTS))
    np.testing.assert_allclose(counts, [1000] * CONCEPTS, rtol=0.1)


def test_the_clusterer_gets_features_of_the_training_triples_and_the_key():
    graph = generate_demo_graph()

    def capture_features(seed, graph):
        captured = []

        def cluster(key, features, num_clusters):
            captured.append(features)
            return features.argmax(axis=1) % num_clusters

        concepts = cluster_entities(jax.random.key(seed), graph, CONCEPTS, cluster=cluster)
        np.testing.assert_array_equal(concepts, captured[0].argmax(axis=1) % CONCEPTS)
        return captured[0]

    train_only = dataclasses.replace(graph, valid=graph.valid[:0], test=graph.test[:0], types=None)
    np.testing.assert_array_equal(capture_features(0, graph), capture_features(0, train_only))
    assert not np.array_equal(capture_features(0, graph), capture_features(1, graph))


@pytest.mark.parametrize("scorer", [ComplEx(3), Reciprocal(ComplEx(3))], ids=str)
def test_the_e_step_picks_the_concept_that_scores_highest(scorer):
    # More entities than one chunk holds, and padding that would win if it were a candidate.
    num_entities, rng = 1100, np.random.default_rng(0)
    table = rng.standard_normal((num_entities + CONCEPTS + 2, 6), np.float32)
    table[-2:] *= 100
    relations = rng.standard_normal((RELATIONS + 1, scorer.relation_size), np.float32)
    rows, isa = table[:, :3] + 1j * table[:, 3:], relations[-1, :3] + 1j * relations[-1, 3:6]
    scores = ((rows[:num_entities] * isa) @ rows[num_entities:-2].conj().T).real
    concepts = assign_concepts(scorer, Params(table, relations, {}, num_entities, CONCEPTS))
    np.testing.assert_array_equal(concepts, scores.argmax(axis=1))
