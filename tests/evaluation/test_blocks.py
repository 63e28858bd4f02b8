import numpy as np
import pytest

from conformae_jax.datasets.demo import generate_demo_graph
from conformae_jax.errors import InputError
from conformae_jax.evaluation.blocks import held_out_likelihood

RNG = np.random.default_rng(0)
TRAIN, HELD_OUT = np.split(RNG.integers([12, 3, 12], size=(80, 3)), [65])
CONCEPTS = RNG.integers(-1, 3, size=13)


def smooth_witten_bell(outcomes, outcome, fallback):
    distinct_count = len(set(outcomes))
    return (
        (outcomes.count(outcome) + distinct_count * fallback) / (len(outcomes) + distinct_count)
        if outcomes
        else fallback
    )


def test_it_equals_the_model_written_out_one_triple_at_a_time():
    def generate_edges(triples):
        for subject, relation, object_ in triples:
            yield CONCEPTS[subject], (relation, "forward"), CONCEPTS[object_]
            yield CONCEPTS[object_], (relation, "back"), CONCEPTS[subject]

    edges = list(generate_edges(TRAIN))
    total = 0.0
    for given, direction, answer in generate_edges(HELD_OUT):
        by_degree = np.mean([a == answer for _, _, a in edges])
        by_relation = smooth_witten_bell(
            [a for _, d, a in edges if d == direction], answer, by_degree
        )
        in_block = [a for g, d, a in edges if (g, d) == (given, direction)]
        total += np.log(
            by_relation * smooth_witten_bell(in_block, answer, by_relation) / by_degree**2
        )
    assert held_out_likelihood(CONCEPTS, TRAIN, HELD_OUT) == pytest.approx(total / 30)


def test_planted_types_beat_one_concept_which_beats_random_ones():
    graph = generate_demo_graph()
    types = np.zeros(graph.num_entities, int)
    for index, members in enumerate(graph.types.values()):
        types[members] = index
    planted, single, random = (
        held_out_likelihood(concepts, graph.train, graph.valid)
        for concepts in (types, 0 * types, np.random.default_rng(0).permutation(types))
    )
    assert single == pytest.approx(0)
    assert planted > single > random


def test_triples_of_unseen_entities_are_skipped():
    unseen = np.array([[12, 0, 1]])
    with_unseen = held_out_likelihood(CONCEPTS, TRAIN, np.concatenate([HELD_OUT, unseen]))
    assert with_unseen == held_out_likelihood(CONCEPTS, TRAIN, HELD_OUT)
    with pytest.raises(InputError, match="hold out more"):
        held_out_likelihood(CONCEPTS, TRAIN, unseen)
