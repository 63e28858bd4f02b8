import dataclasses
import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.cluster import DBSCAN, AffinityPropagation
from sklearn.metrics import adjusted_rand_score

from conformae_jax.algorithms import conforma, conformae
from conformae_jax.clustering.external import from_estimator
from conformae_jax.concepts.augmentation import augment
from conformae_jax.concepts.e_steps import assign_concepts
from conformae_jax.data.features import path_features
from conformae_jax.data.graph import Graph
from conformae_jax.errors import InputError
from conformae_jax.scorers.factorizations import ComplEx
from conformae_jax.training.trainer import Trainer

ENTITIES, TYPES = 30, 3
KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
# The entities of result type link to one another, by a relation of their own.
PLANTED = np.arange(ENTITIES, dtype=np.int32) % TYPES
PAIRS = np.argwhere((PLANTED[:, None] == PLANTED) & (RNG.random((ENTITIES, ENTITIES)) < 0.6))
TRIPLES = np.insert(PAIRS, 1, PLANTED[PAIRS[:, 0]], axis=1).astype(np.int32)
GRAPH = Graph(tuple(map(str, range(ENTITIES))), tuple("abc"), TRIPLES)
RANDOM = RNG.integers(TYPES, size=ENTITIES, dtype=np.int32)
TRAINER = Trainer(ComplEx(4), batch_size=64)


def build_initial_state():
    return TRAINER.init(KEY, ENTITIES, TYPES, TYPES)


def collect_epochs(epochs, count):
    """Copies what result epoch yields, before the next consumes it."""
    return [jax.tree.map(np.array, result) for result in itertools.islice(epochs, count)]


def start_em(concepts=RANDOM, state=None, **options):
    return conformae(KEY, TRAINER, TRIPLES, state or build_initial_state(), concepts, **options)


@pytest.mark.parametrize(
    "estimator",
    [None, DBSCAN(eps=0.3, metric="cosine"), AffinityPropagation(random_state=0, preference=-1.0)],
    ids=["spectral", "DBSCAN", "affinity propagation"],
)
def test_conforma_learns_the_memberships_that_its_clusterer_finds(estimator):
    def compute_unit_features(*arguments):
        rows = path_features(*arguments)
        return rows / np.linalg.norm(rows, axis=1, keepdims=True)

    if estimator is None:
        epochs = conforma(KEY, TRAINER, GRAPH, TYPES)
    else:
        cluster = from_estimator(estimator)
        epochs = conforma(KEY, TRAINER, GRAPH, 1, features=compute_unit_features, cluster=cluster)
    states, concepts, infos = zip(*collect_epochs(epochs, 15), strict=True)
    assert adjusted_rand_score(PLANTED, concepts[0]) == 1
    assert (np.stack(concepts) == concepts[0]).all()
    assert all(info.moved is None for info in infos)
    assert states[-1].params.num_concepts == TYPES
    np.testing.assert_array_equal(assign_concepts(TRAINER.scorer, states[-1].params), concepts[0])


def test_conformae_alternates_epochs_and_e_steps_from_the_m_step_on():
    state, concepts = build_initial_state(), RANDOM
    for epoch, (actual_state, actual_concepts, info) in enumerate(collect_epochs(start_em(), 4)):
        if epoch:
            before, concepts = concepts, assign_concepts(TRAINER.scorer, state.params)
            assert info.moved == pytest.approx(np.mean(before != concepts))
        augmented = augment(TRIPLES, concepts, TYPES)
        state, loss = TRAINER.epoch(jax.random.fold_in(KEY, epoch), state, augmented)
        chex.assert_trees_all_equal(
            (actual_state, actual_concepts, info.epoch, info.loss),
            (state, concepts, epoch + 1, loss),
        )


def test_conformae_corrects_wrong_memberships():
    noisy = np.where(np.arange(ENTITIES) < TYPES, (PLANTED + 1) % TYPES, PLANTED)
    _, concepts, _ = collect_epochs(start_em(noisy, warmup_epochs=5), 10)[-1]
    np.testing.assert_array_equal(concepts, PLANTED)


def test_the_baseline_trains_on_the_graph_alone():
    (state, concepts, info), *_, (_, _, last) = collect_epochs(start_em(None), 10)
    expected = TRAINER.epoch(jax.random.fold_in(KEY, 0), build_initial_state(), TRIPLES)
    chex.assert_trees_all_equal((state, info.loss), expected)
    assert concepts is last.moved is None
    assert last.loss < info.loss


def test_a_custom_e_step_runs_on_schedule():
    def shift_concepts(scorer, params, triples, concepts):
        np.testing.assert_array_equal(triples, TRIPLES)
        return (concepts + 1) % params.num_concepts

    epochs = collect_epochs(
        start_em(e_step=shift_concepts, epochs_per_e_step=2, warmup_epochs=3), 8
    )
    assert [info.moved for *_, info in epochs] == [None] * 4 + [1, None, 1, None]
    np.testing.assert_array_equal(epochs[-1][1], (RANDOM + 2) % TYPES)


@pytest.mark.parametrize("stop", [1, 2, 3])
def test_resuming_equals_an_uninterrupted_run(stop):
    options = {"epochs_per_e_step": 2, "max_share": 0.06}
    uninterrupted = collect_epochs(start_em(**options), 6)
    state, concepts, _ = uninterrupted[stop - 1]
    resumed = collect_epochs(
        start_em(concepts, jax.tree.map(jnp.array, state), **options), 6 - stop
    )
    chex.assert_trees_all_equal(resumed, uninterrupted[stop:])


def test_em_never_compiles_again():
    traces = []

    @dataclasses.dataclass(frozen=True)
    class TracedComplEx(ComplEx):
        def query(self, *arguments):
            traces.append(self)
            return super().query(*arguments)

    def start_traced_em():
        trainer = dataclasses.replace(TRAINER, scorer=TracedComplEx(4))
        return conformae(KEY, trainer, TRIPLES, build_initial_state(), RANDOM, max_share=0.06)

    assert any(info.moved for *_, info in collect_epochs(start_traced_em(), 6))
    collect_epochs(start_traced_em(), 3)
    assert len(traces) == 2  # The epoch and the E-step.


@pytest.mark.parametrize("invalid", [RANDOM + TYPES, RANDOM - 1, RANDOM[1:], RANDOM / 2])
def test_concepts_without_rows_are_rejected(invalid):
    with pytest.raises(InputError, match="A clusterer or an E-step"):
        collect_epochs(start_em(invalid), 1)
    with pytest.raises(InputError, match="A clusterer or an E-step"):
        collect_epochs(start_em(e_step=lambda *_: invalid), 2)
