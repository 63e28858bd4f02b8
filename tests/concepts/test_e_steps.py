import collections

import jax
import numpy as np
import pytest
from scipy import special

from conformae_jax.algorithms import conformae
from conformae_jax.concepts import e_steps
from conformae_jax.concepts.e_steps import assign_concepts, reassign_concepts
from conformae_jax.datasets.demo import generate_demo_graph
from conformae_jax.evaluation.blocks import held_out_likelihood
from conformae_jax.evaluation.cluster_metrics import score_concepts
from conformae_jax.pipeline.fitting import fit
from conformae_jax.scorers.base import Params
from conformae_jax.scorers.factorizations import ComplEx, DistMult, Reciprocal
from conformae_jax.training.trainer import Trainer

SCORER = DistMult(8)
# The last two entities are in no triple, and three rows pad the table.
NUM_ENTITIES, NUM_LINKED, NUM_CONCEPTS, NUM_ROWS = 62, 60, 5, 70


def build_inputs(seed):
    rng = np.random.default_rng(seed)
    params = Params(
        entities=rng.standard_normal((NUM_ROWS, 8), np.float32),
        relations=rng.standard_normal((4, 8), np.float32),
        shared={},
        num_entities=NUM_ENTITIES,
        num_concepts=NUM_CONCEPTS,
    )
    # More edges than one chunk holds, and blocks strong enough to be comparable to the cosine term.
    triples = rng.integers([NUM_LINKED, 3, NUM_LINKED], size=(2100, 3), dtype=np.int32)
    triples[:, 1] = triples[:, 0] % 3
    return params, triples, rng.integers(NUM_CONCEPTS, size=NUM_ENTITIES, dtype=np.int32)


def compute_reference_scores(params, triples, concepts):
    """The docstring's score, an entity and a concept at a time."""
    edges = collections.defaultdict(list)
    for subject, relation, object_ in triples.tolist():
        edges[subject].append(((relation, "forward"), concepts[object_]))
        edges[object_].append(((relation, "back"), concepts[subject]))
    all_edges = [edge_type for edge_types in edges.values() for edge_type in edge_types]
    all_edge_types = collections.Counter(all_edges)
    all_directions = collections.Counter(direction for direction, _ in all_edges)
    rows, pseudo_count = params.entities.astype(float), e_steps._PSEUDO_COUNT

    scores = np.full((NUM_LINKED, NUM_CONCEPTS), -np.inf)
    for concept in set(concepts[:NUM_LINKED]) - {-1}:
        members = [entity for entity in edges if concepts[entity] == concept]
        member_edges = [edge_type for member in members for edge_type in edges[member]]
        edge_types = collections.Counter(member_edges)
        directions = collections.Counter(direction for direction, _ in member_edges)
        prior = len(member_edges) / len(all_edges)
        for entity, entity_edges in edges.items():
            ratios = []
            for edge_type in entity_edges:
                backoff = directions[edge_type[0]] + pseudo_count * prior
                backoff /= all_directions[edge_type[0]] + pseudo_count
                ratios.append(
                    (edge_types[edge_type] + pseudo_count * backoff)
                    / (all_edge_types[edge_type] + pseudo_count)
                    / prior
                )
            mean = rows[[other for other in members if other != entity] or members].mean(axis=0)
            cosine = rows[entity] @ mean / np.linalg.norm(rows[entity]) / np.linalg.norm(mean)
            scores[entity, concept] = np.mean(np.log(ratios)) + e_steps._COSINE_WEIGHT * cosine
    return scores


def compute_reference_concepts(params, triples, concepts):
    scores = compute_reference_scores(params, triples, concepts)
    return np.concatenate([scores.argmax(axis=1), concepts[NUM_LINKED:]])


def test_the_papers_step_takes_the_best_concept_under_isa():
    params, _, _ = build_inputs(0)
    scores = params.entities[:NUM_ENTITIES] * params.relations[-1] @ params.concepts.T
    np.testing.assert_array_equal(assign_concepts(SCORER, params), scores.argmax(axis=1))


@pytest.mark.parametrize(
    "options", [{}, {"max_elements": 2 * NUM_ENTITIES}], ids=["whole", "groups"]
)
@pytest.mark.parametrize("seed", range(3))
def test_reassigning_follows_its_formula(seed, options):
    params, triples, concepts = build_inputs(seed)
    concepts[:seed] = -1
    actual = reassign_concepts(SCORER, params, triples, concepts, **options)
    assert actual.dtype == np.int32
    np.testing.assert_array_equal(actual, compute_reference_concepts(params, triples, concepts))


def test_the_papers_soft_step_is_the_softmax_under_isa():
    params, _, _ = build_inputs(0)
    scores = params.entities[:NUM_ENTITIES] * params.relations[-1] @ params.concepts.T
    actual = e_steps.soft_assign_concepts(SCORER, params)
    np.testing.assert_allclose(actual, special.softmax(scores, axis=1), atol=1e-5)


def test_refining_adds_the_prior_and_its_soft_form_is_the_softmax():
    params, triples, concepts = build_inputs(0)
    concepts[concepts == 4] = 0
    linked = concepts[:NUM_LINKED]
    scores = compute_reference_scores(params, triples, concepts)
    scores[:, :4] += e_steps._SIZE_WEIGHT * np.log(np.bincount(linked))
    scores[np.arange(NUM_LINKED), linked] += e_steps._INERTIA / np.bincount(triples[:, ::2].ravel())
    unlinked = np.eye(NUM_CONCEPTS)[concepts[NUM_LINKED:]]
    expected = np.concatenate([special.softmax(scores, axis=1), unlinked])
    actual = e_steps.soft_refine_concepts(SCORER, params, triples, concepts)
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    hard = e_steps.refine_concepts(SCORER, params, triples, concepts)
    np.testing.assert_array_equal(hard, expected.argmax(axis=1))


def test_a_soft_step_trains_on_samples_of_its_probabilities(graph, quick):
    def split_evenly(scorer, params, triples, concepts):
        return np.tile(np.arange(params.num_concepts) < 2, (len(concepts), 1)) / np.float32(2)

    history = fit(graph, quick, e_step=split_evenly).history
    assert history[2]["concepts_in_use"] == 2
    assert 0.4 < history[4]["moved"] < 0.6


def test_a_sole_member_keeps_its_concept():
    params, triples, concepts = build_inputs(0)
    concepts %= 4
    concepts[7] = 4
    actual = reassign_concepts(SCORER, params, triples, concepts)
    assert actual[7] == 4
    np.testing.assert_array_equal(actual, compute_reference_concepts(params, triples, concepts))


def test_unlinked_entities_keep_their_concept_and_it_gains_no_member():
    params, triples, concepts = build_inputs(0)
    concepts %= 3
    concepts[NUM_LINKED:] = 4
    params.entities[NUM_LINKED:] = params.entities[0]
    actual = np.asarray(reassign_concepts(SCORER, params, triples, concepts))
    assert set(actual[:NUM_LINKED]) == {0, 1, 2}
    assert set(actual[NUM_LINKED:]) == {4}


def test_diverged_weights_or_no_triples_reassign_no_entity():
    params, triples, concepts = build_inputs(0)
    diverged = params.replace(entities=params.entities * np.nan)
    np.testing.assert_array_equal(reassign_concepts(SCORER, diverged, triples, concepts), concepts)
    actual = reassign_concepts(SCORER, params, triples[:0], concepts)
    np.testing.assert_array_equal(actual, concepts)


def test_em_recovers_corrupted_types_and_keeps_every_concept():
    graph, rng, key = generate_demo_graph(), np.random.default_rng(0), jax.random.key(0)
    initial = rng.integers(8, size=graph.num_entities, dtype=np.int32)
    for index, members in enumerate(graph.types.values()):
        initial[members[rng.random(len(members)) < 0.75]] = index
    trainer = Trainer(Reciprocal(ComplEx(16)))
    state = trainer.init(key, graph.num_entities, graph.num_relations, 8)
    epochs = conformae(key, trainer, graph.train, state, initial, e_step=reassign_concepts)
    for _ in range(6):
        _, concepts, _ = next(epochs)

    before, after = (held_out_likelihood(c, graph.train, graph.valid) for c in (initial, concepts))
    assert after > before
    assert len(np.unique(concepts)) == 8
    assert score_concepts(concepts, graph.types)["nmi"] > 0.9
